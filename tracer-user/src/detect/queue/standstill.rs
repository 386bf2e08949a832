//! A process's queue whose last requests asked for no completion. Host memory shows them the same
//! whether they are stuck or done, so only the adapter's context of the QP can tell.

use super::Queue;
use crate::detect::findings::Findings;
use crate::detect::progress::{Since, Stall};
use crate::detect::{Outcome, Verdict};
use crate::trace::{BootTime, QpContext, QpState, QpType, Ring, Settings};

/// Answers that tell nothing come twice as far apart each time, and end after this many.
const MOST_READINGS: u32 = 6;
/// A question that got no answer is put again after this many times `--stall-after`, then twice that.
const REST_AFTER_REFUSAL: u32 = 16;

#[derive(Clone, Copy, Default, PartialEq)]
enum Told {
    #[default]
    Nothing,
    Done,
    Stuck(QpContext),
}

#[derive(Default)]
pub struct Standstill {
    /// The ring's head, tail and progress.
    position: Option<(u32, u32, Option<u32>)>,
    /// Its unconfirmed requests have stood since.
    since: Option<Since>,
    told: Told,
    /// How many answers this standstill has had, and the last with the time of its question.
    readings: u32,
    last: Option<(BootTime, QpContext)>,
    refusals: u32,
    not_before: BootTime,
    was_asked: bool,
}

/// How many of the ring's blocks the adapter has not worked through. What its counters mean is
/// not documented, so they count only if they fit the ring.
fn unsent_blocks(context: &QpContext, ring: &Ring) -> Option<u32> {
    let (hw, sw) = (context.hw_sq_counter, context.sw_sq_counter);
    let unsent = u32::from((ring.head as u16).wrapping_sub(hw));
    let knows_head = sw == ring.head as u16 && unsent <= ring.capacity;
    let missed_doorbell = sw == hw && hw != 0 && unsent < ring.capacity;
    (knows_head || missed_doorbell).then_some(unsent)
}

impl Standstill {
    /// A gap in the PSNs may only be packets that asked for no acknowledgement, so it takes a retry.
    fn weigh(&self, now: QpContext, ring: &Ring, is_reliable: bool) -> Told {
        let unacknowledged = now.unacknowledged_packets() * u32::from(is_reliable);
        let Some(unsent) = unsent_blocks(&now, ring).filter(|_| now.qp_state == Some(QpState::Rts))
        else {
            return Told::Nothing;
        };
        let place = |context: QpContext| (context.hw_sq_counter, context.last_acked_psn);
        let retries = |context: QpContext| (context.cur_retry_count, context.cur_rnr_retry);
        let was_stuck = matches!(self.told, Told::Stuck(_));
        match self.last {
            _ if (unsent, unacknowledged) == (0, 0) => Told::Done,
            Some((_, last)) if place(last) != place(now) => Told::Nothing,
            Some((_, last)) if was_stuck || unsent > 0 || retries(last) != retries(now) => {
                Told::Stuck(now)
            }
            _ => Told::Nothing,
        }
    }
}

impl Queue {
    /// Requests that neither a completion nor the adapter has confirmed.
    pub fn unconfirmed(&self) -> u32 {
        let is_told = (self.standstill.as_ref()).is_some_and(|own| own.told != Told::Nothing);
        self.sample.unconfirmed * u32::from(!is_told && !self.is_closed)
    }

    pub(in crate::detect) fn stuck_context(&self) -> Option<QpContext> {
        match self.standstill.as_ref()?.told {
            Told::Stuck(context) => Some(context),
            _ => None,
        }
    }

    /// A ring that the adapter says is stuck has no completions, whatever the ring alone would give.
    pub(super) fn as_adapter_tells(&self, stall: Stall) -> Stall {
        let verdict = self
            .stuck_context()
            .map_or(stall.verdict, |_| Verdict::NoCompletions);
        Stall { verdict, ..stall }
    }

