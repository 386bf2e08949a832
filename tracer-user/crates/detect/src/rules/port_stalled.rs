//! `device-stalled`: several queues of a port get no completions, and no peer explains that.

use std::collections::{BTreeSet, HashMap};
use std::mem::discriminant;

use qptrace_trace::{BootTime, Peer, QueueInfo, millis};

use crate::clocks::Since;
use crate::finding::*;
use crate::findings::{Findings, Slot};
use crate::port::{Port, PortMoment};

#[derive(Default)]
pub struct PortStalledRule {
    /// True if enough queues stand still that the port's counters may decide.
    pub has_several: bool,
    pub finding: Slot<PortStall>,
    /// The finding of one of the stalled queues. The port's finding ends as that one did.
    witness: Option<FindingId>,
}

/// A queue that has `no-completions`.
pub struct SilentQueue<'a> {
    pub info: &'a QueueInfo,
    pub finding: FindingId,
    pub since: Since,
}

/// One node may go by an IPv4 address, a GID and a LID at once. So only two addresses of the same
/// kind are known to be two nodes.
fn count_peers<'a>(peers: impl Iterator<Item = &'a Peer>) -> usize {
    let mut by_kind = HashMap::<_, BTreeSet<_>>::new();
    for peer in peers {
        let is_ipv4 = matches!(peer, Peer::Address(address) if address.is_ipv4());
        by_kind
            .entry((discriminant(peer), is_ipv4))
            .or_default()
            .insert(peer);
    }
    by_kind.values().map(BTreeSet::len).max().unwrap_or(0)
}

pub fn judge(port: &mut Port, silent: &[SilentQueue], at: &PortMoment, findings: &mut Findings) {
    let t = at.t;
    let settings = at.settings;
    let first = silent.iter().min_by_key(|queue| queue.since.t);
    let last_onset = silent.iter().map(|queue| queue.since.t).max();
    let (Some(first), Some(last_onset)) = (first, last_onset) else {
        port.stalled.has_several = false;
        end_with_witness(&mut port.stalled, t, findings);
        return;
    };

    // A process can write what it likes into its rings, so only the kernel's queues accuse the port.
    let of_kernel = || {
        silent
            .iter()
            .map(|queue| queue.info)
            .filter(|queue| !queue.user)
    };
    let queues = StalledQueues {
        queues: silent.len(),
        datagram_queues: of_kernel().filter(|queue| queue.is_datagram()).count(),
        peers: count_peers(of_kernel().filter_map(|queue| queue.peer.as_ref())),
        within_ms: millis(last_onset.since(first.since.t)),
    };
    // Neither a selection nor a dump shows that no other queue sends.
    let sees_whole_port = !settings.filtered && !settings.mode().is_dump();
    port.stalled.has_several = queues.queues > 1
        && (queues.datagram_queues > 0 || queues.peers > 1)
        && sees_whole_port
        && !port.is_down();

    let mut link = port.evidence(first.since.t, t, settings);
    link.ethernet |= of_kernel().any(QueueInfo::is_ethernet_interface);
    if link.sends {
        port.stalled.finding.end(findings, Outcome::Recovered, t);
        return;
    }
    // Any number of addresses may be one dead server's. But a working port would be retrying.
    let is_not_retrying = t.since(last_onset) >= settings.rc_stall_after()
        && port.counters.flat_for() >= Some(settings.rc_stall_after());
    let is_implicated = port.stalled.has_several && (queues.datagram_queues > 0 || is_not_retrying);
    if !is_implicated && !port.stalled.finding.is_open() {
        return;
    }

    port.stalled.witness = Some(first.finding);
    let stall = PortStall {
        stalled_queues: queues,
        link,
        port_readings: None,
        adapter_failure: at.adapter_failure.as_cause(findings),
        port_down: port.down.finding.as_cause(findings),
    };
    state(port, stall, first.since, at, findings);
}

fn state(
    port: &mut Port,
    mut stall: PortStall,
    since: Since,
    at: &PortMoment,
    findings: &mut Findings,
) {
    if let Some(known) = port.stalled.finding.evidence(findings) {
        if known.stalled_queues.queues > stall.stalled_queues.queues {
            stall.stalled_queues = known.stalled_queues;
        }
        stall.port_readings.clone_from(&known.port_readings);
        port.stalled
            .finding
            .revise(findings, |evidence| *evidence = stall);
    } else {
        let finding = Finding::new(at.subject(), stall, at.t).begun(since);
        port.stalled.finding.open_or_repeat(findings, finding);
    }
    let slot = port.stalled.finding;
    slot.age(findings, at.t);
    let onset = slot
        .finding(findings)
        .map_or(since.t, Finding::latest_onset);
    slot.revise(findings, |stall| {
        if stall.port_readings.is_none() {
            stall.port_readings = port.readings_since(onset);
        }
    });
}

fn end_with_witness(rule: &mut PortStalledRule, t: BootTime, findings: &mut Findings) {
    let outcome = match rule.witness.and_then(|id| findings.get(id)) {
        // The witness has another verdict now, so the port is no longer what holds it up.
        Some(witness) if witness.outcome == Outcome::Ongoing => Outcome::Recovered,
        Some(witness) => witness.outcome,
        None => Outcome::Destroyed,
    };
    rule.finding.end(findings, outcome, t);
}
