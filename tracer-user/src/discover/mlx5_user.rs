//! What only a process's QP and CQ have: the `ib_umem`s of their rings and doorbell records.
//! And the list of a process's objects, which alone holds its DEVX QPs.

use std::ops::Range;

use super::mlx5_buffer::LOG_BLOCK;
use super::mlx5_qp::MODULE;
use super::object::{Object, only, words};
use super::scene::Scene;
use super::{Found, Member, Miss, Step, beside, pinned};
use crate::drivers::ib_core::{Qp, QpType, Table};
use crate::drivers::mlx5::UMEM_OF_RECORD_PAGE;
use crate::target::process::ProcessMemory;
use crate::target::{Field, KernelAddress};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx5_ib_qp.db"], user_queue),
    Step::new(MODULE, &["ib_pd.uobject"], user_objects),
];

const NO_QP: Miss = Miss::NoObjects("user QP");
const SAMPLES: usize = 4;
const PAGE: u64 = 4096;
const UMEM_REACH: u32 = 192;
/// From a CQ's ring to past its flags.
const CQ_REACH: u32 = 512;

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
    fn behind(scene: &Scene, holder: &Object, at: u32) -> Option<Self> {
        let page = holder.pointer(at + RECORD_PAGE)?;
        if !holder.word(at).is_null() || holder.is_null_or_pointer(at + RECORD_DMA) {
            return None;
        }
        let umem = scene.memory.pointer(page + UMEM_OF_RECORD_PAGE).ok()?;
        let umem = scene.object(umem, UMEM_REACH);
        let is_page =
            |at: &u32| umem.word(*at).0 == PAGE && umem.word(at + 8).0.is_multiple_of(PAGE);
        let length = words(ADDRESS_SPACE + 8..UMEM_REACH).find(is_page)?;
        let processes = ProcessMemory::new(&scene.layout, scene.host.symbols).ok()?;
        // The list is followed by its two lengths.
        let pieces = words(length..UMEM_REACH).find(|&at| {
            let is_pinned = |list| processes.pinned(scene.memory, list, PAGE).is_ok();
            umem.u32(at + 12) == 1 && umem.pointer(at).is_some_and(is_pinned)
        })?;
        umem.is_pointer(ADDRESS_SPACE).then_some(Self {
            umem,
            length,
            pieces,
        })
    }

    /// The length of the `ib_umem` that `at` points to, if it is one of the same process.
    fn sibling(&self, scene: &Scene, holder: &Object, at: u32) -> Option<u64> {
        let other = scene.object(holder.pointer(at)?, UMEM_REACH);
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
fn user_qps(scene: &Scene) -> Result<Vec<Qp>, Miss> {
    let (core, mut qps) = (scene.core()?, Vec::new());
    let uobject = scene.layout.require("ib_qp.uobject")?;
    for device in scene
        .devices()?
        .iter()
        .filter(|device| device.module == Some(MODULE))
    {
        let listed = core
            .qps(scene.memory, device)?
            .into_iter()
            .map(|(_, address)| address);
        let is_users =
            |qp: &KernelAddress| scene.memory.field(*qp, uobject).is_ok_and(|own| own != 0);
        let users = listed
            .filter(is_users)
            .filter_map(|qp| core.qp(scene.memory, qp).ok());
        let sending = users.filter(|qp| matches!(qp.qp_type, QpType::RC | QpType::UC | QpType::UD));
        qps.extend(sending.take(SAMPLES));
    }
    Ok(qps)
}

/// The first QP that fits as a whole. Others may be going away, or have their rings on a GPU.
fn user_queue(scene: &Scene) -> Found {
    let whole = |qp: Qp| {
        let (mut members, records) = queue_pair(scene, &qp)?;
        members.extend(completion_queue(scene, qp.send_cq, &records)?);
        members.extend(records.members());
        Ok(members)
    };
    let next = |found: Found, qp| found.or_else(|_| whole(qp));
    user_qps(scene)?.into_iter().fold(Err(NO_QP), next)
}

/// Between the hardware part and the rings lie the buffer that holds both, and then the record.
fn queue_pair(scene: &Scene, own: &Qp) -> Result<(Vec<Member>, RecordPage), Miss> {
    let (core, rings) = (
        scene.offset("mlx5_ib_qp.trans_qp.base.mqp")?,
        scene.offset("mlx5_ib_qp.rq.head")?,
    );
    let (blocks, offset) = (
        scene.offset("mlx5_ib_qp.sq.max_post")? - 4,
        scene.offset("mlx5_ib_qp.sq.max_gs")? + 4,
    );
    let qp = scene.object(own.identity.address, offset + 4);
    let (record, records) = record(scene, &qp, core..rings, "a user QP's doorbell record")?;

    let ring_end = u64::from(qp.u32(offset)) + (u64::from(qp.u32(blocks)) << LOG_BLOCK);
    let buffers =
        words(core..record).filter(|at| records.sibling(scene, &qp, *at) == Some(ring_end));
    let buffer = only("a user QP's buffer", buffers)?;
    let handlers = scene.functions(MODULE, &["mlx5_ib_qp_event"]);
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
        pinned("mlx5_ib_qp.ibqp.send_cq", scene.offset("ib_qp.send_cq")?, 8),
        beside("mlx5_ib_qp.ibqp.uobject", scene.offset("ib_qp.uobject")?, 8),
        beside("ib_uobject.user_handle", 0, 8),
    ];
    Ok((members, records))
}

