//! Turns a queue's slots and its ring into the counts that are reported.

use std::collections::BTreeMap;

use tracer_common::{ABSENT, DESTROYED, EITHER_SIDE, LIVE, RECV_SIDE, SEND_SIDE, Slot};

use crate::probes::{Probes, SlotTable};
use crate::rdma::hooks::Role;
use crate::rdma::ib_core::Device;
use crate::rdma::{Driver, Outstanding, RingReading};
use crate::trace::{BootTime, Completions, Counts, Failure, Side, WcStatus, errno_name};

/// The two errors that an incoming message causes.
const RECEIVE_ERRORS: [WcStatus; 2] = [WcStatus(1), WcStatus(8)];

/// What can be counted for a queue.
#[derive(Clone, Copy, Default)]
pub struct Countable {
    /// The ring's head counts accepted requests, and runs free.
    by_head: bool,
    posts: bool,
    polls: bool,
    exact_errors: bool,
    /// A netdev queue: what was sent and is no longer in the ring has completed.
    packets: bool,
}

impl Countable {
    pub fn qp(device: &Device, driver: &dyn Driver, probes: Option<&Probes>) -> Self {
        let has =
            |role| probes.is_some_and(|probes| probes.has(device.module.unwrap_or_default(), role));
        let by_head = driver.ring_offsets().capacity != ABSENT;
        Self {
            by_head,
            posts: has(|role| matches!(role, Role::Post)),
            polls: has(|role| matches!(role, Role::Poll)),
            exact_errors: !by_head || probes.is_some_and(|probes| probes.exact_errors),
            packets: false,
        }
    }

    /// A driver with no reader has only its probes.
    pub fn generic(device: &Device, probes: Option<&Probes>) -> Option<Self> {
        probes?.hooked(device.address).map(|_| Self {
            posts: true,
            polls: true,
            exact_errors: true,
            ..Self::default()
        })
    }

