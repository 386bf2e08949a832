//! ConnectX-2 and ConnectX-3.

mod cq;
mod discovery;
mod user;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};
use qptrace_trace::codes::IbEvent;
use qptrace_trace::counters::Sign;
use qptrace_trace::{DeviceFault, Opcode, Request};
use tracer_common::RingOffsets;

use self::cq::{Cq, CqFields, EqFields, decode, is_written, meaningful};
use self::user::{UserFields, UserQueues};
use super::mellanox::{self, ManagementQps, umem};
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::Qp;
use crate::rdma::ring_buffer::{Pages, RingBuffer};
use crate::rdma::{
    AdapterSpec, CompletionQueue, Driver, DriverKind, DriverSpec, Health, OpenedQp, Outstanding,
    RingReading, SendRing, Visibility,
};

const MODULE: &str = "mlx4_ib";

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[
        QpFields::FIELDS,
        BufferFields::FIELDS,
        CqFields::FIELDS,
        EqFields::FIELDS,
        HealthFields::FIELDS,
        UserFields::FIELDS,
        umem::fields_in(MODULE),
    ],
    hooks: &[
        // Drains do not go through the wrapper that the ops table holds.
        HookSpec::new(MODULE, "_mlx4_ib_post_send", Role::Post),
        HookSpec::new(MODULE, "mlx4_ib_poll_cq", Role::Poll),
        HookSpec::new(
            MODULE,
            "mlx4_ib_qp_event",
            Role::QpAsync(IbEvent::from_mellanox),
        ),
        HookSpec::new(
            MODULE,
            "mlx4_ib_cq_event",
            Role::CqAsync(IbEvent::from_mellanox),
        ),
    ],
    discovery: &[discovery::STEPS],
    kind: DriverKind::Verbs(|layout, symbols| {
        let fields = Fields::resolve(layout, symbols)?;
        Ok(Box::new(Mlx4(Rc::new(fields))))
    }),
    adapter: ADAPTER,
};

const ADAPTER: AdapterSpec = AdapterSpec {
    pci_drivers: &["mlx4_core"],
    counters: &[
        ("sq_num_rnr", Sign::PeerNotReady),
        ("rq_num_rnr", Sign::Refusal),
        ("sq_num_to", Sign::Timeout),
        ("sq_num_oos", Sign::Loss),
        ("rx_pause", Sign::Pause),
    ],
    ..AdapterSpec::NONE
};

offsets! {
    struct QpFields in "mlx4_ib" {
        core_qp: "mlx4_ib_qp.mqp",
        hardware_number: "mlx4_ib_qp.mqp.qpn",
        buffer: "mlx4_ib_qp.buf",
        head: "mlx4_ib_qp.sq.head",
        tail: "mlx4_ib_qp.sq.tail",
        max_post: "mlx4_ib_qp.sq.max_post",
        max_sge: "mlx4_ib_qp.sq.max_gs",
        entries: "mlx4_ib_qp.sq.wqe_cnt",
        offset: "mlx4_ib_qp.sq.offset",
        log_stride: "mlx4_ib_qp.sq.wqe_shift",
        recv_head: "mlx4_ib_qp.rq.head",
        recv_tail: "mlx4_ib_qp.rq.tail",
        signal_bits: "mlx4_ib_qp.sq_signal_bits",
        state: "mlx4_ib_qp.state",
    }
    optional {
        handles: "mlx4_ib_qp.sq.wrid",
    }
}

offsets! {
    struct BufferFields in "mlx4_ib" {
        direct: "mlx4_buf.direct.buf",
        list: "mlx4_buf.page_list",
        page: "mlx4_buf_list",
        pieces: "mlx4_buf.nbufs",
    }
}

offsets! {
    struct HealthFields in "mlx4_ib" {
        core_device: "mlx4_ib_dev.dev",
        persistent: "mlx4_dev.persist",
        state: "mlx4_dev_persistent.state",
    }
}

const DEVICE_INTERNAL_ERROR: u64 = 1 << 1;
/// Flips on each lap, in work requests, completions and events alike.
const OWNER: u8 = 0x80;
const OPCODE: u8 = 0x1f;
const REGISTER: u8 = 0x19;
const INVALIDATE: u8 = 0x1b;
/// These two share a byte of a work request.
const FENCE: u8 = 0x40;
const SEGMENTS: u8 = 0x3f;
const NO_USER_LAYOUT: &str =
    "the layout of mlx4_ib's user queues is not known; run \"qptrace layout --help\"";

/// The driver and the library both keep 2 kB and one request free, for the adapter to read ahead.
fn room_for_requests(entries: u32, log_stride: u32) -> u32 {
    entries.saturating_sub((2048 >> log_stride.min(31)) + 1)
}

/// Whether the request is the one that was posted at this index, and not a lap before.
fn is_posted(ring: &RingBuffer, index: u32, request: &[u8]) -> bool {
    (request[0] & OWNER != 0) == ring.is_odd_lap(index)
}

struct Fields {
    qp: QpFields,
    buffers: BufferFields,
    cq: Option<CqFields>,
    eq: Option<EqFields>,
    health: Option<HealthFields>,
    user: Option<UserQueues>,
}

