//! A SCSI host and its disks, as SRP and iSER have them.

use super::reader::{MAX_LIST, Node};
use crate::target::layout::{FieldSet, offsets};
use crate::target::{KernelAddress, ReadResult};
use crate::trace::{Serves, ServiceKind};

offsets! {
    pub struct ScsiHosts in "vmlinux" {
        number: "Scsi_Host.host_no",
        devices: "Scsi_Host.__devices",
        next_device: "scsi_device.siblings",
        queue: "scsi_device.request_queue",
    }
    optional {
        disk: "request_queue.disk",
        name: "gendisk.disk_name",
        /// Before Linux 5.15, a queue knows its disk only as its parent in sysfs.
        parent: "request_queue.kobj.parent",
        parents_name: "kobject.name",
    }
}

/// SCSI may be a module, so its structs are looked up in each of its users'.
pub const fn fields_in(module: &'static str) -> FieldSet {
    FieldSet {
        module,
        ..ScsiHosts::FIELDS
    }
}

impl ScsiHosts {
    pub fn served_by(
        &self,
        node: &Node,
        kind: ServiceKind,
        host: KernelAddress,
    ) -> ReadResult<Serves> {
        let memory = node.memory;
        let disk = |link: KernelAddress| {
            let queue = memory.follow(link - self.next_device, self.queue)?;
            let name = match self.disk {
                Some(disk) => memory.follow(queue, disk)? + self.name?,
                None => memory.follow(memory.follow(queue, self.parent?)?, self.parents_name?)?,
            };
            memory.string(name, 32).ok()
        };
        let devices = memory.list(host + self.devices, MAX_LIST)?;
        let serves = Serves {
            controller: Some(format!("host{}", memory.field(host, self.number)?)),
            ..Serves::new(kind)
        };
        Ok(node.with_disks(serves, devices.into_iter().filter_map(disk).collect()))
    }
}