    pub fn packets(has_probe: bool) -> Self {
        Self {
            packets: has_probe,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Counter {
    countable: Countable,
    /// The index of the slot that the probes count in.
    pub slot: Option<usize>,
    activity: u64,
    /// What its earlier slots held, and the last of those.
    absorbed: Option<Box<(Counts, Slot)>>,
    counts: Counts,
    is_current: bool,
    is_card_dead: bool,
    reading: Option<RingReading>,
    predates_us: bool,
    posted_by_head: u64,
    resets: u32,
    /// The receive ring's tail when counting began.
    first_recv_tail: u32,
    /// Packets in the ring at the first look, and now.
    packets_in_ring: (u32, u32),
    failure: Option<Failure>,
    has_told_failure: bool,
    failed_side: Option<(WcStatus, Side)>,
}

impl Counter {
    pub fn new(countable: Countable, predates_us: bool) -> Self {
        Self {
            countable,
            predates_us,
            ..Self::default()
        }
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    pub fn note_dead_card(&mut self) {
        self.is_current &= std::mem::replace(&mut self.is_card_dead, true);
    }

    pub fn resets(&self) -> u32 {
        self.resets
    }

    /// The first error that a probe saw, once.
    pub fn take_failure(&mut self) -> Option<Failure> {
        self.failure.take()
    }

    /// The CQ showed whose an error was, which a probe on a shared CQ cannot see.
    pub fn note_side(&mut self, failure: &Failure) {
        if failure.status != WcStatus::FLUSHED {
            self.failed_side = failure.side.map(|side| (failure.status, side));
            self.is_current = false;
        }
    }

    pub fn note_ring(&mut self, reading: &RingReading, outstanding: Option<Outstanding>) {
        let before = self.reading.replace(*reading);
        let requests =
            outstanding.map_or(self.packets_in_ring.1, |outstanding| outstanding.requests);
        self.is_current &= before == self.reading && requests == self.packets_in_ring.1;
        self.packets_in_ring.1 = requests;
        let head = reading.ring.head;
        let advance = before.map(|before| head.wrapping_sub(before.ring.head));
        let went_back =
            self.countable.by_head && advance.is_some_and(|advance| advance.cast_signed() < 0);
        self.resets += u32::from(went_back || reading.restarted);
        self.posted_by_head += u64::from(match advance {
            None if self.predates_us => {
                self.packets_in_ring.0 = requests;
                self.first_recv_tail = reading.recv.map_or(0, |(_, tail)| tail);
                0
            }
            Some(advance) if !went_back => advance,
            _ => head,
        });
    }

    /// Takes over the counts of a slot that is about to be released.
    pub fn absorb(&mut self, slot: &Slot, was_reset: bool) {
        self.note_failure(slot);
        let mut counts = self.absorbed_counts();
        self.add(&mut counts, slot);
        self.absorbed = Some(Box::new((counts, *slot)));
        self.resets += u32::from(was_reset);
        (self.slot, self.is_current, self.has_told_failure) = (None, false, false);
        (self.first_recv_tail, self.predates_us) = (0, false);
    }

    fn absorbed_counts(&self) -> Counts {
        let absorbed = self.absorbed.as_deref();
        absorbed.map(|own| own.0.clone()).unwrap_or_default()
    }

    pub fn destroyed_at(&self) -> Option<BootTime> {
        let (_, slot) = &**self.absorbed.as_ref()?;
        (slot.end == DESTROYED).then_some(BootTime(slot.end_ns))
    }

    /// For its history, which a driver with no reader does not have.
    pub fn latest_slot(&self, slots: Option<&SlotTable>) -> Option<Slot> {
        let live = slots.zip(self.slot).map(|(slots, index)| slots.read(index));
        let slot = live.or(self.absorbed.as_ref().map(|absorbed| absorbed.1));
        slot.filter(|slot| slot.posts.head_offset != ABSENT)
    }

    /// Tells whether anything may have changed since the last time.
    pub fn update(&mut self, slots: Option<&SlotTable>) -> bool {
        let slot = slots.zip(self.slot);
        let activity = slot.map_or(0, |(slots, index)| slots.activity(index));
        if std::mem::replace(&mut self.is_current, true) && activity == self.activity {
            return false;
        }
        self.activity = activity;
        if slot.is_none()
            && !(self.countable.posts || self.countable.polls || self.countable.packets)
        {
            return true;
        }
        let mut counts = self.absorbed_counts();
        let slot = slot.map_or(bytemuck::Zeroable::zeroed(), |(slots, index)| {
            slots.read(index)
        });
        self.note_failure(&slot);
        self.add(&mut counts, &slot);
        let send = &mut counts.send;
        // Also for the queues that mlx5 posts to behind the verbs' back.
        if self.countable.by_head && send.posted == Some(0) {
            send.posted = Some(self.posted_by_head);
        }
        if self.countable.packets {
            let (at_first, now) = self.packets_in_ring;
            let entered = send.posted.unwrap_or(0) + u64::from(at_first);
            send.completions.completed = Some(entered.saturating_sub(now.into()));
        }
        self.counts = counts;
        true
    }

    fn note_failure(&mut self, slot: &Slot) {
        let polls = &slot.polls;
        if polls.first_status != 0 && !std::mem::replace(&mut self.has_told_failure, true) {
            self.failure = Some(Failure {
                status: WcStatus(polls.first_status),
                vendor_syndrome: Some(polls.first_vendor_err),
                side: [Side::Send, Side::Recv]
                    .get(polls.first_side as usize)
                    .copied(),
            });
        }
    }

    fn add(&self, counts: &mut Counts, slot: &Slot) {
        let has_recv_tail = slot.posts.recv_tail_offset != ABSENT;
        let (head, recv_tail) = match self.reading.filter(|_| slot.end == LIVE) {
            // With an SRQ the tail stands still, and rightly: such receives are not flushed.
            Some(RingReading { ring, recv, .. }) => {
                let tail = recv.map(|(_, tail)| tail);
                (ring.head, tail.or(has_recv_tail.then_some(0)))
            }
            None => (slot.last_head, has_recv_tail.then_some(slot.last_recv_tail)),
        };
        if self.countable.packets {
            bump(&mut counts.send.posted, slot.posts.offered);
        }
        if self.countable.posts {
            self.add_posts(counts, slot, head);
        }
        if self.countable.polls {
            self.add_polls(counts, slot, recv_tail);
        }
    }

    fn add_posts(&self, counts: &mut Counts, slot: &Slot, head: u32) {
        let (posts, send) = (&slot.posts, &mut counts.send);
        let posted = if self.countable.by_head && posts.offered != 0 {
            // The head has the truth, and the count of offers has the bits above its 32.
            let short = (posts.offered as u32).wrapping_sub(head.wrapping_sub(slot.first_head));
            posts
                .offered
                .saturating_add_signed(-i64::from(short.cast_signed()))
        } else {
            posts.offered.saturating_sub(posts.refused)
        };
        // A refusal is inferred before the driver takes its lock, and room may have come since.
        let is_refuted = !self.countable.exact_errors && posted >= posts.offered;
        let (refused_signaled, failed_calls) = match is_refuted {
            true => (0, 0),
            false => (posts.refused_signaled, posts.failed_calls),
        };
        let signaled = match slot.signal_all {
            0 => posts
                .offered_signaled
                .saturating_sub(refused_signaled)
                .min(posted),
            _ => posted,
        };
        bump(&mut send.posted, posted);
        bump(&mut send.signaled, signaled);
        // The driver of a dead card refuses them before it looks at the ring.
        let unexplained = posts
            .offered
            .saturating_sub(posted.saturating_add(posts.refused));
        let by_dead_card =
            unexplained * u64::from(self.is_card_dead && !self.countable.exact_errors);
        count(
            &mut send.post_errnos,
            || errno_name(libc::EIO),
            by_dead_card,
        );
        bump(&mut send.post_errors, failed_calls + by_dead_card);
        send.post_errors_inferred = Some(!self.countable.exact_errors);
        for entry in posts.errnos.iter().filter(|_| !is_refuted) {
            count(
                &mut send.post_errnos,
                || errno_name(entry.errno as i32),
                entry.calls,
            );
        }
    }

    fn add_polls(&self, counts: &mut Counts, slot: &Slot, recv_tail: Option<u32>) {
        let polls = &slot.polls;
        let mut errors = [polls.errors[SEND_SIDE], polls.errors[RECV_SIDE]];
        // Each receive that completes moves that ring's tail, so it tells how many were errors.
        let received = recv_tail.map(|tail| tail.wrapping_sub(self.first_recv_tail));
        let mut failed_receives = received.map(|all| {
            all.wrapping_sub(polls.received as u32)
                .cast_signed()
                .max(0)
                .cast_unsigned()
        });
        let statuses = (0..).map(WcStatus).zip(polls.errors[EITHER_SIDE]);
        for (status, either) in statuses.filter(|(status, _)| *status != WcStatus::FLUSHED) {
            let side = match self.failed_side {
                Some((known, side)) if known == status => side,
                _ if RECEIVE_ERRORS.contains(&status) && failed_receives != Some(0) => Side::Recv,
                _ => Side::Send,
            };
            errors[side as usize][status.0 as usize] += either;
            failed_receives = failed_receives.map(|left| left.saturating_sub(either * side as u32));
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

fn bump(total: &mut Option<u64>, amount: u64) {
    *total = Some(total.unwrap_or(0) + amount);
}

fn count(table: &mut BTreeMap<String, u64>, name: impl FnOnce() -> String, amount: u64) {
    if amount != 0 {
        *table.entry(name()).or_default() += amount;
    }
}

fn add_completions(side: &mut Completions, succeeded: u64, errors: &[u32]) {
    let failed = errors.iter().copied().map(u64::from).sum();
    bump(&mut side.completed, succeeded + failed);
    bump(&mut side.completion_errors, failed);
    for (status, &amount) in (0..).map(WcStatus).zip(errors) {
        count(&mut side.error_statuses, || status.name(), amount.into());
    }
}
