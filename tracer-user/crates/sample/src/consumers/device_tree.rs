//! The kernel's tree of devices, which sysfs shows. Its structs are the kernel's own, so it names
//! controllers and disks under any vendor's driver.

use qptrace_target::btf::Btf;
use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, ReadError, ReadResult, Symbols};

use super::reader::MAX_LIST;

offsets! {
    struct TreeFields in "vmlinux" {
        name: "device.kobj.name",
        parent: "device.parent",
        class: "device.class",
        private: "device.p",
        children: "device_private.klist_children.k_list",
        sibling: "device_private.knode_parent.n_node",
        device: "device_private.device",
        classes: "kset.list",
        next_class: "subsys_private.subsys.kobj.entry",
        class_name: "subsys_private.subsys.kobj.name",
        members: "subsys_private.klist_devices.k_list",
    }
    optional {
        next_member: "device_private.knode_class.n_node",
        /// Before Linux 5.1, the same link was in the device itself.
        old_next_member: "device.knode_class.n_node",
    }
}

pub const CLASSES: &str = "class_kset";
pub const BLOCK_CLASS: &str = "block_class";
const MAX_NAME: usize = 64;
/// A SCSI host has targets, a target has logical units, and a unit has a disk. iSCSI puts a session
/// between the first two.
const MAX_DEPTH: u32 = 4;
const MAX_DESCENDANTS: usize = 8 * MAX_LIST;

#[derive(Clone, Copy)]
pub struct DeviceTree {
    fields: TreeFields,
    classes: KernelAddress,
    block_class: KernelAddress,
}

impl DeviceTree {
    pub fn new(vmlinux: &Btf, symbols: &Symbols) -> Option<Self> {
        let layout = vmlinux.layout(TreeFields::FIELDS.paths(), false);
        Some(Self {
            fields: TreeFields::resolve(&layout).ok()?,
            classes: symbols.address(None, CLASSES)?,
            block_class: symbols.address(None, BLOCK_CLASS)?,
        })
    }

    pub fn name(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<String> {
        memory.string(memory.pointer(device + self.fields.name)?, MAX_NAME)
    }

    pub fn parent(
        &self,
        memory: &dyn KernelMemory,
        device: KernelAddress,
    ) -> ReadResult<KernelAddress> {
        memory.pointer(device + self.fields.parent)
    }

    /// Finds the class that sysfs shows as `class/NAME`.
    pub fn class(&self, memory: &dyn KernelMemory, name: &str) -> Option<KernelAddress> {
        let fields = &self.fields;
        let head = memory.pointer(self.classes).ok()? + fields.classes;
        let links = memory.list(head, MAX_LIST).ok()?;
        let mut classes = links.into_iter().map(|link| link - fields.next_class);
        classes.find(|class| {
            let text = memory.follow(*class, fields.class_name);
            text.is_some_and(|text| memory.string(text, MAX_NAME).is_ok_and(|text| text == name))
        })
    }

    /// The devices of a class.
    pub fn members(
        &self,
        memory: &dyn KernelMemory,
        class: KernelAddress,
    ) -> ReadResult<Vec<KernelAddress>> {
        let fields = &self.fields;
        let device = |link: KernelAddress| match (fields.next_member, fields.old_next_member) {
            (Some(next), _) => memory.pointer(link - next + fields.device),
            (None, Some(next)) => Ok(link - next),
            (None, None) => Err(ReadError::Implausible("a class has no list of devices")),
        };
        let links = memory.list(class + fields.members, MAX_LIST)?;
        links.into_iter().map(device).collect()
    }

    /// The names of the whole disks below a controller or a SCSI host.
    pub fn disks(&self, memory: &dyn KernelMemory, top: KernelAddress) -> ReadResult<Vec<String>> {
        let fields = &self.fields;
        let mut disks = Vec::new();
        let mut parents = vec![(top, 1)];
        let mut left = MAX_DESCENDANTS;
        while let Some((parent, depth)) = parents.pop() {
            let children = memory.list(
                memory.pointer(parent + fields.private)? + fields.children,
                left,
            )?;
            left -= children.len();
            for link in children {
                let child = memory.pointer(link - fields.sibling + fields.device)?;
                let class = memory.pointer(child + fields.class)?;
                if class == self.block_class {
                    disks.push(self.name(memory, child)?);
                } else if class.is_null() && depth < MAX_DEPTH {
                    parents.push((child, depth + 1));
                }
            }
        }
        Ok(disks)
    }
}
