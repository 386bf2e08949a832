//! Finds mlx4's struct offsets in its live objects.

use qptrace_target::KernelAddress;

use super::MODULE;
use super::cq::is_entry_size;
use super::ring::room_for_requests;
use crate::drivers::mellanox::ADAPTER_PAGE;
use crate::drivers::mellanox::record_page::{NO_QP, find_record, user_qps};
use crate::rdma::discovery::object::{Object, Samples, most, only, words};
use crate::rdma::discovery::{
    Found, Miss, Search, Step, beside, from_first_that_fits, ib_device, pinned,
};
use crate::rdma::ib_core::Qp;

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx4_ib_qp.sq.head"], queue_pair),
    Step::new(MODULE, &["mlx4_ib_cq.mcq"], completion_queue),
    Step::new(MODULE, &["mlx4_ib_dev.dev"], health),
    Step::new(MODULE, &["mlx4_cq.tasklet_ctx.priv"], event_queue),
    Step::new(MODULE, &["mlx4_ib_qp.umem"], user_queue),
];

const CORE_MODULE: &str = "mlx4_core";
const QP_LEAST_SIZE: u32 = 1024;
const CQ_LEAST_SIZE: u32 = 512;
/// This window holds all that is read of an `mlx4_dev_persistent`, an `mlx4_cq` or an `mlx4_eq`.
const SMALL_WINDOW: u32 = 320;
const CAPABILITIES_WINDOW: u32 = 1024;

// Offsets in an `mlx4_ib_wq`, counted from `wqe_cnt`.
const MAX_POST: u32 = 4;
const MAX_SGE: u32 = 8;
const OFFSET: u32 = 12;
const SHIFT: u32 = 16;
const HEAD: u32 = 20;
const TAIL: u32 = 24;
const COUNTS_END: u32 = 28;
// Offsets in an `mlx4_buf`.
const PAGE_LIST: u32 = 16;
const PIECES: u32 = 24;
const BUFFER_END: u32 = 36;
// Offsets in an `mlx4_cq`.
const CQ_HANDLER: u32 = 8;
const CQ_INDEX: u32 = 24;
const CQ_IRQ: u32 = 28;
const CQ_INDEX_RECORD: u32 = 32;
const CQ_ARM_RECORD: u32 = 40;
const CQ_SEQUENCE: u32 = 48;
const CQ_NUMBER: u32 = 52;
// Offsets in an `mlx4_eq`.
const EQ_DOORBELL: u32 = 8;
const EQ_NUMBER: u32 = 16;
const EQ_INDEX: u32 = 20;
const EQ_IRQ: u32 = 24;
const EQ_ENTRIES: u32 = 28;
const EQ_PAGES: u32 = 32;

const SIGNAL_ALL: u32 = 0x0c_u32.to_be();
const READY_TO_SEND: u8 = 3;
const LAST_STATE: u8 = 6;
/// A QP's state follows its port and four other bytes.
const TO_STATE: u32 = 5;

/// The size in bytes of the ring whose counts are at `at`.
fn ring_bytes(qp: &Object, at: u32) -> u64 {
    u64::from(qp.u32(at)) << qp.u32(at + SHIFT).min(31)
}

fn is_ring(qp: &Object, at: u32) -> bool {
    qp.u32(at).is_power_of_two()
        && (4..=10).contains(&qp.u32(at + SHIFT))
        && (1..=qp.u32(at)).contains(&qp.u32(at + MAX_POST))
        && qp.u32(at + HEAD).wrapping_sub(qp.u32(at + TAIL)) <= qp.u32(at + MAX_POST)
}

/// The two rings share a buffer, one behind the other. Only the send ring leaves room for the
/// adapter to read ahead.
fn are_rings(qp: &Object, send: u32, recv: u32) -> bool {
    let offsets = [send, recv].map(|ring| u64::from(qp.u32(ring + OFFSET)));
    is_ring(qp, recv)
        && qp.u32(send + MAX_POST) == room_for_requests(qp.u32(send), qp.u32(send + SHIFT))
        && (offsets == [0, ring_bytes(qp, send)] || offsets == [ring_bytes(qp, recv), 0])
}

/// Whether an `mlx4_buf` of this many bytes lies at `at`. It has one piece, or a list of pages.
fn is_buffer(holder: &Object, at: u32, bytes: u64) -> bool {
    let [pieces, pages, shift] = [0, 4, 8].map(|member| holder.u32(at + PIECES + member));
    let is_held = match pieces {
        1 => holder.is_pointer(at),
        _ => holder.word(at).is_null() && holder.is_pointer(at + PAGE_LIST) && pages == pieces,
    };
    let size = u64::from(pages) << shift.min(31);
    let page = holder.platform().page;
    let largest = bytes.next_power_of_two().max(page.bytes());
    is_held && shift >= page.shift() && (bytes..=largest).contains(&size)
}

