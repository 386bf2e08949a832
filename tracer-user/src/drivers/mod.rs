//! One file per driver: which functions to hook, which fields it needs, how to read a ring.

mod cxgb4;
pub mod hooks;
pub mod ib_core;
pub mod ipoib;
mod mellanox;
mod mlx4;
pub mod mlx5;
mod mthca;
pub mod netdev;
pub mod rdma_cm;
mod readers;
mod rxe;
mod slots;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use tracer_common::RingOffsets;

use self::hooks::{HookSpec, Role};
use self::ib_core::Qp;
pub use self::readers::*;
use crate::target::layout::FieldSet;
use crate::target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};
use crate::trace::{DeviceFault, Qpn};

/// Every verbs driver that we can read. Any other's QPs are listed as unobserved.
pub const DRIVERS: &[DriverSpec] = &[mlx5::SPEC, mlx4::SPEC, mthca::SPEC, cxgb4::SPEC, rxe::SPEC];

pub struct DriverSpec {
    pub module: &'static str,
    pub fields: &'static [FieldSet],
    pub hooks: &'static [HookSpec],
    pub open: fn(&Layout, &Symbols) -> Opened,
}

pub type Opened = Result<Box<dyn Driver>, MissingField>;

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
    fn fault(
        &self,
        _: &dyn KernelMemory,
        _device: KernelAddress,
    ) -> ReadResult<Option<DeviceFault>> {
        Ok(None)
    }

    /// A connected QP's peer, where the driver keeps it.
    fn peer(&self, _: &dyn KernelMemory, _: &Qp) -> Option<IpAddr> {
        None
    }

    /// The device's QPs that the RDMA core does not know of. `domains` are the entries of its
    /// protection domains.
    fn bypassing_qps(
        &self,
        _: &dyn KernelMemory,
        _device: KernelAddress,
        _domains: &[KernelAddress],
    ) -> Vec<BypassingQp> {
        Vec::new()
    }

    fn sight(&self) -> Sight {
        Sight::FULL
    }

    /// For a [`Role::QpAsync`] or [`Role::CqAsync`] hook: the member of the QP or CQ that the
    /// function's first argument points at.
    fn async_argument(&self, _: Role) -> Option<Field> {
        None
    }
}

pub enum OpenedQp {
    Ring(Box<dyn SendRing>),
    /// It only passes its requests on to this QP, which is shown in its place.
    FrontFor(KernelAddress),
    Unobserved(&'static str),
}

/// A process's QP that can be listed, and no more.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BypassingQp {
    pub address: KernelAddress,
    pub number: Qpn,
    /// The entry of a resource of the same process.
    pub owner: KernelAddress,
    pub reason: &'static str,
}

/// Every module whose coming or going changes what we can see.
pub fn modules() -> Vec<&'static str> {
    let mut modules: Vec<_> = field_sets().map(|set| set.module).collect();
    modules.sort_unstable();
    modules.dedup();
    modules.retain(|module| *module != "vmlinux");
    modules
}

/// Every path that is read of one module's structs.
pub fn paths_of(module: &str) -> impl Iterator<Item = &'static str> {
    let own = field_sets().filter(move |set| set.module == module);
    own.flat_map(FieldSet::paths)
}

pub fn field_sets() -> impl Iterator<Item = &'static FieldSet> {
    let shared = [
        ib_core::FIELDS,
        netdev::FIELDS,
        ipoib::FIELDS,
        rdma_cm::FIELDS,
        mlx5::netdev::FIELDS,
        hooks::FIELDS,
    ];
    let drivers = DRIVERS.iter().map(|driver| driver.fields);
    shared.into_iter().chain(drivers).flatten()
}
