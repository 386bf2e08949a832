//! A live run's outputs. Each waits in a thread of its own, so that detection never does.

mod background;
mod console;
mod index;
mod on_finding;
#[cfg(test)]
mod tests;
mod textfile;
mod trace_writer;

pub use self::background::Background;
pub use self::console::Console;
pub use self::index::Index;
pub use self::on_finding::OnFinding;
pub use self::textfile::Textfile;
pub use self::trace_writer::TraceWriter;
