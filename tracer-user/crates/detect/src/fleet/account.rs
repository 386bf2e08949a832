//! What `report` was asked about, and how much of that its evidence covers. Its exit status follows
//! from this alone, in every format.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use qptrace_trace::runs::Selection;

use super::digest::{Blindness, Spell};
use super::{Digest, Unreadable, gap};
use crate::Scope;

/// A gap counts if it is this much longer than a sampling interval. Less would be noise, since times
/// are printed and asked for in whole seconds.
const LEAST_GAP: Duration = Duration::from_secs(1);

/// What the user has asked `report` about.
#[derive(Clone, Debug, Default)]
pub struct Question {
    /// How many files were given or found.
    pub files: usize,
    /// The files that cannot be read, and may hold a trace.
    pub unreadable: Vec<Unreadable>,
    pub selection: Selection,
    /// The ends of the time that the user named. Where there is none, each node is asked about from
    /// its first pass, or until its last.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// What is known of one run. A run has neither digest if it lies outside the selection.
#[derive(Clone, Default)]
pub struct Evidence {
    pub host: String,
    /// The digest of the whole run, from its trace, its index or both.
    pub whole: Option<Digest>,
    /// The digest of a replay of the selection.
    pub replay: Option<Digest>,
}

/// A part of the question that no evidence covers.
#[derive(Clone, Debug, PartialEq)]
pub enum Gap {
    /// No run of the node reaches into the selected time.
    NoRun { host: String },
    NotRecorded {
        host: String,
        from: Timestamp,
        to: Timestamp,
    },
    NotSeen {
        host: String,
        run_began: Timestamp,
        reason: String,
        span: Option<(Timestamp, Timestamp)>,
        hidden_scopes: BTreeSet<String>,
        /// True if a replay of the run tells of this gap too.
        is_in_replay: bool,
    },
}

/// A finding of the whole run that lies in the selection, and that no replay of the selection shows.
pub struct Unshown<'a> {
    pub scope: &'a str,
    pub since: Timestamp,
}

#[derive(Clone, Debug, Default)]
pub struct Account {
    pub question: Question,
    pub nodes: usize,
    /// The time that was asked about, over all nodes.
    pub span: Option<(Timestamp, Timestamp)>,
    /// The scopes of all findings.
    found: BTreeSet<String>,
    /// By node, and then by time.
    pub gaps: Vec<Gap>,
}

impl Evidence {
    /// The findings of the whole run that surely lie in the selection.
    fn selected<'a>(&'a self, selection: &'a Selection) -> impl Iterator<Item = Unshown<'a>> {
        let is_sure = |spell: &&Spell| selection.lqpns.is_empty() || !spell.is_of_any_qp();
        self.whole.iter().flat_map(move |whole| {
            let parts = whole.parts.iter();
            let spells = parts.flat_map(|part| whole.selected_spells(part, selection));
            spells.filter(is_sure).map(|spell| Unshown {
                scope: &spell.scope,
                since: whole.wall_time(spell.since),
            })
        })
    }

    /// The first such finding of each scope that the replay does not show.
    pub fn unshown<'a>(&'a self, selection: &'a Selection) -> Vec<Unshown<'a>> {
        let shown = self.replay.iter().flat_map(|replay| &replay.scopes);
        let mut told: BTreeSet<_> = shown.map(String::as_str).collect();
        let selected = self.selected(selection);
        selected.filter(|spell| told.insert(spell.scope)).collect()
    }

    /// The digest whose passes cover this run's share of the question.
    fn witness(&self, selection: &Selection) -> Option<&Digest> {
        if selection.is_all() {
            return self.whole.as_ref().or(self.replay.as_ref());
        }
        let whole = self.whole.as_ref().filter(|whole| {
            let (first, last) = whole.span();
            selection.overlaps(first, last)
        });
        self.replay.as_ref().or(whole)
    }

    fn not_seen(&self, selection: &Selection) -> Vec<Gap> {
        let Some(witness) = self.witness(selection) else {
            return Vec::new();
        };
        let run_began = self.whole.as_ref().unwrap_or(witness).span().0;
        let span = |digest: &Digest, blindness: &Blindness| {
            let (from, to) = blindness.span?;
            Some((digest.wall_time(from), digest.wall_time(to)))
        };
        let gap = |digest: &Digest, blindness: &Blindness, is_in_replay| Gap::NotSeen {
            host: self.host.clone(),
            run_began,
            reason: blindness.reason.clone(),
            span: span(digest, blindness),
            hidden_scopes: blindness.hidden_scopes.clone(),
            is_in_replay,
        };
        let mut gaps = Vec::new();
        if let Some(replay) = &self.replay {
            gaps.extend(
                replay
                    .blindness
                    .iter()
                    .map(|blindness| gap(replay, blindness, true)),
            );
        }
        let Some(whole) = &self.whole else {
            return gaps;
        };
        for blindness in &whole.blindness {
            let counts = match span(whole, blindness) {
                Some((from, to)) => selection.overlaps(from, to),
                // Where the selection was replayed, that shows whether this bears on it.
                None => selection.is_all() || self.replay.is_none(),
            };
            if counts && !gaps.contains(&gap(whole, blindness, true)) {
                gaps.push(gap(whole, blindness, false));
            }
        }
        if gaps.is_empty() && !selection.is_all() && has_hole_near(whole, selection) {
            let reason = "records are missing just before or after that time, so a stall at its edge may not show";
            gaps.push(gap(
                whole,
                &Blindness::of_all(reason.to_owned(), None),
                false,
            ));
        }
        gaps
    }
}

