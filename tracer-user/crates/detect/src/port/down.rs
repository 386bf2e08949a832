//! `port-down`: our own port is not active, though it has been or somebody needs it, and no
//! administrator has turned it off.

use std::time::Duration;

use qptrace_trace::{BootTime, PortState, QueueInfo, millis};

use super::{Port, PortMoment};
use crate::PortSummary;
use crate::finding::*;
use crate::findings::Findings;
use crate::progress::Since;

/// An outage that ended longer before a stall is not shown beside it.
const FLAP_BEARS_FOR: Duration = Duration::from_secs(300);
/// A port that has been turned on again gets this long to bring its link up.
const LINK_TRAINING: Duration = Duration::from_secs(60);

/// Who has connections on a port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortUse {
    Unused,
    /// A process can set up a connection on a port that has no cable.
    ByProcess,
    /// The kernel connects through the connection manager, which takes a port that works.
    ByKernel,
}

impl PortUse {
    pub fn by(connection: &QueueInfo) -> Self {
        if connection.user {
            Self::ByProcess
        } else {
            Self::ByKernel
        }
    }
}

/// One stretch of time in which the port was not active.
struct Outage {
    since: Since,
    until: Option<BootTime>,
    /// The port had no link at some time of it. Otherwise it only waited for a subnet manager.
    lost_link: bool,
    /// The port gave its physical state as Disabled at some time of it.
    showed_disabled: bool,
    /// The port is known to have been active before it.
    was_active_before: bool,
    /// When the port was last seen to be turned off by an administrator.
    last_disabled: Option<BootTime>,
    is_counted: bool,
    /// `None` until the queues have been searched, which is slow, and is done once.
    connections: Option<PortUse>,
}

impl Outage {
    fn is_on_purpose(&self, t: BootTime) -> bool {
        let end = self.until.unwrap_or(t);
        (self.last_disabled).is_some_and(|disabled| end.since(disabled) < LINK_TRAINING)
    }

    /// The time in which the port was turned off is no part of the fault.
    fn fault_since(&self) -> Since {
        match self.last_disabled {
            Some(t) => Since {
                t,
                is_lower_bound: false,
            },
            None => self.since,
        }
    }
}

#[derive(Default)]
pub struct Down {
    last_outage: Option<Outage>,
    /// How often the port was seen to go down, other than on purpose.
    outages: u32,
    /// Retries that have just run out, and when. The core may hear of the port a moment later.
    unanswered: Vec<(FindingId, BootTime)>,
    finding: Option<FindingId>,
    last_finding: Option<FindingId>,
}

impl Down {
    fn present_outage(&mut self) -> Option<&mut Outage> {
        (self.last_outage.as_mut()).filter(|outage| outage.until.is_none())
    }

    pub fn follow(&mut self, state: &PortState, now: Since, was_active_before: bool) {
        let t = now.t;
        let (is_active, lost_link) = (state.is_active(), *state == PortState::Down);
        match self.present_outage() {
            Some(outage) if is_active => {
                outage.until = Some(t);
                self.count_outage(t);
            }
            Some(outage) => outage.lost_link |= lost_link,
            None if is_active => {}
            None => {
                self.last_outage = Some(Outage {
                    since: now,
                    until: None,
                    lost_link,
                    showed_disabled: false,
                    was_active_before,
                    last_disabled: None,
                    is_counted: false,
                    connections: None,
                })
            }
        }
    }

    pub fn note_disabled(&mut self, t: BootTime) {
        if let Some(outage) = self.present_outage() {
            outage.last_disabled = Some(t);
        }
    }

    fn count_outage(&mut self, t: BootTime) {
        if let Some(outage) = &mut self.last_outage
            && !outage.is_counted
            && !outage.since.is_lower_bound
            && !outage.is_on_purpose(t)
        {
            outage.is_counted = true;
            self.outages += 1;
        }
    }

    pub fn flap_before(&self, onset: BootTime) -> Option<Flap> {
        let outage = self.last_outage.as_ref()?;
        let (since, until) = (outage.since.t, outage.until?);
        (since <= onset && onset.since(until) <= FLAP_BEARS_FOR).then(|| Flap {
            lasted_ms: millis(until.since(since)),
            ended_before_ms: millis(onset.since(until)),
        })
    }
}

impl Port {
    pub fn is_down(&self) -> bool {
        (self.down.last_outage.as_ref()).is_some_and(|outage| outage.until.is_none())
    }

