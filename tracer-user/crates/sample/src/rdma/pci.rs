//! Which PCI functions are RDMA cards.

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
/// InfiniBand has a class among the network controllers and one among the buses; then Omni-Path.
const RDMA_CLASSES: [u32; 3] = [0x0207, 0x0c06, 0x0208];

fn is_rdma_card(function: &PciFunction) -> bool {
    RDMA_CLASSES.contains(&(function.class >> 8))
        || (function.vendor, function.class >> 16) == (MELLANOX, NETWORK_CLASS)
}

/// Virtual functions are left out: those often wait for a guest with no driver.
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
    match functions
        .iter()
        .find(|function| function.address == address)
    {
        Some(function) => {
            let driver = function.driver.as_deref();
            function.is_reserved || driver.is_some_and(|driver| !is_rdma_driver(driver))
        }
        // A card leaves the bus with all of its functions, so this was a virtual one.
        None => functions
            .iter()
            .any(|other| is_rdma_card(other) && bus(&other.address) == bus(address)),
    }
}

pub struct BoundFunction {
    pub address: String,
    /// The driver's own struct for it.
    pub data: KernelAddress,
    /// Its `struct device`.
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
        let f = &self.fields;
        let read = |link: KernelAddress| {
            let device = memory.pointer(link - f.link + f.device).ok()?;
            let [name, data] = memory
                .fields(device, [f.name, f.data])
                .ok()?
                .map(KernelAddress);
            Some(BoundFunction {
                address: memory.string(name, 64).ok()?,
                data: data.non_null()?,
                device,
            })
        };
        let private = memory.pointer(self.driver + f.private);
        let links = private.and_then(|private| memory.list(private + f.devices, MAX_FUNCTIONS));
        links.into_iter().flatten().filter_map(read).collect()
    }

    /// A virtual function points at its physical one, where that points at a struct of another kind.
    pub fn is_virtual(&self, memory: &dyn KernelMemory, function: &BoundFunction) -> bool {
        let is_virtual = || {
            let (member, bus_type) = self.fields.whole_device.zip(self.fields.bus_type)?;
            let physical = memory.follow(function.device - member, self.fields.physical?)?;
            let pci = memory.follow(function.device, bus_type)?;
            Some(memory.follow(physical + member, bus_type)? == pci)
        };
        is_virtual() == Some(true)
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
