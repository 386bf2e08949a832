//! LNet's driver for RDMA. It is built outside the kernel and has no BTF, so a NID is searched for
//! near its connection, and proved by holding the address that the QP is connected to.

mod imports;

use std::net::{IpAddr, Ipv4Addr};

use qptrace_target::{MissingField, ReadResult};
use qptrace_trace::{Peer, Serves, ServiceKind};

use self::imports::Imports;
pub use self::imports::MODULE as CLIENT_MODULE;
use super::reader::{Connection, ConsumerSpec, Node, Reader};

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: "ko2iblnd",
    kind: ServiceKind::Lustre,
    fields: &[],
    roots: |_| Err(MissingField(imports::IMPORTS).into()),
    discovery: &[],
    open: |_, node| {
        // A router has LNet, and no file system.
        if !node.loaded.contains_key(CLIENT_MODULE) {
            return Ok(Box::new(Lustre { imports: None }));
        }
        let imports = Some(Imports::new(node.symbol(CLIENT_MODULE, imports::IMPORTS)?));
        Ok(Box::new(Lustre { imports }))
    },
};

/// A connection points to its peer, and the peer has its NID, within so many words.
const WORDS: usize = 8;
const O2IB: u8 = 5;

/// The number of the network, if these bytes are the NID, which is LNet's name, of this address.
fn network(nid: [u8; 8], address: Ipv4Addr) -> Option<u16> {
    match nid {
        // Up to Lustre 2.15, a NID is one number.
        [d, c, b, a, low, high, O2IB, 0] if [a, b, c, d] == address.octets() => {
            Some(u16::from_le_bytes([low, high]))
        }
        // Since then, it is a struct in the network's byte order.
        [0, O2IB, high, low, a, b, c, d] if [a, b, c, d] == address.octets() => {
            Some(u16::from_be_bytes([high, low]))
        }
        _ => None,
    }
}

struct Lustre {
    imports: Option<Imports>,
}

impl Reader for Lustre {
    fn is_in_doubt(&self, node: &Node) -> ReadResult<bool> {
        let imports = self.imports.as_ref();
        imports.map_or(Ok(false), |imports| imports.is_any_reconnecting(node))
    }

    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let Some(Peer::Address(IpAddr::V4(address))) = qp.peer else {
            return None;
        };
        let words = |at| node.memory.pointers(at, WORDS).unwrap_or_default();
        let mut near = words(qp.context.or(qp.cq_context)?)
            .into_iter()
            .flat_map(words);
        let number = near.find_map(|word| network(word.0.to_le_bytes(), address))?;
        let server = match number {
            0 => format!("{address}@o2ib"),
            _ => format!("{address}@o2ib{number}"),
        };
        Some(Serves {
            server: Some(server),
            ..Serves::new(ServiceKind::Lustre)
        })
    }
}

#[cfg(test)]
mod tests {
    use qptrace_target::KernelAddress;
    use qptrace_target::fake::FakeMemory;

    use super::*;
    use crate::consumers::anchors::Anchors;

    fn found(nid: [u8; 8], peer: &str) -> Option<String> {
        let memory = FakeMemory::default();
        let [connection, scheduler, far_end] = [(); 3].map(|()| memory.allocate(256));
        memory.set_pointer(connection, scheduler);
        memory.set_pointer(connection + 8, far_end);
        memory.write(far_end + 16, &nid);
        let qp = Connection {
            qp: KernelAddress(0),
            context: Some(connection),
            cq_context: None,
            peer: peer.parse().ok(),
        };
        let anchors = Anchors::default();
        let serves = Lustre { imports: None }.serves(&Node::on(&memory, &anchors), &qp);
        serves?.server
    }

    #[test]
    fn a_nid_is_found_in_either_form_if_it_has_the_peers_address() {
        let as_number = 0x0005_0002_c000_0207_u64.to_le_bytes();
        assert_eq!(found(as_number, "192.0.2.7").unwrap(), "192.0.2.7@o2ib2");
        assert_eq!(
            found([0, 5, 0, 0, 192, 0, 2, 7], "192.0.2.7").unwrap(),
            "192.0.2.7@o2ib"
        );
        assert_eq!(found(as_number, "192.0.2.8"), None);
    }
}
