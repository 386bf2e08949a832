//! Each adapter's description and health.

use std::collections::BTreeMap;

use super::interfaces::Interfaces;
use super::{Pass, Selection};
use crate::rdma::ib_core::Device;
use crate::target::{KernelAddress, Target};
use crate::trace::{Adapter, BootTime, DeviceFault, Record};

struct Known {
    address: KernelAddress,
    adapter: Adapter,
    fault: Option<DeviceFault>,
    is_new: bool,
}

impl Known {
    fn description(&self) -> Record {
        Record::Adapter(Box::new(self.adapter.clone()))
    }

    fn health(&self, t: BootTime) -> Record {
        let (device, fault) = (self.adapter.device.clone(), self.fault.clone());
        Record::Health { t, device, fault }
    }
}

#[derive(Default)]
pub struct Adapters(BTreeMap<String, Known>);

pub fn describe(target: &dyn Target, device: &Device) -> Adapter {
    Adapter {
        device: device.name.clone(),
        driver: device.module.map(str::to_owned),
        pci_address: target.bus_address(&device.name),
        ..Adapter::default()
    }
}

impl Adapters {
    pub(super) fn pass(
        &mut self,
        pass: &Pass,
        selection: &Selection,
        interfaces: &Interfaces,
        records: &mut Vec<Record>,
    ) {
        let Ok(devices) = &pass.devices else { return };
        let mut before = std::mem::take(&mut self.0);
        for device in devices.iter().filter(|own| selection.has_device(&own.name)) {
            let (address, known) = (device.address, before.remove(&device.name));
            let known = known.filter(|known| known.address == address);
            let is_new = known.is_none();
            let (adapter, fault) = match known {
                Some(known) => (known.adapter, known.fault),
                None => (describe(pass.target, device), None),
            };
            let mut known = Known {
                address,
                adapter,
                fault,
                is_new,
            };
            // A failed read is no news of recovery.
            if let Ok(driver) = pass.readers.driver(device.module)
                && let Ok(fault) = driver.fault(pass.memory, address)
                && (is_new || fault != known.fault)
            {
                known.fault = fault;
                records.push(known.health(pass.t));
            }
            let modes = interfaces.modes(&device.name);
            if is_new || modes != known.adapter.ipoib {
                known.adapter.ipoib = modes;
                records.push(known.description());
            }
            self.0.insert(device.name.clone(), known);
        }
    }

    pub(super) fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        for known in self.0.values() {
            records.extend([known.description(), known.health(t)]);
        }
    }

    /// Those that the last pass was the first to see.
    pub fn appeared(&self) -> impl Iterator<Item = &str> {
        let new = self.0.iter().filter(|(_, known)| known.is_new);
        new.map(|(device, _)| device.as_str())
    }

    /// Whether it is there, and its driver has not given up on it.
    pub fn is_sound(&self, device: &str) -> bool {
        self.0.get(device).is_some_and(|own| own.fault.is_none())
    }

    /// Gives the adapter's new record, if its firmware or board is news.
    pub fn set_versions(&mut self, device: &str, versions: [Option<String>; 2]) -> Option<Record> {
        let known = self.0.get_mut(device)?;
        let before = known.adapter.clone();
        [known.adapter.firmware, known.adapter.board] = versions;
        (known.adapter != before).then(|| known.description())
    }
}
