//! The [`Record`] type and its file format, which docs/trace-format.md describes.

pub mod codes;
mod decompress;
mod node;
mod pieces;
mod queue;
pub mod reader;
mod record;
#[allow(dead_code)]
mod sequential_map;
#[cfg(test)]
mod tests;
mod units;
pub mod writer;

pub use codes::{WcStatus, errno_name};
pub use decompress::*;
pub use node::*;
pub use pieces::Destination;
pub use queue::*;
pub use record::Record;
#[allow(unused_imports)]
pub use sequential_map::SequentialMap;
pub use units::*;

/// Raised only by a change that an older reader would misread. New fields and types are not one.
pub const FORMAT: u32 = 1;
