//! The host side of NVMe over Fabrics.

use super::reader::{Client, Connection, ConsumerSpec, MAX_LIST, Node, Reader, Stamp};
use crate::rdma::rdma_cm::socket_address;
use crate::target::layout::offsets;
use crate::target::{KernelAddress, ReadResult};
use crate::trace::{ConsumerState, Dating, Peer, Serves, ServiceKind};

const MODULE: &str = "nvme_rdma";
const CONTROLLERS: &str = "nvme_rdma_ctrl_list";

pub const SPEC: ConsumerSpec = ConsumerSpec {
    module: MODULE,
    fields: &[Fields::FIELDS, DiskFields::FIELDS],
    client_list: Some(CONTROLLERS),
    open: |layout, symbol| {
        Some(Box::new(Nvme {
            fields: Fields::resolve(layout).ok()?,
            disks: DiskFields::resolve(layout).ok()?,
            controllers: symbol(MODULE, CONTROLLERS)?,
        }))
    },
};

offsets! {
    struct Fields in "nvme_rdma" {
        queue: "nvme_rdma_queue",
        qp: "nvme_rdma_queue.qp",
        controller: "nvme_rdma_queue.ctrl",
        adapter: "nvme_rdma_queue.device",
        device: "nvme_rdma_device.dev",
        link: "nvme_rdma_ctrl.list",
        queues: "nvme_rdma_ctrl.queues",
        target: "nvme_rdma_ctrl.addr",
        state: "nvme_rdma_ctrl.ctrl.state",
        number: "nvme_rdma_ctrl.ctrl.instance",
        namespaces: "nvme_rdma_ctrl.ctrl.namespaces",
        attempts: "nvme_rdma_ctrl.ctrl.nr_reconnects",
        options: "nvme_rdma_ctrl.ctrl.opts",
        keep_alive: "nvme_rdma_ctrl.ctrl.ka_work.timer.expires",
        pause: "nvmf_ctrl_options.reconnect_delay",
        next_namespace: "nvme_ns.list",
        disk: "nvme_ns.disk",
        head: "nvme_ns.head",
    }
    optional {
        /// With multipath, the disk that its users see.
        shared_disk: "nvme_ns_head.disk",
    }
}

offsets! {
    struct DiskFields in "vmlinux" {
        name: "gendisk.disk_name",
    }
}

// `nvme_ctrl_state`
const LIVE: u64 = 1;
const RESETTING: u64 = 2;
const CONNECTING: u64 = 3;

struct Nvme {
    fields: Fields,
    disks: DiskFields,
    controllers: KernelAddress,
}

impl Nvme {
    fn served_by(&self, node: &Node, controller: KernelAddress) -> ReadResult<Serves> {
        let (f, memory) = (&self.fields, node.memory);
        let disk = |link: KernelAddress| {
            let namespace = link - f.next_namespace;
            let shared = || memory.follow(memory.follow(namespace, f.head)?, f.shared_disk?);
            let disk = shared().or_else(|| memory.follow(namespace, f.disk))?;
            memory.string(disk + self.disks.name, 32).ok()
        };
        let namespaces = memory.list(controller + f.namespaces, MAX_LIST)?;
        let serves = Serves {
            controller: Some(format!("nvme{}", memory.field(controller, f.number)?)),
            ..Serves::new(ServiceKind::Nvme)
        };
        Ok(node.with_disks(serves, namespaces.into_iter().filter_map(disk).collect()))
    }

    fn client(&self, node: &Node, controller: KernelAddress) -> ReadResult<Option<Client>> {
        let (f, memory) = (&self.fields, node.memory);
        let state = match memory.field(controller, f.state)? {
            LIVE => ConsumerState::Up,
            RESETTING | CONNECTING => ConsumerState::Down,
            _ => return Ok(None),
        };
        let attempts = memory.field(controller, f.attempts)?;
        let pause = memory.field(memory.pointer(controller + f.options)?, f.pause)?;
        // A reset makes its first attempt with no pause.
        let mut dates = vec![(
            Stamp::SecondsAgo(attempts.saturating_sub(1) * pause),
            Dating::Attempts,
        )];
        // While it is connected, this timer is set again each time that it has run out.
        let keep_alive = Some(memory.field(controller, f.keep_alive)?).filter(|due| *due != 0);
        dates.extend(keep_alive.map(|due| (Stamp::Jiffies(due as u32), Dating::KeepAlive)));
        // The admin queue keeps its pointer when what that leads to is freed.
        let device = || {
            memory.follow(
                memory.follow(memory.follow(controller, f.queues)?, f.adapter)?,
                f.device,
            )
        };
        Ok(Some(Client {
            serves: self.served_by(node, controller)?,
            state,
            peer: socket_address(memory, controller + f.target).map(Peer::Address),
            device: (state == ConsumerState::Up).then(device).flatten(),
            dates,
            attempts: Some(attempts as u32),
            ..Client::default()
        }))
    }
}

impl Reader for Nvme {
    fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        let (f, memory, queue) = (&self.fields, node.memory, qp.context?);
        memory.follow(queue, f.qp).filter(|own| *own == qp.qp)?;
        let controller = memory.follow(queue, f.controller)?;
        let place = queue
            .0
            .checked_sub(memory.follow(controller, f.queues)?.0)?;
        Some(Serves {
            queue: place.checked_div(f.queue.size.into())?.try_into().ok(),
            ..self.served_by(node, controller).ok()?
        })
    }

    fn clients(&self, node: &Node, _: &[KernelAddress]) -> ReadResult<Vec<Client>> {
        let links = node.memory.list(self.controllers, MAX_LIST)?.into_iter();
        let clients = links.map(|link| self.client(node, link - self.fields.link));
        clients.filter_map(Result::transpose).collect()
    }
}
