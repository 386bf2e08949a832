//! Turns a queue's slots into counts.

use std::collections::BTreeMap;

use qptrace_trace::{Completions, Counts, Failure, Latency, Side, WcStatus, errno_name};
use tracer_common::{
    ABSENT, EITHER_SIDE, LATENCY_BUCKETS, LIVE, RECV_SIDE, SEND_SIDE, Slot, Timing,
    latency_bound_ns,
};

use super::counts::{Basis, Position};

/// The two errors that an incoming message causes.
const RECEIVE_ERRORS: [WcStatus; 2] = [WcStatus(1), WcStatus(8)];

/// Which of the probes' counts the rings have shown to be wrong.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Inexact {
    signaled: bool,
    refusals: bool,
    sent: bool,
    received: bool,
}

impl Inexact {
    fn or(self, other: Self) -> Self {
        Self {
            signaled: self.signaled || other.signaled,
            refusals: self.refusals || other.refusals,
            sent: self.sent || other.sent,
            received: self.received || other.received,
        }
    }

    pub fn erase_from(self, counts: &mut Counts) {
        let send = &mut counts.send;
        let pairs = [
            (self.signaled, &mut send.signaled),
            (self.refusals, &mut send.post_errors),
            (self.sent, &mut send.completions.completed),
            (self.received, &mut counts.recv.completed),
        ];
        for (is_inexact, count) in pairs {
            if is_inexact {
                *count = None;
            }
        }
    }
}

/// What a queue's earlier slots held. A queue gets a new slot each time that it is reset.
pub struct Absorbed {
    counts: Counts,
    /// The last of those slots, but with the timing of them all.
    pub last_slot: Slot,
}

#[derive(Default)]
pub struct SlotCounts {
    /// The index of the slot that the probes count in.
    pub index: Option<usize>,
    /// A number that changes whenever the probes count in that slot, as of the last pass.
    pub activity: u64,
    pub absorbed: Option<Box<Absorbed>>,
    pub counts: Counts,
    pub inexact: Inexact,
    /// A ring and a slot are read at different moments. So a count is only suspected at first, and is
    /// inexact once the two have disagreed for a whole pass.
    suspected: Inexact,
    pub latency: Option<Box<Latency>>,
    /// The first error in the slot, until the queue takes it.
    pub failure: Option<Failure>,
    has_told_failure: bool,
    /// An error, and the side on which the CQ has shown it to be.
    pub failed_side: Option<(WcStatus, Side)>,
}

impl SlotCounts {
    pub fn absorb(&mut self, basis: &Basis, slot: &Slot) {
        let last_slot = Slot {
            timing: self.total_timing(slot),
            ..*slot
        };
        let counts = self.total(basis, slot);
        self.absorbed = Some(Box::new(Absorbed { counts, last_slot }));
        self.index = None;
        self.has_told_failure = false;
    }

    fn total_timing(&self, slot: &Slot) -> Timing {
        let mut total = slot.timing;
        if let Some(absorbed) = &self.absorbed {
            let earlier = &absorbed.last_slot.timing;
            total.sum_ns = total.sum_ns.saturating_add(earlier.sum_ns);
            total.max_ns = total.max_ns.max(earlier.max_ns);
            for (count, more) in total.buckets.iter_mut().zip(earlier.buckets) {
                *count = count.saturating_add(more);
            }
        }
        total
    }

    /// Returns `None` until a request has been timed.
    pub fn latency(&self, slot: &Slot) -> Option<Box<Latency>> {
        if slot.timing.max_ns == 0 && self.absorbed.is_none() {
            return None;
        }
        let timing = self.total_timing(slot);
        let mut buckets = Vec::new();
        for (bucket, &count) in timing.buckets.iter().enumerate() {
            if count == 0 {
                continue;
            }
            let mut bound_ns = latency_bound_ns(bucket);
            // The last bucket also holds all that took longer.
            if bucket == LATENCY_BUCKETS - 1 {
                bound_ns = bound_ns.max(timing.max_ns);
            }
            buckets.push((bound_ns, u64::from(count)));
        }
        Latency::new(buckets, timing.sum_ns, timing.max_ns).map(Box::new)
    }

    /// Returns the counts of this slot and the earlier slots together.
    pub fn total(&mut self, basis: &Basis, slot: &Slot) -> Counts {
        self.note_failure(slot);
        let mut counts = match &self.absorbed {
            Some(absorbed) => absorbed.counts.clone(),
            None => Counts::default(),
        };
        let position = last_position(basis, slot);
        if basis.countable.packets {
            add(&mut counts.send.posted, slot.posts.offered);
        }
        if basis.countable.posts {
            add_posts(basis, &mut counts, slot, position.head);
        }
        if basis.countable.polls {
            self.add_polls(basis, &mut counts, slot, position.recv_tail);
        }
        counts
    }

