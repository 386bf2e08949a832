//! The NFS client, over RPC's RDMA transport.

mod discovery;
#[cfg(test)]
mod tests;
mod transports;

use std::collections::{BTreeMap, BTreeSet};

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

use self::transports::{ListFields, MountFields, Superblocks, TransportSet, Transports};
use super::discovery::Search;
use super::reader::{Client, Connection, ConsumerSpec, Node, Reader, Stamp};
use crate::rdma::discovery::Miss;
use crate::rdma::rdma_cm::socket_address;

const MODULE: &str = "rpcrdma";
/// RPC's structs are looked up in this module. The kernel's own BTF describes them too, as it can
/// mount its root over NFS.
pub const CLIENT_MODULE: &str = "nfs";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    kind: ServiceKind::Nfs,
    fields: &[
        RpcFields::FIELDS,
        ListFields::FIELDS,
        EndpointFields::FIELDS,
        MountFields::FIELDS,
        FieldSet {
            module: CLIENT_MODULE,
            names: &["rpc_xprt"],
        },
    ],
    roots,
    discovery: discovery::STEPS,
    open: |layout, node| {
        Ok(Box::new(Nfs {
            rpc: RpcFields::resolve(layout)?,
            endpoint: EndpointFields::resolve(layout).ok(),
            transports: Transports::new(layout, node)?,
        }))
    },
};

offsets! {
    struct RpcFields in "nfs" {
        address: "rpc_xprt.addr",
        server: "rpc_xprt.servername",
        state: "rpc_xprt.state",
        calls: "rpc_xprt.queuelen",
        tasks: "rpc_clnt.cl_tasks",
        next_task: "rpc_task.tk_task",
        transport: "rpc_task.tk_xprt",
        started: "rpc_task.tk_start",
        caller: "rpc_task.tk_owner",
    }
}

offsets! {
    struct EndpointFields in "rpcrdma" {
        endpoint: "rpcrdma_xprt.rx_ep",
        connection: "rpcrdma_ep.re_id",
        device: "rdma_cm_id.device",
    }
}

const CONNECTED: u64 = 1 << 1;
/// A client's calls are in the order of their starts, so the first are enough to date them.
const CALLS_READ: usize = 256;
const MAX_NAME: usize = 256;

/// The transports over RDMA. Where nothing is mounted, no layout is needed to say that there is
/// none.
fn roots(search: &Search) -> Result<Vec<KernelAddress>, Miss> {
    let Search { layout, node } = search;
    let mounted = Superblocks::new(layout, node)?.list(node.memory)?;
    if mounted.is_empty() {
        return Ok(Vec::new());
    }
    let sets = Transports::new(layout, node)?.list(node.memory)?;
    Ok(sets.into_iter().flat_map(|set| set.transports).collect())
}

struct Nfs {
    rpc: RpcFields,
    endpoint: Option<EndpointFields>,
    transports: Transports,
}

/// A transport to a server, and the set that it is in.
#[derive(Clone, Copy)]
struct Route<'a> {
    transport: KernelAddress,
    set: &'a TransportSet,
}

/// A remote call that has not been answered.
struct Call {
    transport: KernelAddress,
    started_ns: u64,
    process: u32,
}

/// The file systems that send over these routes, sorted.
fn superblocks(routes: &[Route]) -> Vec<KernelAddress> {
    let sets = routes.iter().map(|route| route.set);
    let mut superblocks: Vec<_> = sets.flat_map(|set| set.superblocks.clone()).collect();
    superblocks.sort_unstable();
    superblocks.dedup();
    superblocks
}

fn served(node: &Node, server: String, superblocks: &[KernelAddress]) -> Serves {
    let is_ours = |superblock, _: &str| superblocks.binary_search(&superblock).is_ok();
    Serves {
        server: Some(server),
        mounts: node.mount_points(is_ours),
        ..Serves::new(ServiceKind::Nfs)
    }
}

