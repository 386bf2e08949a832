//! Drives one input through framing and matching, into the log of events.
//!
//! Most lines of a large log hold none of the rules' anchor words. Such a line costs one search, and
//! is parsed only if one of the layers asks for every line.

use crate::events::EventLog;
use crate::framing::{self, Framer, Raw};
use crate::matching::{Matcher, Unwrapper};

pub struct Scanner<'a> {
    framer: Framer,
    unwrapper: Unwrapper,
    matcher: &'a mut Matcher,
    log: &'a mut EventLog,
}

/// How many lines an input had.
pub struct LineCounts {
    pub filled: u64,
    pub overlong: u64,
}

impl<'a> Scanner<'a> {
    pub fn new(matcher: &'a mut Matcher, log: &'a mut EventLog) -> Self {
        Self {
            framer: Framer::default(),
            unwrapper: Unwrapper::default(),
            matcher,
            log,
        }
    }

    pub fn push(&mut self, raw: Raw) {
        let Raw::Line { text, is_new } = raw else {
            self.framer.count_overlong_line();
            return;
        };
        let has_text = self.framer.advance(text, is_new);
        if has_text {
            let has_anchor = self.has_anchor(text);
            if !has_anchor
                && self.unwrapper.awaits_continuation()
                && framing::surely_starts_message(text)
            {
                self.record_waiting_messages();
            }
            if !has_anchor && !self.is_needed(text) {
                self.framer.pass_over(text);
                return;
            }
            self.framer.parse(text, has_anchor);
        }
        self.take_parsed_lines();
    }

    pub fn finish(mut self) -> LineCounts {
        self.framer.finish();
        self.take_parsed_lines();
        self.record_waiting_messages();
        LineCounts {
            filled: self.framer.filled_lines,
            overlong: self.framer.overlong_lines,
        }
    }

    fn has_anchor(&mut self, line: &[u8]) -> bool {
        if self.matcher.may_fit(line) {
            return true;
        }
        // A colour code or an invisible character can hide an anchor.
        !framing::is_plain(line) && self.matcher.may_fit(framing::clean(line).as_bytes())
    }

    fn is_needed(&self, line: &[u8]) -> bool {
        self.framer.needs(line)
            || self.unwrapper.awaits_continuation()
            || self.log.needs_line(self.framer.number)
    }

    fn take_parsed_lines(&mut self) {
        while let Some(line) = self.framer.next_line() {
            if line.message.source.is_system_log() {
                self.log.note_system_line();
            }
            if line.starts_section {
                self.record_waiting_messages();
            }
            self.unwrapper.push(line);
            while let Some(message) = self.unwrapper.take_complete(self.matcher) {
                self.log.record(&message, self.matcher);
            }
        }
    }

    fn record_waiting_messages(&mut self) {
        while let Some(message) = self.unwrapper.take(self.matcher) {
            self.log.record(&message, self.matcher);
        }
    }
}