    /// Follows a sample. Tells whether the ring has moved since the one before.
    pub(in crate::detect) fn follow_standstill(
        &mut self,
        now: Since,
        findings: &mut Findings,
    ) -> bool {
        let (sample, own) = (&self.sample, self.standstill.get_or_insert_default());
        let Some(ring) = sample.ring else {
            return false;
        };
        let position = (ring.head, ring.tail, sample.progress);
        let before = own.position.replace(position);
        let has_advanced = before
            .is_none_or(|(_, tail, progress)| (tail, progress) != (ring.tail, sample.progress));
        let was_stuck = matches!(own.told, Told::Stuck(_)) && !has_advanced;
        if was_stuck && sample.unconfirmed > 0 {
            self.progress.ring = own.since;
        } else if before != Some(position) || (sample.unconfirmed > 0) != own.since.is_some() {
            own.since = (sample.unconfirmed > 0).then_some(now);
            (own.told, own.readings, own.last) = (Told::Nothing, 0, None);
            if was_stuck && self.progress.ring.is_none() {
                self.end_stall(Outcome::Flushed, now.t, findings);
            }
        }
        before.is_some_and(|before| before != position)
    }

    /// The answer to a question that was put at `asked`.
    pub(in crate::detect) fn take_context(
        &mut self,
        (asked, context): (BootTime, Option<QpContext>),
        (now, settings): (BootTime, &Settings),
        findings: &mut Findings,
    ) {
        let own = self.standstill.get_or_insert_default();
        own.was_asked = true;
        let Some(context) = context else {
            let rest = REST_AFTER_REFUSAL << own.refusals.min(8);
            own.not_before = asked + settings.stall_after().saturating_mul(rest);
            return own.refusals = own.refusals.saturating_add(1);
        };
        own.refusals = 0;
        let since = own.since.filter(|since| since.t <= asked);
        let Some((since, ring)) = since.zip(self.sample.ring) else {
            return;
        };
        let was_stuck = matches!(own.told, Told::Stuck(_));
        own.told = match own.weigh(context, &ring, self.info.may_retry()) {
            // It may yet be done in time, and the ring would not show that.
            Told::Stuck(_) if asked.since(since.t) < settings.stall_after() => Told::Nothing,
            told => told,
        };
        (own.readings, own.last) = (own.readings.saturating_add(1), Some((asked, context)));
        if matches!(own.told, Told::Stuck(_)) {
            self.progress.ring = Some(since);
        } else if was_stuck {
            own.since = Some(Since {
                t: asked,
                is_lower_bound: false,
            });
            (own.readings, self.progress.ring) = (1, None);
            let outcome = match context.qp_state {
                Some(QpState::Rts) => Outcome::Recovered,
                _ => Outcome::Flushed,
            };
            self.end_stall(outcome, now, findings);
        }
    }

    pub(in crate::detect) fn lacks_far_end(&self) -> bool {
        let is_unconnected = matches!(self.sample.qp_state, Some(QpState::Reset | QpState::Init))
            && self.sample.ring.is_none_or(|ring| ring.head == 0);
        matches!(self.info.qp_type, Some(QpType::RC | QpType::UC))
            && self.info.rqpn.is_none()
            && !is_unconnected
    }

    /// When to ask the adapter about it, and whether a scan must wait for the answer.
    pub(in crate::detect) fn next_question(&self, settings: &Settings) -> Option<(BootTime, bool)> {
        // The kernel can ask only about a QP that it knows, and by its port.
        let is_known = self.info.qp_type.and(self.info.port).is_some() && !self.is_closed;
        let own = self.standstill.as_ref().filter(|_| is_known)?;
        if !own.was_asked && self.lacks_far_end() {
            return Some((BootTime::default(), true));
        }
        let (since, period) = (own.since?, settings.stall_after());
        let due = match (own.told, own.last) {
            (Told::Done, _) => return None,
            (Told::Stuck(_), Some((last, _))) => last + period,
            _ if own.readings >= MOST_READINGS => return None,
            (_, Some((last, _))) => {
                let age = period.saturating_mul(1 << own.readings.saturating_sub(1));
                (since.t + age).max(last + period / 2)
            }
            (_, None) => since.t + period / 4,
        };
        let is_awaited = since.is_lower_bound && own.readings < 2 && own.refusals == 0;
        Some((due.max(own.not_before), is_awaited))
    }
}
