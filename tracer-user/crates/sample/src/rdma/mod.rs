//! What holds for every driver: the RDMA core's tables, netdevs, rings, the traits that a driver
//! implements, and the search for struct offsets.

mod adapter;
pub mod block;
pub mod discovery;
mod driver;
pub mod hooks;
pub mod ib_core;
pub mod netdev;
pub mod netdev_state;
pub mod pci;
pub mod port;
pub mod port_history;
mod queue;
pub mod rdma_cm;
pub mod ring_buffer;
mod task;
mod untracked;

use qptrace_target::layout::FieldSet;

pub use self::adapter::*;
pub use self::driver::*;
pub use self::queue::*;
pub use self::untracked::*;

/// The members of the kernel's and the RDMA core's structs that are read under any driver.
pub const FIELDS: [&[FieldSet]; 8] = [
    ib_core::FIELDS,
    netdev::FIELDS,
    netdev_state::FIELDS,
    rdma_cm::FIELDS,
    pci::FIELDS,
    port::FIELDS,
    port_history::FIELDS,
    discovery::FIELDS,
];
