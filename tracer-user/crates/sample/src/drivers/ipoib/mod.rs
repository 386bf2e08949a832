//! IPoIB. In its classic modes it posts to verbs QPs, which this reader ties to their interface. In
//! enhanced mode it hands its packets to mlx5's netdev queues, and no verbs hook sees them.

pub mod discovery;

use std::net::Ipv6Addr;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols};

use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::netdev::Netdev;
use crate::rdma::{AdapterSpec, DriverKind, DriverSpec, InterfaceSpec, UlpDriver, UlpInterface};

const MODULE: &str = "ib_ipoib";

offsets! {
    struct IpoibFields in "ib_ipoib" {
        client: "rdma_netdev.clnt_priv",
        device: "rdma_netdev.hca",
        send: "rdma_netdev.send",
    }
    optional {
        flags: "ipoib_dev_priv.flags",
        connection_qp: "ipoib_cm_tx.qp",
        neighbour: "ipoib_cm_tx.neigh",
        link_address: "ipoib_neigh.daddr",
    }
}

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[IpoibFields::FIELDS],
    hooks: &[
        HookSpec::new(MODULE, "ipoib_send", Role::Hit),
        // Connected mode is a build option.
        HookSpec::new(MODULE, "ipoib_cm_send", Role::Hit).optional(),
        HookSpec::new(MODULE, "ipoib_tx_poll", Role::Hit),
        HookSpec::new(MODULE, "ipoib_rx_poll", Role::Hit),
    ],
    discovery: &[discovery::STEPS],
    kind: DriverKind::Ulp(InterfaceSpec {
        check: discovery::check,
        open: |layout, symbols, _| Ok(Box::new(Ipoib::new(layout, symbols)?)),
    }),
    adapter: AdapterSpec::NONE,
};

const FLAG_CONNECTED_MODE: u64 = 1 << 9;
/// A link address is flags and a QPN, then the port's GID.
const GID_IN_LINK_ADDRESS: u64 = 4;

struct Ipoib {
    fields: IpoibFields,
    /// The function that an interface sends with unless it is in enhanced mode.
    classic_send: Option<KernelAddress>,
}

impl Ipoib {
    fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            fields: IpoibFields::resolve(layout)?,
            classic_send: symbols.address(Some(MODULE), "ipoib_send"),
        })
    }
}

impl UlpDriver for Ipoib {
    fn interface(&self, memory: &dyn KernelMemory, netdev: &Netdev) -> ReadResult<UlpInterface> {
        let fields = &self.fields;
        let [client, device, send] =
            memory.fields(netdev.private, [fields.client, fields.device, fields.send])?;
        let enhanced = Some(KernelAddress(send)) != self.classic_send;
        let mode = match memory.optional(KernelAddress(client), fields.flags)? {
            _ if enhanced => "enhanced",
            Some(flags) if flags & FLAG_CONNECTED_MODE != 0 => "connected",
            Some(_) => "datagram",
            None => "datagram or connected",
        };
        Ok(UlpInterface {
            client: KernelAddress(client),
            device: KernelAddress(device),
            port: netdev.port_index + 1,
            offloaded: enhanced,
            mode,
        })
    }

    fn peer(
        &self,
        memory: &dyn KernelMemory,
        connection: KernelAddress,
        qp: KernelAddress,
    ) -> Option<Ipv6Addr> {
        let fields = &self.fields;
        let members = [fields.connection_qp?, fields.neighbour?];
        let [connection_qp, neighbour] =
            memory.fields(connection, members).ok()?.map(KernelAddress);
        if connection_qp != qp || neighbour.is_null() {
            return None;
        }
        let gid = memory.array::<16>(neighbour + fields.link_address? + GID_IN_LINK_ADDRESS);
        gid.ok().map(Ipv6Addr::from)
    }
}
