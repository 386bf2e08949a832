//! Folds repeats into one event, so that memory does not grow with the log.

use std::collections::HashMap;

use super::clock::Moment;
use crate::framing::Message;
use crate::matching::rule::Action;
use crate::terms::{Fact, Facts, Kind, device};

/// After this much quiet, the same message is a new event. Lustre's rate limit reaches 600 s.
pub const QUIET_S: f64 = 900.0;
/// Past this many events, each kind has room for a few more, and as many again on RDMA devices.
pub const MAX_EVENTS: usize = 4000;
const SPARE_EVENTS_PER_KIND: usize = 25;
const MAX_RECENT: usize = 64;
const MAX_TEXT_BYTES: usize = 240;

/// Events that differ in one of these facts are different events.
const IDENTITY: [Fact; 20] = [
    Fact::Netdev,
    Fact::Pci,
    Fact::Ibdev,
    Fact::Controller,
    Fact::ScsiHost,
    Fact::Ulp,
    Fact::Net,
    Fact::WcStatus,
    Fact::Class,
    Fact::FaultingFunction,
    Fact::WarnFunction,
    Fact::BlockedIn,
    Fact::StalledFunction,
    Fact::Syndrome,
    Fact::WcStatusText,
    Fact::WcStatusName,
    Fact::ProviderError,
    Fact::LocalGid,
    Fact::Ending,
    Fact::Exception,
];
/// Facts that say how long the trouble had lasted, and their units in seconds.
const DURATIONS: [(Fact, f64); 9] = [
    (Fact::LatencyMs, 1e-3),
    (Fact::TimedOutMs, 1e-3),
    (Fact::WaitedMs, 1e-3),
    (Fact::RanMs, 1e-3),
    (Fact::UsecsSinceLastTrans, 1e-6),
    (Fact::BlockedS, 1.0),
    (Fact::StuckS, 1.0),
    (Fact::TimeoutS, 1.0),
    // This is the highest tick rate, which makes the time a lower bound.
    (Fact::StallJiffies, 1e-3),
];

/// Where and when a message was seen.
#[derive(Clone, Default)]
pub struct Occurrence {
    /// Indexes the log's boots.
    pub boot: usize,
    /// Indexes the inputs.
    pub input: usize,
    pub line: u64,
    pub moment: Moment,
    /// How many messages the line stands for.
    pub times: u64,
    /// How long the kernel waits before it prints the message.
    pub wait_s: f64,
    pub is_quoted: bool,
    /// The kernel printed the message, and not a program.
    pub is_kernels: bool,
    pub rank: Option<i64>,
    /// The start of the message, if [`Self::keep_text`] was called.
    pub text: String,
    pub wall_text: Option<String>,
}

impl Occurrence {
    pub fn keep_text(&mut self, message: &Message) {
        self.text = message.text[..message.text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        self.wall_text.clone_from(&message.stamp.wall_text);
    }
}

/// A span of time by the wall clock, which is the only clock that hosts share.
#[derive(Clone, Copy)]
pub struct WallSpan {
    pub start: f64,
    pub end: f64,
}

/// One event, with all its repeats.
pub struct FoldedEvent {
    pub kind: Kind,
    pub first: Occurrence,
    pub last_line: u64,
    pub last_at: f64,
    /// When the trouble began, on the axis of [`Moment::at`].
    pub onset: f64,
    pub facts: Facts,
    occurrences: u64,
    echoes: u64,
    /// Occurrences that a rate limit kept out of the log.
    pub suppressed: u64,
}

impl FoldedEvent {
    pub fn count(&self) -> u64 {
        self.occurrences
            .max(self.echoes)
            .saturating_add(self.suppressed)
            .max(1)
    }

    /// From the event's first line to its last.
    pub fn wall_span(&self) -> Option<WallSpan> {
        let start = self.first.moment.wall?;
        let end = start + (self.last_at - self.first.moment.at);
        Some(WallSpan { start, end })
    }

    fn add(&mut self, action: Action, facts: &Facts, seen: &Occurrence) {
        match action {
            Action::Event(_) => self.occurrences = self.occurrences.saturating_add(seen.times),
            Action::Echo(_) => self.echoes = self.echoes.saturating_add(seen.times),
            Action::Suppressed(_) => self.add_suppressed(facts),
            _ => {}
        }
        if !is_aside(action) {
            self.move_onset_back(facts, seen);
        }
        self.facts.merge(facts);
        if let Some(rank) = seen.rank {
            self.facts.add(Fact::Rank, rank);
        }
        self.extend_to(seen);
    }

    fn add_suppressed(&mut self, facts: &Facts) {
        let repeats = facts
            .number(Fact::Repeats)
            .or_else(|| facts.number(Fact::SuppressedCallbacks));
        let repeats = repeats.map_or(0, i64::unsigned_abs);
        self.suppressed = self.suppressed.saturating_add(repeats);
    }

