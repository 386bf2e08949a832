//! The incidents of all the runs that were given, numbered by date.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use qptrace_trace::runs::Selection;

use super::digest::{ENTRIES, Part};
use super::{Digest, Entry};
use crate::incident::{self, GAP_IN_FLEET, GAP_ON_ONE_NODE, Onsets};

/// How much of the time before an incident, and after it, is shown with it.
const LEAD_IN: Duration = GAP_ON_ONE_NODE;
const LEAD_OUT: Duration = Duration::from_secs(60);

pub struct History {
    /// In the order in which they were given.
    pub runs: Vec<Digest>,
    /// The oldest first.
    pub incidents: Vec<Listed>,
    /// How many incidents there are, with those that were not selected.
    pub count: usize,
    /// The indexes of the runs that reach into the selected time.
    shown: Vec<usize>,
}

/// An incident in the list.
pub struct Listed {
    /// The numbers begin at 1. A selection changes no number.
    pub number: usize,
    pub since: Timestamp,
    pub until: Timestamp,
    pub is_ongoing: bool,
    parts: Vec<PartAt>,
}

/// One run's part in an incident, by its indexes.
#[derive(Clone, Copy)]
struct PartAt {
    run: usize,
    index: usize,
}

impl PartAt {
    fn within(self, runs: &[Digest]) -> (&Digest, &Part) {
        let run = &runs[self.run];
        (run, &run.parts[self.index])
    }
}

impl Listed {
    /// The indexes of the runs that have the incident's findings.
    pub fn runs(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|part| part.run)
    }
}

fn list_incidents(runs: &[Digest]) -> Vec<Listed> {
    let mut parts = Vec::new();
    for (run, digest) in runs.iter().enumerate() {
        parts.extend((0..digest.parts.len()).map(|index| PartAt { run, index }));
    }
    let is_one_node = runs.windows(2).all(|pair| pair[0].host == pair[1].host);
    let gap = if is_one_node {
        GAP_ON_ONE_NODE
    } else {
        GAP_IN_FLEET
    };
    let groups = incident::group(parts, gap, |at| {
        let (run, part) = at.within(runs);
        Onsets {
            first: run.wall_time(part.since),
            last: run.wall_time(part.last_onset),
        }
    });
    let mut incidents = Vec::new();
    for (group, number) in groups.into_iter().zip(1..) {
        // The part that ends last says whether the incident was still going on.
        let ends = group.members.iter().map(|at| {
            let (run, part) = at.within(runs);
            (run.wall_time(part.until), part.is_ongoing)
        });
        let (until, is_ongoing) = ends.max().unwrap_or((group.onsets.last, false));
        incidents.push(Listed {
            number,
            since: group.onsets.first,
            until,
            is_ongoing,
            parts: group.members,
        });
    }
    incidents
}

impl History {
    pub fn new(runs: Vec<Digest>) -> Self {
        let incidents = list_incidents(&runs);
        Self {
            shown: (0..runs.len()).collect(),
            count: incidents.len(),
            runs,
            incidents,
        }
    }

    /// The time from ten minutes before an incident to a minute after it, or to the start of the next.
    pub fn around(&self, number: usize) -> Option<(Timestamp, Timestamp)> {
        let incident = self.incidents.get(number.checked_sub(1)?)?;
        let from = incident
            .since
            .checked_sub(LEAD_IN)
            .unwrap_or(Timestamp::MIN);
        let mut to = incident
            .until
            .checked_add(LEAD_OUT)
            .unwrap_or(Timestamp::MAX);
        if let Some(next) = self.incidents.get(number)
            && let Ok(just_before_next) = next.since.checked_sub(Duration::from_millis(1))
        {
            to = to.min(just_before_next);
        }
        Some((from, to))
    }

    /// Keeps only the incident of this number, if one is given, and only what lies in the selection.
    pub fn narrow(&mut self, number: Option<usize>, selection: &Selection) {
        let runs = &self.runs;
        let is_selected = |at: &PartAt| {
            let (run, part) = at.within(runs);
            selection.is_all() || run.selected_spells(part, selection).next().is_some()
        };
        self.incidents.retain(|incident| {
            number.is_none_or(|number| number == incident.number)
                && incident.parts.iter().any(is_selected)
        });
        self.shown.retain(|run| {
            let (first, last) = runs[*run].span();
            selection.overlaps(first, last)
        });
    }

    pub fn shown_runs(&self) -> impl Iterator<Item = &Digest> + Clone {
        self.shown.iter().map(|run| &self.runs[*run])
    }

    pub fn hosts(&self) -> BTreeSet<&str> {
        self.runs.iter().map(|run| run.host.as_str()).collect()
    }

    /// The findings of the incident that matter most, each with its host.
    pub fn entries(&self, incident: &Listed) -> Vec<(&str, &Entry)> {
        let mut entries = Vec::new();
        for at in &incident.parts {
            let (run, part) = at.within(&self.runs);
            entries.extend(part.entries.iter().map(|entry| (run.host.as_str(), entry)));
        }
        entries.sort_by_key(|(_, entry)| Reverse((entry.gravity, entry.stalled_ms)));
        entries.truncate(ENTRIES);
        entries
    }

    pub fn finding_count(&self, incident: &Listed) -> u64 {
        let parts = incident.parts.iter().map(|at| at.within(&self.runs));
        parts.fold(0, |sum, (_, part)| sum.saturating_add(part.findings))
    }

    /// The most severe incident, and of equals the latest.
    pub fn gravest(&self) -> Option<&Listed> {
        let gravity = |incident: &&Listed| {
            self.entries(incident)
                .first()
                .map(|(_, entry)| entry.gravity)
        };
        self.incidents.iter().max_by_key(gravity)
    }
}
