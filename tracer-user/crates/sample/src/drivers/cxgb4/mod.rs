//! The driver for Chelsio's iWARP adapters. Their send rings may lie on the chip, so only the
//! driver's record of each request is read.

mod cq;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult};
use qptrace_trace::{QpState, Ring};
use tracer_common::RingOffsets;

use self::cq::{Cq, CqFields};
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::Qp;
use crate::rdma::ring_buffer::{MAX_SCAN, OVERFULL, Pages, RingBuffer, Run};
use crate::rdma::{
    AdapterSpec, CompletionQueue, Driver, DriverKind, DriverSpec, Health, OpenedQp, Outstanding,
    RingReading, SendRing,
};

const MODULE: &str = "iw_cxgb4";

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[QpFields::FIELDS, CqFields::FIELDS],
    hooks: &[
        HookSpec::new(MODULE, "c4iw_post_send", Role::Post),
        HookSpec::new(MODULE, "c4iw_poll_cq", Role::Poll),
        HookSpec::new(MODULE, "post_qp_event", Role::CompletionAsync),
    ],
    discovery: &[],
    kind: DriverKind::Verbs(|layout, _, _| Ok(Box::new(Cxgb4::new(layout)?))),
    adapter: AdapterSpec {
        pci_drivers: &["cxgb4"],
        ..AdapterSpec::NONE
    },
};

offsets! {
    struct QpFields in "iw_cxgb4" {
        head: "c4iw_qp.wq.sq.pidx",
        tail: "c4iw_qp.wq.sq.cidx",
        entries: "c4iw_qp.wq.sq.size",
        records: "c4iw_qp.wq.sq.sw_sq",
        record: "t4_swsqe",
        signaled: "t4_swsqe.signaled",
        receives: "c4iw_qp.wq.rq.in_use",
        received: "c4iw_qp.wq.rq.msn",
        signals_all: "c4iw_qp.sq_sig_all",
        state: "c4iw_qp.attr.state",
    }
    optional {
        device_flags: "c4iw_dev.rdev.flags",
    }
}

const DEVICE_FATAL: u64 = 1;

struct Cxgb4 {
    qp: Rc<QpFields>,
    cq: Option<Rc<CqFields>>,
}

impl Cxgb4 {
    fn new(layout: &Layout) -> Result<Self, MissingField> {
        Ok(Self {
            qp: Rc::new(QpFields::resolve(layout)?),
            cq: CqFields::resolve(layout).ok().map(Rc::new),
        })
    }
}

impl Driver for Cxgb4 {
    fn ring_offsets(&self) -> RingOffsets {
        RingOffsets {
            head: self.qp.head.offset,
            tail: self.qp.tail.offset,
            width: 2,
            signal_all: self.qp.signals_all.offset,
            signal_all_mask: u32::MAX,
            recv_tail: self.qp.received.offset,
            ..RingOffsets::NONE
        }
    }

    fn open_qp(&self, _: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        if qp.user {
            return Ok(OpenedQp::Unobserved("cxgb4's user queues are not read"));
        }
        Ok(OpenedQp::Ring(Box::new(KernelRing {
            fields: self.qp.clone(),
            qp: *qp,
            outstanding: Run::default(),
        })))
    }

    fn open_cq(
        &self,
        _: &dyn KernelMemory,
        address: KernelAddress,
        _: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        let Some(fields) = self.cq.clone() else {
            return Ok(None);
        };
        Ok(Some(Box::new(Cq::new(fields, address))))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let flags = memory.optional(device, self.qp.device_flags)?;
        let is_fatal = flags.is_some_and(|flags| flags & DEVICE_FATAL != 0);
        Ok(Health::in_error_state_if(is_fatal))
    }
}

struct KernelRing {
    fields: Rc<QpFields>,
    qp: Qp,
    /// The requests that the last read found outstanding, by their slots.
    outstanding: Run,
}

/// Translates one of iWARP's states into the name that the driver gives it for its consumers.
fn qp_state(state: u64) -> Option<QpState> {
    use QpState::*;
    [Init, Rts, Err, Sqe, Sqd].get(state as usize).copied()
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &*self.fields;
        let qp = self.qp.identity.address;
        let [head, tail, entries, receives, received] = memory.fields(
            qp,
            [
                fields.head,
                fields.tail,
                fields.entries,
                fields.receives,
                fields.received,
            ],
        )?;
        let ring = Ring::wrapping(head as u32, tail as u32, entries as u32).ok_or(OVERFULL)?;
        self.outstanding = Run {
            first: ring.tail,
            count: ring.outstanding,
        };
        Ok(RingReading {
            qp_state: qp_state(memory.field(qp, fields.state)?),
            recv: (!self.qp.has_srq).then_some(((received + receives) as u32, received as u32)),
            ..RingReading::new(ring)
        })
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let fields = &*self.fields;
        let [records, entries] =
            memory.fields(self.qp.identity.address, [fields.records, fields.entries])?;
        let pages = Pages::Contiguous(KernelAddress(records));
        let ring = RingBuffer::new(pages, 0, entries, fields.record.size.into())?;
        let Run {
            first,
            count: requests,
        } = self.outstanding;
        let mut signaled = 0;
        ring.scan(memory, first, requests, |_, record| {
            if record
                .get(fields.signaled.offset as usize)
                .is_some_and(|flag| *flag != 0)
            {
                signaled += 1;
            }
            true
        })?;
        Ok((requests <= MAX_SCAN).then_some(Outstanding { requests, signaled }))
    }
}
