//! Finds mthca's struct offsets in its live objects. Every port has a QP0 and a QP1 to learn from.

use super::{LOG_ENTRY, MODULE, PciFields};
use crate::rdma::discovery::object::{Object, Samples, demand, most, only, words};
use crate::rdma::discovery::{Found, Miss, Search, Step, beside, ib_device, pinned};
use crate::rdma::ib_core::{Qp, QpType};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mthca_qp.sq.head"], queue_pair),
    Step::new(MODULE, &["mthca_cq.cqn"], completion_queue),
    Step::new(MODULE, &["mthca_dev.pdev"], device),
];

const QP_LEAST_SIZE: u32 = 1024;
const CQ_LEAST_SIZE: u32 = 512;
/// A buffer of up to this many of the kernel's pages is one piece. A larger one is a list of pages.
const MOST_DIRECT_PAGES: u64 = 4;
/// The size of an `mthca_buf_list`.
const BUFFER_LIST: u32 = 16;

// Offsets in an `mthca_wq`, counted from `max`. A lock of four bytes comes before that.
const LAST_COMPLETED: u32 = 8;
const HEAD: u32 = 12;
const TAIL: u32 = 16;
const LAST_POSTED: u32 = 20;
const MAX_SGE: u32 = 28;
const SHIFT: u32 = 32;
const RING_END: u32 = 52;
const RING: u32 = RING_END + 4;
// Offsets from the end of a QP's send ring.
const SEND_OFFSET: u32 = 4;
const REQUEST_IDS: u32 = 16;
const BUFFER: u32 = 24;
// Offsets from a QP's number.
const IS_DIRECT: u32 = 4;
const PORT: u32 = 8;
const TRANSPORT: u32 = 10;
const STATE: u32 = 11;
const MANAGEMENT_TRANSPORT: u8 = 5;
const LAST_STATE: u8 = 6;
// Offsets in an `mthca_eq`.
const EQ_NUMBER: u32 = 8;
const EQ_MASK: u32 = 12;
const EQ_INDEX: u32 = 16;
const EQ_IRQ: u32 = 20;
const EQ_HAS_IRQ: u32 = 24;
const EQ_ENTRIES: u32 = 28;
const EQ_PAGES: u32 = 32;

/// The value of `is_direct` for a buffer of this many bytes.
fn direct_flag(holder: &Object, bytes: u64) -> u32 {
    u32::from(bytes <= MOST_DIRECT_PAGES * holder.platform().page.bytes())
}

/// The size in bytes of the ring whose counts are at `at`.
fn ring_bytes(qp: &Object, at: u32) -> u64 {
    u64::from(qp.u32(at)) << qp.u32(at + SHIFT).min(31)
}

fn is_ring(qp: &Object, at: u32) -> bool {
    qp.u32(at + LAST_COMPLETED) < qp.u32(at)
        && qp.u32(at + HEAD).wrapping_sub(qp.u32(at + TAIL)) <= qp.u32(at)
        && qp.is_pointer(at + LAST_POSTED)
        && (6..=12).contains(&qp.u32(at + SHIFT))
}

/// The send ring follows the receive ring, in the struct and in their buffer.
fn are_rings(qp: &Object, recv: u32) -> bool {
    let send = recv + RING;
    let end = send + RING_END;
    is_ring(qp, recv)
        && is_ring(qp, send)
        && qp.u32(end) <= 1
        && u64::from(qp.u32(end + SEND_OFFSET))
            == ring_bytes(qp, recv).next_multiple_of(1 << qp.u32(send + SHIFT))
        && qp.is_pointer(end + REQUEST_IDS)
        && qp.is_pointer(end + BUFFER)
}

