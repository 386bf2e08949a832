//! The third layer: hands each message to its event, or to the stack or the dump that is going on.
//!
//! Memory grows with the number of hosts and of distinct events, and not with the log.

mod boot;
mod clock;
mod fold;
mod frame;
mod hosts;
mod ranks;
mod stack_report;
mod unknown;

pub use self::boot::Boot;
pub use self::fold::{FoldedEvent, MAX_EVENTS, Occurrence, QUIET_S, WallSpan};
pub use self::frame::StackFormats;
pub use self::ranks::{DEFAULT_GROUP, Ranks, Timeout};

use self::fold::EventTable;
use self::hosts::Hosts;
use self::stack_report::{LineRole, StackReport};
use self::unknown::UnknownLines;
use crate::framing::{Message, Source};
use crate::matching::rule::{Action, Heading};
use crate::matching::{Found, Matcher};
use crate::terms::cqe::{self, Row};
use crate::terms::{Fact, Facts, Kind};

/// How many lines of each host are read in full while a stack or a dump is going on.
const STACK_LOOKAHEAD: u64 = 64;
const DUMP_LOOKAHEAD: u8 = 12;
/// The messages of a saved trace all belong to the first host.
const TRACED_HOST: usize = 0;

/// The span of uptime, in seconds, whose kernel messages came from a saved trace.
#[derive(Clone, Copy)]
pub struct TracedSpan {
    pub first: f64,
    pub last: f64,
}

#[derive(Default)]
pub struct EventLog {
    /// Some line has a prefix that only the kernel's log or syslog has.
    pub is_system_log: bool,
    pub table: EventTable,
    pub hosts: Hosts,
    pub ranks: Ranks,
    pub recognized_lines: u64,
    pub unknown: UnknownLines,
    /// The index of the input that is being read.
    pub input: usize,
    /// A crash log has reached past the saved trace that it overlaps.
    pub has_passed_trace: bool,
    stack_formats: Option<StackFormats>,
    /// Up to this line, a stack or a dump may still be going on.
    read_all_until: u64,
    /// Set while a crash log is read that repeats the messages of a saved trace.
    traced: Option<TracedSpan>,
    /// The report in which the saved trace ended, set aside until the crash log has caught up.
    parked: Option<Box<StackReport>>,
}

impl EventLog {
    /// Whether this line has to be recorded even if no rule can fit it.
    pub fn needs_line(&self, number: u64) -> bool {
        number <= self.read_all_until || self.unknown.awaits_a_programs_line()
    }

    pub fn note_system_line(&mut self) {
        self.is_system_log = true;
        self.unknown.note_system_line();
    }

    pub fn start_input(&mut self) {
        self.end_input();
        self.hosts.start_input();
        self.read_all_until = 0;
        self.traced = None;
    }

    /// Makes the next input a second copy of the traced boot, which may start earlier and end later.
    pub fn start_crash_log(&mut self, traced: TracedSpan) {
        self.traced = Some(traced);
        let host = self.hosts.all.get_mut(TRACED_HOST);
        self.parked = host.and_then(|host| host.report.take());
        self.read_all_until = u64::MAX;
    }

    pub fn end_input(&mut self) {
        self.unknown.end_input();
        self.unpark();
        for host_index in 0..self.hosts.all.len() {
            self.close_report(host_index);
        }
    }

    /// Gives each event whose lines name only a rank the host that other lines show for that rank.
    pub fn name_hosts_of_ranks(&mut self) {
        let boots = &self.hosts.boots;
        for event in &mut self.table.events {
            if boots[event.first.boot].host.is_none()
                && let Some(boot) = event.first.rank.and_then(|rank| self.ranks.boot_of(rank))
                && let Some(host) = &boots[boot].host
            {
                event.facts.add(Fact::Host, host.as_str());
            }
        }
    }

    fn unpark(&mut self) {
        if let Some(parked) = self.parked.take() {
            self.close_report(TRACED_HOST);
            self.hosts.all[TRACED_HOST].report = Some(parked);
        }
    }

