//! What a driver tells of itself, and what it can be asked once its layout is known.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};

use qptrace_target::layout::FieldSet;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult, Symbols,
};
use qptrace_trace::DeviceFault;
use tracer_common::RingOffsets;

use super::discovery::{Check, Step};
use super::hooks::{HookSpec, Role};
use super::ib_core::{IbCore, Qp};
use super::netdev::{Netdev, TxQueue};
use super::{AdapterSpec, CompletionQueue, SendRing, UntrackedQp, Visibility};

/// One kernel module.
pub struct DriverSpec {
    pub module: &'static str,
    pub fields: &'static [FieldSet],
    pub hooks: &'static [HookSpec],
    /// How to find its fields with no BTF. Each step builds on those before it.
    pub discovery: &'static [&'static [Step]],
    pub kind: DriverKind,
    pub adapter: AdapterSpec,
}

pub enum DriverKind {
    Verbs(Open<dyn Driver>),
    /// It has netdev send queues of its own.
    Netdev(InterfaceSpec<dyn NetdevDriver>, SendQueueSpec),
    /// An upper-layer protocol, whose interfaces run over any RDMA device.
    Ulp(InterfaceSpec<dyn UlpDriver>),
}

pub type Open<T> = fn(&Layout, &Symbols) -> Result<Box<T>, MissingField>;

pub struct InterfaceSpec<T: ?Sized> {
    pub check: Check,
    pub open: Open<T>,
}

pub struct SendQueueSpec {
    /// The verbs driver on whose devices a ULP's offloaded interfaces use these queues too.
    pub verbs_module: &'static str,
    /// The function that those interfaces send with.
    pub offloaded_send: &'static str,
    /// The paths of head and tail, which discovery may correct while a queue is being sampled.
    pub indexes: &'static [&'static str],
}

/// The module behind each table that may be a `net_device_ops`. Vendor trees add such tables, so
/// they are not known by a list.
pub fn netdev_owners(
    drivers: &[DriverSpec],
    symbols: &Symbols,
) -> BTreeMap<KernelAddress, &'static str> {
    let with_interfaces = drivers
        .iter()
        .filter(|driver| !matches!(driver.kind, DriverKind::Verbs(_)));
    let modules = with_interfaces.map(|driver| driver.module);
    let tables = modules.flat_map(|module| {
        symbols
            .named_with(module, "_ops")
            .map(move |ops| (ops, module))
    });
    tables.collect()
}

impl DriverSpec {
    pub fn send_queues(&self) -> Option<&SendQueueSpec> {
        match &self.kind {
            DriverKind::Netdev(_, queues) => Some(queues),
            _ => None,
        }
    }
}

/// A verbs driver whose layout is known.
pub trait Driver {
    /// What the probes need in order to find a QP's send ring.
    fn ring_offsets(&self) -> RingOffsets;

