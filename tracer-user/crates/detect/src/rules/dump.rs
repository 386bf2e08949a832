//! Stalls in a crash dump. A dump is one instant, so no queue can be seen to stand still. A stall
//! takes a date that the kernel itself kept, or a state from which the queue cannot recover.

use std::time::Duration;

use qptrace_trace::{BootTime, Dating};

use super::{stall, stall_kind};
use crate::finding::{DumpEvidence, StallKind};
use crate::findings::Findings;
use crate::queue::{Moment, Queue};

/// Why a queue is stalled.
struct Proof {
    evidence: DumpEvidence,
    /// `None` if the dump does not show since when.
    since: Option<BootTime>,
}

pub fn judge(queue: &mut Queue, at: &Moment, findings: &mut Findings) {
    // The adapter works on after a crash, so a completion that waits may have come since.
    queue.clock.forget_waiting_completions();
    let Some(mut overdue) = stall_kind::find(&queue.sample, queue.waits(), at.t, Duration::ZERO)
    else {
        return;
    };
    let Some(proof) = prove(queue, overdue.kind, at, findings) else {
        return;
    };
    overdue.since.t = proof.since.unwrap_or(at.t);
    stall::state_stall(queue, overdue, at.t, findings);
    queue
        .stall
        .revise(findings, |stall| stall.in_dump = Some(proof.evidence));
    if proof.since.is_some() {
        queue.stall.age(findings, at.t);
    }
}

fn prove(queue: &Queue, kind: StallKind, at: &Moment, findings: &Findings) -> Option<Proof> {
    if kind == StallKind::UnsignaledFull {
        return Some(Proof {
            evidence: DumpEvidence::CannotMend,
            since: None,
        });
    }
    // A drain posts a request of its own, which nothing dates.
    if matches!(kind, StallKind::DrainStuck { .. }) {
        return None;
    }
    let clock = queue.dump_clock.as_deref()?;
    let is_old = at.t.since(clock.since) >= at.settings.stall_after();
    let timeout = queue.timeout.finding(findings);
    let has_timed_out_since = timeout.is_some_and(|timeout| timeout.since > clock.since);
    let evidence = match clock.dated_by {
        Dating::LastSend if has_timed_out_since => DumpEvidence::Watchdog,
        Dating::LastSend if is_old => DumpEvidence::LastSend,
        // A late answer to an old block request makes a new send, whose completion then waits. So
        // that date proves no other kind of stall.
        Dating::BlockRequest if is_old && kind == StallKind::NoCompletions => {
            DumpEvidence::BlockRequest
        }
        _ => return None,
    };
    Some(Proof {
        evidence,
        since: Some(clock.since),
    })
}
