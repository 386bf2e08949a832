//! Finds the members of `srp_rport`, of `srp_target_port` and of its channels. Every step starts
//! from a remote port.

use qptrace_target::KernelAddress;

use super::{MODULE, TRANSPORT};
use crate::consumers::discovery::{Search, Step};
use crate::rdma::discovery::object::{Object, demand, only, words};
use crate::rdma::discovery::{Found, Miss, beside, pinned};
use crate::rdma::rdma_cm::{SOCKET_ADDRESS, socket_address};

pub const STEPS: &[Step] = &[
    Step {
        goal: TARGET,
        run: target_and_state,
    },
    Step {
        goal: "srp_target_port.qp_in_error",
        run: failure_flag,
    },
    Step {
        goal: CHANNELS,
        run: channels,
    },
    Step {
        goal: "srp_rdma_ch",
        run: channel_size,
    },
    Step {
        goal: "srp_target_port.using_rdma_cm",
        run: addresses,
    },
    Step {
        goal: "srp_target_port.srp_host",
        run: local_port,
    },
];

const TARGET: &str = "srp_rport.lld_data";
const REMOTE: &str = "srp_target_port.rport";
const CHANNELS: &str = "srp_target_port.ch";

/// How much a remote port may hold beyond its device.
const REMOTE_WINDOW: u32 = 1024;
const TARGET_WINDOW: u32 = 2048;
/// How far into their structs a target's remote port and a channel's target may lie.
const HEAD: u32 = 512;
const CHANNEL_WINDOW: u32 = 2048;
/// The size of a `list_head`.
const LIST: u32 = 16;

fn target(search: &Search, remote: KernelAddress) -> Result<Object, Miss> {
    let pointer = remote + search.layout.require(TARGET)?;
    Ok(search.object(search.node.memory.pointer(pointer)?, TARGET_WINDOW))
}

/// A remote port and its target point at each other. A mutex follows, and the state, a pause and
/// the count of attempts fill the gap from that to the work that reconnects.
fn target_and_state(search: &Search, remote: KernelAddress) -> Found {
    let landmarks = search.landmarks()?;
    let port = search.object(remote, landmarks.device.size + REMOTE_WINDOW);
    let reconnect = search.work(&port, TRANSPORT, "srp_reconnect_work")?;
    let fail_fast = search.work(&port, TRANSPORT, "rport_fast_io_fail_timedout")?;
    let give_up = search.work(&port, TRANSPORT, "rport_dev_loss_timedout")?;
    let points_back = |at| Some((at, search.place_behind(&port, at, HEAD, remote)?));
    let is_outside = |at: &u32| port.word(*at).0.wrapping_sub(remote.0) >= reconnect.into();
    let pointers = words(landmarks.device.size..reconnect).filter(is_outside);
    let candidates = pointers.filter_map(points_back);
    let (target, back) = only("an SRP remote port's target", candidates)?;
    let state = target + 8 + landmarks.mutex.size;
    let is_enclosed = state + 16 == reconnect;
    let is_state = u64::from(port.u32(state)) <= super::REMOTE_LOST;
    demand(is_enclosed && is_state, "an SRP remote port's state")?;
    // Two timeouts lie between the first two works, in the order of the works that they start.
    let has_two_timeouts = reconnect + landmarks.delayed_work.size + 8 == fail_fast;
    demand(has_two_timeouts, "an SRP remote port's timeouts")?;
    Ok(vec![
        pinned(TARGET, target, 8),
        pinned(REMOTE, back, 8),
        pinned("srp_rport.state", state, 4),
        pinned("srp_rport.failed_reconnects", state + 8, 4),
        pinned("srp_rport.dev_loss_tmo", fail_fast - 4, 4),
        pinned(
            "srp_rport.dev_loss_work.timer.expires",
            give_up + landmarks.expires.offset,
            landmarks.expires.size,
        ),
    ])
}

