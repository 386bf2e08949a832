//! Turns the lines of a log, in whatever form, into kernel messages.
//!
//! Most lines of a large log hold none of the rules' anchor words. They cost one search and are
//! never parsed.

mod clean;
mod input;
mod journal;
mod prefix;
mod stamp;
mod wrap;

use std::collections::VecDeque;

pub use clean::clean;
pub use input::{Input, MAX_LINE_BYTES, Raw};
pub use stamp::{DAY, Stamp};

use super::events::EventLog;
use super::matcher::Matcher;
use prefix::Prefixes;
use wrap::MAX_WRAPPED_LINES;

/// What `clush -b` and `dshbak` put above and below a host's name.
pub const HOST_RULE: &str = "---------------";
/// The first lines are always parsed, to learn whether this is `dmesg -H`.
const OPENING_LINES: u64 = 8;
const TERMINAL_WIDTHS: [usize; 2] = [80, 132];

/// One message, or one line of a wrapped message.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub line: u64,
    /// How many lines it was put together from.
    pub lines: u64,
    pub host: Option<String>,
    pub stamp: Stamp,
    pub boot_id: Option<u128>,
    /// It has a logger's prefix, so it is neither prose nor the rest of another line.
    pub framed: bool,
    /// A program logged it, not the kernel.
    pub from_program: bool,
    pub text: String,
}

struct Line {
    message: Message,
    /// The length that a mail program would have judged it by.
    width: usize,
    /// It ends at what seems to be a terminal's last column, perhaps inside a word.
    cut: bool,
    anchored: bool,
}

#[derive(Default)]
pub struct Framer {
    /// Lines met so far, and how many of them were not blank or were too long.
    number: u64,
    pub filled: u64,
    pub too_long: u64,
    prefixes: Prefixes,
    /// Parsed lines that wait to see whether the next line continues them.
    waiting: VecDeque<Line>,
    /// The last unparsed lines by number, which may turn out to begin a wrapped message.
    passed: [(u64, Vec<u8>); MAX_WRAPPED_LINES],
    last_parsed: u64,
    /// Times count from the line before, so no line can be passed over.
    relative_times: bool,
    /// The longest line parsed. A second one as long shows the width of a terminal.
    widest: usize,
    indented_json: Vec<u8>,
    /// The line of the last rule of dashes, the name below it, and the host whose section this is.
    rule_line: Option<u64>,
    heading: Option<String>,
    section_host: Option<String>,
}

impl Framer {
    pub fn push(&mut self, raw: Raw, matcher: &mut Matcher, log: &mut EventLog) {
        self.number += 1;
        let Raw::Line(raw) = raw else {
            self.too_long += 1;
            return;
        };
        if raw.trim_ascii_start().is_empty() {
            return;
        }
        if !self.indented_json.is_empty() || raw.trim_ascii_end() == b"{" {
            return self.push_indented_json(raw, matcher, log);
        }
        self.push_line(raw, matcher, log);
    }

    fn push_indented_json(&mut self, raw: &[u8], matcher: &mut Matcher, log: &mut EventLog) {
        let is_field = raw
            .trim_ascii_start()
            .first()
            .is_some_and(|byte| b"\"]0123456789".contains(byte));
        let is_brace = matches!(raw.trim_ascii_end(), b"{" | b"}");
        if !is_field && !is_brace || self.indented_json.len() > MAX_LINE_BYTES {
            self.indented_json.clear();
            return self.push_line(raw, matcher, log);
        }
        self.indented_json.extend_from_slice(raw);
        if raw.starts_with(b"}") {
            let entry = std::mem::take(&mut self.indented_json);
            self.push_line(&entry, matcher, log);
        }
    }

    fn push_line(&mut self, raw: &[u8], matcher: &mut Matcher, log: &mut EventLog) {
        self.filled += 1;
        let anchored = matcher.has_anchor(raw)
            || !clean::is_plain(raw) && matcher.has_anchor(clean(raw).as_bytes());
        if !anchored && !self.wants_every_line(log) {
            let (number, text) = &mut self.passed[self.number as usize % MAX_WRAPPED_LINES];
            *number = self.number;
            text.clear();
            text.extend_from_slice(raw);
            return;
        }
        let line = self.parse(raw, self.number, anchored);
        if !line.message.framed {
            self.recall_passed_lines();
        }
        self.last_parsed = self.number;
        self.note_section(&line.message);
        self.waiting.push_back(line);
        while wrap::is_complete(&self.waiting) {
            self.release(matcher, log);
        }
    }

    fn wants_every_line(&self, log: &EventLog) -> bool {
        self.relative_times
            || self.number <= OPENING_LINES
            || log.expects_more(self.number)
            || self.waiting.iter().any(|line| line.anchored)
    }

    fn recall_passed_lines(&mut self) {
        for number in self
            .number
            .saturating_sub(MAX_WRAPPED_LINES as u64)
            .max(self.last_parsed + 1)..self.number
        {
            let (passed, raw) =
                std::mem::take(&mut self.passed[number as usize % MAX_WRAPPED_LINES]);
            if passed == number {
                let line = self.parse(&raw, number, false);
                self.waiting.push_back(line);
            }
        }
    }

    fn parse(&mut self, raw: &[u8], number: u64, anchored: bool) -> Line {
        let mut message = journal::parse(raw).unwrap_or_else(|| self.prefixes.split(clean(raw)));
        (message.line, message.lines) = (number, 1);
        // /dev/kmsg puts a record's properties on lines of their own.
        if raw.starts_with(b" SUBSYSTEM=") || raw.starts_with(b" DEVICE=") {
            message.text.clear();
        }
        if self.section_host.is_some() {
            message.host.clone_from(&self.section_host);
        }
        self.relative_times |= message.stamp.delta.or(message.stamp.minute).is_some();
        let width = raw.strip_suffix(b"\r").unwrap_or(raw).len();
        let at_edge =
            TERMINAL_WIDTHS.contains(&width) || width == self.widest && width > TERMINAL_WIDTHS[0];
        self.widest = self.widest.max(width);
        Line {
            message,
            width,
            cut: at_edge && raw[width - 1] != b' ',
            anchored,
        }
    }

    fn note_section(&mut self, message: &Message) {
        let below_rule = self.rule_line.map(|rule| message.line - rule);
        if message.text.starts_with(HOST_RULE) && message.text.len() <= HOST_RULE.len() + 1 {
            match self.heading.take() {
                Some(host) if below_rule == Some(2) => {
                    (self.section_host, self.rule_line) = (Some(host), None)
                }
                _ => self.rule_line = Some(message.line),
            }
        } else if below_rule == Some(1) && !message.framed {
            // clush adds the number of hosts: "node[1-4] (4)".
            let (name, rest) = stamp::word(&message.text);
            self.heading = (name.len() < 256 && (rest.is_empty() || rest.starts_with('(')))
                .then(|| name.to_owned());
        }
    }

    fn release(&mut self, matcher: &mut Matcher, log: &mut EventLog) {
        if let Some(message) = wrap::take_message(&mut self.waiting, matcher) {
            log.record(&message, matcher);
        }
    }

    pub fn finish(&mut self, matcher: &mut Matcher, log: &mut EventLog) {
        while !self.waiting.is_empty() {
            self.release(matcher, log);
        }
    }
}
