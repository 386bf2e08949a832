//! The types that cross between the eBPF programs and user space.

#![no_std]

mod config;
mod event;
mod index;
mod peek;
mod slot;
mod timing;

pub use config::*;
pub use event::*;
pub use index::*;
pub use peek::*;
pub use slot::*;
pub use timing::*;
