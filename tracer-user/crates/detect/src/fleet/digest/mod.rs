//! One run in a few lines: when it had trouble, and the findings that mattered most each time. A watch keeps
//! this beside its trace as an index, so that a month can be listed without being replayed.

mod chronicle;
mod first_version;
mod merge;

use std::collections::BTreeSet;

use jiff::Timestamp;
use qptrace_trace::runs::Selection;
use qptrace_trace::{BootTime, Header, Qpn};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

pub use self::chronicle::Chronicle;
use crate::Scope;
use crate::incident::{GAP_ON_ONE_NODE, Onsets};

/// How many findings a part names.
pub const ENTRIES: usize = 3;
/// Beyond this many spells, a part's are told apart only by scope, port and interface.
const SPELLS: usize = 16;
/// The version of the index's format. The first version has no such field.
const VERSION: u32 = 2;
const TOOL_VERSION: &str = env!("CARGO_PKG_VERSION");

/// Verdicts and scopes are text, so that the index of another version can be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(tag = "type", rename = "index")]
pub struct Digest {
    #[serde(default)]
    version: u32,
    /// The version of the qptrace whose rules judged the run.
    #[serde(default)]
    tool_version: String,
    pub host: String,
    /// The run's start and its clock's offset then, as the trace's header has them.
    started: BootTime,
    pub started_offset_ns: i64,
    #[serde(default)]
    pub interval_ms: u64,
    #[serde(default)]
    pub stall_after_ms: u64,
    /// The offset after the wall clock was last set.
    pub wall_offset_ns: i64,
    pub first_pass: BootTime,
    pub last_pass: BootTime,
    pub ended_cleanly: bool,
    /// True if the run is still being recorded.
    #[serde(skip)]
    pub is_growing: bool,
    /// Where a replay found records to be missing: the pass before each hole, and the pass after it.
    #[serde(skip)]
    pub holes: Vec<(BootTime, BootTime)>,
    /// The scopes of all findings, also of those in the parts that were left out.
    #[serde(default)]
    pub scopes: BTreeSet<String>,
    #[serde(default)]
    pub blindness: Vec<Blindness>,
    pub parts: Vec<Part>,
    pub parts_left_out: u64,
}

/// A reason why something was not seen.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Blindness {
    pub reason: String,
    /// The time that was not seen, if it is known.
    pub span: Option<(BootTime, BootTime)>,
    /// False if the reason still held at the last pass.
    is_over: bool,
    /// The scopes of the findings that may have been missed.
    pub hidden_scopes: BTreeSet<String>,
}

/// One run's part in an incident.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub since: BootTime,
    pub last_onset: BootTime,
    pub until: BootTime,
    pub is_ongoing: bool,
    pub findings: u64,
    /// The finding that matters most comes first.
    pub entries: Vec<Entry>,
    #[serde(default)]
    spells: Vec<Spell>,
}

/// A time in which a finding held.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spell {
    /// `None` for a card that has no device.
    subject: Option<Subject>,
    pub scope: String,
    pub since: BootTime,
    until: BootTime,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Subject {
    device: String,
    port: Option<u32>,
    netdev: Option<String>,
    lqpn: Option<Qpn>,
    /// True if the spell is about some of the port's QPs, whose numbers were not kept.
    is_any_qp: bool,
}

/// A finding, as the list of incidents shows it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    id: u32,
    pub gravity: u8,
    pub verdict: String,
    pub severity: String,
    pub scope: String,
    pub outcome: String,
    pub stalled_ms: Option<u64>,
    pub device: Option<String>,
    pub lqpn: Option<Qpn>,
    pub message: String,
}

/// What an index has in common with each piece of its run.
pub type RunKey = (String, BootTime, i64);

pub fn key_of_run(header: &Header) -> RunKey {
    (header.host.clone(), header.started, header.wall_offset_ns)
}

impl Digest {
    /// Reads an index of any version.
    pub fn parse(index: &[u8]) -> serde_json::Result<Self> {
        let mut digest: Self = serde_json::from_slice(index)?;
        if digest.version < VERSION {
            first_version::migrate(index, &mut digest)?;
        }
        Ok(digest)
    }

    pub fn key(&self) -> RunKey {
        (self.host.clone(), self.started, self.started_offset_ns)
    }

