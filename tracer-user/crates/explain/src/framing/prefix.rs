//! Separates a message from what was put before it: quote marks, hosts, priorities and times.

use std::sync::LazyLock;

use regex::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::stamp::{Stamp, integer, word};
use super::{MAX_HOST_NAME, Message, Source, jobs, pattern};

const KERNEL_TAGS: [&str; 6] = ["kernel", "vmunix", "klogd", "dmesg", "kdump", "unknown"];
/// Programs that log without a pid. Any other tag without a pid may be the start of a kernel message.
const PROGRAM_TAGS: [&str; 4] = ["sudo", "systemd", "root", "logger"];
const FACILITIES: [&str; 6] = ["kern", "user", "daemon", "syslog", "auth", "authpriv"];
/// A prefix has at most this many pieces: quote marks, hosts, times and the like.
const MAX_PIECES: usize = 12;
const MAX_HOSTS: usize = 16_384;
const MAX_LABELS: usize = 1 << 16;

/// Labels that name a device. Where no time follows a label, only its form tells `ib0:` from `node7:`.
static DEVICE_NAME: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:(?:ib|eth|bond|mthca|qib|host|rxe|nvme|irdma|bnxt_re)\d|ib[ops]\d|en[opsx]\d|mlx[45]|hfi1|cxgb4|ko2ib|[A-Z0-9]{2,3}$)",
    )
});
/// How the kernel's messages begin. A label before such words may be a host.
static MESSAGE_START: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r"^(?:NETDEV |Lustre|LNet|mlx[45]_|ib[a-z0-9_.]*: |nvme[ t]|infiniband |scsi host|[a-z0-9_]+ [0-9a-f]{4}:[0-9a-f]{2}:|BUG: |INFO: |WARNING: |Uhhuh|nfs: |rpcrdma: |Kernel panic|rcu: |watchdog: |-+\[ cut|general protection|DMAR: |EEH: |Linux version)",
    )
});

/// Where a kernel message begins, whatever stands before: its tag, its time, or a CSV cell's quote.
static LANDMARK: LazyLock<Regex> = LazyLock::new(|| {
    pattern(
        r#"(?:(?<host>[\w.-]+)"?[ ,;|]+"?)?(?<tag>kernel)(?:: |"?[,;]| \| )|(?<time>\[ ?\d{1,9}\.\d{6}\])|[,;](?<quote>")[^"]*(?:""[^"]*)*"(?:,[^ ]*)?$"#,
    )
});
const LONGEST_PREFIX: usize = 200;

/// Splits prefixes off lines. It remembers the hosts so far, as a host's name alone does not look
/// like a prefix.
#[derive(Default)]
pub struct Prefixes {
    hosts: FxHashSet<String>,
    /// Few of a job's lines name their host, but a launcher puts its label on every line.
    host_of_label: FxHashMap<u32, String>,
}

impl Prefixes {
    /// Splits a cleaned line, and adds its prefix to what `message` already has.
    pub fn split(&self, line: String, mut message: Message) -> Message {
        let mut rest = self.take_pieces(&line, &mut message);
        if message.source != Source::Kernel {
            if let Some(prefix) = jobs::take_library(rest, &mut message) {
                // Other output may run into the host's name.
                let name = &rest[prefix.host.clone()];
                if prefix.host.start > 0
                    && let Some(start) = self.start_of_known_host(name)
                {
                    message.host = Some(name[start..].to_owned());
                }
                rest = &rest[prefix.message..];
            } else if message.source != Source::Program
                && let Some(after) = skip_to_landmark(rest, &mut message)
            {
                rest = self.take_pieces(after, &mut message);
            }
        }
        if !message.source.is_system_log() && message.stamp.wall.is_none() {
            jobs::read_inner_time(rest, &mut message);
        }
        if message.host.is_none()
            && let Some(label) = message.label
        {
            message.host = self.host_of_label.get(&label).cloned();
        }
        message.text = rest.to_owned();
        message
    }

