//! Each port's state, from the cache that the RDMA core updates at every event of the port.

use crate::target::layout::{FieldSet, offsets};
use crate::target::{KernelAddress, KernelMemory, ReadError, ReadResult};

offsets! {
    pub struct Ports in "ib_core" {
        table: "ib_device.port_data",
        entry: "ib_port_data",
        capabilities: "ib_port_data.immutable.core_cap_flags",
        state: "ib_port_data.cache.port_state",
    }
}

pub const FIELDS: &[FieldSet] = &[Ports::FIELDS];

/// By `ib_port_state`. A port that was never asked has the first.
pub const STATES: [&str; 6] = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"];
const SPEAKS_INFINIBAND: u64 = 1 << 20;
const MAX_PORTS: u32 = 255;

pub struct Port {
    pub number: u32,
    pub state: &'static str,
    pub is_infiniband: bool,
}

impl Ports {
    pub fn read(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Vec<Port>> {
        let (table, mut ports) = (memory.pointer(device + self.table)?, Vec::new());
        for number in 1..=MAX_PORTS {
            let entry = table + u64::from(number) * u64::from(self.entry.size);
            // Each entry begins with its device, so the count of ports is not needed.
            if memory.pointer(entry) != Ok(device) {
                break;
            }
            let [capabilities, state] = memory.fields(entry, [self.capabilities, self.state])?;
            let state = STATES.get(state as usize);
            let state = state.ok_or(ReadError::Implausible("a port has no known state"))?;
            ports.extend((*state != STATES[0]).then_some(Port {
                number,
                state,
                is_infiniband: capabilities & SPEAKS_INFINIBAND != 0,
            }));
        }
        Ok(ports)
    }
}
