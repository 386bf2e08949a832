//! Discovers `ib_umem` from a process's page of doorbell records, whose length is known.

use std::ops::Range;

use qptrace_target::KernelAddress;
use qptrace_target::process::ProcessMemory;

use super::umem::UMEM_OF_RECORD_PAGE;
use crate::rdma::discovery::object::{Object, only, words};
use crate::rdma::discovery::{Member, Miss, Search, pinned};
use crate::rdma::ib_core::{Qp, QpType};

pub const NO_QP: Miss = Miss::NoObjects("user QP");
const SAMPLES: usize = 4;
const UMEM_WINDOW: u32 = 192;

// These two are offsets in an `mlx4_db` and an `mlx5_db`.
const RECORD_PAGE: u32 = 8;
const RECORD_DMA: u32 = 16;
/// An `ib_umem` has its process's address space after its device.
const ADDRESS_SPACE: u32 = 8;

/// The `ib_umem` of a page of doorbell records. Its length is one of the kernel's pages, so it
/// shows where every `ib_umem` has its length.
pub struct RecordPage {
    umem: Object,
    /// The offset of the length. The buffer's address follows the length.
    length: u32,
    /// The offset of the list of pinned pages.
    pieces: u32,
}

impl RecordPage {
    /// Finds the page, if `holder` has the driver's struct for a process's doorbell record at `at`.
    fn behind(search: &Search, holder: &Object, at: u32) -> Option<Self> {
        let page = holder.pointer(at + RECORD_PAGE)?;
        if !holder.word(at).is_null() || holder.is_null_or_pointer(at + RECORD_DMA) {
            return None;
        }
        let umem = search.memory.pointer(page + UMEM_OF_RECORD_PAGE).ok()?;
        let umem = search.object(umem, UMEM_WINDOW);
        let page_bytes = umem.platform().page.bytes();
        let is_page = |at: &u32| {
            umem.word(*at).0 == page_bytes && umem.word(at + 8).0.is_multiple_of(page_bytes)
        };
        let length = words(ADDRESS_SPACE + 8..UMEM_WINDOW).find(is_page)?;
        let processes = ProcessMemory::new(&search.layout, search.host.symbols).ok()?;
        // The list is followed by its two lengths.
        let pieces = words(length..UMEM_WINDOW).find(|&at| {
            let is_pinned = |list| processes.pinned(search.memory, list, page_bytes).is_ok();
            umem.u32(at + 12) == 1 && umem.pointer(at).is_some_and(is_pinned)
        })?;
        umem.is_pointer(ADDRESS_SPACE).then_some(Self {
            umem,
            length,
            pieces,
        })
    }

    /// The length of the `ib_umem` that `at` points to, if that is the same process's.
    pub fn sibling(&self, search: &Search, holder: &Object, at: u32) -> Option<u64> {
        let other = search.object(holder.pointer(at)?, UMEM_WINDOW);
        let is_same = |member| other.word(member) == self.umem.word(member);
        (is_same(0) && is_same(ADDRESS_SPACE)).then(|| other.word(self.length).0)
    }

    /// The members that the page has shown. The two paths are those of the page and of the bus
    /// address in the driver's struct for a record.
    pub fn members(&self, page_path: &'static str, dma_path: &'static str) -> [Member; 6] {
        // Newer trees keep a pointer to the list's last piece where older ones have a count.
        let pieces = if self.umem.is_pointer(self.pieces + 16) {
            "ib_umem.sgt_append.sgt.sgl"
        } else {
            "ib_umem.sg_head.sgl"
        };
        [
            pinned(page_path, RECORD_PAGE, 8),
            pinned(dma_path, RECORD_DMA, 8),
            pinned("ib_umem.owning_mm", ADDRESS_SPACE, 8),
            pinned("ib_umem.length", self.length, 8),
            pinned("ib_umem.address", self.length + 8, 8),
            pinned(pieces, self.pieces, 8),
        ]
    }
}

/// A few user QPs with send rings from each of a driver's devices. A job's QPs may lie anywhere
/// among the kernel's many, so all QPs are looked at.
pub fn user_qps(search: &Search, module: &str) -> Result<Vec<Qp>, Miss> {
    let core = search.core()?;
    let uobject = search.layout.require("ib_qp.uobject")?;
    let is_user_qp = |qp: &KernelAddress| {
        search
            .memory
            .field(*qp, uobject)
            .is_ok_and(|uobject| uobject != 0)
    };
    let mut qps = Vec::new();
    for device in search.devices()? {
        if device.module != Some(module) {
            continue;
        }
        let sending = core
            .qps(search.memory, &device)?
            .into_iter()
            .map(|(_, address)| address)
            .filter(is_user_qp)
            .filter_map(|qp| core.qp(search.memory, qp).ok())
            .filter(|qp| matches!(qp.qp_type, QpType::RC | QpType::UC | QpType::UD));
        qps.extend(sending.take(SAMPLES));
    }
    Ok(qps)
}

/// Finds the one struct for a process's doorbell record in a window of `holder`. Returns its offset
/// and its page.
pub fn find_record(
    search: &Search,
    holder: &Object,
    window: Range<u32>,
    what: &'static str,
) -> Result<(u32, RecordPage), Miss> {
    let candidates = words(window).filter(|at| RecordPage::behind(search, holder, *at).is_some());
    let at = only(what, candidates)?;
    let page = RecordPage::behind(search, holder, at).ok_or(Miss::NoFit(what))?;
    Ok((at, page))
}
