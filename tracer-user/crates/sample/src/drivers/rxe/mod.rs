//! The driver for soft-RoCE. Its rings are kernel memory, even those that it maps into a process.

mod cq;
mod discovery;
mod ring;

use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

use bytes::Buf;
use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult};
use qptrace_trace::Ring;
use qptrace_trace::counters::Sign;
use tracer_common::RingOffsets;

use self::cq::Cq;
use self::ring::SendQueue;
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::{Qp, SIGNAL_ON_REQUEST};
use crate::rdma::ring_buffer::{OVERFULL, Pages, RingBuffer};
use crate::rdma::{
    AdapterSpec, CompletionQueue, Driver, DriverKind, DriverSpec, OpenedQp, Visibility,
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
    kind: DriverKind::Verbs(|layout, _, _| Ok(Box::new(Rxe(Rc::new(Fields::from_ib_qp(layout)?))))),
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
        /// These two are the driver's copies. A process can overwrite those in the buffer.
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

// A queue's buffer is shared with user space, so these offsets cannot change.
const PRODUCER_INDEX: u64 = 128;
const CONSUMER_INDEX: u64 = 256;
const FIRST_ENTRY: u64 = 384;

/// An `rxe_queue` as one read found it. Sends, receives and completions each have one.
struct Queue {
    ring: Ring,
    slots: RingBuffer,
}

impl Fields {
    /// Resolves the fields, with a QP's offsets counted from its `ib_qp`. A QP is known by the
    /// address of that, and older kernels do not put it first.
    fn from_ib_qp(layout: &Layout) -> Result<Self, MissingField> {
        let mut fields = Self::resolve(layout)?;
        let of_qp = [
            &mut fields.number,
            &mut fields.state,
            &mut fields.signaling,
            &mut fields.send_queue,
            &mut fields.recv_queue,
        ];
        let optional = [
            &mut fields.next_to_send,
            &mut fields.next_to_acknowledge,
            &mut fields.peer,
            &mut fields.srq,
        ];
        for field in of_qp.into_iter().chain(optional.into_iter().flatten()) {
            field.offset = field.offset.saturating_sub(fields.ib_qp.offset);
        }
        Ok(fields)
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
        Ok(OpenedQp::Ring(Box::new(SendQueue::new(
            self.0.clone(),
            *qp,
        ))))
    }

    fn open_cq(
        &self,
        _: &dyn KernelMemory,
        address: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        Ok(Some(Box::new(Cq::new(self.0.clone(), address, qp))))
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
