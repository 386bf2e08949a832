//! The terms that every layer shares: kinds of event, facts, devices' names and code tables.

pub mod codes;
pub mod cqe;
pub mod device;
mod ending;
mod fact;
mod facts;
mod kind;

pub use ending::Ending;
pub use fact::Fact;
pub use facts::{Facts, Mask, Value, pci_slot};
pub use kind::{Kind, Layer};
