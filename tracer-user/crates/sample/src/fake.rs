//! A made-up node on which the real readers can run, for tests and benchmarks.

use qptrace_target::fake::{FakeMemory, FakeTarget};
use qptrace_target::{KernelAddress, Layout, Symbols};

use crate::rdma::netdev::NAMESPACES;

/// The struct layouts of Debian's 6.12, as JSON.
pub const LAYOUT: &str = include_str!("drivers/tests/layout.json");

/// The address of the core's own handler of a CQ's events.
pub const POLLING_HANDLER: u64 = 1;

/// A target on which the RDMA core and `driver` are loaded. `devices` is the core's table of devices.
pub fn target(
    memory: &FakeMemory,
    layout: &Layout,
    devices: KernelAddress,
    driver: &'static str,
) -> FakeTarget {
    let namespaces = memory.allocate(16);
    memory.set_pointer(namespaces, namespaces);

    let kallsyms = format!(
        "{devices:x} d devices\t[ib_core]\n{namespaces:x} D {NAMESPACES}\n\
         {POLLING_HANDLER:016x} t ib_cq_completion_softirq\t[ib_core]\n",
        devices = devices.0,
        namespaces = namespaces.0,
    );
    FakeTarget {
        memory: memory.clone(),
        layout: layout.clone(),
        symbols: Symbols::parse(kallsyms.as_bytes(), &[NAMESPACES], &["ib_core"]),
        modules: vec!["ib_core", "mlx5_core", driver],
        ..FakeTarget::default()
    }
}
