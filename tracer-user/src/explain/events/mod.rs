//! Hands each message to its event, or to the stack trace or dump that is going on.

pub mod boot;
pub mod clock;
pub mod fold;
pub mod hosts;
pub mod stack;

use self::fold::{EventTable, Folded, Occurrence};
use self::hosts::{Hosts, OpenTrace};
use self::stack::{Formats, Step, Trace};
use crate::explain::cqe::{self, Row};
use crate::explain::facts::Facts;
use crate::explain::families::{completions::MLX5_ERROR_CQE, kernel::PANIC, link};
use crate::explain::framing::{Message, Source, Stamp};
use crate::explain::matcher::{Found, Matcher};
use crate::explain::rule::{Action, Report, Rule};

/// How many lines of each host are read in full while a trace or a dump is going on.
const TRACE_LOOKAHEAD: u64 = 64;
const DUMP_LOOKAHEAD: u8 = 12;
const MAX_UNKNOWN_EXAMPLES: usize = 8;

/// The span of boot time whose messages came from a trace.
#[derive(Clone, Copy)]
pub struct Overlap {
    pub first: f64,
    pub last: f64,
}

/// What a message came to, if its like will come to the same.
#[derive(Clone, Copy)]
pub enum Effect {
    Nothing,
    OnHost {
        host: usize,
        generation: usize,
        rule: &'static Rule,
        outcome: Outcome,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    NotUnderstood,
    Understood,
    /// It is understood, and what it does depends on what came before it.
    Special,
    Counted(usize),
    Dropped,
}

#[derive(Default)]
pub struct EventLog {
    /// Some line has a prefix that only the kernel's log or syslog has.
    pub is_system_log: bool,
    pub table: EventTable,
    pub hosts: Hosts,
    pub recognized_lines: u64,
    pub unknown_count: u64,
    /// The first RDMA errors that no rule knows.
    pub unknown: Vec<Occurrence>,
    /// Which input is being read.
    pub input: usize,
    /// Whether a crash log has reached past the trace that it overlaps.
    pub passed_overlap: bool,
    formats: Option<Formats>,
    read_all_until: u64,
    overlap: Option<Overlap>,
    /// The report that a trace ended in, set aside until its crash log has caught up.
    parked: Option<OpenTrace>,
}

impl EventLog {
    /// Whether a stack trace or a dump may still be going on at this line.
    pub fn expects_more(&self, line: u64) -> bool {
        line <= self.read_all_until
    }

    pub fn start_input(&mut self) {
        self.close_traces();
        self.hosts.start_input();
        (self.read_all_until, self.overlap) = (0, None);
    }

    /// Makes the next input a second copy of the boot so far, which may start earlier and end later.
    pub fn start_overlapping_input(&mut self, overlap: Overlap) {
        self.overlap = Some(overlap);
        self.parked = self
            .hosts
            .all
            .first_mut()
            .and_then(|host| host.trace.take());
        self.read_all_until = u64::MAX;
    }

    pub fn close_traces(&mut self) {
        self.unpark();
        (0..self.hosts.all.len()).for_each(|host| self.close_trace(host));
    }

    fn unpark(&mut self) {
        if let Some(parked) = self.parked.take() {
            self.close_trace(0);
            self.hosts.all[0].trace = Some(parked);
        }
    }

    /// Whether a crash log's message was already in the trace.
    fn is_second_copy(&mut self, message: &Message) -> bool {
        let Some((overlap, uptime)) = self.overlap.zip(message.stamp.uptime) else {
            return false;
        };
        if uptime > overlap.last {
            self.passed_overlap = true;
            self.unpark();
        }
        (overlap.first..=overlap.last).contains(&uptime)
    }

