//! What only a process's QP and CQ have: the `ib_umem`s of their rings and doorbell records.
//! And the list of a process's objects, which alone holds its DEVX QPs.

use std::ops::Range;

use super::buffer::LOG_BLOCK;
use crate::drivers::mlx5::MODULE;
use crate::drivers::mlx5::user::UMEM_OF_RECORD_PAGE;
use crate::rdma::discovery::object::{Object, only, some, words};
use crate::rdma::discovery::{Found, Member, Miss, Search, Step, beside, pinned};
use crate::rdma::ib_core::{Qp, QpType, Table};
use crate::target::process::ProcessMemory;
use crate::target::{Field, KernelAddress};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx5_ib_qp.db"], user_queue),
    Step::new(MODULE, &["ib_pd.uobject"], user_objects),
];

const NO_QP: Miss = Miss::NoObjects("user QP");
const SAMPLES: usize = 4;
const PAGE: u64 = 4096;
const UMEM_WINDOW: u32 = 192;
/// From a CQ's ring to past its flags.
const CQ_WINDOW: u32 = 512;

// In an `mlx5_db`.
const RECORD_PAGE: u32 = 8;
const RECORD_DMA: u32 = 16;
/// In an `ib_umem`, after its device.
const ADDRESS_SPACE: u32 = 8;
// From an `mlx5_core_qp`'s event handler.
const TO_NUMBER: u32 = 8;
const TO_MAKER: u32 = 24;
/// From a CQ's size of entries, over its two lists of QPs.
const TO_FLAGS: u32 = 40;

/// The `ib_umem` of a page of doorbell records. Its length is known, so it shows where all have theirs.
struct RecordPage {
    umem: Object,
    /// The address follows it.
    length: u32,
    pieces: u32,
}

impl RecordPage {
    /// Behind the `mlx5_db` at `at`, if that is one of a process.
    fn behind(search: &Search, holder: &Object, at: u32) -> Option<Self> {
        let page = holder.pointer(at + RECORD_PAGE)?;
        if !holder.word(at).is_null() || holder.is_null_or_pointer(at + RECORD_DMA) {
            return None;
        }
        let umem = search.memory.pointer(page + UMEM_OF_RECORD_PAGE).ok()?;
        let umem = search.object(umem, UMEM_WINDOW);
        let is_page =
            |at: &u32| umem.word(*at).0 == PAGE && umem.word(at + 8).0.is_multiple_of(PAGE);
        let length = words(ADDRESS_SPACE + 8..UMEM_WINDOW).find(is_page)?;
        let processes = ProcessMemory::new(&search.layout, search.host.symbols).ok()?;
        // The list is followed by its two lengths.
        let pieces = words(length..UMEM_WINDOW).find(|&at| {
            let is_pinned = |list| processes.pinned(search.memory, list, PAGE).is_ok();
            umem.u32(at + 12) == 1 && umem.pointer(at).is_some_and(is_pinned)
        })?;
        umem.is_pointer(ADDRESS_SPACE).then_some(Self {
            umem,
            length,
            pieces,
        })
    }

    /// The length of the `ib_umem` that `at` points to, if it is one of the same process.
    fn sibling(&self, search: &Search, holder: &Object, at: u32) -> Option<u64> {
        let other = search.object(holder.pointer(at)?, UMEM_WINDOW);
        let is_same = |member| other.word(member) == self.umem.word(member);
        (is_same(0) && is_same(ADDRESS_SPACE)).then(|| other.word(self.length).0)
    }

    fn members(&self) -> [Member; 6] {
        // Newer trees keep a pointer to the list's last piece where older ones have a count.
        let pieces = match self.umem.is_pointer(self.pieces + 16) {
            true => "ib_umem.sgt_append.sgt.sgl",
            false => "ib_umem.sg_head.sgl",
        };
        [
            pinned("mlx5_db.u.user_page", RECORD_PAGE, 8),
            pinned("mlx5_db.dma", RECORD_DMA, 8),
            pinned("ib_umem.owning_mm", ADDRESS_SPACE, 8),
            pinned("ib_umem.length", self.length, 8),
            pinned("ib_umem.address", self.length + 8, 8),
            pinned(pieces, self.pieces, 8),
        ]
    }
}

