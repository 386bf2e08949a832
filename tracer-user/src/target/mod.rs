//! The running kernel: its symbols, its struct layouts, its memory and its log.

pub mod bpf;
pub mod btf;
#[cfg(any(test, feature = "synthetic"))]
pub mod fake;
pub mod gate;
pub mod layout;
pub mod live;
mod memory;
pub mod modules;
pub mod peek;
pub mod prefetch;
pub mod process;
mod symbols;
pub mod xarray;

pub use layout::{Field, Layout, MissingField};
pub use memory::{KernelAddress, KernelMemory, ReadError, ReadResult, Span};
pub use symbols::Symbols;