    pub fn record(&mut self, message: &Message, matcher: &mut Matcher) -> Option<Effect> {
        if self.is_second_copy(message) {
            self.recognized_lines += message.lines;
            return None;
        }
        let (text, times) = rsyslog_repeat(&message.text).unwrap_or((&message.text, 1));
        let found = matcher.find_from(message.source, text);
        let is_following = |index: usize| {
            self.hosts.all[index].trace.is_some() || self.hosts.all[index].dump_lines > 0
        };
        // Times that count from the line before need every line. Other lines leave no mark.
        let is_relative = message.stamp.is_relative();
        if found.is_none() && !is_relative && !self.hosts.find(message).is_some_and(is_following) {
            return Some(Effect::Nothing);
        }
        let index = self.host_of(message, found.as_deref());
        let host = &mut self.hosts.all[index];
        let moment = host.clock.read(&message.stamp);
        let seen = Occurrence {
            boot: host.boot,
            input: self.input,
            line: message.line,
            moment,
            times,
            ..Occurrence::default()
        };
        let events = self.table.events.len();
        let outcome = match &found {
            Some(found) if found.is_specific() => self.apply(index, found, message, seen),
            _ if message.source != Source::Program && self.follow(index, message, &seen) => {
                Outcome::Special
            }
            Some(found) => self.apply(index, found, message, seen),
            None => Outcome::NotUnderstood,
        };
        if outcome != Outcome::NotUnderstood {
            self.recognized_lines += message.lines;
        }
        self.hosts.all[index].generation += self.table.events.len() - events;
        let host = &self.hosts.all[index];
        let lookahead = host
            .trace
            .as_ref()
            .map_or(host.dump_lines.into(), |_| TRACE_LOOKAHEAD);
        self.read_all_until = self
            .read_all_until
            .max(message.line + lookahead * self.hosts.interleaved());
        // A line with no prefix belongs to the host of the line before, which may be another next time.
        let has_own_host =
            message.framed || message.host.is_some() || self.hosts.interleaved() == 1;
        let is_steady = has_own_host
            && outcome != Outcome::Special
            && times == 1
            && found.as_ref().is_some_and(|found| {
                !matches!(found.rule.action, Action::Repeat | Action::Trace(_))
            })
            && self.overlap.is_none();
        is_steady.then_some(Effect::OnHost {
            host: index,
            generation: host.generation,
            rule: found?.rule,
            outcome,
        })
    }

    /// Whether more values of a fact would change nothing.
    pub fn is_full(&self, effect: Effect, name: &str) -> bool {
        matches!(effect, Effect::OnHost { outcome: Outcome::Counted(event), .. }
            if !fold::IDENTITY.contains(&name) && self.table.events[event].facts.is_full(name))
    }

    /// Does again what a message did. Returns false if this one has to be recorded in full.
    pub fn repeat(&mut self, effect: Effect, line: u64, stamp: &Stamp) -> bool {
        let Effect::OnHost {
            host: index,
            generation,
            rule,
            outcome,
        } = effect
        else {
            return true;
        };
        let host = &mut self.hosts.all[index];
        if host.generation != generation || host.trace.is_some() || host.clock.shows_reboot(stamp) {
            return false;
        }
        let moment = host.clock.read(stamp);
        let seen = Occurrence {
            input: self.input,
            line,
            moment,
            ..Occurrence::default()
        };
        match outcome {
            Outcome::Counted(event)
                if !self
                    .table
                    .count_again(&mut host.recent, event, rule.action, &seen) =>
            {
                return false;
            }
            Outcome::Dropped => self.table.dropped += 1,
            _ => self.unknown_count += u64::from(rule.action == Action::Unknown),
        }
        host.last_event_line =
            matches!(outcome, Outcome::Counted(_) | Outcome::Dropped).then_some(line);
        self.recognized_lines += u64::from(outcome != Outcome::NotUnderstood);
        self.hosts.return_to(index);
        true
    }

    /// Finds the message's host, and starts its next boot if the message shows one.
    fn host_of(&mut self, message: &Message, found: Option<&Found>) -> usize {
        if self.overlap.is_some() && !self.hosts.all.is_empty() && !self.passed_overlap {
            return 0;
        }
        let index = self.hosts.find_or_add(message);
        let host = &self.hosts.all[index];
        let new_id = host
            .boot_id
            .zip(message.boot_id)
            .is_some_and(|(old, new)| old != new);
        let banner = found.is_some_and(|found| found.rule.action == Action::Boot);
        if new_id || banner || host.clock.shows_reboot(&message.stamp) {
            self.close_trace(index);
            self.hosts.reboot(index, message.line);
            self.overlap = None;
        }
        self.hosts.all[index].boot_id = message.boot_id;
        index
    }