/// A stall takes `--stall-after` to show. Whether one reaches into the selection can be told only
/// from that much time on either side.
fn has_hole_near(whole: &Digest, selection: &Selection) -> bool {
    let margin = Duration::from_millis(whole.stall_after_ms.saturating_add(whole.interval_ms));
    let has_broken_off = !whole.ended_cleanly && !whole.is_growing;
    let end = has_broken_off.then_some((whole.last_pass, whole.last_pass));
    whole.holes.iter().copied().chain(end).any(|(from, to)| {
        let from = whole.wall_time(from).checked_sub(margin);
        selection.overlaps(from.unwrap_or(Timestamp::MIN), whole.wall_time(to + margin))
    })
}

impl Account {
    pub fn of(question: &Question, runs: &[Evidence]) -> Self {
        let selection = &question.selection;
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        let mut found = BTreeSet::new();
        for run in runs {
            by_host.entry(&run.host).or_default().push(run);
            found.extend(run.selected(selection).map(|spell| spell.scope));
            let mut digests: Vec<_> = run.replay.iter().collect();
            if selection.is_all() {
                digests.extend(&run.whole);
            }
            for digest in digests {
                found.extend(digest.scopes.iter().map(String::as_str));
            }
        }
        let mut gaps = Vec::new();
        for (host, runs) in &mut by_host {
            runs.sort_by_key(|run| run.witness(selection).map(Digest::span));
            let witnesses = runs.iter().filter_map(|run| run.witness(selection));
            gaps.extend(not_recorded(question, host, witnesses));
            gaps.extend(runs.iter().flat_map(|run| run.not_seen(selection)));
        }
        let spans = || {
            runs.iter()
                .filter_map(|run| Some(run.witness(selection)?.span()))
        };
        let since = question.since.or(spans().map(|(first, _)| first).min());
        let until = question.until.or(spans().map(|(_, last)| last).max());
        Self {
            question: question.clone(),
            nodes: by_host.len(),
            span: since.zip(until),
            found: found.into_iter().map(str::to_owned).collect(),
            gaps,
        }
    }

    pub fn has_found(&self, scope: Scope) -> bool {
        self.found.contains(scope.name())
    }

    /// Whether evidence covers all of the question, as far as findings of this scope go.
    pub fn covers(&self, scope: Scope) -> bool {
        let is_harmless = |gap: &Gap| match gap {
            Gap::NotSeen { hidden_scopes, .. } => !hidden_scopes.contains(scope.name()),
            Gap::NoRun { .. } | Gap::NotRecorded { .. } => false,
        };
        self.nodes > 0 && self.question.unreadable.is_empty() && self.gaps.iter().all(is_harmless)
    }

    pub fn is_complete(&self) -> bool {
        self.question.unreadable.is_empty() && self.gaps.is_empty()
    }
}

/// What is left of the time in question, once each run has covered its own. The runs are in order.
fn not_recorded<'a>(
    question: &Question,
    host: &str,
    runs: impl Iterator<Item = &'a Digest>,
) -> Vec<Gap> {
    let mut gaps = Vec::new();
    let mut note = |from: Timestamp, to: Timestamp, interval| {
        if from < to && gap(from, to) > LEAST_GAP.saturating_add(interval) {
            let host = host.to_owned();
            gaps.push(Gap::NotRecorded { host, from, to });
        }
    };
    let mut reached = question.since;
    let mut last_interval = None;
    let mut is_growing = false;
    for run in runs {
        let (first, last) = run.span();
        let interval = Duration::from_millis(run.interval_ms);
        if let Some(reached) = reached {
            note(reached, first, interval);
        }
        reached = reached.max(Some(last));
        last_interval = Some(interval);
        is_growing |= run.is_growing;
    }
    let Some((reached, interval)) = reached.zip(last_interval) else {
        let host = host.to_owned();
        return vec![Gap::NoRun { host }];
    };
    // A run that is still being recorded reaches to the present, and nobody can ask for more.
    if !is_growing && let Some(until) = question.until {
        note(reached, until, interval);
    }
    gaps
}
