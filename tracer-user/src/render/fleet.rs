//! What many nodes' traces say together, in words and as JSON.

use std::collections::BTreeSet;
use std::io::{self, Write};

use serde_json::json;

use super::names::{self, counted};
use super::table::table;
use super::terminal::printable;
use crate::fleet::{Doubt, Fleet, Node, gap};

const NAMED_HOSTS: usize = 4;
const NAMED_PEERS: usize = 3;
const ROWS: usize = 20;
pub const COLUMNS: [&str; 4] = ["NODE", "STOPPED", "LATER BY", "FIRST FINDING"];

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

fn hosts<'a>(nodes: impl Iterator<Item = &'a Node>) -> BTreeSet<&'a str> {
    nodes.map(|node| node.host.as_str()).collect()
}

pub fn headline(fleet: &Fleet) -> String {
    let all = counted(hosts(fleet.nodes().iter()).len(), "node");
    let Some((first, onset)) = fleet.stopped().next() else {
        return match fleet.nodes().iter().all(|node| node.is_complete) {
            true => format!("No findings on {all}"),
            false => format!("No findings on {all}, but not everything could be observed"),
        };
    };
    let stopped = hosts(fleet.stopped().map(|(node, _)| node)).len();
    let when = if onset.is_lower_bound {
        "at or before"
    } else {
        "at"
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

/// What follows the headline: how sure the order is, and what the queues share.
pub fn reasons(fleet: &Fleet) -> Vec<String> {
    let Some((first, onset)) = fleet.stopped().next() else {
        return Vec::new();
    };
    let second = fleet.stopped().find(|(node, _)| node.host != first.host);
    let mut lines = Vec::from_iter(second.map(|(node, next)| {
        format!(
            "{} is next, {} later by the nodes' own clocks. The order holds only if those agree better than that.",
            node.host,
            names::duration(gap(onset.since, next.since))
        )
    }));
    lines.extend(fleet.doubts().iter().map(|(doubt, hosts)| {
        let why = match doubt {
            Doubt::TooClose => "Too close to tell apart, within one sampling interval",
            Doubt::AlreadyStopped => "Already stopped at the first look, so perhaps earlier",
            Doubt::BrokeOff => "Trace broke off before that, as it does when a node goes down",
            Doubt::NotCovered => "No trace of that moment",
            Doubt::Unobserved => "Not wholly observed",
        };
        format!("{why}: {}.", some_of(hosts))
    }));
    lines.extend(peers(fleet));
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

/// A node's cells under [`COLUMNS`].
pub fn row(fleet: &Fleet, node: &Node) -> Vec<String> {
    let ending = match node.broke_off {
        true => format!("; its trace broke off at {:.3}", node.ended),
        false => String::new(),
    };
    let Some((onset, (_, first))) = node.first.as_ref().zip(fleet.stopped().next()) else {
        let state = if node.is_complete {
            "none"
        } else {
            "none, but not wholly observed"
        };
        return vec![
            node.host.clone(),
            "-".into(),
            "-".into(),
            format!("{state}{ending}"),
        ];
    };
    let by = if onset.is_lower_bound { "by " } else { "" };
    vec![
        node.host.clone(),
        format!("{by}{:.3}", onset.since),
        format!("+{}", names::duration(gap(first.since, onset.since))),
        format!("{} ({}){ending}", onset.headline, onset.outcome.name()),
    ]
}

pub fn text(out: &mut impl Write, fleet: &Fleet, all_nodes: bool) -> io::Result<()> {
    let shown = fleet
        .nodes()
        .iter()
        .take(if all_nodes { usize::MAX } else { ROWS });
    let mut rows = vec![COLUMNS.map(str::to_owned).into()];
    rows.extend(shown.map(|node| row(fleet, node)));
    writeln!(out, "\nAll {} traces, by wall time:\n", fleet.nodes().len())?;
    table(out, &rows, COLUMNS.len())?;
    if let hidden @ 1.. = fleet.nodes().len() + 1 - rows.len() {
        writeln!(out, "and {hidden} more; --all shows them")?;
    }
    writeln!(out, "\n{}.", printable(&headline(fleet)))?;
    reasons(fleet)
        .iter()
        .try_for_each(|line| writeln!(out, "  {}", printable(line)))
}

pub fn json(out: &mut impl Write, fleet: &Fleet) -> io::Result<()> {
    let time = |time: jiff::Timestamp| format!("{time:.3}");
    let nodes = fleet.nodes().iter().map(|node| {
        let first = node.first.as_ref().map(|onset| {
            json!({"since": time(onset.since), "age_is_lower_bound": onset.is_lower_bound,
                   "verdict": onset.verdict, "outcome": onset.outcome, "message": onset.headline})
        });
        json!({"host": node.host, "started": time(node.started), "ended": time(node.ended),
               "broke_off": node.broke_off, "wholly_observed": node.is_complete,
               "findings": node.findings, "first_finding": first})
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
    });
    super::json::line(out, &line)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use jiff::Timestamp;

    use super::*;
    use crate::detect::{Outcome, Verdict};
    use crate::fleet::Onset;

    fn at(millis: i64) -> Timestamp {
        Timestamp::from_millisecond(millis).unwrap()
    }

    fn healthy(host: &str) -> Node {
        Node {
            host: host.into(),
            ended: at(60_000),
            interval: Duration::from_millis(250),
            is_complete: true,
            ..Node::default()
        }
    }

    fn stalled(host: &str, since: i64, peer: &str) -> Node {
        let onset = Onset {
            since: at(since),
            is_lower_bound: false,
            verdict: Verdict::NoCompletions,
            outcome: Outcome::Ongoing,
            headline: String::new(),
        };
        Node {
            first: Some(onset),
            stopped_queues: [(Some(peer.into()), 1)].into(),
            ..healthy(host)
        }
    }

    fn said(nodes: Vec<Node>) -> String {
        let fleet = Fleet::new(nodes);
        format!("{}\n{}", headline(&fleet), reasons(&fleet).join("\n"))
    }

    #[test]
    fn the_first_node_and_the_shared_peer_are_named() {
        let said = said(vec![
            stalled("a", 9_000, "p"),
            stalled("b", 5_000, "p"),
            healthy("c"),
        ]);
        assert!(
            said.starts_with("b stopped first") && said.contains("a is next, 4.0s later"),
            "{said}"
        );
        assert!(
            said.contains("2 of 2 stopped queues, on 2 nodes, lead to p."),
            "{said}"
        );
    }

    #[test]
    fn different_peers_are_not_called_shared() {
        let said = said(vec![stalled("a", 9_000, "p"), stalled("b", 5_000, "q")]);
        assert!(
            said.contains("No shared peer") && !said.contains("Next"),
            "{said}"
        );
    }

    #[test]
    fn an_order_that_the_traces_cannot_show_is_not_claimed() {
        let mut already = stalled("x", 20_000, "p");
        already.first.as_mut().unwrap().is_lower_bound = true;
        for (other, doubt) in [
            (stalled("x", 5_200, "p"), "Too close"),
            (already, "Already stopped"),
            (
                Node {
                    ended: at(4_000),
                    broke_off: true,
                    ..healthy("x")
                },
                "broke off",
            ),
            (
                Node {
                    started: at(7_000),
                    ..healthy("x")
                },
                "No trace of that moment",
            ),
            (
                Node {
                    is_complete: false,
                    ..healthy("x")
                },
                "Not wholly observed",
            ),
        ] {
            let said = said(vec![
                stalled("a", 5_000, "p"),
                stalled("b", 9_000, "p"),
                other,
            ]);
            assert!(
                said.starts_with("a is the first seen to stop") && said.contains(doubt),
                "{said}"
            );
        }
    }
}