    pub fn learn(&mut self, message: &Message) {
        let Some(host) = &message.host else { return };
        if self.hosts.len() < MAX_HOSTS && !self.hosts.contains(host) {
            self.hosts.insert(host.clone());
        }
        if self.host_of_label.len() < MAX_LABELS
            && let Some(label) = message.label
            && self.host_of_label.get(&label) != Some(host)
        {
            self.host_of_label.insert(label, host.clone());
        }
    }

    /// Where the longest known host's name begins that `text` ends with.
    fn start_of_known_host(&self, text: &str) -> Option<usize> {
        let mut starts = text.len().saturating_sub(MAX_HOST_NAME)..text.len();
        // After a dash, a known name is only the end of a longer one.
        starts.find(|start| self.hosts.contains(&text[*start..]) && !text[..*start].ends_with('-'))
    }

    /// Where a second line begins that another rank has written into this one.
    pub fn start_of_second_line(&self, line: &str) -> Option<usize> {
        let starts = [
            self.start_of_second_nccl_line(line),
            start_of_second_rank_prefix(line),
        ];
        starts.into_iter().flatten().min()
    }

    fn start_of_second_nccl_line(&self, line: &str) -> Option<usize> {
        let first = jobs::nccl_prefix(line)?;
        let first_host = &line[first.host.clone()];
        let mut host = first.host;
        if !line[..host.start].contains("Error:") {
            let second = jobs::nccl_prefix(&line[first.message..])?;
            host = first.message + second.host.start..first.message + second.host.end;
        }
        // A host that is new is most likely named like its neighbour.
        let name = &line[host.clone()];
        let stem = first_host.split(|c: char| c.is_ascii_digit()).next()?;
        let start = self.start_of_known_host(name).or_else(|| name.find(stem));
        Some(host.start + start.unwrap_or(0))
    }

    fn take_pieces<'a>(&self, mut text: &'a str, message: &mut Message) -> &'a str {
        for _ in 0..MAX_PIECES {
            match self.take_piece(text, message) {
                Some(after) => text = after.trim_start(),
                None => break,
            }
        }
        text
    }

    fn take_piece<'a>(&self, text: &'a str, message: &mut Message) -> Option<&'a str> {
        if !message.framed
            && let Some(rest) = text.strip_prefix(['>', '|']).or_else(|| bullet(text))
        {
            return Some(rest.trim_start_matches(['>', ' ']));
        }
        if message.source != Source::Kernel
            && let Some(rest) = jobs::take_launcher(text, message)
        {
            return Some(rest);
        }
        if let Some(rest) = take_frame(text, message) {
            message.framed = true;
            return Some(rest);
        }
        if message.framed || message.host.is_some() {
            return None;
        }
        self.take_label(text, message)
    }

    /// Takes the "host: " of pdsh and clush, or the "file:" and "12:" of grep, which have no space.
    fn take_label<'a>(&self, text: &'a str, message: &mut Message) -> Option<&'a str> {
        let (label, rest) = text.split_once(':')?;
        if label.contains(' ') {
            return None;
        }
        let is_greps = !rest.is_empty() && !rest.starts_with(' ') || integer(label).is_some();
        if is_greps {
            let has_line_number = rest
                .split_once(':')
                .is_some_and(|(number, rest)| integer(number).is_some() && starts_with_frame(rest));
            return (has_line_number || starts_with_frame(rest)).then_some(rest);
        }
        if !self.hosts.contains(label) && !is_new_host(label, rest) {
            return None;
        }
        message.host = Some(label.to_owned());
        Some(rest)
    }
}

fn start_of_second_rank_prefix(line: &str) -> Option<usize> {
    if !line.contains("[rank") {
        return None;
    }
    let is_prefix = |start: &usize| {
        let after = line[start + "[rank".len()..].trim_start_matches(|c: char| c.is_ascii_digit());
        after.starts_with("]:")
    };
    line.match_indices("[rank")
        .map(|(start, _)| start)
        .filter(is_prefix)
        .nth(1)
}

