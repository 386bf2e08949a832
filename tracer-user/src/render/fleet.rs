//! What many nodes' traces say together, in words and as JSON.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::json;

use super::names::{self, counted};
use super::prose;
use super::table::table;
use super::terminal::printable;
use crate::detect::Finding;
use crate::fleet::{Doubt, Fleet, Incident, Node, gap};

const NAMED_HOSTS: usize = 4;
const NAMED_PEERS: usize = 3;
const NAMED_INCIDENTS: usize = 10;
const ROWS: usize = 20;
const COLUMNS: [&str; 4] = ["NODE", "STOPPED", "LATER BY", "FIRST FINDING"];

fn some_of(hosts: &BTreeSet<&str>) -> String {
    let named = hosts
        .iter()
        .take(NAMED_HOSTS)
        .copied()
        .collect::<Vec<_>>()
        .join(", ");
    match hosts.len().saturating_sub(NAMED_HOSTS) {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}

fn graded(finding: &Finding) -> String {
    let (verdict, scope) = (finding.verdict.name(), finding.scope.name());
    let (headline, outcome) = (prose::headline(finding), finding.outcome.name());
    format!("{headline} ({verdict}, scope {scope}, {outcome})")
}

fn gravest(incident: &Incident) -> String {
    format!("{}: {}", incident.gravest_host, graded(&incident.gravest))
}

/// Who stopped first.
fn order(fleet: &Fleet) -> String {
    let hosts: BTreeSet<_> = fleet.nodes.iter().map(|node| &node.host).collect();
    let all = counted(hosts.len(), "node");
    let Some(((first, onset), lead)) = fleet.stopped().next().zip(fleet.incidents.first()) else {
        return match fleet.is_complete() {
            true => format!("No findings on {all}"),
            false => format!("No findings on {all}, but not everything could be observed"),
        };
    };
    let stopped = lead.hosts.len();
    let when = match onset.first.age_is_lower_bound {
        true => "at or before",
        false => "at",
    };
    let how = match fleet.doubts().is_empty() {
        _ if stopped == 1 => "alone is seen to stop",
        true => "stopped first",
        false => "is the first seen to stop",
    };
    format!(
        "{} {how}, {when} {:.3} (findings on {stopped} of {all})",
        first.host, onset.since
    )
}

/// The leading incident, if its gravest finding matters more than its first.
fn outweighing(fleet: &Fleet) -> Option<&Incident> {
    let (_, onset) = fleet.stopped().next()?;
    (fleet.incidents.first()).filter(|lead| lead.gravest.gravity() > onset.first.gravity())
}

pub fn headline(fleet: &Fleet) -> String {
    outweighing(fleet).map_or_else(|| order(fleet), gravest)
}

/// What follows the headline: how sure the order is, what the queues share, and other incidents.
pub fn reasons(fleet: &Fleet) -> Vec<String> {
    let mut lines = Vec::from_iter(outweighing(fleet).map(|_| format!("{}.", order(fleet))));
    let mut stopped = fleet.stopped();
    if let Some((first, onset)) = stopped.next()
        && let Some((node, next)) = stopped.find(|(node, _)| node.host != first.host)
    {
        lines.push(format!(
            "{} is next, {} later by the nodes' own clocks. The order holds only if those agree better than that.",
            node.host,
            names::duration(gap(onset.since, next.since))
        ));
    }
    lines.extend(fleet.doubts().iter().map(|(doubt, hosts)| {
        let why = match doubt {
            Doubt::TooClose => "Too close to tell apart, within one sampling interval",
            Doubt::AlreadyStopped => "Already stopped at the first look, so perhaps earlier",
            Doubt::BrokeOff => "Trace broke off before that, as it does when a node goes down",
            Doubt::NotCovered => "No trace of that moment",
            Doubt::Unobserved => "Not wholly observed",
            Doubt::Unreadable => "Cannot be read, and may show a node that stopped earlier",
        };
        format!("{why}: {}.", some_of(hosts))
    }));
    lines.extend(peers(fleet));
    let others = fleet.incidents.iter().skip(1);
    lines.extend(others.clone().take(NAMED_INCIDENTS).map(|other| {
        let (since, nodes) = (other.since, counted(other.hosts.len(), "node"));
        format!(
            "Another incident, at {since:.3} on {nodes}, first on {}. Its gravest finding is on {}.",
            other.first_host,
            gravest(other)
        )
    }));
    if let more @ 1.. = others.len().saturating_sub(NAMED_INCIDENTS) {
        lines.push(format!(
            "And {}; --json lists them.",
            counted(more, "more incident")
        ));
    }
    lines
}

fn peers(fleet: &Fleet) -> Vec<String> {
    let (peers, unknown) = (fleet.peers(), fleet.queues_with_no_peer());
    let known: usize = peers.iter().map(|peer| peer.queues).sum();
    let shared = peers
        .iter()
        .filter(|peer| peer.queues > 1)
        .take(NAMED_PEERS);
    let mut lines: Vec<_> = shared
        .map(|peer| {
            format!(
                "Shared peer: {} of {} stopped queues, on {}, lead to {}.",
                peer.queues,
                known + unknown,
                counted(peer.hosts.len(), "node"),
                peer.address
            )
        })
        .collect();
    if lines.is_empty() && known > 1 {
        lines.push(format!(
            "No shared peer: {known} stopped queues lead to {known} different peers."
        ));
    }
    if unknown > 0 {
        lines.push(format!(
            "No peer is known for {}.",
            counted(unknown, "stopped queue")
        ));
    }
    if let Some(peer) = peers.first().filter(|peer| peer.hosts.len() > 1) {
        lines.push(format!(
            "Next (read-only): run \"qptrace scan\" on {}, and check the path to it.",
            peer.address
        ));
    }
    lines
}

fn row(fleet: &Fleet, node: &Node) -> Vec<String> {
    let why = node.unobserved.as_ref().map(|why| match &why.device {
        Some(device) => format!("{device}: {}", why.reason),
        None => why.reason.clone(),
    });
    let Some((onset, lead)) = fleet.episodes(node).next().zip(fleet.incidents.first()) else {
        let others = (node.findings > 0)
            .then(|| format!("{} in other incidents", counted(node.findings, "finding")));
        let state = match (why, others) {
            (Some(why), Some(others)) => format!("not observed: {why}; {others}"),
            (Some(why), None) => format!("not observed: {why}"),
            (None, others) => others.unwrap_or("none".to_owned()),
        };
        return vec![node.host.clone(), "-".into(), "-".into(), state];
    };
    let (first, gravest) = (&onset.first, &onset.gravest);
    let mut state = format!("{} ({})", prose::headline(first), first.outcome.name());
    if gravest.gravity() > first.gravity() {
        state += &format!("; gravest: {}", graded(gravest));
    }
    match why {
        _ if node.broke_off => state += &format!("; its trace broke off at {:.3}", node.ended),
        Some(why) => state += &format!("; not wholly observed: {why}"),
        None => {}
    }
    let by = if first.age_is_lower_bound { "by " } else { "" };
    vec![
        node.host.clone(),
        format!("{by}{:.3}", onset.since),
        format!("+{}", names::duration(gap(lead.since, onset.since))),
        state,
    ]
}

/// A row for each trace: those that stopped, those that cannot be read, and the rest.
pub fn rows(fleet: &Fleet) -> Vec<Vec<String>> {
    let mut rows: Vec<_> = fleet.nodes.iter().map(|node| row(fleet, node)).collect();
    let unreadable = fleet.unreadable.iter().map(|file| {
        let state = format!("not observed: cannot be read: {}", file.reason);
        vec![file.file.clone(), "-".into(), "-".into(), state]
    });
    let stopped = fleet.stopped().count();
    rows.splice(stopped..stopped, unreadable);
    rows
}

/// For the formats that have no table of nodes.
pub fn unreadable(fleet: Option<&Fleet>) -> impl Iterator<Item = String> {
    let files = fleet.into_iter().flat_map(|fleet| &fleet.unreadable);
    files.map(|file| format!("Unobserved: cannot read {}: {}.", file.file, file.reason))
}

pub fn text(out: &mut impl Write, fleet: &Fleet, all_nodes: bool) -> io::Result<()> {
    writeln!(out, "{}.", printable(&headline(fleet)))?;
    for line in reasons(fleet) {
        writeln!(out, "  {}", printable(&line))?;
    }
    let mut rows = rows(fleet);
    let count = rows.len();
    writeln!(out, "\nAll {count} traces, by wall time:\n")?;
    rows.truncate(if all_nodes { count } else { ROWS });
    rows.insert(0, COLUMNS.map(str::to_owned).into());
    table(out, &rows, COLUMNS.len())?;
    if let hidden @ 1.. = count + 1 - rows.len() {
        writeln!(out, "and {hidden} more; --all shows them")?;
    }
    Ok(())
}

pub fn json(out: &mut impl Write, fleet: &Fleet) -> io::Result<()> {
    let time = |time: jiff::Timestamp| format!("{time:.3}");
    let nodes = fleet.nodes.iter().map(|node| {
        let first = fleet.episodes(node).next().map(|onset| {
            let first = &onset.first;
            json!({"since": time(onset.since), "age_is_lower_bound": first.age_is_lower_bound,
                   "verdict": first.verdict, "outcome": first.outcome, "message": prose::headline(first)})
        });
        json!({"host": node.host, "started": time(node.started), "ended": time(node.ended),
               "broke_off": node.broke_off, "wholly_observed": node.unobserved.is_none(),
               "findings": node.findings, "first_finding": first})
    });
    let incidents = fleet.incidents.iter().map(|incident| {
        let gravest = &incident.gravest;
        json!({"since": time(incident.since), "first_host": incident.first_host, "hosts": incident.hosts,
               "gravest": {"host": incident.gravest_host, "verdict": gravest.verdict, "severity": gravest.severity,
                           "scope": gravest.scope, "message": prose::headline(gravest)}})
    });
    let peers = fleet.peers().into_iter();
    let peers =
        peers.map(|peer| json!({"peer": peer.address, "hosts": peer.hosts, "queues": peer.queues}));
    let line = json!({
        "type": "fleet",
        "message": headline(fleet),
        "first_host": fleet.stopped().next().map(|(node, _)| &node.host),
        "doubts": fleet.doubts(),
        "peers": peers.collect::<Vec<_>>(),
        "queues_with_no_peer": fleet.queues_with_no_peer(),
        "nodes": nodes.collect::<Vec<_>>(),
        "unreadable": fleet.unreadable,
        "incidents": incidents.collect::<Vec<_>>(),
    });
    super::json::line(out, &line)
}
