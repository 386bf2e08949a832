//! `tx-timeout`: the kernel's watchdog fired on an interface's queue.

use qptrace_trace::{BootTime, QueueId, Ring, Sample, millis};

use crate::Detector;
use crate::finding::*;
use crate::findings::Findings;
use crate::queue::{Moment, Queue};

/// The same timeouts arrive as a probe's events and through the queue's counter, in either order.
#[derive(Default)]
pub struct TimeoutCounts {
    events: u32,
    /// How many timeouts of this run are in a finding.
    told: u32,
}

/// Takes a probe's event. `captured` is the ring's head and tail, as the probe found them.
pub fn take_event(
    queue: &mut Queue,
    captured: Option<(u32, u32)>,
    at: &Moment,
    findings: &mut Findings,
) {
    queue.timeout_counts.events += 1;
    // The probe has dated the timeout, however late the pass that brought its event.
    let seen = match (queue.sample.ring, captured) {
        (Some(ring), Some((head, tail))) => TimeoutSeen::WithRing {
            ring: ring.moved_to(head, tail),
            ring_is_earlier: false,
        },
        _ => seen_after(&queue.sample),
    };
    let count = take_untold(queue);
    if count > 0 && !queue.timeout.is_open() {
        let finding = new_finding(queue, seen, at.t, findings);
        open(queue, finding, findings);
    }
    queue
        .timeout
        .revise(findings, |timeout| timeout.timeouts += count);
}

/// Looks at the counter in the queue's new sample. By the time that the counter is read, the driver
/// may have emptied the ring, so the evidence is the sample `before`.
pub fn judge_sample(queue: &mut Queue, before: &Sample, at: &Moment, findings: &mut Findings) {
    let count = take_untold(queue);
    if count > 0 && !queue.timeout.is_open() {
        let finding = match at.last_pass {
            Some(last_pass) if at.follows_gap => {
                let unobserved_ms = millis(at.t.since(last_pass));
                let mut finding =
                    new_finding(queue, TimeoutSeen::InGap { unobserved_ms }, at.t, findings);
                finding.since = last_pass;
                finding
            }
            _ => new_finding(queue, seen_after(before), at.t, findings),
        };
        open(queue, finding, findings);
    }
    queue
        .timeout
        .revise(findings, |timeout| timeout.timeouts += count);
}

/// The kernel's log says that the watchdog last fired at `when`, before the run.
pub fn take_logged(queue: &mut Queue, when: BootTime, at: &Moment, findings: &mut Findings) {
    let seen = TimeoutSeen::InLog {
        earlier_timeouts: queue.earlier_timeouts,
    };
    let finding = new_finding(queue, seen, at.t, findings).logged_at(when);
    open(queue, finding, findings);
    // Memory does not show whether the queue was reopened, or got going by itself.
    if queue.waits().ring.is_none() {
        queue.timeout.end(findings, Outcome::Reset, at.t);
    }
}

/// How many timeouts are new since the last call.
fn take_untold(queue: &mut Queue) -> u32 {
    let by_counter = queue.sample.timeouts.saturating_sub(queue.earlier_timeouts);
    let counts = &mut queue.timeout_counts;
    let total = by_counter.max(counts.events);
    let untold = total.saturating_sub(counts.told);
    counts.told = total;
    untold
}

/// For a timeout that came after this sample.
fn seen_after(sample: &Sample) -> TimeoutSeen {
    match sample.ring {
        Some(ring) if sample.awaits_progress() => TimeoutSeen::WithRing {
            ring,
            ring_is_earlier: true,
        },
        _ => TimeoutSeen::WithoutRing,
    }
}

fn new_finding(queue: &Queue, seen: TimeoutSeen, t: BootTime, findings: &Findings) -> Finding {
    let timeout = Timeout {
        seen,
        timeouts: 0,
        stall: queue.stall.as_cause(findings),
    };
    Finding::new(queue.subject(), timeout, t)
}

fn open(queue: &mut Queue, finding: Finding, findings: &mut Findings) {
    queue.timeout.open(findings, finding);
    queue.has_had_finding = true;
}

/// Ties each timeout to the stall that explains it, and ends the timeout with that stall.
pub fn tie_to_stalls(detector: &mut Detector, suspects: &[QueueId], t: BootTime) {
    let queues: Vec<&Queue> = detector.queues_by_id(suspects).collect();
    let mut ties = Vec::new();
    for queue in queues.iter().filter(|queue| queue.timeout.is_open()) {
        let stall = fullest_stalled_holder(queue, &queues)
            .and_then(|holder| holder.stall.finding(&detector.findings));
        ties.push((queue.id, stall.map(|stall| stall.id)));
    }
    for (id, stall) in ties {
        detector.with_queue(id, t, |queue, _, findings| {
            let known = queue
                .timeout
                .finding(findings)
                .and_then(|timeout| timeout.parent);
            let Some(stall) = stall.or(known).and_then(|id| findings.get(id)) else {
                return;
            };
            let cause = stall.as_cause();
            let outcome = stall.outcome;
            queue
                .timeout
                .revise(findings, |timeout| timeout.stall = Some(cause));
            if outcome != Outcome::Ongoing {
                queue.timeout.end(findings, outcome, t);
            }
        });
    }
}

/// In IPoIB's connected mode, any peer's QP can hold the slots of the netdev queue that timed out.
fn fullest_stalled_holder<'a>(timed_out: &Queue, suspects: &[&'a Queue]) -> Option<&'a Queue> {
    let shares_netdev_queue = |other: &Queue| {
        // Interfaces of different network namespaces may have the same name.
        other.info.device == timed_out.info.device
            && other.info.netdev == timed_out.info.netdev
            && other.info.txq == timed_out.info.txq
    };
    let holders = suspects
        .iter()
        .copied()
        .filter(|other| other.stall.is_open() && shares_netdev_queue(other));
    holders.max_by_key(|other| other.sample.ring.map(|ring: Ring| ring.outstanding))
}