/// Finds a QP's state, from the end of its send ring's counts. The size of its buffer comes soon
/// after those. A mutex and a few numbers follow, among them the port and the state.
fn find_state(
    search: &Search,
    qps: &[Object],
    counts_end: u32,
    buffer_bytes: impl Fn(&Object) -> u64,
) -> Result<u32, Miss> {
    let sizes = (counts_end..counts_end + 64).step_by(4);
    let sizes = sizes.filter(|at| most(qps, |qp| u64::from(qp.u32(*at)) == buffer_bytes(qp)));
    let size = only("the size of a QP's buffer", sizes)?;
    let numbers = (size + 4).next_multiple_of(8) + search.landmarks()?.mutex.size;
    let states = (numbers + TO_STATE..numbers + 32).filter(|&at| {
        let is_ready =
            |qp: &Object| qp.u8(at) == READY_TO_SEND && matches!(qp.u8(at - TO_STATE), 1 | 2);
        most(qps, |qp| qp.u8(at) <= LAST_STATE) && qps.iter().any(is_ready)
    });
    only("a QP's state", states)
}

fn queue_pair(search: &Search) -> Found {
    let addresses = search.kernel_qps(MODULE)?.into_iter();
    let addresses = addresses.map(|qp| qp.identity.address);
    let samples = Samples::new(search.memory, "kernel QP", QP_LEAST_SIZE, addresses)?;
    let entry = search.offset("ib_qp.res")?;
    let ((send, recv), qps) = samples.search("a QP's rings", |qps, window| {
        let mut pairs = Vec::new();
        for qp in qps {
            for send in (entry..window.end).step_by(4).filter(|at| is_ring(qp, *at)) {
                let recvs = (entry..send)
                    .step_by(4)
                    .filter(|recv| are_rings(qp, send, *recv));
                pairs.extend(recvs.map(|recv| (send, recv)));
            }
        }
        pairs
    })?;
    let buffer_bytes = |qp: &Object| ring_bytes(qp, send) + ring_bytes(qp, recv);

    // The hardware part begins with the driver's handler and the QP's number. The word that rings
    // the doorbell repeats that number, between the receive ring and the signal bits.
    let handlers = search.functions(MODULE, &["mlx4_ib_qp_event"]);
    let doorbell = (recv + COUNTS_END).next_multiple_of(8);
    let is_core = |qp: &Object, at| {
        handlers.contains(&qp.word(at))
            && qp.u32(doorbell) == (qp.u32(at + 8) << 8).to_be()
            && matches!(qp.u32(doorbell + 4), 0 | SIGNAL_ALL)
    };
    let cores = words(entry..recv).filter(|at| most(&qps, |qp| is_core(qp, *at)));
    let core = only("a QP's hardware part", cores)?;
    let buffers =
        words(core..recv).filter(|at| most(&qps, |qp| is_buffer(qp, *at, buffer_bytes(qp))));
    let buffer = only("a QP's buffer", buffers)?;
    let state = find_state(search, &qps, send + COUNTS_END, buffer_bytes)?;
    Ok(vec![
        pinned("mlx4_ib_qp.state", state, 1),
        pinned("mlx4_ib_qp.mqp", core, 0),
        pinned("mlx4_ib_qp.mqp.qpn", core + 8, 4),
        pinned("mlx4_ib_qp.buf", buffer, 0),
        pinned("mlx4_ib_qp.sq.wqe_cnt", send, 4),
        pinned("mlx4_ib_qp.sq.max_post", send + MAX_POST, 4),
        pinned("mlx4_ib_qp.sq.max_gs", send + MAX_SGE, 4),
        pinned("mlx4_ib_qp.sq.offset", send + OFFSET, 4),
        pinned("mlx4_ib_qp.sq.wqe_shift", send + SHIFT, 4),
        pinned("mlx4_ib_qp.sq.head", send + HEAD, 4),
        pinned("mlx4_ib_qp.sq.tail", send + TAIL, 4),
        pinned("mlx4_ib_qp.rq.wqe_cnt", recv, 4),
        pinned("mlx4_ib_qp.rq.wqe_shift", recv + SHIFT, 4),
        pinned("mlx4_ib_qp.rq.head", recv + HEAD, 4),
        pinned("mlx4_ib_qp.rq.tail", recv + TAIL, 4),
        pinned("mlx4_ib_qp.sq_signal_bits", doorbell + 4, 4),
        pinned("mlx4_buf.direct.buf", 0, 8),
        pinned("mlx4_buf.page_list", PAGE_LIST, 8),
        pinned("mlx4_buf.nbufs", PIECES, 4),
        // An `mlx4_buf` begins with one `mlx4_buf_list`, and its pointer to a list of them follows.
        pinned("mlx4_buf_list", 0, PAGE_LIST),
    ])
}

