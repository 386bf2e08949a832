//! What sysfs would have shown of a dumped kernel's RDMA devices and PCI functions.

use anyhow::Result;

use crate::btf::Btf;
use crate::layout::offsets;
use crate::{KernelAddress, KernelMemory, PciFunction, ReadResult};

offsets! {
    struct DeviceFields in "vmlinux" {
        subsystems: "kset.list",
        subsystem_link: "subsys_private.subsys.kobj.entry",
        subsystem_name: "subsys_private.subsys.kobj.name",
        members: "subsys_private.klist_devices.k_list",
        bus_link: "device_private.knode_bus.n_node",
        owner: "device_private.device",
        name: "device.kobj.name",
        parent: "device.parent",
        driver: "device.driver",
        driver_name: "device_driver.name",
        function: "pci_dev.dev",
        class: "pci_dev.class",
        vendor: "pci_dev.vendor",
        model: "pci_dev.device",
    }
    optional {
        class_link: "device_private.knode_class.n_node",
        /// Before Linux 5.1 the link is in the device itself.
        old_class_link: "device.knode_class.n_node",
        physical_function: "pci_dev.physfn",
        reserved_for: "pci_dev.dev.driver_override.name|pci_dev.driver_override",
    }
}

const MAX_LIST: usize = 1 << 16;
const MAX_NAME: usize = 64;

#[derive(Default)]
pub struct Devices {
    /// Each RDMA device's name, and the name of its parent device.
    pub rdma: Vec<(String, Option<String>)>,
    pub pci: Vec<PciFunction>,
}

impl Devices {
    /// `classes` and `buses` are the addresses of the kernel's pointers to those two sets.
    pub fn read(
        memory: &dyn KernelMemory,
        btf: &Btf,
        classes: KernelAddress,
        buses: KernelAddress,
    ) -> Result<Self> {
        let fields = DeviceFields::resolve(&btf.layout(DeviceFields::FIELDS.paths(), false))?;
        let model = DriverModel { memory, fields };
        Ok(Self {
            rdma: model.rdma_devices(classes)?,
            pci: model.pci_functions(buses)?,
        })
    }
}

/// Reads the kernel's lists of devices.
struct DriverModel<'a> {
    memory: &'a dyn KernelMemory,
    fields: DeviceFields,
}

impl DriverModel<'_> {
    /// The string that the pointer at `pointer` leads to.
    fn text(&self, pointer: KernelAddress) -> ReadResult<String> {
        self.memory.string(self.memory.pointer(pointer)?, MAX_NAME)
    }

    /// The links of the devices in the class or on the bus that is called `name`.
    fn members(&self, set: KernelAddress, name: &str) -> ReadResult<Vec<KernelAddress>> {
        let Self { memory, fields } = self;
        for link in memory.list(memory.pointer(set)? + fields.subsystems, MAX_LIST)? {
            let subsystem = link - fields.subsystem_link;
            if self.text(subsystem + fields.subsystem_name)? == name {
                return memory.list(subsystem + fields.members, MAX_LIST);
            }
        }
        Ok(Vec::new())
    }

    fn rdma_devices(&self, classes: KernelAddress) -> ReadResult<Vec<(String, Option<String>)>> {
        let Self { memory, fields } = self;
        let mut devices = Vec::new();
        for link in self.members(classes, "infiniband")? {
            let device = match (fields.class_link, fields.old_class_link) {
                (Some(in_private), _) => memory.pointer(link - in_private + fields.owner)?,
                (None, Some(in_device)) => link - in_device,
                (None, None) => break,
            };
            let parent = memory.pointer(device + fields.parent)?.non_null();
            let parent = parent
                .map(|parent| self.text(parent + fields.name))
                .transpose()?;
            devices.push((self.text(device + fields.name)?, parent));
        }
        devices.sort();
        Ok(devices)
    }

    fn pci_functions(&self, buses: KernelAddress) -> ReadResult<Vec<PciFunction>> {
        let Self { memory, fields } = self;
        let mut all = Vec::new();
        for link in self.members(buses, "pci")? {
            let device = memory.pointer(link - fields.bus_link + fields.owner)?;
            all.push(device - fields.function);
        }
        all.sort();

        let mut functions = Vec::new();
        for &function in &all {
            let device = function + fields.function;
            let [class, vendor, model] =
                memory.fields(function, [fields.class, fields.vendor, fields.model])?;
            let driver = memory.pointer(device + fields.driver)?.non_null();
            // A physical function keeps something else in the same place.
            let physical = memory.optional(function, fields.physical_function)?;
            let is_listed = |address| all.binary_search(&KernelAddress(address)).is_ok();
            functions.push(PciFunction {
                address: self.text(device + fields.name)?,
                class: class as u32,
                vendor: vendor as u32,
                device: model as u32,
                driver: driver
                    .map(|driver| self.text(driver + fields.driver_name))
                    .transpose()?,
                is_reserved: memory.optional(function, fields.reserved_for)? > Some(0),
                is_virtual: physical.is_some_and(is_listed),
            });
        }
        functions.sort_by(|left, right| left.address.cmp(&right.address));
        Ok(functions)
    }
}