    /// Suspects the counts that the rings contradict, since a ring also counts what a probe has missed
    /// or cut short. This runs after [`Self::total`].
    pub fn compare_with_rings(&mut self, basis: &Basis, slot: &Slot) {
        let Basis {
            countable, ring, ..
        } = basis;
        let send = &self.counts.send;
        self.suspected = Inexact::default();
        // A reset drops requests that then never complete.
        if !countable.by_head || self.absorbed.is_some() {
            return;
        }
        let offered = slot.posts.offered;
        let posted = send.posted.unwrap_or(0);
        let has_unseen_posts = posted > offered || (offered == 0 && ring.posted > 0);
        let has_unseen_refusals = !countable.exact_errors
            && !basis.is_card_dead
            && offered > posted.saturating_add(slot.posts.refused);
        self.suspected = Inexact {
            signaled: (has_unseen_posts || has_unseen_refusals) && slot.signal_all == 0,
            refusals: has_unseen_refusals,
            sent: ring.is_empty
                && !has_unseen_refusals
                && send.completions.completed < send.signaled,
            received: self.counts.recv.completed < Some(ring.received),
        };
    }

    /// Runs in a pass in which neither the rings nor the slot changed. Returns true if another count
    /// has become inexact.
    pub fn confirm_suspicions(&mut self) -> bool {
        let before = self.inexact;
        self.inexact = before.or(self.suspected);
        self.inexact != before
    }

    fn note_failure(&mut self, slot: &Slot) {
        let polls = &slot.polls;
        if polls.first_status == 0 || self.has_told_failure {
            return;
        }
        self.has_told_failure = true;
        self.failure = Some(Failure {
            status: WcStatus(polls.first_status),
            vendor_syndrome: Some(polls.first_vendor_err),
            side: [Side::Send, Side::Recv]
                .get(polls.first_side as usize)
                .copied(),
        });
    }

    /// A probe on a CQ that both sides share cannot see which side an error is of. This shares such
    /// errors out, as far as the receive ring and the CQ's entries tell.
    fn add_polls(&self, basis: &Basis, counts: &mut Counts, slot: &Slot, recv_tail: Option<u32>) {
        let polls = &slot.polls;
        let mut errors = [polls.errors[SEND_SIDE], polls.errors[RECV_SIDE]];
        // Each receive that completes moves that ring's tail, so the tail tells how many were errors.
        let mut failed_receives = recv_tail.map(|tail| {
            let completed = tail.wrapping_sub(basis.ring.first_recv_tail);
            let failed = completed.wrapping_sub(polls.received as u32);
            failed.cast_signed().max(0).cast_unsigned()
        });
        let statuses = (0..).map(WcStatus).zip(polls.errors[EITHER_SIDE]);
        for (status, count) in statuses.filter(|(status, _)| *status != WcStatus::FLUSHED) {
            let side = match self.failed_side {
                Some((known, side)) if known == status => side,
                _ if RECEIVE_ERRORS.contains(&status) && failed_receives != Some(0) => Side::Recv,
                _ => Side::Send,
            };
            errors[side as usize][status.0 as usize] += count;
            if side == Side::Recv {
                failed_receives = failed_receives.map(|left| left.saturating_sub(count));
            }
        }
        let flushed = WcStatus::FLUSHED.0 as usize;
        let flushes = polls.errors[EITHER_SIDE][flushed];
        match failed_receives.map(|left| left.min(flushes)) {
            Some(receives) => {
                errors[RECV_SIDE][flushed] += receives;
                errors[SEND_SIDE][flushed] += flushes - receives;
            }
            None => counts.errors_of_unknown_side += u64::from(flushes),
        }
        add_completions(&mut counts.send.completions, polls.sent, &errors[SEND_SIDE]);
        add_completions(&mut counts.recv, polls.received, &errors[RECV_SIDE]);
    }
}

/// Returns where the rings stand now, or where they stood when the slot ended.
fn last_position(basis: &Basis, slot: &Slot) -> Position {
    let has_recv_tail = slot.posts.recv_tail_offset != ABSENT;
    match basis.ring.last {
        Some(now) if slot.end == LIVE => Position {
            head: now.head,
            // With an SRQ the tail stands still, and rightly: such receives are not flushed.
            recv_tail: now.recv_tail.or(has_recv_tail.then_some(0)),
        },
        _ => Position {
            head: slot.last_head,
            recv_tail: has_recv_tail.then_some(slot.last_recv_tail),
        },
    }
}

