//! The driver for InfiniHost. Its older model, Tavor, has only registers, and Arbel also keeps
//! doorbell records in host memory.

mod cq;
mod discovery;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{
    KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadError, ReadResult,
};
use tracer_common::RingOffsets;

use self::cq::Cq;
use super::mellanox::completion::ManagementQps;
use super::mellanox::kernel_ring::KernelIndexes;
use super::mellanox::request::{count_requests, is_signaled};
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::{Qp, SIGNAL_ON_REQUEST};
use crate::rdma::ring_buffer::{Pages, RingBuffer, Run};
use crate::rdma::{
    AdapterSpec, CompletionQueue, Driver, DriverKind, DriverSpec, Health, OpenedQp, Outstanding,
    RingReading, SendRing, Visibility,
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
    kind: DriverKind::Verbs(|layout, _, page| {
        Ok(Box::new(Mthca(Rc::new(Fields::resolve(layout, page)?))))
    }),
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
        /// This is a union. It holds the buffer's address, or that of the buffer's list of pages.
        buffer: "mthca_qp.queue.page_list",
        list_element: "mthca_buf_list",
    }
}

offsets! {
    struct CqFields in "ib_mthca" {
        mask: "mthca_cq.ibcq.cqe",
        cqn: "mthca_cq.cqn",
        consumer_index: "mthca_cq.cons_index",
        is_direct: "mthca_cq.buf.is_direct",
        buffer: "mthca_cq.buf.queue.page_list",
        /// This is null on Tavor, which is armed through a register alone.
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

/// The layout that all of the driver's readers share.
struct Fields {
    qp: QpFields,
    cq: Option<CqFields>,
    device: Option<DeviceFields>,
    pci: Option<PciFields>,
    page: PageSize,
}

impl Fields {
    fn resolve(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            qp: QpFields::resolve(layout)?,
            cq: CqFields::resolve(layout).ok(),
            device: DeviceFields::resolve(layout).ok(),
            pci: PciFields::resolve(layout).ok(),
            page,
        })
    }

    /// The pages of a buffer, which is one piece if it is direct and else has a list of pages.
    fn pages(&self, is_direct: bool, buffer: KernelAddress) -> Pages {
        if is_direct {
            return Pages::Contiguous(buffer);
        }
        Pages::Listed {
            list: buffer,
            element_size: self.qp.list_element.size,
            page: self.page,
        }
    }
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
            driver: self.0.clone(),
            qp: *qp,
            outstanding: Run::default(),
        })))
    }

    fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        let number = memory.field(qp.identity.address, self.0.qp.hardware_number)?;
        let Some(fields) = self.0.cq else {
            return Ok(None);
        };
        Ok(Some(Box::new(Cq {
            driver: self.0.clone(),
            fields,
            address,
            device: qp.identity.device,
            management: ManagementQps::around(qp, number as u32),
        })))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let (Some(fields), Some(pci_fields)) = (&self.0.device, &self.0.pci) else {
            return Err(Health::UNKNOWN);
        };
        // A device is listed before it is first active. Its PCI function points at it only from
        // then.
        let pci = memory.pointer(device + fields.pci)?;
        let has_started = memory.pointer(pci + pci_fields.bound)? == device;
        let has_failed = has_started && memory.field(device, fields.active)? == 0;
        Ok(Health::in_error_state_if(has_failed))
    }

    fn visibility(&self) -> Visibility {
        let has_health = self.0.device.is_some() && self.0.pci.is_some();
        Visibility::of_adapter(self.0.cq.is_some(), has_health)
    }
}

struct KernelRing {
    driver: Rc<Fields>,
    qp: Qp,
    /// The requests that the last read found outstanding, by their slots.
    outstanding: Run,
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &self.driver.qp;
        let members = [
            fields.head,
            fields.tail,
            fields.entries,
            fields.last_completed,
            fields.recv_head,
            fields.recv_tail,
            fields.state,
        ];
        let [
            head,
            tail,
            capacity,
            last_completed,
            recv_head,
            recv_tail,
            state,
        ] = memory.fields(self.qp.identity.address, members)?;
        if capacity != 0 && last_completed >= capacity {
            return Err(ReadError::Implausible(
                "the last completed request lies outside the ring",
            ));
        }
        let indexes = KernelIndexes {
            head,
            tail,
            capacity,
            recv_head,
            recv_tail,
            state: Some(state),
        };
        let reading = indexes.reading(self.qp.has_srq)?;
        // Tavor's rings have any size, so once the tail has wrapped it no longer tells the slot.
        self.outstanding = Run {
            first: (last_completed as u32).wrapping_add(1),
            count: reading.ring.outstanding,
        };
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let fields = &self.driver.qp;
        let members = [
            fields.entries,
            fields.log_stride,
            fields.offset,
            fields.is_direct,
            fields.buffer,
            fields.signaling,
        ];
        let [entries, log_stride, offset, is_direct, buffer, signaling] =
            memory.fields(self.qp.identity.address, members)?;
        let pages = self.driver.pages(is_direct != 0, KernelAddress(buffer));
        let ring = RingBuffer::new(pages, offset, entries, 1 << log_stride.min(63))?;
        // Signaling every request is a setting of the QP, and leaves no mark in the ring.
        let signals_all = signaling != u64::from(SIGNAL_ON_REQUEST);
        let Run { first, count } = self.outstanding;
        let signaled = ring.decode(memory, first, count, |_, request| {
            Some(signals_all || is_signaled(request))
        })?;
        Ok(count_requests(&signaled, count))
    }
}
