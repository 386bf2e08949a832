//! Where things stand: what a run ends with, and what a live view shows.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Detector, Finding, Queue, QueueStatus, Scope};
use crate::trace::{Adapter, BlindSpot, BootTime, Coverage, Event, Header, Qpn, UnboundCard};

pub struct Summary<'a> {
    pub header: &'a Header,
    pub observed_for: std::time::Duration,
    pub adapters: Vec<&'a Adapter>,
    /// By device, then by number.
    pub queues: Vec<(&'a Queue, QueueStatus)>,
    pub findings: Vec<&'a Finding>,
    /// Of all findings, those left out too.
    pub scopes: BTreeSet<Scope>,
    /// The latest that concern a device or the probes.
    pub events: Vec<&'a (BootTime, Event)>,
    pub unbound_cards: &'a [UnboundCard],
    pub coverage: &'a Coverage,
    pub unobserved: Vec<Unobserved>,
    pub sampling_gaps: u64,
    pub dropped_records: u64,
    pub closed_queues_left_out: u64,
    pub findings_left_out: u64,
    pub command_status: Option<i32>,
    pub cpu_ms: Option<u64>,
    pub ended_cleanly: bool,
}

/// A queue, a device or the whole node that could not be seen.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Unobserved {
    pub device: Option<String>,
    pub lqpn: Option<Qpn>,
    pub netdev: Option<String>,
    pub txq: Option<u32>,
    pub pid: Option<u32>,
    /// A user queue is listed, but does not decide the exit status.
    pub user: bool,
    pub reason: String,
}

impl Unobserved {
    pub(super) fn queue(Queue { info, .. }: &Queue, reason: &str) -> Self {
        Self {
            device: Some(info.device.clone()),
            lqpn: info.lqpn,
            netdev: info.netdev.clone(),
            txq: info.txq,
            pid: info.pid,
            user: info.user,
            reason: reason.to_owned(),
        }
    }
}

impl From<&BlindSpot> for Unobserved {
    fn from(spot: &BlindSpot) -> Self {
        Self {
            device: spot.device.clone(),
            reason: spot.reason.clone(),
            ..Self::default()
        }
    }
}

impl Summary<'_> {
    /// All that were made, those left out too.
    pub fn finding_count(&self) -> u64 {
        self.findings.len() as u64 + self.findings_left_out
    }

    /// Whether "nothing found" would mean that all is well.
    pub fn is_complete(&self) -> bool {
        self.unobserved.iter().all(|unobserved| unobserved.user)
    }
}

impl Detector {
    pub fn summary(&self) -> Summary<'_> {
        let now = self.now();
        let mut queues: Vec<_> = self
            .queues()
            .map(|queue| (queue, queue.status(now, &self.header.settings)))
            .collect();
        queues.sort_by_key(|(Queue { info, id, .. }, _)| {
            let interface = info.lqpn.is_none().then_some((&info.netdev, info.txq));
            (&info.device, interface, info.lqpn, *id)
        });
        let (command_status, cpu_ms) = self.end.unwrap_or_default();
        Summary {
            header: &self.header,
            observed_for: self.observed_for(),
            adapters: self.adapters.values().map(|state| &state.adapter).collect(),
            unobserved: self.unobserved(&queues),
            queues,
            findings: self.findings().collect(),
            scopes: self.ledger.scopes(),
            events: self.events.iter().collect(),
            unbound_cards: &self.unbound_cards,
            coverage: &self.coverage,
            sampling_gaps: self.sampling_gaps,
            dropped_records: self.dropped_records,
            closed_queues_left_out: self.closed_left_out,
            findings_left_out: self.ledger.left_out(),
            command_status,
            cpu_ms,
            ended_cleanly: self.end.is_some(),
        }
    }

    fn unobserved(&self, queues: &[(&Queue, QueueStatus)]) -> Vec<Unobserved> {
        let whole = |reason| Unobserved {
            reason,
            ..Unobserved::default()
        };
        let mut all: Vec<_> = self
            .coverage
            .blind_spots
            .iter()
            .map(Unobserved::from)
            .collect();
        if let left_out @ 1.. = self.coverage.queues_left_out {
            all.push(whole(format!("{left_out} queues were left out; raise --max-queues, or narrow the run with --device")));
        }
        if all.is_empty() && !self.has_seen_queue {
            let reason = match () {
                () if self.ticks.is_none() => Some("no sample was taken"),
                () if self.adapters.is_empty() => Some("the node has no RDMA device"),
                () if self.header.settings.filtered => Some("no queue matched the selection"),
                // An adapter that nobody uses may have no queue.
                () => None,
            };
            all.extend(reason.map(|reason| whole(reason.to_owned())));
        }
        all.extend(queues.iter().filter_map(|(queue, _)| {
            Some(Unobserved::queue(queue, queue.why_unobserved(self.now())?))
        }));
        all.extend_from_slice(&self.blind_spells.past);
        all
    }
}
