//! InfiniHost: Tavor, and Arbel, which keeps doorbell records in host memory.

mod discovery;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult};
use qptrace_trace::{DeviceFault, EqState, Side};
use tracer_common::RingOffsets;

use super::mellanox::{self, ManagementQps};
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::{Qp, SIGNAL_ON_REQUEST};
use crate::rdma::ring_buffer::{Pages, RingBuffer};
use crate::rdma::{
    AdapterSpec, Completion, CompletionQueue, Driver, DriverKind, DriverSpec, Health, Notification,
    OpenedQp, Outstanding, RingReading, SendRing, Visibility,
};

const MODULE: &str = "ib_mthca";

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[
        QpFields::FIELDS,
        CqFields::FIELDS,
        DeviceFields::FIELDS,
        PciFields::FIELDS,
    ],
    hooks: &[
        HookSpec::new(MODULE, "mthca_tavor_post_send", Role::Post),
        HookSpec::new(MODULE, "mthca_arbel_post_send", Role::Post),
        HookSpec::new(MODULE, "mthca_poll_cq", Role::Poll),
        HookSpec::new(MODULE, "mthca_qp_event", Role::NumberedQpAsync),
        HookSpec::new(MODULE, "mthca_cq_event", Role::NumberedCqAsync),
    ],
    discovery: &[discovery::STEPS],
    kind: DriverKind::Verbs(|layout, _| Ok(Box::new(Mthca(Rc::new(Fields::resolve(layout)?))))),
    adapter: AdapterSpec {
        pci_drivers: &[MODULE],
        ..AdapterSpec::NONE
    },
};

offsets! {
    struct QpFields in "ib_mthca" {
        hardware_number: "mthca_qp.qpn",
        state: "mthca_qp.state",
        head: "mthca_qp.sq.head",
        tail: "mthca_qp.sq.tail",
        last_completed: "mthca_qp.sq.last_comp",
        entries: "mthca_qp.sq.max",
        max_sge: "mthca_qp.sq.max_gs",
        log_stride: "mthca_qp.sq.wqe_shift",
        recv_head: "mthca_qp.rq.head",
        recv_tail: "mthca_qp.rq.tail",
        signaling: "mthca_qp.sq_policy",
        offset: "mthca_qp.send_wqe_offset",
        is_direct: "mthca_qp.is_direct",
        /// A union, of the buffer's address and that of its list of pages.
        buffer: "mthca_qp.queue.page_list",
        page: "mthca_buf_list",
    }
}

offsets! {
    struct CqFields in "ib_mthca" {
        mask: "mthca_cq.ibcq.cqe",
        cqn: "mthca_cq.cqn",
        consumer_index: "mthca_cq.cons_index",
        is_direct: "mthca_cq.buf.is_direct",
        buffer: "mthca_cq.buf.queue.page_list",
        /// Null on Tavor, which is armed through a register alone.
        arm_record: "mthca_cq.arm_db",
        arm_sequence: "mthca_cq.arm_sn",
    }
}

offsets! {
    struct DeviceFields in "ib_mthca" {
        active: "mthca_dev.active",
        pci: "mthca_dev.pdev",
        eqs: "mthca_dev.eq_table.eq",
        eq: "mthca_eq",
        eqn: "mthca_eq.eqn",
        has_own_irq: "mthca_eq.have_irq",
        irq: "mthca_eq.msi_x_vector",
        consumer_index: "mthca_eq.cons_index",
        entries: "mthca_eq.nent",
        list: "mthca_eq.page_list",
    }
}

offsets! {
    struct PciFields in "vmlinux" {
        irq: "pci_dev.irq",
        bound: "pci_dev.dev.driver_data",
    }
}

/// Completions and events both take 32 bytes.
const LOG_ENTRY: u64 = 5;
/// The place of the one EQ for completions, after those for commands and other events.
const COMPLETION_EQ: u64 = 2;
const ERROR: u8 = 0xfe;
const ARM_SOLICITED: u32 = 1;

struct Fields {
    qp: QpFields,
    cq: Option<CqFields>,
    device: Option<(DeviceFields, PciFields)>,
}

impl Fields {
    fn resolve(layout: &Layout) -> Result<Self, MissingField> {
        Ok(Self {
            qp: QpFields::resolve(layout)?,
            cq: CqFields::resolve(layout).ok(),
            device: (DeviceFields::resolve(layout).ok()).zip(PciFields::resolve(layout).ok()),
        })
    }

    fn pages(&self, is_direct: u64, buffer: u64) -> Pages {
        match is_direct {
            0 => Pages::Listed(KernelAddress(buffer), self.qp.page),
            _ => Pages::Contiguous(KernelAddress(buffer)),
        }
    }
}

/// There are no laps: the adapter clears an entry's last bit, and the driver sets it again.
fn is_unread(entry: &[u8]) -> bool {
    entry[31] & 0x80 == 0
}

struct Mthca(Rc<Fields>);

impl Driver for Mthca {
    fn ring_offsets(&self) -> RingOffsets {
        let fields = &self.0.qp;
        RingOffsets {
            head: fields.head.offset,
            tail: fields.tail.offset,
            capacity: fields.entries.offset,
            max_sge: fields.max_sge.offset,
            signal_all: fields.signaling.offset,
            signal_all_mask: u32::MAX,
            signal_on_request: SIGNAL_ON_REQUEST,
            recv_tail: fields.recv_tail.offset,
            ..RingOffsets::NONE
        }
    }

