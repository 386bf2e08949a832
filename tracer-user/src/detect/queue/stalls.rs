//! A queue's findings that rest on time: its stall and its drain, how grave they are and whose fault.

use super::{Moment, Queue};
use crate::detect::finding::*;
use crate::detect::findings::Findings;
use crate::detect::progress::{self, Since, Stall};
use crate::trace::{BootTime, ProcessState, Side};

/// The findings about a queue's adapter, port and CQ, each with its scope.
pub struct Causes {
    fatal: Option<(FindingId, Scope)>,
    down: Option<(FindingId, Scope)>,
    stalled: Option<(FindingId, Scope)>,
    overrun: Option<(FindingId, Scope)>,
}

impl Causes {
    pub(in crate::detect) fn of(queue: &Queue, at: &Moment, findings: &Findings) -> Self {
        let error = queue.error.and_then(|id| findings.get(id));
        let overrun = error.filter(|error| error.verdict == Verdict::CqOverrun);
        let with_scope = |id| Some((id?, findings.get(id?)?.scope));
        Self {
            fatal: with_scope(at.fatal),
            down: with_scope(at.port.down_finding()),
            stalled: with_scope(at.port.stalled_finding()),
            overrun: overrun.map(|overrun| (overrun.id, overrun.scope)),
        }
    }

    fn explaining(&self, verdict: Verdict) -> Option<(FindingId, Scope)> {
        match verdict {
            Verdict::NoCompletions => self.fatal.or(self.overrun).or(self.down).or(self.stalled),
            Verdict::NoProgress => self.fatal.or(self.overrun).or(self.down),
            Verdict::DrainStuck => self.fatal.or(self.overrun),
            _ => None,
        }
    }
}

impl Queue {
    pub(in crate::detect) fn judge(&mut self, at: &mut Moment, findings: &mut Findings) {
        let (t, stall_after) = (at.t, at.settings.stall_after());
        if self
            .flushed_since
            .take_if(|since| t.since(*since) >= stall_after)
            .is_some()
            && self.error.is_none()
        {
            self.fail(self.sample.failure, None, at, findings);
        }
        if let Some((side, found)) = self.stall_of_cq(findings)
            && self.sample.unobserved.is_none()
            && self.progress.is_cq_wait_over(side, found)
        {
            self.end_stall(Outcome::Recovered, t, findings);
        }
        // Nobody waits for the management datagrams of a port that has no cable.
        if self.info.is_management() && at.port.is_down() && at.port.down_finding().is_none() {
            let anew = Since {
                t,
                is_lower_bound: false,
            };
            self.progress.ring = self.progress.ring.and(Some(anew));
        }
        let stall = self.progress.stall(&self.sample, t, stall_after);
        let stall = stall
            .map(|stall| self.as_adapter_tells(stall))
            .filter(|stall| {
                let cq = progress::cq(&self.sample, stall.side);
                // Whatever held us up may have held up its poller too, so that gets one more pass.
                let may_be_polled_next =
                    at.follows_gap && cq.is_some_and(|cq| cq.waiting_for_queue > 0);
                self.stall.is_some() || !may_be_polled_next
            });
        let (drain, stall) = match stall {
            Some(stall) if stall.verdict == Verdict::DrainStuck => (Some(stall), None),
            other => (self.stuck_drain(at), other),
        };
        if let Some(mut stall) = stall {
            if stall.verdict == Verdict::NoCompletions && self.is_refused(&stall, at) {
                stall.verdict = Verdict::PeerNotReady;
            }
            self.stall = self.state_stall(self.stall, &stall, t, findings);
        }
        match drain {
            Some(drain) => self.drain = self.state_stall(self.drain, &drain, t, findings),
            None if !self.is_unflushed() && self.sample.ring.is_some() => {
                findings.end(&mut self.drain, Outcome::Flushed, t)
            }
            None => {}
        }
        findings.age(self.stall, t);
        findings.age(self.drain, t);
    }

    /// Whether its peer keeps answering that it has no buffer.
    fn is_refused(&self, stall: &Stall, at: &Moment) -> bool {
        let request = self.request.as_ref();
        // Requests that are not signaled stay in the ring when they are done.
        let is_the_stuck_one = request.filter(|own| own.signaled || self.sample.frees_unsignaled);
        self.info.may_retry()
            && is_the_stuck_one.is_none_or(|request| request.opcode.takes_a_receive())
            && at.port.hears_only_refusals(stall.since.t)
    }

    fn is_unflushed(&self) -> bool {
        self.sample.ring.is_some_and(|ring| ring.outstanding > 0) || self.sample.receives > Some(0)
    }

    /// No probe sits on a drain's return, which may be missed; the rings tell that it is not over.
    fn stuck_drain(&mut self, at: &Moment) -> Option<Stall> {
        let since = self
            .draining_since
            .filter(|since| at.t.since(*since) >= at.settings.stall_after())?;
        if !self.is_unflushed() {
            self.draining_since = None;
            return None;
        }
        Some(Stall {
            verdict: Verdict::DrainStuck,
            since: Since {
                t: since,
                is_lower_bound: false,
            },
            side: Side::Send,
        })
    }

