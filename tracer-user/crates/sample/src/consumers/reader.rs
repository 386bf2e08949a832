//! What a consumer tells of itself, and what it can be asked.

use qptrace_target::layout::FieldSet;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, LoadedModules, MissingField, ReadResult,
};
use qptrace_trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

use super::anchors::Anchors;
use super::device_tree::DeviceTree;
use super::discovery::{Search, Step};
use super::mounts::Mounts;
use crate::rdma::discovery::Miss;

/// No consumer has more connections, disks or mounts than this.
pub const MAX_LIST: usize = 1 << 14;

type Opened = Result<Box<dyn Reader>, MissingField>;

/// All that qptrace knows of one consumer.
pub struct ConsumerSpec {
    /// The module that owns the consumer's QPs.
    pub module: &'static str,
    pub kind: ServiceKind,
    pub fields: &'static [FieldSet],
    /// Lists an address in each client, from which `discovery` starts. An empty list is the proof
    /// that the module has no client, so this function should need as little of the layout as it
    /// can.
    pub roots: fn(&Search) -> Result<Vec<KernelAddress>, Miss>,
    pub discovery: &'static [Step],
    pub open: fn(&Layout, &Node) -> Opened,
}

/// A consumer whose layout is known.
pub trait Reader {
    /// What a QP is there for. `None` unless the consumer's structs prove to be this QP's.
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves>;

    /// The consumer's connections, but for those that are being taken away on purpose.
    fn clients(&self, _: &Node) -> ReadResult<Vec<Client>> {
        Ok(Vec::new())
    }

    /// Whether any client seems to be down. This is for a reader that cannot list its clients.
    fn is_in_doubt(&self, _: &Node) -> ReadResult<bool> {
        Ok(false)
    }
}

/// What the RDMA core knows of a consumer's QP.
pub struct Connection {
    pub qp: KernelAddress,
    pub context: Option<KernelAddress>,
    pub cq_context: Option<KernelAddress>,
    pub peer: Option<Peer>,
}

/// A time that the kernel keeps.
#[derive(Clone, Copy)]
pub enum Stamp {
    Jiffies(u32),
    /// So many seconds before these jiffies.
    SecondsBefore(u64, u32),
    SecondsAgo(u64),
    Nanoseconds(u64),
}

impl Stamp {
    /// When a timer was started that gives up on a connection after `seconds`, and that runs out at
    /// the jiffies `expires`. Negative seconds mean never, and start no timer.
    pub fn start_of_timer(seconds: u64, expires: u64) -> Option<(Self, Dating)> {
        let was_started = (seconds as i32) >= 0 && expires != 0;
        let start = Self::SecondsBefore(seconds, expires as u32);
        was_started.then_some((start, Dating::LossTimer))
    }
}

/// A storage client's connection to one server or target.
#[derive(Default)]
pub struct Client {
    pub serves: Serves,
    pub state: ConsumerState,
    pub peer: Option<Peer>,
    /// The `ib_device` that the connection uses.
    pub device: Option<KernelAddress>,
    pub port: Option<u32>,
    /// The connection has been down since each of these times, at the latest.
    pub dates: Vec<(Stamp, Dating)>,
    pub attempts: Option<u32>,
    /// The file systems on the connection that have no disk.
    pub superblocks: Vec<KernelAddress>,
    /// The processes whose calls wait for the connection.
    pub callers: Vec<u32>,
}

/// What a consumer's reader may use of the node.
pub struct Node<'a> {
    pub memory: &'a dyn KernelMemory,
    pub mounts: Option<&'a Mounts>,
    pub anchors: &'a Anchors,
    pub loaded: &'a LoadedModules,
    /// The `ib_device`s and the time of day are known only while clients are listed.
    pub rdma_devices: &'a [KernelAddress],
    pub unix_seconds: u64,
}

/// The index of an element in an array. Only the first is known without the size of the elements.
pub fn place_in(array: KernelAddress, element: KernelAddress, size: Option<Field>) -> Option<u32> {
    match element.0.checked_sub(array.0)? {
        0 => Some(0),
        distance => distance.checked_div(size?.size.into())?.try_into().ok(),
    }
}

/// Whether the block device is this disk, or one of its partitions.
pub fn is_on_disk(device: &str, disk: &str) -> bool {
    let separator = if disk.ends_with(|last: char| last.is_ascii_digit()) {
        "p"
    } else {
        ""
    };
    let is_number = |text: &str| text.parse::<u16>().is_ok();
    let rest = device.strip_prefix(disk);
    rest.is_some_and(|rest| rest.is_empty() || rest.strip_prefix(separator).is_some_and(is_number))
}

impl<'a> Node<'a> {
    /// A node of which only the memory and the anchors are known.
    pub fn on(memory: &'a dyn KernelMemory, anchors: &'a Anchors) -> Self {
        static NO_MODULES: LoadedModules = LoadedModules::new();
        Self {
            memory,
            mounts: None,
            anchors,
            loaded: &NO_MODULES,
            rdma_devices: &[],
            unix_seconds: 0,
        }
    }

    pub fn symbol(
        &self,
        module: &'static str,
        name: &'static str,
    ) -> Result<KernelAddress, MissingField> {
        self.anchors.symbol(self.memory, module, name)
    }

    /// Describes the SCSI host that is the parent of this device, with its disks and mounts.
    pub fn scsi_host_above(
        &self,
        tree: &DeviceTree,
        kind: ServiceKind,
        device: KernelAddress,
    ) -> ReadResult<Serves> {
        let host = tree.parent(self.memory, device)?;
        let serves = Serves {
            controller: Some(tree.name(self.memory, host)?),
            ..Serves::new(kind)
        };
        Ok(self.with_disks(serves, tree.disks(self.memory, host).unwrap_or_default()))
    }

    /// Adds these disks to `serves`, and what is mounted from them.
    pub fn with_disks(&self, serves: Serves, mut disks: Vec<String>) -> Serves {
        disks.sort();
        let is_ours = |_, device: &str| disks.iter().any(|disk| is_on_disk(device, disk));
        let mounts = if disks.is_empty() {
            Vec::new()
        } else {
            self.mount_points(is_ours)
        };
        Serves {
            disks,
            mounts,
            ..serves
        }
    }

    /// The mount points of some file systems. `wanted` picks them by their superblocks and their
    /// devices' names.
    pub fn mount_points(&self, wanted: impl Fn(KernelAddress, &str) -> bool) -> Vec<String> {
        let found = self.mounts.map(|mounts| mounts.paths(self.memory, wanted));
        found.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::is_on_disk;

    #[test]
    fn a_partition_is_on_its_disk_and_a_longer_name_is_not() {
        for (device, disk) in [
            ("nvme0n1", "nvme0n1"),
            ("nvme0n1p2", "nvme0n1"),
            ("sda12", "sda"),
        ] {
            assert!(is_on_disk(device, disk), "{device}");
        }
        for (device, disk) in [("nvme0n10", "nvme0n1"), ("sdaa", "sda"), ("sdaa1", "sda")] {
            assert!(!is_on_disk(device, disk), "{device}");
        }
    }
}
