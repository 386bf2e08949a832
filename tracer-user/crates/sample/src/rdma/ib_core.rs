//! The RDMA core's own tables, which list every device and QP with no firmware command.

use std::net::Ipv6Addr;

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::xarray::Xarrays;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult, Symbols,
};
pub use qptrace_trace::QpType;
use qptrace_trace::{Peer, Qpn};
use tracer_common::{ABSENT, QpOffsets};

use super::hooks::{HookSpec, Role};
use super::task::TaskFields;

pub const MODULE: &str = "ib_core";

offsets! {
    pub struct CoreFields in "ib_core" {
        device_name: "ib_device.name",
        device_tables: "ib_device.res",
        table: "rdma_restrack_root",
        device: "ib_qp.device",
        pd: "ib_qp.pd",
        send_cq: "ib_qp.send_cq",
        recv_cq: "ib_qp.recv_cq",
        srq: "ib_qp.srq",
        real_qp: "ib_qp.real_qp",
        uobject: "ib_qp.uobject",
        qp_num: "ib_qp.qp_num",
        qp_type: "ib_qp.qp_type",
        entry: "ib_qp.res",
        cq_device: "ib_cq.device",
        cq_handler: "ib_cq.comp_handler",
        cq_context: "ib_cq.cq_context",
        driver_id: "ib_device.ops.driver_id",
    }
    optional {
        completion: "ib_wc",
        context: "ib_qp.qp_context",
        port: "ib_qp.port",
        task: "ib_qp.res.task",
        owner: "ib_pd.res.kern_name",
        entry_task: "rdma_restrack_entry.task",
    }
}

offsets! {
    /// The path to a peer, as a QP's owner gives it.
    struct PathFields in "ib_core" {
        path: "ib_qp_attr.ah_attr",
        kind: "rdma_ah_attr.type",
        lid: "rdma_ah_attr.ib.dlid",
        gid: "rdma_ah_attr.grh.dgid",
    }
}

pub const FIELDS: &[FieldSet] = &[
    CoreFields::FIELDS,
    TaskFields::FIELDS,
    PathFields::FIELDS,
    Xarrays::FIELDS,
];

pub const HOOKS: &[HookSpec] = &[
    HookSpec::new(MODULE, "rdma_restrack_add", Role::QpCreated),
    HookSpec::new(MODULE, "ib_destroy_qp_user", Role::QpDestroyed),
    HookSpec::new(MODULE, "_ib_modify_qp", Role::QpModified),
    // The compiler may put the next two inside this one.
    HookSpec::new(MODULE, "ib_drain_qp", Role::Drain),
    HookSpec::new(MODULE, "ib_drain_sq", Role::Drain),
    HookSpec::new(MODULE, "ib_drain_rq", Role::Drain),
    HookSpec::new(MODULE, "ib_dispatch_event", Role::DeviceEvent),
];

/// The `ib_sig_type` of a QP whose requests complete only if they ask to.
pub const SIGNAL_ON_REQUEST: u32 = 1;

/// Places in a device's array of resource tables.
#[derive(Clone, Copy)]
pub enum Table {
    ProtectionDomains = 0,
    Qps = 2,
    ConnectionIds = 3,
}

/// The module for each `rdma_driver_id`, which is fixed by the kernel's user interface.
const DRIVER_MODULES: [&str; 21] = [
    "",
    "mlx5_ib",
    "mlx4_ib",
    "iw_cxgb3",
    "iw_cxgb4",
    "ib_mthca",
    "bnxt_re",
    "ocrdma",
    "iw_nes",
    "irdma",
    "vmw_pvrdma",
    "qedr",
    "hns_roce",
    "usnic_verbs",
    "rdma_rxe",
    "hfi1",
    "ib_qib",
    "efa",
    "siw",
    "erdma",
    "mana_ib",
];

pub fn driver_module(driver_id: u64) -> Option<&'static str> {
    let name = DRIVER_MODULES.get(driver_id as usize)?;
    (!name.is_empty()).then_some(*name)
}

/// An `ib_device`.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub address: KernelAddress,
    pub name: String,
    pub module: Option<&'static str>,
    tables: KernelAddress,
}

/// The first words of a device's table of operations, which hold its data path.
pub type Operations = [KernelAddress; 16];

/// What tells a QP from another that took its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QpIdentity {
    pub address: KernelAddress,
    pub device: KernelAddress,
    pub number: Qpn,
}

#[derive(Clone, Copy, Debug)]
pub struct Qp {
    pub identity: QpIdentity,
    pub qp_type: QpType,
    /// The QP is a process's, and not the kernel's.
    pub user: bool,
    pub send_cq: KernelAddress,
    pub recv_cq: KernelAddress,
    pub has_srq: bool,
    pub pd: KernelAddress,
}

