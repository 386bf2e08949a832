//! IPoIB: `rdma_netdev`, the interface's flags, and the peer of a connection.

use super::object::{Object, Samples, only, words};
use super::scene::{Link, Scene};
use super::{Found, Miss, Step, beside, pinned};
use crate::drivers::ib_core::QpType;
use crate::drivers::ipoib::{Interface, MODULE};
use crate::target::KernelAddress;

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["rdma_netdev.hca"], rdma_netdev),
    Step::new(MODULE, &["ipoib_dev_priv.flags"], flags),
    Step::new(MODULE, &["ipoib_cm_tx.qp"], connection),
];

/// These structs, and the members that are wanted of the others, lie within this many bytes.
const REACH: u32 = 128;
const PRIVATE_LEAST_SIZE: u32 = 4096;
const ADMIN_UP: u64 = 1 << 2;
/// In the first byte of a link address.
const CONNECTED_MODE: u8 = 0x80;

/// It starts the private area. It points at IPoIB's own struct, which points back at the
/// interface; at the RDMA device; and at the function that sends.
fn rdma_netdev(scene: &Scene) -> Found {
    let links = scene.links()?.iter().filter(|link| link.is_ipoib);
    let read = |link: &Link| {
        (
            link.netdev.address,
            scene.object(link.netdev.private, REACH),
        )
    };
    let all: Vec<_> = links.take(8).map(read).collect();
    if all.is_empty() {
        return Err(Miss::NoObjects("IPoIB interface"));
    }
    let find = |what, fits: &dyn Fn(KernelAddress, &Object, u32) -> bool| {
        let in_any = |at: &u32| all.iter().any(|(netdev, own)| fits(*netdev, own, *at));
        only(what, words(0..REACH).filter(in_any))
    };
    let devices = scene.device_addresses()?;
    let device = find("an interface's device", &|_, own, at| {
        devices.contains(&own.word(at))
    })?;
    let client = find("an interface's IPoIB part", &|netdev, own, at| {
        let client = own.pointer(at).filter(|_| at < device);
        client.is_some_and(|client| scene.object(client, REACH).places_of(netdev).count() > 0)
    })?;
    let mut senders = scene.functions(MODULE, &["ipoib_send"]);
    senders.extend(scene.functions("mlx5_core", &["mlx5i_xmit"]));
    let send = find("an interface's send function", &|_, own, at| {
        senders.contains(&own.word(at))
    })?;
    Ok(vec![
        pinned("rdma_netdev.clnt_priv", client, 8),
        pinned("rdma_netdev.hca", device, 8),
        pinned("rdma_netdev.send", send, 8),
    ])
}

/// The interfaces that are up and post to verbs QPs.
fn classic(scene: &Scene) -> Result<impl Iterator<Item = Interface>, Miss> {
    let up = scene
        .links()?
        .iter()
        .filter(|link| scene.is_up(&link.netdev));
    let interfaces = up.filter_map(|link| scene.ipoib_interface(link));
    Ok(interfaces.filter(|interface| !interface.enhanced))
}

/// They follow the receive side's NAPI, and say that the interface is up.
fn flags(scene: &Scene) -> Found {
    let (marks, polls) = (
        scene.landmarks()?,
        scene.functions(MODULE, &["ipoib_rx_poll"]),
    );
    let past_napi = marks.napi.size - marks.napi_poll.offset;
    let clients = classic(scene)?.map(|interface| interface.client).take(8);
    let kind = "classic IPoIB interface that is up";
    let samples = Samples::new(scene.memory, kind, PRIVATE_LEAST_SIZE, clients)?;
    let (at, _) = samples.locate("an interface's flags", |client, at| {
        let flags = client.word(at).0;
        let poll = at.checked_sub(past_napi).map(|poll| client.word(poll));
        poll.is_some_and(|poll| polls.contains(&poll)) && flags & ADMIN_UP != 0 && flags < 1 << 20
    })?;
    Ok(vec![pinned("ipoib_dev_priv.flags", at, 8)])
}

/// A sending QP's context points back at it, and at a neighbour that points back at the context.
/// The neighbour's link address comes next.
fn connection(scene: &Scene) -> Found {
    const NONE: Miss = Miss::NoObjects("IPoIB connection");
    let connected = classic(scene)?.filter(|interface| interface.mode == "connected");
    let clients: Vec<_> = connected.map(|interface| interface.client).collect();
    if clients.is_empty() {
        return Err(NONE);
    }
    let (core, mut candidates) = (scene.core()?, Vec::new());
    for (_, qp) in scene
        .qps()?
        .iter()
        .filter(|(_, qp)| qp.qp_type == QpType::RC)
    {
        let client = core.cq_context(scene.memory, qp.send_cq);
        let is_ipoib = client.is_some_and(|client| clients.contains(&client));
        let Some(context) = core.qp_context(scene.memory, qp).filter(|_| is_ipoib) else {
            continue;
        };
        let connection = scene.object(context, REACH);
        let Some(own_qp) = connection.places_of(qp.identity.address).next() else {
            continue;
        };
        for at in words(0..REACH) {
            let neighbour = connection.pointer(at).map(|to| scene.object(to, REACH));
            // The connection's id and its QP point back at it as well, but hold a device.
            let neighbour = neighbour.filter(|own| own.places_of(qp.identity.device).count() == 0);
            let back = neighbour.and_then(|own| {
                let back = own.places_of(context).next()?;
                (own.u8(back + 8) & CONNECTED_MODE != 0).then_some(back)
            });
            candidates.extend(back.map(|back| (own_qp, at, back)));
        }
    }
    if candidates.is_empty() {
        return Err(NONE);
    }
    let (qp, neighbour, back) = only("a connection's neighbour", candidates)?;
    Ok(vec![
        pinned("ipoib_cm_tx.qp", qp, 8),
        pinned("ipoib_cm_tx.neigh", neighbour, 8),
        beside("ipoib_neigh.daddr", back + 8, 20),
    ])
}