fn record(
    scene: &Scene,
    holder: &Object,
    window: Range<u32>,
    what: &'static str,
) -> Result<(u32, RecordPage), Miss> {
    let at = only(
        what,
        words(window).filter(|at| RecordPage::behind(scene, holder, *at).is_some()),
    )?;
    Ok((
        at,
        RecordPage::behind(scene, holder, at).ok_or(Miss::NoFit(what))?,
    ))
}

/// The buffer comes before the record, and the size of an entry after it. The two agree.
fn completion_queue(scene: &Scene, address: KernelAddress, records: &RecordPage) -> Found {
    let ring = scene.offset("mlx5_ib_cq.buf.fbc")?;
    let cq = scene.object(address, ring + CQ_REACH);
    let (record, _) = record(
        scene,
        &cq,
        ring..ring + CQ_REACH / 2,
        "a user CQ's doorbell record",
    )?;
    let buffers = words(ring..record).filter_map(|at| Some((at, records.sibling(scene, &cq, at)?)));
    let (buffer, length) = only("a user CQ's buffer", buffers)?;
    let entries = u64::from(cq.u32(scene.offset("mlx5_ib_cq.ibcq.cqe")?)) + 1;
    let strides = words(record..ring + CQ_REACH).filter(|&at| {
        u64::from(cq.u32(at)) * entries == length
            && words(at + 8..at + TO_FLAGS).all(|link| cq.is_pointer(link))
    });
    let stride = only("a user CQ's size of entries", strides)?;
    let mut members = vec![
        pinned("mlx5_ib_cq.db", record, 0),
        pinned("mlx5_ib_cq.buf.umem", buffer, 8),
        pinned("mlx5_ib_cq.cqe_size", stride, 4),
        pinned("mlx5_ib_cq.mcq.cqn", scene.offset("mlx5_ib_cq.mcq")?, 4),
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
fn user_objects(scene: &Scene) -> Found {
    const UOBJECT_REACH: u32 = 96;
    let task = scene.offset("rdma_restrack_entry.task")?;
    let entry = scene
        .offset("ib_pd.res.kern_name")?
        .saturating_sub(task + 8);
    let mut domains = Vec::new();
    for (_, listed) in scene.resources(Table::ProtectionDomains)? {
        let pd = scene.object(listed - Field::new(entry, 0), entry + task + 8);
        domains.extend(pd.is_pointer(entry + task).then_some(pd));
    }
    if domains.is_empty() {
        return Err(Miss::NoObjects("user PD"));
    }
    let pair = |pd: &Object, at| {
        let uobject = scene.object(pd.pointer(at)?, UOBJECT_REACH);
        let back = uobject.places_of(pd.address).next()?;
        let context = back.checked_sub(8)?;
        let is_listed = scene.leads_to(&uobject, back + 16, uobject.address + u64::from(back + 8));
        (is_listed && scene.leads_to(&uobject, context, pd.word(at.checked_sub(8)?)))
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
