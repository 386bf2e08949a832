//! `port-down`: our own port is not active, and queues were using it or an interface needs it.

use std::time::Duration;

use super::{Port, PortMoment};
use crate::detect::PortSummary;
use crate::detect::finding::*;
use crate::detect::findings::Findings;
use crate::detect::progress::Since;
use crate::trace::{BootTime, millis};

/// An outage that ended longer before a stall is not shown beside it.
const FLAP_BEARS_FOR: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Down {
    /// The last outage, and its end.
    since: Option<Since>,
    until: Option<BootTime>,
    /// How often it was seen to go down.
    outages: u32,
    /// Its connections were looked for during this outage.
    is_searched: bool,
    /// Retries that have just run out, and when. The core may hear of the port a moment later.
    unanswered: Vec<(FindingId, BootTime)>,
    finding: Option<FindingId>,
    last_finding: Option<FindingId>,
}

impl Down {
    pub fn follow(&mut self, is_up: bool, t: BootTime, is_lower_bound: bool) {
        if is_up {
            self.until.get_or_insert(t);
        } else if self.since.is_none() || self.until.is_some() {
            self.since = Some(Since { t, is_lower_bound });
            (self.until, self.is_searched) = (None, false);
            self.outages += u32::from(!is_lower_bound);
        }
    }

    pub fn flap_before(&self, onset: BootTime) -> Option<Flap> {
        let (since, until) = self.since.zip(self.until)?;
        (since.t <= onset && onset.since(until) <= FLAP_BEARS_FOR).then(|| Flap {
            lasted_ms: millis(until.since(since.t)),
            ended_before_ms: millis(onset.since(until)),
        })
    }
}

impl Port {
    pub fn is_down(&self) -> bool {
        self.down.since.is_some() && self.down.until.is_none()
    }

    pub fn summary(&self) -> Option<PortSummary<'_>> {
        let (link, outages) = (self.link.as_ref()?, self.down.outages);
        Some(PortSummary { link, outages })
    }

    pub fn down_finding(&self) -> Option<FindingId> {
        self.down.finding
    }

    pub fn note_unanswered(&mut self, error: FindingId, t: BootTime) {
        self.down.unanswered.push((error, t));
    }

    /// `has_victim` says that a consumer's queue stands still on it; `has_connections` is slow.
    pub fn judge_down(
        &mut self,
        has_victim: bool,
        has_connections: impl FnOnce() -> bool,
        at: &PortMoment,
        findings: &mut Findings,
    ) {
        let (t, stall_after, down) = (at.t, at.settings.stall_after(), &mut self.down);
        down.unanswered
            .retain(|(_, when)| t.since(*when) < stall_after);
        let Some(since) = down.since else { return };
        let configured = self.link.as_ref().map(|link| &link.configured);
        let configured = configured.filter(|netdevs| !netdevs.is_empty());
        let is_over = down.until.is_some();
        let explains_errors = down.until.is_none_or(|until| t.since(until) < stall_after);
        if down.finding.is_none() {
            let is_lasting = !is_over && t.since(since.t) >= stall_after;
            let was_used = self
                .last_used
                .is_some_and(|used| since.t.since(used) <= stall_after);
            let matters = (explains_errors && !down.unanswered.is_empty())
                || (has_victim && !is_over)
                || (is_lasting && configured.is_some())
                || (is_lasting
                    && !std::mem::replace(&mut down.is_searched, true)
                    && (was_used || has_connections()));
            if !matters {
                return;
            }
            let told = down.last_finding.and_then(|id| findings.get(id));
            if told.is_none_or(|told| told.latest_onset() != since.t) {
                let finding = Finding::new(Verdict::PortDown, Scope::Node, t);
                let finding = finding.on(at.device, Some(at.number)).begun(since);
                down.finding = Some(findings.open_again(&mut down.last_finding, finding));
            }
        }
        for (error, _) in down.unanswered.drain(..) {
            findings.revise(error, |error| {
                (error.parent, error.scope) = (down.last_finding, Scope::Node)
            });
        }
        if let Some(until) = down.until {
            findings.age(down.finding, until);
            return findings.end(&mut down.finding, Outcome::Recovered, until);
        }
        let (held, mut link) = (down.finding, self.evidence(since.t, t, at.settings));
        link.configured = configured.cloned();
        findings.revise_if(held, |finding| {
            (finding.parent, finding.evidence.link) = (at.fatal, Some(link))
        });
        findings.age(held, t);
    }
}
