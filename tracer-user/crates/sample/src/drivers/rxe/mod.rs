//! Soft-RoCE. Its rings are kernel memory, those that it maps into a process too.

mod discovery;

use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

use bytes::Buf;
use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult};
use qptrace_trace::counters::Sign;
use qptrace_trace::{Opcode, QpState, Qpn, ReceiveRing, Request, Ring, Side, WcStatus};
use tracer_common::RingOffsets;

use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::{Qp, QpType, SIGNAL_ON_REQUEST};
use crate::rdma::ring_buffer::{MAX_SCAN, OVERFULL, Odometer, Pages, RingBuffer};
use crate::rdma::{
    AdapterSpec, Completion, CompletionQueue, Driver, DriverKind, DriverSpec, Notification,
    OpenedQp, Outstanding, Receives, RingReading, SendRing, Visibility,
};

const MODULE: &str = "rdma_rxe";

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[Fields::FIELDS],
    hooks: &[
        HookSpec::new(MODULE, "rxe_post_send", Role::Post),
        HookSpec::new(MODULE, "rxe_poll_cq", Role::Poll),
    ],
    discovery: &[discovery::STEPS],
    kind: DriverKind::Verbs(|layout, _| Ok(Box::new(Rxe(Rc::new(Fields::from_ib_qp(layout)?))))),
    adapter: ADAPTER,
};

const ADAPTER: AdapterSpec = AdapterSpec {
    counters: &[
        ("rcvd_rnr_err", Sign::PeerNotReady),
        ("send_rnr_err", Sign::Refusal),
        ("completer_retry_err", Sign::Timeout),
        ("rcvd_seq_err", Sign::Loss),
    ],
    ..AdapterSpec::NONE
};

offsets! {
    struct Fields in "rdma_rxe" {
        ib_qp: "rxe_qp.ibqp",
        number: "rxe_qp.ibqp.qp_num",
        state: "rxe_qp.attr.qp_state",
        signaling: "rxe_qp.sq_sig_type",
        send_queue: "rxe_qp.sq.queue",
        recv_queue: "rxe_qp.rq.queue",
        cq_queue: "rxe_cq.queue",
        buffer: "rxe_queue.buf",
        /// The driver's copies: a process can overwrite those in the buffer.
        mask: "rxe_queue.index_mask",
        log_stride: "rxe_queue.log2_elem_size",
        flags: "rxe_send_wqe.wr.send_flags",
    }
    optional {
        next_to_send: "rxe_qp.req.psn",
        next_to_acknowledge: "rxe_qp.comp.psn",
        peer: "rxe_qp.pri_av.grh.dgid",
        armed_for: "rxe_cq.notify",
        cqn: "rxe_cq.elem.index",
        length: "rxe_send_wqe.dma.length",
        srq: "rxe_qp.ibqp.srq",
        shared: "rxe_srq.ibsrq",
        shared_queue: "rxe_srq.rq.queue",
    }
}

// The buffer and its completions are shared with user space, so their shapes cannot change.
const PRODUCER_INDEX: u64 = 128;
const CONSUMER_INDEX: u64 = 256;
const FIRST_ENTRY: u64 = 384;
const WR_OPCODE: usize = 12;
const FENCED: u8 = 1;
const SIGNALED: u8 = 1 << 1;
const ARM_SOLICITED: u64 = 1;
const WC_STATUS: usize = 8;
const WC_OPCODE: usize = 12;
const WC_QP: usize = 24;
const USER_WC_NUMBER: usize = 28;
const WC_RECEIVE: u32 = 1 << 7;

struct Queue {
    ring: Ring,
    slots: RingBuffer,
}

impl Fields {
    /// A QP is known by its `ib_qp`, which older kernels do not put first.
    fn from_ib_qp(layout: &Layout) -> Result<Self, MissingField> {
        let mut f = Self::resolve(layout)?;
        let of_qp = [
            &mut f.number,
            &mut f.state,
            &mut f.signaling,
            &mut f.send_queue,
            &mut f.recv_queue,
        ];
        let optional = [
            &mut f.next_to_send,
            &mut f.next_to_acknowledge,
            &mut f.peer,
            &mut f.srq,
        ];
        for field in of_qp.into_iter().chain(optional.into_iter().flatten()) {
            field.offset = field.offset.saturating_sub(f.ib_qp.offset);
        }
        Ok(f)
    }

