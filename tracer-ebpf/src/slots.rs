//! Finds a queue's slot, takes one for a new queue, and ends it.
//!
//! The table is an array with open addressing. The verifier inlines an array's lookup, where a
//! hash map's would cost as much as the rest of a probe. Where the kernel takes so large an element,
//! the loader makes the table one, and there is no lookup at all.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_common::{ABSENT, HISTORY_STEPS, History, RawStep, SLOT_CHOICES, Slot, slot_hash};

use crate::memory::{add, copy, field, pinned, word};
use crate::{MAPPED, config, events, hook_counters, with_config};

#[map]
static SLOTS: Array<Slot> = Array::with_max_entries(1, MAPPED);

#[inline(always)]
fn choice(queue: u64, choice: u32) -> Option<&'static mut Slot> {
    let index = with_config!(slot_hash(queue, choice), ">>", slot_shift);
    if config!(slots_are_flat) == 0 {
        return unsafe { Some(&mut *SLOTS.get_ptr_mut(index as u32)?) };
    }
    let slot = pinned(&raw const SLOTS as u64) + index * size_of::<Slot>() as u64;
    unsafe { Some(&mut *(slot as *mut Slot)) }
}

/// Every choice is tried, even past an empty slot, so that freeing one needs no tombstone.
#[inline(never)]
#[unsafe(no_mangle)]
pub fn find(queue: u64) -> Option<&'static mut Slot> {
    for index in 0..SLOT_CHOICES {
        let slot = choice(queue, index)?;
        if slot.key == queue {
            return Some(slot);
        }
    }
    None
}

/// The slot to count in: none for a queue that is filtered out, or when the table is full.
#[inline(always)]
pub fn for_counting(queue: u64) -> Option<&'static mut Slot> {
    let first = choice(queue, 0)?;
    let slot = if first.key == queue {
        first
    } else {
        find_or_take(queue)?
    };
    (slot.muted == 0).then_some(slot)
}

#[inline(never)]
#[unsafe(no_mangle)]
pub fn find_or_take(queue: u64) -> Option<&'static mut Slot> {
    if let Some(slot) = find(queue) {
        return Some(slot);
    }
    let Some(slot) = take(queue) else {
        hook_counters::lose(1);
        return None;
    };
    describe(slot, queue);
    unsafe { (&raw mut slot.key).write_volatile(queue) };
    Some(slot)
}

/// Old kernels have no compare-and-swap. Two CPUs that raise `claims` together may both back
/// off, but cannot both read 1. They may end up with a slot each: user space frees one.
#[inline(always)]
fn take(queue: u64) -> Option<&'static mut Slot> {
    for index in 0..SLOT_CHOICES {
        let slot = choice(queue, index)?;
        add(&mut slot.claims, 1);
        if unsafe { (&raw const slot.claims).read_volatile() } == 1 {
            return Some(slot);
        }
        add(&mut slot.claims, u32::MAX);
    }
    None
}

#[inline(always)]
fn field_or(queue: u64, offset: u32, fallback: u32) -> u32 {
    match offset {
        ABSENT => fallback,
        offset => field(queue, offset),
    }
}

/// Keeps what never changes, so that the data path need not read it again.
#[inline(always)]
fn describe(slot: &mut Slot, queue: u64) {
    if config!(qp.qp_num) != ABSENT {
        slot.device = copy(queue);
        slot.number = field(queue, config!(qp.qp_num));
        slot.qp_type = field(queue, config!(qp.qp_type));
    }
    let signaling = field_or(queue, config!(ring.signal_all), 0) & config!(ring.signal_all_mask);
    slot.signal_all = (signaling != config!(ring.signal_on_request)).into();
    slot.capacity = field_or(queue, config!(ring.capacity), u32::MAX);
    slot.max_sge = field_or(queue, config!(ring.max_sge), u32::MAX);
    slot.first_head = position(queue) as u32;
    slot.posts.head_offset = config!(ring.head);
    slot.posts.recv_tail_offset = config!(ring.recv_tail);
    slot.posts.history.last_position = u64::MAX;
    slot.polls.history.last_position = u64::MAX;
}

/// Keeps the ring's last position, which the sampler will not get to see.
#[inline(always)]
pub fn end(slot: &mut Slot, queue: u64, reason: u32) {
    slot.last_head = field_or(queue, slot.posts.head_offset, 0);
    slot.last_recv_tail = field_or(queue, slot.posts.recv_tail_offset, 0);
    slot.end_ns = events::now_ns();
    unsafe { (&raw mut slot.end).write_volatile(reason) };
}

/// The send ring's head in the low half, and its tail in the high half.
#[inline(always)]
pub fn position(queue: u64) -> u64 {
    if config!(position_is_one_word) != 0 {
        word(with_config!(queue, "+", ring.head))
    } else {
        scattered_position(queue)
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn scattered_position(queue: u64) -> u64 {
    if config!(ring.head) == ABSENT {
        return 0;
    }
    let mut ring = queue;
    for hop in [config!(ring.hops[0]), config!(ring.hops[1])] {
        if hop != ABSENT {
            ring = word(ring + u64::from(hop));
        }
    }
    let mask = if config!(ring.width) == 2 {
        0xffff
    } else {
        0xffff_ffff
    };
    let head = word(ring + u64::from(config!(ring.head)));
    let tail = word(ring + u64::from(config!(ring.tail)));
    head & mask | (tail & mask) << 32
}

/// Time is in jiffies: reading them is a load, where any finer clock is a helper call.
#[inline(always)]
pub fn record(history: &mut History, position: u64, count: u32) {
    if history.last_position == position {
        return;
    }
    history.last_position = position;
    history.recorded += 1;
    history.steps[history.recorded as usize % HISTORY_STEPS] = RawStep {
        position,
        jiffies: unsafe { bpf_jiffies64() } as u32,
        count,
    };
}