fn queue_pair(search: &Search) -> Found {
    let listed = search.kernel_qps(MODULE)?;
    let addresses = listed.iter().map(|qp| qp.identity.address);
    let samples = Samples::new(search.memory, "kernel QP", QP_LEAST_SIZE, addresses)?;
    let (lock, qps) = samples.locate("a QP's rings", |qp, at| are_rings(qp, at + 4))?;
    let recv = lock + 4;
    let send = recv + RING;
    let end = send + RING_END;

    // The adapter has other numbers for QP0 and QP1, so those are known by their transport.
    let verbs_number = search.offset("ib_qp.qp_num")?;
    let is_number = |qp: &Object, at| {
        let bytes = u64::from(qp.u32(end + SEND_OFFSET)) + ring_bytes(qp, send);
        let names_this_qp = match qp.u32(verbs_number) {
            0 | 1 => {
                qp.u8(at + TRANSPORT) == MANAGEMENT_TRANSPORT && matches!(qp.u8(at + PORT), 1 | 2)
            }
            number => qp.u32(at) == number,
        };
        names_this_qp
            && qp.u32(at + IS_DIRECT) == direct_flag(qp, bytes)
            && qp.u8(at + STATE) <= LAST_STATE
    };
    let places = (search.offset("ib_qp.res")?..lock).step_by(4);
    let candidates = places.filter(|at| most(&qps, |qp| is_number(qp, *at)));
    let number = only("a QP's number", candidates)?;
    Ok(vec![
        pinned("mthca_qp.qpn", number, 4),
        pinned("mthca_qp.is_direct", number + IS_DIRECT, 4),
        beside("mthca_qp.state", number + STATE, 1),
        pinned("mthca_qp.rq.head", recv + HEAD, 4),
        pinned("mthca_qp.rq.tail", recv + TAIL, 4),
        pinned("mthca_qp.sq.max", send, 4),
        pinned("mthca_qp.sq.last_comp", send + LAST_COMPLETED, 4),
        pinned("mthca_qp.sq.head", send + HEAD, 4),
        pinned("mthca_qp.sq.tail", send + TAIL, 4),
        pinned("mthca_qp.sq.max_gs", send + MAX_SGE, 4),
        pinned("mthca_qp.sq.wqe_shift", send + SHIFT, 4),
        pinned("mthca_qp.sq_policy", end, 4),
        pinned("mthca_qp.send_wqe_offset", end + SEND_OFFSET, 4),
        pinned("mthca_qp.queue.page_list", end + BUFFER, 8),
        beside("mthca_buf_list", 0, BUFFER_LIST),
    ])
}

/// A CQ's buffer follows its number and index, and holds a memory region with two equal keys. The
/// buffer's last member is `is_direct`. The doorbell records follow that, up to an idle wait queue.
fn completion_queue(search: &Search) -> Found {
    const KEYS: u32 = BUFFER_LIST + 16;
    // These are offsets from `is_direct`.
    const IS_KERNELS: u32 = 16;
    const INDEX_RECORD: u32 = 24;
    const ARM_RECORD: u32 = 40;
    const SEQUENCE: u32 = 48;
    const WAITERS: u32 = 64;
    let qps = search.kernel_qps(MODULE)?.into_iter();
    let cqs = qps.filter_map(|qp| qp.send_cq.non_null());
    let samples = Samples::new(search.memory, "kernel CQ", CQ_LEAST_SIZE, cqs)?;
    let mask = search.offset("ib_cq.cq_context")? + 8;
    let (number, cqs) = samples.locate("a CQ's buffer", |cq, at| {
        let buffer = at + 8;
        let key = cq.u32(buffer + KEYS);
        (1..1 << 24).contains(&cq.u32(at))
            && cq.is_pointer(buffer)
            && cq.word(buffer + BUFFER_LIST).is_null()
            && key != 0
            && cq.u32(buffer + KEYS + 4) == key
    })?;
    let ends_buffer = |cq: &Object, at| {
        let entries = u64::from(cq.u32(mask)) + 1;
        // Tavor has no records. Arbel's record repeats the CQ's number.
        let names_this_cq =
            |record| search.memory.be32(record + 4).map(|word| word >> 8) == Ok(cq.u32(number));
        entries.is_power_of_two()
            && cq.u32(at) == direct_flag(cq, entries << LOG_ENTRY)
            && cq.u32(at + IS_KERNELS) == 1
            && cq.is_null_or_pointer(at + INDEX_RECORD)
            && cq
                .word(at + ARM_RECORD)
                .non_null()
                .is_none_or(names_this_cq)
            && cq.is_empty_list(at + WAITERS)
    };
    let ends = words(number..number + 320).filter(|at| most(&cqs, |cq| ends_buffer(cq, *at)));
    let end = only("a CQ's doorbell records", ends)?;
    Ok(vec![
        pinned("mthca_cq.ibcq.cqe", mask, 4),
        pinned("mthca_cq.cqn", number, 4),
        pinned("mthca_cq.cons_index", number + 4, 4),
        pinned("mthca_cq.buf.queue.page_list", number + 8, 8),
        pinned("mthca_cq.buf.is_direct", end, 4),
        pinned("mthca_cq.arm_db", end + ARM_RECORD, 8),
        pinned("mthca_cq.arm_sn", end + SEQUENCE, 4),
    ])
}

