//! Moves the queues on to a layout that was revised.

use super::Pass;
use super::interfaces::Interfaces;
use super::queue::{Queue, Source};
use super::ring::SampledRing;
use super::table::QueueTable;
use crate::drivers::Revision;
use crate::rdma::ib_core::Qp;

/// Lets go of the queues that were read wrongly, or can now be read, so that the next listing
/// opens them anew. All others keep their counts and their clocks.
pub fn qps(table: &mut QueueTable, pass: &Pass, revision: &Revision) {
    let driver_of = |qp: &Qp| {
        let device = pass.device_at(qp.identity.device)?;
        pass.readers.driver(device.module).ok()
    };
    let stale = table.queues.values().filter(|queue| {
        let unread = (queue.source.qp()).filter(|qp| queue.ring.is_err() && !qp.user);
        !revision.is_only_netdev_indexes || unread.and_then(driver_of).is_some()
    });
    for address in stale.map(|queue| queue.address).collect::<Vec<_>>() {
        table.reopen(address);
    }
    // No probe counts for a user QP, so one that can now be read goes on as the same queue.
    for queue in table.queues.values_mut() {
        if let (Source::Qp(qp, _), Err(_)) = (&mut queue.source, &queue.ring)
            && let Some((core, driver)) = pass.core().zip(driver_of(qp))
            && let Ok(ring) = SampledRing::of_qp(pass.memory, core, driver, qp, &mut table.cqs)
        {
            *queue.ring_to_change() = Ok(ring);
        }
    }
}

pub fn netdev_queues(table: &mut QueueTable, pass: &Pass, interfaces: &Interfaces) {
    for interface in &interfaces.all {
        let Ok(Some((_, driver))) = interface.netdev_driver(pass) else {
            continue;
        };
        let open = driver.send_queues(pass.memory, &interface.netdev, interface.ulp.is_some());
        for open in open.into_iter().flatten() {
            if let Some(Ok(ring)) = table
                .queues
                .get_mut(&open.address)
                .map(Queue::ring_to_change)
            {
                ring.read_with(driver, open);
            }
        }
    }
}