    /// False for the index of another qptrace, whose rules may have missed what ours would find.
    pub fn is_by_these_rules(&self) -> bool {
        self.version == VERSION && self.tool_version == TOOL_VERSION
    }

    pub fn wall_time(&self, time: BootTime) -> Timestamp {
        let nanos = i128::from(time.0) + i128::from(self.wall_offset_ns);
        Timestamp::from_nanosecond(nanos).unwrap_or_default()
    }

    /// The times of the run's first pass and of its last.
    pub fn span(&self) -> (Timestamp, Timestamp) {
        (
            self.wall_time(self.first_pass),
            self.wall_time(self.last_pass),
        )
    }

    /// The spells of `part` that lie in the selection, or may lie in it.
    pub fn selected_spells<'a>(
        &'a self,
        part: &'a Part,
        selection: &'a Selection,
    ) -> impl Iterator<Item = &'a Spell> {
        part.spells.iter().filter(move |spell| {
            selection.overlaps(self.wall_time(spell.since), self.wall_time(spell.until))
                && spell.may_be_about(selection)
        })
    }

    /// Notes a time in which a finding of any scope may have gone unseen.
    pub fn note_hole(&mut self, reason: String, span: Option<(BootTime, BootTime)>) {
        self.blindness.push(Blindness::of_all(reason, span));
    }
}

impl Blindness {
    /// A reason that may have hidden a finding of any scope.
    pub(super) fn of_all(reason: String, span: Option<(BootTime, BootTime)>) -> Self {
        let scopes = Scope::VARIANTS.iter().map(|scope| scope.name().to_owned());
        Self {
            reason,
            span,
            is_over: true,
            hidden_scopes: scopes.collect(),
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        self.reason == other.reason && self.span == other.span
    }
}

impl Spell {
    fn may_be_about(&self, selection: &Selection) -> bool {
        let Some(subject) = &self.subject else {
            return selection.devices.is_empty() && selection.lqpns.is_empty();
        };
        selection.has_place(&subject.device, subject.port, subject.netdev.as_deref())
            && (subject.is_any_qp || selection.has_lqpn(subject.lqpn))
    }

    /// True if it is not known which QPs the spell is about.
    pub fn is_of_any_qp(&self) -> bool {
        self.subject
            .as_ref()
            .is_some_and(|subject| subject.is_any_qp)
    }
}

impl Part {
    /// A part whose findings have not ended yet has no entry, and matters most of all.
    fn gravity(&self) -> u8 {
        self.entries.first().map_or(u8::MAX, |entry| entry.gravity)
    }

    fn onsets(&self) -> Onsets<BootTime> {
        Onsets {
            first: self.since,
            last: self.last_onset,
        }
    }

    /// True if a finding that begins at `onset` belongs to this part.
    fn admits(&self, onset: BootTime) -> bool {
        self.onsets().admit(onset, GAP_ON_ONE_NODE)
    }

    fn add_onset(&mut self, onset: BootTime) {
        let onsets = self.onsets().joined_with(Onsets::at(onset));
        self.since = onsets.first;
        self.last_onset = onsets.last;
    }

    fn add_spell(&mut self, mut spell: Spell) {
        let is_full = self.spells.len() >= SPELLS;
        if is_full && let Some(subject) = &mut spell.subject {
            subject.is_any_qp |= subject.lqpn.is_some();
            subject.lqpn = None;
        }
        let takes_it_in = |known: &&mut Spell| {
            let overlaps = known.since <= spell.until && spell.since <= known.until;
            known.subject == spell.subject && known.scope == spell.scope && (overlaps || is_full)
        };
        match self.spells.iter_mut().rfind(takes_it_in) {
            Some(known) => {
                known.since = known.since.min(spell.since);
                known.until = known.until.max(spell.until);
            }
            None => self.spells.push(spell),
        }
    }

    fn place_of(&self, gravity: u8, stalled_ms: Option<u64>) -> usize {
        self.entries
            .partition_point(|entry| (entry.gravity, entry.stalled_ms) >= (gravity, stalled_ms))
    }

    fn has_room_for(&self, gravity: u8, stalled_ms: Option<u64>) -> bool {
        self.place_of(gravity, stalled_ms) < ENTRIES
    }

    fn add_entry(&mut self, entry: Entry) {
        let place = self.place_of(entry.gravity, entry.stalled_ms);
        self.entries.insert(place, entry);
        self.entries.truncate(ENTRIES);
    }
}
