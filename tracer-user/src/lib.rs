//! qptrace tells which RDMA queue stopped completing, since when, and why.
//!
//! The command line and its JSON are the interface. This library exists only for the binary, and
//! for the programs that measure and package it.

mod cli;
mod redact;
mod render;
mod session;
mod setup;
#[cfg(any(test, feature = "synthetic"))]
#[allow(clippy::unwrap_used)]
mod synthetic;

pub use cli::{command_line, main};
#[cfg(feature = "synthetic")]
#[doc(hidden)]
pub use synthetic::bench::main as bench_synthetic;
