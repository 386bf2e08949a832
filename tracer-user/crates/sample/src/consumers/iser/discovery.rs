//! Finds the members of `iscsi_cls_session`, and the way to it from an iSER connection. Every step
//! starts from a session.

use qptrace_target::KernelAddress;

use super::TRANSPORT;
use crate::consumers::discovery::{Search, Step};
use crate::rdma::discovery::object::{demand, only, some, words};
use crate::rdma::discovery::{Found, Miss, beside, pinned};

pub const STEPS: &[Step] = &[
    Step {
        goal: DEVICE,
        run: device_and_state,
    },
    Step {
        goal: "iser_conn.iscsi_conn",
        run: connection,
    },
];

const DEVICE: &str = "iscsi_cls_session.dev";

const SESSION_WINDOW: u32 = 2048;
/// How far into their structs the pointers between a session and its connection may lie.
const POINTER_WINDOW: u32 = 1024;
/// In Linux 5.10, iSER's connection begins with kilobytes of receive requests.
const CONNECTION_WINDOW: u32 = 8192;

/// The session's device is named for its number. The state lies between that number and the work
/// that gives up, after the SCSI target's number, a flag and the creator's process.
fn device_and_state(search: &Search, address: KernelAddress) -> Found {
    let landmarks = search.landmarks()?;
    let session = search.object(address, SESSION_WINDOW);
    let release = search.node.symbol(TRANSPORT, "iscsi_session_release")?;
    let release = session.places_of(release).next();
    let device = release.and_then(|at| at.checked_sub(landmarks.release.offset));
    let device = device.ok_or(Miss::NoFit("an iSCSI session's device"))?;
    let tree = search.node.anchors.tree()?;
    let name = tree.name(search.node.memory, address + u64::from(device))?;

    let work = search.work(&session, TRANSPORT, "session_recovery_timedout")?;
    let after_work = work + landmarks.delayed_work.size;
    // Newer kernels have a workqueue after the work, and a second state before the number.
    let workqueue = if session.is_pointer(after_work) { 8 } else { 0 };
    let state = after_work + workqueue + 12;
    let is_number = |at: u32| name == format!("session{}", session.u32(at));
    let is_enclosed = session.u32(state - 8) <= 1 && (is_number(state + 4) || is_number(state + 8));
    let is_state = u64::from(session.u32(state)) <= super::FREE;
    let ends_with_device = (state..state + 32).contains(&device);
    demand(
        is_enclosed && is_state && ends_with_device,
        "an iSCSI session's state",
    )?;
    Ok(vec![
        pinned(DEVICE, device, 0),
        pinned("iscsi_cls_session.state", state, 4),
        beside("iscsi_cls_session.recovery_tmo", work.saturating_sub(8), 4),
        pinned(
            "iscsi_cls_session.recovery_work.timer.expires",
            work + landmarks.expires.offset,
            landmarks.expires.size,
        ),
    ])
}

/// libiscsi's session follows the transport's session, and begins with a pointer to it. libiscsi's
/// session and its connection point at each other. So do that connection and iSER's.
fn connection(search: &Search, address: KernelAddress) -> Found {
    let private_data = address + u64::from(search.offset(DEVICE)?.saturating_sub(8));
    let session = search.object(search.node.memory.pointer(private_data)?, POINTER_WINDOW);
    demand(
        session.word(0) == address,
        "an iSCSI session's private data",
    )?;
    let connections = words(8..POINTER_WINDOW).filter_map(|at| {
        let connection = search.object(session.pointer(at)?, 24);
        let is_bound = connection.word(16) == session.address && connection.is_pointer(8);
        is_bound.then_some(connection)
    });
    let connections = some("iSER session with a connection", connections)?;
    let places = connections.iter().filter_map(|connection| {
        search.place_behind(connection, 8, CONNECTION_WINDOW, connection.address)
    });
    let back = only("an iSER connection", places)?;
    Ok(vec![
        pinned("iser_conn.iscsi_conn", back, 8),
        pinned("iscsi_conn.session", 16, 8),
        pinned("iscsi_session.cls_session", 0, 8),
        // These are checked at each use.
        beside("iser_conn.ib_conn", 0, 0),
        beside("iser_conn.ib_conn.qp", 8, 8),
    ])
}
