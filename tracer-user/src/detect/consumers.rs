//! `consumer-down`: a storage client has lost its connection. Its QPs are gone by then, or come and
//! go with each attempt, so the finding rests on the client's own state.

use std::time::Duration;

use super::finding::*;
use super::progress::Since;
use super::{Detector, Unobserved};
use crate::trace::{BootTime, Consumer, ConsumerState, QueueInfo};

/// A client needs a while to connect again after our own fault has been mended.
const AFTER_OUR_FAULT: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Outage {
    /// While it lasts: the last statement, and when it was first seen.
    down: Option<(Consumer, Since)>,
    finding: Option<FindingId>,
    last_finding: Option<FindingId>,
}

fn subject(consumer: &Consumer) -> Subject {
    Subject::Consumer(Box::new(QueueInfo {
        device: consumer.device.clone().unwrap_or_default(),
        port: consumer.port,
        peer: consumer.peer.clone(),
        serves: Some(consumer.serves.clone().into()),
        ..QueueInfo::default()
    }))
}

/// Whether this fault of our own would keep the consumer from connecting, if it lies on its way.
fn cuts_off(fault: &Finding, consumer: &Consumer) -> bool {
    let is_in_the_way = |queue: &QueueInfo| {
        let serves = queue.serves.as_ref();
        queue.is_management() || serves.is_some_and(|own| own.key() == consumer.key())
    };
    let (device, port) = fault.subject.port().unzip();
    let is_elsewhere = |ours: Option<u32>| ours.zip(port.flatten()).is_some_and(|(a, b)| a != b);
    fault.parent.is_none()
        && match fault.verdict {
            Verdict::DeviceFatal | Verdict::PortDown | Verdict::DeviceStalled => true,
            Verdict::PciProbeFailed => consumer.device.is_none(),
            Verdict::ConsumerDown => false,
            _ => fault.scope == Scope::Node && fault.info().is_some_and(is_in_the_way),
        }
        && (consumer.device.is_none() || device.is_none() || consumer.device.as_deref() == device)
        && !is_elsewhere(consumer.port)
}

impl Detector {
    pub(super) fn take_consumer(&mut self, consumer: &Consumer, t: BootTime) {
        let is_lower_bound = self.ticks.is_none();
        let outage = self.outages.entry(consumer.key()).or_default();
        let seen = outage.down.take().map(|(_, seen)| seen);
        let outcome = match consumer.state {
            ConsumerState::Down => {
                let seen = seen.unwrap_or(Since { t, is_lower_bound });
                return outage.down = Some((consumer.clone(), seen));
            }
            ConsumerState::Up => Outcome::Recovered,
            ConsumerState::Gone => Outcome::Destroyed,
        };
        self.findings.end(&mut outage.finding, outcome, t);
        if outcome == Outcome::Destroyed || outage.last_finding.is_none() {
            self.outages.remove(&consumer.key());
        }
    }

    pub(super) fn judge_consumers(&mut self, t: BootTime) {
        let (settings, mut outages) = (self.header.settings, std::mem::take(&mut self.outages));
        for outage in outages.values_mut() {
            let Some((consumer, mut since)) = outage.down.clone() else {
                continue;
            };
            let seen = since.t;
            let dated = consumer
                .since
                .filter(|at| since.is_lower_bound && *at < since.t);
            since.t = dated.unwrap_or(since.t);
            // An old call may have met a reconnection of a moment, so a live run waits and sees.
            if t.since(if settings.instant { since.t } else { seen }) < settings.stall_after() {
                continue;
            }
            let id = *outage.finding.get_or_insert_with(|| {
                let mut finding = Finding::new(Verdict::ConsumerDown, Scope::Peer, t).begun(since);
                finding.severity = Severity::Warning;
                finding.evidence.dated_by = dated.and(consumer.dated_by);
                self.findings.open_again(&mut outage.last_finding, finding)
            });
            let (parent, scope) = self.blame(&consumer, t);
            self.findings.revise(id, |finding| {
                (finding.parent, finding.scope) = (parent, scope);
                finding.subject = subject(&consumer);
                finding.evidence.reconnect_attempts = consumer.attempts;
                let is_felt = consumer.blocked.as_ref().is_some_and(|own| own.tasks > 0);
                if is_felt || t.since(since.t) >= settings.rc_stall_after() {
                    finding.severity = Severity::Error;
                }
                finding.evidence.blocked = consumer.blocked;
            });
            self.findings.age(Some(id), t);
        }
        self.outages = outages;
    }

    /// Those that have been down since the first look, but not for long enough to be judged.
    pub(super) fn undecided_consumers(&self) -> impl Iterator<Item = Unobserved> {
        let pending = self.outages.values().filter(|own| own.finding.is_none());
        let down = pending.filter_map(|outage| outage.down.as_ref());
        down.filter(|(_, since)| since.is_lower_bound).map(|(consumer, _)| Unobserved {
            device: consumer.device.clone(),
            spares_node: true,
            ..Unobserved::because("a storage client had no connection when we could first look, and it is not known for how long")
        })
    }

    /// The peer, unless something of our own is down that the connection needs, or may need.
    fn blame(&self, consumer: &Consumer, t: BootTime) -> (Option<FindingId>, Scope) {
        let is_recent = |fault: &&Finding| {
            let recovered = fault.ended.filter(|_| fault.outcome != Outcome::Ongoing);
            recovered.is_none_or(|ended| t.since(ended) < AFTER_OUR_FAULT)
        };
        let faults = self.findings().filter(is_recent);
        let fault = faults.filter(|fault| cuts_off(fault, consumer));
        let ports = || {
            let adapters = self.adapters.iter();
            let own = adapters
                .filter(|(name, _)| consumer.device.as_ref().is_none_or(|own| own == *name));
            own.flat_map(|(_, adapter)| adapter.ports.values())
        };
        let has_one_way = consumer.device.is_some() || self.adapters.len() <= 1;
        match fault.max_by_key(|fault| fault.gravity()) {
            Some(fault) if has_one_way => (Some(fault.id), fault.scope),
            Some(_) => (None, Scope::Unknown),
            None if ports().all(|port| port.is_down()) => (None, Scope::Unknown),
            None => (None, Scope::Peer),
        }
    }
}
