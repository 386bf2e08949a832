//! The fourth layer: turns the events into the explanation.
//!
//! Events are grouped into episodes (`episode`), and each event is read in the light of its episode
//! (`reading`). An episode is one incident, or a few (`separate`). The ranks of a job are weighed against
//! one another (`own_end`, `collectives`). Each incident then gets its first cause (`cause`) and its
//! words (`summary`), and what many hosts' incidents share leads the answer (`in_common`).
//!
//! What each kind of event means comes from the caller.

mod cause;
mod collectives;
mod doubt;
mod episode;
pub mod explanation;
mod failures;
mod in_common;
mod incident;
mod names;
mod own_end;
pub mod reading;
mod separate;
mod summary;
pub mod template;
mod timing;

use std::cmp::Reverse;

use self::explanation::{Adapter, Diagnosis, Event, Explanation, Quotation};
use self::failures::Addresses;
use self::incident::Incident;
use self::names::Names;
use self::reading::{Interpreter, Reading};
use crate::events::{Boot, EventLog, FoldedEvent, MAX_EVENTS, Occurrence};
use crate::framing::MAX_LINE_BYTES;
use crate::terms::Fact;

const MAX_ADAPTERS: usize = 1024;

/// What reading the inputs came to, apart from their messages.
#[derive(Default)]
pub struct Totals {
    /// The name of each input.
    pub names: Vec<String>,
    pub lines: u64,
    pub overlong_lines: u64,
    pub has_unread_input: bool,
    pub warnings: Vec<String>,
}

pub fn conclude(mut log: EventLog, totals: Totals, interpret: Interpreter) -> Explanation {
    log.end_input();
    log.name_hosts_of_ranks();
    episode::put_in_order(&mut log.table.events);
    let names = Names::new(&totals.names, &log.hosts.boots);
    let mut incidents = find_incidents(&log, &names, interpret);
    sort_gravest_first(&mut incidents, &names);
    let in_common = if shows_several_hosts(&log, &names) {
        in_common::find(&incidents)
    } else {
        in_common::find_peer(&incidents)
    };
    if let Some(in_common) = &in_common {
        in_common::lead_with(in_common, &mut incidents);
    }

    let (events, mut diagnoses) = flatten(incidents);
    let is_complete =
        !totals.has_unread_input && log.table.dropped == 0 && totals.overlong_lines == 0;
    let doubt = doubt::reason(&log, is_complete);
    let clears_despite_doubt =
        |gravest: &Diagnosis| gravest.rdma_related == Some(false) && doubt.is_some();
    let diagnosis = if diagnoses.first().is_none_or(clears_despite_doubt) {
        doubt::without_incident(doubt, log.is_system_log)
    } else {
        diagnoses.remove(0)
    };
    let unknown = &log.unknown;
    let mut unrecognized_program_lines = Vec::new();
    if unknown.has_unexplained_program_output() {
        unrecognized_program_lines = quote(&unknown.program_lines, &names);
    }
    Explanation {
        rdma_related: diagnosis.rdma_related,
        diagnosis,
        in_common,
        other_diagnoses: diagnoses,
        events,
        adapters: adapters(&log.hosts.boots),
        lines: totals.lines,
        unrecognized_lines: totals.lines.saturating_sub(log.recognized_lines),
        unrecognized_rdma_errors: unknown.rdma_errors.count,
        unrecognized_examples: quote(&unknown.rdma_errors.lines, &names),
        unrecognized_fatal_errors: unknown.fatal_errors.count,
        unrecognized_fatal_examples: quote(&unknown.fatal_errors.lines, &names),
        unrecognized_program_lines,
        overlong_lines: totals.overlong_lines,
        complete: is_complete,
        has_unread_input: totals.has_unread_input,
        warnings: warnings(&totals, log.table.dropped),
    }
}