impl Fields {
    fn resolve(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            qp: QpFields::resolve(layout)?,
            buffers: BufferFields::resolve(layout)?,
            cq: CqFields::resolve(layout).ok(),
            eq: EqFields::resolve(layout).ok(),
            health: HealthFields::resolve(layout).ok(),
            user: UserQueues::new(layout, symbols).ok(),
        })
    }

    fn pages(&self, memory: &dyn KernelMemory, buffer: KernelAddress) -> ReadResult<Pages> {
        let f = &self.buffers;
        Ok(match memory.fields(buffer, [f.direct, f.list, f.pieces])? {
            [direct, _, 1] => Pages::Contiguous(KernelAddress(direct)),
            [_, list, _] => Pages::Listed(KernelAddress(list), f.page),
        })
    }
}

struct Mlx4(Rc<Fields>);

impl Driver for Mlx4 {
    fn ring_offsets(&self) -> RingOffsets {
        let fields = &self.0.qp;
        RingOffsets {
            head: fields.head.offset,
            tail: fields.tail.offset,
            capacity: fields.max_post.offset,
            max_sge: fields.max_sge.offset,
            signal_all: fields.signal_bits.offset,
            signal_all_mask: u32::from(mellanox::WANTS_COMPLETION).to_be(),
            recv_tail: fields.recv_tail.offset,
            ..RingOffsets::NONE
        }
    }

    fn open_qp(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        if qp.user {
            return match &self.0.user {
                Some(user) => user.open_qp(memory, qp),
                None => Ok(OpenedQp::Unobserved(NO_USER_LAYOUT)),
            };
        }
        Ok(OpenedQp::Ring(Box::new(KernelRing {
            fields: self.0.clone(),
            qp: *qp,
            outstanding: (0, 0),
        })))
    }

    fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        if let Some(user) = self.0.user.as_ref().filter(|_| qp.user) {
            return user.open_cq(memory, address).map(Some);
        }
        let number = memory.field(qp.identity.address, self.0.qp.hardware_number)?;
        Ok(self.0.cq.map(|own| {
            Box::new(Cq {
                fields: self.0.clone(),
                own,
                address,
                management: ManagementQps::around(qp, number as u32),
            }) as _
        }))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let Some(fields) = self.0.health else {
            return Err(Health::UNKNOWN);
        };
        let core = memory.pointer(device + fields.core_device)?;
        let state = memory.field(memory.pointer(core + fields.persistent)?, fields.state)?;
        Ok((state & DEVICE_INTERNAL_ERROR != 0)
            .then_some(DeviceFault::ErrorState)
            .into())
    }

    fn visibility(&self) -> Visibility {
        let completions = self.0.cq.is_some();
        Visibility {
            completions,
            arming: completions,
            interrupts: completions,
            health: self.0.health.is_some(),
            ..Visibility::FULL
        }
    }

    fn async_argument(&self, role: Role) -> Option<Field> {
        match role {
            Role::QpAsync(_) => Some(self.0.qp.core_qp),
            _ => self.0.cq.map(|fields| fields.core_cq),
        }
    }
}

struct KernelRing {
    fields: Rc<Fields>,
    qp: Qp,
    /// The first request that the last read found outstanding, and how many were.
    outstanding: (u32, u32),
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let f = &self.fields.qp;
        let [head, tail, capacity, recv_head, recv_tail, state] = memory.fields(
            self.qp.identity.address,
            [
                f.head,
                f.tail,
                f.max_post,
                f.recv_head,
                f.recv_tail,
                f.state,
            ],
        )?;
        let recv = (!self.qp.has_srq).then_some((recv_head, recv_tail));
        let reading = mellanox::reading([head, tail, capacity], Some(state), recv)?;
        self.outstanding = (reading.ring.tail, reading.ring.outstanding);
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let (ring, (first, count)) = (self.requests(memory)?, self.outstanding);
        let flags = ring.decode(memory, first, count, |index, request| {
            is_posted(&ring, index, request).then(|| mellanox::is_signaled(request))
        })?;
        Ok(mellanox::count_requests(&flags, count))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let (ring, (first, count)) = (self.requests(memory).ok()?, self.outstanding);
        let decode = |index, bytes: &[u8]| {
            let opcode = match bytes[3] & OPCODE {
                _ if !is_posted(&ring, index, bytes) => return None,
                REGISTER => Opcode::RegMr,
                INVALIDATE => Opcode::LocalInv,
                other => mellanox::opcode(other),
            };
            let used = bytes.get(..mellanox::SEGMENT * usize::from(bytes[7] & SEGMENTS))?;
            let length =
                mellanox::data_segments(used, opcode, self.qp.qp_type).map(mellanox::data_length);
            Some(Request::new(
                opcode,
                length,
                mellanox::is_signaled(bytes),
                bytes[7] & FENCE != 0,
            ))
        };
        let request = ring
            .decode(memory, first, count.min(1), decode)
            .ok()?
            .pop()?;
        let handles =
            (self.fields.qp.handles).and_then(|own| memory.follow(self.qp.identity.address, own));
        let place = 8 * u64::from(first % ring.entries);
        Some((
            request,
            handles.and_then(|first| memory.pointer(first + place).ok()),
        ))
    }
}

impl KernelRing {
    fn requests(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let (f, qp) = (&self.fields.qp, self.qp.identity.address);
        let [entries, offset, log_stride] =
            memory.fields(qp, [f.entries, f.offset, f.log_stride])?;
        let pages = self.fields.pages(memory, qp + f.buffer)?;
        RingBuffer::masked(pages, offset, entries.wrapping_sub(1), log_stride)
    }
}
