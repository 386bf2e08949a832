//! What there is to hook, and the hooks that belong to no driver.

use crate::target::KernelAddress;
use crate::trace::codes::IbEvent;

#[derive(Clone, Copy, Debug)]
pub struct HookSpec {
    /// `None` for the kernel itself.
    pub module: Option<&'static str>,
    pub function: &'static str,
    pub role: Role,
    /// Some builds of the module lack it, and that is no cause for a warning.
    pub optional: bool,
    /// Given only for a function that a device's table of operations led to.
    pub address: Option<KernelAddress>,
}

/// Translates the hardware's code for an asynchronous event.
pub type AsyncEvents = fn(u32) -> Option<IbEvent>;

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
            address: None,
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
