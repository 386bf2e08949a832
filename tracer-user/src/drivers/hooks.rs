//! What there is to hook, and the hooks that belong to no driver.

use crate::target::layout::{FieldSet, offsets};

offsets! {
    pub struct PciFields in "vmlinux" {
        pub driver_name: "pci_driver.name",
        pub device_name: "pci_dev.dev.kobj.name",
    }
}

pub const FIELDS: &[FieldSet] = &[PciFields::FIELDS];

#[derive(Clone, Copy, Debug)]
pub struct HookSpec {
    /// `None` for the kernel itself.
    pub module: Option<&'static str>,
    pub function: &'static str,
    pub role: Role,
    /// Some builds of the module lack it, and that is no cause for a warning.
    pub optional: bool,
}

/// Names the hardware's code for an asynchronous event, and tells whether it ends the queue.
pub type AsyncEvents = fn(u32) -> (&'static str, bool);

#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// `post_send(qp, wr, bad_wr, ...)`
    Post,
    /// `poll_cq(cq, n, wc)`
    Poll,
    /// A function of the data path whose calls are only counted.
    Hit,
    /// `dev_watchdog`, which runs on healthy interfaces too.
    Heartbeat,
    Transmit,
    TxPoll,
    TxOpen,
    TxTimeout,
    QpCreated,
    QpModified,
    QpDestroyed,
    Drain,
    /// `handler(member of the QP, code)`
    QpAsync(AsyncEvents),
    /// `handler(member of the CQ, code)`
    CqAsync(AsyncEvents),
    /// `handler(device, the QP's number, ib_event_type)`
    NumberedQpAsync,
    /// `handler(device, the CQ's number, ib_event_type)`
    NumberedCqAsync,
    /// `handler(device, CQ, QP, completion, ib_event_type)`
    CompletionAsync,
    DeviceEvent,
    PciProbe,
}

impl HookSpec {
    pub const fn new(module: &'static str, function: &'static str, role: Role) -> Self {
        Self {
            module: Some(module),
            function,
            role,
            optional: false,
        }
    }

    const fn built_in(function: &'static str, role: Role) -> Self {
        Self {
            module: None,
            ..Self::new("", function, role)
        }
    }

    pub const fn optional(self) -> Self {
        Self {
            optional: true,
            ..self
        }
    }
}

pub const KERNEL_HOOKS: &[HookSpec] = &[
    HookSpec::built_in("dev_watchdog", Role::Heartbeat),
    HookSpec::built_in("net_dev_xmit_timeout", Role::TxTimeout),
    HookSpec::built_in("local_pci_probe", Role::PciProbe),
];

/// The PCI drivers whose cards are there for RDMA.
pub const RDMA_PCI_DRIVERS: [&str; 9] = [
    "cxgb4",
    "efa",
    "erdma",
    "hfi1",
    "ib_mthca",
    "ib_qib",
    "mlx4_core",
    "mlx5_core",
    "vmw_pvrdma",
];