/// When a CQ's entries are taken.
#[derive(Clone, Copy, PartialEq)]
pub enum Polling {
    /// The consumer polls when it likes, and expects no event.
    Direct,
    /// The RDMA core polls at each event.
    AtEachEvent,
    /// The consumer gets the events, and does with them what it likes.
    ByOwnHandler,
}

pub struct IbCore {
    fields: CoreFields,
    tasks: Option<TaskFields>,
    paths: Option<PathFields>,
    xarrays: Xarrays,
    devices: KernelAddress,
    direct_handler: Option<KernelAddress>,
    polling_handlers: [Option<KernelAddress>; 2],
}

/// The `rdma_ah_attr_type` of a path that names its peer by a LID.
const INFINIBAND_PATH: u8 = 1;

const QP_GONE: ReadError = ReadError::Implausible("the QP was freed while it was read");

impl IbCore {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        let symbol = |name| symbols.address(Some(MODULE), name);
        Ok(Self {
            fields: CoreFields::resolve(layout)?,
            tasks: TaskFields::resolve(layout).ok(),
            paths: PathFields::resolve(layout).ok(),
            xarrays: Xarrays::resolve(layout)?,
            devices: symbol("devices").ok_or(MissingField("ib_core's table of devices"))?,
            direct_handler: symbol("ib_cq_completion_direct"),
            polling_handlers: ["ib_cq_completion_softirq", "ib_cq_completion_workqueue"]
                .map(symbol),
        })
    }

    pub fn qp_offsets(&self) -> QpOffsets {
        QpOffsets {
            uobject: self.fields.uobject.offset,
            qp_num: self.fields.qp_num.offset,
            qp_type: self.fields.qp_type.offset,
            restrack_entry: self.fields.entry.offset,
            wc_size: self.fields.completion.map_or(ABSENT, |whole| whole.size),
        }
    }

    pub fn devices(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<Device>> {
        let fields = &self.fields;
        let device = |(_, address): (u64, KernelAddress)| {
            let driver_id = memory.field(address, fields.driver_id)?;
            Ok(Device {
                address,
                name: memory.string(address + fields.device_name, 64)?,
                module: driver_module(driver_id),
                tables: memory.pointer(address + fields.device_tables)?,
            })
        };
        let entries = self.xarrays.entries(memory, self.devices)?;
        entries.into_iter().map(device).collect()
    }

    pub fn operations(&self, memory: &dyn KernelMemory, device: &Device) -> ReadResult<Operations> {
        let first = self.fields.driver_id.offset;
        let words = std::array::from_fn(|index| Field::new(first + 8 * index as u32, 8));
        Ok(memory.fields(device.address, words)?.map(KernelAddress))
    }

    /// The `rdma_restrack_entry` of each resource in one of a device's tables, with its index.
    pub fn resources(
        &self,
        memory: &dyn KernelMemory,
        device: &Device,
        table: Table,
    ) -> ReadResult<Vec<(u64, KernelAddress)>> {
        let table = device.tables + table as u64 * u64::from(self.fields.table.size);
        self.xarrays.entries(memory, table)
    }

    /// The index and the address of each of a device's QPs. The index is the QP's number, and for
    /// QP0 and QP1 it holds the port too.
    pub fn qps(
        &self,
        memory: &dyn KernelMemory,
        device: &Device,
    ) -> ReadResult<Vec<(u64, KernelAddress)>> {
        let mut qps = self.resources(memory, device, Table::Qps)?;
        for (_, address) in &mut qps {
            *address = *address - self.fields.entry;
        }
        Ok(qps)
    }

    pub fn identity(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
    ) -> ReadResult<QpIdentity> {
        let fields = &self.fields;
        let [device, real_qp, number] =
            memory.fields(address, [fields.device, fields.real_qp, fields.qp_num])?;
        if real_qp != address.0 {
            return Err(QP_GONE);
        }
        Ok(QpIdentity {
            address,
            device: KernelAddress(device),
            number: Qpn(number as u32),
        })
    }

    /// Fails if the QP is no longer at its address.
    pub fn confirm(&self, memory: &dyn KernelMemory, qp: &QpIdentity) -> ReadResult<()> {
        if self.identity(memory, qp.address)? != *qp {
            return Err(QP_GONE);
        }
        Ok(())
    }

    pub fn qp(&self, memory: &dyn KernelMemory, address: KernelAddress) -> ReadResult<Qp> {
        let fields = &self.fields;
        let [pd, send_cq, recv_cq, srq, uobject, qp_type] = memory.fields(
            address,
            [
                fields.pd,
                fields.send_cq,
                fields.recv_cq,
                fields.srq,
                fields.uobject,
                fields.qp_type,
            ],
        )?;
        Ok(Qp {
            identity: self.identity(memory, address)?,
            qp_type: QpType(qp_type as u32),
            user: uobject != 0,
            send_cq: KernelAddress(send_cq),
            recv_cq: KernelAddress(recv_cq),
            has_srq: srq != 0,
            pd: KernelAddress(pd),
        })
    }

    /// `None` until the QP has left its first state.
    pub fn port(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<u32> {
        let port = memory.field(qp.identity.address, self.fields.port?).ok()?;
        let port = port as u32;
        (port != 0).then_some(port)
    }

    /// The module behind a kernel QP. The QP itself often names only the connection manager.
    pub fn owning_module(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<String> {
        let name = memory.follow(qp.pd, self.fields.owner?)?;
        memory.string(name, 64).ok()
    }

    /// The thread that made a user QP.
    pub fn task_of(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<KernelAddress> {
        if !qp.user {
            return None;
        }
        memory.follow(qp.identity.address, self.fields.task?)
    }

    /// The thread that made the resource with this `rdma_restrack_entry`.
    pub fn task_of_entry(
        &self,
        memory: &dyn KernelMemory,
        entry: KernelAddress,
    ) -> Option<KernelAddress> {
        memory.follow(entry, self.fields.entry_task?)
    }

    /// The pid and command behind a user QP.
    pub fn owning_process(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<(u32, String)> {
        self.process(memory, self.task_of(memory, qp)?)
    }

    /// The pid and the command of a thread's process.
    pub fn process(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<(u32, String)> {
        self.tasks?.process(memory, task)
    }

    /// Whether a thread's process is stopped, traced or frozen.
    pub fn is_task_stopped(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<bool> {
        self.tasks?.is_process_stopped(memory, task)
    }

    /// Where the path lies in the attributes that a QP is modified with.
    pub fn path_member(&self) -> Option<Field> {
        Some(self.paths?.path)
    }

    /// Names the far end of a path, from the path's first bytes.
    pub fn peer_of_path(&self, path: &[u8]) -> Option<Peer> {
        let fields = self.paths?;
        let member = |field: Field| path.get(field.offset as usize..);
        if *member(fields.kind)?.first()? == INFINIBAND_PATH {
            let lid = u16::from_le_bytes(*member(fields.lid)?.first_chunk()?);
            return Some(Peer::Lid(lid));
        }
        let gid = Ipv6Addr::from(*member(fields.gid)?.first_chunk::<16>()?);
        (!gid.is_unspecified()).then(|| Peer::Address(gid.to_canonical()))
    }

    /// The pointer that a QP's consumer keeps in the QP.
    pub fn qp_context(&self, memory: &dyn KernelMemory, qp: &Qp) -> Option<KernelAddress> {
        memory.follow(qp.identity.address, self.fields.context?)
    }

    pub fn cq_context(
        &self,
        memory: &dyn KernelMemory,
        cq: KernelAddress,
    ) -> Option<KernelAddress> {
        memory.follow(cq, self.fields.cq_context)
    }

    /// How many entries a CQ's consumer may count on. The number follows the CQ's context in every
    /// kernel.
    pub fn cq_capacity(&self, memory: &dyn KernelMemory, cq: KernelAddress) -> Option<u64> {
        memory
            .field(cq + self.fields.cq_context, Field::new(8, 4))
            .ok()
    }

    /// Whether the core polls the CQ, and calls a function for each completion.
    pub fn calls_back(&self, memory: &dyn KernelMemory, cq: KernelAddress) -> bool {
        let handler = memory.follow(cq, self.fields.cq_handler);
        handler.is_some()
            && (handler == self.direct_handler || self.polling_handlers.contains(&handler))
    }

    /// When the entries of a CQ of `qp` are taken. The CQ's handler tells this on every kernel,
    /// whereas the values of `ib_poll_context` have changed.
    pub fn polling(
        &self,
        memory: &dyn KernelMemory,
        cq: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Polling> {
        let [device, handler] =
            memory.fields(cq, [self.fields.cq_device, self.fields.cq_handler])?;
        if device != qp.identity.device.0 {
            return Err(ReadError::Implausible(
                "the QP's CQ belongs to another device",
            ));
        }
        let handler = KernelAddress(handler).non_null();
        if handler.is_none() || handler == self.direct_handler {
            Ok(Polling::Direct)
        } else if self.polling_handlers.contains(&handler) {
            Ok(Polling::AtEachEvent)
        } else {
            Ok(Polling::ByOwnHandler)
        }
    }
}
