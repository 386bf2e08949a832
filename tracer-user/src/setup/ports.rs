//! Each port's GID table, and the MTUs of the interfaces that RDMA traffic follows.
//!
//! The RDMA core answers for GIDs from its cache. A port's `state`, `rate` and `lid` would ask firmware.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use qptrace_target::live::sysfs::{names, read_text};
use serde::Serialize;

use super::DEVICES;

const INTERFACES: &str = "sys/class/net";
const ARPHRD_INFINIBAND: &str = "32";

#[derive(Serialize)]
pub struct GidTable {
    pub device: String,
    pub port: u32,
    /// The entries that are in use.
    pub gids: Vec<Gid>,
}

#[derive(Serialize)]
pub struct Gid {
    pub index: u32,
    pub address: IpAddr,
    /// As the kernel has it: `IB/RoCE v1` or `RoCE v2`.
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// Only a RoCE or iWARP entry has an interface.
    pub netdev: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkLayer {
    Ethernet,
    Infiniband,
}

#[derive(Serialize)]
pub struct Interface {
    pub netdev: String,
    pub link_layer: LinkLayer,
    pub mtu: u32,
}

pub fn gid_tables(root: &Path) -> Vec<GidTable> {
    let mut tables = Vec::new();
    for device in names(root.join(DEVICES)) {
        let ports = root.join(DEVICES).join(&device).join("ports");
        for port in numbers_in(&ports) {
            let directory = ports.join(port.to_string());
            let indexes = numbers_in(&directory.join("gids")).into_iter();
            tables.push(GidTable {
                device: device.clone(),
                port,
                gids: indexes.filter_map(|index| gid(&directory, index)).collect(),
            });
        }
    }
    tables
}

fn numbers_in(directory: &Path) -> BTreeSet<u32> {
    let all = names(directory);
    all.iter().filter_map(|name| name.parse().ok()).collect()
}

fn gid(port: &Path, index: u32) -> Option<Gid> {
    let read = |table: &str| read_text(port.join(table).join(index.to_string()));
    let address: Ipv6Addr = read("gids")?.parse().ok()?;
    // An empty entry is all zeros, or on InfiniBand only the subnet's prefix.
    let interface_id = address.to_bits() as u64;
    if interface_id == 0 {
        return None;
    }
    Some(Gid {
        index,
        address: address.to_canonical(),
        kind: read("gid_attrs/types"),
        netdev: read("gid_attrs/ndevs"),
    })
}

/// The interfaces that the GID tables name, and those of IPoIB.
pub fn interfaces(root: &Path, tables: &[GidTable]) -> Vec<Interface> {
    let gids = tables.iter().flat_map(|table| &table.gids);
    let with_gids: BTreeSet<_> = gids.filter_map(|gid| gid.netdev.as_ref()).collect();
    let mut interfaces = Vec::new();
    for netdev in names(root.join(INTERFACES)) {
        let directory = root.join(INTERFACES).join(&netdev);
        let link_layer = if read_text(directory.join("type")).as_deref() == Some(ARPHRD_INFINIBAND)
        {
            LinkLayer::Infiniband
        } else if with_gids.contains(&netdev) {
            LinkLayer::Ethernet
        } else {
            continue;
        };
        if let Some(mtu) = read_text(directory.join("mtu")).and_then(|mtu| mtu.parse().ok()) {
            interfaces.push(Interface {
                netdev,
                link_layer,
                mtu,
            });
        }
    }
    interfaces
}