    fn open_qp(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp>;

    /// A CQ of a QP that `open_qp` could read. `None` if its entries cannot be.
    fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        cq: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>>;

    /// What the driver has already concluded about the adapter, from host memory alone.
    fn health(&self, _: &dyn KernelMemory, _device: KernelAddress) -> ReadResult<Health> {
        Ok(Health::default())
    }

    /// The same of each PCI function that it drives, RDMA device or not.
    fn cards(&self, _: &dyn KernelMemory) -> Vec<Card> {
        Vec::new()
    }

    /// A number that a later QP with this one's address and number would not have.
    fn incarnation(&self, _: &dyn KernelMemory, _qp: KernelAddress) -> Option<u64> {
        None
    }

    /// A connected QP's peer, where the driver keeps it.
    fn peer(&self, _: &dyn KernelMemory, _: &Qp) -> Option<IpAddr> {
        None
    }

    /// The device's QPs that the RDMA core does not know of. `domains` are the entries of its
    /// protection domains. It is asked in each pass, and unless `is_thorough` may look only for news.
    fn untracked_qps(
        &self,
        _: &dyn KernelMemory,
        _device: KernelAddress,
        _domains: &[KernelAddress],
        _is_thorough: bool,
    ) -> Vec<UntrackedQp> {
        Vec::new()
    }

    fn visibility(&self) -> Visibility {
        Visibility::FULL
    }

    /// For a [`Role::QpAsync`] or [`Role::CqAsync`] hook: the member of the QP or CQ that the
    /// function's first argument points at.
    fn async_argument(&self, _: Role) -> Option<Field> {
        None
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Health {
    pub fault: Option<DeviceFault>,
    /// The code of an error that the firmware reports while it goes on running.
    pub syndrome: Option<u8>,
    /// Set if the driver has entered its error state with no error, after it stopped checking the
    /// adapter: as for an unbind or a firmware reset. It is the jiffies of about that moment.
    pub stopped_on_purpose: Option<u32>,
}

pub struct Card {
    pub pci_address: String,
    pub health: Health,
    /// It is a virtual function, and has a fault or a syndrome.
    pub is_unwell_virtual: bool,
}

impl Health {
    pub fn is_unwell(&self) -> bool {
        self.fault.is_some() || self.syndrome.is_some()
    }

    pub const UNKNOWN: ReadError = ReadError::Implausible("the offsets of that are not known");
}

impl From<Option<DeviceFault>> for Health {
    fn from(fault: Option<DeviceFault>) -> Self {
        Self {
            fault,
            ..Self::default()
        }
    }
}

pub enum OpenedQp {
    Ring(Box<dyn SendRing>),
    /// It only passes its requests on to this QP, which is shown in its place.
    FrontFor(KernelAddress),
    Unobserved(&'static str),
}

/// A reader, or why there can be none.
pub type RingOrReason = Result<Box<dyn SendRing>, &'static str>;

impl dyn Driver + '_ {
    /// The QP that really holds the ring, and its reader.
    pub fn open_ring(
        &self,
        memory: &dyn KernelMemory,
        core: &IbCore,
        mut qp: Qp,
    ) -> ReadResult<(Qp, RingOrReason)> {
        let mut opened = self.open_qp(memory, &qp)?;
        if let OpenedQp::FrontFor(hardware) = opened {
            qp = core.qp(memory, hardware)?;
            opened = self.open_qp(memory, &qp)?;
        }
        let ring = match opened {
            OpenedQp::Ring(ring) => Ok(ring),
            OpenedQp::Unobserved(reason) => Err(reason),
            OpenedQp::FrontFor(_) => Err("it only leads to another QP"),
        };
        Ok((qp, ring))
    }
}

pub trait NetdevDriver {
    fn ring_offsets(&self) -> RingOffsets;
    /// Where in a send queue its CQ lies.
    fn cq_member(&self) -> Field;
    fn visibility(&self) -> Visibility;
    /// Those that are open. `offloaded` is a ULP's interface, not one of the driver's own.
    fn send_queues(
        &self,
        memory: &dyn KernelMemory,
        netdev: &Netdev,
        offloaded: bool,
    ) -> ReadResult<Vec<SendQueue>>;
    fn open(&self, queue: SendQueue) -> (Box<dyn SendRing>, Box<dyn CompletionQueue>);
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SendQueue {
    pub address: KernelAddress,
    pub number: u32,
    pub tx_queue: TxQueue,
}

pub trait UlpDriver {
    fn interface(&self, memory: &dyn KernelMemory, netdev: &Netdev) -> ReadResult<UlpInterface>;
    /// The GID that a connected send QP leads to. `connection` is the QP's context.
    fn peer(
        &self,
        memory: &dyn KernelMemory,
        connection: KernelAddress,
        qp: KernelAddress,
    ) -> Option<Ipv6Addr>;
}

#[derive(Clone, Copy, Debug)]
pub struct UlpInterface {
    /// The ULP's private struct, which is also the context of its QPs' CQs.
    pub client: KernelAddress,
    pub device: KernelAddress,
    pub port: u32,
    /// It sends through the adapter's netdev queues, and not through verbs QPs.
    pub offloaded: bool,
    pub mode: &'static str,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_its_modules_whatever_the_vendor_calls_its_table() {
        let unused = |_: &Layout, _: &Symbols| Err(MissingField(""));
        let kind = DriverKind::Ulp(InterfaceSpec {
            check: |_| Ok(()),
            open: unused,
        });
        let ulp = DriverSpec {
            module: "ulp",
            fields: &[],
            hooks: &[],
            discovery: &[],
            kind,
            adapter: AdapterSpec::NONE,
        };
        let kallsyms = b"ffffffffc0000010 r ulp_netdev_ops_pf_sw_tss\t[ulp]\n\
                         ffffffffc0000020 r other_netdev_ops\t[other]\n";
        let owners = netdev_owners(&[ulp], &Symbols::parse(kallsyms, &[], &["ulp", "other"]));
        assert_eq!(
            Vec::from_iter(owners),
            [(KernelAddress(0xffff_ffff_c000_0010), "ulp")]
        );
    }
}
