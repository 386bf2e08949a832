//! Tells whether a kernel consumer's shared receive queue has run out of buffers. The entries that
//! are not posted form a list, so the queue is empty when that list holds them all.

use std::cell::RefCell;

use bytes::Buf;
use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, PageSize};
use qptrace_trace::ReceiveRing;
use rustc_hash::FxHashMap;

use super::buffer::Buffers;
use crate::rdma::Receives;

offsets! {
    pub struct SrqFields in "mlx5_ib" {
        of_qp: "mlx5_ib_qp.ibqp.srq",
        buffer: "mlx5_ib_srq.fbc",
        first_free: "mlx5_ib_srq.head",
        last_free: "mlx5_ib_srq.tail",
        posted: "mlx5_ib_srq.wqe_ctr",
    }
}

/// The answers for this many SRQs are remembered.
const KEPT: usize = 1024;
/// Where a free entry has the index of the next.
const NEXT_FREE: usize = 2;

#[derive(Clone, Copy, PartialEq)]
struct Indexes {
    first_free: u64,
    last_free: u64,
    posted: u64,
}

/// Whether an SRQ was empty when it had these indexes.
struct Answer {
    indexes: Indexes,
    is_empty: bool,
}

pub struct Srqs {
    fields: SrqFields,
    buffers: Buffers,
    /// Many QPs share one SRQ, and most of the time that does not move.
    known: RefCell<FxHashMap<KernelAddress, Answer>>,
}

impl Srqs {
    pub fn new(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            fields: SrqFields::resolve(layout)?,
            buffers: Buffers::new(layout, page)?,
            known: RefCell::default(),
        })
    }

    pub fn receives(&self, memory: &dyn KernelMemory, qp: KernelAddress) -> Option<Receives> {
        let fields = &self.fields;
        let srq = memory.follow(qp, fields.of_qp)?;
        let members = [fields.first_free, fields.last_free, fields.posted];
        let [first_free, last_free, posted] = memory.fields(srq, members).ok()?;
        let indexes = Indexes {
            first_free,
            last_free,
            posted,
        };

        let mut known = self.known.borrow_mut();
        let is_empty = match known.get(&srq) {
            Some(answer) if answer.indexes == indexes => answer.is_empty,
            _ => self.is_all_free(memory, srq, indexes)?,
        };
        if known.len() == KEPT {
            known.clear();
        }
        known.insert(srq, Answer { indexes, is_empty });
        let posted = posted as u32;
        let empty = (is_empty && posted != 0).then_some(ReceiveRing::Shared);
        Some(Receives { posted, empty })
    }

    /// `None` if the list of free entries cannot be followed to its end.
    fn is_all_free(
        &self,
        memory: &dyn KernelMemory,
        srq: KernelAddress,
        indexes: Indexes,
    ) -> Option<bool> {
        let ring = self
            .buffers
            .open_with_any_stride(memory, srq + self.fields.buffer)
            .ok()?;
        let links = ring.decode(memory, 0, ring.entries, |_, entry| {
            Some((&entry[NEXT_FREE..]).get_u16())
        });
        let links = links.ok()?;
        if links.len() != ring.entries as usize {
            return None;
        }
        let follow = |index: &u64| Some(u64::from(*links.get(*index as usize)?));
        let mut free = std::iter::successors(Some(indexes.first_free), follow).take(links.len());
        let free_entries = free.position(|index| index == indexes.last_free)? + 1;
        Some(free_entries == links.len())
    }
}
