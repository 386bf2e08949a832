//! Lists the QPs that processes have made behind the RDMA core's back, as with mlx5's DEVX.

use std::time::Duration;

use super::counts::Countable;
use super::queue::{NewQueue, Source};
use super::table::{Place, QueueTable};
use super::{Pass, Selection};
use crate::rdma::UntrackedQp;
use crate::rdma::ib_core::{Device, Table};
use crate::trace::{BootTime, QueueInfo};

/// Finding them takes a walk over every object of every process, and they show no progress anyway.
const SEARCH_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct UntrackedQps {
    found: Vec<(Place, UntrackedQp, QueueInfo)>,
    next_search: BootTime,
}

impl UntrackedQps {
    pub fn list(&mut self, table: &mut QueueTable, pass: &Pass) {
        if pass.t >= self.next_search {
            self.next_search = pass.t + SEARCH_PERIOD;
            self.found.clear();
            for device in pass.devices() {
                self.search(pass, &table.selection, device);
            }
        }
        // One that has gone may have left its memory to a queue that we can read.
        (self.found).retain(|(place, qp, _)| !table.is_listed_as_other_than(qp.address, *place));
        for (place, qp, info) in &self.found {
            table.list(qp.address, *place, |table| {
                let new = NewQueue {
                    address: qp.address,
                    info: info.clone(),
                    source: Source::Untracked,
                    ring: Err(qp.reason.to_owned()),
                    countable: Countable::default(),
                };
                Ok(Some(table.create(pass.t, place.1, new)))
            });
        }
    }

    fn search(&mut self, pass: &Pass, selection: &Selection, device: &Device) -> Option<()> {
        let core = pass.core().filter(|_| selection.has_device(&device.name))?;
        let driver = pass.readers.driver(device.module).ok()?;
        let domains = core.resources(pass.memory, device, Table::ProtectionDomains);
        let domains: Vec<_> = domains.ok()?.into_iter().map(|(_, entry)| entry).collect();
        for qp in driver.untracked_qps(pass.memory, device.address, &domains) {
            let (pid, owner) = core.process_of_entry(pass.memory, qp.owner).unzip();
            let info = QueueInfo {
                device: device.name.clone(),
                lqpn: Some(qp.number),
                user: true,
                pid,
                owner,
                ..QueueInfo::default()
            };
            let place = (device.address, qp.number.0.into());
            self.found
                .extend(selection.has(&info).then_some((place, qp, info)));
        }
        Some(())
    }
}