/// Whether a raw line begins with one of the commonest prefixes, and so continues no other line.
pub fn surely_starts_message(raw: &[u8]) -> bool {
    static PREFIX: LazyLock<regex::bytes::Regex> = LazyLock::new(|| {
        let syslog = r"[A-Z][a-z]{2} [ 0-3]\d \d\d:\d\d:\d\d ";
        let iso = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d";
        let kernel = r"\[ *\d+\.\d+\]";
        let label = r" *\d{1,6}: +[^ (]|\[rank\d+\]:";
        regex::bytes::Regex::new(&format!("(?-u)^(?:{syslog}|{iso}|{kernel}|{label})"))
            .expect("the pattern is valid")
    });
    PREFIX.is_match(raw)
}

fn starts_with_frame(text: &str) -> bool {
    take_frame(text.trim_start(), &mut Message::default()).is_some()
}

/// Whether a label that has not been met before names a host, judging by the `rest` of its line.
fn is_new_host(label: &str, rest: &str) -> bool {
    if !is_host_name(label) {
        return false;
    }
    starts_with_frame(rest)
        || label.contains(|c: char| c.is_ascii_digit())
            && !DEVICE_NAME.is_match(label)
            && MESSAGE_START.is_match(rest.trim_start())
}

/// Passes over a prefix of no known form, and keeps the time and the host that it shows.
fn skip_to_landmark<'a>(text: &'a str, message: &mut Message) -> Option<&'a str> {
    // Most lines have no landmark, which is quicker to learn without the groups.
    if !LANDMARK.is_match(text) {
        return None;
    }
    let found = LANDMARK.captures(text)?;
    let whole = found.get_match();
    if whole.start() > LONGEST_PREFIX {
        return None;
    }
    if message.stamp.wall.is_none() {
        let mut stamp = Stamp::default();
        stamp.find_date(&text[..whole.start()]);
        message.stamp.wall = stamp.wall;
        message.stamp.wall_text = stamp.wall_text;
    }
    message.framed = true;
    if let Some(start) = found.name("time").or(found.name("quote")) {
        let rest = &text[start.start()..];
        let cell = rest
            .strip_prefix('"')
            .and_then(|cell| cell.rsplit_once('"'));
        return Some(cell.map_or(rest, |(cell, _)| cell));
    }
    // With no date before it, the word before "kernel:" need not be a host.
    if message.host.is_none()
        && message.stamp.wall.is_some()
        && let Some(host) = found.name("host")
        && integer(host.as_str()).is_none()
    {
        message.host = Some(host.as_str().to_owned());
    }
    message.source = Source::Kernel;
    Some(text[whole.end()..].trim_matches(['"', ' ']))
}

/// Takes a list's or a diff's mark, before a line that has a time.
fn bullet(text: &str) -> Option<&str> {
    let rest = text.strip_prefix(['+', '-', '*', '#', '`'])?.trim_start();
    Stamp::default().take_bracket(rest)?;
    Some(rest)
}

fn has_uptime(text: &str) -> bool {
    let mut stamp = Stamp::default();
    stamp.take_bracket(text);
    stamp.uptime.is_some()
}

