//! What launchers and communication libraries put before a job's lines.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::stamp::integer;
use super::{Message, Source, host_name, pattern};

/// A date that belongs to a library's line stands this near its start.
const DATE_WITHIN_BYTES: usize = 80;
const MAX_LABEL_DIGITS: usize = 6;

/// A launcher's prefix stands at the start of a line, or after another launcher's.
const LAUNCHERS: [&str; 6] = [
    // mpirun --tag-output, of Open MPI 4 and 5.
    r"\[[\w.@-]+,(?<label>\d+)\] ?<std(?:out|err)>:",
    // PyTorch's rank in the job, torchrun's rank on the node, and Hydra's -prepend-rank.
    r"\[(?:(?<in_job>rank)|(?<on_node>default))?(?<label>\d+)\][: ]",
    // kubectl logs --prefix, and a container runtime's own files.
    r"\[pod/(?<host>[\w.-]+)/[\w.-]+\]",
    r"std(?:out|err) [FP] ",
    // Ray.
    r"\(\w+ pid=\d+[^)]*\)",
    // Open MPI's own messages.
    r"\[(?<host>[A-Za-z][\w.-]*):\d+\] ",
];

/// A library's prefix may stand anywhere in a line. A prefix that ends in a space is no part of
/// the message. NCCL's is too common for a regular expression, and is read by [`nccl_prefix`].
const LIBRARIES: [&str; 4] = [
    // UCX.
    r"\[(?<host>[\w.-]+):\d+ ?:[a-z0-9]+(?::\d+)?\] ",
    r"mlx5: (?<host>[\w.-]+): got completion",
    // Open MPI's openib.
    r"\] from (?<host>[\w.-]+) to:",
    // Cray MPICH.
    r"MPICH ERROR \[Rank (?<rank>\d+)\] \[job id [^\]]*\] \[[^\]]*\] \[(?<host>[\w.-]+)\]",
];

fn compile(start: &str, formats: &[&str]) -> Vec<Regex> {
    formats
        .iter()
        .map(|format| pattern(&format!("{start}{format}")))
        .collect()
}

fn first_match<'a>(formats: &[Regex], text: &'a str) -> Option<Captures<'a>> {
    // Most formats do not fit, which is quicker to learn without the groups.
    let format = formats.iter().find(|format| format.is_match(text))?;
    format.captures(text)
}

/// Takes a launcher's prefix from the start of `text`, and returns the rest.
pub fn take_launcher<'a>(text: &'a str, message: &mut Message) -> Option<&'a str> {
    static FORMATS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile("^", &LAUNCHERS));
    if let Some((label, rest)) = srun_label(text) {
        message.label.get_or_insert(label);
        message.rank.get_or_insert(label);
        message.source = message.source.max(Source::Job);
        return Some(rest);
    }
    if !text.starts_with(['[', '(', 's']) {
        return None;
    }
    let found = first_match(&FORMATS, text)?;
    if let Some(host) = found.name("host") {
        message.host = Some(host.as_str().to_owned());
    }
    let label = found
        .name("label")
        .and_then(|label| label.as_str().parse().ok());
    message.label = message.label.or(label);
    if found.name("in_job").is_some() {
        message.rank = label;
    } else if found.name("on_node").is_none() {
        message.rank = message.rank.or(label);
    }
    message.source = message.source.max(Source::Job);
    Some(&text[found.get_match().end()..])
}

/// Splits off the `12: ` of `srun --label`. RCU's stall reports have `12: (`, which is no label.
fn srun_label(text: &str) -> Option<(u32, &str)> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let rest = text[digits..].strip_prefix(": ")?;
    if digits > MAX_LABEL_DIGITS || rest.trim_start().starts_with('(') {
        return None;
    }
    Some((text[..digits].parse().ok()?, rest))
}

/// Where a library's prefix stands in a line.
pub struct LibraryPrefix {
    pub host: Range<usize>,
    /// Where the message begins.
    pub message: usize,
}

/// Finds the first `host:pid:thread [gpu] ` of NCCL or RCCL.
pub fn nccl_prefix(text: &str) -> Option<LibraryPrefix> {
    memchr::memchr_iter(b'[', text.as_bytes()).find_map(|bracket| {
        let after_gpu =
            text[bracket + 1..].trim_start_matches(|c: char| c.is_ascii_digit() || c == '-');
        let message = after_gpu.strip_prefix("] ")?;
        let to_pid = without_last_number(text[..bracket].strip_suffix(' ')?)?;
        // Some builds leave the thread out.
        let names_nccl = || message.split(' ').take(2).any(|word| word == "NCCL");
        let to_host = without_last_number(to_pid).or_else(|| names_nccl().then_some(to_pid))?;
        let before_host =
            to_host.trim_end_matches(|c: char| c.is_ascii_alphanumeric() || "_.-".contains(c));
        let host = before_host.len()..to_host.len();
        (!host.is_empty()).then_some(LibraryPrefix {
            host,
            message: text.len() - message.len(),
        })
    })
}

/// Removes a colon and a number from the end of `text`.
fn without_last_number(text: &str) -> Option<&str> {
    let rest = text.trim_end_matches(|c: char| c.is_ascii_digit());
    if rest.len() == text.len() {
        return None;
    }
    rest.strip_suffix(':')
}

/// Finds a library's prefix. The host that it names outranks a launcher's.
pub fn take_library(text: &str, message: &mut Message) -> Option<LibraryPrefix> {
    let prefix = nccl_prefix(text).or_else(|| other_library(text, message))?;
    message.host = Some(host_name(&text[prefix.host.clone()]));
    message.source = message.source.max(Source::Job);
    message.framed = true;
    if message.stamp.wall.is_none() && prefix.host.start > 1 {
        let before = text.floor_char_boundary(prefix.host.start.min(DATE_WITHIN_BYTES));
        message.stamp.find_date(&text[..before]);
    }
    Some(prefix)
}

fn other_library(text: &str, message: &mut Message) -> Option<LibraryPrefix> {
    static FORMATS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile("", &LIBRARIES));
    if !text.contains(']') && !text.contains("mlx5: ") {
        return None;
    }
    let found = first_match(&FORMATS, text)?;
    if let Some(rank) = found.name("rank") {
        message.rank = rank.as_str().parse().ok();
    }
    let whole = found.get_match();
    Some(LibraryPrefix {
        host: found.name("host")?.range(),
        message: if whole.as_str().ends_with(' ') {
            whole.end()
        } else {
            0
        },
    })
}

/// Reads a time that is part of the message itself: glog's, or that at which Slurm ended the job.
pub fn read_inner_time(text: &str, message: &mut Message) {
    if let Some((month, day, time)) = glog_date(text) {
        message.stamp.set_day_and_time(month, day, time);
        message.source = message.source.max(Source::Job);
        message.framed = true;
    } else if text.ends_with("***")
        && let Some((_, time)) = text.split_once(" CANCELLED AT ")
    {
        message.stamp.take_date(time);
    }
}

/// Splits `E0414 10:00:00.1`, in which PyTorch puts a bracket first and leaves out the leading zero.
fn glog_date(text: &str) -> Option<(i8, i8, &str)> {
    let text = text.strip_prefix('[').unwrap_or(text);
    let (date, time) = text.strip_prefix(['I', 'W', 'E', 'F'])?.split_once(' ')?;
    let number = integer(date)?;
    if !(3..=4).contains(&date.len()) || time.get(2..3) != Some(":") {
        return None;
    }
    Some(((number / 100) as i8, (number % 100) as i8, time))
}
