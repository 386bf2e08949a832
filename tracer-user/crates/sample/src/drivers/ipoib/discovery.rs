//! Finds IPoIB's struct offsets: `rdma_netdev`, an interface's flags, and the peer of a connection.

use qptrace_target::KernelAddress;

use super::{Ipoib, MODULE};
use crate::rdma::discovery::object::{Object, Samples, demand, most, only, some, words};
use crate::rdma::discovery::{Found, Link, Miss, Search, Step, beside, pinned};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::{UlpDriver, UlpInterface};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["rdma_netdev.hca"], rdma_netdev),
    Step::new(MODULE, &["ipoib_dev_priv.flags"], flags),
    Step::new(MODULE, &["ipoib_cm_tx.qp"], connection),
];

/// These structs, and the members that are wanted of the others, lie within this many bytes.
const WINDOW: u32 = 128;
const PRIVATE_LEAST_SIZE: u32 = 4096;
const ADMIN_UP: u64 = 1 << 2;
/// This flag is in the first byte of a link address.
const CONNECTED_MODE: u8 = 0x80;

/// An `rdma_netdev` starts the interface's private area. It points at the RDMA device, at the
/// function that sends, and at IPoIB's struct for the interface, which points back at the
/// interface.
fn rdma_netdev(search: &Search) -> Found {
    let private = |link: &Link| search.object(link.netdev.private, WINDOW);
    let read = |link: &Link| (link.netdev.address, private(link));
    let all: Vec<_> = links(search)?.into_iter().take(8).map(read).collect();
    let find = |what, fits: &dyn Fn(KernelAddress, &Object, u32) -> bool| {
        let in_any = |at: &u32| {
            all.iter()
                .any(|(netdev, private)| fits(*netdev, private, *at))
        };
        only(what, words(0..WINDOW).filter(in_any))
    };
    let devices = search.device_addresses()?;
    let device = find("an interface's device", &|_, private, at| {
        devices.contains(&private.word(at))
    })?;
    let client = find("an interface's IPoIB part", &|netdev, private, at| {
        if at >= device {
            return false;
        }
        let client = private.pointer(at);
        client.is_some_and(|client| search.object(client, WINDOW).places_of(netdev).count() > 0)
    })?;
    let mut senders = search.functions(MODULE, &["ipoib_send"]);
    for driver in search.host.drivers {
        let offloaded = driver.send_queues().map(|queues| queues.offloaded_send);
        senders.extend(search.functions(driver.module, offloaded.as_slice()));
    }
    let send = find("an interface's send function", &|_, private, at| {
        senders.contains(&private.word(at))
    })?;
    Ok(vec![
        pinned("rdma_netdev.clnt_priv", client, 8),
        pinned("rdma_netdev.hca", device, 8),
        pinned("rdma_netdev.send", send, 8),
    ])
}

fn links<'a>(search: &'a Search) -> Result<Vec<&'a Link>, Miss> {
    let of_ipoib = search.links()?.iter().filter(|link| link.module == MODULE);
    some("IPoIB interface", of_ipoib)
}

/// Reads an interface with the layout that is known so far, if the interface is IPoIB's.
pub fn interface(search: &Search, link: &Link) -> Option<UlpInterface> {
    if link.module != MODULE {
        return None;
    }
    let reader = Ipoib::new(&search.layout, search.host.symbols).ok()?;
    reader.interface(search.memory, &link.netdev).ok()
}

/// A layout fits if most interfaces, read with it, are on an RDMA device.
pub fn check(search: &Search) -> Result<(), Miss> {
    Ipoib::new(&search.layout, search.host.symbols)?;
    let links = links(search)?;
    let devices = search.device_addresses()?;
    let fits =
        |link| interface(search, link).is_some_and(|interface| devices.contains(&interface.device));
    demand(most(links, fits), "the IPoIB interfaces")
}

/// The interfaces that are up and post to verbs QPs.
fn classic(search: &Search) -> Result<impl Iterator<Item = UlpInterface>, Miss> {
    let up = search.links()?.iter().filter(|link| link.is_up);
    let interfaces = up.filter_map(|link| interface(search, link));
    Ok(interfaces.filter(|interface| !interface.offloaded))
}

/// The flags follow the receive side's NAPI, and say that the interface is up.
fn flags(search: &Search) -> Found {
    let landmarks = search.landmarks()?;
    let polls = search.functions(MODULE, &["ipoib_rx_poll"]);
    let past_napi = landmarks.napi.size - landmarks.napi_poll.offset;
    let clients = classic(search)?.map(|interface| interface.client).take(8);
    let kind = "classic IPoIB interface that is up";
    let samples = Samples::new(search.memory, kind, PRIVATE_LEAST_SIZE, clients)?;
    let (at, _) = samples.locate("an interface's flags", |client, at| {
        let flags = client.word(at).0;
        let poll = at.checked_sub(past_napi).map(|poll| client.word(poll));
        poll.is_some_and(|poll| polls.contains(&poll)) && flags & ADMIN_UP != 0 && flags < 1 << 20
    })?;
    Ok(vec![pinned("ipoib_dev_priv.flags", at, 8)])
}

/// The offsets of the pointers between a connection, its QP and its neighbour.
#[derive(PartialEq)]
struct ConnectionPointers {
    to_qp: u32,
    to_neighbour: u32,
    /// This offset is in the neighbour.
    to_connection: u32,
}

/// A sending QP's context is its connection. That points back at the QP, and at a neighbour which
/// points back at the connection. The neighbour's link address follows that pointer.
fn pointers_of(search: &Search, qp: &Qp, context: KernelAddress) -> Vec<ConnectionPointers> {
    let connection = search.object(context, WINDOW);
    let Some(to_qp) = connection.places_of(qp.identity.address).next() else {
        return Vec::new();
    };
    let through = |to_neighbour| {
        let neighbour = search.object(connection.pointer(to_neighbour)?, WINDOW);
        // The connection's id and its QP point back at it as well, but they hold a device.
        if neighbour.places_of(qp.identity.device).next().is_some() {
            return None;
        }
        let to_connection = neighbour.places_of(context).next()?;
        let is_connected = neighbour.u8(to_connection + 8) & CONNECTED_MODE != 0;
        is_connected.then_some(ConnectionPointers {
            to_qp,
            to_neighbour,
            to_connection,
        })
    };
    words(0..WINDOW).filter_map(through).collect()
}

fn connection(search: &Search) -> Found {
    const KIND: &str = "IPoIB connection";
    let connected = classic(search)?.filter(|interface| interface.mode == "connected");
    let clients = some(KIND, connected.map(|interface| interface.client))?;
    let core = search.core()?;
    let mut candidates = Vec::new();
    let qps = search.qps()?.iter().map(|(_, qp)| qp);
    for qp in qps.filter(|qp| qp.qp_type == QpType::RC) {
        let client = core.cq_context(search.memory, qp.send_cq);
        if client.is_some_and(|client| clients.contains(&client))
            && let Some(context) = core.qp_context(search.memory, qp)
        {
            candidates.extend(pointers_of(search, qp, context));
        }
    }
    let pointers = only("a connection's neighbour", some(KIND, candidates)?)?;
    Ok(vec![
        pinned("ipoib_cm_tx.qp", pointers.to_qp, 8),
        pinned("ipoib_cm_tx.neigh", pointers.to_neighbour, 8),
        beside("ipoib_neigh.daddr", pointers.to_connection + 8, 20),
    ])
}
