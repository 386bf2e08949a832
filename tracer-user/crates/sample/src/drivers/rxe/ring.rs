//! The send queue and the receive queue of a soft-RoCE QP.

use std::rc::Rc;

use bytes::Buf;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{Opcode, QpState, ReceiveRing, Request};

use super::{Fields, Queue};
use crate::rdma::ib_core::{Qp, QpType, SIGNAL_ON_REQUEST};
use crate::rdma::ring_buffer::{MAX_SCAN, Odometer};
use crate::rdma::{Outstanding, Receives, RingReading, SendRing};

// A request is shared with user space, so its shape cannot change.
const WR_OPCODE: usize = 12;
const FENCED: u8 = 1;
const SIGNALED: u8 = 1 << 1;

/// Translates an `ib_wr_opcode`.
fn opcode(raw: u32) -> Opcode {
    match raw {
        0 => Opcode::RdmaWrite,
        1 => Opcode::RdmaWriteWithImm,
        2 => Opcode::Send,
        3 => Opcode::SendWithImm,
        4 => Opcode::RdmaRead,
        5 => Opcode::AtomicCmpAndSwp,
        6 => Opcode::AtomicFetchAndAdd,
        7 => Opcode::LocalInv,
        9 => Opcode::SendWithInv,
        0x20 => Opcode::RegMr,
        _ => Opcode::Other,
    }
}

pub struct SendQueue {
    fields: Rc<Fields>,
    qp: Qp,
    /// The send queue as the last read found it.
    last: Option<Queue>,
    /// Counts the receive queue's tail across its laps.
    received: Odometer,
}

impl SendQueue {
    pub(super) fn new(fields: Rc<Fields>, qp: Qp) -> Self {
        Self {
            fields,
            qp,
            last: None,
            received: Odometer::default(),
        }
    }

    fn signals_all(&self, memory: &dyn KernelMemory) -> ReadResult<bool> {
        let signaling = memory.field(self.qp.identity.address, self.fields.signaling)?;
        Ok(signaling != u64::from(SIGNAL_ON_REQUEST))
    }

    fn decode(&self, entry: &[u8], signals_all: bool) -> Option<Request> {
        let word = |at: usize| Some(entry.get(at..at + 4)?.get_u32_le());
        let opcode = opcode(word(WR_OPCODE)?);
        let flags = *entry.get(self.fields.flags.offset as usize)?;
        let length = match opcode {
            Opcode::LocalInv | Opcode::RegMr | Opcode::Other => None,
            _ => self
                .fields
                .length
                .and_then(|length| word(length.offset as usize)),
        };
        let is_signaled = signals_all || flags & SIGNALED != 0;
        Some(Request::new(
            opcode,
            length.map(u64::from),
            is_signaled,
            flags & FENCED != 0,
        ))
    }

    /// The `rxe_queue` that the QP receives from, and whose it is.
    fn receive_queue(&self, memory: &dyn KernelMemory) -> Option<(KernelAddress, ReceiveRing)> {
        let fields = &*self.fields;
        let qp = self.qp.identity.address;
        if !self.qp.has_srq {
            return Some((memory.follow(qp, fields.recv_queue)?, ReceiveRing::Own));
        }
        let srq = memory.follow(qp, fields.srq?)? - fields.shared?;
        Some((
            memory.follow(srq, fields.shared_queue?)?,
            ReceiveRing::Shared,
        ))
    }
}

impl SendRing for SendQueue {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &*self.fields;
        let qp = self.qp.identity.address;
        // A retry winds back the number of the next packet to send, so on RC that shows no
        // progress.
        let packet = match self.qp.qp_type {
            QpType::RC => fields.next_to_acknowledge,
            _ => fields.next_to_send,
        };
        let [send_queue, recv_queue] = memory.fields(qp, [fields.send_queue, fields.recv_queue])?;
        let send = fields.queue(memory, KernelAddress(send_queue))?;
        let mut reading = RingReading {
            qp_state: QpState::from_raw(memory.field(qp, fields.state)?),
            progress: memory.optional(qp, packet)?.map(|number| number as u32),
            frees_unsignaled: true,
            ..RingReading::new(send.ring)
        };
        if let Some(recv_queue) = KernelAddress(recv_queue).non_null() {
            let Queue { ring, slots } = fields.queue(memory, recv_queue)?;
            let tail = self.received.advance(ring.tail, slots.entries);
            reading.recv = Some((tail.wrapping_add(ring.outstanding), tail));
        }
        self.last = Some(send);
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let Some(Queue { ring, slots }) = &self.last else {
            return Ok(None);
        };
        let signals_all = self.signals_all(memory)?;
        let flags = self.fields.flags.offset as usize;
        let mut signaled = 0;
        slots.scan(memory, ring.tail, ring.outstanding, |_, request| {
            if signals_all
                || request
                    .get(flags)
                    .is_some_and(|flags| flags & SIGNALED != 0)
            {
                signaled += 1;
            }
            true
        })?;
        let requests = ring.outstanding;
        Ok((requests <= MAX_SCAN).then_some(Outstanding { requests, signaled }))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let Queue { ring, slots } = self.last.as_ref()?;
        let signals_all = self.signals_all(memory).ok()?;
        let oldest = slots.decode(memory, ring.tail, ring.outstanding.min(1), |_, entry| {
            let id = KernelAddress(entry.get(..8)?.get_u64_le());
            Some((self.decode(entry, signals_all)?, Some(id)))
        });
        oldest.ok()?.pop()
    }

    fn receives(&mut self, memory: &dyn KernelMemory) -> Option<Receives> {
        let (queue, kind) = self.receive_queue(memory)?;
        let Queue { ring, slots } = self.fields.queue(memory, queue).ok()?;
        // The indexes wrap, so only the first slot tells a whole number of laps from none.
        let is_written = |_, slot: &[u8]| Some(slot.iter().any(|byte| *byte != 0));
        let was_used = ring.head != 0 || slots.decode(memory, 0, 1, is_written).ok()? == [true];
        Some(Receives {
            posted: ring.head,
            empty: (was_used && ring.outstanding == 0).then_some(kind),
        })
    }
}
