//! The first layer: turns the bytes of a log, in whatever form, into lines with a host and a time.
//!
//! Framing knows how loggers, launchers and mail programs dress a line. It knows no message.

mod clean;
mod entry;
mod framer;
mod input;
mod jobs;
mod prefix;
mod sections;
mod stamp;

pub use clean::{clean, is_plain};
pub use framer::{Framer, Line, MAX_WRAPPED_LINES};
pub use input::{Input, MAX_LINE_BYTES, Raw};
pub use prefix::surely_starts_message;
use regex::Regex;
pub use stamp::{DAY, Stamp, word};

/// DNS allows no longer name.
const MAX_HOST_NAME: usize = 253;

/// Who printed a message, as far as its prefix shows. A later variant outranks an earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    #[default]
    Unknown,
    /// The prefix is a launcher's or a communication library's.
    Job,
    /// The system's log says that a program printed the message, and not the kernel.
    Program,
    Kernel,
}

impl Source {
    /// Whether the line is from the kernel's log or syslog, which say who speaks on each line.
    pub fn is_system_log(self) -> bool {
        self >= Self::Program
    }
}

/// One message, or one line of a wrapped message.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// The number of the message's first line.
    pub line: u64,
    /// How many lines the message was put together from.
    pub lines: u64,
    pub host: Option<String>,
    /// The number that the launcher put first on the line. It may be a task's, which holds many ranks.
    pub label: Option<u32>,
    /// The rank in the whole job.
    pub rank: Option<u32>,
    pub stamp: Stamp,
    pub boot_id: Option<u128>,
    /// The line has a logger's prefix, so it is neither prose nor the rest of another line.
    pub framed: bool,
    pub source: Source,
    pub text: String,
}

/// The words that make a line matter to framing: a host's heading, or a message as an array.
pub fn anchors() -> impl Iterator<Item = &'static str> {
    sections::ANCHORS.into_iter().chain(["\"MESSAGE\":["])
}

fn host_name(text: &str) -> String {
    text.chars().take(MAX_HOST_NAME).collect()
}

fn pattern(text: &str) -> Regex {
    // ASCII classes keep the automata small.
    let ascii = text.replace(r"\w", "[[:word:]]").replace(r"\d", "[0-9]");
    Regex::new(&ascii).expect("the pattern is valid")
}
