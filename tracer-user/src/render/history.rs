//! The dated list of incidents, in words and as JSON.

use std::collections::BTreeSet;
use std::io::{self, Write};

use jiff::Timestamp;
use serde_json::json;
use strum::VariantArray;

use super::names::{self, counted};
use super::table::table;
use super::terminal::printable;
use crate::detect::Scope;
use crate::fleet::{Digest, History, Listed, gap};

pub const COLUMNS: [&str; 7] = [
    "#", "Began", "Lasted", "Node", "Severity", "Scope", "Finding",
];
/// Of each kind, only the latest are told.
const CAVEATS: usize = 5;

fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}

pub fn headline(history: &History) -> String {
    let hosts = history.hosts();
    let whose = match hosts.first().filter(|_| hosts.len() == 1) {
        Some(host) => (*host).to_owned(),
        None => counted(hosts.len(), "node"),
    };
    let spans = history.shown_runs().map(Digest::span);
    let (first, last) = (
        spans.clone().map(|span| span.0).min(),
        spans.map(|span| span.1).max(),
    );
    let Some((first, last)) = first.zip(last) else {
        return format!("{whose}: nothing was recorded at that time");
    };
    let count = match (history.incidents.len(), history.count) {
        (0, 0) => "no incidents".to_owned(),
        (shown, all) if shown == all => counted(all, "incident"),
        (shown, all) => format!("{shown} of {} selected", counted(all, "incident")),
    };
    let runs = counted(history.shown_runs().count(), "run");
    let is_complete = Scope::VARIANTS.iter().all(|scope| history.covers(*scope));
    let but = if is_complete {
        ""
    } else {
        ", but not everything could be observed"
    };
    format!(
        "{whose}: {count}, in {runs} from {} to {}{but}",
        time(first),
        time(last)
    )
}

/// An incident's gravest findings get a row each.
pub fn rows(history: &History) -> Vec<Vec<String>> {
    let (mut rows, is_fleet) = (Vec::new(), history.hosts().len() > 1);
    let node = |host: &str| if is_fleet { host } else { "-" }.to_owned();
    for incident in &history.incidents {
        let lasted = names::duration(gap(incident.since, incident.until));
        let mut start = [
            incident.number.to_string(),
            time(incident.since),
            if incident.is_ongoing {
                lasted + "+"
            } else {
                lasted
            },
        ];
        let entries = history.entries(incident);
        for (host, entry) in &entries {
            let finding = format!("{} ({}, {})", entry.message, entry.verdict, entry.outcome);
            let rest = [
                node(host),
                entry.severity.clone(),
                entry.scope.clone(),
                finding,
            ];
            rows.push([&std::mem::take(&mut start)[..], &rest].concat());
        }
        if let more @ 1.. = history
            .finding_count(incident)
            .saturating_sub(entries.len() as u64)
        {
            let more = format!("and {}", counted(more, "more finding"));
            let rest = [node(""), String::new(), String::new(), more];
            rows.push([&start[..], &rest].concat());
        }
    }
    rows
}

/// What the list does not cover.
pub fn caveats(history: &History) -> Vec<String> {
    let is_fleet = history.hosts().len() > 1;
    let on = |host: &str| {
        if is_fleet {
            format!(" on {host}")
        } else {
            String::new()
        }
    };
    let each_run = |say: &dyn Fn(&Digest) -> Option<String>| {
        let lines = history.shown_runs().filter_map(|run| {
            Some(format!(
                "The run of {}{} {}.",
                time(run.span().0),
                on(&run.host),
                say(run)?
            ))
        });
        lines.collect::<Vec<_>>()
    };
    let gaps = history.gaps().into_iter().map(|(host, from, to)| {
        let lasted = names::duration(gap(from, to));
        format!(
            "Nothing was recorded{} for {lasted} from {}.",
            on(host),
            time(from)
        )
    });
    let kinds = [
        gaps.collect(),
        each_run(
            &|run| match (&run.unobserved, run.ended_cleanly || run.is_growing) {
                (_, false) if run.hidden_scopes.len() < Scope::VARIANTS.len() => Some(format!(
                    "ended uncleanly after {}: the node or qptrace went down",
                    time(run.span().1)
                )),
                (why, _) => Some(format!("was not wholly observed: {}", why.as_ref()?)),
            },
        ),
        each_run(&|run| {
            let count = Some(run.parts_left_out).filter(|count| *count > 0)?;
            Some(format!(
                "had {}, none graver",
                counted(count, "more incident")
            ))
        }),
        each_run(&|run| run.is_growing.then(|| "is still being recorded".to_owned())),
    ];
    let mut lines = Vec::new();
    for mut kind in kinds {
        let earlier = kind.len().saturating_sub(CAVEATS);
        lines.extend(kind.drain(earlier..));
        lines.extend((earlier > 0).then(|| format!("And so {} before.", counted(earlier, "time"))));
    }
    lines
}

pub fn text(out: &mut impl Write, history: &History) -> io::Result<()> {
    writeln!(out, "{}.", printable(&headline(history)))?;
    if !history.incidents.is_empty() {
        let rows = [vec![COLUMNS.map(str::to_uppercase).into()], rows(history)].concat();
        writeln!(out)?;
        table(out, &rows, COLUMNS.len())?;
    }
    let caveats = caveats(history);
    if !caveats.is_empty() {
        writeln!(out)?;
    }
    (caveats.iter()).try_for_each(|line| writeln!(out, "{}", printable(line)))
}

/// How to go on from the list.
pub fn hint(history: &History) -> String {
    match history.gravest() {
        Some(Listed { number, .. }) => format!(
            "The gravest is incident {number}. --incident {number} tells it, and with \"--redact -o incident.jsonl.zst\" cuts it out for a vendor."
        ),
        None => "--all tells every run, and --since a part of them.".to_owned(),
    }
}

pub fn json(out: &mut impl Write, history: &History) -> io::Result<()> {
    let time = |time: Timestamp| format!("{time:.3}");
    let incidents = history.incidents.iter().map(|incident| {
        let gravest = history.entries(incident).into_iter().map(|(host, entry)| {
            json!({"host": host, "verdict": entry.verdict, "severity": entry.severity, "scope": entry.scope,
                   "outcome": entry.outcome, "device": entry.device, "lqpn": entry.lqpn,
                   "stalled_ms": entry.stalled_ms, "message": entry.message})
        });
        let hosts: BTreeSet<_> = incident.runs().map(|run| &history.runs[run].host).collect();
        json!({"number": incident.number, "since": time(incident.since), "until": time(incident.until),
               "ongoing": incident.is_ongoing, "hosts": hosts, "findings": history.finding_count(incident),
               "gravest": gravest.collect::<Vec<_>>()})
    });
    let runs = history.shown_runs().map(|run| {
        let (first, last) = run.span();
        json!({"host": run.host, "started": time(first), "ended": time(last), "ended_cleanly": run.ended_cleanly,
               "still_recording": run.is_growing, "unobserved": run.unobserved, "incidents_left_out": run.parts_left_out})
    });
    let line = json!({
        "type": "history",
        "message": headline(history),
        "incidents": incidents.collect::<Vec<_>>(),
        "runs": runs.collect::<Vec<_>>(),
    });
    super::json::line(out, &line)
}
