//! `qp-error` and `cq-overrun`: a QP has failed, as a completion or the adapter's own report shows.

use qptrace_trace::{AsyncEvent, Failure, Sample, WcStatus};

use crate::finding::*;
use crate::findings::Findings;
use crate::queue::{Life, Moment, Queue};

/// Looks for a failed completion that the sample `before` did not have. A flush is no failure yet.
pub fn judge_sample(queue: &mut Queue, before: &Sample, at: &mut Moment, findings: &mut Findings) {
    let Some(failure) = queue.sample.failure else {
        return;
    };
    if failure.status == WcStatus::FLUSHED || before.failure == Some(failure) {
        return;
    }
    state_failed_completion(queue, failure, at, findings);
    if at.is_first_look() {
        queue
            .error
            .revise_finding(findings, |finding| finding.age_is_lower_bound = true);
    }
}

/// A QP has failed if it was flushed, and nobody has turned out to have asked for that.
pub fn judge_unasked_flush(queue: &mut Queue, at: &mut Moment, findings: &mut Findings) {
    let Life::FlushedUnasked { since } = queue.life else {
        return;
    };
    if at.t.since(since) < at.settings.stall_after() {
        return;
    }
    queue.life = Life::Working;
    if !queue.error.is_open()
        && let Some(flush) = queue.sample.failure
    {
        state_failed_completion(queue, flush, at, findings);
    }
}

/// Takes the adapter's report of an error that ends the QP.
pub fn take_fatal_event(
    queue: &mut Queue,
    event: &AsyncEvent,
    at: &Moment,
    findings: &mut Findings,
) {
    open_if_new(queue, at, findings);
    queue.error.revise(findings, |failure| {
        failure.async_event.get_or_insert_with(|| event.clone());
        failure.is_cq_overrun |= *event == AsyncEvent::CqOverrun;
    });
}

fn open_if_new(queue: &mut Queue, at: &Moment, findings: &mut Findings) {
    if queue.error.is_open() {
        return;
    }
    let failure = QpFailure {
        ring: queue.sample.ring,
        history: queue.history.clone(),
        ..QpFailure::default()
    };
    let finding = Finding::new(queue.subject(), failure, at.t);
    queue.error.open(findings, finding);
    queue.has_had_finding = true;
}

fn state_failed_completion(
    queue: &mut Queue,
    completion: Failure,
    at: &mut Moment,
    findings: &mut Findings,
) {
    open_if_new(queue, at, findings);
    let mut link = None;
    let mut other_host_answered = false;
    if completion.status == WcStatus::RETRIES_EXCEEDED
        && let Some(port) = &mut at.port
    {
        port.down.note_unanswered(queue.error, at.t);
        other_host_answered = port.is_answered(queue.last_completion, at.t, at.settings);
        link = Some(port.evidence(at.t, at.t, at.settings));
    }
    queue.error.revise(findings, |failure| {
        failure.error = Some(completion.into());
        failure.link = link;
        failure.other_host_answered = other_host_answered;
    });
}
