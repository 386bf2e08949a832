//! Finds the members of `nvme_rdma_ctrl` and its queues. Every step starts from a controller's link
//! in the module's list, and leans only on what outlasts a lost connection.

use std::net::IpAddr;

use qptrace_target::{Field, KernelAddress};

use super::{CORE, MODULE};
use crate::consumers::discovery::{Search, Step};
use crate::rdma::discovery::object::{Object, demand, only, words};
use crate::rdma::discovery::{Found, Miss, beside, pinned};
use crate::rdma::rdma_cm::{SOCKET_ADDRESS, socket_address};

pub const STEPS: &[Step] = &[
    Step {
        goal: LINK,
        run: start_and_queues,
    },
    Step {
        goal: DEVICE,
        run: device_and_state,
    },
    Step {
        goal: "nvme_rdma_queue",
        run: queue_size,
    },
    Step {
        goal: KEEP_ALIVE,
        run: keep_alive,
    },
    Step {
        goal: OPTIONS,
        run: options_and_address,
    },
    Step {
        goal: ATTEMPTS,
        run: attempts,
    },
];

const LINK: &str = "nvme_rdma_ctrl.list";
const DEVICE: &str = "nvme_rdma_ctrl.ctrl.ctrl_device";
const KEEP_ALIVE: &str = "nvme_rdma_ctrl.ctrl.ka_work.timer.expires";
const OPTIONS: &str = "nvme_rdma_ctrl.ctrl.opts";
const ATTEMPTS: &str = "nvme_rdma_ctrl.ctrl.nr_reconnects";

/// How far into a controller its link may lie. Any controller is larger than this.
const BEFORE_LINK: u32 = 2048;
const CONTROLLER_WINDOW: u32 = 8192;
/// How far into their structs a queue's controller, the core's operations and the options' name of
/// the transport may lie.
const HEAD: u32 = 128;
const QUEUE_WINDOW: u32 = 512;
const QUEUE_IS_LIVE: u8 = 1 << 1;

fn controller(search: &Search, link: KernelAddress) -> Result<Object, Miss> {
    Ok(search.object(link - search.layout.require(LINK)?, CONTROLLER_WINDOW))
}

/// A controller begins with its array of queues, and the first queue points back at it. The queue's
/// adapter, CQ and QP follow that pointer.
fn start_and_queues(search: &Search, link: KernelAddress) -> Found {
    let before = search.object(link - Field::new(BEFORE_LINK, 0), BEFORE_LINK);
    let candidates = words(0..BEFORE_LINK).filter_map(|at| {
        let back = search.place_behind(&before, at, HEAD, before.address + u64::from(at))?;
        // A list's neighbour points back too, from its first or second word.
        let is_apart = before.word(at).0.abs_diff(link.0) > BEFORE_LINK.into();
        let queue = search.object(before.word(at), HEAD + 32);
        let has_adapter_and_qp = (1..=3).all(|word| queue.is_null_or_pointer(back + 8 * word));
        let has_small_size = (1..=0x1_0000).contains(&queue.u32(8));
        (back >= 16 && is_apart && has_small_size && has_adapter_and_qp)
            .then_some((BEFORE_LINK - at, back))
    });
    let (link, back) = only("an NVMe controller's queues", candidates)?;
    Ok(vec![
        pinned(LINK, link, 16),
        pinned("nvme_rdma_ctrl.queues", 0, 8),
        pinned("nvme_rdma_queue.ctrl", back, 8),
        // What these lead to is checked at each use.
        beside("nvme_rdma_queue.device", back + 8, 8),
        beside("nvme_rdma_queue.qp", back + 24, 8),
        beside("nvme_rdma_device.dev", 0, 8),
    ])
}

/// The core's part of a controller holds a device whose private data is that part. The part begins
/// with a word of flags and the state, and has the transport's operations soon after.
fn device_and_state(search: &Search, link: KernelAddress) -> Found {
    let controller = controller(search, link)?;
    let link_offset = search.offset(LINK)?;
    let driver_data = search.landmarks()?.driver_data.offset;
    let operations = search.node.symbol(MODULE, "nvme_rdma_ctrl_ops")?;
    let operations = controller.places_of(operations).next();
    let operations = operations.ok_or(Miss::NoFit("an NVMe controller's operations"))?;
    let candidates = words(operations..CONTROLLER_WINDOW / 2).filter_map(|device| {
        let data = controller.word(device + driver_data);
        let core = u32::try_from(data.0.checked_sub(controller.address.0)?).ok()?;
        let is_core = core > link_offset && core < operations && operations - core < HEAD;
        if !is_core {
            return None;
        }
        let tree = search.node.anchors.tree().ok()?;
        let name = tree.name(search.node.memory, controller.address + u64::from(device));
        name.ok()?.starts_with("nvme").then_some((core, device))
    });
    let (core, device) = only("an NVMe controller's device", candidates)?;

    let state = controller.u32(core + 4);
    let begins_with_flags = (0..4).all(|byte| controller.u8(core + byte) <= 1);
    // A flag that was taken for the state would say "live" of a controller with no admin queue.
    let queue_flags = search.offset("nvme_rdma_queue.qp")? + 8;
    let admin_queue = search.object(controller.word(0), queue_flags + 8);
    let has_admin_queue = admin_queue.u8(queue_flags) & QUEUE_IS_LIVE != 0;
    let is_possible = match u64::from(state) {
        super::LIVE => has_admin_queue,
        other => (super::RESETTING..=super::DEAD).contains(&other),
    };
    demand(
        begins_with_flags && is_possible,
        "an NVMe controller's state",
    )?;
    Ok(vec![
        pinned(DEVICE, device, 0),
        beside("nvme_rdma_ctrl.ctrl.state", core + 4, 4),
    ])
}

