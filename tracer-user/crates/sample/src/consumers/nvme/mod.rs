//! The host side of NVMe over Fabrics.

mod discovery;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use qptrace_trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

use super::device_tree::DeviceTree;
use super::reader::{Client, Connection, ConsumerSpec, MAX_LIST, Node, Reader, Stamp, place_in};
use crate::rdma::rdma_cm::socket_address;

const MODULE: &str = "nvme_rdma";
const CORE: &str = "nvme_core";
const CONTROLLERS: &str = "nvme_rdma_ctrl_list";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    kind: ServiceKind::Nvme,
    fields: &[Fields::FIELDS],
    roots: |search| {
        let head = search.node.symbol(MODULE, CONTROLLERS)?;
        Ok(search.node.memory.list(head, MAX_LIST)?)
    },
    discovery: discovery::STEPS,
    open: |layout, node| {
        Ok(Box::new(Nvme {
            fields: Fields::resolve(layout)?,
            tree: node.anchors.tree()?,
            controllers: node.symbol(MODULE, CONTROLLERS)?,
        }))
    },
};

offsets! {
    struct Fields in "nvme_rdma" {
        qp: "nvme_rdma_queue.qp",
        controller: "nvme_rdma_queue.ctrl",
        adapter: "nvme_rdma_queue.device",
        rdma_device: "nvme_rdma_device.dev",
        link: "nvme_rdma_ctrl.list",
        queues: "nvme_rdma_ctrl.queues",
        state: "nvme_rdma_ctrl.ctrl.state",
        device: "nvme_rdma_ctrl.ctrl.ctrl_device",
    }
    optional {
        queue: "nvme_rdma_queue",
        target: "nvme_rdma_ctrl.addr",
        attempts: "nvme_rdma_ctrl.ctrl.nr_reconnects",
        options: "nvme_rdma_ctrl.ctrl.opts",
        keep_alive: "nvme_rdma_ctrl.ctrl.ka_work.timer.expires",
        pause: "nvmf_ctrl_options.reconnect_delay",
    }
}

// These are values of `nvme_ctrl_state`.
const LIVE: u64 = 1;
const RESETTING: u64 = 2;
const CONNECTING: u64 = 3;
const DEAD: u64 = 6;

struct Nvme {
    fields: Fields,
    tree: DeviceTree,
    controllers: KernelAddress,
}

/// With multipath, a controller has the hidden path `nvme0c3n1` of the disk `nvme0n1`.
fn visible_disk(disk: String) -> String {
    let Some((subsystem, rest)) = disk.split_once('c') else {
        return disk;
    };
    let namespace = rest.trim_start_matches(|letter: char| letter.is_ascii_digit());
    format!("{subsystem}{namespace}")
}

impl Nvme {
    fn served_by(&self, node: &Node, controller: KernelAddress) -> ReadResult<Serves> {
        let device = controller + self.fields.device;
        let serves = Serves {
            controller: Some(self.tree.name(node.memory, device)?),
            ..Serves::new(ServiceKind::Nvme)
        };
        let disks = self.tree.disks(node.memory, device).unwrap_or_default();
        Ok(node.with_disks(serves, disks.into_iter().map(visible_disk).collect()))
    }

    /// The device that a controller is connected through. This holds only while the controller is
    /// live, because the admin queue keeps its pointer when the adapter's struct is freed.
    fn rdma_device(
        &self,
        memory: &dyn KernelMemory,
        controller: KernelAddress,
    ) -> Option<KernelAddress> {
        let fields = &self.fields;
        let admin_queue = memory.follow(controller, fields.queues)?;
        memory.follow(
            memory.follow(admin_queue, fields.adapter)?,
            fields.rdma_device,
        )
    }

    fn client(&self, node: &Node, controller: KernelAddress) -> ReadResult<Option<Client>> {
        let fields = &self.fields;
        let memory = node.memory;
        let (state, device) = match memory.field(controller, fields.state)? {
            LIVE => (ConsumerState::Up, self.rdma_device(memory, controller)),
            RESETTING | CONNECTING => (ConsumerState::Down, None),
            being_deleted if being_deleted <= DEAD => return Ok(None),
            _ => return Err(ReadError::Implausible("a controller's state is unknown")),
        };
        let mut dates = Vec::new();
        let attempts = memory.optional(controller, fields.attempts)?;
        if let (Some(attempts), Some(options), Some(pause)) =
            (attempts, fields.options, fields.pause)
        {
            let pause = memory.field(memory.pointer(controller + options)?, pause)?;
            // A reset makes its first attempt with no pause.
            let seconds = attempts.saturating_sub(1).saturating_mul(pause);
            dates.push((Stamp::SecondsAgo(seconds), Dating::Attempts));
        }
        // While the controller is connected, this timer is set again each time that it has run out.
        if let Some(due @ 1..) = memory.optional(controller, fields.keep_alive)? {
            dates.push((Stamp::Jiffies(due as u32), Dating::KeepAlive));
        }
        let target = fields.target.map(|target| controller + target);
        let peer = target.and_then(|target| socket_address(memory, target));
        Ok(Some(Client {
            serves: self.served_by(node, controller)?,
            state,
            peer: peer.map(Peer::Address),
            device,
            dates,
            attempts: attempts.map(|count| count as u32),
            ..Client::default()
        }))
    }
}

impl Reader for Nvme {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let fields = &self.fields;
        let memory = node.memory;
        let queue = qp.context?;
        if memory.follow(queue, fields.qp)? != qp.qp {
            return None;
        }
        let controller = memory.follow(queue, fields.controller)?;
        Some(Serves {
            queue: place_in(
                memory.follow(controller, fields.queues)?,
                queue,
                fields.queue,
            ),
            ..self.served_by(node, controller).ok()?
        })
    }

    fn clients(&self, node: &Node) -> ReadResult<Vec<Client>> {
        let links = node.memory.list(self.controllers, MAX_LIST)?.into_iter();
        let clients = links.map(|link| self.client(node, link - self.fields.link));
        clients.filter_map(Result::transpose).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::visible_disk;

    #[test]
    fn a_hidden_path_is_named_for_the_disk_that_its_users_see() {
        assert_eq!(visible_disk("nvme2c13n10".to_owned()), "nvme2n10");
        assert_eq!(visible_disk("nvme2n10".to_owned()), "nvme2n10");
    }
}