fn kernel_cqs(search: &Search) -> Result<impl Iterator<Item = KernelAddress>, Miss> {
    let qps = search.kernel_qps(MODULE)?.into_iter();
    Ok(qps.filter_map(|qp| qp.send_cq.non_null()))
}

/// A CQ's hardware part has the driver's handler and two neighbouring doorbell records. The size of
/// its buffer is the core's count of entries times the size of an entry.
fn completion_queue(search: &Search) -> Found {
    let samples = Samples::new(
        search.memory,
        "kernel CQ",
        CQ_LEAST_SIZE,
        kernel_cqs(search)?,
    )?;
    let handlers = search.functions(MODULE, &["mlx4_ib_cq_event"]);
    let (core, cqs) = samples.locate("a CQ's hardware part", |cq, at| {
        handlers.contains(&cq.word(at + CQ_HANDLER))
            && cq.is_pointer(at + CQ_INDEX_RECORD)
            && cq.word(at + CQ_ARM_RECORD) == cq.word(at + CQ_INDEX_RECORD) + 4
    })?;
    let mask = search.offset("ib_cq.cq_context")? + 8;
    let places = words(core..core + SMALL_WINDOW).flat_map(|buffer| {
        let strides = (buffer + BUFFER_END..buffer + BUFFER_END + 32).step_by(4);
        strides.map(move |stride| (buffer, stride))
    });
    let fitting = places.filter(|&(buffer, stride)| {
        most(&cqs, |cq| {
            let entries = u64::from(cq.u32(mask)) + 1;
            let size = u64::from(cq.u32(stride));
            is_entry_size(size)
                && entries.is_power_of_two()
                && is_buffer(cq, buffer, entries * size)
        })
    });
    let (buffer, stride) = only("a CQ's buffer", fitting)?;
    Ok(vec![
        pinned("mlx4_ib_cq.mcq", core, 0),
        pinned("mlx4_ib_cq.ibcq.cqe", mask, 4),
        pinned("mlx4_ib_cq.buf.buf", buffer, 0),
        pinned("mlx4_ib_cq.buf.entry_size", stride, 4),
        pinned("mlx4_ib_cq.mcq.cons_index", core + CQ_INDEX, 4),
        pinned("mlx4_ib_cq.mcq.arm_db", core + CQ_ARM_RECORD, 8),
        beside("mlx4_ib_cq.mcq.arm_sn", core + CQ_SEQUENCE, 4),
        beside("mlx4_ib_cq.mcq.cqn", core + CQ_NUMBER, 4),
    ])
}

/// The core device and the part that outlives its resets point at each other. In that part the
/// work that resets it is followed by its queue, and by two states, each behind a mutex.
fn health(search: &Search) -> Found {
    let device = search.first_device(MODULE)?;
    let samples = Samples::new(search.memory, "mlx4 device", ib_device::LEAST_SIZE, device)?;
    let resets = search.functions(CORE_MODULE, &["catas_reset"]);
    let tables = search.offset("ib_device.res")?;
    let mutex = search.landmarks()?.mutex.size;
    let state_behind = |device: &Object, at| {
        let core = device.pointer(at)?;
        let lasting = search.memory.pointer(core).ok()?;
        if search.memory.pointer(lasting + 8) != Ok(core) {
            return None;
        }
        let lasting = search.object(lasting, SMALL_WINDOW);
        let work = words(0..SMALL_WINDOW).find(|at| resets.contains(&lasting.word(*at)))?;
        let queue = words(work..SMALL_WINDOW).find(|at| lasting.is_pointer(*at))?;
        let state = queue + 8 + mutex;
        let states = [state, state + 8 + mutex].map(|at| lasting.word(at).0);
        matches!(states, [1..=3, 0..=15]).then_some((at, state))
    };
    let ((member, state), _) = samples.search("a device's core", |devices, window| {
        let first = |device| words(tables..window.end).find_map(|at| state_behind(device, at));
        devices.iter().filter_map(first).collect()
    })?;
    Ok(vec![
        pinned("mlx4_ib_dev.dev", member, 8),
        pinned("mlx4_dev.persist", 0, 8),
        pinned("mlx4_dev_persistent.state", state, 1),
    ])
}

