//! Matches the probes' slots to queues, and gives back those whose queue has ended.

use tracer_common::{DESTROYED, RESET, Slot};

use super::queue::Queue;
use super::tally::Counted;
use super::{Pass, Sampler};
use crate::collect::probes::{Probes, SlotHead};
use crate::drivers::ib_core::QpType;
use crate::target::KernelAddress;
use crate::trace::{BootTime, Qpn, QueueInfo, Record};

fn is_for(queue: &Queue, head: &SlotHead, slot: &Slot) -> bool {
    queue.address == head.queue && queue.info.lqpn.is_none_or(|number| number.0 == slot.number)
}

impl Sampler {
    /// Comes before the census, which cannot tell a queue from one made again at the same address
    /// and with the same number, and which must give a later QP a later generation.
    pub(super) fn settle_ended_slots(
        &mut self,
        pass: &Pass,
        probes: &Probes,
        records: &mut Vec<Record>,
    ) {
        let is_over = |head: &SlotHead| !head.linked || head.end == DESTROYED;
        let mut ended: Vec<_> = probes
            .slots
            .taken()
            .filter(is_over)
            .map(|head| (head, probes.slots.read(head.index)))
            .collect();
        ended.sort_by_key(|(_, slot)| slot.end_ns);
        let mut waiting_resets = Vec::new();
        for (head, slot) in ended {
            // It may still be on its way out, and is left to the census. Asked only now, since
            // the QP known at this address may be an earlier one that this loop has just ended.
            let is_known =
                self.queues.contains_key(&head.queue) || self.listings.contains_key(&head.queue);
            if head.linked && is_known {
                continue;
            }
            let is_ours = |queue: &Queue| {
                queue.tally.slot == Some(head.index)
                    || (is_for(queue, &head, &slot) && queue.first_seen <= BootTime(slot.end_ns))
            };
            match self
                .queues
                .get_mut(&head.queue)
                .filter(|queue| is_ours(queue))
            {
                Some(queue) => {
                    let goes_on = slot.end == RESET && queue.qp.is_some();
                    queue.tally.settle(&slot, goes_on);
                    if !goes_on {
                        self.depart(head.queue);
                    }
                }
                None if slot.end == DESTROYED => {
                    self.bury(pass, probes, &head, &slot, &mut waiting_resets, records)
                }
                // It was reset before we first saw it: the census is about to find it.
                None if slot.end == RESET && slot.device != 0 => waiting_resets.push((head, slot)),
                None => {}
            }
            probes.slots.release(head.index);
        }
        self.early_resets = waiting_resets;
    }

    pub(super) fn settle_linked_slots(
        &mut self,
        pass: &Pass,
        probes: &Probes,
        records: &mut Vec<Record>,
    ) {
        let mut early_resets = std::mem::take(&mut self.early_resets);
        early_resets.retain(|(head, slot)| {
            let queue = self
                .queues
                .get_mut(&head.queue)
                .filter(|queue| is_for(queue, head, slot));
            queue.map(|queue| queue.tally.settle(slot, false)).is_none()
        });
        for head in probes.slots.taken().filter(|head| head.linked) {
            if let Some(queue) = self.queues.get_mut(&head.queue) {
                probes.slots.set_muted(head.index, false);
                if probes.slots.is_shadowed(&head) {
                    probes.slots.release(head.index);
                } else {
                    queue.tally.slot = Some(head.index);
                }
            } else if self.listings.contains_key(&head.queue) {
                probes.slots.set_muted(head.index, true);
            } else if head.end == DESTROYED || self.departed.contains_key(&head.queue) {
                let slot = probes.slots.read(head.index);
                match self
                    .departed
                    .get_mut(&head.queue)
                    .into_iter()
                    .flatten()
                    .find(|queue| is_for(queue, &head, &slot))
                {
                    Some(queue) => queue.tally.settle(&slot, false),
                    None if head.end == DESTROYED => {
                        self.bury(pass, probes, &head, &slot, &mut early_resets, records)
                    }
                    // It belongs to a queue that has just taken the address.
                    None => continue,
                }
                probes.slots.release(head.index);
            } else if !self.selection.devices.is_empty() {
                let device = KernelAddress(probes.slots.read(head.index).device);
                let mut devices = pass.devices.into_iter().flatten();
                let is_left_out = devices.any(|known| {
                    known.address == device && !self.selection.has_device(&known.name)
                });
                probes.slots.set_muted(head.index, is_left_out);
            }
        }
    }

    /// States a QP that came and went between two passes.
    fn bury(
        &mut self,
        pass: &Pass,
        probes: &Probes,
        head: &SlotHead,
        slot: &Slot,
        resets: &mut Vec<(SlotHead, Slot)>,
        records: &mut Vec<Record>,
    ) {
        let earlier = resets.extract_if(.., |(reset, _)| reset.queue == head.queue);
        let slots: Vec<_> = earlier.map(|(_, slot)| slot).chain([*slot]).collect();
        let qp_type = QpType(slot.qp_type.into());
        let Some(device) = pass
            .devices
            .into_iter()
            .flatten()
            .find(|device| device.address.0 == slot.device)
        else {
            return;
        };
        let mut info = QueueInfo {
            device: device.name.clone(),
            lqpn: Some(Qpn(slot.number)),
            qp_type: Some(qp_type.name().to_owned()),
            ..QueueInfo::default()
        };
        let Some(driver) = pass
            .node
            .driver(device)
            .filter(|_| slot.muted == 0 && self.selection.has(&info))
        else {
            return;
        };
        info.generation =
            self.generations
                .next(&device.name, slot.number.into(), self.queues.len());
        let counted = Counted::qp(device, driver, Some(probes));
        let mut queue = Queue::new(self.new_id(), head.queue, info, pass.t, false, counted);
        slots
            .iter()
            .for_each(|slot| queue.tally.settle(slot, false));
        queue.state_info(pass.t, records);
        self.add_departed(queue);
    }
}
