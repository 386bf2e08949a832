//! One host's diagnosed incident, with what is needed to weigh it against other hosts'.

use super::cause::{self, Chain};
use super::explanation::{AdapterRole, Diagnosis, Event, Relation};
use super::failures::{Addresses, Failure};
use super::names::Names;
use super::reading::{Concern, Reading};
use super::summary;
use crate::events::WallSpan;
use crate::terms::Fact;

/// Orders incidents: the greatest is the one to tell about.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gravity {
    concern: Concern,
    weight: u8,
}

pub struct Incident {
    pub diagnosis: Diagnosis,
    pub events: Vec<Event>,
    /// Indexes `events`: the event that the others follow from.
    pub first: usize,
    pub gravity: Gravity,
    /// The host's name, or the path of its log.
    pub host: Option<String>,
    /// The host's adapter or link is at fault.
    pub has_local_fault: bool,
    /// The requests to other hosts that failed, other than those of victims.
    pub failures: Vec<Failure>,
    pub wall_span: Option<WallSpan>,
}

impl Incident {
    /// # Panics
    /// If there is no reading.
    pub fn new(mut readings: Vec<Reading>, names: &Names, addresses: &Addresses) -> Self {
        let chain = Chain::of(&readings);
        let diagnosis = summary::diagnose(&readings, &chain);
        if diagnosis.adapter_role == AdapterRole::Victim {
            readings[chain.first()].derive(Fact::RdmaIsVictim, true);
        }
        let first = &readings[chain.first()];
        let host = names.host_of(first);
        let has_local_fault = diagnosis.adapter_role == AdapterRole::Cause
            || first.layer.hits_whole_adapter() && chain.concern == Concern::Rdma;
        let mut failures = Vec::new();
        for (reading, relation) in readings.iter().zip(&chain.relations) {
            if *relation != Relation::Victim {
                failures.extend(addresses.failures(host.as_deref(), reading));
            }
        }
        let first_onset = first
            .event
            .first
            .moment
            .is_measured
            .then_some(first.event.onset);
        let gravity = gravity(&readings, &chain);
        let wall_span = wall_span(&readings);
        let events = readings
            .into_iter()
            .zip(&chain.relations)
            .map(|(reading, relation)| event(reading, *relation, names, first_onset))
            .collect();
        Self {
            diagnosis,
            events,
            first: chain.first(),
            gravity,
            host,
            has_local_fault,
            failures,
            wall_span,
        }
    }
}

fn gravity(readings: &[Reading], chain: &Chain) -> Gravity {
    let gravest = &readings[chain.sequel.unwrap_or(chain.main)];
    // What goes wrong in a kdump kernel follows from the crash before it.
    let weight = if gravest.boot.is_kdump {
        0
    } else {
        cause::weight(gravest)
    };
    Gravity {
        concern: chain.concern,
        weight,
    }
}

fn wall_span(readings: &[Reading]) -> Option<WallSpan> {
    let spans = readings
        .iter()
        .filter_map(|reading| reading.event.wall_span());
    spans.reduce(|all, span| WallSpan {
        start: all.start.min(span.start),
        end: all.end.max(span.end),
    })
}

/// `first_onset` is the onset of the incident's first event, if the log has times.
fn event(reading: Reading, relation: Relation, names: &Names, first_onset: Option<f64>) -> Event {
    let folded = reading.event;
    let first_line = &folded.first;
    let moment = &first_line.moment;
    let lead_s = moment.at - folded.onset;
    let mut onset_offset_s = None;
    if moment.is_measured {
        onset_offset_s = first_onset.map(|origin| round_to_microseconds(folded.onset - origin));
    }
    Event {
        kind: reading.kind,
        line: first_line.line,
        last_line: folded.last_line.max(first_line.line),
        count: folded.count(),
        suppressed: folded.suppressed,
        file: names.file(first_line.input),
        host: reading.facts.text(Fact::Host).map(str::to_owned),
        boot: reading.boot.number,
        time: first_line.wall_text.clone(),
        uptime_s: moment.uptime.map(round_to_microseconds),
        onset_uptime_s: moment
            .uptime
            .map(|uptime| round_to_microseconds((uptime - lead_s).max(0.0))),
        lead_s: round_to_microseconds(lead_s),
        onset_offset_s,
        relation,
        rdma_related: reading.concern.as_answer(),
        summary: reading.headline,
        notes: reading.notes,
        message: first_line.text.clone(),
        facts: reading.facts,
        derived: reading.derived,
    }
}

fn round_to_microseconds(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e6
}
