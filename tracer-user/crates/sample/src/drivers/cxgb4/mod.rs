//! Chelsio's iWARP adapters. Their send rings may lie on the chip, so only the driver's own record
//! of each request is read.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult};
use qptrace_trace::{DeviceFault, QpState, Qpn, Ring, Side, WcStatus};
use tracer_common::RingOffsets;

use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::Qp;
use crate::rdma::ring_buffer::{
    BAD_GEOMETRY, MAX_SCAN, OVERFULL, Odometer, Pages, RingBuffer, be32,
};
use crate::rdma::{
    AdapterSpec, Completion, CompletionQueue, Driver, DriverKind, DriverSpec, Health, Notification,
    OpenedQp, Outstanding, RingReading, SendRing,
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
    kind: DriverKind::Verbs(|layout, _| Ok(Box::new(Cxgb4::new(layout)?))),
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

offsets! {
    struct CqFields in "iw_cxgb4" {
        entry: "t4_cqe",
        cqn: "c4iw_cq.cq.cqid",
        entries: "c4iw_cq.cq.size",
        buffer: "c4iw_cq.cq.queue",
        consumer_index: "c4iw_cq.cq.cidx",
        generation: "c4iw_cq.cq.gen",
        /// Flushes, and completions that came out of order, wait in a second ring.
        software_buffer: "c4iw_cq.cq.sw_queue",
        software_index: "c4iw_cq.cq.sw_cidx",
        software_waiting: "c4iw_cq.cq.sw_in_use",
        flags: "c4iw_cq.cq.flags",
    }
}

const DEVICE_FATAL: u64 = 1;
const CQ_ARMED: u64 = 1 << 1;
const IS_SEND: u32 = 1 << 4;
const READ_RESPONSE: u32 = 2;
const TERMINATE: u32 = 7;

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
            outstanding: (0, 0),
        })))
    }

    fn open_cq(
        &self,
        _: &dyn KernelMemory,
        address: KernelAddress,
        _: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        Ok(self.cq.clone().map(|fields| {
            Box::new(Cq {
                fields,
                address,
                taken: Default::default(),
            }) as _
        }))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let flags = memory.optional(device, self.qp.device_flags)?;
        let fatal = flags.is_some_and(|flags| flags & DEVICE_FATAL != 0);
        Ok(fatal.then_some(DeviceFault::ErrorState).into())
    }
}

struct KernelRing {
    fields: Rc<QpFields>,
    qp: Qp,
    /// The slot of the first request that the last read found outstanding, and how many were.
    outstanding: (u32, u32),
}

/// iWARP's states, under the names that the driver gives them to its consumers.
fn qp_state(state: u64) -> Option<QpState> {
    use QpState::*;
    [Init, Rts, Err, Sqe, Sqd].get(state as usize).copied()
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let (f, qp) = (&*self.fields, self.qp.identity.address);
        let [head, tail, entries, receives, received] =
            memory.fields(qp, [f.head, f.tail, f.entries, f.receives, f.received])?;
        let ring = Ring::wrapping(head as u32, tail as u32, entries as u32).ok_or(OVERFULL)?;
        self.outstanding = (ring.tail, ring.outstanding);
        Ok(RingReading {
            qp_state: qp_state(memory.field(qp, f.state)?),
            recv: (!self.qp.has_srq).then_some(((received + receives) as u32, received as u32)),
            ..RingReading::new(ring)
        })
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let f = &*self.fields;
        let [records, entries] = memory.fields(self.qp.identity.address, [f.records, f.entries])?;
        let pages = Pages::Contiguous(KernelAddress(records));
        let ring = RingBuffer::new(pages, 0, entries, f.record.size.into())?;
        let (first, requests) = self.outstanding;
        let signaled = ring.decode(memory, first, requests, |_, record| {
            (*record.get(f.signaled.offset as usize)? != 0).then_some(())
        })?;
        Ok((requests <= MAX_SCAN).then_some(Outstanding {
            requests,
            signaled: signaled.len() as u32,
        }))
    }
}

