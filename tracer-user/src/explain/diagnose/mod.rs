//! Turns the events into the explanation.

mod cause;
mod episode;
mod incidents;
pub mod reading;

use std::cmp::Reverse;

use self::cause::diagnose;
use self::reading::Reading;
use crate::explain::events::EventLog;
use crate::explain::events::boot::Boot;
use crate::explain::events::fold::FoldedEvent;
use crate::explain::events::fold::MAX_EVENTS;
use crate::explain::explanation::{
    Adapter, AdapterRole, Confidence, Diagnosis, Event, Explanation, Impact, Quotation, Relation,
    Step,
};
use crate::explain::framing::MAX_LINE_BYTES;

const MAX_ADAPTERS: usize = 1024;

/// What reading the inputs came to, apart from their messages.
#[derive(Default)]
pub struct Totals {
    pub names: Vec<String>,
    pub lines: u64,
    pub overlong_lines: u64,
    pub unread: bool,
    pub warnings: Vec<String>,
}

pub fn conclude(mut log: EventLog, mut totals: Totals) -> Explanation {
    log.close_traces();
    let file = |input: usize| {
        totals
            .names
            .get(input)
            .filter(|_| totals.names.len() > 1)
            .cloned()
    };
    let mut judged = Vec::new();
    let boots = &log.hosts.boots;
    let episodes = episode::split(&mut log.table.events);
    let incidents = episodes
        .iter()
        .flat_map(|episode| incidents::part(episode, &read(episode, boots)));
    for folded in incidents {
        let mut readings = read(&folded, boots);
        let verdict = diagnose(&readings);
        if verdict.diagnosis.adapter_role == AdapterRole::Victim {
            readings[verdict.first].derive("rdma_is_victim", true);
        }
        let origin = &folded[verdict.first];
        let origin_onset = origin.first.moment.measured.then_some(origin.onset);
        let events = readings
            .into_iter()
            .zip(&verdict.relations)
            .map(|(reading, relation)| {
                let file = file(reading.event.first.input);
                event(reading, *relation, file, origin_onset)
            });
        judged.push((events.collect::<Vec<_>>(), verdict));
    }
    judged.sort_by_key(|(_, verdict)| Reverse(verdict.gravity));

    let mut events = Vec::new();
    let mut diagnoses = Vec::new();
    for (episode, verdict) in judged {
        let start = events.len();
        events.extend(episode);
        diagnoses.push(Diagnosis {
            first_event: Some(start + verdict.first),
            events: (start..events.len()).collect(),
            ..verdict.diagnosis
        });
    }
    // A complaint that we cannot read is no proof of health.
    if diagnoses
        .first()
        .is_none_or(|gravest| gravest.rdma_related == Some(false) && log.unknown_count > 0)
    {
        diagnoses.insert(0, nothing_known(log.unknown_count));
    }
    let diagnosis = diagnoses.remove(0);

    if totals.overlong_lines > 0 {
        totals.warnings.push(format!(
            "lines skipped for being longer than {} KiB: {}",
            MAX_LINE_BYTES / 1024,
            totals.overlong_lines
        ));
    }
    if log.table.dropped > 0 {
        totals.warnings.push(format!(
            "the log holds more than {MAX_EVENTS} distinct events, and {} later messages were left out; explain it in parts, by host or by date",
            log.table.dropped
        ));
    }
    let examples = log.unknown.into_iter().map(|seen| Quotation {
        file: file(seen.input),
        line: seen.line,
        message: seen.text,
    });
    let mut adapters: Vec<Adapter> = Vec::new();
    for (boot, facts) in log
        .hosts
        .boots
        .iter()
        .flat_map(|boot| boot.adapters.iter().map(move |facts| (boot, facts)))
        .take(MAX_ADAPTERS)
    {
        if !adapters
            .iter()
            .any(|known| known.host == boot.host && known.facts == *facts)
        {
            adapters.push(Adapter {
                host: boot.host.clone(),
                facts: facts.clone(),
            });
        }
    }
    Explanation {
        rdma_related: diagnosis.rdma_related,
        diagnosis,
        other_diagnoses: diagnoses,
        events,
        adapters,
        lines: totals.lines,
        unrecognized_lines: totals.lines.saturating_sub(log.recognized_lines),
        unrecognized_rdma_errors: log.unknown_count,
        unrecognized_examples: examples.collect(),
        overlong_lines: totals.overlong_lines,
        complete: !totals.unread,
        warnings: totals.warnings,
    }
}

fn read<'a>(episode: &'a [&'a FoldedEvent], boots: &'a [Boot]) -> Vec<Reading<'a>> {
    episode
        .iter()
        .map(|event| Reading::of(event, &boots[event.first.boot], episode))
        .collect()
}

fn event(
    reading: Reading,
    relation: Relation,
    file: Option<String>,
    origin_onset: Option<f64>,
) -> Event {
    let (event, first) = (reading.event, &reading.event.first);
    let to_microseconds = |seconds: f64| (seconds * 1e6).round() / 1e6;
    let mut facts = reading.facts;
    reading
        .boot
        .host
        .as_deref()
        .inspect(|host| facts.add("host", *host));
    Event {
        kind: event.kind.name,
        line: first.line,
        last_line: event.last_line.max(first.line),
        count: event.count(),
        suppressed: event.suppressed,
        file,
        host: reading.boot.host.clone(),
        boot: reading.boot.number,
        time: first.wall_text.clone(),
        uptime_s: first.moment.uptime.map(to_microseconds),
        onset_uptime_s: first
            .moment
            .uptime
            .map(|uptime| to_microseconds((uptime - (first.moment.at - event.onset)).max(0.0))),
        lead_s: to_microseconds(first.moment.at - event.onset),
        onset_offset_s: origin_onset
            .filter(|_| first.moment.measured)
            .map(|origin| to_microseconds(event.onset - origin)),
        relation,
        rdma_related: reading.concern.as_answer(),
        summary: reading.headline,
        notes: reading.notes,
        message: first.text.clone(),
        facts,
        derived: reading.derived,
    }
}

fn nothing_known(unknown_errors: u64) -> Diagnosis {
    let (summary, confidence, adapter_role, rdma_related) = if unknown_errors > 0 {
        (
            "An RDMA driver reports errors in words that qptrace does not know.",
            Confidence::Undecided,
            AdapterRole::Unknown,
            None,
        )
    } else {
        (
            "The log holds no failure that qptrace knows.",
            Confidence::Likely,
            AdapterRole::NotInvolved,
            Some(false),
        )
    };
    let step = Step {
        impact: Impact::ReadOnly,
        text: "If something is stuck now, look at the queues themselves: qptrace scan".to_owned(),
    };
    Diagnosis {
        summary: summary.to_owned(),
        first_event: None,
        confidence,
        adapter_role,
        rdma_related,
        host: None,
        boot: 0,
        notes: vec!["A queue can stall without a word in the log.".to_owned()],
        next_steps: vec![step],
        events: Vec::new(),
    }
}
