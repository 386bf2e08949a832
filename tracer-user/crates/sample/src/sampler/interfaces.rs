//! Follows the network interfaces that belong to RDMA adapters.

use std::collections::BTreeMap;
use std::time::Duration;

use qptrace_target::{KernelAddress, ReadResult};
use qptrace_trace::{BlindSpot, BootTime};

use super::Pass;
use crate::drivers::{DRIVERS, blind_spot};
use crate::rdma::ib_core::Device;
use crate::rdma::netdev::{Netdev, Netdevs};
use crate::rdma::port::{self, Port};
use crate::rdma::{NetdevDriver, SendQueueSpec, UlpInterface};

/// A host with more interfaces than this, as for containers, is searched less often.
const FEW_NETDEVS: usize = 256;
const SEARCH_PERIOD: Duration = Duration::from_secs(2);

pub struct Interface {
    pub netdev: Netdev,
    /// The driver that the interface belongs to.
    pub module: &'static str,
    /// The RDMA device, or for an Ethernet port with none, its PCI address.
    pub device: String,
    /// The PCI function of an Ethernet interface.
    function: Option<String>,
    /// What an upper-layer protocol such as IPoIB tells of its interface. `None` for Ethernet.
    pub ulp: Option<UlpInterface>,
    attachment: Attachment,
}

/// How an interface belongs to the ports of its device.
#[derive(Clone, Copy)]
enum Attachment {
    Port(u32),
    /// The interface has the one cable of an eswitch, at this port.
    Uplink(u32),
    /// The interface stands for a virtual function in an eswitch. What it sends crosses no cable,
    /// so it says nothing of any port.
    Representor,
}

impl Interface {
    pub fn port(&self) -> Option<u32> {
        match self.attachment {
            Attachment::Port(number) | Attachment::Uplink(number) => Some(number),
            Attachment::Representor => None,
        }
    }

    /// Returns the module and the reader of the interface's netdev send queues. `None` means that it
    /// sends through QPs, or that the module is not loaded yet.
    pub fn netdev_driver<'a>(
        &self,
        pass: &Pass<'a>,
    ) -> Result<Option<(&'static str, &'a dyn NetdevDriver)>, String> {
        let module = match self.ulp {
            None => self.module,
            Some(ulp) if ulp.offloaded => offloading_module(pass, &ulp)
                .ok_or("qptrace cannot read this driver's netdev queues")?,
            Some(_) => return Ok(None),
        };
        let driver = pass.readers.netdev_driver(module).transpose()?;
        Ok(driver.map(|driver| (module, driver)))
    }

    fn address_and_name(&self) -> (KernelAddress, &str) {
        (self.netdev.address, &self.netdev.name)
    }
}

/// Returns the module on whose send queues an offloaded interface sends.
fn offloading_module(pass: &Pass, ulp: &UlpInterface) -> Option<&'static str> {
    let verbs_module = pass.device_at(ulp.device)?.module?;
    let serves = |queues: &SendQueueSpec| queues.verbs_module == verbs_module;
    let driver = DRIVERS
        .iter()
        .find(|driver| driver.send_queues().is_some_and(serves))?;
    Some(driver.module)
}

#[derive(Default)]
pub struct Interfaces {
    pub all: Vec<Interface>,
    /// True if an interface came, went or was renamed in this pass.
    pub changed: bool,
    /// The netdevs of every driver as of the last search, in order of address.
    every_netdev: Vec<KernelAddress>,
    /// Those of them that belong to a driver that we know.
    known_netdevs: Vec<KernelAddress>,
    next_search: BootTime,
}

impl Interfaces {
    /// Reads the interfaces anew, and returns what kept any from being read.
    pub fn refresh(&mut self, pass: &Pass) -> Vec<BlindSpot> {
        let before = std::mem::take(&mut self.all);
        let blind_spots = match &pass.readers.netdevs {
            Some(netdevs) => self.read_all(pass, netdevs, &before),
            None => Vec::new(),
        };
        let now = self.all.iter().map(Interface::address_and_name);
        self.changed = now.ne(before.iter().map(Interface::address_and_name));
        blind_spots
    }

