//! Finds a device's table of ports, and the cached state in each `ib_port_data`.

use qptrace_target::KernelAddress;

use super::object::{Object, only, words};
use super::{Found, Miss, Search, Step, beside, pinned};
use crate::rdma::ib_core::MODULE;
use crate::rdma::port::STATES;

pub const STEPS: &[Step] = &[Step::new(MODULE, &["ib_device.port_data"], ports)];

const LEAST_ENTRY: u32 = 64;
const LARGEST_ENTRY: u32 = 1024;
// An entry starts with its device, the lengths of its tables of keys and of GIDs, and its flags.
const GID_COUNT: u32 = 12;
const CAPABILITIES: u32 = 16;
/// The state follows the cache's pointer to its GIDs, and the port's LMC.
const STATE_AFTER_GIDS: u32 = 12;

/// Finds the state in the first port's entry, which starts at `stride`. The entry gives the length
/// of its table of GIDs, and that table starts with its length too.
fn find_state(search: &Search, table: &Object, stride: u32) -> Option<u32> {
    let gids = words(CAPABILITIES + 8..stride).filter(|at| {
        let length = table
            .pointer(stride + at)
            .map(|gids| search.object(gids, 8).u32(0));
        length == Some(table.u32(stride + GID_COUNT))
            && (table.u32(stride + at + STATE_AFTER_GIDS) as usize) < STATES.len()
    });
    Some(only("a port's cache", gids).ok()? + STATE_AFTER_GIDS)
}

/// A device in switchdev mode has no GIDs, and then other members fit too. So each device gets a try.
fn ports(search: &Search) -> Found {
    let mut found = Err(Miss::NoObjects("RDMA device"));
    for device in search.device_addresses()? {
        found = ports_of(search, device);
        if found.is_ok() {
            break;
        }
    }
    found
}

/// Ports count from 1, so the table begins with an entry of zeros, whose length is the stride.
fn ports_of(search: &Search, device: KernelAddress) -> Found {
    let between = search.offset("ib_device.name")?..search.offset("ib_device.res")?;
    let device = search.object(device, between.end);
    let candidates = words(between).filter_map(|at| {
        let table = search.object(device.pointer(at)?, 2 * LARGEST_ENTRY);
        let stride = words(0..LARGEST_ENTRY).find(|at| !table.word(*at).is_null())?;
        if stride < LEAST_ENTRY || table.word(stride) != device.address {
            return None;
        }
        Some((at, stride, find_state(search, &table, stride)?))
    });
    let (table, stride, state) = only("a device's ports", candidates)?;
    Ok(vec![
        pinned("ib_device.port_data", table, 8),
        pinned("ib_port_data", 0, stride),
        beside("ib_port_data.immutable.core_cap_flags", CAPABILITIES, 4),
        beside("ib_port_data.cache.port_state", state, 4),
    ])
}
