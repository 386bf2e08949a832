//! Finds the members of `mlx5e_txqsq`, the send queue of enhanced IPoIB and of Ethernet, and the
//! way to it from an interface.

use qptrace_target::{Field, KernelAddress};

use super::buffer::{self, LOG_BLOCK, geometry};
use super::cq::{self, CORE_MODULE, CoreCq, INDEX_RECORD};
use super::netdev_indexes::indexes;
use crate::drivers::ipoib;
use crate::drivers::mlx5::netdev::{ENABLED, Mlx5Netdevs};
use crate::rdma::NetdevDriver;
use crate::rdma::discovery::object::{Object, Samples, demand, most, only, some, words};
use crate::rdma::discovery::{
    Found, Link, Miss, Search, Step, beside, from_first_that_fits, pinned,
};

const TABLE: &str = "mlx5e_priv.txq2sq";
const UNDER_IPOIB: &str = "mlx5i_priv.mlx5e_priv";
pub const HEAD: &str = "mlx5e_txqsq.pc";
pub const TAIL: &str = "mlx5e_txqsq.cc";
/// These are the only members that can be provisional.
pub const INDEXES: &[&str] = &[HEAD, TAIL];

pub const STEPS: &[Step] = &[
    Step::new(CORE_MODULE, &[TABLE], send_queue),
    Step::new(CORE_MODULE, &[UNDER_IPOIB], under_ipoib),
    Step::new(CORE_MODULE, INDEXES, indexes),
    Step::new(CORE_MODULE, &["mlx5_core_cq.eq"], event_queue),
];

const KIND: &str = "open netdev queue";
const PRIVATE_LEAST_SIZE: u32 = 512;
const QUEUE_WINDOW: u32 = 2048;
/// The driver aligns the parts of a send queue to this.
pub const CACHE_LINE: u32 = 64;
/// In a send ring and a CQ alike, a doorbell record and then a number follow the geometry.
pub const RECORD: u32 = buffer::SIZE;
pub const AFTER_RECORD: u32 = RECORD + 8;

fn is_ipoib(link: &Link) -> bool {
    link.module != CORE_MODULE
}

/// The interfaces that are up, and send through mlx5's netdev queues.
fn links<'a>(search: &'a Search) -> Result<Vec<&'a Link>, Miss> {
    let enhanced = |link| {
        ipoib::discovery::interface(search, link).is_some_and(|interface| interface.offloaded)
    };
    let up = search.links()?.iter().filter(|link| link.is_up);
    Ok(up
        .filter(|link| !is_ipoib(link) || enhanced(link))
        .collect())
}

/// Tests a layout by reading some open queues with it. An interface with no open queue proves
/// nothing, because a sick one can take long to reopen.
pub fn check(search: &Search) -> Result<(), Miss> {
    let memory = search.memory;
    let reader = Mlx5Netdevs::new(&search.layout, memory.platform().page)?;
    let list = |link: &Link| {
        reader
            .send_queues(memory, &link.netdev, is_ipoib(link))
            .ok()
    };
    let queues = links(search)?.into_iter().filter_map(list).flatten();
    let queues = some(KIND, queues.take(8))?;
    let read = |queue| {
        let (mut ring, cq) = reader.open(queue);
        ring.read(memory)?;
        cq.waiting(memory, cq.consumer_index(memory)?)
    };
    let fit = most(queues, |queue| read(queue).is_ok());
    demand(fit, "the netdev send queues")
}

fn is_send_ring(queue: &Object, at: u32) -> bool {
    geometry(queue, at).is_some_and(|ring| {
        ring.log_stride == LOG_BLOCK
            && queue.is_pointer(at + RECORD)
            && u32::from(queue.u16(at + AFTER_RECORD)) == ring.entries
    })
}

/// An interface's table of send queues, and the first of them.
struct Table {
    /// Where the table is, counted from the start of the interface's private area.
    field: Field,
    queue: Object,
    /// Where the queue points at its `netdev_queue`.
    tx_queue: u32,
}

/// The table, or in newer trees a pointer to it, lies early in the private area. Its first entry
/// has a ring, and after it a pointer to the interface's first `netdev_queue`.
fn table(search: &Search, link: &Link) -> Result<Table, Miss> {
    let first = link.netdev.tx_queue(0).address;
    let open = |address| {
        let queue = search.object(address, QUEUE_WINDOW);
        let tx_queue = queue.places_of(first).next()?;
        let has_ring = words(0..tx_queue).any(|at| geometry(&queue, at).is_some());
        has_ring.then_some((queue, tx_queue))
    };
    let table_at = |private: &Object, at| {
        let entry = private.pointer(at)?;
        let (size, (queue, tx_queue)) = match open(entry) {
            Some(queue) => (8 * link.netdev.queue_count.max(2), queue),
            None => (8, open(search.object(entry, 8).pointer(0)?)?),
        };
        Some(Table {
            field: Field::new(at, size),
            queue,
            tx_queue,
        })
    };
    let what = "an interface's table of send queues";
    let private = [link.netdev.private];
    let samples = Samples::new(search.memory, what, PRIVATE_LEAST_SIZE, private)?;
    let (found, privates) = samples.locate(what, |private, at| table_at(private, at).is_some())?;
    let table = privates
        .first()
        .and_then(|private| table_at(private, found));
    table.ok_or(Miss::NoFit(what))
}