    pub fn record(&mut self, message: &Message, matcher: &mut Matcher) {
        if let (Some(traced), Some(uptime)) = (self.traced, message.stamp.uptime) {
            if uptime > traced.last {
                self.has_passed_trace = true;
                self.unpark();
            } else if uptime >= traced.first {
                // The trace had this message already.
                self.recognized_lines += message.lines;
                return;
            }
        }
        let (text, times) = rsyslog_repeat(&message.text).unwrap_or((&message.text, 1));
        let found = matcher.find_from(message.source, text);
        self.unknown.learn(message, found.as_deref());
        let mut is_understood = false;
        if let Some(placed) = found
            .as_ref()
            .and_then(|found| with_its_true_host(message, found))
        {
            is_understood = self.give_to_host(&placed, found.as_deref(), times);
        } else if found.is_some() || self.needs_unknown_message(message) {
            is_understood = self.give_to_host(message, found.as_deref(), times);
        }
        if is_understood {
            self.recognized_lines += message.lines;
        } else {
            self.unknown.add(message, self.input);
        }
    }

    /// A message that fits no rule matters only to a stack, a dump or times that count from it.
    fn needs_unknown_message(&self, message: &Message) -> bool {
        let host = self.hosts.find(message).map(|index| &self.hosts.all[index]);
        message.stamp.is_relative()
            || host.is_some_and(|host| host.report.is_some() || host.dump_lines > 0)
    }

    /// Returns whether the message was understood.
    fn give_to_host(&mut self, message: &Message, found: Option<&Found>, times: u64) -> bool {
        let host_index = self.host_of(message, found);
        let host = &mut self.hosts.all[host_index];
        let seen = Occurrence {
            boot: host.boot,
            input: self.input,
            line: message.line,
            moment: host.clock.read(&message.stamp),
            times,
            is_kernels: found.is_none_or(|found| found.is_kernels),
            ..Occurrence::default()
        };
        let mut is_understood = false;
        if !found.is_some_and(Found::is_specific) && message.source != Source::Program {
            is_understood = self.continue_dump_or_stack(host_index, message, &seen);
        }
        if !is_understood && let Some(found) = found {
            is_understood = self.apply(host_index, found, message, seen);
        }
        let host = &self.hosts.all[host_index];
        let lookahead = if host.report.is_some() {
            STACK_LOOKAHEAD
        } else {
            host.dump_lines.into()
        };
        let last_needed = message.line + lookahead * self.hosts.interleaved();
        self.read_all_until = self.read_all_until.max(last_needed);
        is_understood
    }

    /// Finds the message's host, and starts that host's next boot if the message shows one.
    fn host_of(&mut self, message: &Message, found: Option<&Found>) -> usize {
        if self.traced.is_some() && !self.hosts.all.is_empty() && !self.has_passed_trace {
            return TRACED_HOST;
        }
        let host_index = self.hosts.find_or_add(message);
        let host = &self.hosts.all[host_index];
        let has_new_id = host
            .boot_id
            .zip(message.boot_id)
            .is_some_and(|(old, new)| old != new);
        let is_banner = found.is_some_and(|found| found.rule.action == Action::Boot);
        if has_new_id || is_banner || host.clock.shows_reboot(&message.stamp) {
            self.close_report(host_index);
            self.hosts.reboot(host_index, message.line);
            self.traced = None;
        }
        self.hosts.all[host_index].boot_id = message.boot_id;
        host_index
    }

    /// Carries out a rule, and returns whether the message was understood.
    fn apply(
        &mut self,
        host_index: usize,
        found: &Found,
        message: &Message,
        mut seen: Occurrence,
    ) -> bool {
        let mut action = found.rule.action;
        if !found.is_kernels {
            seen.rank = found
                .facts
                .number(Fact::Rank)
                .or(message.rank.map(i64::from));
            let has_named_host = self.hosts.boots[seen.boot].host.is_some();
            self.ranks.learn(&found.facts, &seen, has_named_host);
        }
        // Whatever its words, an exception that a rank prints has ended that rank.
        if action == Action::UnknownFatal && seen.rank.is_some() && found.facts.has(Fact::Ending) {
            action = Action::Event(Kind::JobFailure);
        }
        if action == Action::Event(Kind::KernelPanic) {
            self.note_panic(host_index);
        }
        let interleaved = self.hosts.interleaved();
        let host = &mut self.hosts.all[host_index];
        let boot = &mut self.hosts.boots[host.boot];
        boot.input.get_or_insert(self.input);
        boot.learn(&found.facts, action == Action::Context);
        let with_history;
        let mut facts = &found.facts;
        if action.kind() == Some(Kind::PortDown) {
            let Some(port_facts) = boot.follow_port(facts, seen.moment.uptime) else {
                return true;
            };
            with_history = port_facts;
            facts = &with_history;
        }
        let last_event_line = host.last_event_line.take();
        seen.wait_s = found.rule.wait_s;
        seen.is_quoted = found.is_quoted && !message.framed;
        let is_in_event = match action {
            Action::StackReport(heading) => {
                return self.open_report(host_index, heading, facts, message, seen);
            }
            Action::KdumpBoot => {
                self.hosts.mark_kdump(host_index, message.line);
                return true;
            }
            Action::Boot => return true,
            Action::Hint => return false,
            Action::Context => return found.is_specific(),
            Action::Unknown => {
                self.unknown.rdma_errors.add(message, seen);
                return false;
            }
            Action::UnknownFatal => {
                self.unknown.add_fatal_error(message, seen);
                return false;
            }
            Action::Repeat => {
                let follows_event =
                    last_event_line.is_some_and(|last| message.line <= last + interleaved);
                self.table.repeat(&host.recent, facts, &seen, follows_event)
            }
            _ => {
                if action.kind() == Some(Kind::Mlx5ErrorCqe) {
                    host.dump_lines = DUMP_LOOKAHEAD;
                }
                self.table
                    .fold(&mut host.recent, action, facts, &seen, Some(message))
            }
        };
        if is_in_event {
            host.last_event_line = Some(message.line + message.lines - 1);
        }
        is_in_event
    }

