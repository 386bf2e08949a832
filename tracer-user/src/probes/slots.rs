//! User space's side of the table in which the probes count.

use std::mem::offset_of;
use std::sync::atomic::Ordering;

use tracer_common::{Polls, Posts, SLOT_CHOICES, Slot, UNLINKED, slot_hash};

use crate::target::KernelAddress;
use crate::target::live::bpf::Mapped;

pub struct SlotTable(pub(super) Mapped<Slot>);

/// What is needed to tell whose a slot is.
#[derive(Clone, Copy, Debug)]
pub struct SlotHead {
    pub index: usize,
    pub queue: KernelAddress,
    /// Probes still count in it.
    pub linked: bool,
    pub end: u32,
}

impl SlotTable {
    fn word(&self, index: usize, offset: usize) -> u64 {
        self.0.u64(index, offset).load(Ordering::Acquire)
    }

    pub fn taken(&self) -> impl Iterator<Item = SlotHead> {
        (0..self.0.len()).filter_map(|index| {
            let key = self.word(index, offset_of!(Slot, key));
            let end = || self.0.u32(index, offset_of!(Slot, end));
            (key & !UNLINKED != 0).then(|| SlotHead {
                index,
                queue: KernelAddress(key & !UNLINKED),
                linked: key & UNLINKED == 0,
                end: end().load(Ordering::Acquire),
            })
        })
    }

    /// Two CPUs took a slot for the queue at once, and probes find the other one first.
    pub fn is_shadowed(&self, head: &SlotHead) -> bool {
        let shift = u64::BITS - self.0.len().ilog2();
        let choices =
            (0..SLOT_CHOICES).map(|choice| (slot_hash(head.queue.0, choice) >> shift) as usize);
        let mut earlier = choices.take_while(|index| *index != head.index);
        earlier.any(|index| self.word(index, offset_of!(Slot, key)) == head.queue.0)
    }

    pub fn read(&self, index: usize) -> Slot {
        self.0.read(index, 0)
    }

    /// Grows with everything that the slot counts, so an idle queue's slot need not be read.
    pub fn activity(&self, index: usize) -> u64 {
        const POSTS: usize = offset_of!(Slot, posts);
        const POLLS: usize = offset_of!(Slot, polls);
        let counters = [
            POSTS + offset_of!(Posts, offered),
            POSTS + offset_of!(Posts, offered_signaled),
            POSTS + offset_of!(Posts, failed_calls),
            POLLS + offset_of!(Polls, sent),
            POLLS + offset_of!(Polls, received),
            POLLS + offset_of!(Polls, first_status),
            POLLS + offset_of!(Polls, first_side),
        ];
        counters
            .iter()
            .fold(0, |sum, &offset| self.word(index, offset).wrapping_add(sum))
    }

    pub fn set_muted(&self, index: usize, muted: bool) {
        let flag = self.0.u32(index, offset_of!(Slot, muted));
        // The probes read this cache line on every call.
        if flag.load(Ordering::Relaxed) != u32::from(muted) {
            flag.store(muted.into(), Ordering::Relaxed);
        }
    }

    pub fn release(&self, index: usize) {
        let claims = offset_of!(Slot, claims);
        for offset in (0..size_of::<Slot>())
            .step_by(8)
            .filter(|offset| *offset != claims)
        {
            self.0.u64(index, offset).store(0, Ordering::Release);
        }
        self.set_muted(index, false);
        // Not a store: a probe may be half way through trying to take it.
        self.0.u32(index, claims).fetch_sub(1, Ordering::SeqCst);
    }
}