/// One pointer of a CQ leads into its EQ, which has the CQ's interrupt and a doorbell whose place
/// follows from its number. The device lists the size of an event just before that of a completion.
fn event_queue(search: &Search) -> Found {
    /// How far into an EQ that pointer may lead.
    const INTO_EQ: u32 = 128;
    let core = search.offset("mlx4_ib_cq.mcq")?;
    let buffer = search.offset("mlx4_ib_cq.buf.buf")?;
    let stride = search.offset("mlx4_ib_cq.buf.entry_size")?;
    let cq = kernel_cqs(search)?.next();
    let cq = search.object(cq.ok_or(Miss::NoObjects("kernel CQ"))?, stride + 4);
    let eq_behind = |at| {
        let before = cq.pointer(at)?.0 - u64::from(INTO_EQ);
        let eq = search.object(KernelAddress(before), INTO_EQ);
        let start = (0..INTO_EQ - EQ_PAGES).step_by(8).rev().find(|&start| {
            let doorbell = 0x800 + 8 * u64::from(eq.u32(start + EQ_NUMBER) % 4);
            [0, EQ_DOORBELL, EQ_PAGES]
                .iter()
                .all(|member| eq.is_pointer(start + member))
                && eq.word(start + EQ_DOORBELL).0 % ADAPTER_PAGE == doorbell
                && eq.u16(start + EQ_IRQ) == cq.u16(core + CQ_IRQ)
                && eq.u32(start + EQ_ENTRIES).is_power_of_two()
        })?;
        Some((at - core, INTO_EQ - start, eq.word(start)))
    };
    let eqs = words(core + CQ_NUMBER..buffer).filter_map(eq_behind);
    let (pointer, tasklet, device) = only("a CQ's event queue", eqs)?;

    let device = search.object(device, CAPABILITIES_WINDOW);
    let sizes = (0..CAPABILITIES_WINDOW).step_by(4).filter(|&at| {
        let [event, completion, in_second_half, for_processes] =
            [0, 4, 8, 12].map(|member| device.u32(at + member));
        is_entry_size(event.into())
            && completion == cq.u32(stride)
            && in_second_half == u32::from(event == 64)
            && for_processes == u32::from(completion > 32)
    });
    let size = only("the size of an event", sizes)?;
    Ok(vec![
        pinned("mlx4_cq.tasklet_ctx.priv", pointer, 8),
        pinned("mlx4_eq.tasklet_ctx", tasklet, 0),
        pinned("mlx4_eq.dev", 0, 8),
        pinned("mlx4_eq.eqn", EQ_NUMBER, 4),
        pinned("mlx4_eq.cons_index", EQ_INDEX, 4),
        pinned("mlx4_eq.irq", EQ_IRQ, 2),
        pinned("mlx4_eq.nent", EQ_ENTRIES, 4),
        pinned("mlx4_eq.page_list", EQ_PAGES, 8),
        pinned("mlx4_dev.caps.eqe_size", size, 4),
        pinned("mlx4_dev.caps.eqe_factor", size + 8, 1),
    ])
}

/// Uses the first user QP that fits, because others may be going away.
fn user_queue(search: &Search) -> Found {
    from_first_that_fits(user_qps(search, MODULE)?, NO_QP, |qp| {
        user_members(search, &qp)
    })
}

/// A process's CQ has a doorbell record. The CQ's buffer and the QP's belong to the same process as
/// that record, and are as long as their rings.
fn user_members(search: &Search, user_qp: &Qp) -> Found {
    let ring = search.offset("mlx4_ib_cq.buf.entry_size")?;
    let cq = search.object(user_qp.send_cq, ring + SMALL_WINDOW);
    let (record, records) =
        find_record(search, &cq, ring..ring + 64, "a user CQ's doorbell record")?;
    let entries = u64::from(cq.u32(search.offset("mlx4_ib_cq.ibcq.cqe")?)) + 1;
    let buffers = words(record..record + 160).filter(|at| {
        let length = records.sibling(search, &cq, *at);
        length.is_some_and(|length| is_entry_size(length / entries))
    });
    let cq_buffer = only("a user CQ's buffer", buffers)?;

    let send = search.offset("mlx4_ib_qp.sq.wqe_cnt")?;
    let recv = search.offset("mlx4_ib_qp.rq.wqe_cnt")?;
    let end = search.offset("mlx4_ib_qp.state")?;
    let qp = search.object(user_qp.identity.address, end);
    let bytes = ring_bytes(&qp, send) + ring_bytes(&qp, recv);
    let buffers = words(send..end).filter(|at| records.sibling(search, &qp, *at) == Some(bytes));
    let mut members = vec![
        pinned("mlx4_ib_qp.umem", only("a user QP's buffer", buffers)?, 8),
        pinned("mlx4_ib_cq.umem", cq_buffer, 8),
        pinned("mlx4_ib_cq.db", record, 0),
        beside("ib_uobject.user_handle", 0, 8),
    ];
    members.extend(records.members("mlx4_db.u.user_page", "mlx4_db.dma"));
    Ok(members)
}
