//! mlx4's completions and events, and the CQ of a kernel QP.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{EqState, Side};

use super::{Fields, OPCODE, OWNER};
use crate::drivers::mellanox;
use crate::drivers::mellanox::completion::{ManagementQps, failure};
use crate::drivers::mellanox::events::{self, ArmRequest, EventQueue};
use crate::drivers::mellanox::owner_bit_cq::CqParts;
use crate::rdma::ring_buffer::{BAD_GEOMETRY, Pages, RingBuffer};
use crate::rdma::{Completion, Notification};

offsets! {
    pub struct CqFields in "mlx4_ib" {
        pub core_cq: "mlx4_ib_cq.mcq",
        pub mask: "mlx4_ib_cq.ibcq.cqe",
        buffer: "mlx4_ib_cq.buf.buf",
        stride: "mlx4_ib_cq.buf.entry_size",
        consumer_index: "mlx4_ib_cq.mcq.cons_index",
        pub cqn: "mlx4_ib_cq.mcq.cqn",
        arm_record: "mlx4_ib_cq.mcq.arm_db",
        arm_sequence: "mlx4_ib_cq.mcq.arm_sn",
    }
}

offsets! {
    pub struct EqFields in "mlx4_core" {
        /// A CQ points at this member of its EQ, and at no other part of it.
        tasklet_of_cq: "mlx4_cq.tasklet_ctx.priv",
        tasklet: "mlx4_eq.tasklet_ctx",
        device: "mlx4_eq.dev",
        eqn: "mlx4_eq.eqn",
        irq: "mlx4_eq.irq",
        consumer_index: "mlx4_eq.cons_index",
        entries: "mlx4_eq.nent",
        list: "mlx4_eq.page_list",
        stride: "mlx4_dev.caps.eqe_size",
        in_second_half: "mlx4_dev.caps.eqe_factor",
    }
}

/// Only this many bytes of a completion or an event have meaning, whatever room it takes.
const MEANINGFUL: usize = 32;
// These three are found in the last meaningful byte of a completion.
const IS_SEND: u8 = 0x40;
const RESIZE: u8 = 0x16;
const ERROR: u8 = 0x1e;
const CQN_IN_EVENT: usize = 4;

/// Whether a completion or an event can take this many bytes.
pub fn is_entry_size(size: u64) -> bool {
    matches!(size, 32 | 64 | 128 | 256)
}

/// The completion in an entry. It lies in the second half of 64 bytes, and at the start of any
/// other size.
pub fn meaningful(entry: &[u8]) -> &[u8] {
    if entry.len() == 64 {
        &entry[MEANINGFUL..]
    } else {
        entry
    }
}

/// Whether the meaningful part of a completion or an event has the owner bit of this index's lap.
pub fn is_of_lap(ring: &RingBuffer, index: u32, meaningful: &[u8]) -> bool {
    (meaningful[MEANINGFUL - 1] & OWNER != 0) == ring.is_odd_lap(index)
}

/// `None` for the mark of a resize, which completes nothing.
pub fn decode(entry: &[u8], management: ManagementQps) -> Option<Completion> {
    let entry = meaningful(entry);
    let last = entry[MEANINGFUL - 1];
    if last & OPCODE == RESIZE {
        return None;
    }
    Some(Completion {
        qpn: Some(management.qpn(mellanox::number(entry, 0))),
        side: Side::send_if(last & IS_SEND != 0),
        side_is_a_guess: false,
        error: (last & OPCODE == ERROR).then(|| failure(entry[27], entry[26])),
    })
}

/// The ring of a CQ or an EQ.
fn ring_of(pages: Pages, entries: u64, stride: u64) -> ReadResult<RingBuffer> {
    if !is_entry_size(stride) {
        return Err(BAD_GEOMETRY);
    }
    RingBuffer::masked(pages, 0, entries.wrapping_sub(1), stride.ilog2().into())
}

pub(super) struct KernelCq {
    pub driver: Rc<Fields>,
    pub fields: CqFields,
    pub address: KernelAddress,
    pub management: ManagementQps,
}

impl KernelCq {
    fn event_queue(&self, memory: &dyn KernelMemory, cqn: u32) -> Option<EqState> {
        let fields = self.driver.eq?;
        let core = self.address + self.fields.core_cq;
        let eq = memory.pointer(core + fields.tasklet_of_cq).ok()? - fields.tasklet;
        let members = [
            fields.device,
            fields.eqn,
            fields.irq,
            fields.consumer_index,
            fields.entries,
            fields.list,
        ];
        let [device, eqn, irq, index, entries, list] = memory.fields(eq, members).ok()?;
        let [stride, in_second_half] = memory
            .fields(
                KernelAddress(device),
                [fields.stride, fields.in_second_half],
            )
            .ok()?;
        let pages = self.driver.listed_pages(KernelAddress(list));
        let eq = EventQueue {
            eqn: eqn as u32,
            irq: irq as u32,
            entries: ring_of(pages, entries, stride).ok()?,
            consumer_index: index as u32,
            cqn_offset: CQN_IN_EVENT,
        };
        let padding = if in_second_half != 0 && stride > 32 {
            MEANINGFUL
        } else {
            0
        };
        eq.state(memory, cqn, |index, entry| {
            let event = &entry[padding..];
            is_of_lap(&eq.entries, index, event).then_some(event)
        })
    }
}

impl CqParts for KernelCq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        Ok(memory.field(self.address, self.fields.consumer_index)? as u32)
    }

    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let [mask, stride] = memory.fields(self.address, [self.fields.mask, self.fields.stride])?;
        let pages = self
            .driver
            .pages(memory, self.address + self.fields.buffer)?;
        ring_of(pages, mask.wrapping_add(1), stride)
    }

    fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
        is_of_lap(ring, index, meaningful(entry))
    }

    fn decode(&self, entry: &[u8]) -> Option<Completion> {
        decode(entry, self.management)
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let members = [
            self.fields.cqn,
            self.fields.arm_record,
            self.fields.arm_sequence,
        ];
        let [cqn, record, sequence] = memory.fields(self.address, members)?;
        let record = memory.be32(KernelAddress(record))?;
        let request = ArmRequest::from_command(record >> 24 & 3, record >> 28);
        let eq = self.event_queue(memory, cqn as u32);
        Ok(events::notification(
            cqn as u32,
            request,
            sequence as u32,
            eq,
        ))
    }
}
