//! Works out who a QP is: its port, its owner, its peer and its interface.

use std::net::IpAddr;

use rustc_hash::FxHashMap;

use super::Pass;
use super::interfaces::Interfaces;
use crate::drivers::ib_core::{Device, Qp, QpType};
use crate::drivers::netdev::TxQueue;
use crate::target::KernelAddress;
use crate::trace::{Qpn, QueueInfo};

/// Lives for one pass, and reads a device's peers only if one of its QPs asks.
#[derive(Default)]
pub struct Describer {
    peers: FxHashMap<KernelAddress, FxHashMap<Qpn, IpAddr>>,
}

impl Describer {
    /// Also gives the netdev queue whose watchdog watches this QP.
    pub fn describe(
        &mut self,
        pass: &Pass,
        interfaces: &Interfaces,
        device: &Device,
        qp: &Qp,
    ) -> (QueueInfo, Option<TxQueue>) {
        let mut info = QueueInfo {
            device: device.name.clone(),
            lqpn: Some(qp.identity.number),
            qp_type: Some(qp.qp_type.name().to_owned()),
            user: qp.user,
            ..QueueInfo::default()
        };
        let (memory, Some(core)) = (pass.memory, &pass.node.core) else {
            return (info, None);
        };
        info.port = core.port(memory, qp);
        if qp.user {
            (info.pid, info.owner) = core.owning_process(memory, qp).unzip();
        } else {
            info.owner = core.owning_module(memory, qp);
        }
        if let Some(rdma_cm) = pass.node.rdma_cm.filter(|_| !info.is_datagram()) {
            let peers = self
                .peers
                .entry(device.address)
                .or_insert_with(|| rdma_cm.peers(memory, core, device));
            info.peer = peers.get(&qp.identity.number).map(IpAddr::to_string);
        }
        if let Some(driver) = pass
            .node
            .driver(device)
            .filter(|_| info.peer.is_none() && !info.is_datagram())
        {
            info.peer = driver.peer(memory, qp).as_ref().map(IpAddr::to_string);
        }

        let context = core.cq_context(memory, qp.recv_cq);
        let Some(interface) = context.and_then(|context| interfaces.of_cq_context(context)) else {
            return (info, None);
        };
        info.netdev = Some(interface.netdev.name.clone());
        if qp.qp_type == QpType::UD {
            info.txq = Some(0);
            return (info, Some(interface.netdev.tx_queue(0)));
        }
        // Connected mode sends on QPs that use the send CQ, and receives on others that do not.
        if qp.send_cq != qp.recv_cq {
            info.txq = Some(0);
            let connection = pass
                .node
                .ipoib
                .as_ref()
                .ok()
                .zip(core.qp_context(memory, qp));
            let peer = connection.and_then(|(ipoib, connection)| {
                ipoib.peer(memory, connection, qp.identity.address)
            });
            info.peer = peer.map(|gid| gid.to_string());
        }
        (info, None)
    }
}
