//! Finds the QP's number and the peer's address in `rdma_id_private`, which is a connection's id.

use qptrace_target::{Field, KernelAddress};

use super::object::{Object, only, some, words};
use super::{Found, Search, Step, pinned};
use crate::rdma::ib_core::{IbCore, Table};
use crate::rdma::rdma_cm::SOCKET_ADDRESS;

pub const STEPS: &[Step] = &[Step::new("rdma_cm", &["rdma_id_private.res"], connection)];

/// How far into an id its table entry may lie.
const WINDOW: u32 = 2048;
/// How far into an id its pointer to its QP may lie.
const QP_WINDOW: u32 = 128;
/// These are `AF_INET`, `AF_INET6` and `AF_IB`.
const FAMILIES: [u16; 3] = [2, 10, 27];

/// An id that has a QP, from its start up to its table entry.
struct Id {
    object: Object,
    entry: u32,
    qp_number: u32,
}

/// An id starts with its device, at the nearest mention of the device before the id's table entry.
fn read_id(
    search: &Search,
    core: &IbCore,
    device: KernelAddress,
    entry: KernelAddress,
) -> Option<Id> {
    let before = search.object(entry - Field::new(WINDOW, 0), WINDOW);
    let start = before.places_of(device).last()?;
    let object = search.object(before.address + u64::from(start), WINDOW - start);
    let qp = words(0..QP_WINDOW)
        .filter_map(|at| object.pointer(at))
        .find_map(|qp| core.identity(search.memory, qp).ok())?;
    Some(Id {
        object,
        entry: WINDOW - start,
        qp_number: qp.number.0,
    })
}

/// An id's handler is followed by its two addresses. Further on, the id repeats its QP's number.
fn connection(search: &Search) -> Found {
    let core = search.core()?;
    let listed = search.resources(Table::ConnectionIds)?.into_iter();
    let ids = listed.filter_map(|(device, entry)| read_id(search, &core, device, entry));
    let ids = some("connection with a QP", ids)?;
    let entry = only("a connection's start", ids.iter().map(|id| id.entry))?;

    let has_addresses = |id: &Object, at: u32| {
        id.is_in_image(at - 8)
            && FAMILIES.contains(&id.u16(at))
            && id.u16(at + SOCKET_ADDRESS) == id.u16(at)
    };
    let sources = words(8..entry).filter(|at| ids.iter().any(|id| has_addresses(&id.object, *at)));
    let destination = only("a connection's addresses", sources)? + SOCKET_ADDRESS;

    let numbers = (destination + SOCKET_ADDRESS..entry).step_by(4);
    let numbers = numbers.filter(|at| ids.iter().all(|id| id.object.u32(*at) == id.qp_number));
    let number = only("a connection's QP number", numbers)?;
    let peer = "rdma_id_private.id.route.addr.dst_addr";
    Ok(vec![
        pinned("rdma_id_private.res", entry, 0),
        pinned("rdma_id_private.qp_num", number, 4),
        pinned(peer, destination, SOCKET_ADDRESS),
    ])
}
