//! IPoIB. In its classic modes it posts to verbs QPs, which this ties to their interface. In
//! enhanced mode it hands its packets to mlx5's netdev queues, and no verbs hook sees them.

use std::net::Ipv6Addr;

use super::hooks::{HookSpec, Role};
use super::netdev::Netdev;
use crate::target::layout::{FieldSet, offsets};
use crate::target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols};

pub const MODULE: &str = "ib_ipoib";

offsets! {
    struct IpoibFields in "ib_ipoib" {
        client: "rdma_netdev.clnt_priv",
        device: "rdma_netdev.hca",
        send: "rdma_netdev.send",
    }
    optional {
        flags: "ipoib_dev_priv.flags",
        /// `rdma_netdev` has one too, which enhanced mode leaves at zero.
        connection_qp: "ipoib_cm_tx.qp",
        neighbour: "ipoib_cm_tx.neigh",
        link_address: "ipoib_neigh.daddr",
    }
}

pub const FIELDS: &[FieldSet] = &[IpoibFields::FIELDS];

pub const HOOKS: &[HookSpec] = &[
    HookSpec::new(MODULE, "ipoib_send", Role::Hit),
    // Connected mode is a build option.
    HookSpec::new(MODULE, "ipoib_cm_send", Role::Hit).optional(),
    HookSpec::new(MODULE, "ipoib_tx_poll", Role::Hit),
    HookSpec::new(MODULE, "ipoib_rx_poll", Role::Hit),
];

const FLAG_CONNECTED_MODE: u64 = 1 << 9;
/// A link address is flags and a QPN, then the port's GID.
const GID_IN_LINK_ADDRESS: u64 = 4;

pub struct Ipoib {
    fields: IpoibFields,
    classic_send: Option<KernelAddress>,
}

#[derive(Clone, Copy, Debug)]
pub struct Interface {
    /// The `ipoib_dev_priv`, which is also the context of its QPs' CQs.
    pub client: KernelAddress,
    pub device: KernelAddress,
    pub port: u32,
    pub enhanced: bool,
    pub mode: &'static str,
}

/// The `net_device_ops` that mark an interface as IPoIB's.
pub fn netdev_ops(symbols: &Symbols) -> Vec<KernelAddress> {
    let names = ["ipoib_netdev_ops_pf", "ipoib_netdev_ops_vf"];
    let ops = names.map(|name| symbols.address(Some(MODULE), name));
    ops.into_iter().flatten().collect()
}

impl Ipoib {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            fields: IpoibFields::resolve(layout)?,
            classic_send: symbols.address(Some(MODULE), "ipoib_send"),
        })
    }

    pub fn interface(&self, memory: &dyn KernelMemory, netdev: &Netdev) -> ReadResult<Interface> {
        let f = &self.fields;
        let [client, device, send] = memory.fields(netdev.private, [f.client, f.device, f.send])?;
        let enhanced = Some(KernelAddress(send)) != self.classic_send;
        let mode = match memory.optional(KernelAddress(client), f.flags)? {
            _ if enhanced => "enhanced",
            Some(flags) if flags & FLAG_CONNECTED_MODE != 0 => "connected",
            Some(_) => "datagram",
            None => "datagram or connected",
        };
        Ok(Interface {
            client: KernelAddress(client),
            device: KernelAddress(device),
            port: netdev.port_index + 1,
            enhanced,
            mode,
        })
    }

    /// The GID that a connected-mode send QP leads to. `connection` is the QP's context.
    pub fn peer(
        &self,
        memory: &dyn KernelMemory,
        connection: KernelAddress,
        qp: KernelAddress,
    ) -> Option<Ipv6Addr> {
        let f = &self.fields;
        let [own_qp, neighbour] = memory
            .fields(connection, [f.connection_qp?, f.neighbour?])
            .ok()?;
        let neighbour = KernelAddress(neighbour)
            .non_null()
            .filter(|_| own_qp == qp.0)?;
        let gid = memory.array::<16>(neighbour + f.link_address? + GID_IN_LINK_ADDRESS);
        gid.ok().map(Ipv6Addr::from)
    }
}
