//! One run in a few lines: when it had trouble, and the gravest findings of each time. A watch keeps
//! this beside its trace as an index, so that a month can be listed without being replayed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::detect::{Detector, Finding, FindingId, Outcome, Scope};
use crate::trace::runs::Selection;
use crate::trace::{BootTime, Header, Qpn};

/// A node's findings belong to one incident while each begins within this of the one before.
pub const QUIET: Duration = Duration::from_secs(600);
pub const ENTRIES: usize = 3;
const SUBJECTS: usize = 16;
/// Beyond this many, the least grave are let go. Full ones still fit on a trace's line.
const PARTS: usize = 500;

/// Verdicts and scopes are text, so that the index of another version can be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(tag = "type", rename = "index")]
pub struct Digest {
    pub host: String,
    /// As the trace's header has them.
    started: BootTime,
    started_offset_ns: i64,
    /// As the wall clock was last set.
    pub wall_offset_ns: i64,
    pub first_pass: BootTime,
    pub last_pass: BootTime,
    pub ended_cleanly: bool,
    #[serde(skip)]
    pub is_growing: bool,
    /// The first reason why not everything was seen, and the scopes that may lack a finding.
    pub unobserved: Option<String>,
    pub hidden_scopes: BTreeSet<String>,
    pub parts: Vec<Part>,
    pub parts_left_out: u64,
}

/// One run's part in an incident.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub since: BootTime,
    pub last_onset: BootTime,
    pub until: BootTime,
    pub is_ongoing: bool,
    pub findings: u64,
    pub scopes: BTreeSet<String>,
    /// The gravest first.
    pub entries: Vec<Entry>,
    /// Once it is full, a queue is entered without its number.
    subjects: BTreeSet<Subject>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Subject {
    device: String,
    port: Option<u32>,
    netdev: Option<String>,
    lqpn: Option<Qpn>,
    is_any_qp: bool,
}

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

impl Digest {
    pub fn is_of(&self, header: &Header) -> bool {
        (&self.host, self.started, self.started_offset_ns)
            == (&header.host, header.started, header.wall_offset_ns)
    }

    pub fn wall_time(&self, time: BootTime) -> Timestamp {
        let nanos = i128::from(time.0) + i128::from(self.wall_offset_ns);
        Timestamp::from_nanosecond(nanos).unwrap_or_default()
    }

    /// Its first pass, and its last.
    pub fn span(&self) -> (Timestamp, Timestamp) {
        (
            self.wall_time(self.first_pass),
            self.wall_time(self.last_pass),
        )
    }
}

impl Part {
    pub fn touches(&self, selection: &Selection) -> bool {
        let is_selected = |subject: &Subject| {
            selection.has_place(&subject.device, subject.port, subject.netdev.as_deref())
                && (subject.is_any_qp || selection.has_lqpn(subject.lqpn))
        };
        (selection.devices.is_empty() && selection.lqpns.is_empty())
            || self.subjects.iter().any(is_selected)
    }

    fn gravity(&self) -> u8 {
        (self.entries.first()).map_or(u8::MAX, |entry| entry.gravity)
    }

    /// As the finding has ended, or as it stands `now`.
    fn enter(&mut self, finding: &Finding, now: BootTime, words: Words) {
        self.until = self.until.max(finding.ended.unwrap_or(now));
        self.is_ongoing |= finding.ended.is_none();
        self.scopes.insert(finding.scope.name().to_owned());
        let (info, lqpn) = (finding.info(), finding.info().and_then(|info| info.lqpn));
        if let Some((device, port)) = finding.subject.port() {
            let mut subject = Subject {
                device: device.to_owned(),
                port,
                netdev: info.and_then(|info| info.netdev.clone()),
                lqpn,
                is_any_qp: false,
            };
            if self.subjects.len() >= SUBJECTS && !self.subjects.contains(&subject) {
                subject.is_any_qp = subject.lqpn.take().is_some();
            }
            self.subjects.insert(subject);
        }
        self.entries.retain(|entry| entry.id != finding.id.0);
        let rank = (finding.gravity(), finding.stalled_ms);
        let place =
            (self.entries).partition_point(|entry| (entry.gravity, entry.stalled_ms) >= rank);
        if place < ENTRIES {
            let entry = Entry {
                id: finding.id.0,
                gravity: finding.gravity(),
                verdict: finding.verdict.name().to_owned(),
                severity: finding.severity.name().to_owned(),
                scope: finding.scope.name().to_owned(),
                outcome: finding.outcome.name().to_owned(),
                stalled_ms: finding.stalled_ms,
                device: finding.device().map(str::to_owned),
                lqpn,
                message: words(finding),
            };
            self.entries.insert(place, entry);
            self.entries.truncate(ENTRIES);
        }
    }
}

