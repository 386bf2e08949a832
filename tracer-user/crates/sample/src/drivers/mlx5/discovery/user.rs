//! Finds what only a process's QP and CQ have: the `ib_umem`s of their rings and doorbell records.
//! Also finds the list of a process's objects, which alone holds its DEVX QPs.

use qptrace_target::{Field, KernelAddress};

use super::buffer::LOG_BLOCK;
use crate::drivers::mellanox::record_page::{NO_QP, RecordPage, find_record, user_qps};
use crate::drivers::mlx5::MODULE;
use crate::rdma::discovery::object::{Object, only, some, words};
use crate::rdma::discovery::{
    Found, Member, Miss, Search, Step, beside, from_first_that_fits, pinned,
};
use crate::rdma::ib_core::{Qp, Table};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx5_ib_qp.db"], user_queue),
    Step::new(MODULE, &["ib_pd.uobject"], user_objects),
];

/// This window reaches from a CQ's ring to past its flags.
const CQ_WINDOW: u32 = 512;

// Offsets from an `mlx5_core_qp`'s event handler.
const TO_NUMBER: u32 = 8;
const TO_MAKER: u32 = 24;
/// A CQ's flags follow its size of entries and its two lists of QPs.
const TO_FLAGS: u32 = 40;

/// Uses the first user QP that fits as a whole. Others may be going away, or have their rings on a
/// GPU.
fn user_queue(search: &Search) -> Found {
    from_first_that_fits(user_qps(search, MODULE)?, NO_QP, |qp| {
        let (mut members, records) = queue_pair(search, &qp)?;
        members.extend(completion_queue(search, qp.send_cq, &records)?);
        members.extend(records.members("mlx5_db.u.user_page", "mlx5_db.dma"));
        Ok(members)
    })
}

/// Between a QP's hardware part and its rings lie the buffer that holds both rings, and then the
/// doorbell record.
fn queue_pair(search: &Search, user_qp: &Qp) -> Result<(Vec<Member>, RecordPage), Miss> {
    let core = search.offset("mlx5_ib_qp.trans_qp.base.mqp")?;
    let rings = search.offset("mlx5_ib_qp.rq.head")?;
    let blocks = search.offset("mlx5_ib_qp.sq.max_post")? - 4;
    let offset = search.offset("mlx5_ib_qp.sq.max_gs")? + 4;
    let qp = search.object(user_qp.identity.address, offset + 4);
    let (record, records) = find_record(search, &qp, core..rings, "a user QP's doorbell record")?;

    let ring_end = u64::from(qp.u32(offset)) + (u64::from(qp.u32(blocks)) << LOG_BLOCK);
    let buffers =
        words(core..record).filter(|at| records.sibling(search, &qp, *at) == Some(ring_end));
    let buffer = only("a user QP's buffer", buffers)?;
    let handlers = search.functions(MODULE, &["mlx5_ib_qp_event"]);
    let handlers = words(core..buffer).filter(|&at| {
        handlers.contains(&qp.word(at)) && qp.u32(at + TO_NUMBER) == user_qp.identity.number.0
    });
    let maker = only("a user QP's maker", handlers)? + TO_MAKER;
    let members = vec![
        pinned("mlx5_ib_qp.db", record, 0),
        pinned("mlx5_ib_qp.trans_qp.base.ubuffer.umem", buffer, 8),
        pinned("mlx5_ib_qp.sq.wqe_cnt", blocks, 4),
        pinned("mlx5_ib_qp.sq.offset", offset, 4),
        beside("mlx5_ib_qp.trans_qp.base.mqp.pid", maker, 4).pinned_if(maker + 8 == buffer),
        pinned(
            "mlx5_ib_qp.ibqp.send_cq",
            search.offset("ib_qp.send_cq")?,
            8,
        ),
        beside(
            "mlx5_ib_qp.ibqp.uobject",
            search.offset("ib_qp.uobject")?,
            8,
        ),
        beside("ib_uobject.user_handle", 0, 8),
    ];
    Ok((members, records))
}

/// A CQ's buffer comes before its doorbell record, and the size of an entry after that. The
/// buffer's length agrees with that size.
fn completion_queue(search: &Search, address: KernelAddress, records: &RecordPage) -> Found {
    let ring = search.offset("mlx5_ib_cq.buf.fbc")?;
    let cq = search.object(address, ring + CQ_WINDOW);
    let window = ring..ring + CQ_WINDOW / 2;
    let (record, _) = find_record(search, &cq, window, "a user CQ's doorbell record")?;
    let buffers =
        words(ring..record).filter_map(|at| Some((at, records.sibling(search, &cq, at)?)));
    let (buffer, length) = only("a user CQ's buffer", buffers)?;
    let entries = u64::from(cq.u32(search.offset("mlx5_ib_cq.ibcq.cqe")?)) + 1;
    let strides = words(record..ring + CQ_WINDOW).filter(|&at| {
        u64::from(cq.u32(at)) * entries == length
            && words(at + 8..at + TO_FLAGS).all(|link| cq.is_pointer(link))
    });
    let stride = only("a user CQ's size of entries", strides)?;
    let mut members = vec![
        pinned("mlx5_ib_cq.db", record, 0),
        pinned("mlx5_ib_cq.buf.umem", buffer, 8),
        pinned("mlx5_ib_cq.cqe_size", stride, 4),
        pinned("mlx5_ib_cq.mcq.cqn", search.offset("mlx5_ib_cq.mcq")?, 4),
    ];
    // A list that only the kernel's CQs use follows the flags, or has taken their place.
    let flags = stride + TO_FLAGS;
    if cq.is_empty_list(flags + 8) {
        members.push(pinned("mlx5_ib_cq.create_flags", flags, 4));
    }
    Ok(members)
}

/// A process's PD and its `ib_uobject` point at each other. The pointer to the PD lies between the
/// process's context and the list of its objects.
fn user_objects(search: &Search) -> Found {
    const UOBJECT_WINDOW: u32 = 96;
    let task = search.offset("rdma_restrack_entry.task")?;
    let entry = search
        .offset("ib_pd.res.kern_name")?
        .saturating_sub(task + 8);
    let mut domains = Vec::new();
    for (_, listed) in search.resources(Table::ProtectionDomains)? {
        let pd = search.object(listed - Field::new(entry, 0), entry + task + 8);
        // Only a process's PD has a task.
        if pd.is_pointer(entry + task) {
            domains.push(pd);
        }
    }
    let domains = some("user PD", domains)?;
    let pair = |pd: &Object, at| {
        let uobject = search.object(pd.pointer(at)?, UOBJECT_WINDOW);
        let back = uobject.places_of(pd.address).next()?;
        let context = back.checked_sub(8)?;
        let is_listed = search.leads_to(&uobject, back + 16, uobject.address + u64::from(back + 8));
        (is_listed && search.leads_to(&uobject, context, pd.word(at.checked_sub(8)?)))
            .then_some((at, back))
    };
    let pairs = domains
        .iter()
        .flat_map(|pd| words(0..entry).filter_map(move |at| pair(pd, at)));
    let (uobject, object) = only("a PD's user object", pairs)?;
    Ok(vec![
        pinned("ib_pd.res", entry, 0),
        pinned("ib_pd.uobject", uobject, 8),
        pinned("ib_uobject.context", object - 8, 8),
        pinned("ib_uobject.object", object, 8),
        pinned("ib_uobject.list", object + 8, 8),
    ])
}
