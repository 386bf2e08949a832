//! Lists the QPs that processes have made behind the RDMA core's back.

use std::time::Duration;

use super::queue::Queue;
use super::tally::Counted;
use super::{Pass, Sampler};
use crate::drivers::BypassingQp;
use crate::drivers::ib_core::{Device, IbCore, Table};
use crate::target::KernelAddress;
use crate::trace::{BootTime, QueueInfo};

/// Finding them takes a walk over every object of every process, and they show no progress anyway.
const SEARCH_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Bypassing {
    /// Each with its device and who it is.
    found: Vec<(KernelAddress, BypassingQp, QueueInfo)>,
    next_search: BootTime,
}

impl Sampler {
    pub(super) fn list_bypassing_qps(&mut self, pass: &Pass) {
        let mut found = std::mem::take(&mut self.bypassing.found);
        if pass.t >= self.bypassing.next_search {
            self.bypassing.next_search = pass.t + SEARCH_PERIOD;
            found.clear();
            for device in pass.devices.into_iter().flatten() {
                if let Some(core) = &pass.node.core
                    && self.selection.has_device(&device.name)
                {
                    found.extend(
                        search(pass, core, device).filter(|(.., info)| self.selection.has(info)),
                    );
                }
            }
        }
        // One that has gone may have left its memory to a queue that we can read.
        found.retain(|(device, qp, _)| {
            !self.is_listed_as_other_than(qp.address, (*device, qp.number.0.into()))
        });
        for (device, qp, info) in &found {
            let number = qp.number.0.into();
            self.list(qp.address, (*device, number), |sampler| {
                let generation =
                    sampler
                        .generations
                        .next(&info.device, number, sampler.queues.len());
                let info = QueueInfo {
                    generation,
                    ..info.clone()
                };
                let mut queue = Queue::new(
                    sampler.new_id(),
                    qp.address,
                    info,
                    pass.t,
                    true,
                    Counted::default(),
                );
                queue.ring = Err(qp.reason.to_owned());
                Ok(Some(queue))
            });
        }
        self.bypassing.found = found;
    }
}

fn search(
    pass: &Pass,
    core: &IbCore,
    device: &Device,
) -> impl Iterator<Item = (KernelAddress, BypassingQp, QueueInfo)> {
    let domains = core.resources(pass.memory, device, Table::ProtectionDomains);
    let domains: Vec<_> = domains
        .into_iter()
        .flatten()
        .map(|(_, entry)| entry)
        .collect();
    let driver = pass.node.driver(device);
    let qps = driver.map(|driver| driver.bypassing_qps(pass.memory, device.address, &domains));
    qps.into_iter().flatten().map(|qp| {
        let (pid, owner) = core.process_of_entry(pass.memory, qp.owner).unzip();
        let info = QueueInfo {
            device: device.name.clone(),
            lqpn: Some(qp.number),
            user: true,
            pid,
            owner,
            ..QueueInfo::default()
        };
        (device.address, qp, info)
    })
}