    /// Carries out a rule.
    fn apply(
        &mut self,
        index: usize,
        found: &Found,
        message: &Message,
        mut seen: Occurrence,
    ) -> Outcome {
        let (action, facts) = (found.rule.action, &found.facts);
        if action == Action::Event(&PANIC)
            && self.hosts.all[index]
                .trace
                .as_mut()
                .is_some_and(|open| open.0.ends_at_panic())
        {
            self.close_trace(index);
        }
        let interleaved = self.hosts.interleaved();
        let host = &mut self.hosts.all[index];
        let boot = &mut self.hosts.boots[host.boot];
        boot.input.get_or_insert(self.input);
        boot.learn(facts, action == Action::Context);
        let is_port = action.kind() == Some(&link::PORT_DOWN);
        let history = is_port.then(|| link::with_history(boot, facts, &seen));
        let Some(facts) = history.as_ref().map_or(Some(facts), Option::as_ref) else {
            return Outcome::Special;
        };
        let follows_event = host
            .last_event_line
            .take()
            .is_some_and(|last| message.line <= last + interleaved);
        (seen.wait_s, seen.quoted) = (found.rule.wait_s, found.quoted && !message.framed);
        let special = |is_understood| {
            if is_understood {
                Outcome::Special
            } else {
                Outcome::NotUnderstood
            }
        };
        let outcome = match action {
            Action::Repeat => special(self.table.repeat(&host.recent, facts, &seen, follows_event)),
            Action::Trace(report) => {
                return special(self.open_trace(index, report, facts, message, seen));
            }
            Action::KdumpBoot => {
                self.hosts.mark_kdump(index, message.line);
                return Outcome::Special;
            }
            Action::Boot => return Outcome::Special,
            Action::Context if found.is_specific() => return Outcome::Understood,
            Action::Context => return Outcome::NotUnderstood,
            Action::Unknown => {
                self.note_unknown(message, seen);
                return Outcome::NotUnderstood;
            }
            _ => {
                let is_dump = action.kind() == Some(&MLX5_ERROR_CQE);
                if is_dump {
                    host.dump_lines = DUMP_LOOKAHEAD;
                }
                let is_plain =
                    !is_dump && !matches!(action, Action::Suppressed(_) | Action::AsideToLatest);
                match self
                    .table
                    .fold(&mut host.recent, action, facts, &seen, Some(message))
                {
                    Folded::Nowhere => Outcome::NotUnderstood,
                    Folded::Dropped => Outcome::Dropped,
                    Folded::Into {
                        index,
                        is_only_fit: true,
                    } if is_plain => Outcome::Counted(index),
                    Folded::Into { .. } => Outcome::Special,
                }
            }
        };
        host.last_event_line =
            (outcome != Outcome::NotUnderstood).then_some(message.line + message.lines - 1);
        outcome
    }

    fn note_unknown(&mut self, message: &Message, mut seen: Occurrence) {
        self.unknown_count += 1;
        if self.unknown.len() < MAX_UNKNOWN_EXAMPLES
            && self
                .unknown
                .iter()
                .all(|known| !message.text.starts_with(&known.text))
        {
            seen.keep_text(message);
            self.unknown.push(seen);
        }
    }

    fn open_trace(
        &mut self,
        index: usize,
        report: Report,
        facts: &Facts,
        message: &Message,
        mut seen: Occurrence,
    ) -> bool {
        let host = &mut self.hosts.all[index];
        let headless = report == Report::Headless;
        if let Some(open) = host
            .trace
            .as_mut()
            .filter(|open| open.0.continues_with(report))
        {
            facts
                .iter()
                .for_each(|(name, _)| open.0.facts.adopt(name, facts));
            return true;
        }
        if headless && host.had_report {
            return false;
        }
        host.had_report = true;
        self.close_trace(index);
        seen.keep_text(message);
        self.hosts.all[index].trace =
            Some(Box::new((Trace::new(report, facts.clone()), seen.clone())));
        !headless || self.follow(index, message, &seen)
    }

    /// Offers a line that no rule knows to the dump or the trace that is going on.
    fn follow(&mut self, index: usize, message: &Message, seen: &Occurrence) -> bool {
        let host = &mut self.hosts.all[index];
        if host.dump_lines > 0 {
            host.dump_lines -= 1;
            if let Some(row) = cqe::row(&message.text) {
                if let Row::Last(cqe) = row {
                    let mut facts = Facts::default();
                    facts.add("cqe_tail", cqe.to_hex().as_str());
                    self.table.fold(
                        &mut host.recent,
                        Action::Aside(&MLX5_ERROR_CQE),
                        &facts,
                        seen,
                        None,
                    );
                }
                return true;
            }
        }
        let Some(open) = &mut host.trace else {
            return false;
        };
        let step = open
            .0
            .take(&message.text, self.formats.get_or_insert_with(Formats::new));
        if step == Step::Ended {
            self.close_trace(index);
        }
        step == Step::Taken
    }

    fn close_trace(&mut self, index: usize) {
        let host = &mut self.hosts.all[index];
        if let Some((trace, seen)) = host.trace.take().map(|open| *open)
            && let Some((kind, facts)) = trace.conclude()
        {
            self.table
                .fold(&mut host.recent, Action::Event(kind), &facts, &seen, None);
        }
    }
}

/// rsyslog's `message repeated 3 times: [ text]`.
fn rsyslog_repeat(text: &str) -> Option<(&str, u64)> {
    let (times, text) = text
        .strip_prefix("message repeated ")?
        .split_once(" times: [")?;
    let text = text.strip_suffix(']').unwrap_or(text).trim();
    let unstamped = text
        .strip_prefix('[')
        .and_then(|text| text.split_once("] "))
        .map_or(text, |(_, text)| text);
    Some((unstamped, times.parse().ok()?))
}