/// The second queue points at the same controller and adapter as the first.
fn queue_size(search: &Search, link: KernelAddress) -> Found {
    let controller = link - search.layout.require(LINK)?;
    let back = search.offset("nvme_rdma_queue.ctrl")?;
    let first = search.node.memory.pointer(controller)?;
    let queues = search.object(first, QUEUE_WINDOW);
    let is_second = |at: &u32| *at > back && queues.word(at + 8) == queues.word(back + 8);
    let second = queues.places_of(controller).find(is_second);
    let second = second.ok_or(Miss::NoObjects("NVMe controller with an I/O queue"))?;
    Ok(vec![pinned("nvme_rdma_queue", 0, second - back)])
}

fn keep_alive(search: &Search, link: KernelAddress) -> Found {
    let work = search.work(&controller(search, link)?, CORE, "nvme_keep_alive_work")?;
    let expires = search.landmarks()?.expires;
    Ok(vec![pinned(
        KEEP_ALIVE,
        work + expires.offset,
        expires.size,
    )])
}

/// The options begin with a row of strings: the transport, the subsystem, the target's address and
/// others. The size of a queue, their number and the pause between attempts follow.
fn options_and_address(search: &Search, link: KernelAddress) -> Found {
    let controller = controller(search, link)?;
    let memory = search.node.memory;
    let text = |object: &Object, at: u32| memory.string(object.pointer(at)?, 64).ok();
    let options_at = |at: u32| {
        let options = search.object(controller.pointer(at)?, 2 * HEAD);
        let is_transport = |at: &u32| text(&options, *at).is_some_and(|text| text == "rdma");
        let transport = words(0..32).find(is_transport)?;
        Some((at, transport, options))
    };
    // The nearest options are this controller's, and any others are a neighbour's.
    let found = words(search.offset(KEEP_ALIVE)?..CONTROLLER_WINDOW).find_map(options_at);
    let (place, transport, options) = found.ok_or(Miss::NoFit("an NVMe controller's options"))?;
    let size = words(transport..HEAD).find(|at| !options.is_null_or_pointer(*at));
    let size = size.filter(|at| (16..=0x1_0000).contains(&options.word(*at).0));
    let size = size.ok_or(Miss::NoFit("the size of an NVMe queue"))?;

    let target = text(&options, transport + 16).unwrap_or_default();
    let without_scope = target.split('%').next().unwrap_or_default();
    let target = without_scope.parse::<IpAddr>().ok();
    // The local address comes second, and is the same on a loopback connection.
    let address = words(search.offset(LINK)?..search.offset(DEVICE)?).find(|at| {
        let has_family_and_port = controller.u16(*at) != 0 && controller.u16(at + 2) != 0;
        has_family_and_port
            && target.is_some()
            && socket_address(memory, controller.address + u64::from(*at)) == target
    });
    let address = address.ok_or(Miss::NoFit("an NVMe target's address"))?;
    Ok(vec![
        pinned(OPTIONS, place, 8),
        beside("nvmf_ctrl_options.reconnect_delay", size + 12, 4),
        pinned("nvme_rdma_ctrl.addr", address, SOCKET_ADDRESS),
    ])
}

/// The count of attempts lies between the options and four values that the target gave: the sizes
/// of a command and of a response in units of 16 bytes, an offset that RDMA requires to be 0, and a
/// limit.
fn attempts(search: &Search, link: KernelAddress) -> Found {
    let controller = controller(search, link)?;
    let options = search.offset(OPTIONS)?;
    let fits = |at: &u32| {
        controller.u32(*at) >= 4 && controller.u32(at + 4) == 1 && controller.u16(at + 8) == 0
    };
    let places = (options.saturating_sub(40)..options.saturating_sub(12)).step_by(4);
    let sizes = only("an NVMe controller's attempts", places.filter(fits))?;
    Ok(vec![beside(ATTEMPTS, sizes + 12, 4)])
}
