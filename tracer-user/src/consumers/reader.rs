//! What a consumer tells of itself, and what it can be asked.

use super::mounts::Mounts;
use crate::target::layout::FieldSet;
use crate::target::{KernelAddress, KernelMemory, Layout, ReadResult};
use crate::trace::{ConsumerState, Dating, Peer, Serves};

/// No consumer has more connections, disks or mounts than this.
pub const MAX_LIST: usize = 1 << 14;

/// Finds a module's symbol by its name.
pub type Lookup<'a> = &'a dyn Fn(&str, &str) -> Option<KernelAddress>;

pub struct ConsumerSpec {
    /// The module that owns its QPs.
    pub module: &'static str,
    pub fields: &'static [FieldSet],
    /// The symbol of a list that is empty unless it has a client, which needs no layout to tell.
    pub client_list: Option<&'static str>,
    pub open: fn(&Layout, Lookup) -> Option<Box<dyn Reader>>,
}

pub trait Reader {
    /// `None` unless the consumer's structs prove to be this QP's.
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves>;

    /// Its connections, but for those that are being taken away on purpose.
    fn clients(&self, _: &Node, _devices: &[KernelAddress]) -> ReadResult<Vec<Client>> {
        Ok(Vec::new())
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

#[derive(Default)]
pub struct Client {
    pub serves: Serves,
    pub state: ConsumerState,
    pub peer: Option<Peer>,
    /// An `ib_device`, and its port.
    pub device: Option<KernelAddress>,
    pub port: Option<u32>,
    /// It has been down since each of these, at the latest.
    pub dates: Vec<(Stamp, Dating)>,
    pub attempts: Option<u32>,
    /// The file systems on it that have no disk, and the processes whose calls wait for it.
    pub superblocks: Vec<KernelAddress>,
    pub callers: Vec<u32>,
}

pub struct Node<'a> {
    pub memory: &'a dyn KernelMemory,
    pub mounts: Option<&'a Mounts>,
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

impl Node<'_> {
    /// `serves` with these disks, and with what is mounted from them.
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

    /// Of the file systems that are `wanted`, by their superblocks and their devices' names.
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