fn is_host_name(text: &str) -> bool {
    (1..=MAX_HOST_NAME).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Takes one piece that only a logger would have written.
fn take_frame<'a>(text: &'a str, message: &mut Message) -> Option<&'a str> {
    match text.as_bytes().first()? {
        b'[' => {
            let rest = message.stamp.take_bracket(text)?.trim_start();
            // Programs put dates in brackets too, but they begin with the year.
            if message.stamp.uptime.is_some()
                || !text[1..].starts_with(|c: char| c.is_ascii_digit())
            {
                mark_as_kernels(message);
            }
            // journalctl's short-monotonic form has a host and a tag here.
            Some(take_origin(rest, message, After::Bracket).unwrap_or(rest))
        }
        b'<' => {
            let (priority, rest) = text[1..].split_once('>')?;
            // RFC 5424 puts its version after the priority.
            integer(priority)?;
            Some(rest.strip_prefix("1 ").unwrap_or(rest))
        }
        _ => {
            let after_kernels_mark = take_kmsg_header(text, message)
                .or_else(|| take_level(text))
                .or_else(|| text.strip_prefix("kernel:"));
            if after_kernels_mark.is_some() {
                mark_as_kernels(message);
                return after_kernels_mark;
            }
            let rest = message.stamp.take_date(text)?;
            Some(take_origin(rest, message, After::Date).unwrap_or(rest))
        }
    }
}

/// A program that quotes a line of the kernel's stays the source of that line.
fn mark_as_kernels(message: &mut Message) {
    if message.source != Source::Program {
        message.source = Source::Kernel;
    }
}

/// Takes the header of `/dev/kmsg`: `priority,sequence,microseconds,flags;`.
fn take_kmsg_header<'a>(text: &'a str, message: &mut Message) -> Option<&'a str> {
    if !text.starts_with(|c: char| c.is_ascii_digit()) {
        return None;
    }
    let (first_word, _) = word(text);
    let (header, _) = first_word.split_once(';')?;
    let mut fields = header.split(',').map(integer);
    let _priority = fields.next()??;
    let _sequence = fields.next()??;
    let microseconds = fields.next()??;
    message.stamp.uptime = Some(microseconds as f64 / 1e6);
    Some(&text[header.len() + 1..])
}

/// Takes the facility and level of `dmesg -x`: `kern :warn : `.
fn take_level(text: &str) -> Option<&str> {
    let rest = FACILITIES
        .iter()
        .find_map(|name| text.strip_prefix(name)?.trim_start().strip_prefix(':'))?;
    let (level, rest) = rest.split_once(':')?;
    let is_level = level.trim().bytes().all(|byte| byte.is_ascii_lowercase());
    is_level.then_some(rest)
}

/// The sort of time that stands before a line's origin.
#[derive(Clone, Copy, PartialEq, Eq)]
enum After {
    Bracket,
    Date,
}

/// Takes syslog's `host kern.warn kernel:`, in which the host and the level are optional.
fn take_origin<'a>(text: &'a str, message: &mut Message, after: After) -> Option<&'a str> {
    let mut host = None;
    let mut rest = text;
    let rest = loop {
        let is_syslog = after == After::Date && host.is_some();
        let (first, after_first) = word(rest);
        if let Some(tag) = first.strip_suffix(':') {
            let name = tag.split('[').next().unwrap_or(tag);
            let has_pid = name.len() < tag.len();
            if KERNEL_TAGS.contains(&name) {
                mark_as_kernels(message);
            } else if is_syslog && (has_pid || PROGRAM_TAGS.contains(&name)) {
                message.source = Source::Program;
            } else {
                return None;
            }
            break after_first;
        }
        // RFC 5424 has no colon after the tag.
        if let Some(after_tag) = rest.strip_prefix("kernel - - - ") {
            mark_as_kernels(message);
            break after_tag;
        }
        // netconsole's receivers write no tag.
        if is_syslog && has_uptime(rest) {
            break rest;
        }
        if !is_syslog_level(first) {
            if host.is_some() || !is_host_name(first) {
                return None;
            }
            host = Some(first);
        }
        rest = after_first;
    };
    // A host prefix from pdsh outranks syslog's "localhost".
    if message.host.is_none() {
        message.host = host.map(str::to_owned);
    }
    Some(rest)
}

/// Whether a word is like `kern.warn` or `<warning>`.
fn is_syslog_level(word: &str) -> bool {
    let names_facility = word
        .split_once('.')
        .is_some_and(|(facility, _)| FACILITIES.contains(&facility));
    names_facility || word.starts_with('<') && word.ends_with('>')
}