    fn read_all(&mut self, pass: &Pass, netdevs: &Netdevs, before: &[Interface]) -> Vec<BlindSpot> {
        let mut blind_spots = Vec::new();
        // The kernel's list may change under a walk. That seldom happens to a second walk too.
        let searched = self
            .search(pass, netdevs)
            .or_else(|_| self.search(pass, netdevs));
        if let Err(error) = searched {
            let reason = format!("cannot list the network interfaces: {error}");
            blind_spots.push(blind_spot(None, reason));
        }
        for address in &self.known_netdevs {
            let Ok(netdev) = netdevs.read(pass.memory, *address) else {
                continue;
            };
            match identify(pass, netdevs, netdev, before, &self.every_netdev) {
                Some(Ok(interface)) => self.all.push(interface),
                Some(Err(reason)) => blind_spots.push(blind_spot(None, reason)),
                None => {}
            }
        }
        blind_spots
    }

    fn search(&mut self, pass: &Pass, netdevs: &Netdevs) -> ReadResult<()> {
        let owners = &pass.readers.netdev_owners;
        if pass.t < self.next_search || (owners.is_empty() && pass.devices().is_empty()) {
            return Ok(());
        }
        self.every_netdev = netdevs.list(pass.memory)?;
        if self.every_netdev.len() > FEW_NETDEVS {
            self.next_search = pass.t + SEARCH_PERIOD;
        }
        let is_known = |netdev: &KernelAddress| {
            let ops = netdevs.ops(pass.memory, *netdev);
            ops.is_ok_and(|ops| owners.contains_key(&ops))
        };
        self.known_netdevs = self.every_netdev.iter().copied().filter(is_known).collect();
        self.every_netdev.sort_unstable();
        Ok(())
    }

    pub fn has(&self, netdev: KernelAddress) -> bool {
        self.all
            .iter()
            .any(|interface| interface.netdev.address == netdev)
    }

    fn bond_legs(&self) -> impl Iterator<Item = &Interface> {
        self.all
            .iter()
            .filter(|interface| interface.netdev.is_enslaved && interface.ulp.is_none())
    }

    pub fn bond_legs_of(&self, device: &str) -> impl Iterator<Item = &Interface> {
        self.bond_legs().filter(move |leg| leg.device == device)
    }

    /// Returns the device that a PCI function is a leg of.
    pub fn bond_of(&self, function: &str) -> Option<&String> {
        let leg = self
            .bond_legs()
            .find(|leg| leg.function.as_deref() == Some(function));
        Some(&leg?.device)
    }

    /// Returns the ULP's interface whose CQs have this context.
    pub fn of_cq_context(&self, context: KernelAddress) -> Option<&Interface> {
        let mut all = self.all.iter();
        all.find(|interface| interface.ulp.is_some_and(|ulp| ulp.client == context))
    }

    pub fn on_port(&self, device: &str, port: u32) -> impl Iterator<Item = &Interface> {
        let all = self.all.iter();
        all.filter(move |interface| interface.device == device && interface.port() == Some(port))
    }

    /// Returns the interface of an Ethernet port, whatever its driver.
    pub fn of_ethernet_port(
        &self,
        pass: &Pass,
        device: &Device,
        port: &Port,
    ) -> Option<KernelAddress> {
        let memory = pass.memory;
        let is_other_port_of_eswitch = |interface: &Interface| {
            interface.device == device.name
                && matches!(interface.attachment, Attachment::Uplink(uplink) if uplink != port.number)
        };
        if self.all.iter().any(is_other_port_of_eswitch) {
            return None;
        }
        if let Some(named) = named_netdev(pass, port, &self.every_netdev) {
            return Some(named);
        }
        // mlx4 does not name it, nor does mlx5 in older kernels.
        if let Some(interface) = self.on_port(&device.name, port.number).next() {
            return Some(interface.netdev.address);
        }
        // A port that does not speak RoCE, such as EFA's, needs no interface.
        if !port.speaks_roce {
            return None;
        }
        let netdevs = pass.readers.netdevs.as_ref()?;
        let function = memory.pointer(device.address).ok()?.non_null()?;
        let mut listed = self.every_netdev.iter().copied();
        listed.find(|netdev| netdevs.is_on(memory, *netdev, (function, port.number)))
    }

