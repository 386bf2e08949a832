//! The initiator of the SCSI RDMA Protocol.

mod discovery;

use std::net::{IpAddr, Ipv6Addr};

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, MissingField, ReadError, ReadResult};
use qptrace_trace::{ConsumerState, Peer, Serves, ServiceKind};

use super::device_tree::DeviceTree;
use super::reader::{Client, Connection, ConsumerSpec, Node, Reader, Stamp, place_in};
use crate::rdma::rdma_cm::socket_address;

const MODULE: &str = "ib_srp";
const TRANSPORT: &str = "scsi_transport_srp";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    kind: ServiceKind::Srp,
    fields: &[Fields::FIELDS],
    roots: |search| Ok(RemotePorts::new(search.node)?.list(search.node.memory)?),
    discovery: discovery::STEPS,
    open: |layout, node| {
        Ok(Box::new(Srp {
            fields: Fields::resolve(layout)?,
            remotes: RemotePorts::new(node)?,
        }))
    },
};

offsets! {
    struct Fields in "ib_srp" {
        target: "srp_rport.lld_data",
        state: "srp_rport.state",
        attempts: "srp_rport.failed_reconnects",
        give_up_after: "srp_rport.dev_loss_tmo",
        given_up_at: "srp_rport.dev_loss_work.timer.expires",
        has_failed: "srp_target_port.qp_in_error",
    }
    optional {
        remote: "srp_target_port.rport",
        channels: "srp_target_port.ch",
        channel: "srp_rdma_ch",
        target_of_channel: "srp_rdma_ch.target",
        qp: "srp_rdma_ch.qp",
        uses_rdma_cm: "srp_target_port.using_rdma_cm",
        address: "srp_target_port.rdma_cm.dst",
        gid: "srp_target_port.ib_cm.orig_dgid",
        host: "srp_target_port.srp_host",
        adapter: "srp_host.srp_dev",
        port: "srp_host.port",
        rdma_device: "srp_device.dev",
    }
}

// These are values of `srp_rport_state`.
const REMOTE_RUNNING: u64 = 0;
const REMOTE_LOST: u64 = 3;

/// Each target has one remote port, from its first login until it is deleted or given up.
struct RemotePorts {
    tree: DeviceTree,
    class: KernelAddress,
}

impl RemotePorts {
    fn new(node: &Node) -> Result<Self, MissingField> {
        Ok(Self {
            tree: node.anchors.tree()?,
            class: node.anchors.class(node.memory, "srp_remote_ports")?,
        })
    }

    /// A remote port begins with a device, which is the parent of a member of the class.
    fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<KernelAddress>> {
        let members = self.tree.members(memory, self.class)?.into_iter();
        members
            .map(|member| self.tree.parent(memory, member))
            .collect()
    }
}

struct Srp {
    fields: Fields,
    remotes: RemotePorts,
}

impl Srp {
    fn served_by(&self, node: &Node, remote: KernelAddress) -> ReadResult<Serves> {
        node.scsi_host_above(&self.remotes.tree, ServiceKind::Srp, remote)
    }

    fn peer(&self, memory: &dyn KernelMemory, target: KernelAddress) -> Option<IpAddr> {
        let fields = &self.fields;
        if memory.field(target, fields.uses_rdma_cm?).ok()? != 0 {
            return socket_address(memory, target + fields.address?);
        }
        let gid = memory.array::<16>(target + fields.gid?).ok()?;
        Some(Ipv6Addr::from(gid).to_canonical())
    }

    /// The RDMA device that the target is reached through, and its port.
    fn local_port(
        &self,
        memory: &dyn KernelMemory,
        target: KernelAddress,
    ) -> Option<(KernelAddress, u32)> {
        let fields = &self.fields;
        let host = memory.follow(target, fields.host?)?;
        let device = memory.follow(memory.follow(host, fields.adapter?)?, fields.rdma_device?)?;
        Some((device, memory.field(host, fields.port?).ok()? as u32))
    }

    fn client(&self, node: &Node, remote: KernelAddress) -> ReadResult<Option<Client>> {
        let fields = &self.fields;
        let memory = node.memory;
        // A new remote port is listed a moment before it is given its target.
        let Some(target) = memory.pointer(remote + fields.target)?.non_null() else {
            return Ok(None);
        };
        let members = [
            fields.state,
            fields.attempts,
            fields.give_up_after,
            fields.given_up_at,
        ];
        let [state, attempts, give_up_after, given_up_at] = memory.fields(remote, members)?;
        if state > REMOTE_LOST {
            return Err(ReadError::Implausible("a remote port's state is unknown"));
        }
        let is_down = state != REMOTE_RUNNING || memory.field(target, fields.has_failed)? != 0;
        let mut dates = Vec::new();
        if state != REMOTE_RUNNING {
            dates.extend(Stamp::start_of_timer(give_up_after, given_up_at));
        }
        let (device, port) = self.local_port(memory, target).unzip();
        Ok(Some(Client {
            serves: self.served_by(node, remote)?,
            state: if is_down {
                ConsumerState::Down
            } else {
                ConsumerState::Up
            },
            peer: self.peer(memory, target).map(Peer::Address),
            device,
            port,
            dates,
            attempts: Some(attempts as u32),
            ..Client::default()
        }))
    }
}

impl Reader for Srp {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let fields = &self.fields;
        let memory = node.memory;
        let channel = qp.cq_context?;
        if memory.follow(channel, fields.qp?)? != qp.qp {
            return None;
        }
        let target = memory.follow(channel, fields.target_of_channel?)?;
        let remote = memory.follow(target, fields.remote?)?;
        Some(Serves {
            queue: place_in(
                memory.follow(target, fields.channels?)?,
                channel,
                fields.channel,
            ),
            ..self.served_by(node, remote).ok()?
        })
    }

    fn clients(&self, node: &Node) -> ReadResult<Vec<Client>> {
        let remotes = self.remotes.list(node.memory)?.into_iter();
        let clients = remotes.map(|remote| self.client(node, remote));
        clients.filter_map(Result::transpose).collect()
    }
}
