//! A live run's outputs. Each waits in a thread of its own, so that detection never does.

pub use crate::trace::writer::Writer as TraceWriter;
