//! Follows each adapter's health, as its driver sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use qptrace_target::Jiffies;
use qptrace_trace::{BlindSpot, BootTime, DeviceFault, Record};

use super::interfaces::Interfaces;
use super::{Pass, Selection};
use crate::drivers::blind_spot;
use crate::rdma::Health;
use crate::rdma::ib_core::Device;

/// An unbind takes seconds, and a driver waits a minute for firmware that it has reset. An adapter
/// that stays stopped for longer than this has failed to come back.
const LONGEST_RESTART: Duration = Duration::from_secs(120);

const RESTARTING: &str = "its driver has stopped it with no error, as for an unbind or a firmware \
                          reset";

#[derive(Default)]
pub struct Healths {
    /// The health in the last pass, by the name of the device. A driver may have taken a dead card's
    /// device away, and still know of the card.
    by_device: BTreeMap<String, Health>,
    /// The devices that their drivers have stopped on purpose.
    restarting: BTreeSet<String>,
    /// The name of the device that each PCI function last had.
    device_of_function: BTreeMap<String, String>,
    /// The devices of the virtual functions that had a fault or a syndrome in the last pass.
    unwell_virtual: BTreeSet<String>,
}

fn record_changes(
    t: BootTime,
    device: &str,
    now: &Health,
    before: Option<&Health>,
    records: &mut Vec<Record>,
) {
    if before.and_then(|before| before.syndrome) != now.syndrome {
        records.push(Record::Syndrome {
            t,
            device: device.to_owned(),
            syndrome: now.syndrome,
        });
    }
    if before.is_none_or(|before| before.fault != now.fault) {
        records.push(Record::Health {
            t,
            device: device.to_owned(),
            fault: now.fault.clone(),
        });
    }
}

/// True if the error state is only a step of an unbind or a reset that is still under way.
fn is_restarting(now: &Health, before: Option<&Health>, jiffies: &Jiffies) -> bool {
    // A driver also stops watching a card in order to recover it from a fault.
    let had_fault = before.is_some_and(|before| before.fault.is_some());
    let is_recent = |stopped: u32| {
        let ticks = jiffies.jiffies.wrapping_sub(stopped).cast_signed();
        jiffies.length * ticks.unsigned_abs() < LONGEST_RESTART
    };
    !had_fault && now.stopped_on_purpose.is_some_and(is_recent)
}

