//! The NFS client, over RPC's RDMA transport.

use std::collections::BTreeMap;

use super::reader::{Client, Connection, ConsumerSpec, MAX_LIST, Node, Reader, Stamp};
use crate::rdma::rdma_cm::socket_address;
use crate::target::layout::offsets;
use crate::target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use crate::trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

const MODULE: &str = "rpcrdma";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    fields: &[
        RpcFields::FIELDS,
        NfsFields::FIELDS,
        SuperblockFields::FIELDS,
    ],
    client_list: None,
    open: |layout, symbol| {
        let types = ["nfs_fs_type", "nfs4_fs_type"].into_iter();
        Some(Box::new(Nfs {
            rpc: RpcFields::resolve(layout).ok()?,
            nfs: NfsFields::resolve(layout).ok()?,
            supers: SuperblockFields::resolve(layout).ok()?,
            operations: symbol(MODULE, "xprt_rdma_procs")?,
            types: types.filter_map(|name| symbol("nfs", name)).collect(),
        }))
    },
};

offsets! {
    struct RpcFields in "rpcrdma" {
        operations: "rpc_xprt.ops",
        address: "rpc_xprt.addr",
        server: "rpc_xprt.servername",
        state: "rpc_xprt.state",
        calls: "rpc_xprt.queuelen",
        endpoint: "rpcrdma_xprt.rx_ep",
        domain: "rpcrdma_ep.re_pd",
        device: "ib_pd.device",
        transport: "rpc_clnt.cl_xprt",
        parent: "rpc_clnt.cl_parent",
        tasks: "rpc_clnt.cl_tasks",
        next_task: "rpc_task.tk_task",
        started: "rpc_task.tk_start",
        caller: "rpc_task.tk_owner",
    }
}

offsets! {
    struct NfsFields in "nfs" {
        client: "nfs_server.client",
    }
}

offsets! {
    struct SuperblockFields in "vmlinux" {
        first: "file_system_type.fs_supers",
        next: "super_block.s_instances",
        server: "super_block.s_fs_info",
    }
}

const CONNECTED: u64 = 1 << 1;
/// The list is in the order of their starts, so the first are enough to date them.
const CALLS_READ: usize = 256;

struct Nfs {
    rpc: RpcFields,
    nfs: NfsFields,
    supers: SuperblockFields,
    operations: KernelAddress,
    types: Vec<KernelAddress>,
}

/// A mounted file system, its RPC client and that one's first transport.
struct Mounted {
    superblock: KernelAddress,
    client: KernelAddress,
    transport: KernelAddress,
}

impl Nfs {
    /// The name of the server behind a transport, if it is one over RDMA.
    fn server(&self, memory: &dyn KernelMemory, transport: KernelAddress) -> Option<String> {
        memory
            .follow(transport, self.rpc.operations)
            .filter(|own| *own == self.operations)?;
        memory
            .string(memory.follow(transport, self.rpc.server)?, 256)
            .ok()
    }

    fn by_server(&self, memory: &dyn KernelMemory) -> ReadResult<BTreeMap<String, Vec<Mounted>>> {
        let (f, mut servers) = (&self.supers, BTreeMap::<_, Vec<_>>::new());
        let mounted = |superblock| {
            let client = memory.follow(memory.follow(superblock, f.server)?, self.nfs.client)?;
            let transport = memory.follow(client, self.rpc.transport)?;
            Some((
                self.server(memory, transport)?,
                Mounted {
                    superblock,
                    client,
                    transport,
                },
            ))
        };
        for kind in &self.types {
            let (mut link, mut left) = (*kind + f.first, MAX_LIST);
            while let Some(next) = memory.pointer(link)?.non_null() {
                left = left
                    .checked_sub(1)
                    .ok_or(ReadError::Implausible("a list does not end"))?;
                if let Some((server, own)) = mounted(next - f.next) {
                    servers.entry(server).or_default().push(own);
                }
                link = next;
            }
        }
        Ok(servers)
    }

    fn served(node: &Node, server: String, mounted: &[Mounted]) -> Serves {
        let is_ours = |superblock, _: &str| mounted.iter().any(|own| own.superblock == superblock);
        Serves {
            server: Some(server),
            mounts: node.mount_points(is_ours),
            ..Serves::new(ServiceKind::Nfs)
        }
    }

    /// When each of a client's first calls began, and in which process.
    fn calls(&self, memory: &dyn KernelMemory, client: KernelAddress) -> Vec<[u64; 2]> {
        let (f, head) = (&self.rpc, client + self.rpc.tasks);
        let next = |link: &KernelAddress| memory.pointer(*link).ok().filter(|next| *next != head);
        let links = std::iter::successors(next(&head), next).take(CALLS_READ);
        let calls = links.map(|link| memory.fields(link - f.next_task, [f.started, f.caller]));
        calls.map_while(Result::ok).collect()
    }

    fn client(&self, node: &Node, server: String, mounted: &[Mounted]) -> ReadResult<Client> {
        let (f, memory) = (&self.rpc, node.memory);
        let mut client = Client {
            serves: Self::served(node, server, mounted),
            state: ConsumerState::Up,
            superblocks: mounted.iter().map(|own| own.superblock).collect(),
            ..Client::default()
        };
        for own in mounted {
            client.peer = socket_address(memory, own.transport + f.address).map(Peer::Address);
            let [state, calls] = memory.fields(own.transport, [f.state, f.calls])?;
            if state & CONNECTED != 0 {
                let endpoint = memory.follow(own.transport, f.endpoint);
                client.device =
                    endpoint.and_then(|own| memory.follow(memory.follow(own, f.domain)?, f.device));
            // One that has nothing to send disconnects by itself, and is well.
            } else if calls > 0 {
                client.state = ConsumerState::Down;
                // The lease of NFS 4 is renewed through the parent.
                for rpc in [own.client]
                    .into_iter()
                    .chain(memory.follow(own.client, f.parent))
                {
                    for [started, caller] in self.calls(memory, rpc) {
                        client
                            .dates
                            .push((Stamp::Nanoseconds(started), Dating::OldestCall));
                        client.callers.push(caller as u32);
                    }
                }
            }
        }
        Ok(client)
    }
}

impl Reader for Nfs {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let server = self.server(node.memory, qp.cq_context?)?;
        let mounted = self.by_server(node.memory).ok()?.remove(&server);
        Some(Self::served(node, server, &mounted.unwrap_or_default()))
    }

    fn clients(&self, node: &Node, _: &[KernelAddress]) -> ReadResult<Vec<Client>> {
        let servers = self.by_server(node.memory)?.into_iter();
        servers
            .map(|(server, mounted)| self.client(node, server, &mounted))
            .collect()
    }
}
