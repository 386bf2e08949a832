//! Finds the members of `mlx5_ib_qp`: its two rings, and what lies around them.

use std::ops::Range;

use qptrace_target::KernelAddress;

use super::buffer::{self, LOG_BLOCK, geometry};
use crate::drivers::mlx5::MODULE;
use crate::rdma::discovery::object::{Object, Samples, only, words};
use crate::rdma::discovery::{Found, Miss, Search, Step, beside, pinned};
use crate::rdma::ib_core::{Qp, QpType};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx5_ib_qp.gsi.rx_qp"], hardware_gsi),
    Step::new(
        MODULE,
        &["mlx5_ib_qp.sq.head", "mlx5_frag_buf_ctrl.frags"],
        rings,
    ),
    Step::new(MODULE, &["mlx5_ib_qp.state"], state),
    Step::new(
        MODULE,
        &[
            "mlx5_ib_qp.trans_qp.base.mqp",
            "mlx5_ib_qp.trans_qp.base.mqp.dbg",
        ],
        core_qp,
    ),
];

const LEAST_SIZE: u32 = 2048;
/// How far an `mlx5_ib_wq`'s counts may lie from its start. A lock of any size comes between.
const COUNTS_WINDOW: u32 = 160;

// Offsets from `wqe_cnt`, which is the first of the counts.
const MAX_POST: u32 = 4;
const MAX_SGE: u32 = 8;
const SHIFT: u32 = 16;
const HEAD: u32 = 20;
const TAIL: u32 = 24;
const CUR_POST: u32 = 28;
const LAST_POLL: u32 = 30;
const COUNTS_END: u32 = 32;

const SIGNAL_ALL: u8 = 0x08;
const READY_TO_SEND: u8 = 3;
const LAST_STATE: u8 = 6;

/// Whether the QP only passes its requests on to a QP in the hardware.
fn is_front(qp: &Qp) -> bool {
    qp.qp_type == QpType::GSI
}

/// QP1 is a front, which points at another QP of its device that is numbered 1.
fn hardware_gsi(search: &Search) -> Found {
    let core = search.core()?;
    let qps = search.kernel_qps(MODULE)?;
    let fronts = qps.iter().filter(|qp| is_front(qp));
    let fronts = fronts.map(|qp| qp.identity.address);
    let samples = Samples::new(search.memory, "QP1", LEAST_SIZE, fronts)?;
    let (at, _) = samples.locate("the QP behind QP1", |front, at| {
        let other = front.pointer(at).filter(|other| *other != front.address);
        let other = other.and_then(|other| core.identity(search.memory, other).ok());
        other.is_some_and(|other| other.device == front.word(0) && other.number.0 == 1)
    })?;
    Ok(vec![pinned("mlx5_ib_qp.gsi.rx_qp", at, 8)])
}

/// The QPs that have rings in the kernel. The QP behind QP1 takes its place.
pub fn real_qps(search: &Search) -> Result<Vec<Qp>, Miss> {
    let core = search.core()?;
    let behind = search.layout.get("mlx5_ib_qp.gsi.rx_qp");
    let real = |qp: Qp| {
        if !is_front(&qp) {
            return Some(qp);
        }
        let hardware = search.memory.field(qp.identity.address, behind?).ok()?;
        core.qp(search.memory, KernelAddress(hardware)).ok()
    };
    let qps = search.kernel_qps(MODULE)?;
    Ok(qps.into_iter().filter_map(real).collect())
}

fn samples<'a>(search: &Search<'a>) -> Result<Samples<'a>, Miss> {
    let addresses = real_qps(search)?.into_iter().map(|qp| qp.identity.address);
    Samples::new(search.memory, "kernel QP", LEAST_SIZE, addresses)
}

/// Whether an `mlx5_ib_wq` starts at `ring`, with counts `counts` bytes in that agree with it.
fn is_ring(qp: &Object, ring: u32, counts: u32) -> bool {
    geometry(qp, ring).is_some_and(|geometry| {
        let count = |member| qp.u32(ring + counts + member);
        count(0) == geometry.entries
            && count(SHIFT) == u32::from(geometry.log_stride)
            && (1..=geometry.entries).contains(&count(MAX_POST))
            && count(HEAD).wrapping_sub(count(TAIL)) <= count(MAX_POST)
    })
}

/// The offset of `cur_edge`, the last member of an `mlx5_ib_wq`. It points into the ring, and so
/// pins the indexes that come before it.
fn edge(counts: u32) -> u32 {
    (counts + COUNTS_END).next_multiple_of(8)
}

/// Only a send ring has all four side tables, and an edge.
fn is_send_ring(qp: &Object, ring: u32, counts: u32) -> bool {
    let mut side_tables = words(buffer::SIZE..buffer::SIZE + 32);
    is_ring(qp, ring, counts)
        && qp.u32(ring + counts + SHIFT) == u32::from(LOG_BLOCK)
        && side_tables.all(|table| qp.is_pointer(ring + table))
        && qp.is_pointer(ring + edge(counts))
}

