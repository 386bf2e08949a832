//! Network interfaces, found in memory: netlink and most of sysfs would take `rtnl_lock`.

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};

use super::netdev_state::runs_with_carrier;

offsets! {
    struct NetFields in "vmlinux" {
        namespace_link: "net.list",
        interfaces: "net.dev_base_head",
        whole: "net_device",
        link: "net_device.dev_list",
        name: "net_device.name",
        ops: "net_device.netdev_ops",
        flags: "net_device.flags",
        parent: "net_device.dev.parent",
        queues: "net_device._tx",
        queue_count: "net_device.real_num_tx_queues",
        port_index: "net_device.dev_port",
        queue: "netdev_queue",
        timeouts: "netdev_queue.trans_timeout",
        device_name: "device.kobj.name",
    }
    optional {
        state: "net_device.state",
        queue_state: "netdev_queue.state",
        xdp_programs: "net_device.xdp_state",
    }
}

pub const FIELDS: &[FieldSet] = &[NetFields::FIELDS];
pub const NAMESPACES: &str = "net_namespace_list";

const MAX_LIST: usize = 1 << 16;
const IFF_SLAVE: u64 = 1 << 11;
const MAX_QUEUES: u64 = 4096;
const PRIVATE_ALIGNMENT: u32 = 32;
/// These members of `xdp_state` are the program that the driver itself runs, and the link that may
/// hold the program instead.
const NATIVE_XDP: [Field; 2] = [Field::new(16, 8), Field::new(24, 8)];

#[derive(Clone, Debug)]
pub struct Netdev {
    pub address: KernelAddress,
    pub name: String,
    /// The interface's `net_device_ops`, which tells its driver.
    pub ops: KernelAddress,
    /// The driver's private area, as `netdev_priv()` gives it.
    pub private: KernelAddress,
    /// The interface is one leg of a bond.
    pub is_enslaved: bool,
    pub queue_count: u32,
    /// Which of the adapter's ports the interface is on, counted from 0.
    pub port_index: u32,
    queues: KernelAddress,
    queue_size: u32,
    timeouts: Field,
    states: Option<StateFields>,
}

/// Where an interface and each of its queues keep their state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StateFields {
    netdev: Field,
    queue: Field,
}

/// One transmit queue of an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TxQueue {
    pub netdev: KernelAddress,
    pub index: u32,
    /// The address of the `netdev_queue`.
    pub address: KernelAddress,
    pub timeouts: Field,
    pub states: Option<StateFields>,
}

impl Netdev {
    pub fn tx_queue(&self, index: u32) -> TxQueue {
        TxQueue {
            netdev: self.address,
            index,
            address: self.queues + u64::from(index) * u64::from(self.queue_size),
            timeouts: self.timeouts,
            states: self.states,
        }
    }
}

impl TxQueue {
    /// How often the watchdog has found the queue stuck.
    pub fn timeouts(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        Ok(memory.field(self.address, self.timeouts)? as u32)
    }

    /// Whether the queue has timed out and is still stopped, on an interface that is open. A driver
    /// drops the carrier before it closes or replaces a ring, so this queue's ring is still there.
    pub fn is_stuck_after_timeout(&self, memory: &dyn KernelMemory) -> bool {
        let Some(states) = self.states else {
            return false;
        };
        self.timeouts(memory).is_ok_and(|timeouts| timeouts > 0)
            && memory
                .field(self.netdev, states.netdev)
                .is_ok_and(runs_with_carrier)
            && memory
                .field(self.address, states.queue)
                .is_ok_and(|stopped| stopped != 0)
    }
}

pub struct Netdevs {
    fields: NetFields,
    namespaces: KernelAddress,
}

impl Netdevs {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            fields: NetFields::resolve(layout)?,
            namespaces: symbols
                .address(None, NAMESPACES)
                .ok_or(MissingField(NAMESPACES))?,
        })
    }

    /// Every interface of every namespace.
    pub fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<KernelAddress>> {
        let mut all = Vec::new();
        for link in memory.list(self.namespaces, MAX_LIST)? {
            let head = link - self.fields.namespace_link + self.fields.interfaces;
            let links = memory.list(head, MAX_LIST - all.len())?;
            all.extend(links.into_iter().map(|link| link - self.fields.link));
        }
        Ok(all)
    }

    pub fn ops(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
    ) -> ReadResult<KernelAddress> {
        memory.pointer(address + self.fields.ops)
    }

    pub fn read(&self, memory: &dyn KernelMemory, address: KernelAddress) -> ReadResult<Netdev> {
        let fields = &self.fields;
        let [ops, queues, count, flags] = memory.fields(
            address,
            [fields.ops, fields.queues, fields.queue_count, fields.flags],
        )?;
        Ok(Netdev {
            address,
            name: memory.string(address + fields.name, 16)?,
            ops: KernelAddress(ops),
            private: address + u64::from(fields.whole.size.next_multiple_of(PRIVATE_ALIGNMENT)),
            is_enslaved: flags & IFF_SLAVE != 0,
            queue_count: count.min(MAX_QUEUES) as u32,
            port_index: memory.field(address, fields.port_index)? as u32,
            queues: KernelAddress(queues),
            queue_size: fields.queue.size,
            timeouts: fields.timeouts,
            states: fields
                .state
                .zip(fields.queue_state)
                .map(|(netdev, queue)| StateFields { netdev, queue }),
        })
    }

    /// Whether the interface is that of `port`, counted from 1, of the `struct device` `function`.
    pub fn is_on(
        &self,
        memory: &dyn KernelMemory,
        netdev: KernelAddress,
        (function, port): (KernelAddress, u32),
    ) -> bool {
        memory.follow(netdev, self.fields.parent) == Some(function)
            && memory.field(netdev, self.fields.port_index) == Ok(u64::from(port) - 1)
    }

    /// An address that stands for the interface's XDP send queues, if its driver runs an XDP
    /// program.
    pub fn xdp_queues(&self, memory: &dyn KernelMemory, netdev: &Netdev) -> Option<KernelAddress> {
        let programs = netdev.address + self.fields.xdp_programs?;
        (memory.fields(programs, NATIVE_XDP).ok()? != [0, 0]).then_some(programs)
    }

    /// The name of the device that the interface sits on. For a card, that is its PCI address.
    pub fn bus_address(&self, memory: &dyn KernelMemory, netdev: &Netdev) -> Option<String> {
        let parent = memory.pointer(netdev.address + self.fields.parent).ok()?;
        self.device_name(memory, parent)
    }

    /// The name of any `struct device`.
    pub fn device_name(&self, memory: &dyn KernelMemory, device: KernelAddress) -> Option<String> {
        let name = memory.pointer(device.non_null()? + self.fields.device_name);
        memory.string(name.ok()?, 64).ok()
    }
}