    fn queue(&self, memory: &dyn KernelMemory, queue: KernelAddress) -> ReadResult<Queue> {
        let [buffer, mask, log_stride] =
            memory.fields(queue, [self.buffer, self.mask, self.log_stride])?;
        let buffer = KernelAddress(buffer);
        let slots = RingBuffer::masked(Pages::Contiguous(buffer), FIRST_ENTRY, mask, log_stride)?;
        let indexes: [u8; (CONSUMER_INDEX - PRODUCER_INDEX + 4) as usize] =
            memory.array(buffer + PRODUCER_INDEX)?;
        let [head, tail] = [0, indexes.len() - 4].map(|at| (&indexes[at..]).get_u32_le());
        Ok(Queue {
            ring: Ring::wrapping(head, tail, slots.entries).ok_or(OVERFULL)?,
            slots,
        })
    }
}

/// From an `ib_wr_opcode`.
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

struct Rxe(Rc<Fields>);

impl Driver for Rxe {
    fn ring_offsets(&self) -> RingOffsets {
        RingOffsets {
            hops: [self.0.send_queue.offset, self.0.buffer.offset],
            head: PRODUCER_INDEX as u32,
            tail: CONSUMER_INDEX as u32,
            signal_all: self.0.signaling.offset,
            signal_all_mask: u32::MAX,
            signal_on_request: SIGNAL_ON_REQUEST,
            ..RingOffsets::NONE
        }
    }

    fn open_qp(&self, _: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        Ok(OpenedQp::Ring(Box::new(SendQueue {
            fields: self.0.clone(),
            qp: *qp,
            last: None,
            received: Odometer::default(),
        })))
    }

    fn open_cq(
        &self,
        _: &dyn KernelMemory,
        address: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        Ok(Some(Box::new(Cq {
            fields: self.0.clone(),
            address,
            taken: Odometer::default(),
            user: qp.user,
            only_side: (qp.send_cq != qp.recv_cq).then(|| Side::send_if(address == qp.send_cq)),
        })))
    }

    fn visibility(&self) -> Visibility {
        Visibility {
            arming: self.0.armed_for.is_some(),
            interrupts: false,
            health: false,
            ..Visibility::FULL
        }
    }

    fn peer(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<IpAddr> {
        let gid = memory
            .array::<16>(qp.identity.address + self.0.peer?)
            .ok()?;
        let address = Ipv6Addr::from(gid).to_canonical();
        (!address.is_unspecified()).then_some(address)
    }
}

struct SendQueue {
    fields: Rc<Fields>,
    qp: Qp,
    last: Option<Queue>,
    received: Odometer,
}

impl SendRing for SendQueue {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let (f, qp) = (&*self.fields, self.qp.identity.address);
        // Retrying winds back the number of the next packet to send.
        let packet = match self.qp.qp_type {
            QpType::RC => f.next_to_acknowledge,
            _ => f.next_to_send,
        };
        let [send_queue, recv_queue] = memory.fields(qp, [f.send_queue, f.recv_queue])?;
        let send = f.queue(memory, KernelAddress(send_queue))?;
        let mut reading = RingReading {
            qp_state: QpState::from_raw(memory.field(qp, f.state)?),
            progress: memory.optional(qp, packet)?.map(|number| number as u32),
            frees_unsignaled: true,
            ..RingReading::new(send.ring)
        };
        if let Some(recv_queue) = KernelAddress(recv_queue).non_null() {
            let Queue { ring, slots } = f.queue(memory, recv_queue)?;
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
        let f = &*self.fields;
        let signaling = memory.field(self.qp.identity.address, f.signaling)?;
        let signals_all = signaling != u64::from(SIGNAL_ON_REQUEST);
        let signaled = slots.decode(memory, ring.tail, ring.outstanding, |_, request| {
            (signals_all || request.get(f.flags.offset as usize)? & SIGNALED != 0).then_some(())
        })?;
        Ok((ring.outstanding <= MAX_SCAN).then_some(Outstanding {
            requests: ring.outstanding,
            signaled: signaled.len() as u32,
        }))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let (f, Queue { ring, slots }) = (&*self.fields, self.last.as_ref()?);
        let signaling = memory.field(self.qp.identity.address, f.signaling).ok()?;
        let decode = |_, bytes: &[u8]| {
            let word = |at: usize| Some(bytes.get(at..at + 4)?.get_u32_le());
            let (opcode, flags) = (
                opcode(word(WR_OPCODE)?),
                *bytes.get(f.flags.offset as usize)?,
            );
            let moves_data = !matches!(opcode, Opcode::LocalInv | Opcode::RegMr | Opcode::Other);
            let length = f
                .length
                .filter(|_| moves_data)
                .and_then(|own| word(own.offset as usize));
            let signaled = signaling != u64::from(SIGNAL_ON_REQUEST) || flags & SIGNALED != 0;
            let request =
                Request::new(opcode, length.map(u64::from), signaled, flags & FENCED != 0);
            Some((request, Some(KernelAddress(bytes.get(..8)?.get_u64_le()))))
        };
        slots
            .decode(memory, ring.tail, ring.outstanding.min(1), decode)
            .ok()?
            .pop()
    }

