//! Each adapter's description, its name, its health and its ports.

use std::collections::{BTreeMap, BTreeSet};

use super::interfaces::Interfaces;
use super::{Pass, Selection};
use crate::drivers::blind_spot;
use crate::rdma::Health;
use crate::rdma::ib_core::Device;
use crate::target::KernelAddress;
use crate::trace::{AbsentDevice, Adapter, BlindSpot, BootTime, Link, Record};

struct Known {
    adapter: Adapter,
    links: Vec<Link>,
    /// What only the adapter can tell has not been asked since it, or a port's state, was news.
    wants_asking: bool,
}

impl Known {
    fn description(&self) -> Record {
        Record::Adapter(Box::new(self.adapter.clone()))
    }
}

#[derive(Default)]
pub struct Adapters {
    known: BTreeMap<KernelAddress, Known>,
    /// By device. A driver may have taken a dead card's device away, and still know of the card.
    health: BTreeMap<String, Health>,
    /// The device that each PCI function last had.
    names: BTreeMap<String, String>,
    /// Every name that was a selected device's or interface's at some time of the run.
    matched: BTreeSet<String>,
}

pub fn describe(pass: &Pass, device: &Device) -> Adapter {
    Adapter {
        device: device.name.clone(),
        driver: device.module.map(str::to_owned),
        pci_address: pass.bus_address(device),
        ..Adapter::default()
    }
}

fn health_records(
    t: BootTime,
    device: &str,
    now: &Health,
    before: Option<&Health>,
) -> impl Iterator<Item = Record> {
    let (device, Health { fault, syndrome }) = (device.to_owned(), now.clone());
    let has_new_fault = before.is_none_or(|before| before.fault != fault);
    let has_new_syndrome = before.and_then(|before| before.syndrome) != syndrome;
    let syndrome = has_new_syndrome.then(|| Record::Syndrome {
        t,
        device: device.clone(),
        syndrome,
    });
    syndrome
        .into_iter()
        .chain(has_new_fault.then_some(Record::Health { t, device, fault }))
}

fn link_record(t: BootTime, link: &Link) -> Record {
    let link = Box::new(link.clone());
    Record::Link { t, link }
}

fn read_links(
    pass: &Pass,
    device: &Device,
    interfaces: &Interfaces,
    known: &[Link],
) -> Result<Vec<Link>, String> {
    let ports = pass.readers.ports.as_ref().map_err(String::clone)?;
    let ports = ports.read(pass.memory, device.address);
    let links = ports
        .map_err(|error| error.to_string())?
        .into_iter()
        .map(|port| Link {
            device: device.name.clone(),
            port: port.number,
            state: port.state.to_owned(),
            ethernet: !port.is_infiniband,
            bonded: !port.is_infiniband && interfaces.has_bond_on(&device.name),
            configured: interfaces.configured(&device.name, port.number),
            ..known
                .iter()
                .find(|own| own.port == port.number)
                .cloned()
                .unwrap_or_default()
        });
    Ok(links.collect())
}

impl Adapters {
    /// Each device that has another name than in the last pass, by its old name and its new one.
    pub(super) fn follow_renames(&mut self, pass: &Pass) -> Vec<(String, String)> {
        let mut renames = Vec::new();
        for device in pass.devices() {
            if let Some(known) = self.known.get_mut(&device.address)
                && known.adapter.device != device.name
                && known.adapter.pci_address == pass.bus_address(device)
            {
                let old = std::mem::replace(&mut known.adapter.device, device.name.clone());
                let health = self.health.remove(&old);
                self.health
                    .extend(health.map(|health| (device.name.clone(), health)));
                renames.push((old, device.name.clone()));
            }
        }
        renames
    }

    /// Returns what could not be read of them.
    pub(super) fn pass(
        &mut self,
        pass: &Pass,
        selection: &Selection,
        interfaces: &Interfaces,
        records: &mut Vec<Record>,
    ) -> Vec<BlindSpot> {
        let (Ok(devices), mut blind_spots) = (&pass.devices, Vec::new()) else {
            return Vec::new();
        };
        let (mut before, mut health) = (std::mem::take(&mut self.known), BTreeMap::new());
        for device in devices.iter().filter(|own| selection.has_device(&own.name)) {
            let name = &device.name;
            let known = before
                .remove(&device.address)
                .filter(|known| known.adapter.device == *name);
            let is_new = known.is_none();
            let mut known = known.unwrap_or_else(|| Known {
                adapter: describe(pass, device),
                links: Vec::new(),
                wants_asking: true,
            });
            let mut go_without = |what, why| {
                blind_spots.push(blind_spot(Some(name), format!("cannot read {what}: {why}")))
            };
            match pass
                .readers
                .driver(device.module)
                .map(|driver| driver.health(pass.memory, device.address))
            {
                Ok(Ok(read)) => drop(health.insert(name.clone(), read)),
                // A failed read is no news of recovery.
                Ok(Err(error)) => {
                    health.extend(
                        self.health
                            .get(name)
                            .map(|last| (name.clone(), last.clone())),
                    );
                    go_without("what its driver thinks of it", error.to_string());
                }
                Err(_) => {}
            }
            match read_links(pass, device, interfaces, &known.links) {
                Ok(mut links) => {
                    links.retain(|link| selection.has_port(name, Some(link.port)));
                    let news = links.iter().filter(|link| !known.links.contains(link));
                    records.extend(news.map(|link| link_record(pass.t, link)));
                    known.wants_asking |= links != known.links;
                    known.links = links;
                }
                Err(reason) => go_without("the state of its ports", reason),
            }
            let modes = interfaces.modes(name);
            if is_new || modes != known.adapter.ipoib {
                known.adapter.ipoib = modes;
                records.push(known.description());
            }
            self.names.extend(
                known
                    .adapter
                    .pci_address
                    .clone()
                    .map(|address| (address, name.clone())),
            );
            self.known.insert(device.address, known);
        }
        self.add_cards_with_no_device(pass, selection, interfaces, &mut health);
        for (device, now) in &health {
            records.extend(health_records(pass.t, device, now, self.health.get(device)));
        }
        self.health = health;
        let present = devices.iter().map(|device| &device.name);
        let present = present.chain(interfaces.all.iter().map(|interface| &interface.device));
        self.matched.extend(
            present
                .filter(|name| selection.devices.contains(name))
                .cloned(),
        );
        blind_spots
    }

