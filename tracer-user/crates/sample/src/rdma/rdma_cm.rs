//! The connection manager, which knows the IP address of each QP's peer.

use std::net::IpAddr;

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{Field, KernelAddress, KernelMemory};
use qptrace_trace::Qpn;
use rustc_hash::FxHashMap;

use super::ib_core::{Device, IbCore, Table};

offsets! {
    pub struct RdmaCm in "rdma_cm" {
        entry: "rdma_id_private.res",
        qp_num: "rdma_id_private.qp_num",
        destination: "rdma_id_private.id.route.addr.dst_addr",
    }
}

pub const FIELDS: &[FieldSet] = &[RdmaCm::FIELDS];

#[derive(Clone, Copy)]
pub struct Connection {
    pub peer: IpAddr,
    /// Whether the peer's address is the local one. `None` if the local address is not known.
    pub loopback: Option<bool>,
}

/// The size of a `sockaddr_storage`.
pub const SOCKET_ADDRESS: u32 = 128;
/// The local address is the `sockaddr_storage` before the peer's.
const BACK_TO_SOURCE: Field = Field::new(SOCKET_ADDRESS, 0);
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const AF_IB: u8 = 27;

impl RdmaCm {
    /// The device's connections, by the numbers of their QPs.
    pub fn peers(
        &self,
        memory: &dyn KernelMemory,
        core: &IbCore,
        device: &Device,
    ) -> FxHashMap<Qpn, Connection> {
        let ids = core.resources(memory, device, Table::ConnectionIds);
        let peer = |(_, entry): (u64, KernelAddress)| self.peer(memory, entry - self.entry);
        ids.into_iter().flatten().filter_map(peer).collect()
    }

    fn peer(&self, memory: &dyn KernelMemory, id: KernelAddress) -> Option<(Qpn, Connection)> {
        let number = memory.field(id, self.qp_num).ok()?;
        if number == 0 {
            return None;
        }
        let peer = socket_address(memory, id + self.destination)?;
        let source = socket_address(memory, id + self.destination - BACK_TO_SOURCE);
        let loopback = source.map(|source| source == peer);
        Some((Qpn(number as u32), Connection { peer, loopback }))
    }
}

/// The IP address or the GID in a `sockaddr`, unless it is all zeros.
pub fn socket_address(memory: &dyn KernelMemory, socket: KernelAddress) -> Option<IpAddr> {
    let socket: [u8; 24] = memory.array(socket).ok()?;
    let address = match socket[0] {
        AF_INET => IpAddr::from(*socket[4..].first_chunk::<4>()?),
        AF_INET6 | AF_IB => IpAddr::from(*socket[8..].first_chunk::<16>()?),
        _ => return None,
    };
    (!address.is_unspecified()).then_some(address)
}
