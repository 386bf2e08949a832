//! Moves the queues on to a layout that was revised.

use super::Sampler;
use crate::collect::layouts::Revision;
use crate::collect::node::Node;
use crate::drivers::OpenedQp;
use crate::drivers::ib_core::Qp;
use crate::target::KernelMemory;

impl Sampler {
    /// Lets go of the queues that were read wrongly, or can now be read, so that the next census
    /// opens them anew. All others keep their counts and their clocks.
    pub fn reopen(&mut self, node: &Node, memory: &dyn KernelMemory, revision: &Revision) {
        let all_are_stale = !revision.is_only_netdev_indexes;
        let devices = node.devices(memory).unwrap_or_default();
        let driver_of = |qp: Qp| {
            let device = devices.iter().find(|own| own.address == qp.identity.device);
            node.driver(device?)
        };
        let stale = self.queues.values().filter(|queue| {
            let unread = queue.qp.filter(|qp| queue.ring.is_err() && !qp.user);
            all_are_stale || unread.and_then(driver_of).is_some()
        });
        for address in stale.map(|queue| queue.address).collect::<Vec<_>>() {
            self.depart(address);
        }

        // No probe counts for a user QP, so one that can now be read goes on as the same queue.
        for queue in self.queues.values_mut().filter(|queue| queue.ring.is_err()) {
            if let Some((qp, core)) = queue.qp.zip(node.core.as_ref())
                && let Some(driver) = driver_of(qp)
                && let Ok(OpenedQp::Ring(ring)) = driver.open_qp(memory, &qp)
            {
                queue.ring = Ok(ring);
                queue.cqs = self.cqs.join_verbs(memory, core, driver, &qp);
            }
        }

        let (Ok(reader), false) = (&node.mlx5_netdevs, revision.corrected.is_empty()) else {
            return;
        };
        for interface in &self.interfaces.all {
            let open = reader.send_queues(memory, &interface.netdev, interface.ipoib.is_some());
            for open in open.into_iter().flatten() {
                if let Some(queue) = self.queues.get_mut(&open.address) {
                    queue.read_with(reader.open(open).0, reader.ring_addresses(&open));
                }
            }
        }
    }
}