    fn receives(&mut self, memory: &dyn KernelMemory) -> Option<Receives> {
        let (f, qp) = (&*self.fields, self.qp.identity.address);
        let (queue, kind) = match self.qp.has_srq {
            true => (
                memory.follow(memory.follow(qp, f.srq?)? - f.shared?, f.shared_queue?)?,
                ReceiveRing::Shared,
            ),
            false => (memory.follow(qp, f.recv_queue)?, ReceiveRing::Own),
        };
        let Queue { ring, slots } = f.queue(memory, queue).ok()?;
        // Its indexes wrap, so only the first slot tells a whole number of laps from none.
        let is_written = |_, slot: &[u8]| slot.iter().any(|byte| *byte != 0).then_some(());
        let was_used = ring.head != 0 || !slots.decode(memory, 0, 1, is_written).ok()?.is_empty();
        let empty = (was_used && ring.outstanding == 0).then_some(kind);
        Some(Receives {
            posted: ring.head,
            empty,
        })
    }
}

struct Cq {
    fields: Rc<Fields>,
    address: KernelAddress,
    taken: Odometer,
    user: bool,
    /// A failed completion does not say which side it is from, so the CQ's use must.
    only_side: Option<Side>,
}

impl Cq {
    fn queue(&self, memory: &dyn KernelMemory) -> ReadResult<Queue> {
        let queue = memory.pointer(self.address + self.fields.cq_queue)?;
        self.fields.queue(memory, queue)
    }

    /// `None` for an entry that was never written, or whose QP is gone.
    fn decode(&self, memory: &dyn KernelMemory, entry: &[u8]) -> Option<Completion> {
        let word = |at| Some(entry.get(at..at + 4)?.get_u32_le());
        let (status, opcode) = (word(WC_STATUS)?, word(WC_OPCODE)?);
        let number = match self.user {
            true => word(USER_WC_NUMBER).filter(|number| *number != 0)?,
            false => self.kernel_qp_number(memory, entry, status)?,
        };
        let side = match status {
            0 => Some(Side::send_if(opcode & WC_RECEIVE == 0)),
            _ => self.only_side,
        };
        Some(Completion {
            qpn: Some(Qpn(number)),
            side: side.unwrap_or(Side::Send),
            side_is_a_guess: side.is_none(),
            error: (status != 0).then_some((WcStatus(status), None)),
        })
    }

    fn kernel_qp_number(
        &self,
        memory: &dyn KernelMemory,
        entry: &[u8],
        status: u32,
    ) -> Option<u32> {
        let f = &*self.fields;
        let qp = KernelAddress(entry.get(WC_QP..WC_QP + 8)?.get_u64_le()).non_null()?;
        // A new QP often takes a failed one's address, and must not take its failures too.
        if status != 0 && QpState::from_raw(memory.field(qp, f.state).ok()?)? != QpState::Err {
            return None;
        }
        Some(memory.field(qp, f.number).ok()? as u32)
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let Queue { ring, slots } = self.queue(memory)?;
        Ok(self.taken.advance(ring.tail, slots.entries))
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let Queue { ring, slots } = self.queue(memory)?;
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

    /// The driver calls the consumer itself, so an armed CQ with entries has lost no interrupt.
    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let armed_for = memory.optional(self.address, self.fields.armed_for)?;
        Ok(Notification {
            cqn: memory
                .optional(self.address, self.fields.cqn)?
                .map(|cqn| cqn as u32),
            armed: (armed_for == Some(0)).then_some(false),
            polled_directly: armed_for == Some(ARM_SOLICITED),
            ..Notification::default()
        })
    }
}
