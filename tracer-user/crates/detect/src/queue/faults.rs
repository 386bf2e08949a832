//! A queue's findings that need no stall: watchdog timeouts, and the QP's failure.

use qptrace_trace::{AsyncEvent, BootTime, Failure, Ring, WcStatus, millis};

use super::{Moment, Queue};
use crate::finding::*;
use crate::findings::Findings;

impl Queue {
    /// `captured` is head and tail as a probe found them.
    pub(crate) fn note_timeout(
        &mut self,
        captured: Option<(u32, u32)>,
        at: &Moment,
        findings: &mut Findings,
    ) {
        self.timeout_events += 1;
        let (ring, is_new) = (self.sample.ring, self.timeout.is_none());
        // The probe dated it, however late the pass that brought it.
        self.tell_timeouts(
            ring.filter(|_| self.sample.awaits_progress()),
            None,
            at,
            findings,
        );
        if let (Some(ring), Some((head, tail)), true) = (ring, captured, is_new) {
            findings.revise_if(self.timeout, |finding| {
                finding.evidence.ring = Some(ring.moved_to(head, tail));
                finding.evidence.ring_is_earlier = None;
            });
        }
    }

    /// By the time that the counter is read, the driver may have emptied the ring.
    pub(super) fn count_timeouts(
        &mut self,
        earlier_ring: Option<Ring>,
        at: &Moment,
        findings: &mut Findings,
    ) {
        self.tell_timeouts(
            earlier_ring,
            at.last_pass.filter(|_| at.follows_gap),
            at,
            findings,
        );
    }

    fn tell_timeouts(
        &mut self,
        earlier_ring: Option<Ring>,
        unseen_since: Option<BootTime>,
        at: &Moment,
        findings: &mut Findings,
    ) {
        let seen = self
            .sample
            .timeouts
            .saturating_sub(self.earlier_timeouts)
            .max(self.timeout_events);
        let new = seen.saturating_sub(std::mem::replace(&mut self.timeouts_told, seen));
        if new > 0 && self.timeout.is_none() {
            let mut finding = self.timeout_finding(at, findings);
            match unseen_since {
                Some(since) => {
                    finding.since = since;
                    finding.evidence.unobserved_ms = Some(millis(at.t.since(since)));
                }
                None => {
                    finding.evidence.ring = earlier_ring;
                    finding.evidence.ring_is_earlier = earlier_ring.and(Some(true));
                }
            }
            self.timeout = self.open(findings, finding);
        }
        findings.revise_if(self.timeout, |finding| {
            *finding.evidence.timeouts.get_or_insert(0) += new
        });
    }

    fn timeout_finding(&self, at: &Moment, findings: &Findings) -> Finding {
        let mut finding = Finding::new(Verdict::TxTimeout, at.t);
        finding.circumstances.queue_stall = findings.as_cause(self.stall);
        finding
    }

    /// The watchdog last fired at `when`, before the run.
    pub(crate) fn note_logged_timeout(
        &mut self,
        when: BootTime,
        at: &Moment,
        findings: &mut Findings,
    ) {
        let mut finding = self.timeout_finding(at, findings);
        (finding.since, finding.evidence.from_log) = (when, Some(true));
        finding.evidence.timeouts = Some(0);
        finding.evidence.earlier_timeouts = Some(self.earlier_timeouts);
        self.timeout = self.open(findings, finding);
        // Memory does not show whether the queue was reopened, or got going by itself.
        if self.progress.ring.is_none() {
            findings.end(&mut self.timeout, Outcome::Reset, at.t);
        }
    }

    /// The QP has failed, as a completion or the adapter's own report shows.
    pub(crate) fn fail(
        &mut self,
        failure: Option<Failure>,
        async_event: Option<&AsyncEvent>,
        at: &mut Moment,
        findings: &mut Findings,
    ) {
        if self.error.is_none() {
            let mut finding = Finding::new(Verdict::QpError, at.t);
            finding.evidence.ring = self.sample.ring;
            finding.evidence.history.clone_from(&self.history);
            self.error = self.open(findings, finding);
        }
        let is_unanswered =
            failure.is_some_and(|failure| failure.status == WcStatus::RETRIES_EXCEEDED);
        let (mut link, mut other_host_answered) = (None, false);
        if is_unanswered && let (Some(port), Some(error)) = (&mut at.port, self.error) {
            port.note_unanswered(error, at.t);
            other_host_answered = port.is_answered(self.last_completion, at.t, at.settings);
            link = Some(port.evidence(at.t, at.t, at.settings));
        }
        findings.revise_if(self.error, |finding| {
            let evidence = &mut finding.evidence;
            evidence.async_event = evidence.async_event.take().or(async_event.cloned());
            if async_event == Some(&AsyncEvent::CqOverrun) {
                finding.verdict = Verdict::CqOverrun;
            }
            let Some(Failure {
                status,
                vendor_syndrome,
                side,
            }) = failure
            else {
                return;
            };
            evidence.error = Some(FirstError {
                status: status.0,
                name: status.name(),
                meaning: status.meaning(),
                vendor_syndrome,
                side,
                cause_overwritten: status == WcStatus::FLUSHED,
            });
            evidence.link = link;
            finding.circumstances.other_host_answered = other_host_answered;
        });
    }
}
