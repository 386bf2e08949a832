//! Each port's state, from the cache that the RDMA core updates at every event of the port.

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{KernelAddress, KernelMemory, ReadError, ReadResult, Span};
use qptrace_trace::PortState;

offsets! {
    pub struct Ports in "ib_core" {
        table: "ib_device.port_data",
        entry: "ib_port_data",
        capabilities: "ib_port_data.immutable.core_cap_flags",
        state: "ib_port_data.cache.port_state",
    }
}

pub const FIELDS: &[FieldSet] = &[Ports::FIELDS];

/// The state for each `ib_port_state`. A port that the core has never asked has 0, which is no
/// state.
pub const STATES: [Option<PortState>; 6] = [
    None,
    Some(PortState::Down),
    Some(PortState::Init),
    Some(PortState::Armed),
    Some(PortState::Active),
    Some(PortState::ActiveDefer),
];
// These are bits of a port's capabilities.
const HAS_QP0: u64 = 1 << 1;
const HAS_SUBNET_CLIENT: u64 = 1 << 4;
const SPEAKS_INFINIBAND: u64 = 1 << 20;
const SPEAKS_ROCE: u64 = 1 << 21 | 1 << 23;
const MAX_PORTS: u32 = 255;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkLayer {
    InfiniBand,
    /// The port is one plane of another device's InfiniBand port. ConnectX-8 shows the planes on a
    /// separate device, which carries nothing but subnet management.
    Plane,
    /// Any port that is not InfiniBand counts as Ethernet.
    Ethernet,
}

impl LinkLayer {
    fn of(capabilities: u64) -> Self {
        if capabilities & SPEAKS_INFINIBAND != 0 {
            Self::InfiniBand
        } else if capabilities & HAS_QP0 != 0 {
            Self::Plane
        } else {
            Self::Ethernet
        }
    }
}

pub struct Port {
    pub number: u32,
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub speaks_roce: bool,
    /// How many of the device's earlier ports the core's subnet administration client serves.
    /// `None` if the client does not serve this port.
    pub rank_among_managed: Option<usize>,
    /// The port's entry in the device's table.
    pub entry: Span,
}

impl Port {
    pub fn is_active(&self) -> bool {
        self.state.is_active()
    }
}

impl Ports {
    pub fn read(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Vec<Port>> {
        let table = memory.pointer(device + self.table)?;
        let mut ports = Vec::new();
        let mut managed_ports = 0;
        for number in 1..=MAX_PORTS {
            let entry = table + u64::from(number) * u64::from(self.entry.size);
            // Each entry begins with its device, so the count of ports is not needed.
            if memory.pointer(entry) != Ok(device) {
                break;
            }
            let [capabilities, state] = memory.fields(entry, [self.capabilities, self.state])?;
            let state = STATES.get(state as usize).cloned();
            let state = state.ok_or(ReadError::Implausible("a port has no known state"))?;
            let is_managed = capabilities & HAS_SUBNET_CLIENT != 0;
            ports.extend(state.map(|state| Port {
                number,
                state,
                link_layer: LinkLayer::of(capabilities),
                speaks_roce: capabilities & SPEAKS_ROCE != 0,
                rank_among_managed: is_managed.then_some(managed_ports),
                entry: Span {
                    address: entry,
                    len: self.entry.size as usize,
                },
            }));
            if is_managed {
                managed_ports += 1;
            }
        }
        Ok(ports)
    }
}

/// Whether the device with these ports is only a second face of another, whose card and cable it
/// shares. A fault of the card or the cable is reported for the other device.
pub fn are_planes(ports: &[Port]) -> bool {
    ports.iter().any(|port| port.link_layer == LinkLayer::Plane)
}

/// Whether the device with these ports is an eswitch in switchdev mode. Such a device has a port for
/// each virtual function that there could be, and only one port, its uplink, has a cable.
pub fn are_of_eswitch(ports: &[Port]) -> bool {
    let is_plain_ethernet =
        |port: &Port| port.link_layer == LinkLayer::Ethernet && !port.speaks_roce;
    ports.len() > 1 && ports.iter().all(is_plain_ethernet)
}