    /// Returns each ULP interface of a device, with its mode.
    pub fn modes(&self, device: &str) -> BTreeMap<String, String> {
        let mode = |interface: &Interface| {
            Some((
                interface.netdev.name.clone(),
                interface.ulp?.mode.to_owned(),
            ))
        };
        let on_device = self
            .all
            .iter()
            .filter(|interface| interface.device == device);
        on_device.filter_map(mode).collect()
    }
}

/// Most drivers name a port's interface to the RDMA core. A port's entry points at no other interface.
fn named_netdev(pass: &Pass, port: &Port, every_netdev: &[KernelAddress]) -> Option<KernelAddress> {
    let words = pass.memory.pointers(port.entry.address, port.entry.len / 8);
    words
        .into_iter()
        .flatten()
        .find(|word| every_netdev.binary_search(word).is_ok())
}

fn ethernet_attachment(
    pass: &Pass,
    netdevs: &Netdevs,
    netdev: &Netdev,
    device: Option<&Device>,
    every_netdev: &[KernelAddress],
) -> Attachment {
    let representor_ops = &pass.readers.representor_ops;
    if representor_ops.contains(&netdev.ops) {
        return Attachment::Representor;
    }
    let ports = device
        .and_then(|device| pass.ports(device).ok())
        .unwrap_or_default();
    let has_cable = |port: &&Port| {
        let ops =
            named_netdev(pass, port, every_netdev).map(|named| netdevs.ops(pass.memory, named));
        matches!(ops, Some(Ok(ops)) if !representor_ops.contains(&ops))
    };
    // The uplink is the last port, unless a bond has added a second eswitch's ports after it. Older
    // kernels name no port's interface.
    if port::are_of_eswitch(&ports)
        && let Some(uplink) = ports.iter().rfind(has_cable).or(ports.last())
    {
        return Attachment::Uplink(uplink.number);
    }
    Attachment::Port(netdev.port_index + 1)
}

/// Finds an interface's driver and device. Returns `None` if the interface or its device has been
/// freed, and an error if its driver cannot be read.
fn identify(
    pass: &Pass,
    netdevs: &Netdevs,
    netdev: Netdev,
    before: &[Interface],
    every_netdev: &[KernelAddress],
) -> Option<Result<Interface, String>> {
    let module = *pass.readers.netdev_owners.get(&netdev.ops)?;
    // The module is still loading, and the next pass will have a reader for it.
    if !pass.readers.is_loaded(module) {
        return None;
    }
    let interface = match pass.readers.ulps.get(module) {
        Some(Err(reason)) => return Some(Err(format!("{}: {reason}", netdev.name))),
        Some(Ok(reader)) => {
            let ulp = reader.interface(pass.memory, &netdev).ok()?;
            Interface {
                device: pass.device_at(ulp.device)?.name.clone(),
                function: None,
                ulp: Some(ulp),
                attachment: Attachment::Port(ulp.port),
                netdev,
                module,
            }
        }
        None => {
            let function = netdevs.bus_address(pass.memory, &netdev)?;
            let device = ethernet_device(pass, &netdev, &function, before);
            Interface {
                device: device.map_or(&function, |device| &device.name).clone(),
                function: Some(function),
                ulp: None,
                attachment: ethernet_attachment(pass, netdevs, &netdev, device, every_netdev),
                netdev,
                module,
            }
        }
    };
    Some(Ok(interface))
}

/// Returns the RDMA device of an Ethernet interface that is on this PCI `function`.
fn ethernet_device<'a>(
    pass: &'a Pass,
    netdev: &Netdev,
    function: &str,
    before: &[Interface],
) -> Option<&'a Device> {
    if let Some(known) = before
        .iter()
        .find(|known| known.netdev.address == netdev.address)
        && let Some(device) = pass.device_named(&known.device)
    {
        return Some(device);
    }
    if let Some(device) = pass.device_on_function(function) {
        return Some(device);
    }
    if !netdev.is_enslaved {
        return None;
    }
    // A bond has one RDMA device, on the first of its card's functions.
    let card = function.rsplit_once('.').map_or(function, |(card, _)| card);
    let is_on_card = |device: &&Device| {
        pass.bus_address(device)
            .is_some_and(|address| address.starts_with(card))
    };
    pass.devices().iter().find(is_on_card)
}