    pub(in crate::detect) fn state_stall(
        &mut self,
        held: Option<FindingId>,
        stall: &Stall,
        t: BootTime,
        findings: &mut Findings,
    ) -> Option<FindingId> {
        let held = held.or_else(|| {
            let (finding, since) = (
                Finding::new(stall.verdict, Scope::Unknown, t),
                self.dated(stall.since),
            );
            let mut finding = finding.about(self.id, &self.info).begun(since);
            finding.evidence.history.clone_from(&self.history);
            let date = self.date.as_deref().filter(|_| since != stall.since);
            finding.evidence.dated_by = date.map(|(_, by)| *by);
            self.has_had_finding = true;
            Some(findings.open_again(&mut self.last_stall, finding))
        });
        let (sample, send) = (&self.sample, &self.sample.counts.unpack().send);
        let failed_posts = send.post_errors.filter(|errors| *errors > 0);
        findings.revise_if(held, |finding| {
            // Losing sight of a CQ takes back nothing that it has shown.
            if stall.verdict == Verdict::NoProgress
                && sample.send_cq.is_none()
                && finding.evidence.cq.is_some()
            {
                return;
            }
            finding.verdict = stall.verdict;
            finding.subject = Subject::Queue(self.id, Box::new((*self.info).clone()));
            let evidence = &mut finding.evidence;
            evidence.ring = sample.ring;
            evidence.signaled_outstanding = sample.signaled;
            evidence.receives_outstanding = sample.receives;
            evidence.qp_state = sample.qp_state;
            evidence.request.clone_from(&self.request);
            evidence.cq = progress::cq(sample, stall.side).cloned();
            evidence.process = sample.process;
            evidence.cq_side = evidence.cq.as_ref().and(Some(stall.side));
            evidence.post_errors = failed_posts;
            evidence.post_errnos = failed_posts.map(|_| send.post_errnos.clone());
            evidence.post_errors_inferred = failed_posts.and(send.post_errors_inferred);
            evidence.earlier_timeouts = Some(self.earlier_timeouts).filter(|count| *count > 0);
            evidence.drain_seen =
                (stall.verdict == Verdict::DrainStuck).then_some(self.draining_since.is_some());
        });
        held
    }

    /// Sets how grave its stalls are and whose fault.
    pub(in crate::detect) fn weigh(&self, causes: &Causes, at: &Moment, findings: &mut Findings) {
        for held in [self.stall, self.drain] {
            findings.revise_if(held, |finding| {
                let is_silent = matches!(
                    finding.verdict,
                    Verdict::NoCompletions | Verdict::NoProgress | Verdict::PeerNotReady
                );
                let moved = || at.port.moved_counters(finding.latest_onset(), at.settings);
                let mut counters = is_silent.then(moved).flatten();
                // What the peers and the path answer is no news of a datagram.
                if let Some(moved) = counters.as_mut().filter(|_| !self.info.may_retry()) {
                    moved.point_to.take_if(|party| *party != Party::Link);
                }
                finding.evidence.counters =
                    counters.filter(|own| !own.grew.is_empty() || own.point_to.is_some());
                finding.evidence.link = is_silent.then(|| {
                    let mut link = at.port.evidence(finding.latest_onset(), at.t, at.settings);
                    link.ethernet |= self.info.is_ethernet_interface();
                    link
                });
                let cause = causes.explaining(finding.verdict);
                finding.parent = cause.map(|(id, _)| id);
                finding.scope = cause.map_or(self.scope_alone(finding), |(_, scope)| scope);
                let may_be_retrying = is_silent
                    && self.info.may_retry()
                    && cause.is_none()
                    && at.t.since(finding.latest_onset()) < at.settings.rc_stall_after();
                let may_be_computing = finding.verdict == Verdict::NotPolled
                    && finding.evidence.process == Some(ProcessState::Running);
                finding.severity = match may_be_retrying || may_be_computing {
                    true => Severity::Warning,
                    false => Severity::Error,
                };
            });
        }
    }

    /// `node` takes evidence that no peer, switch, job or habit of a consumer could have produced.
    fn scope_alone(&self, finding: &Finding) -> Scope {
        let evidence = &finding.evidence;
        let may_poll_late = evidence.cq.as_ref().is_some_and(|cq| cq.may_poll_late);
        let is_ours = match finding.verdict {
            Verdict::PeerNotReady => return Scope::Peer,
            Verdict::NotPolled if may_poll_late => false,
            Verdict::NotPolled | Verdict::UnsignaledFull => return self.own_scope(),
            Verdict::NoCompletions => {
                !self.info.may_retry()
                    && !evidence
                        .link
                        .as_ref()
                        .is_some_and(LinkEvidence::may_be_held_back)
            }
            // Unsignaled requests that were done before the error are never flushed.
            Verdict::DrainStuck => {
                evidence.drain_seen == Some(true)
                    || evidence
                        .signaled_outstanding
                        .max(evidence.receives_outstanding)
                        > Some(0)
            }
            verdict => verdict == Verdict::MissedInterrupt,
        };
        match is_ours && !self.info.user {
            true => Scope::Node,
            false => Scope::Unknown,
        }
    }
}
