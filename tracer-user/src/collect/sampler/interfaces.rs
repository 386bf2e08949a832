//! The network interfaces that belong to RDMA adapters.

use std::time::Duration;

use super::Pass;
use crate::collect::{IpoibModes, sysfs};
use crate::drivers::ipoib;
use crate::drivers::netdev::{Netdev, Netdevs};
use crate::target::{KernelAddress, ReadResult};
use crate::trace::{BlindSpot, BootTime};

/// A host with more interfaces than this, as for containers, is searched less often.
const FEW_NETDEVS: usize = 256;
const SEARCH_PERIOD: Duration = Duration::from_secs(2);

pub struct Interface {
    pub netdev: Netdev,
    /// The RDMA device, or for an Ethernet port with none, its PCI address.
    pub device: String,
    /// `None` for Ethernet.
    pub ipoib: Option<ipoib::Interface>,
}

#[derive(Default)]
pub struct Interfaces {
    pub all: Vec<Interface>,
    /// One came, went or was renamed in this pass.
    pub changed: bool,
    ours: Vec<KernelAddress>,
    next_search: BootTime,
}

impl Interfaces {
    pub fn refresh(&mut self, pass: &Pass, blind_spots: &mut Vec<BlindSpot>) {
        let before = std::mem::take(&mut self.all);
        if let Some(netdevs) = &pass.node.netdevs {
            // The list may change under a walk, which a second one seldom meets too.
            if pass.t >= self.next_search
                && let Err(error) = self
                    .search(pass, netdevs)
                    .or_else(|_| self.search(pass, netdevs))
            {
                let reason = format!("cannot list the network interfaces: {error}");
                blind_spots.push(BlindSpot {
                    device: None,
                    reason,
                });
            }
            for netdev in self
                .ours
                .iter()
                .filter_map(|address| netdevs.read(pass.memory, *address).ok())
            {
                match identify(pass, netdevs, netdev, &before) {
                    Ok(interface) => self.all.extend(interface),
                    Err(reason) => blind_spots.push(BlindSpot {
                        device: None,
                        reason,
                    }),
                }
            }
        }
        fn key(interface: &Interface) -> (KernelAddress, &str) {
            (interface.netdev.address, &interface.netdev.name)
        }
        self.changed = !self.all.iter().map(key).eq(before.iter().map(key));
    }

    fn search(&mut self, pass: &Pass, netdevs: &Netdevs) -> ReadResult<()> {
        let node = pass.node;
        let mut all = match node.ipoib_ops.len() + node.ethernet_ops.len() {
            0 => Vec::new(),
            _ => netdevs.list(pass.memory)?,
        };
        if all.len() > FEW_NETDEVS {
            self.next_search = pass.t + SEARCH_PERIOD;
        }
        all.retain(|&address| {
            let ops = netdevs.ops(pass.memory, address);
            ops.is_ok_and(|ops| node.ipoib_ops.contains(&ops) || node.ethernet_ops.contains(&ops))
        });
        self.ours = all;
        Ok(())
    }

    pub fn has(&self, netdev: KernelAddress) -> bool {
        self.all
            .iter()
            .any(|interface| interface.netdev.address == netdev)
    }

    /// The classic IPoIB interface whose CQs have this context.
    pub fn of_cq_context(&self, context: KernelAddress) -> Option<&Interface> {
        self.all
            .iter()
            .find(|interface| interface.ipoib.is_some_and(|ipoib| ipoib.client == context))
    }

    pub fn ipoib_modes(&self) -> IpoibModes {
        let mut modes = IpoibModes::new();
        for Interface {
            netdev,
            device,
            ipoib,
        } in &self.all
        {
            if let Some(ipoib) = ipoib {
                modes
                    .entry(device.clone())
                    .or_default()
                    .insert(netdev.name.clone(), ipoib.mode.to_owned());
            }
        }
        modes
    }
}

/// `None` for one that has been freed, or whose device has.
fn identify(
    pass: &Pass,
    netdevs: &Netdevs,
    netdev: Netdev,
    before: &[Interface],
) -> Result<Option<Interface>, String> {
    let devices = pass.devices.unwrap_or_default();
    let (device, ipoib) = if pass.node.ipoib_ops.contains(&netdev.ops) {
        let reader = pass
            .node
            .ipoib
            .as_ref()
            .map_err(|reason| format!("{}: {reason}", netdev.name))?;
        let ipoib = reader.interface(pass.memory, &netdev).ok();
        let device =
            ipoib.and_then(|ipoib| devices.iter().find(|device| device.address == ipoib.device));
        (device.map(|device| device.name.clone()), ipoib)
    } else if pass.node.ethernet_ops.contains(&netdev.ops) {
        let known = before
            .iter()
            .find(|known| known.netdev.address == netdev.address);
        let known = known.filter(|known| devices.iter().any(|device| device.name == known.device));
        let device = known.map(|known| known.device.clone()).or_else(|| {
            let bus_address = netdevs.bus_address(pass.memory, &netdev)?;
            let mut names = devices.iter().map(|device| &device.name);
            let name = names.find(|name| sysfs::bus_address(name).as_ref() == Some(&bus_address));
            Some(name.cloned().unwrap_or(bus_address))
        });
        (device, None)
    } else {
        (None, None)
    };
    Ok(device.map(|device| Interface {
        netdev,
        device,
        ipoib,
    }))
}
