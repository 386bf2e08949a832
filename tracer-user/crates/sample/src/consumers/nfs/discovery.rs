//! Finds the way from a transport to its RDMA device. RPC's own structs need no search: they are
//! the NFS module's, which a vendor's RDMA stack does not replace.

use qptrace_target::KernelAddress;

use crate::consumers::discovery::{Search, Step};
use crate::rdma::discovery::object::{only, words};
use crate::rdma::discovery::{Found, Miss, pinned};

pub const STEPS: &[Step] = &[Step {
    goal: "rpcrdma_ep.re_id",
    run: endpoint,
}];

/// How far into an endpoint its connection may lie.
const HEAD: u32 = 64;

/// The endpoint follows RPC's part of the transport. Its connection begins with one of the RDMA
/// devices, and then points back at the endpoint.
fn endpoint(search: &Search, transport: KernelAddress) -> Found {
    let place = search.layout.require("rpc_xprt")?.size;
    let endpoint = search.node.memory.pointer(transport + u64::from(place))?;
    let endpoint = endpoint.non_null();
    let endpoint = endpoint.ok_or(Miss::NoObjects("NFS transport with a connection"))?;
    let endpoint = search.object(endpoint, HEAD);
    let is_connection = |at: &u32| {
        endpoint.pointer(*at).is_some_and(|id| {
            let id = search.object(id, 16);
            search.node.rdma_devices.contains(&id.word(0)) && id.word(8) == endpoint.address
        })
    };
    let candidates = words(0..HEAD).filter(is_connection);
    let connection = only("an NFS transport's connection", candidates)?;
    Ok(vec![
        pinned("rpcrdma_xprt.rx_ep", place, 8),
        pinned("rpcrdma_ep.re_id", connection, 8),
        pinned("rdma_cm_id.device", 0, 8),
    ])
}