    fn open_qp(&self, _: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        if qp.user {
            return Ok(OpenedQp::Unobserved("mthca's user queues are not read"));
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
        let number = memory.field(qp.identity.address, self.0.qp.hardware_number)?;
        Ok(self.0.cq.map(|own| {
            Box::new(Cq {
                fields: self.0.clone(),
                own,
                address,
                device: qp.identity.device,
                management: ManagementQps::around(qp, number as u32),
            }) as _
        }))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let Some((fields, function)) = self.0.device else {
            return Err(Health::UNKNOWN);
        };
        // A device is listed before it is first active. Its PCI function points at it only then.
        let pci = memory.pointer(device + fields.pci)?;
        let started = memory.pointer(pci + function.bound)? == device;
        let failed = started && memory.field(device, fields.active)? == 0;
        Ok(failed.then_some(DeviceFault::ErrorState).into())
    }

    fn visibility(&self) -> Visibility {
        let completions = self.0.cq.is_some();
        Visibility {
            completions,
            arming: completions,
            interrupts: completions,
            health: self.0.device.is_some(),
            ..Visibility::FULL
        }
    }
}

struct KernelRing {
    fields: Rc<Fields>,
    qp: Qp,
    /// The slot of the first request that the last read found outstanding, and how many were.
    outstanding: (u32, u32),
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let f = &self.fields.qp;
        let members = [
            f.head,
            f.tail,
            f.entries,
            f.last_completed,
            f.recv_head,
            f.recv_tail,
            f.state,
        ];
        let [head, tail, entries, last, recv_head, recv_tail, state] =
            memory.fields(self.qp.identity.address, members)?;
        if entries != 0 && last >= entries {
            return Err(ReadError::Implausible(
                "the last completed request lies outside the ring",
            ));
        }
        let recv = (!self.qp.has_srq).then_some((recv_head, recv_tail));
        let reading = mellanox::reading([head, tail, entries], Some(state), recv)?;
        // Tavor's rings have any size, so once the tail has wrapped it no longer tells the slot.
        self.outstanding = ((last as u32).wrapping_add(1), reading.ring.outstanding);
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let f = &self.fields.qp;
        let members = [
            f.entries,
            f.log_stride,
            f.offset,
            f.is_direct,
            f.buffer,
            f.signaling,
        ];
        let [entries, log_stride, offset, is_direct, buffer, signaling] =
            memory.fields(self.qp.identity.address, members)?;
        let stride = 1 << log_stride.min(63);
        let ring = RingBuffer::new(
            self.fields.pages(is_direct, buffer),
            offset,
            entries,
            stride,
        )?;
        // Signaling every request is a setting of the QP, and leaves no mark in the ring.
        let signals_all = signaling != u64::from(SIGNAL_ON_REQUEST);
        let (first, count) = self.outstanding;
        let flags = ring.decode(memory, first, count, |_, request| {
            Some(signals_all || mellanox::is_signaled(request))
        })?;
        Ok(mellanox::count_requests(&flags, count))
    }
}

struct Cq {
    fields: Rc<Fields>,
    own: CqFields,
    address: KernelAddress,
    device: KernelAddress,
    management: ManagementQps,
}

impl Cq {
    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let f = &self.own;
        let [mask, is_direct, buffer] =
            memory.fields(self.address, [f.mask, f.is_direct, f.buffer])?;
        RingBuffer::masked(self.fields.pages(is_direct, buffer), 0, mask, LOG_ENTRY)
    }

    fn decode(&self, entry: &[u8]) -> Completion {
        let (opcode, flags) = (entry[28], entry[29]);
        let failed = opcode & ERROR == ERROR;
        Completion {
            qpn: Some(self.management.qpn(mellanox::number(entry, 0))),
            side: Side::send_if(if failed { opcode & 1 } else { flags & 0x80 } != 0),
            side_is_a_guess: false,
            error: failed.then(|| mellanox::failure(entry[16], entry[17])),
        }
    }

    fn event_queue(&self, memory: &dyn KernelMemory, cqn: u32) -> Option<EqState> {
        let (f, function) = self.fields.device?;
        let eq = self.device + f.eqs + COMPLETION_EQ * u64::from(f.eq.size);
        let members = [
            f.eqn,
            f.has_own_irq,
            f.irq,
            f.consumer_index,
            f.entries,
            f.list,
        ];
        let [eqn, has_own_irq, mut irq, index, count, list] = memory.fields(eq, members).ok()?;
        if has_own_irq == 0 {
            let pci = memory.pointer(self.device + f.pci).ok()?;
            irq = memory.field(pci, function.irq).ok()?;
        }
        let ring = RingBuffer::masked(
            self.fields.pages(0, list),
            0,
            count.wrapping_sub(1),
            LOG_ENTRY,
        )
        .ok()?;
        mellanox::eq_state(memory, &ring, [eqn, irq, index], (cqn, 4), |_, entry| {
            is_unread(entry).then_some(entry)
        })
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        Ok(memory.field(self.address, self.own.consumer_index)? as u32)
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        self.entries(memory)?.decode_written(
            memory,
            first,
            |_, entry| is_unread(entry),
            |entry| Some(self.decode(entry)),
        )
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        self.entries(memory)?
            .decode_before(memory, end, count, |_, entry| {
                (!is_unread(entry)).then(|| self.decode(entry))
            })
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let f = &self.own;
        let [cqn, record, sequence] =
            memory.fields(self.address, [f.cqn, f.arm_record, f.arm_sequence])?;
        let mut notification = Notification {
            cqn: Some(cqn as u32),
            eq: self.event_queue(memory, cqn as u32),
            ..Notification::default()
        };
        if let Some(record) = KernelAddress(record).non_null() {
            let record = memory.be32(record + 4)?;
            let command = record & 7;
            let armed = command != 0 && u64::from(record >> 3 & 3) == sequence & 3;
            notification.armed = Some(armed);
            notification.polled_directly = armed && command == ARM_SOLICITED;
        }
        Ok(notification)
    }
}