/// The flag of failure follows the work that removes the target, and the target's link in its
/// host's list.
fn failure_flag(search: &Search, remote: KernelAddress) -> Found {
    let target = target(search, remote)?;
    let link = search.work(&target, MODULE, "srp_remove_work")? + search.landmarks()?.work.size;
    let next_points_back = search.node.memory.pointer(target.word(link) + 8)?;
    let is_link = next_points_back == target.address + u64::from(link);
    demand(
        is_link && target.word(link + LIST).0 <= 1,
        "an SRP target's flag of failure",
    )?;
    Ok(vec![beside("srp_target_port.qp_in_error", link + LIST, 1)])
}

/// The first channel points back at its target. Its two CQs and its QP follow that pointer.
fn channels(search: &Search, remote: KernelAddress) -> Found {
    let target = target(search, remote)?;
    let candidates = words(0..search.offset(REMOTE)?).filter_map(|at| {
        let back = search.place_behind(&target, at, HEAD / 2, target.address)?;
        Some((at, back))
    });
    let (channels, back) = only("an SRP target's channels", candidates)?;
    Ok(vec![
        pinned(CHANNELS, channels, 8),
        pinned("srp_rdma_ch.target", back, 8),
        // It is checked at each use.
        beside("srp_rdma_ch.qp", back + 24, 8),
    ])
}

/// The second channel points at the same target as the first. The count of channels follows the
/// pointers to the channels and to the network namespace.
fn channel_size(search: &Search, remote: KernelAddress) -> Found {
    let target = target(search, remote)?;
    let at = search.offset(CHANNELS)?;
    if target.u32(at + 16) < 2 {
        return Err(Miss::NoObjects("SRP target with two channels"));
    }
    let back = search.offset("srp_rdma_ch.target")?;
    let channels = search.object(target.word(at), CHANNEL_WINDOW);
    let second = channels.places_of(target.address).find(|at| *at > back);
    let second = second.ok_or(Miss::NoFit("an SRP target's second channel"))?;
    Ok(vec![pinned("srp_rdma_ch", 0, second - back)])
}

/// A union of the two ways to name the target ends two numbers before the work that handles errors.
/// The flag that chooses between the two ways comes before the union, after a count of retries from
/// 2 to 7.
fn addresses(search: &Search, remote: KernelAddress) -> Found {
    const UNION_AND_NUMBERS: u32 = 2 * SOCKET_ADDRESS + 8 + 8;
    let target = target(search, remote)?;
    let work = search.work(&target, MODULE, "srp_tl_err_work")?;
    let union = work.saturating_sub(UNION_AND_NUMBERS).max(12);
    let is_flag = |at: &u32| target.u32(*at) <= 1 && (2..=7).contains(&target.u32(at - 4));
    let places = [union - 8, union - 4].into_iter().filter(is_flag);
    let flag = only("an SRP target's kind of address", places)?;
    let gid = union + 8;
    let address = union + SOCKET_ADDRESS;
    let is_filled = if target.u8(flag) == 0 {
        !target.word(gid + 8).is_null() && target.word(address).is_null()
    } else {
        socket_address(search.node.memory, target.address + u64::from(address)).is_some()
    };
    demand(is_filled, "an SRP target's address")?;
    Ok(vec![
        pinned("srp_target_port.using_rdma_cm", flag, 1),
        beside("srp_target_port.ib_cm.orig_dgid", gid, 16),
        beside("srp_target_port.rdma_cm.dst", address, SOCKET_ADDRESS),
    ])
}

/// A target points at its host, which begins with its adapter and its port's number. The adapter
/// points at one of the RDMA devices.
fn local_port(search: &Search, remote: KernelAddress) -> Found {
    let target = target(search, remote)?;
    let candidates = words(0..search.offset(REMOTE)?).filter_map(|at| {
        let host = search.object(target.pointer(at)?, 16);
        let adapter = search.object(host.pointer(0)?, 32);
        let is_device = |at: &u32| search.node.rdma_devices.contains(&adapter.word(*at));
        let device = words(0..32).find(is_device)?;
        (1..=255).contains(&host.u32(8)).then_some((at, device))
    });
    let (host, device) = only("an SRP target's host", candidates)?;
    Ok(vec![
        pinned("srp_target_port.srp_host", host, 8),
        pinned("srp_host.srp_dev", 0, 8),
        beside("srp_host.port", 8, 1),
        pinned("srp_device.dev", device, 8),
    ])
}
