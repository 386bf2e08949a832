//! One folder for each driver, the list of them, and the readers for those that are loaded.

mod adapters;
mod cxgb4;
pub mod generic;
mod ipoib;
mod layouts;
mod mellanox;
mod mlx4;
mod mlx5;
mod mthca;
mod readers;
pub mod report;
mod resolver;
mod rxe;
#[cfg(test)]
mod tests;

use qptrace_target::Wanted;
use qptrace_target::layout::FieldSet;

pub use self::adapters::{counters, is_rdma_pci_driver, read_qp_dump, sign_of, signs_of};
pub use self::layouts::Revision;
pub use self::readers::{Readers, blind_spot};
pub use self::resolver::Sources;
use crate::rdma::hooks::{HookSpec, KERNEL_HOOKS, Role};
use crate::rdma::{self, DriverSpec, ib_core, netdev};

/// The drivers that have readers, in the order in which discovery goes through them. Any other
/// driver has the [`generic`] level.
pub const DRIVERS: &[DriverSpec] = &[
    mlx5::SPEC,
    mlx4::SPEC,
    mthca::SPEC,
    cxgb4::SPEC,
    rxe::SPEC,
    ipoib::SPEC,
    mlx5::netdev::SPEC,
];

/// The symbols and the modules that a target must be opened for.
pub fn wanted() -> Wanted {
    let hooks = KERNEL_HOOKS.iter().map(|hook| hook.function);
    let symbols = hooks.chain([netdev::NAMESPACES]);
    Wanted {
        symbols: symbols.collect(),
        modules: modules(),
    }
}

/// All hooks, in the order in which they are attached. The control path comes first, so that no
/// queue is counted before its end can be seen. Hooks that count nothing but their calls come last.
pub fn hooks() -> Vec<HookSpec> {
    let mut hooks = [KERNEL_HOOKS, ib_core::HOOKS].concat();
    hooks.extend(DRIVERS.iter().flat_map(|driver| driver.hooks));
    hooks.sort_by_key(|hook| matches!(hook.role, Role::Hit));
    hooks
}

/// Every module whose coming or going changes what we can see.
pub fn modules() -> Vec<&'static str> {
    let mut modules: Vec<_> = field_sets("").map(|set| set.module).collect();
    modules.sort_unstable();
    modules.dedup();
    modules.retain(|module| *module != "vmlinux");
    modules
}

/// Every path that is read of one module's structs.
pub fn paths_of(module: &str) -> impl Iterator<Item = &'static str> {
    let sets = field_sets(module).filter(move |set| set.module == module);
    sets.flat_map(FieldSet::paths)
}

/// All sets of fields. Those of the driver whose module is `first` come before the other drivers'.
fn field_sets(first: &str) -> impl Iterator<Item = &'static FieldSet> + use<> {
    let mut drivers = Vec::from_iter(DRIVERS);
    drivers.sort_by_key(|driver| driver.module != first);
    let of_drivers = drivers.into_iter().map(|driver| driver.fields);
    rdma::FIELDS.into_iter().chain(of_drivers).flatten()
}
