//! The initiator of the SCSI RDMA Protocol.

use std::net::Ipv6Addr;

use super::reader::{Client, Connection, ConsumerSpec, MAX_LIST, Node, Reader, Stamp};
use super::scsi::{self, ScsiHosts};
use crate::rdma::rdma_cm::socket_address;
use crate::target::layout::offsets;
use crate::target::xarray::Xarrays;
use crate::target::{KernelAddress, ReadResult};
use crate::trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

const MODULE: &str = "ib_srp";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    fields: &[Fields::FIELDS, scsi::fields_in(MODULE), Xarrays::FIELDS],
    client_list: None,
    open: |layout, symbol| {
        Some(Box::new(Srp {
            fields: Fields::resolve(layout).ok()?,
            scsi: ScsiHosts::resolve(layout).ok()?,
            xarrays: Xarrays::resolve(layout).ok()?,
            registration: symbol(MODULE, "srp_client")?,
        }))
    },
};

offsets! {
    struct Fields in "ib_srp" {
        registered_as: "ib_client.client_id",
        registrations: "ib_device.client_data",
        ports: "srp_device.dev_list",
        next_port: "srp_host.list",
        port: "srp_host.port",
        targets: "srp_host.target_list",
        next_target: "srp_target_port.list",
        state: "srp_target_port.state",
        has_failed: "srp_target_port.qp_in_error",
        host: "srp_target_port.scsi_host",
        remote: "srp_target_port.rport",
        channels: "srp_target_port.ch",
        uses_addresses: "srp_target_port.using_rdma_cm",
        address: "srp_target_port.rdma_cm.dst",
        gid: "srp_target_port.ib_cm.orig_dgid",
        channel: "srp_rdma_ch",
        target: "srp_rdma_ch.target",
        qp: "srp_rdma_ch.qp",
        remote_state: "srp_rport.state",
        attempts: "srp_rport.failed_reconnects",
        patience: "srp_rport.dev_loss_tmo",
        given_up_at: "srp_rport.dev_loss_work.timer.expires",
    }
}

const TARGET_LIVE: u64 = 1;
const REMOTE_RUNNING: u64 = 0;

struct Srp {
    fields: Fields,
    scsi: ScsiHosts,
    xarrays: Xarrays,
    registration: KernelAddress,
}

impl Srp {
    fn served_by(&self, node: &Node, target: KernelAddress) -> ReadResult<Serves> {
        let host = node.memory.pointer(target + self.fields.host)?;
        self.scsi.served_by(node, ServiceKind::Srp, host)
    }

    fn client(&self, node: &Node, target: KernelAddress) -> ReadResult<Option<Client>> {
        let (f, memory) = (&self.fields, node.memory);
        if memory.field(target, f.state)? != TARGET_LIVE {
            return Ok(None);
        }
        let remote = memory.pointer(target + f.remote)?;
        let members = [f.remote_state, f.attempts, f.patience, f.given_up_at];
        let [state, attempts, patience, given_up_at] = memory.fields(remote, members)?;
        let is_down = state != REMOTE_RUNNING || memory.field(target, f.has_failed)? != 0;
        // A negative patience is endless, and starts no timer.
        let is_timed = state != REMOTE_RUNNING && (patience as i32) >= 0 && given_up_at != 0;
        let date = (
            Stamp::SecondsBefore(patience, given_up_at as u32),
            Dating::LossTimer,
        );
        let peer = match memory.field(target, f.uses_addresses)? {
            0 => Some(Ipv6Addr::from(memory.array::<16>(target + f.gid)?).to_canonical()),
            _ => socket_address(memory, target + f.address),
        };
        Ok(Some(Client {
            serves: self.served_by(node, target)?,
            state: if is_down {
                ConsumerState::Down
            } else {
                ConsumerState::Up
            },
            peer: peer.map(Peer::Address),
            dates: Vec::from_iter(is_timed.then_some(date)),
            attempts: Some(attempts as u32),
            ..Client::default()
        }))
    }
}

impl Reader for Srp {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let (f, memory, channel) = (&self.fields, node.memory, qp.cq_context?);
        memory.follow(channel, f.qp).filter(|own| *own == qp.qp)?;
        let target = memory.follow(channel, f.target)?;
        let place = channel
            .0
            .checked_sub(memory.follow(target, f.channels)?.0)?;
        Some(Serves {
            queue: place.checked_div(f.channel.size.into())?.try_into().ok(),
            ..self.served_by(node, target).ok()?
        })
    }

    fn clients(&self, node: &Node, devices: &[KernelAddress]) -> ReadResult<Vec<Client>> {
        let (f, memory, mut clients) = (&self.fields, node.memory, Vec::new());
        let id = memory.field(self.registration, f.registered_as)?;
        for &device in devices {
            let registrations = self.xarrays.entries(memory, device + f.registrations)?;
            let Some((_, own)) = registrations.into_iter().find(|(index, _)| *index == id) else {
                continue;
            };
            for link in memory.list(own + f.ports, MAX_LIST)? {
                let port = Some(memory.field(link - f.next_port, f.port)? as u32);
                for link in memory.list(link - f.next_port + f.targets, MAX_LIST)? {
                    let (client, device) = (self.client(node, link - f.next_target)?, Some(device));
                    clients.extend(client.map(|client| Client {
                        device,
                        port,
                        ..client
                    }));
                }
            }
        }
        Ok(clients)
    }
}