fn find_incidents(log: &EventLog, names: &Names, interpret: Interpreter) -> Vec<Incident> {
    let boots = &log.hosts.boots;
    let episodes = episode::split(&log.table.events);
    let read_episodes: Vec<_> = episodes
        .iter()
        .map(|episode| read(episode, boots, interpret))
        .collect();
    let parts: Vec<_> = read_episodes
        .iter()
        .map(|readings| separate::into_incidents(readings))
        .collect();
    let mut incidents = Vec::new();
    for (readings, parts) in read_episodes.into_iter().zip(&parts) {
        if parts.len() == 1 {
            incidents.push(readings);
        } else {
            // What an event means depends on its neighbours, and in a part it has fewer.
            incidents.extend(parts.iter().map(|part| read(part, boots, interpret)));
        }
    }
    let addresses = Addresses::new(boots, &log.table.events, names);
    let mut all: Vec<_> = incidents.iter_mut().flatten().collect();
    own_end::explain_effects(&mut all, names, &addresses);
    collectives::compare_ranks(&mut all, &log.ranks);
    let diagnose = |readings| Incident::new(readings, names, &addresses);
    incidents.into_iter().map(diagnose).collect()
}

fn read<'a>(
    episode: &'a [&'a FoldedEvent],
    boots: &'a [Boot],
    interpret: Interpreter,
) -> Vec<Reading<'a>> {
    episode
        .iter()
        .map(|event| Reading::new(event, &boots[event.first.boot], episode, interpret))
        .collect()
}

/// Among equals, a named host comes first, and then the host whose trouble began first.
fn sort_gravest_first(incidents: &mut [Incident], names: &Names) {
    incidents.sort_by_key(|incident| {
        let began_ms = if names.log_names_hosts {
            incident
                .wall_span
                .map_or(i64::MAX, |span| (span.start * 1e3) as i64)
        } else {
            0
        };
        (Reverse(incident.gravity), incident.host.is_none(), began_ms)
    });
}

fn shows_several_hosts(log: &EventLog, names: &Names) -> bool {
    let boots = &log.hosts.boots;
    let mut hosts = boots.iter().filter_map(|boot| names.host(boot));
    let first_host = hosts.next();
    // Where nothing names the hosts, the address that a failed request came from tells them apart.
    let is_known_by_address = |event: &FoldedEvent| {
        event.facts.has(Fact::LocalGid) && names.host(&boots[event.first.boot]).is_none()
    };
    hosts.any(|host| Some(host) != first_host)
        || !names.log_names_hosts && log.table.events.iter().any(is_known_by_address)
}

/// Puts all events into one list, which the diagnoses then index.
fn flatten(incidents: Vec<Incident>) -> (Vec<Event>, Vec<Diagnosis>) {
    let mut events = Vec::new();
    let mut diagnoses = Vec::new();
    for incident in incidents {
        let start = events.len();
        events.extend(incident.events);
        diagnoses.push(Diagnosis {
            first_event: Some(start + incident.first),
            events: (start..events.len()).collect(),
            ..incident.diagnosis
        });
    }
    (events, diagnoses)
}

fn quote(lines: &[Occurrence], names: &Names) -> Vec<Quotation> {
    let quotation = |seen: &Occurrence| Quotation {
        file: names.file(seen.input),
        line: seen.line,
        message: seen.text.clone(),
    };
    lines.iter().map(quotation).collect()
}

/// Each adapter once, however many boots show it.
fn adapters(boots: &[Boot]) -> Vec<Adapter> {
    let all = boots.iter().flat_map(|boot| {
        boot.adapters.iter().map(|facts| Adapter {
            host: boot.host.clone(),
            facts: facts.clone(),
        })
    });
    let mut distinct = Vec::new();
    for adapter in all.take(MAX_ADAPTERS) {
        if !distinct.contains(&adapter) {
            distinct.push(adapter);
        }
    }
    distinct
}

fn warnings(totals: &Totals, dropped_messages: u64) -> Vec<String> {
    let mut warnings = totals.warnings.clone();
    if totals.overlong_lines > 0 {
        warnings.push(format!(
            "lines skipped for being longer than {} KiB: {}",
            MAX_LINE_BYTES / 1024,
            totals.overlong_lines
        ));
    }
    if dropped_messages > 0 {
        warnings.push(format!(
            "the log holds more than {MAX_EVENTS} distinct events, and {dropped_messages} later messages were left out; explain it in parts, by host or by date"
        ));
    }
    warnings
}