/// A job's few QPs may lie anywhere among the kernel's many, so all are looked at.
fn user_qps(search: &Search) -> Result<Vec<Qp>, Miss> {
    let (core, mut qps) = (search.core()?, Vec::new());
    let uobject = search.layout.require("ib_qp.uobject")?;
    let devices = search.devices()?;
    for device in devices.iter().filter(|own| own.module == Some(MODULE)) {
        let listed = core.qps(search.memory, device)?.into_iter();
        let listed = listed.map(|(_, address)| address);
        let is_users =
            |qp: &KernelAddress| search.memory.field(*qp, uobject).is_ok_and(|own| own != 0);
        let users = listed
            .filter(is_users)
            .filter_map(|qp| core.qp(search.memory, qp).ok());
        let sending = users.filter(|qp| matches!(qp.qp_type, QpType::RC | QpType::UC | QpType::UD));
        qps.extend(sending.take(SAMPLES));
    }
    Ok(qps)
}

/// The first QP that fits as a whole. Others may be going away, or have their rings on a GPU.
fn user_queue(search: &Search) -> Found {
    let whole = |qp: Qp| {
        let (mut members, records) = queue_pair(search, &qp)?;
        members.extend(completion_queue(search, qp.send_cq, &records)?);
        members.extend(records.members());
        Ok(members)
    };
    let next = |found: Found, qp| found.or_else(|_| whole(qp));
    user_qps(search)?.into_iter().fold(Err(NO_QP), next)
}

/// Between the hardware part and the rings lie the buffer that holds both, and then the record.
fn queue_pair(search: &Search, own: &Qp) -> Result<(Vec<Member>, RecordPage), Miss> {
    let core = search.offset("mlx5_ib_qp.trans_qp.base.mqp")?;
    let rings = search.offset("mlx5_ib_qp.rq.head")?;
    let blocks = search.offset("mlx5_ib_qp.sq.max_post")? - 4;
    let offset = search.offset("mlx5_ib_qp.sq.max_gs")? + 4;
    let qp = search.object(own.identity.address, offset + 4);
    let (record, records) = record(search, &qp, core..rings, "a user QP's doorbell record")?;

    let ring_end = u64::from(qp.u32(offset)) + (u64::from(qp.u32(blocks)) << LOG_BLOCK);
    let buffers =
        words(core..record).filter(|at| records.sibling(search, &qp, *at) == Some(ring_end));
    let buffer = only("a user QP's buffer", buffers)?;
    let handlers = search.functions(MODULE, &["mlx5_ib_qp_event"]);
    let handlers = words(core..buffer).filter(|&at| {
        handlers.contains(&qp.word(at)) && qp.u32(at + TO_NUMBER) == own.identity.number.0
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

fn record(
    search: &Search,
    holder: &Object,
    window: Range<u32>,
    what: &'static str,
) -> Result<(u32, RecordPage), Miss> {
    let page = |at| RecordPage::behind(search, holder, at);
    let at = only(what, words(window).filter(|at| page(*at).is_some()))?;
    Ok((at, page(at).ok_or(Miss::NoFit(what))?))
}

/// The buffer comes before the record, and the size of an entry after it. The two agree.
fn completion_queue(search: &Search, address: KernelAddress, records: &RecordPage) -> Found {
    let ring = search.offset("mlx5_ib_cq.buf.fbc")?;
    let cq = search.object(address, ring + CQ_WINDOW);
    let window = ring..ring + CQ_WINDOW / 2;
    let (record, _) = record(search, &cq, window, "a user CQ's doorbell record")?;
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
    members.extend(
        cq.is_empty_list(flags + 8)
            .then(|| pinned("mlx5_ib_cq.create_flags", flags, 4)),
    );
    Ok(members)
}

/// A process's PD and its `ib_uobject` point at each other. That pointer lies between the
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
        domains.extend(pd.is_pointer(entry + task).then_some(pd));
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
