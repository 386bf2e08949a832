//! Whether a queue is stalled, and which verdict fits: the table of stalls in docs/verdicts.md.

use std::time::Duration;

use qptrace_trace::{BootTime, CqState, ProcessState, QpState, Sample, Side};

use crate::clocks::{Since, Waits, cq_of, is_polled_at_will};
use crate::finding::StallKind;

/// A process may compute for long before it polls, so it gets this many times `--stall-after`.
const PATIENCE_WITH_PROCESSES: u32 = 30;

/// A queue has waited for too long.
#[derive(Clone, Copy)]
pub struct Overdue {
    pub kind: StallKind,
    pub since: Since,
    /// The side of the CQ that shows the stall.
    pub side: Side,
}

impl Overdue {
    pub fn of_ring(kind: StallKind, since: Since) -> Self {
        Self {
            kind,
            since,
            side: Side::Send,
        }
    }
}

/// `None` if the queue is not stalled at `now`.
pub fn find(
    sample: &Sample,
    waits: Waits,
    now: BootTime,
    stall_after: Duration,
) -> Option<Overdue> {
    sample.ring?;
    let queue = WaitingQueue {
        sample,
        waits,
        now,
        stall_after,
    };
    // A sample of a process's queue states the process whenever it states a CQ.
    match sample.process {
        Some(process) => queue.of_process(process),
        None => queue.of_kernel(),
    }
}

struct WaitingQueue<'a> {
    sample: &'a Sample,
    waits: Waits,
    now: BootTime,
    stall_after: Duration,
}

impl WaitingQueue<'_> {
    fn is_old(&self, since: &Since) -> bool {
        since.has_lasted(self.stall_after, self.now)
    }

    fn old_ring_wait(&self) -> Option<Since> {
        self.waits.ring.filter(|since| self.is_old(since))
    }

    fn of_kernel(&self) -> Option<Overdue> {
        for side in [Side::Send, Side::Recv] {
            if let Some(stall) = self.unread_by_kernel(side) {
                return Some(stall);
            }
        }
        let since = self.old_ring_wait()?;
        let has_completion = |cq: &CqState| cq.waiting_for_queue > 0 && !is_polled_at_will(cq);
        if !self.sample.send_cq.as_ref().is_some_and(has_completion) {
            return Some(Overdue::of_ring(self.kind_of_stuck_ring(), since));
        }
        // That completion has not waited long. The next samples will show whether it is taken.
        if !since.has_lasted(self.stall_after * 2, self.now) {
            return None;
        }
        Some(Overdue::of_ring(StallKind::NoProgress, since))
    }

    /// The stall of a kernel queue whose CQ on this side has had an entry waiting for too long.
    fn unread_by_kernel(&self, side: Side) -> Option<Overdue> {
        let cq_since = self.waits.cq(side).filter(|since| self.is_old(since))?;
        let cq = cq_of(self.sample, side)?;
        let ring_since = self.old_ring_wait();
        // Another queue's entry counts only once this queue is itself held up behind it.
        let is_held_up = side == Side::Send && ring_since.is_some();
        if cq.waiting_for_queue == 0 && !is_held_up {
            return None;
        }
        let event_waits = cq.eq.is_some_and(|eq| eq.event_waiting);
        let kind = if event_waits || cq.armed == Some(true) {
            StallKind::MissedInterrupt
        } else if cq.armed == Some(false) {
            StallKind::NotPolled
        } else {
            StallKind::NoProgress
        };
        Some(Overdue {
            kind,
            since: ring_since.unwrap_or(cq_since),
            side,
        })
    }

    fn of_process(&self, process: ProcessState) -> Option<Overdue> {
        // A user ring's tail does not wait for a poll, so its CQ has no part in a stall of the ring.
        if let Some(since) = self.old_ring_wait() {
            return Some(Overdue::of_ring(self.kind_of_stuck_ring(), since));
        }
        // A process need not collect the flushes of a QP that it is done with.
        if self.sample.qp_state == Some(QpState::Err) {
            return None;
        }
        let patience = match process {
            ProcessState::Stopped => self.stall_after,
            ProcessState::Running => self.stall_after.saturating_mul(PATIENCE_WITH_PROCESSES),
        };
        let mut completions = self.waits.completions(self.sample);
        let (side, since) = completions.find(|(_, since)| since.has_lasted(patience, self.now))?;
        Some(Overdue {
            kind: StallKind::NotPolled,
            since,
            side,
        })
    }

    /// For a ring that does not move, and that no unread completion holds up.
    fn kind_of_stuck_ring(&self) -> StallKind {
        let sample = self.sample;
        if sample.qp_state == Some(QpState::Err) {
            StallKind::DrainStuck { drain_seen: false }
        } else if sample.signaled == Some(0) && !sample.frees_unsignaled {
            StallKind::UnsignaledFull
        } else if sample.send_cq.is_some() && sample.signaled.is_some() {
            StallKind::NoCompletions
        } else {
            StallKind::NoProgress
        }
    }
}
