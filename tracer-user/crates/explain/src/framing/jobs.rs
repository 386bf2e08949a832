//! What launchers and communication libraries put before a job's lines.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::{Message, Source, host_name, pattern};

/// A date that belongs to a library's line stands this near its start.
const DATE_WITHIN_BYTES: usize = 80;

/// A launcher's prefix stands at the start of a line, or after another launcher's.
const LAUNCHERS: [&str; 7] = [
    // srun --label. RCU's stall reports have "12: (".
    r"(?<rank>\d{1,6}): (?:[^(]|$)",
    // mpirun --tag-output, of Open MPI 4 and 5.
    r"\[[\w.@-]+,(?<rank>\d+)\] ?<std(?:out|err)>:",
    // torchrun, and Hydra's -prepend-rank.
    r"\[(?:rank|default)?(?<rank>\d+)\][: ]",
    // kubectl logs --prefix, and a container runtime's own files.
    r"\[pod/(?<host>[\w.-]+)/[\w.-]+\]",
    r"std(?:out|err) [FP] ",
    // Ray.
    r"\(\w+ pid=\d+[^)]*\)",
    // Open MPI's own messages.
    r"\[(?<host>[A-Za-z][\w.-]*):\d+\] ",
];

/// A library's prefix may stand anywhere in a line. A prefix that ends in a space is no part of
/// the message.
const LIBRARIES: [&str; 4] = [
    // NCCL and RCCL.
    r"(?<host>[\w.-]+):\d+:\d+ \[-?\d+\] ",
    // UCX.
    r"\[(?<host>[\w.-]+):\d+ ?:[a-z0-9]+(?::\d+)?\] ",
    r"mlx5: (?<host>[\w.-]+): got completion",
    // Open MPI's openib.
    r"\] from (?<host>[\w.-]+) to:",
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
    let found = first_match(&FORMATS, text)?;
    if let Some(host) = found.name("host") {
        message.host = Some(host.as_str().to_owned());
    }
    let rank = found.name("rank");
    message.rank = message.rank.or_else(|| rank?.as_str().parse().ok());
    message.source = message.source.max(Source::Job);
    let end = match rank {
        // srun's format reads one character past its colon.
        Some(rank) if rank.start() == 0 => rank.end() + 1,
        _ => found.get_match().end(),
    };
    Some(&text[end..])
}

/// Finds a library's prefix, and returns the message. The host that it names outranks a launcher's.
pub fn take_library<'a>(text: &'a str, message: &mut Message) -> Option<&'a str> {
    static FORMATS: LazyLock<Vec<Regex>> = LazyLock::new(|| compile("", &LIBRARIES));
    let found = first_match(&FORMATS, text)?;
    let whole = found.get_match();
    message.host = Some(host_name(&found["host"]));
    message.source = message.source.max(Source::Job);
    message.framed = true;
    if message.stamp.wall.is_none() {
        let before = text.floor_char_boundary(whole.start().min(DATE_WITHIN_BYTES));
        message.stamp.find_date(&text[..before]);
    }
    if whole.as_str().ends_with(' ') {
        Some(&text[whole.end()..])
    } else {
        Some(text)
    }
}