/// Tries a few interfaces, because any one may be closing.
fn from_any(links: Vec<&Link>, find: impl Fn(&Link) -> Found) -> Found {
    from_first_that_fits(links.into_iter().take(4), Miss::NoObjects(KIND), find)
}

/// Where the `mlx5e_priv` starts in an interface's private area. Under IPoIB it does not come
/// first.
fn start_of_private(link: &Link, table: &Table) -> Result<u32, Miss> {
    if !is_ipoib(link) {
        return Ok(0);
    }
    // Where the struct holds the table itself, the table is its first member.
    if table.field.size != 8 {
        return Ok(table.field.offset);
    }
    // Where it holds a pointer to the table, a send queue points back at the struct.
    let back = words(0..table.tx_queue + 256).filter_map(|at| {
        let distance = table.queue.word(at).0.checked_sub(link.netdev.private.0)?;
        (distance <= table.field.offset.into()).then_some(distance as u32)
    });
    only("a send queue's interface", back)
}

fn send_queue(search: &Search) -> Found {
    from_any(links(search)?, |link| {
        let table = table(search, link)?;
        let offset = table.field.offset - start_of_private(link, &table)?;
        let mut members = queue_members(search, &table.queue, table.tx_queue)?;
        members.push(pinned(TABLE, offset, table.field.size));
        Ok(members)
    })
}

fn under_ipoib(search: &Search) -> Found {
    let mut links = links(search)?;
    let table_in_struct = search.offset(TABLE)?;
    links.retain(|link| is_ipoib(link));
    from_any(links, |link| {
        let start = table(search, link)?
            .field
            .offset
            .checked_sub(table_in_struct);
        let start = start.ok_or(Miss::NoFit("an interface's private area"))?;
        Ok(vec![pinned(UNDER_IPOIB, start, 0)])
    })
}

fn queue_members(search: &Search, queue: &Object, tx_queue: u32) -> Found {
    let handlers = search.functions(CORE_MODULE, &["mlx5e_cq_error_event"]);
    let core = CoreCq::find(std::slice::from_ref(queue), 0..tx_queue, &handlers)?;
    let rings = words(core.start..tx_queue).filter(|at| is_send_ring(queue, *at));
    let ring = only("a send queue's ring", rings)?;
    // The CQ starts a cache line with its ring, whose record the hardware part names too.
    let cqs = (0..core.start).step_by(CACHE_LINE as usize).filter(|&at| {
        geometry(queue, at).is_some()
            && queue.word(at + RECORD) == queue.word(core.start + INDEX_RECORD)
    });
    let cq = only("a send queue's CQ", cqs)?;
    // The queue's number, a few limits, the DMA device, a key, the state and the MTU follow the
    // txq.
    let number = tx_queue + 8;
    let states = words(number + 24..number + 96).filter(|&at| {
        let bits = queue.word(at).0;
        let mtu = queue.u32(at + 8);
        queue.is_pointer(at - 16)
            && bits & ENABLED != 0
            && bits < 1 << 16
            && (64..1 << 17).contains(&mtu)
    });
    let state = only("a send queue's state", states)?;
    demand(
        (1..1 << 24).contains(&queue.u32(number)),
        "a send queue's number",
    )?;
    let has_napi = queue.is_pointer(cq + AFTER_RECORD + 16);
    let rings = [ring, cq].map(|ring| geometry(queue, ring));
    let mut members = buffer::members(search.memory, rings.into_iter().flatten())?;
    members.extend(core.members());
    members.extend([
        pinned("mlx5e_txqsq.wq.fbc", ring, buffer::SIZE),
        pinned("mlx5e_txqsq.txq", tx_queue, 8),
        beside("mlx5e_txqsq.sqn", number, 4),
        pinned("mlx5e_txqsq.state", state, 8),
        pinned("mlx5e_txqsq.cq", cq, 0),
        pinned("mlx5e_txqsq.cq.wq.fbc", cq, buffer::SIZE),
        beside("mlx5e_txqsq.cq.wq.cc", cq + AFTER_RECORD, 4).pinned_if(has_napi),
        pinned("mlx5e_txqsq.cq.mcq", core.start, 0),
    ]);
    Ok(members)
}

/// Lists the open send queues, which needs neither their heads nor their tails.
pub fn open_queues(search: &Search) -> Result<Vec<KernelAddress>, Miss> {
    let links = some(KIND, links(search)?)?;
    let table = search.layout.require(TABLE)?;
    let tx_queue = search.layout.require("mlx5e_txqsq.txq")?;
    let state = search.layout.require("mlx5e_txqsq.state")?;
    let mut open = Vec::new();
    for link @ Link { netdev, .. } in links {
        let mut entries = netdev.private + table;
        if is_ipoib(link) {
            entries = entries + search.layout.require(UNDER_IPOIB)?;
        }
        if table.size == 8 {
            entries = search.memory.pointer(entries)?;
        }
        let queues = search
            .memory
            .pointers(entries, netdev.queue_count as usize)?;
        for (index, queue) in (0..).zip(queues) {
            let expected = netdev.tx_queue(index).address.0;
            let found = search.memory.fields(queue, [tx_queue, state]);
            if found.is_ok_and(|[served, state]| served == expected && state & ENABLED != 0) {
                open.push(queue);
            }
        }
    }
    some(KIND, open)
}

fn event_queue(search: &Search) -> Found {
    let queues = open_queues(search)?;
    let core = search.layout.require("mlx5e_txqsq.cq.mcq")?;
    cq::event_queue(search, queues.into_iter().map(|queue| queue + core))
}
