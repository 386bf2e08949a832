//! What the detector wants a second look at. The answers come back as records.

use std::collections::BTreeSet;
use std::time::Duration;

use super::progress::Since;
use super::{Detector, Queue};
use crate::trace::QueueId;

impl Detector {
    /// Early enough that the answer is there when the verdict is due. A scan has no time to wait
    /// and see whether what it finds standing moves by itself.
    fn is_worth_asking(&self, since: Since, after: Duration) -> bool {
        let interval = self.header.settings.interval();
        let after = if since.is_lower_bound {
            interval.min(after)
        } else {
            after
        };
        self.now().since(since.t) >= after
    }

    fn standing(&self) -> impl Iterator<Item = (&Queue, Since)> {
        let half = self.header.settings.stall_after() / 2;
        let least = half.min(self.header.settings.interval());
        let suspects = self.suspects_for(least).into_iter();
        let queues = suspects.filter_map(|id| self.queues.get(&id));
        let clocks = queues.filter_map(|queue| Some((queue, queue.progress.ring?)));
        clocks.filter(move |(_, since)| self.is_worth_asking(*since, half))
    }

    /// The ports whose readings a finding lacks, or is about to.
    pub fn ports_of_interest(&self) -> BTreeSet<(&str, u32)> {
        let (now, stall_after) = (self.now(), self.header.settings.stall_after());
        let empty = self
            .without_receives
            .iter()
            .filter_map(|id| self.queues.get(id));
        let empty = empty.filter_map(|queue| Some((queue, queue.no_receives.as_ref()?.0)));
        let empty = empty.filter(|(_, since)| self.is_worth_asking(*since, stall_after));
        let wanted = self.standing().chain(empty).filter_map(|(queue, since)| {
            let (device, number) = (queue.info.device.as_str(), queue.info.port_or_first());
            let port = self.adapters.get(device)?.ports.get(&number)?;
            let is_wanted = port.wants_readings(since.t, queue.info.may_retry().then_some(now));
            is_wanted.then_some((device, number))
        });
        wanted.collect()
    }

    /// The queues that have begun to stand, and whose oldest request is not yet known.
    pub fn take_queues_of_interest(&mut self) -> BTreeSet<QueueId> {
        let standing = self.standing();
        let new = standing.filter(|(queue, _)| !queue.was_asked_about);
        let ids: BTreeSet<_> = new.map(|(queue, _)| queue.id).collect();
        for id in &ids {
            if let Some(queue) = self.queues.get_mut(id) {
                queue.was_asked_about = true;
            }
        }
        ids
    }
}