    /// A bond's second function, and a card that its driver could not bring back.
    fn add_cards_with_no_device(
        &self,
        pass: &Pass,
        selection: &Selection,
        interfaces: &Interfaces,
        health: &mut BTreeMap<String, Health>,
    ) {
        let drivers = pass.readers.verbs.values().flatten();
        for (address, own) in drivers.flat_map(|driver| driver.cards(pass.memory)) {
            let name = interfaces
                .bond_of(&address)
                .or(self.names.get(&address))
                .unwrap_or(&address);
            let is_news = own != Health::default() || self.health.contains_key(name);
            let has_other_device = || {
                let mut others = pass.devices().iter().filter(|device| device.name != *name);
                others.any(|device| pass.bus_address(device).as_ref() == Some(&address))
            };
            if is_news
                && selection.has_device(name)
                && (health.contains_key(name) || !has_other_device())
            {
                let known = health.entry(name.clone()).or_default();
                known.fault = known.fault.take().or(own.fault);
                known.syndrome = known.syndrome.or(own.syndrome);
            }
        }
    }

    pub(super) fn absent(&self, pass: &Pass, selection: &Selection) -> Vec<AbsentDevice> {
        let absent = selection
            .devices
            .iter()
            .filter(|name| !self.matched.contains(*name));
        let absent = absent.map(|device| AbsentDevice {
            device: device.clone(),
            others: pass
                .devices()
                .iter()
                .map(|other| other.name.clone())
                .collect(),
        });
        absent.collect()
    }

    pub(super) fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        for known in self.known.values() {
            records.push(known.description());
            records.extend(known.links.iter().map(|link| link_record(t, link)));
        }
        for (device, health) in &self.health {
            records.extend(health_records(t, device, health, None));
        }
    }

    /// Offers `ask` each that should be asked about itself, until that says that it has been.
    pub fn ask(&mut self, mut ask: impl FnMut(&str) -> bool) {
        for known in self.known.values_mut().filter(|known| known.wants_asking) {
            let health = self.health.get(&known.adapter.device);
            let is_sound = health.is_none_or(|health| health.fault.is_none());
            known.wants_asking = !(is_sound && ask(&known.adapter.device));
        }
    }

    /// Whether it is there, and its driver has not given up on it.
    pub fn is_sound(&self, device: &str) -> bool {
        self.known
            .values()
            .any(|known| known.adapter.device == device)
            && self
                .health
                .get(device)
                .is_none_or(|health| health.fault.is_none())
    }

    /// Those whose drivers refuse every post.
    pub(super) fn in_error_state(&self) -> impl Iterator<Item = &String> {
        let failed = self
            .health
            .iter()
            .filter(|(_, health)| health.fault == Some(crate::trace::DeviceFault::ErrorState));
        failed.map(|(device, _)| device)
    }

    fn named(&mut self, device: &str) -> Option<&mut Known> {
        self.known
            .values_mut()
            .find(|known| known.adapter.device == device)
    }

    /// Takes up what an adapter has told of itself, and gives its record if that is news.
    pub fn take_adapter(&mut self, told: Adapter) -> Option<Record> {
        let known = self.named(&told.device)?;
        let before = known.adapter.clone();
        known.adapter = Adapter {
            driver: before.driver.clone(),
            pci_address: before.pci_address.clone(),
            ipoib: before.ipoib.clone(),
            ..told
        };
        (known.adapter != before).then(|| known.description())
    }

    /// The same of a port.
    pub fn take_link(&mut self, t: BootTime, told: Link) -> Option<Record> {
        let links = &mut self.named(&told.device)?.links;
        let link = links.iter_mut().find(|link| link.port == told.port)?;
        let before = link.clone();
        *link = Link {
            state: before.state.clone(),
            ethernet: before.ethernet,
            bonded: before.bonded,
            configured: before.configured.clone(),
            ..told
        };
        (*link != before).then(|| link_record(t, link))
    }
}
