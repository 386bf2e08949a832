//! A soft-RoCE CQ. Its entries are the completions as verbs gives them to a consumer.

use std::rc::Rc;

use bytes::Buf;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{QpState, Qpn, Side, WcStatus};

use super::{Fields, Queue};
use crate::rdma::ib_core::Qp;
use crate::rdma::ring_buffer::Odometer;
use crate::rdma::{Completion, CompletionQueue, Notification};

const ARM_SOLICITED: u64 = 1;
// A completion is shared with user space, so its shape cannot change.
const WC_STATUS: usize = 8;
const WC_OPCODE: usize = 12;
/// A kernel's completion points at its QP, and a process's has the QP's number.
const WC_QP: usize = 24;
const USER_WC_NUMBER: usize = 28;
const WC_RECEIVE: u32 = 1 << 7;

pub struct Cq {
    fields: Rc<Fields>,
    address: KernelAddress,
    /// Counts the consumer index across its laps.
    taken: Odometer,
    is_user_cq: bool,
    /// The side that the CQ serves, unless it serves both. A failed completion does not tell its
    /// side.
    only_side: Option<Side>,
}

impl Cq {
    pub(super) fn new(fields: Rc<Fields>, address: KernelAddress, qp: &Qp) -> Self {
        Self {
            fields,
            address,
            taken: Odometer::default(),
            is_user_cq: qp.user,
            only_side: (qp.send_cq != qp.recv_cq).then(|| Side::send_if(address == qp.send_cq)),
        }
    }

    fn queue(&self, memory: &dyn KernelMemory) -> ReadResult<Queue> {
        let queue = memory.pointer(self.address + self.fields.cq_queue)?;
        self.fields.queue(memory, queue)
    }

    /// `None` for an entry that was never written, or whose QP is gone.
    fn decode(&self, memory: &dyn KernelMemory, entry: &[u8]) -> Option<Completion> {
        let word = |at| Some(entry.get(at..at + 4)?.get_u32_le());
        let status = word(WC_STATUS)?;
        let opcode = word(WC_OPCODE)?;
        let has_failed = status != 0;
        let number = if self.is_user_cq {
            word(USER_WC_NUMBER).filter(|number| *number != 0)?
        } else {
            self.kernel_qp_number(memory, entry, has_failed)?
        };
        let side = if has_failed {
            self.only_side
        } else {
            Some(Side::send_if(opcode & WC_RECEIVE == 0))
        };
        Some(Completion {
            qpn: Some(Qpn(number)),
            side: side.unwrap_or(Side::Send),
            side_is_a_guess: side.is_none(),
            error: has_failed.then_some((WcStatus(status), None)),
        })
    }

    fn kernel_qp_number(
        &self,
        memory: &dyn KernelMemory,
        entry: &[u8],
        has_failed: bool,
    ) -> Option<u32> {
        let qp = KernelAddress(entry.get(WC_QP..WC_QP + 8)?.get_u64_le()).non_null()?;
        // A new QP often takes a failed one's address, and must not take its failures too.
        if has_failed
            && QpState::from_raw(memory.field(qp, self.fields.state).ok()?)? != QpState::Err
        {
            return None;
        }
        Some(memory.field(qp, self.fields.number).ok()? as u32)
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let Queue { ring, slots } = self.queue(memory)?;
        Ok(self.taken.advance(ring.tail, slots.entries))
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let Queue { ring, slots } = self.queue(memory)?;
        // If the consumer has moved since its index was read, it is not leaving anything to wait.
        if ring.tail != first % slots.entries {
            return Ok(Vec::new());
        }
        slots.decode(memory, first, ring.outstanding, |_, entry| {
            self.decode(memory, entry)
        })
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        let Queue { ring, slots } = self.queue(memory)?;
        let written_since = ring.head.wrapping_sub(end) % slots.entries;
        let count = count.min(slots.entries - written_since);
        slots.decode_before(memory, end, count, |_, entry| self.decode(memory, entry))
    }

    /// Never says that the CQ is armed. The driver calls the consumer itself, so an armed CQ with
    /// entries has lost no interrupt.
    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let armed_for = memory.optional(self.address, self.fields.armed_for)?;
        let cqn = memory.optional(self.address, self.fields.cqn)?;
        Ok(Notification {
            cqn: cqn.map(|cqn| cqn as u32),
            armed: (armed_for == Some(0)).then_some(false),
            polled_directly: armed_for == Some(ARM_SOLICITED),
            ..Notification::default()
        })
    }
}