/// Returns how many of the requests that were offered the driver has accepted.
fn accepted_posts(basis: &Basis, slot: &Slot, head: u32) -> u64 {
    let offered = slot.posts.offered;
    if !basis.countable.by_head || offered == 0 {
        return offered.saturating_sub(slot.posts.refused);
    }
    // The head has the truth, and the count of offers has the bits above the head's 32.
    let not_accepted = (offered as u32).wrapping_sub(head.wrapping_sub(slot.first_head));
    offered.saturating_add_signed(-i64::from(not_accepted.cast_signed()))
}

fn add_posts(basis: &Basis, counts: &mut Counts, slot: &Slot, head: u32) {
    let posts = &slot.posts;
    let send = &mut counts.send;
    let posted = accepted_posts(basis, slot, head);
    let are_errors_inferred = !basis.countable.exact_errors;
    // A refusal is inferred before the driver takes its lock, and room may have come since.
    let are_refusals_refuted = are_errors_inferred && posted >= posts.offered;
    let mut signaled = posts.offered_signaled;
    let mut failed_calls = 0;
    if !are_refusals_refuted {
        signaled = signaled.saturating_sub(posts.refused_signaled);
        failed_calls = posts.failed_calls;
        for entry in &posts.errnos {
            add_named(
                &mut send.post_errnos,
                || errno_name(entry.errno as i32),
                entry.calls,
            );
        }
    }
    // The driver of a dead card refuses posts before it looks at the ring.
    if basis.is_card_dead && are_errors_inferred {
        let unexplained = posts
            .offered
            .saturating_sub(posted.saturating_add(posts.refused));
        add_named(&mut send.post_errnos, || errno_name(libc::EIO), unexplained);
        failed_calls += unexplained;
    }
    if slot.signal_all != 0 {
        signaled = posted;
    }
    add(&mut send.posted, posted);
    add(&mut send.signaled, signaled.min(posted));
    add(&mut send.post_errors, failed_calls);
    send.post_errors_inferred = Some(are_errors_inferred);
}

/// Adds to a count, which is then known even if it was not before.
fn add(total: &mut Option<u64>, amount: u64) {
    *total = Some(total.unwrap_or(0) + amount);
}

fn add_named(table: &mut BTreeMap<String, u64>, name: impl FnOnce() -> String, amount: u64) {
    if amount != 0 {
        *table.entry(name()).or_default() += amount;
    }
}

fn add_completions(side: &mut Completions, succeeded: u64, errors: &[u32]) {
    let failed = errors.iter().copied().map(u64::from).sum();
    add(&mut side.completed, succeeded + failed);
    add(&mut side.completion_errors, failed);
    for (status, &amount) in (0..).map(WcStatus).zip(errors) {
        add_named(&mut side.error_statuses, || status.name(), amount.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sampler::counts::Countable;

    /// The counts of a QP at rest, whose empty ring has taken `posted` requests. The probes saw
    /// `offered` signaled ones, and `sent` completions.
    fn at_rest(posted: u32, offered: u64, sent: u64) -> [Option<u64>; 3] {
        let mut queue = Basis {
            countable: Countable {
                by_head: true,
                posts: true,
                polls: true,
                ..Countable::default()
            },
            ..Basis::default()
        };
        queue.ring.last = Some(Position {
            head: posted,
            recv_tail: None,
        });
        queue.ring.posted = posted.into();
        queue.ring.is_empty = true;
        let mut slot: Slot = bytemuck::Zeroable::zeroed();
        (slot.posts.offered, slot.posts.offered_signaled) = (offered, offered);
        slot.polls.sent = sent;
        let mut slots = SlotCounts::default();
        slots.counts = slots.total(&queue, &slot);
        slots.compare_with_rings(&queue, &slot);
        assert!(
            slots.inexact == Inexact::default(),
            "one look proves nothing"
        );
        slots.confirm_suspicions();
        slots.inexact.erase_from(&mut slots.counts);
        let send = slots.counts.send;
        [send.signaled, send.post_errors, send.completions.completed]
    }

    #[test]
    fn a_count_that_the_ring_refutes_is_unknown() {
        assert_eq!(at_rest(9, 9, 9), [Some(9), Some(0), Some(9)]);
        assert_eq!(at_rest(9, 8, 9), [None, Some(0), Some(9)], "a missed post");
        assert_eq!(at_rest(9, 9, 8), [Some(9), Some(0), None], "a missed poll");
        assert_eq!(at_rest(8, 9, 8), [None, None, Some(8)], "an unseen refusal");
    }
}
