//! qptrace tells which RDMA queue stopped completing, since when, and why.
//!
//! The command line and its JSON are the interface. This library exists for the binary alone.

mod cli;
mod consumers;
mod detect;
mod probes;
mod rdma;
mod sampler;

mod drivers;
mod explain;
mod fleet;
mod redact;
mod render;
mod session;
#[cfg(any(test, feature = "synthetic"))]
#[allow(clippy::unwrap_used)]
mod synthetic;
mod target;
#[cfg(test)]
mod testing;
mod trace;

pub use cli::main;
#[cfg(feature = "synthetic")]
#[doc(hidden)]
pub use synthetic::bench::main as bench_synthetic;
