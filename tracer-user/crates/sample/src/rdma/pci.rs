//! Which PCI functions are RDMA cards, and which of them a driver is bound to.

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, PciFunction};
use qptrace_trace::UnboundCard;

offsets! {
    pub struct PciFields in "vmlinux" {
        pub driver_name: "pci_driver.name",
        pub device_name: "pci_dev.dev.kobj.name",
    }
}

offsets! {
    struct BindingFields in "vmlinux" {
        private: "pci_driver.driver.p",
        devices: "driver_private.klist_devices.k_list",
        link: "device_private.knode_driver.n_node",
        device: "device_private.device",
        name: "device.kobj.name",
        data: "device.driver_data",
    }
    optional {
        bus_type: "device.bus",
        whole_device: "pci_dev.dev",
        physical: "pci_dev.physfn",
    }
}

pub const FIELDS: &[FieldSet] = &[PciFields::FIELDS, BindingFields::FIELDS];

const MAX_FUNCTIONS: usize = 1 << 12;

const MELLANOX: u32 = 0x15b3;
const NETWORK_CLASS: u32 = 0x02;
/// These are InfiniBand's classes among the network controllers and among the buses, and
/// Omni-Path's.
const RDMA_CLASSES: [u32; 3] = [0x0207, 0x0c06, 0x0208];

fn is_rdma_card(function: &PciFunction) -> bool {
    let is_mellanox_network = function.vendor == MELLANOX && function.class >> 16 == NETWORK_CLASS;
    is_mellanox_network || RDMA_CLASSES.contains(&(function.class >> 8))
}

/// Describes the function if it is an RDMA card with no driver. Virtual functions are left out,
/// because they often have no driver while they wait for a guest.
pub fn unbound_card(function: &PciFunction) -> Option<UnboundCard> {
    let is_unbound = is_rdma_card(function) && function.driver.is_none() && !function.is_virtual;
    is_unbound.then(|| UnboundCard {
        pci_id: format!("{:04x}:{:04x}", function.vendor, function.device),
        pci_address: function.address.clone(),
        reason: None,
    })
}

/// Whether a function that has no RDMA device any more was taken away on purpose.
pub fn was_let_go(
    address: &str,
    functions: &[PciFunction],
    is_rdma_driver: fn(&str) -> bool,
) -> bool {
    fn bus(address: &str) -> Option<&str> {
        Some(address.rsplit_once(':')?.0)
    }
    let Some(function) = functions
        .iter()
        .find(|function| function.address == address)
    else {
        // A card leaves the bus with all of its functions. If some remain, this was a virtual one.
        let is_sibling =
            |other: &PciFunction| is_rdma_card(other) && bus(&other.address) == bus(address);
        return functions.iter().any(is_sibling);
    };
    let driver = function.driver.as_deref();
    function.is_reserved || driver.is_some_and(|driver| !is_rdma_driver(driver))
}

pub struct BoundFunction {
    pub address: String,
    /// The driver's struct for the function.
    pub data: KernelAddress,
    /// The function's `struct device`.
    device: KernelAddress,
}

/// The functions that one PCI driver is bound to.
pub struct BoundDevices {
    fields: BindingFields,
    driver: KernelAddress,
}

impl BoundDevices {
    pub fn new(layout: &Layout, driver: KernelAddress) -> Result<Self, MissingField> {
        let fields = BindingFields::resolve(layout)?;
        Ok(Self { fields, driver })
    }

    pub fn list(&self, memory: &dyn KernelMemory) -> Vec<BoundFunction> {
        let fields = &self.fields;
        let read = |link: KernelAddress| {
            let device = memory.pointer(link - fields.link + fields.device).ok()?;
            let [name, data] = memory
                .fields(device, [fields.name, fields.data])
                .ok()?
                .map(KernelAddress);
            Some(BoundFunction {
                address: memory.string(name, 64).ok()?,
                data: data.non_null()?,
                device,
            })
        };
        let private = memory.pointer(self.driver + fields.private);
        let links =
            private.and_then(|private| memory.list(private + fields.devices, MAX_FUNCTIONS));
        links.into_iter().flatten().filter_map(read).collect()
    }

    /// In a virtual function, `physfn` points at the physical function. In a physical function, the
    /// same word points at a struct that is no PCI device.
    pub fn is_virtual(&self, memory: &dyn KernelMemory, function: &BoundFunction) -> bool {
        let points_at_pci_device = || {
            let (member, bus_type) = self.fields.whole_device.zip(self.fields.bus_type)?;
            let physical = memory.follow(function.device - member, self.fields.physical?)?;
            let pci = memory.follow(function.device, bus_type)?;
            Some(memory.follow(physical + member, bus_type)? == pci)
        };
        points_at_pci_device() == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_was_let_go_if_another_driver_has_it_or_its_card_is_still_there() {
        let card = |driver: &str| PciFunction {
            address: "0000:3b:00.0".to_owned(),
            class: 0x02_07_00,
            vendor: MELLANOX,
            device: 0x101b,
            driver: Some(driver.to_owned()),
            is_virtual: false,
            is_reserved: false,
        };
        let is_mlx5 = |driver: &str| driver == "mlx5_core";
        assert!(was_let_go("0000:3b:00.0", &[card("vfio-pci")], is_mlx5));
        assert!(!was_let_go("0000:3b:00.0", &[card("mlx5_core")], is_mlx5));
        assert!(was_let_go("0000:3b:00.2", &[card("mlx5_core")], is_mlx5));
        assert!(!was_let_go("0000:af:00.0", &[card("mlx5_core")], is_mlx5));
    }
}