impl Healths {
    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(health) = self.by_device.remove(from) {
            self.by_device.insert(to.to_owned(), health);
        }
    }

    pub fn note_function(&mut self, pci_address: &str, device: &str) {
        self.device_of_function
            .insert(pci_address.to_owned(), device.to_owned());
    }

    /// Records each change of health, and returns what could not be seen. `devices` are the selected
    /// devices that each stand for a card.
    pub fn pass(
        &mut self,
        pass: &Pass,
        devices: &[&Device],
        selection: &Selection,
        interfaces: &Interfaces,
        records: &mut Vec<Record>,
    ) -> Vec<BlindSpot> {
        self.restarting.clear();
        let were_virtual = std::mem::take(&mut self.unwell_virtual);
        let mut now = BTreeMap::new();
        let mut blind_spots = self.add_devices(pass, devices, &mut now);
        self.add_cards_with_no_device(pass, selection, interfaces, &mut now);
        self.add_cards_that_went(pass, &were_virtual, &mut now);
        for (device, health) in &now {
            record_changes(pass.t, device, health, self.by_device.get(device), records);
        }
        self.by_device = now;
        for device in &self.restarting {
            blind_spots.push(blind_spot(Some(device), RESTARTING.to_owned()));
        }
        blind_spots
    }

    /// Returns a blind spot for each device whose health cannot be read.
    fn add_devices(
        &mut self,
        pass: &Pass,
        devices: &[&Device],
        now: &mut BTreeMap<String, Health>,
    ) -> Vec<BlindSpot> {
        let mut blind_spots = Vec::new();
        for device in devices {
            let name = &device.name;
            let Ok(driver) = pass.readers.driver(device.module) else {
                continue;
            };
            match driver.health(pass.memory, device.address) {
                Ok(health) => {
                    now.insert(name.clone(), self.excuse_restart(name, health, pass));
                }
                Err(error) => {
                    let reason = format!("cannot read what its driver thinks of it: {error}");
                    blind_spots.push(blind_spot(Some(name), reason));
                    // A failed read is no news of recovery.
                    if let Some(before) = self.by_device.get(name) {
                        now.insert(name.clone(), before.clone());
                    }
                }
            }
        }
        blind_spots
    }

    /// If the device is only restarting, notes that, and returns its health without the fault.
    fn excuse_restart(&mut self, device: &str, mut health: Health, pass: &Pass) -> Health {
        if is_restarting(&health, self.by_device.get(device), &pass.jiffies) {
            self.restarting.insert(device.to_owned());
            health.fault = None;
        }
        health
    }

    /// Adds the PCI functions that a driver knows, and that have no RDMA device: a bond's second
    /// function, and a card that its driver could not bring back.
    fn add_cards_with_no_device(
        &mut self,
        pass: &Pass,
        selection: &Selection,
        interfaces: &Interfaces,
        now: &mut BTreeMap<String, Health>,
    ) {
        let drivers = pass.readers.verbs.values().flatten();
        for card in drivers.flat_map(|driver| driver.cards(pass.memory)) {
            let address = &card.pci_address;
            let name = interfaces
                .bond_of(address)
                .or(self.device_of_function.get(address));
            let name = name.unwrap_or(address).clone();
            if card.is_unwell_virtual {
                self.unwell_virtual.insert(name.clone());
            }
            let matters = card.health.is_unwell() || self.by_device.contains_key(&name);
            if !matters || !selection.has_device(&name) {
                continue;
            }
            let is_other_device_of_card = |device: &Device| {
                device.name != name && pass.bus_address(device).as_ref() == Some(address)
            };
            if !now.contains_key(&name) && pass.devices().iter().any(is_other_device_of_card) {
                continue;
            }
            let health = self.excuse_restart(&name, card.health, pass);
            let known = now.entry(name).or_default();
            known.fault = known.fault.take().or(health.fault);
            known.syndrome = known.syndrome.or(health.syndrome);
        }
    }

    /// A virtual function comes and goes, and takes its fault along. A physical function that was
    /// unbound, or has left the bus, keeps its fault until it has a device again.
    fn add_cards_that_went(
        &self,
        pass: &Pass,
        were_virtual: &BTreeSet<String>,
        now: &mut BTreeMap<String, Health>,
    ) {
        for (name, health) in &self.by_device {
            if !health.is_unwell() || now.contains_key(name) {
                continue;
            }
            // A card that never had a device goes by its PCI address.
            let function = self
                .device_of_function
                .iter()
                .find(|(_, device)| *device == name);
            let address = function.map_or(name, |(address, _)| address);
            if were_virtual.contains(name) || pass.device_on_function(address).is_some() {
                now.insert(name.clone(), Health::default());
            } else {
                now.insert(name.clone(), health.clone());
            }
        }
    }

    pub fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        for (device, health) in &self.by_device {
            record_changes(t, device, health, None, records);
        }
    }

    /// True if the device's driver still sends it commands.
    pub fn is_sound(&self, device: &str) -> bool {
        let health = self.by_device.get(device);
        health.is_none_or(|health| health.fault.is_none()) && !self.restarting.contains(device)
    }

    /// Returns the devices whose drivers refuse every post.
    pub fn in_error_state(&self) -> impl Iterator<Item = &String> {
        let all = self.by_device.iter();
        let failed = all.filter(|(_, health)| health.fault == Some(DeviceFault::ErrorState));
        failed.map(|(device, _)| device).chain(&self.restarting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error_state(stopped_on_purpose: Option<u32>) -> Health {
        Health {
            stopped_on_purpose,
            ..Some(DeviceFault::ErrorState).into()
        }
    }

    fn at(jiffies: u32) -> Jiffies {
        Jiffies {
            jiffies,
            length: Duration::from_millis(1),
            ..Jiffies::default()
        }
    }

    #[test]
    fn a_restart_that_does_not_end_is_a_fault() {
        let stopped_at = u32::MAX - 5_000;
        let restarts_after = |ms: i32| {
            let now = at(stopped_at.wrapping_add_signed(ms));
            is_restarting(&error_state(Some(stopped_at)), None, &now)
        };
        assert!(restarts_after(-2_000), "the next check was not due yet");
        assert!(restarts_after(119_000));
        assert!(!restarts_after(121_000));
        assert!(!restarts_after(i32::MIN), "weeks later");
    }

    #[test]
    fn the_recovery_from_a_fault_is_no_planned_restart() {
        let (failed, stopped) = (error_state(None), error_state(Some(0)));
        assert!(!is_restarting(&failed, None, &at(0)));
        assert!(!is_restarting(&stopped, Some(&failed), &at(0)));
        assert!(is_restarting(&stopped, Some(&Health::default()), &at(0)));
    }
}