/// Finds the byte that says whether a QP signals all requests. Management QPs and IPoIB's have it
/// set. If no QP has, it is taken to start the gap `between` the rings, provided that is one word.
fn find_signal_bits(qps: &[Object], between: Range<u32>) -> Result<u32, Miss> {
    let candidates = between.clone().filter(|&at| {
        let mut values = qps.iter().map(|qp| qp.u8(at));
        values.clone().all(|bits| bits & !SIGNAL_ALL == 0) && values.any(|bits| bits != 0)
    });
    match only("a QP's signal bits", candidates) {
        Err(Miss::NoFit(_)) if between.len() == 8 => Ok(between.start),
        found => found,
    }
}

fn rings(search: &Search) -> Found {
    let ((send, counts), qps) = samples(search)?.search("a QP's send ring", |qps, window| {
        let mut found = Vec::new();
        for qp in qps {
            for ring in words(window.clone()).filter(|ring| geometry(qp, *ring).is_some()) {
                let offsets = (buffer::SIZE..COUNTS_WINDOW).step_by(4);
                let fitting = offsets.filter(|counts| is_send_ring(qp, ring, *counts));
                found.extend(fitting.map(|counts| (ring, counts)));
            }
        }
        found
    })?;
    let others = words(0..send).filter(|ring| qps.iter().any(|qp| is_ring(qp, *ring, counts)));
    let recv = only("a QP's receive ring", others)?;

    let signal_bits = find_signal_bits(&qps, recv + edge(counts) + 8..send)?;

    let sq = send + counts;
    let rq = recv + counts;
    let rings = qps
        .iter()
        .flat_map(|qp| [send, recv].map(|ring| geometry(qp, ring)));
    let mut members = buffer::members(search.memory, rings.flatten())?;
    members.extend([
        pinned("mlx5_ib_qp.sq.fbc", send, buffer::SIZE),
        pinned("mlx5_ib_qp.sq.max_post", sq + MAX_POST, 4),
        pinned("mlx5_ib_qp.sq.max_gs", sq + MAX_SGE, 4),
        pinned("mlx5_ib_qp.sq.head", sq + HEAD, 4),
        pinned("mlx5_ib_qp.sq.tail", sq + TAIL, 4),
        pinned("mlx5_ib_qp.sq.cur_post", sq + CUR_POST, 2),
        pinned("mlx5_ib_qp.sq.last_poll", sq + LAST_POLL, 2),
        pinned("mlx5_ib_qp.rq.head", rq + HEAD, 4),
        pinned("mlx5_ib_qp.rq.tail", rq + TAIL, 4),
        pinned("mlx5_ib_qp.sq_signal_bits", signal_bits, 1),
    ]);
    Ok(members)
}

/// After the send ring come a mutex and a few numbers, among them the port and then the state.
/// Most kernel QPs are ready to send.
fn state(search: &Search) -> Found {
    let ring_end = (search.offset("mlx5_ib_qp.sq.last_poll")? + 2).next_multiple_of(8) + 8;
    let numbers = ring_end + search.landmarks()?.mutex.size;
    let (at, _) = samples(search)?.search("a QP's state", |qps, _| {
        let any_pointer = |at: &u32| qps.iter().any(|qp| qp.is_pointer(*at));
        let end = words(numbers..numbers + 256).find(any_pointer);
        let is_ready = |qp: &Object, at: u32| {
            // The port has one byte in old trees, and four in new ones.
            let port = if at.is_multiple_of(4) {
                qp.u32(at - 4)
            } else {
                qp.u8(at - 1).into()
            };
            qp.u8(at) == READY_TO_SEND && (1..=u8::MAX.into()).contains(&port)
        };
        let fits = |at: &u32| {
            qps.iter().all(|qp| qp.u8(*at) <= LAST_STATE) && qps.iter().any(|qp| is_ready(qp, *at))
        };
        (numbers + 4..end.unwrap_or(0)).filter(fits).collect()
    })?;
    Ok(vec![pinned("mlx5_ib_qp.state", at, 1)])
}

/// The `mlx5_core_qp` follows a second pointer to the QP, and holds the driver's event handler.
fn core_qp(search: &Search) -> Found {
    const CORE_QP_WINDOW: u32 = 128;
    let entry = search.offset("ib_qp.res")?;
    let handlers = search.functions(MODULE, &["mlx5_ib_qp_event"]);
    let handler = |qp: &Object, at: u32| {
        words(at..at + CORE_QP_WINDOW).find(|at| handlers.contains(&qp.word(*at)))
    };
    let (at, qps) = samples(search)?.locate("a QP's hardware part", |qp, at| {
        at > entry && qp.word(at) == qp.address && handler(qp, at).is_some()
    })?;
    // The handler is followed by the QP's number and its entry in debugfs.
    let handler = qps.iter().find_map(|qp| handler(qp, at));
    let debug = handler.map(|handler| beside("mlx5_ib_qp.trans_qp.base.mqp.dbg", handler + 16, 8));
    let core = beside("mlx5_ib_qp.trans_qp.base.mqp", at + 8, 0);
    Ok(debug.into_iter().chain([core]).collect())
}