/// Puts a finding into one line.
type Words = fn(&Finding) -> String;

/// Gathers a digest as the run goes, since the detector forgets old findings.
pub struct Chronicle {
    start: Digest,
    words: Words,
    /// By the order of their making. They hold only the findings that have ended.
    parts: BTreeMap<u64, Part>,
    made: u64,
    /// How often each finding had happened, and the part that has its last time.
    seen: BTreeMap<FindingId, (u32, u64)>,
    prune_at: usize,
}

impl Chronicle {
    pub fn new(header: &Header, words: Words) -> Self {
        let start = Digest {
            host: header.host.clone(),
            started: header.started,
            started_offset_ns: header.wall_offset_ns,
            ..Digest::default()
        };
        Self {
            start,
            words,
            parts: BTreeMap::new(),
            made: 0,
            seen: BTreeMap::new(),
            prune_at: PARTS,
        }
    }

    pub fn take(&mut self, news: &[Finding], detector: &Detector) {
        for finding in news {
            let before = self.seen.get(&finding.id).copied();
            let key = match before {
                Some((count, key)) if count == finding.count => key,
                _ => self.part_for(finding.latest_onset()),
            };
            self.seen.insert(finding.id, (finding.count, key));
            let Some(part) = self.parts.get_mut(&key) else {
                continue;
            };
            part.findings += u64::from(before.is_none_or(|(_, earlier)| earlier != key));
            if finding.outcome != Outcome::Ongoing {
                part.enter(finding, detector.now(), self.words);
            }
        }
        if self.seen.len() > self.prune_at {
            self.seen.retain(|id, _| detector.finding(*id).is_some());
            self.prune_at = PARTS + 2 * self.seen.len();
        }
    }

    fn part_for(&mut self, onset: BootTime) -> u64 {
        let is_near =
            |part: &Part| part.since.since(onset).max(onset.since(part.last_onset)) <= QUIET;
        if let Some((key, part)) = self.parts.iter_mut().rfind(|(_, part)| is_near(part)) {
            (part.since, part.last_onset) = (part.since.min(onset), part.last_onset.max(onset));
            return *key;
        }
        if self.parts.len() >= PARTS {
            let least = self
                .parts
                .iter()
                .rev()
                .max_by_key(|(key, part)| Reverse((part.gravity(), **key)));
            least
                .map(|(key, _)| *key)
                .map(|key| self.parts.remove(&key));
        }
        self.made += 1;
        let part = Part {
            since: onset,
            last_onset: onset,
            until: onset,
            ..Part::default()
        };
        self.parts.insert(self.made, part);
        self.made
    }

    pub fn digest(&self, detector: &Detector) -> Digest {
        let (summary, mut parts) = (detector.summary(), self.parts.clone());
        for finding in summary.findings.iter().filter(|one| one.ended.is_none()) {
            if let Some(part) = self
                .seen
                .get(&finding.id)
                .and_then(|(_, key)| parts.get_mut(key))
            {
                part.enter(finding, detector.now(), self.words);
            }
        }
        let hidden = Scope::VARIANTS
            .iter()
            .filter(|scope| !summary.covers(**scope));
        Digest {
            wall_offset_ns: summary.header.wall_offset_ns,
            first_pass: detector.first_pass(),
            last_pass: detector.now(),
            ended_cleanly: summary.ended_cleanly,
            unobserved: summary.unobserved.first().map(|why| match &why.device {
                Some(device) => format!("{device}: {}", why.reason),
                None => why.reason.clone(),
            }),
            hidden_scopes: hidden.map(|scope| scope.name().to_owned()).collect(),
            parts_left_out: self.made - parts.len() as u64,
            parts: parts.into_values().collect(),
            ..self.start.clone()
        }
    }
}
