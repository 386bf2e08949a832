//! Moves the queues on to a layout that was revised.

use super::Pass;
use super::interfaces::Interfaces;
use super::queue::{Queue, Source};
use super::ring::SampledRing;
use super::table::QueueTable;
use crate::drivers::Revision;
use crate::rdma::ib_core::Qp;

/// Lets go of the queues that were read wrongly, or that can now be read, so that the next listing
/// opens them anew. All other queues keep their counts and their clocks.
pub fn qps(table: &mut QueueTable, pass: &Pass, revision: &Revision) {
    let stale = table
        .queues
        .values()
        .filter(|queue| !revision.is_only_netdev_indexes || has_become_readable(pass, queue));
    let stale: Vec<_> = stale.map(|queue| queue.address).collect();
    for address in stale {
        table.reopen(address);
    }
    // No probe counts for a user QP, so a user QP that can now be read goes on as the same queue.
    for queue in table.queues.values_mut() {
        if queue.ring.is_err()
            && let Source::Qp(qp, _) = &mut queue.source
            && let Some(core) = pass.core()
            && let Some(driver) = pass.driver_at(qp.identity.device)
            && let Ok(ring) = SampledRing::of_qp(pass.memory, core, driver, qp, &mut table.cqs)
        {
            *queue.ring_to_change() = Ok(ring);
        }
    }
}

/// True for a kernel QP that has no ring, although its driver now has a reader.
fn has_become_readable(pass: &Pass, queue: &Queue) -> bool {
    let has_reader = |qp: &Qp| !qp.user && pass.driver_at(qp.identity.device).is_some();
    queue.ring.is_err() && queue.source.qp().is_some_and(has_reader)
}

/// Gives the netdev queues readers with the corrected offsets. They go on as the same queues.
pub fn netdev_queues(table: &mut QueueTable, pass: &Pass, interfaces: &Interfaces) {
    for interface in &interfaces.all {
        let Ok(Some((_, driver))) = interface.netdev_driver(pass) else {
            continue;
        };
        let is_offloaded = interface.ulp.is_some();
        let send_queues = driver.send_queues(pass.memory, &interface.netdev, is_offloaded);
        for send_queue in send_queues.unwrap_or_default() {
            if let Some(queue) = table.queues.get_mut(&send_queue.address)
                && let Ok(ring) = queue.ring_to_change()
            {
                ring.read_with(driver, send_queue);
            }
        }
    }
}
