//! Lists every transport over RDMA that the NFS client has.
//!
//! A mount's RPC client has a set of transports, with several under `nconnect` or trunking. A pNFS
//! data server has a client that belongs to no mount, but all clients of a network namespace are on
//! one list, and so any mount leads to it.

use std::collections::{BTreeMap, BTreeSet};

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult};

use super::MODULE;
use crate::consumers::reader::{MAX_LIST, Node};

offsets! {
    pub struct ListFields in "nfs" {
        client: "nfs_server.client",
        next_client: "rpc_clnt.cl_clients",
        set: "rpc_clnt.cl_xpi.xpi_xpswitch",
        namespace: "rpc_xprt_switch.xps_net",
        transports: "rpc_xprt_switch.xps_xprt_list",
        next_transport: "rpc_xprt.xprt_switch",
        operations: "rpc_xprt.ops",
    }
}

offsets! {
    pub struct MountFields in "vmlinux" {
        first: "file_system_type.fs_supers",
        next: "super_block.s_instances",
        server: "super_block.s_fs_info",
    }
    optional {
        users: "module.refcnt",
    }
}

/// A module that nothing uses still counts itself.
const NO_USERS: u64 = 1;

/// The mounted NFS file systems. They are found with the kernel's own structs alone.
pub struct Superblocks {
    fields: MountFields,
    types: Vec<KernelAddress>,
    rdma_module: KernelAddress,
}

impl Superblocks {
    pub fn new(layout: &Layout, node: &Node) -> Result<Self, MissingField> {
        let mut types = vec![node.symbol("nfs", "nfs_fs_type")?];
        // A kernel can be built without version 4.
        types.extend(node.symbol("nfs", "nfs4_fs_type"));
        Ok(Self {
            fields: MountFields::resolve(layout)?,
            types,
            rdma_module: node.symbol(MODULE, "__this_module")?,
        })
    }

    /// Lists all NFS superblocks, or none if none can be using RDMA. Each transport over RDMA
    /// counts as a user of its module, so a module with no users has no transport.
    pub fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<KernelAddress>> {
        let fields = &self.fields;
        let mut superblocks = Vec::new();
        if memory.optional(self.rdma_module, fields.users)? == Some(NO_USERS) {
            return Ok(superblocks);
        }
        for kind in &self.types {
            let mut link = *kind + fields.first;
            while let Some(next) = memory.pointer(link)?.non_null() {
                if superblocks.len() == MAX_LIST {
                    return Err(ReadError::Implausible("a list does not end"));
                }
                superblocks.push(next - fields.next);
                link = next;
            }
        }
        Ok(superblocks)
    }
}

/// A set of transports, which the kernel calls a switch, and the clients and mounts that send
/// through it.
#[derive(Default)]
pub struct TransportSet {
    /// Only the transports over RDMA are listed.
    pub transports: Vec<KernelAddress>,
    pub clients: Vec<KernelAddress>,
    pub superblocks: Vec<KernelAddress>,
}

pub struct Transports {
    fields: ListFields,
    superblocks: Superblocks,
    rdma_operations: KernelAddress,
}

impl Transports {
    pub fn new(layout: &Layout, node: &Node) -> Result<Self, MissingField> {
        Ok(Self {
            fields: ListFields::resolve(layout)?,
            superblocks: Superblocks::new(layout, node)?,
            rdma_operations: node.symbol(MODULE, "xprt_rdma_procs")?,
        })
    }

    pub fn is_rdma(&self, memory: &dyn KernelMemory, transport: KernelAddress) -> ReadResult<bool> {
        Ok(memory.pointer(transport + self.fields.operations)? == self.rdma_operations)
    }

    /// The sets that have a transport over RDMA.
    pub fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<TransportSet>> {
        let fields = &self.fields;
        let mut sets = BTreeMap::<KernelAddress, TransportSet>::new();
        let mut namespaces = BTreeSet::new();
        for superblock in self.superblocks.list(memory)? {
            let server = memory.pointer(superblock + self.superblocks.fields.server)?;
            let client = memory.pointer(server + fields.client)?;
            let set = memory.pointer(client + fields.set)?;
            sets.entry(set).or_default().superblocks.push(superblock);
            let namespace = memory.pointer(set + fields.namespace)?;
            if namespaces.insert(namespace) {
                self.add_clients(memory, client, namespace, &mut sets)?;
            }
        }
        for (address, set) in &mut sets {
            for link in memory.list(*address + fields.transports, MAX_LIST)? {
                if self.is_rdma(memory, link - fields.next_transport)? {
                    set.transports.push(link - fields.next_transport);
                }
            }
        }
        let sets = sets.into_values();
        Ok(sets.filter(|set| !set.transports.is_empty()).collect())
    }

    /// Adds every client on the list that `first` is on.
    fn add_clients(
        &self,
        memory: &dyn KernelMemory,
        first: KernelAddress,
        namespace: KernelAddress,
        sets: &mut BTreeMap<KernelAddress, TransportSet>,
    ) -> ReadResult<()> {
        let fields = &self.fields;
        let others = memory
            .list(first + fields.next_client, MAX_LIST)?
            .into_iter();
        let mut strangers = 0;
        for client in others.map(|link| link - fields.next_client).chain([first]) {
            match memory.follow(client, fields.set) {
                Some(set) if memory.follow(set, fields.namespace) == Some(namespace) => {
                    sets.entry(set).or_default().clients.push(client);
                }
                _ => strangers += 1,
            }
        }
        // The head of the list is the one link that is no client's.
        if strangers > 1 {
            return Err(ReadError::Implausible("an RPC client cannot be read"));
        }
        Ok(())
    }
}