    pub fn is_disabled(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.disabled)
    }

    /// Whether it has been active at some time since the boot. `None` if that is not known.
    pub fn was_active(&self) -> Option<bool> {
        let connections = (self.down.last_outage.as_ref()).and_then(|outage| outage.connections);
        if self.was_seen_working || connections == Some(PortUse::ByKernel) {
            return Some(true);
        }
        self.link.as_ref()?.was_active
    }

    pub fn summary(&self) -> Option<PortSummary<'_>> {
        Some(PortSummary {
            link: self.link.as_ref()?,
            outages: self.down.outages,
            is_never_active: self.is_down()
                && !self.is_disabled()
                && self.was_active() == Some(false),
        })
    }

    pub fn down_finding(&self) -> Option<FindingId> {
        self.down.finding
    }

    pub fn note_unanswered(&mut self, error: FindingId, t: BootTime) {
        self.down.unanswered.push((error, t));
    }

    /// `has_victim` says that a consumer's queue stands still on the port.
    pub fn judge_down(
        &mut self,
        has_victim: bool,
        find_connections: impl FnOnce() -> PortUse,
        at: &PortMoment,
        findings: &mut Findings,
    ) {
        let (t, stall_after) = (at.t, at.settings.stall_after());
        (self.down.unanswered).retain(|(_, when)| t.since(*when) < stall_after);
        if self.is_disabled() {
            self.down.note_disabled(t);
        }
        let Some(outage) = &mut self.down.last_outage else {
            return;
        };
        if outage.is_on_purpose(t) {
            return findings.end(&mut self.down.finding, Outcome::Destroyed, t);
        }
        let (since, until) = (outage.fault_since(), outage.until);
        let is_lasting = until.is_none() && t.since(since.t) >= stall_after;
        let explains_errors = !self.down.unanswered.is_empty()
            && until.is_none_or(|until| t.since(until) < stall_after);
        let has_done_harm = explains_errors || (has_victim && until.is_none());
        if (is_lasting || has_done_harm) && outage.connections.is_none() {
            outage.connections = Some(find_connections());
        }
        let has_connections = outage.connections > Some(PortUse::Unused);
        let link = self.link.as_ref();
        outage.showed_disabled |= until.is_none() && link.is_some_and(|link| link.phys_disabled);
        outage.was_active_before |= outage.connections == Some(PortUse::ByKernel)
            || (until.is_none() && link.is_some_and(|link| link.was_active == Some(true)));
        // An interface that is being set down loses its link a moment before it shows why.
        if t.since(since.t) >= stall_after / 2 {
            self.down.count_outage(t);
        }
        if self.down.finding.is_none() {
            let is_needed = has_connections
                || self.was_active() == Some(true)
                || self.configured_interfaces().is_some();
            if !(has_done_harm || (is_lasting && is_needed)) {
                return;
            }
            self.open_down_finding(since, at, findings);
        }
        self.describe_outage(since, at, findings);

        let down = &mut self.down;
        let port_down = findings.as_cause(down.last_finding);
        for (error, _) in down.unanswered.drain(..) {
            findings.revise(error, |error| error.circumstances.port_down = port_down);
        }
        findings.age(down.finding, until.unwrap_or(t));
        if let Some(until) = until {
            findings.end(&mut down.finding, Outcome::Recovered, until);
        }
    }

    fn configured_interfaces(&self) -> Option<&Vec<String>> {
        let configured = &self.link.as_ref()?.configured;
        (!configured.is_empty()).then_some(configured)
    }

    /// Does nothing if this outage has had its finding, and only a late error is new.
    fn open_down_finding(&mut self, since: Since, at: &PortMoment, findings: &mut Findings) {
        let down = &mut self.down;
        let last = down.last_finding.and_then(|id| findings.get(id));
        if last.is_none_or(|last| last.latest_onset() != since.t) {
            let finding = Finding::new(Verdict::PortDown, at.t);
            let finding = finding.on(at.device, Some(at.number)).begun(since);
            down.finding = Some(findings.open_again(&mut down.last_finding, finding));
        }
    }

    fn describe_outage(&self, since: Since, at: &PortMoment, findings: &mut Findings) {
        let adapter_failure = findings.as_cause(at.fatal);
        let outage = self.down.last_outage.as_ref();
        // A port that has just come up for the first time was not active before its outage.
        let was_active_before = outage.is_some_and(|outage| outage.was_active_before);
        findings.revise_if(self.down.finding, |finding| {
            let around = &mut finding.circumstances;
            around.port_was_active = was_active_before;
            around.port_showed_disabled = outage.is_some_and(|outage| outage.showed_disabled);
            around.port_lost_link = outage.is_some_and(|outage| outage.lost_link);
            // The finding keeps what the port showed while it was down.
            if self.is_down() {
                around.adapter_failure = adapter_failure;
                let mut link = self.evidence(since.t, at.t, at.settings);
                link.configured = self.configured_interfaces().cloned();
                finding.evidence.link = Some(link);
            }
        });
    }
}