    fn note_panic(&mut self, host_index: usize) {
        if let Some(report) = &mut self.hosts.all[host_index].report {
            report.note_panic();
            if report.ends_at_panic() {
                self.close_report(host_index);
            }
        }
    }

    /// Returns whether the message was understood.
    fn open_report(
        &mut self,
        host_index: usize,
        heading: Heading,
        facts: &Facts,
        message: &Message,
        mut seen: Occurrence,
    ) -> bool {
        let host = &mut self.hosts.all[host_index];
        if let Some(report) = &mut host.report
            && report.continues_with(heading)
        {
            report.facts.adopt_all(facts);
            return true;
        }
        if heading == Heading::Missing && host.has_had_report {
            return false;
        }
        host.has_had_report = true;
        self.close_report(host_index);
        seen.keep_text(message);
        let report = StackReport::new(heading, facts.clone(), seen.clone());
        self.hosts.all[host_index].report = Some(Box::new(report));
        if heading == Heading::Missing {
            // The line is itself a part of the stack.
            return self.continue_dump_or_stack(host_index, message, &seen);
        }
        true
    }

    /// Offers a line that no rule knows to the dump or the stack that is going on. Returns whether
    /// the line belongs to either.
    fn continue_dump_or_stack(
        &mut self,
        host_index: usize,
        message: &Message,
        seen: &Occurrence,
    ) -> bool {
        let host = &mut self.hosts.all[host_index];
        if host.dump_lines > 0 {
            host.dump_lines -= 1;
            if let Some(row) = cqe::row(&message.text) {
                if let Row::Last(cqe) = row {
                    let mut facts = Facts::default();
                    facts.add(Fact::CqeTail, cqe.to_hex().as_str());
                    let action = Action::Aside(Kind::Mlx5ErrorCqe);
                    self.table
                        .fold(&mut host.recent, action, &facts, seen, None);
                }
                return true;
            }
        }
        let Some(report) = &mut host.report else {
            return false;
        };
        let formats = self.stack_formats.get_or_insert_with(StackFormats::new);
        let role = report.take(&message.text, formats);
        if role == LineRole::End {
            self.close_report(host_index);
        }
        role == LineRole::Part
    }

    fn close_report(&mut self, host_index: usize) {
        let host = &mut self.hosts.all[host_index];
        if let Some(report) = host.report.take()
            && let Some((kind, facts)) = report.conclude()
        {
            let action = Action::Event(kind);
            self.table
                .fold(&mut host.recent, action, &facts, &report.start, None);
        }
    }
}

/// A copy of a message that is about another host than its place in the log suggests.
fn with_its_true_host(message: &Message, found: &Found) -> Option<Message> {
    // A launcher speaks of other hosts than its own.
    let named = found.facts.text(Fact::Host).map(str::to_owned);
    // A line with no prefix goes with the lines around it, but that is too weak to say whose rank ended.
    let is_bare_end = !found.is_kernels && message.host.is_none() && found.facts.has(Fact::Ending);
    (named.is_some() || is_bare_end).then(|| Message {
        host: named,
        framed: true,
        ..message.clone()
    })
}

/// Reads rsyslog's `message repeated 3 times: [ text]`, and returns the text and the count.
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
