//! ConnectX-2 and ConnectX-3.

mod discovery;
mod user;

use std::rc::Rc;

use tracer_common::RingOffsets;

use self::user::{UserFields, UserQueues};
use super::mellanox::{self, ManagementQps, umem};
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::Qp;
use crate::rdma::ring_buffer::{BAD_GEOMETRY, Pages, RingBuffer};
use crate::rdma::{
    Completion, CompletionQueue, Driver, DriverKind, DriverSpec, Health, Notification, OpenedQp,
    Outstanding, RingReading, SendRing, Visibility,
};
use crate::target::layout::offsets;
use crate::target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};
use crate::trace::codes::IbEvent;
use crate::trace::{DeviceFault, EqState, Opcode, Request, Side};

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
    struct CqFields in "mlx4_ib" {
        core_cq: "mlx4_ib_cq.mcq",
        mask: "mlx4_ib_cq.ibcq.cqe",
        buffer: "mlx4_ib_cq.buf.buf",
        stride: "mlx4_ib_cq.buf.entry_size",
        consumer_index: "mlx4_ib_cq.mcq.cons_index",
        cqn: "mlx4_ib_cq.mcq.cqn",
        arm_record: "mlx4_ib_cq.mcq.arm_db",
        arm_sequence: "mlx4_ib_cq.mcq.arm_sn",
    }
}

offsets! {
    struct EqFields in "mlx4_core" {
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

offsets! {
    struct HealthFields in "mlx4_ib" {
        core_device: "mlx4_ib_dev.dev",
        persistent: "mlx4_dev.persist",
        state: "mlx4_dev_persistent.state",
    }
}

const DEVICE_INTERNAL_ERROR: u64 = 1 << 1;
/// The part of a completion or an event that has meaning, whatever room it takes.
const ENTRY: usize = 32;
/// Flips on each lap, in work requests, completions and events alike.
const OWNER: u8 = 0x80;
const IS_SEND: u8 = 0x40;
const OPCODE: u8 = 0x1f;
const REGISTER: u8 = 0x19;
const INVALIDATE: u8 = 0x1b;
/// These two share a byte of a work request.
const FENCE: u8 = 0x40;
const SEGMENTS: u8 = 0x3f;
const RESIZE: u8 = 0x16;
const ERROR: u8 = 0x1e;
const ARM_SOLICITED: u32 = 1;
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

struct Cq {
    fields: Rc<Fields>,
    own: CqFields,
    address: KernelAddress,
    management: ManagementQps,
}

/// A completion lies in the second half of 64 bytes, and at the start of any other size.
fn meaningful(entry: &[u8]) -> &[u8] {
    &entry[if entry.len() == 64 { ENTRY } else { 0 }..]
}

fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
    (entry[ENTRY - 1] & OWNER != 0) == ring.is_odd_lap(index)
}

fn decode(entry: &[u8], management: ManagementQps) -> Option<Completion> {
    let entry = meaningful(entry);
    let last = entry[ENTRY - 1];
    (last & OPCODE != RESIZE).then(|| Completion {
        qpn: Some(management.qpn(mellanox::number(entry, 0))),
        side: Side::send_if(last & IS_SEND != 0),
        side_is_a_guess: false,
        error: (last & OPCODE == ERROR).then(|| mellanox::failure(entry[27], entry[26])),
    })
}

fn entries(pages: Pages, count: u64, stride: u64) -> ReadResult<RingBuffer> {
    if !matches!(stride, 32 | 64 | 128 | 256) {
        return Err(BAD_GEOMETRY);
    }
    RingBuffer::masked(pages, 0, count.wrapping_sub(1), stride.ilog2().into())
}

impl Cq {
    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let [mask, stride] = memory.fields(self.address, [self.own.mask, self.own.stride])?;
        let pages = self.fields.pages(memory, self.address + self.own.buffer)?;
        entries(pages, mask.wrapping_add(1), stride)
    }

    fn event_queue(&self, memory: &dyn KernelMemory, cqn: u32) -> Option<EqState> {
        let f = self.fields.eq?;
        let core = self.address + self.own.core_cq;
        let eq = memory.pointer(core + f.tasklet_of_cq).ok()? - f.tasklet;
        let members = [f.device, f.eqn, f.irq, f.consumer_index, f.entries, f.list];
        let [device, eqn, irq, index, count, list] = memory.fields(eq, members).ok()?;
        let [stride, in_second_half] = memory
            .fields(KernelAddress(device), [f.stride, f.in_second_half])
            .ok()?;
        let pages = Pages::Listed(KernelAddress(list), self.fields.buffers.page);
        let ring = entries(pages, count, stride).ok()?;
        let skip = ENTRY * usize::from(in_second_half != 0 && stride > 32);
        mellanox::eq_state(
            memory,
            &ring,
            [eqn, irq, index],
            (cqn, 4),
            |index, entry| Some(&entry[skip..]).filter(|event| is_written(&ring, index, event)),
        )
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        Ok(memory.field(self.address, self.own.consumer_index)? as u32)
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let ring = self.entries(memory)?;
        let written = |index, entry: &[u8]| is_written(&ring, index, meaningful(entry));
        ring.decode_written(memory, first, written, |entry| {
            decode(entry, self.management)
        })
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        let ring = self.entries(memory)?;
        ring.decode_before(memory, end, count, |index, entry| {
            decode(entry, self.management).filter(|_| is_written(&ring, index, meaningful(entry)))
        })
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let f = &self.own;
        let [cqn, record, sequence] =
            memory.fields(self.address, [f.cqn, f.arm_record, f.arm_sequence])?;
        let record = memory.be32(KernelAddress(record))?;
        let command = record >> 24 & 3;
        // Arming copies the sequence number into the record, and handling an event advances it.
        let armed = command != 0 && u64::from(record >> 28 & 3) == sequence & 3;
        Ok(Notification {
            cqn: Some(cqn as u32),
            armed: Some(armed),
            polled_directly: armed && command == ARM_SOLICITED,
            eq: self.event_queue(memory, cqn as u32),
        })
    }
}
