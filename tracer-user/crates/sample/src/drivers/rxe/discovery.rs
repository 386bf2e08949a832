//! Finds soft-RoCE's struct offsets: `rxe_qp`, `rxe_cq`, and the `rxe_queue` that each points at.

use qptrace_target::KernelAddress;

use super::MODULE;
use crate::rdma::discovery::object::{Object, Samples, only, words};
use crate::rdma::discovery::{Found, Miss, Search, Step, pinned};
use crate::rdma::ib_core::QpType;

pub const STEPS: &[Step] = &[Step::new(MODULE, &["rxe_qp.sq.queue"], queues)];

const QP_LEAST_SIZE: u32 = 1024;
const CQ_LEAST_SIZE: u32 = 512;
const QUEUE_WINDOW: u32 = 64;
/// Every allocation that can hold a QP is aligned to this, and its `ib_qp` starts within it.
const QP_ALIGNMENT: u64 = 512;
const NEXT_COMPLETION: u8 = 2;
const READY_TO_SEND: u32 = 3;
/// In an `ib_qp_attr`, the Q_Key lies this far after the state.
const TO_QKEY: u32 = 16;
/// The standard fixes QP1's Q_Key.
const GSI_QKEY: u32 = 0x8001_0000;
/// A request is shared with user space, so the offset of its flags cannot change.
const SEND_FLAGS: u32 = 16;

/// The offsets in an `rxe_queue`.
#[derive(Clone, Copy, PartialEq)]
struct QueueShape {
    buffer: u32,
    /// The stride, which the mask follows.
    geometry: u32,
}

/// The shape of the queue that `at` points to, if it points to one. A queue points at its buffer,
/// which starts with a copy of the queue's stride and mask.
fn queue_at(search: &Search, holder: &Object, at: u32) -> Option<QueueShape> {
    let queue = search.object(holder.pointer(at)?, QUEUE_WINDOW);
    let geometry = words(0..QUEUE_WINDOW).find(|&at| {
        let log_stride = queue.u32(at);
        let mask = queue.u32(at + 4);
        (4..=12).contains(&log_stride) && mask != 0 && mask.wrapping_add(1).is_power_of_two()
    })?;
    let buffer =
        words(0..geometry).find(|at| search.leads_to(&queue, *at, queue.word(geometry)))?;
    Some(QueueShape { buffer, geometry })
}

/// QP1 has both queues, and the send queue comes first. Before the queues come QP1's state and the
/// driver's copies of the pointers to its CQs. The kind of signaling follows those pointers.
fn queues(search: &Search) -> Found {
    let qps = search.kernel_qps(MODULE)?;
    let gsi = qps.iter().find(|qp| qp.qp_type == QpType::GSI);
    let gsi = gsi.ok_or(Miss::NoObjects("QP1"))?;
    let address = gsi.identity.address;
    let entry = search.offset("ib_qp.res")?;
    let samples = Samples::new(search.memory, "QP1", QP_LEAST_SIZE, [address])?;
    let ((send, recv, shape), found) = samples.search("a QP's queues", |qps, window| {
        let pair = |qp| {
            let queues = words(entry..window.end);
            let queues = queues.filter_map(|at| Some((at, queue_at(search, qp, at)?)));
            match queues.collect::<Vec<_>>()[..] {
                [(send, shape), (recv, same)] if shape == same => Some((send, recv, shape)),
                _ => None,
            }
        };
        qps.iter().filter_map(pair).collect()
    })?;
    let before = |what, fits: &dyn Fn(&Object, u32) -> bool| {
        let places = words(entry..send).filter(|at| found.iter().all(|qp| fits(qp, *at)));
        only(what, places)
    };
    let state = before("a QP's state", &|qp, at| {
        qp.u32(at) == READY_TO_SEND && qp.u32(at + TO_QKEY) == GSI_QKEY
    })?;
    let cqs = before("a QP's CQs", &|qp, at| {
        let pointers: [KernelAddress; 2] = [qp.word(at), qp.word(at + 8)];
        pointers == [gsi.send_cq, gsi.recv_cq] && qp.u32(at + 16) <= 1
    })?;
    let samples = Samples::new(search.memory, "CQ", CQ_LEAST_SIZE, [gsi.send_cq])?;
    let (of_cq, cqs_read) = samples.locate("a CQ's queue", |cq, at| {
        queue_at(search, cq, at) == Some(shape)
    })?;

    let start = (address.0 % QP_ALIGNMENT) as u32;
    let QueueShape { buffer, geometry } = shape;
    let number = search.offset("ib_qp.qp_num")?;
    let mut members = vec![
        pinned("rxe_qp.ibqp", start, 0),
        pinned("rxe_qp.ibqp.qp_num", start + number, 4),
        pinned("rxe_qp.attr.qp_state", start + state, 4),
        pinned("rxe_qp.sq_sig_type", start + cqs + 16, 4),
        pinned("rxe_qp.sq.queue", start + send, 8),
        pinned("rxe_qp.rq.queue", start + recv, 8),
        pinned("rxe_cq.queue", of_cq, 8),
        pinned("rxe_queue.buf", buffer, 8),
        pinned("rxe_queue.log2_elem_size", geometry, 4),
        pinned("rxe_queue.index_mask", geometry + 4, 4),
        pinned("rxe_send_wqe.wr.send_flags", SEND_FLAGS, 4),
    ];
    // A lock follows the queue, and then what the CQ is armed for. QP1's CQ is mostly armed.
    let armed = (of_cq + 12..of_cq + 16)
        .filter(|at| cqs_read.iter().all(|cq| cq.u8(*at) == NEXT_COMPLETION));
    if let Ok(armed) = only("a CQ's arming", armed) {
        members.push(pinned("rxe_cq.notify", armed, 1));
    }
    Ok(members)
}