    /// Moves the onset back by as long as a message says that the trouble had lasted.
    fn move_onset_back(&mut self, facts: &Facts, seen: &Occurrence) {
        // With no times there is no telling how far back a wait reaches, so the order stays as printed.
        let has_exact_time =
            seen.moment.is_measured && seen.moment.doubt(&self.first.moment) == 0.0;
        if !has_exact_time || DURATIONS.iter().any(|(fact, _)| self.facts.is_full(*fact)) {
            return;
        }
        let stated_s = DURATIONS
            .iter()
            .find_map(|(fact, unit)| Some(facts.number(*fact)? as f64 * unit));
        let uptime = seen.moment.uptime.unwrap_or(f64::MAX);
        let waited_s = stated_s.unwrap_or(seen.wait_s).clamp(0.0, uptime);
        self.onset = self.onset.min(seen.moment.at - waited_s);
    }

    fn is_ongoing_at(&self, at: f64) -> bool {
        (at - self.last_at).abs() <= QUIET_S
    }

    fn extend_to(&mut self, seen: &Occurrence) {
        self.last_at = self.last_at.max(seen.moment.at);
        if seen.input == self.first.input {
            self.last_line = seen.line;
        }
    }
}

fn is_aside(action: Action) -> bool {
    matches!(action, Action::Aside(_) | Action::AsideToLatest)
}

/// The indexes of one host's events that may still grow, the latest last.
pub type Recent = Vec<usize>;

#[derive(Default)]
pub struct EventTable {
    pub events: Vec<FoldedEvent>,
    /// Messages that found no room.
    pub dropped: u64,
    /// How much spare room each kind has used, on RDMA devices and on others.
    spare_used: HashMap<(Kind, bool), usize>,
}

impl EventTable {
    /// Adds a message to its event. Returns false for an aside whose event is not there.
    pub fn fold(
        &mut self,
        recent: &mut Recent,
        action: Action,
        facts: &Facts,
        seen: &Occurrence,
        message: Option<&Message>,
    ) -> bool {
        let Some(kind) = action
            .kind()
            .or_else(|| self.latest_kind_on_device(recent, facts))
        else {
            return false;
        };
        let fits = |event: &FoldedEvent| {
            event.kind == kind
                && event.first.is_quoted == seen.is_quoted
                && !event.facts.contradicts(facts, &IDENTITY)
        };
        let latest = recent.iter().rposition(|index| fits(&self.events[*index]));
        let ongoing =
            latest.filter(|place| self.events[recent[*place]].is_ongoing_at(seen.moment.at));
        let index = match ongoing {
            Some(place) => recent.remove(place),
            None if is_aside(action) => return false,
            None => {
                let Some(index) = self.open(kind, facts, seen, message) else {
                    self.dropped += 1;
                    return true;
                };
                index
            }
        };
        if recent.len() == MAX_RECENT {
            recent.remove(0);
        }
        recent.push(index);
        self.events[index].add(action, facts, seen);
        true
    }

    fn latest_kind_on_device(&self, recent: &Recent, facts: &Facts) -> Option<Kind> {
        let mut latest_first = recent.iter().rev().map(|index| &self.events[*index]);
        latest_first
            .find(|event| {
                event.facts.get(Fact::Pci) == facts.get(Fact::Pci)
                    && !event.facts.contradicts(facts, &IDENTITY)
            })
            .map(|event| event.kind)
    }

    /// Starts an event and returns its index, if there is room.
    fn open(
        &mut self,
        kind: Kind,
        facts: &Facts,
        seen: &Occurrence,
        message: Option<&Message>,
    ) -> Option<usize> {
        if self.events.len() >= MAX_EVENTS {
            let is_on_rdma_device = device::names_rdma_device(facts);
            let used = self
                .spare_used
                .entry((kind, is_on_rdma_device))
                .or_default();
            if *used == SPARE_EVENTS_PER_KIND {
                return None;
            }
            *used += 1;
        }
        let mut first = seen.clone();
        if let Some(message) = message {
            first.keep_text(message);
        }
        let at = seen.moment.at;
        self.events.push(FoldedEvent {
            kind,
            first,
            last_line: seen.line,
            last_at: at,
            onset: at,
            facts: Facts::default(),
            occurrences: 0,
            echoes: 0,
            suppressed: 0,
        });
        Some(self.events.len() - 1)
    }

    /// Counts "Skipped N" towards the message of the function that it names, or else towards
    /// the message just before. Returns false if there is no such message.
    pub fn repeat(
        &mut self,
        recent: &Recent,
        facts: &Facts,
        seen: &Occurrence,
        follows_event: bool,
    ) -> bool {
        let mut latest_first = recent.iter().rev().copied();
        let index = match facts.text(Fact::Function) {
            Some(function) => {
                latest_first.find(|index| self.events[*index].facts.is(Fact::Function, function))
            }
            None if follows_event => latest_first.next(),
            None => None,
        };
        let Some(index) = index else {
            return false;
        };
        self.events[index].add_suppressed(facts);
        self.events[index].extend_to(seen);
        true
    }
}