struct Cq {
    fields: Rc<CqFields>,
    address: KernelAddress,
    /// For the adapter's ring, and for the driver's.
    taken: [Odometer; 2],
}

/// The adapter's ring as it stands.
struct Position {
    ring: RingBuffer,
    index: u32,
    generation: bool,
}

impl Position {
    /// Whether `entry` was written on the lap that the consumer is on.
    fn is_current(&self, entry: &[u8]) -> bool {
        (entry[entry.len() - 8] & 0x80 != 0) == self.generation
    }
}

fn status(code: u32) -> WcStatus {
    WcStatus(match code {
        0x01 | 0x03 | 0x04 => 8,
        0x02 => 4,
        0x05 => return WcStatus::GENERAL_ERROR,
        0x06 => 1,
        0x07 | 0x08 => 6,
        0x0c => return WcStatus::FLUSHED,
        _ => 19,
    })
}

/// `None` for an entry that was never written, and for one that the driver will drop.
fn decode(entry: &[u8]) -> Option<Completion> {
    let header = be32(entry, 0);
    let (qpn, code, opcode) = (header >> 12, header >> 5 & 0x1f, header & 0xf);
    (qpn != 0 && opcode != TERMINATE).then(|| Completion {
        qpn: Some(Qpn(qpn)),
        // The answer to a read comes marked as a receive, and completes a send request.
        side: Side::send_if(header & IS_SEND != 0 || opcode == READ_RESPONSE),
        side_is_a_guess: false,
        error: (code != 0).then(|| (status(code), Some(code))),
    })
}

impl Cq {
    fn ring(&self, buffer: u64, entries: u64) -> ReadResult<RingBuffer> {
        let pages = Pages::Contiguous(KernelAddress(buffer));
        RingBuffer::new(pages, 0, entries, self.fields.entry.size.into())
    }

    fn position(&self, memory: &dyn KernelMemory) -> ReadResult<Position> {
        let f = &*self.fields;
        let members = [f.buffer, f.entries, f.consumer_index, f.generation];
        let [buffer, entries, index, generation] = memory.fields(self.address, members)?;
        if index >= entries || generation > 1 {
            return Err(BAD_GEOMETRY);
        }
        Ok(Position {
            ring: self.ring(buffer, entries)?,
            index: index as u32,
            generation: generation == 1,
        })
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let f = &*self.fields;
        let members = [f.entries, f.consumer_index, f.generation, f.software_index];
        let [entries, index, generation, software_index] = memory
            .fields(self.address, members)?
            .map(|value| u32::from(value as u16));
        let hardware = self.taken[0].advance(index + (generation & 1) * entries, 2 * entries);
        Ok(hardware.wrapping_add(self.taken[1].advance(software_index, entries)))
    }

    fn waiting(&self, memory: &dyn KernelMemory, _: u32) -> ReadResult<Vec<Completion>> {
        let f = &*self.fields;
        let at = self.position(memory)?;
        let members = [f.software_buffer, f.software_index, f.software_waiting];
        let [buffer, first, count] = memory.fields(self.address, members)?;
        let software = self.ring(buffer, at.ring.entries.into())?;
        let mut waiting =
            software.decode(memory, first as u32, count as u32, |_, entry| decode(entry))?;
        let written = |index, entry: &[u8]| at.is_current(entry) == (index < at.ring.entries);
        waiting.extend(at.ring.decode_written(memory, at.index, written, decode)?);
        Ok(waiting)
    }

    fn taken(&self, memory: &dyn KernelMemory, _: u32, count: u32) -> ReadResult<Vec<Completion>> {
        let at = self.position(memory)?;
        let lap = at.ring.entries;
        at.ring
            .decode_before(memory, lap + at.index, count, |index, entry| {
                decode(entry).filter(|_| at.is_current(entry) == (index >= lap))
            })
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let [cqn, flags] = memory.fields(self.address, [self.fields.cqn, self.fields.flags])?;
        Ok(Notification {
            cqn: Some(cqn as u32),
            armed: Some(flags & CQ_ARMED != 0),
            ..Notification::default()
        })
    }
}
