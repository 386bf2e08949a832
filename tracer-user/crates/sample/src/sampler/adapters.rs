//! Each adapter's description, its name and its ports.

use std::collections::{BTreeMap, BTreeSet};

use qptrace_target::KernelAddress;
use qptrace_trace::{AbsentDevice, Adapter, BlindSpot, BootTime, Link, Peer, PortState, Record};

use super::health::Healths;
use super::interfaces::Interfaces;
use super::links::LinkReader;
use super::{Pass, Selection};
use crate::drivers::blind_spot;
use crate::rdma::ib_core::Device;
use crate::rdma::port::{self, Port};

#[derive(Default)]
struct KnownPort {
    /// What memory tells.
    seen: Link,
    /// What the adapter has told.
    told: Link,
    /// As of the last change of its state or its configured interfaces.
    ip_addresses: Vec<Peer>,
}

impl KnownPort {
    fn record(&self, t: BootTime) -> Record {
        let told = &self.told;
        let mut addresses = [&told.addresses[..], &self.ip_addresses].concat();
        addresses.sort();
        addresses.dedup();
        let link = Box::new(Link {
            rate_mbps: told.rate_mbps,
            phys_disabled: told.phys_disabled,
            width: told.width,
            speed: told.speed.clone(),
            lid: told.lid,
            guid: told.guid.clone(),
            addresses,
            ..self.seen.clone()
        });
        Record::Link { t, link }
    }
}

struct Known {
    adapter: Adapter,
    ports: BTreeMap<u32, KnownPort>,
    /// What only the adapter can tell has not been asked since it, or a port's state, was news.
    wants_asking: bool,
}

impl Known {
    fn description(&self) -> Record {
        Record::Adapter(Box::new(self.adapter.clone()))
    }

    /// Records each port that has changed.
    fn follow_ports(
        &mut self,
        pass: &Pass,
        reader: &LinkReader,
        ports: &[Port],
        records: &mut Vec<Record>,
    ) -> Result<(), String> {
        let is_there = |number: &u32| ports.iter().any(|port| port.number == *number);
        self.ports.retain(|number, _| is_there(number));
        for port in ports {
            let known = self.ports.get(&port.number);
            let was_active = known.is_some_and(|known| known.seen.was_active == Some(true));
            let seen = reader.read(port, was_active);
            let seen = seen.map_err(|error| error.to_string())?;
            let known = self.ports.entry(port.number).or_default();
            if seen.link == known.seen {
                continue;
            }
            let before = &known.seen;
            if seen.link.state != before.state || seen.link.configured != before.configured {
                known.ip_addresses = seen.ip_addresses(pass);
                self.wants_asking = true;
            }
            known.seen = seen.link;
            records.push(known.record(pass.t));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Adapters {
    known: BTreeMap<KernelAddress, Known>,
    pub(super) healths: Healths,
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
                self.healths.rename(&old, &device.name);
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
        let (mut before, mut cards) = (std::mem::take(&mut self.known), Vec::new());
        for device in devices.iter().filter(|own| selection.has_device(&own.name)) {
            let name = &device.name;
            let known = before
                .remove(&device.address)
                .filter(|known| known.adapter.device == *name);
            let is_new = known.is_none();
            let mut known = known.unwrap_or_else(|| Known {
                adapter: describe(pass, device),
                ports: BTreeMap::new(),
                wants_asking: true,
            });
            let ports = pass.ports(device);
            if !ports.as_deref().is_ok_and(port::are_planes) {
                cards.push(device);
                if let Some(address) = &known.adapter.pci_address {
                    self.healths.note_function(address, name);
                }
                let followed = ports.and_then(|mut ports| {
                    ports.retain(|port| selection.has_port(name, Some(port.number)));
                    let reader = LinkReader::new(pass, device, interfaces)?;
                    known.follow_ports(pass, &reader, &ports, records)
                });
                if let Err(reason) = followed {
                    let reason = format!("cannot read the state of its ports: {reason}");
                    blind_spots.push(blind_spot(Some(name), reason));
                }
            }
            let modes = interfaces.modes(name);
            if is_new || modes != known.adapter.ipoib {
                known.adapter.ipoib = modes;
                records.push(known.description());
            }
            self.known.insert(device.address, known);
        }
        let healths = &mut self.healths;
        blind_spots.extend(healths.pass(pass, &cards, selection, interfaces, records));
        let present = devices.iter().map(|device| &device.name);
        let present = present.chain(interfaces.all.iter().map(|interface| &interface.device));
        self.matched.extend(
            present
                .filter(|name| selection.devices.contains(name))
                .cloned(),
        );
        blind_spots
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
            records.extend(known.ports.values().map(|port| port.record(t)));
        }
        self.healths.frame(t, records);
    }

    /// Offers `ask` each that should be asked about itself, until that says that it has been.
    pub fn ask(&mut self, mut ask: impl FnMut(&str, Vec<u32>) -> bool) {
        for known in self.known.values_mut().filter(|known| known.wants_asking) {
            let device = &known.adapter.device;
            let down = (known.ports.iter()).filter(|(_, port)| port.seen.state == PortState::Down);
            let down_ports = down.map(|(number, _)| *number).collect();
            known.wants_asking = !(self.healths.is_sound(device) && ask(device, down_ports));
        }
    }

    /// Whether it is there, and its driver has not given up on it.
    pub fn is_sound(&self, device: &str) -> bool {
        let mut known = self.known.values();
        known.any(|known| known.adapter.device == device) && self.healths.is_sound(device)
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
        let port = self.named(&told.device)?.ports.get_mut(&told.port)?;
        if port.told == told {
            return None;
        }
        port.told = told;
        Some(port.record(t))
    }
}
