//! The node's settings that matter to jobs, as `check` lists them.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use super::names::counted;
use crate::setup::{Gid, GidTable, GpuPath, Interface, LinkLayer, Setup};

/// A table with more entries is cut short. The JSON has them all.
const SHOWN_GIDS: usize = 8;

/// No lines on a node that has no RDMA port.
pub fn lines(setup: &Setup) -> Vec<String> {
    if setup.gid_tables.is_empty() {
        return Vec::new();
    }
    let mut facts = Vec::new();
    if !setup.gpus.is_empty() {
        facts.extend(setup.gpu_paths.iter().map(acs));
        if setup.gpu_paths.is_empty() {
            facts.push("ACS: no adapter shares a PCIe switch with a GPU.".to_owned());
        }
        facts.push(peer_memory(&setup.peer_memory));
    }
    for limit in &setup.memlock {
        let amount = limit.bytes.map(|bytes| ByteSize(bytes).to_string());
        facts.push(format!(
            "Locked memory (ulimit -l) of {}: {}.",
            limit.daemon.unwrap_or("this shell"),
            amount.as_deref().unwrap_or("unlimited")
        ));
    }
    facts.extend(mtus(&setup.interfaces, LinkLayer::Ethernet));
    facts.extend(mtus(&setup.interfaces, LinkLayer::Infiniband));
    facts.extend(setup.gid_tables.iter().flat_map(gid_table));
    let mut lines =
        vec!["Settings that matter to jobs (they do not change the status):".to_owned()];
    lines.extend(facts.iter().map(|fact| format!("  {fact}")));
    lines
}

fn acs(path: &GpuPath) -> String {
    let ends = format!(
        "ACS between {} and GPU {}",
        path.device,
        path.gpus.join(", ")
    );
    if !path.redirecting.is_empty() {
        format!(
            "{ends}: on, at {}. It can slow or break GPUDirect RDMA.",
            path.redirecting.join(", ")
        )
    } else if !path.unread.is_empty() {
        format!("{ends}: not read at {}.", path.unread.join(", "))
    } else {
        format!("{ends}: off.")
    }
}

fn peer_memory(providers: &[String]) -> String {
    if providers.is_empty() {
        "Peer-memory module: none is loaded. Only programs that use DMA-BUF can register GPU memory.".to_owned()
    } else {
        format!("Peer-memory module: {}.", providers.join(", "))
    }
}

fn mtus(interfaces: &[Interface], link_layer: LinkLayer) -> Option<String> {
    let mut by_mtu = BTreeMap::<u32, Vec<&str>>::new();
    for interface in interfaces {
        if interface.link_layer == link_layer {
            by_mtu
                .entry(interface.mtu)
                .or_default()
                .push(&interface.netdev);
        }
    }
    let groups: Vec<_> = by_mtu
        .iter()
        .map(|(mtu, netdevs)| format!("{mtu} on {}", netdevs.join(", ")))
        .collect();
    let network = match link_layer {
        LinkLayer::Ethernet => "Ethernet",
        LinkLayer::Infiniband => "IPoIB",
    };
    match &groups[..] {
        [] => None,
        [only] => Some(format!("{network} MTU: {only}.")),
        _ => Some(format!("{network} MTUs differ: {}.", groups.join("; "))),
    }
}

fn gid_table(table: &GidTable) -> Vec<String> {
    let port = format!("GIDs of {}/{}", table.device, table.port);
    if table.gids.is_empty() {
        return vec![format!("{port}: none.")];
    }
    let mut lines = vec![format!("{port}:")];
    lines.extend(table.gids.iter().take(SHOWN_GIDS).map(gid));
    if table.gids.len() > SHOWN_GIDS {
        let rest = counted(table.gids.len() - SHOWN_GIDS, "more GID");
        lines.push(format!("  and {rest}; --json lists them"));
    }
    lines
}

fn gid(gid: &Gid) -> String {
    let entry = format!("  {}  {}", gid.index, gid.address);
    match (&gid.kind, &gid.netdev) {
        (Some(kind), Some(netdev)) => format!("{entry} ({kind}, {netdev})"),
        _ => entry,
    }
}
