//! Tells how long a queue's outstanding work has waited, as far as the kernel's own dates tell.

use std::cell::OnceCell;

use qptrace_target::layout::offsets;
use qptrace_trace::{BootTime, Dating, Record};

use crate::rdma::block::BlockQueues;
use crate::rdma::netdev::TxQueue;
use crate::sampler::Pass;
use crate::sampler::queue::OpenQueue;

offsets! {
    struct SendFields in "vmlinux" {
        last_send: "netdev_queue.trans_start",
        sending_cpu: "netdev_queue.xmit_lock_owner",
    }
}

/// What `xmit_lock_owner` holds while nobody is sending.
const NO_CPU: u64 = u32::MAX as u64;

/// Dates queues during one pass.
pub struct Ages<'a> {
    pass: &'a Pass<'a>,
    send_fields: Option<SendFields>,
    /// The block layer's queues are listed only if a QP needs them.
    block_queues: OnceCell<Option<BlockQueues>>,
}

impl<'a> Ages<'a> {
    pub fn new(pass: &'a Pass) -> Self {
        let vmlinux = &pass.readers.layouts.vmlinux;
        let layout = vmlinux.layout(SendFields::FIELDS.paths(), false);
        Self {
            pass,
            send_fields: SendFields::resolve(&layout).ok(),
            block_queues: OnceCell::new(),
        }
    }

    pub fn date(&self, queue: &OpenQueue) -> Option<Record> {
        if queue.info.user {
            return None;
        }
        let (since, by) = match queue.source.tx_queue() {
            Some(tx_queue) => (self.last_send(tx_queue)?, Dating::LastSend),
            None => (self.oldest_block_request(queue)?, Dating::BlockRequest),
        };
        Some(Record::Outstanding {
            t: self.pass.t,
            id: queue.id,
            since,
            by,
            is_lower_bound: true,
        })
    }

    /// Returns the time of a netdev queue's last send. All that is outstanding was sent by then.
    fn last_send(&self, queue: TxQueue) -> Option<BootTime> {
        let fields = self.send_fields?;
        let wanted = [fields.last_send, fields.sending_cpu];
        let [jiffies, cpu] = self.pass.memory.fields(queue.address, wanted).ok()?;
        // A send is dated only after it is posted, so the date is stale while a CPU is sending.
        (cpu == NO_CPU && jiffies != 0).then(|| self.pass.jiffies.boot_time(jiffies as u32))
    }

    /// Returns when the oldest block request was issued whose send is still outstanding.
    ///
    /// Each request has one signaled send, and sends complete in order. So the outstanding sends
    /// belong to the newest requests, and an older request may only be waiting for its target.
    fn oldest_block_request(&self, queue: &OpenQueue) -> Option<BootTime> {
        let Pass {
            memory, readers, ..
        } = *self.pass;
        let context = self.pass.core()?.qp_context(memory, queue.source.qp()?)?;
        let list = || BlockQueues::list(memory, &readers.layouts.vmlinux, &readers.symbols);
        let block_queues = self.block_queues.get_or_init(list).as_ref()?;
        let signaled = queue.signaled? as usize;
        let issued = block_queues.issued(memory, context).ok()?.into_iter();
        let mut issued: Vec<_> = issued
            .map(|jiffies| self.pass.jiffies.boot_time(jiffies))
            .collect();
        issued.sort_unstable();
        issued.get(issued.len().saturating_sub(signaled)).copied()
    }
}
