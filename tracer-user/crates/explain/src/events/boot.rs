//! What one boot of one host has shown about its devices.

use std::collections::HashSet;

use crate::terms::{Fact, Facts, Mask, device, pci_slot};

const MAX_DEVICES: usize = 64;
const MAX_PORTS: usize = 1024;
/// Interfaces are set up, and bounce, within this time of a boot.
const STARTING_S: f64 = 300.0;
/// What is true of a device, as against what happened to it.
const DEVICE_FACTS: [Fact; 7] = [
    Fact::Driver,
    Fact::Pci,
    Fact::Ibdev,
    Fact::Controller,
    Fact::Transport,
    Fact::FwVersion,
    Fact::FailedStep,
];

#[derive(Default)]
pub struct Boot {
    pub host: Option<String>,
    /// How many earlier boots of this host have events.
    pub number: u32,
    /// The input in which the boot was first seen.
    pub input: Option<usize>,
    /// The boot with events that this boot follows.
    pub previous: Option<usize>,
    pub is_kdump: bool,
    pub ended_at_line: Option<u64>,
    pub ended_in_kdump: bool,
    pub adapters: Vec<Facts>,
    /// The ports that have been up. Their names are never shown.
    ports_up: HashSet<String>,
    controllers: Vec<Facts>,
    /// What belongs to no one device, such as the transports in use.
    pub general: Facts,
}

impl Boot {
    pub fn new(host: Option<String>, number: u32) -> Self {
        Self {
            host,
            number,
            ..Self::default()
        }
    }

    /// Whether a node is still setting up its interfaces at this uptime.
    pub fn is_starting(uptime: Option<f64>) -> bool {
        uptime.is_some_and(|uptime| uptime < STARTING_S)
    }

    pub fn mask(&mut self, mask: Mask) {
        // Every field is named, so that a new field cannot be forgotten here.
        let Self {
            host,
            adapters,
            controllers,
            general,
            ports_up: _,
            number: _,
            input: _,
            previous: _,
            is_kdump: _,
            ended_at_line: _,
            ended_in_kdump: _,
        } = self;
        *host = host.as_deref().map(|host| mask("host", host));
        for facts in adapters.iter_mut().chain(controllers).chain([general]) {
            facts.mask(mask);
        }
    }

    /// Keeps what a message shows of its device. What is about no device is kept only from context.
    pub fn learn(&mut self, facts: &Facts, is_context: bool) {
        if facts.has(Fact::Controller) {
            learn_device(&mut self.controllers, Fact::Controller, facts);
        } else if facts.has(Fact::Pci) && device::names_rdma_device(facts) {
            learn_device(&mut self.adapters, Fact::Pci, facts);
        } else if is_context {
            self.general.merge(facts);
        }
        for fact in [Fact::Cable, Fact::JobNetwork] {
            if let Some(value) = facts.get(fact) {
                self.general.add(fact, value.clone());
            }
        }
    }

    /// Takes a message about a port's link, and returns its facts with whether the port had been up.
    /// Returns `None` for the "down" that a driver says when it opens a port that has no link yet.
    pub fn follow_port(&mut self, facts: &Facts, uptime: Option<f64>) -> Option<Facts> {
        let name = [Fact::Pci, Fact::Netdev, Fact::Ibdev]
            .into_iter()
            .find_map(|fact| facts.text(fact))
            .unwrap_or_default();
        let mut with_history = facts.clone();
        if facts.has(Fact::LinkState) {
            if self.ports_up.len() < MAX_PORTS {
                self.ports_up.insert(name.to_owned());
            }
            return Some(with_history);
        }
        if self.ports_up.contains(name) {
            with_history.add(Fact::WasActive, "yes");
        }
        let has_seen_driver_start = self
            .adapter(facts)
            .is_some_and(|adapter| adapter.has(Fact::FwVersion));
        let shows_whole_history = Self::is_starting(uptime) || has_seen_driver_start;
        if shows_whole_history && !with_history.has(Fact::WasActive) {
            return None;
        }
        Some(with_history)
    }

    /// The RDMA adapter in the slot that `facts` names, and that very function if it is known.
    pub fn adapter(&self, facts: &Facts) -> Option<&Facts> {
        let address = facts.text(Fact::Pci)?;
        let is_in_slot =
            |known: &&Facts| known.text(Fact::Pci).map(pci_slot) == Some(pci_slot(address));
        self.adapters
            .iter()
            .find(|known| known.is(Fact::Pci, address))
            .or_else(|| self.adapters.iter().find(is_in_slot))
    }

    /// What an NVMe controller has shown of itself, such as its transports.
    pub fn controller(&self, name: &str) -> Option<&Facts> {
        self.controllers
            .iter()
            .find(|known| known.is(Fact::Controller, name))
    }
}

/// Adds a message's facts to the device that has the same `key`, or to a new device.
fn learn_device(devices: &mut Vec<Facts>, key: Fact, facts: &Facts) {
    let index = devices
        .iter()
        .position(|known| known.get(key) == facts.get(key))
        .unwrap_or(devices.len());
    if index == devices.len() && index < MAX_DEVICES {
        devices.push(Facts::default());
    }
    let Some(known) = devices.get_mut(index) else {
        return;
    };
    for (fact, value) in facts.iter() {
        // Each message may narrow a controller's transport down, so all of those values are kept.
        if DEVICE_FACTS.contains(&fact) && (fact == Fact::Transport || !known.has(fact)) {
            known.add(fact, value.clone());
        }
    }
}