impl Nfs {
    fn server(&self, memory: &dyn KernelMemory, transport: KernelAddress) -> ReadResult<String> {
        memory.string(memory.pointer(transport + self.rpc.server)?, MAX_NAME)
    }

    fn by_server<'a>(
        &self,
        memory: &dyn KernelMemory,
        sets: &'a [TransportSet],
    ) -> ReadResult<BTreeMap<String, Vec<Route<'a>>>> {
        let mut servers = BTreeMap::<_, Vec<Route>>::new();
        for set in sets {
            for &transport in &set.transports {
                let server = self.server(memory, transport)?;
                servers
                    .entry(server)
                    .or_default()
                    .push(Route { transport, set });
            }
        }
        Ok(servers)
    }

    fn device(&self, memory: &dyn KernelMemory, transport: KernelAddress) -> Option<KernelAddress> {
        let fields = self.endpoint?;
        let endpoint = memory.follow(transport, fields.endpoint)?;
        memory.follow(memory.follow(endpoint, fields.connection)?, fields.device)
    }

    /// An RPC client's oldest calls.
    fn calls(&self, memory: &dyn KernelMemory, client: KernelAddress) -> Vec<Call> {
        let fields = &self.rpc;
        let head = client + fields.tasks;
        let next = |link: &KernelAddress| memory.pointer(*link).ok().filter(|next| *next != head);
        let links = std::iter::successors(next(&head), next).take(CALLS_READ);
        let read = |link: KernelAddress| {
            let members = [fields.transport, fields.started, fields.caller];
            let [transport, started_ns, process] =
                memory.fields(link - fields.next_task, members).ok()?;
            Some(Call {
                transport: KernelAddress(transport),
                started_ns,
                process: process as u32,
            })
        };
        links.map_while(read).collect()
    }

    fn client(&self, node: &Node, server: String, routes: &[Route]) -> ReadResult<Client> {
        let fields = &self.rpc;
        let memory = node.memory;
        let mut lost = Vec::new();
        let mut connected = None;
        for &route in routes {
            let [state, calls] = memory.fields(route.transport, [fields.state, fields.calls])?;
            if state & CONNECTED != 0 {
                connected.get_or_insert(route.transport);
            } else if calls > 0 {
                // With no calls it would be well: an idle transport disconnects by itself.
                lost.push(route);
            }
        }
        let named = lost.first().or(routes.first());
        let peer = named.and_then(|route| socket_address(memory, route.transport + fields.address));
        let superblocks = superblocks(routes);
        let mut client = Client {
            serves: served(node, server, &superblocks),
            state: ConsumerState::Up,
            peer: peer.map(Peer::Address),
            superblocks,
            ..Client::default()
        };
        if lost.is_empty() {
            client.device = connected.and_then(|transport| self.device(memory, transport));
            return Ok(client);
        }
        // The transports that still work may use another device, so none is named.
        client.state = ConsumerState::Down;
        let senders: BTreeSet<_> = lost.iter().flat_map(|route| &route.set.clients).collect();
        for sender in senders {
            for call in self.calls(memory, *sender) {
                if lost.iter().any(|route| route.transport == call.transport) {
                    client
                        .dates
                        .push((Stamp::Nanoseconds(call.started_ns), Dating::OldestCall));
                    client.callers.push(call.process);
                }
            }
        }
        Ok(client)
    }
}

impl Reader for Nfs {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let memory = node.memory;
        let transport = qp.cq_context?;
        if self.transports.is_rdma(memory, transport) != Ok(true) {
            return None;
        }
        let server = self.server(memory, transport).ok()?;
        let sets = self.transports.list(memory).ok()?;
        let routes = self.by_server(memory, &sets).ok()?.remove(&server);
        Some(served(
            node,
            server,
            &superblocks(&routes.unwrap_or_default()),
        ))
    }

    fn clients(&self, node: &Node) -> ReadResult<Vec<Client>> {
        let sets = self.transports.list(node.memory)?;
        let servers = self.by_server(node.memory, &sets)?.into_iter();
        servers
            .map(|(server, routes)| self.client(node, server, &routes))
            .collect()
    }
}