/// The device ends with its agents for QP0 and QP1, a few small members, and whether it is active.
/// Before those lie its three EQs, and the PCI function, which points back at the device.
fn device(search: &Search) -> Found {
    const TO_RATE: u32 = 6 * 8 + 4;
    const TO_ACTIVE: u32 = TO_RATE + 2;
    let qps = search.kernel_qps(MODULE)?;
    let first = qps.iter().find(|qp| qp.qp_type == QpType::SMI);
    let address = first.ok_or(Miss::NoObjects("QP0"))?.identity.device;
    let samples = Samples::new(
        search.memory,
        "mthca device",
        ib_device::LEAST_SIZE,
        [address],
    )?;
    let is_agent = |device: &Object, at, qp_type| {
        let serves = |qp: &Qp| {
            qp.qp_type == qp_type
                && search.memory.pointer(device.word(at) + 8) == Ok(qp.identity.address)
        };
        search.leads_to(device, at, address) && qps.iter().any(serves)
    };
    let tables = search.offset("ib_device.res")?;
    // A second port's agents follow the first's.
    let (agents, devices) = samples.search("a device's agents", |devices, window| {
        let first = |device| {
            words(tables..window.end).find(|&at| {
                is_agent(device, at, QpType::SMI) && is_agent(device, at + 8, QpType::GSI)
            })
        };
        devices.iter().filter_map(first).collect()
    })?;
    let device = &devices[0];
    let bound = PciFields::resolve(&search.layout)?.bound;
    let ends_as_known = device.u8(agents + TO_RATE) != 0 && device.u8(agents + TO_ACTIVE) <= 1;
    demand(ends_as_known, "a device's end")?;
    let points_back = |pci| search.memory.pointer(pci + bound) == Ok(address);
    let functions = words(tables..agents).find(|at| device.pointer(*at).is_some_and(points_back));
    let pci = functions.ok_or(Miss::NoFit("a device's PCI function"))?;
    let eqs = words(pci..agents).filter(|&at| {
        device.word(at) == address
            && 1_u32.checked_shl(device.u32(at + EQ_NUMBER))
                == Some(device.u32(at + EQ_MASK).swap_bytes())
            && device.u32(at + EQ_ENTRIES).is_power_of_two()
            && device.is_pointer(at + EQ_PAGES)
    });
    let (eqs, size) = match eqs.collect::<Vec<_>>()[..] {
        [first, second, third] if third - second == second - first => (first, second - first),
        _ => return Err(Miss::NoFit("a device's event queues")),
    };
    Ok(vec![
        pinned("mthca_dev.pdev", pci, 8),
        beside("mthca_dev.active", agents + TO_ACTIVE, 1),
        pinned("mthca_dev.eq_table.eq", eqs, 3 * size),
        pinned("mthca_eq", 0, size),
        pinned("mthca_eq.eqn", EQ_NUMBER, 4),
        pinned("mthca_eq.cons_index", EQ_INDEX, 4),
        pinned("mthca_eq.msi_x_vector", EQ_IRQ, 2),
        pinned("mthca_eq.have_irq", EQ_HAS_IRQ, 4),
        pinned("mthca_eq.nent", EQ_ENTRIES, 4),
        pinned("mthca_eq.page_list", EQ_PAGES, 8),
    ])
}
