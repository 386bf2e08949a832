//! What can be said of a queue now: its status, and whether the samples show enough to judge it.

use std::time::Duration;

use qptrace_trace::{BootTime, Mode, QpState, Settings};

use super::Queue;
use crate::finding::QueueStatus;

/// How much the samples show of whether a queue works.
#[derive(Clone, Copy, PartialEq)]
enum Sight<'a> {
    /// The queue was read. Nothing is owed to it, or it was seen to move.
    Seen,
    Stalled,
    NotSampled,
    Unreadable(&'a str),
    /// The queue is in a dump, and has work that may be a moment old or an hour.
    UndatedWork,
    ProcessHasNotPolled,
    NotSeenToMove,
}

impl Queue {
    pub fn status(&self, now: BootTime, settings: &Settings) -> QueueStatus {
        if self.is_closed() {
            return QueueStatus::Closed;
        }
        let sight = self.sight(now, settings.mode());
        if sight == Sight::Stalled {
            return QueueStatus::Stalled;
        }
        if self.error.is_open() || matches!(self.sample.qp_state, Some(QpState::Err | QpState::Sqe))
        {
            return QueueStatus::Error;
        }
        let is_recent = |at: BootTime| now.since(at) <= settings.stall_after();
        let is_working = self.last_activity.is_some_and(is_recent)
            || self
                .waits()
                .earliest()
                .is_some_and(|since| is_recent(since.t));
        match sight {
            Sight::UndatedWork => QueueStatus::Outstanding,
            Sight::Seen if is_working => QueueStatus::Active,
            Sight::Seen if self.unconfirmed() > 0 => QueueStatus::Unconfirmed,
            Sight::Seen => QueueStatus::Idle,
            _ => QueueStatus::Unobserved,
        }
    }

    /// A sentence for the user. `None` if the queue could be judged.
    pub fn why_unobserved(&self, now: BootTime, settings: &Settings) -> Option<&str> {
        match self.sight(now, settings.mode()) {
            Sight::Seen | Sight::Stalled => None,
            Sight::NotSampled => Some("the trace has no sample of it"),
            Sight::Unreadable(reason) => Some(reason),
            Sight::UndatedWork => Some(
                "work was outstanding, and the dump does not show for how long; a busy queue looks the same",
            ),
            Sight::ProcessHasNotPolled => Some(
                "its process has not taken a completion since we could first look; \
                 it is hung or computing, and only a watch of 30 times --stall-after tells which",
            ),
            Sight::NotSeenToMove => {
                Some("it has not moved since we could first look, which is not yet --stall-after")
            }
        }
    }

    fn sight(&self, now: BootTime, mode: Mode) -> Sight<'_> {
        if self.is_closed() {
            return Sight::Seen;
        }
        if self.is_stalled() {
            return Sight::Stalled;
        }
        if !self.is_sampled {
            return Sight::NotSampled;
        }
        if let Some(reason) = &self.sample.unobserved
            && (mode.is_dump() || self.is_unreadable_for_long(now))
        {
            return Sight::Unreadable(reason);
        }
        if mode.is_dump() && self.has_work() {
            return Sight::UndatedWork;
        }
        let waits = self.waits();
        // A process need not collect the flushes of a QP that it is done with.
        let is_unpolled = self.sample.qp_state != Some(QpState::Err)
            && waits
                .completions(&self.sample)
                .any(|(_, since)| since.is_lower_bound);
        if is_unpolled && self.info.user {
            return Sight::ProcessHasNotPolled;
        }
        if is_unpolled || waits.ring.is_some_and(|since| since.is_lower_bound) {
            return Sight::NotSeenToMove;
        }
        Sight::Seen
    }

    /// One failed read does not count, since the queue may have been destroyed just then.
    fn is_unreadable_for_long(&self, now: BootTime) -> bool {
        self.unreadable
            .as_deref()
            .is_some_and(|spell| spell.first_failed < now || !self.was_ever_read)
    }

    /// True if the ring is due to move, or a completion waits that an interrupt should announce.
    fn has_work(&self) -> bool {
        let mut cqs = self.sample.send_cq.iter().chain(&self.sample.recv_cq);
        self.waits().ring.is_some() || cqs.any(|cq| cq.waiting_for_queue > 0 && !cq.polled_directly)
    }

    /// For how long the queue has been owed progress, if time may yet make a stall of that.
    pub(crate) fn undecided_for(&self, now: BootTime) -> Option<Duration> {
        if self.is_closed() || self.is_stalled() {
            return None;
        }
        Some(now.since(self.waits().owed_since(&self.sample)?))
    }

    /// The longest time for which the ring was seen to be due to move without moving. A wait that
    /// began and ended between two samples counts as none. `None` if the ring was never read.
    pub fn longest_wait(&self, now: BootTime) -> Option<Duration> {
        if !self.was_ever_read {
            return None;
        }
        let present = match self.waits().ring {
            Some(since) => now.since(self.dated(since).t),
            None => Duration::ZERO,
        };
        Some(present.max(self.longest_ended_wait))
    }
}
