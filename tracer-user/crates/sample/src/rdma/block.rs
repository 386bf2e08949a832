//! The block layer's requests in flight, whose deadlines tell when they were issued.
//!
//! Every hardware queue, an NVMe controller's admin queue too, asks to hear of CPUs that go
//! offline. That list is the one place where all are found, in every kernel.

use qptrace_target::btf::Btf;
use qptrace_target::layout::offsets;
use qptrace_target::{Field, KernelAddress, KernelMemory, ReadError, ReadResult, Symbols};

offsets! {
    struct BlockFields in "vmlinux" {
        step: "cpuhp_step",
        step_name: "cpuhp_step.name",
        listeners: "cpuhp_step.list",
        link: "blk_mq_hw_ctx.cpuhp_dead",
        driver_queue: "blk_mq_hw_ctx.driver_data",
        tags: "blk_mq_hw_ctx.tags",
        tag_count: "blk_mq_tags.nr_tags",
        requests: "blk_mq_tags.rqs",
        hardware_queue: "request.mq_hctx",
        tag: "request.tag",
        state: "request.state",
        deadline: "request.deadline",
        timeout: "request.timeout",
    }
}

pub const HOTPLUG_STEPS: &str = "cpuhp_hp_states";
const STEP_NAME: &str = "block/mq:dead";
const MAX_STEPS: u64 = 64;
const MAX_QUEUES: usize = 1 << 20;
const MAX_TAGS: u64 = 1 << 16;
const IN_FLIGHT: u64 = 1;

/// The block layer's hardware queues at one moment.
pub struct BlockQueues {
    fields: BlockFields,
    /// These are sorted.
    queues: Vec<HardwareQueue>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HardwareQueue {
    /// The storage driver's struct for the queue.
    driver_queue: KernelAddress,
    /// The queue's `blk_mq_tags`.
    tags: KernelAddress,
}

impl BlockFields {
    /// The step of taking a CPU offline that the hardware queues listen to.
    fn hotplug_step(&self, memory: &dyn KernelMemory, symbols: &Symbols) -> Option<KernelAddress> {
        let first = symbols.address(None, HOTPLUG_STEPS)?;
        let name =
            |step| memory.string(memory.pointer(step + self.step_name)?, STEP_NAME.len() + 1);
        let mut steps = (0..MAX_STEPS).map(|index| first + index * u64::from(self.step.size));
        steps.find(|step| name(*step).is_ok_and(|name| name == STEP_NAME))
    }
}

impl BlockQueues {
    pub fn list(memory: &dyn KernelMemory, vmlinux: &Btf, symbols: &Symbols) -> Option<Self> {
        let layout = vmlinux.layout(BlockFields::FIELDS.paths(), false);
        let fields = BlockFields::resolve(&layout).ok()?;
        let mut link = fields.hotplug_step(memory, symbols)? + fields.listeners;
        let mut queues = Vec::new();
        while let Some(next) = memory.pointer(link).ok()?.non_null() {
            if queues.len() == MAX_QUEUES {
                return None;
            }
            let members = memory.fields(next - fields.link, [fields.driver_queue, fields.tags]);
            let [driver_queue, tags] = members.ok()?.map(KernelAddress);
            queues.push(HardwareQueue { driver_queue, tags });
            link = next;
        }
        // A controller's disks share their tags.
        queues.sort_unstable();
        queues.dedup();
        Some(Self { fields, queues })
    }

    /// When each request in flight on the driver's `queue` was issued, in jiffies. A request whose
    /// deadline was put off seems younger than it is.
    pub fn issued(&self, memory: &dyn KernelMemory, queue: KernelAddress) -> ReadResult<Vec<u32>> {
        let fields = &self.fields;
        let Ok(index) = self
            .queues
            .binary_search_by_key(&queue, |known| known.driver_queue)
        else {
            return Ok(Vec::new());
        };
        let tags = self.queues[index].tags;
        let [count, requests] = memory.fields(tags, [fields.tag_count, fields.requests])?;
        if count > MAX_TAGS {
            return Err(ReadError::Implausible("a block queue has too many tags"));
        }
        let requests = memory.pointers(KernelAddress(requests), count as usize)?;
        let wanted: [Field; 5] = [
            fields.hardware_queue,
            fields.tag,
            fields.state,
            fields.deadline,
            fields.timeout,
        ];
        let mut issued = Vec::new();
        for (slot, request) in (0..).zip(requests) {
            // A tag keeps its last request, which may since have been freed or used for another.
            if let Ok([owner, tag, IN_FLIGHT, deadline, timeout]) = memory.fields(request, wanted)
                && tag == slot
                && memory.pointer(KernelAddress(owner) + fields.driver_queue) == Ok(queue)
            {
                issued.push(deadline.wrapping_sub(timeout) as u32);
            }
        }
        Ok(issued)
    }
}
