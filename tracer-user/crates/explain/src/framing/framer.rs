//! Frames the lines of one input. Its caller says which lines to parse and which to pass over.

use std::borrow::Cow;
use std::collections::VecDeque;

use super::entry::{Entries, Entry};
use super::prefix::Prefixes;
use super::sections::{Heading, Sections};
use super::{Message, Source, clean};

/// How many lines may continue one message.
pub const MAX_WRAPPED_LINES: usize = 4;
/// The first lines are always parsed, to learn what kind of log this is.
const OPENING_LINES: u64 = 8;
const MAX_LINES_RUN_TOGETHER: usize = 16;
const TERMINAL_WIDTHS: [usize; 2] = [80, 132];

/// A parsed line, with what shows whether it was wrapped.
pub struct Line {
    pub message: Message,
    /// The length that a mail program would have judged the line by.
    pub width: usize,
    /// The line ends at what seems to be a terminal's last column, perhaps inside a word.
    pub is_cut: bool,
    /// The line holds a word that some rule looks for.
    pub has_anchor: bool,
    /// The line ends a host's heading, so it continues no earlier line.
    pub starts_section: bool,
}

/// A line that was passed over, and may yet turn out to begin a wrapped message.
#[derive(Default)]
struct PassedLine {
    number: u64,
    text: Vec<u8>,
}

#[derive(Default)]
pub struct Framer {
    /// The number of the current line.
    pub number: u64,
    /// How many lines were not blank. An entry counts as the lines of its text.
    pub filled_lines: u64,
    pub overlong_lines: u64,
    prefixes: Prefixes,
    entries: Entries,
    sections: Sections,
    /// Parsed lines that the caller has yet to take.
    parsed: VecDeque<Line>,
    /// The last lines that were passed over, each at its number modulo the length.
    passed: [PassedLine; MAX_WRAPPED_LINES],
    last_parsed: u64,
    /// Times count from the line before, so no line can be passed over.
    has_relative_times: bool,
    /// The length of the longest line parsed. A second line as long shows a terminal's width.
    widest: usize,
}

impl Framer {
    pub fn count_overlong_line(&mut self) {
        self.number += 1;
        self.overlong_lines += 1;
    }

    /// Moves on to a line, and returns whether it holds text. If so, the caller must parse the line
    /// or pass over it.
    pub fn advance(&mut self, raw: &[u8], is_new: bool) -> bool {
        if is_new {
            self.number += 1;
        }
        let has_text = raw
            .iter()
            .any(|byte| *byte != 0 && !byte.is_ascii_whitespace());
        if has_text {
            self.filled_lines += 1;
        } else if is_new {
            self.close_entry();
        }
        has_text
    }

    /// Whether the framing of later lines depends on the current one.
    pub fn needs(&self, raw: &[u8]) -> bool {
        self.has_relative_times
            || self.is_in_opening()
            || self.sections.is_in_heading(self.number)
            || self.entries.wants(raw)
    }

    fn is_in_opening(&self) -> bool {
        self.filled_lines <= OPENING_LINES
    }

    pub fn pass_over(&mut self, raw: &[u8]) {
        let slot = &mut self.passed[self.number as usize % MAX_WRAPPED_LINES];
        slot.number = self.number;
        slot.text.clear();
        slot.text.extend_from_slice(raw);
    }

    /// Parses the current line. [`Self::next_line`] gives the result, which may be several lines.
    pub fn parse(&mut self, raw: &[u8], has_anchor: bool) {
        // Checking is much quicker than converting.
        let text = str::from_utf8(raw).map_or_else(|_| String::from_utf8_lossy(raw), Cow::Borrowed);
        self.sections.read_ansible(&text);
        if let Some(entries) = self.entries.take(&text, self.is_in_opening()) {
            self.filled_lines -= 1;
            for entry in entries {
                self.parse_entry(entry);
            }
        } else {
            let mut rest = raw;
            if has_anchor && let Cow::Borrowed(text) = text {
                rest = self.parse_lines_run_together(text).as_bytes();
            }
            self.parse_current(rest, has_anchor);
        }
        self.last_parsed = self.number;
    }

    /// Parses all but the last of the lines that ranks wrote into one another, and returns the last.
    fn parse_lines_run_together<'a>(&mut self, mut text: &'a str) -> &'a str {
        for _ in 0..MAX_LINES_RUN_TOGETHER {
            let Some(start) = self.prefixes.start_of_second_line(text) else {
                break;
            };
            let (first, rest) = text.split_at(start);
            self.parse_current(first.as_bytes(), true);
            self.filled_lines += 1;
            text = rest;
        }
        text
    }

    fn parse_current(&mut self, raw: &[u8], has_anchor: bool) {
        let mut line = self.parse_plain(raw, self.number);
        line.has_anchor = has_anchor;
        if !line.message.framed {
            self.parse_passed_lines();
        }
        line.starts_section = self.sections.read_clush(&line.message) == Heading::Complete;
        self.parsed.push_back(line);
    }

    pub fn next_line(&mut self) -> Option<Line> {
        self.parsed.pop_front()
    }

    pub fn finish(&mut self) {
        self.close_entry();
        // A program's last words are worth showing, even if they hold no anchor.
        self.number += 1;
        self.parse_passed_lines();
    }

    fn close_entry(&mut self) {
        let entry = self.entries.close();
        self.parse_entry(entry);
    }

    fn parse_entry(&mut self, entry: Entry) {
        for text in entry.text.lines().filter(|text| !text.trim().is_empty()) {
            self.filled_lines += 1;
            let frame = Message {
                framed: entry.frame.source != Source::Unknown,
                ..entry.frame.clone()
            };
            let mut message = self.prefixes.split(clean(text.as_bytes()), frame);
            message.framed = true;
            self.place(&mut message, self.number);
            self.parsed.push_back(Line {
                message,
                width: 0,
                is_cut: false,
                has_anchor: false,
                starts_section: false,
            });
        }
    }

    /// Parses the lines that were passed over just before the current one.
    fn parse_passed_lines(&mut self) {
        let oldest_kept = self.number.saturating_sub(MAX_WRAPPED_LINES as u64);
        for number in oldest_kept.max(self.last_parsed + 1)..self.number {
            let passed = std::mem::take(&mut self.passed[number as usize % MAX_WRAPPED_LINES]);
            if passed.number == number {
                let line = self.parse_plain(&passed.text, number);
                self.parsed.push_back(line);
            }
        }
    }

    fn parse_plain(&mut self, raw: &[u8], number: u64) -> Line {
        let mut message = self.prefixes.split(clean(raw), Message::default());
        self.place(&mut message, number);
        // /dev/kmsg puts a record's properties on lines of their own.
        if raw.starts_with(b" SUBSYSTEM=") || raw.starts_with(b" DEVICE=") {
            message.text.clear();
        }
        let width = raw.len();
        let is_at_edge =
            TERMINAL_WIDTHS.contains(&width) || width == self.widest && width > TERMINAL_WIDTHS[0];
        self.widest = self.widest.max(width);
        Line {
            message,
            width,
            is_cut: is_at_edge && !raw.ends_with(b" "),
            has_anchor: false,
            starts_section: false,
        }
    }

    /// Gives a message its line's number and its section's host, and learns from its prefix.
    fn place(&mut self, message: &mut Message, number: u64) {
        message.line = number;
        message.lines = 1;
        self.prefixes.learn(message);
        if self.sections.host.is_some() {
            message.host.clone_from(&self.sections.host);
        }
        self.has_relative_times |= message.stamp.is_relative();
    }
}
