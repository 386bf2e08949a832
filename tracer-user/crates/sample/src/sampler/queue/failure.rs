//! Follows the error that a queue has met, from its CQs and from the probes.

use qptrace_trace::{Failure, QpState, Side, WcStatus};

use super::Queue;
use crate::sampler::cqs::{Cqs, Latest};

impl Queue {
    /// Brings `failure` up to date with this pass.
    pub(super) fn follow_failure(&mut self, cqs: &mut Cqs) {
        if let Ok(ring) = &self.ring {
            let Some(reading) = ring.reading else {
                return;
            };
            // A failed QP flushes its receives, and a failed send has moved the head.
            let has_receives = ring.receives() > Some(0) && reading.qp_state != Some(QpState::Err);
            let is_unused =
                reading.ring.head == 0 && reading.recv.is_none_or(|(head, _)| head == 0);
            self.follow_completions(cqs, has_receives || is_unused);
        }
        if let Some(failure) = self.counter.take_failure() {
            self.note_failure(failure);
        }
    }

    /// `looks_sound` says that the rings are not those of a QP that has failed.
    fn follow_completions(&mut self, cqs: &mut Cqs, looks_sound: bool) {
        let resets_before = self.last_sample.as_ref().map(|sample| sample.resets);
        let has_restarted = resets_before.is_some_and(|resets| resets != self.counter.resets());
        let was_flushed = self
            .failure
            .is_some_and(|failure| failure.status == WcStatus::FLUSHED);
        if has_restarted || (was_flushed && looks_sound) {
            self.failure = None;
        }
        // An error may be left from before a reset, or from an earlier QP with this number.
        let are_errors_stale = has_restarted || (self.last_sample.is_none() && looks_sound);
        let keys = self.cqs();
        for side in [Side::Send, Side::Recv] {
            match cqs.latest(keys[side as usize], self.info.lqpn, side) {
                Some(Latest::Succeeded) => {
                    self.failure.take_if(|failure| failure.side == Some(side));
                }
                Some(Latest::Failed(failure)) if !are_errors_stale => {
                    self.counter.note_side(&failure);
                    self.note_failure(failure);
                }
                Some(Latest::Failed(_)) | None => {}
            }
        }
    }

    /// The first cause stays. Only a flush gives way to it, or the same error with no known side.
    pub(super) fn note_failure(&mut self, failure: Failure) {
        let tells_less = |known: Failure| {
            known.status == WcStatus::FLUSHED
                || (known.status == failure.status && known.side.is_none())
        };
        if self.failure.is_none_or(tells_less) {
            self.failure = Some(failure);
        }
    }
}
