//! Whether an InfiniBand port has had any event since its device was registered.
//!
//! The RDMA core keeps no such history on purpose. But its subnet administration client has two
//! work items for each port, and a work item that has once been queued never looks new again. One
//! is queued at every event of the port. The other is delayed, and is queued only at the events
//! that a subnet manager causes. Both are recognised by the functions that they point at, so this
//! needs none of the core's structs but the device's name.

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::{Field, KernelAddress, KernelMemory, Layout, Symbols};

use super::discovery::object::Object;
use super::ib_core::MODULE;

offsets! {
    struct WorkFields in "vmlinux" {
        state: "work_struct.data",
        function: "work_struct.func",
        due: "delayed_work.timer.expires",
    }
}

pub const FIELDS: &[FieldSet] = &[WorkFields::FIELDS];

/// A device's list of event handlers follows its name and an `rcu_head`.
const NAME_TO_HANDLERS: u64 = 64 + 16;
// An event handler consists of its device, its function, and its node of that list.
const HANDLER_DEVICE: Field = Field::new(0, 8);
const HANDLER_FUNCTION: Field = Field::new(8, 8);
const HANDLER_NODE: Field = Field::new(16, 16);
const MAX_HANDLERS: usize = 256;
/// The client's entries for the ports follow its handler. No entry is larger than this.
const LARGEST_ENTRY: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PortEvents {
    /// The port is still in the state that its driver found it in.
    None,
    /// The port's link came or went, and no subnet manager was heard of.
    OfLinkOnly,
    /// A subnet manager has set the port up.
    OfManager,
}

pub struct PortHistories {
    works: WorkFields,
    device_name: Field,
    handler: KernelAddress,
    at_every_event: KernelAddress,
    at_managers_event: KernelAddress,
}

impl PortHistories {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Option<Self> {
        let function = |name| symbols.address(Some(MODULE), name);
        Some(Self {
            works: WorkFields::resolve(layout).ok()?,
            device_name: layout.get("ib_device.name")?,
            handler: function("ib_sa_event")?,
            at_every_event: function("update_sm_ah")?,
            at_managers_event: function("update_ib_cpi")?,
        })
    }

    /// Reads the history of one port. `rank` counts the device's earlier ports that the client
    /// serves, because only those have work items. `None` if the items are not found.
    pub fn read(
        &self,
        memory: &dyn KernelMemory,
        device: KernelAddress,
        (port, rank): (u32, usize),
    ) -> Option<PortEvents> {
        let nodes = memory.list(device + self.device_name + NAME_TO_HANDLERS, MAX_HANDLERS);
        let mut handlers = nodes.ok()?.into_iter().map(|node| node - HANDLER_NODE);
        let handler = handlers.find(|handler| {
            memory.fields(*handler, [HANDLER_DEVICE, HANDLER_FUNCTION])
                == Ok([device.0, self.handler.0])
        })?;
        let client = Object::read(memory, handler, port * LARGEST_ENTRY);
        let work_item = |function| {
            let place = client.places_of(function).nth(rank)?;
            place.checked_sub(self.works.function.offset)
        };
        let plain = work_item(self.at_every_event)?;
        let delayed = work_item(self.at_managers_event)?;
        if !client.word(delayed + self.works.due.offset).is_null() {
            return Some(PortEvents::OfManager);
        }
        // The delayed item was never queued, so it shows what a new one looks like in this kernel.
        let state = |item| client.word(item + self.works.state.offset);
        if state(plain) == state(delayed) {
            Some(PortEvents::None)
        } else {
            Some(PortEvents::OfLinkOnly)
        }
    }
}
