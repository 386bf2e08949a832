//! Finds a queue's slot, takes one for a new queue, and ends it.
//!
//! The index is an array with open addressing, as a hash map's lookup would cost as much as the
//! rest of a probe. The loader makes the index a single element of a map, and the first slots another,
//! so that neither needs any lookup.

use aya_ebpf::helpers::generated::{bpf_jiffies64, bpf_map_lookup_elem};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_common::{
    ABSENT, CHUNK_SLOTS, FIRST_SLOTS, HISTORY_STEPS, History, INDEX_BITS, INDEX_CHOICES,
    INDEX_ENTRIES, IndexEntry, MUTED, RawStep, SLOT_CHOICES, Slot, UNLINKED, place, slot_choice,
};

use crate::memory::{claim, copy, field, load, opaque, pinned, stands_alone, unclaim, word};
use crate::{MAPPED, config, events, losses, with_config};

#[map]
static INDEX: Array<IndexEntry> = Array::with_max_entries(1, MAPPED);
#[map]
static SLOTS: Array<Slot> = Array::with_max_entries(1, MAPPED);
/// The loader replaces this map with an array of maps.
#[map]
static CHUNKS: Array<u32> = Array::with_max_entries(1, 0);
/// The number of slots, in the first array and in the chunks together.
#[map]
static SLOT_COUNT: Array<u32> = Array::with_max_entries(1, MAPPED);

/// Stands for no slot. The value has the bit of a muted slot, and is no slot's number even without
/// that bit.
const NONE: u64 = 0x7fff_ffff;

#[inline(always)]
fn entry(place: u64) -> &'static mut IndexEntry {
    let entry = pinned(&raw const INDEX as u64) + place * size_of::<IndexEntry>() as u64;
    unsafe { &mut *(entry as *mut IndexEntry) }
}

#[inline(always)]
fn numbered(number: u64) -> Option<&'static mut Slot> {
    let number = pinned(number);
    if number >= FIRST_SLOTS.into() {
        core::hint::cold_path();
        if number & u64::from(MUTED) != 0 {
            return None;
        }
        return in_chunk(number);
    }
    let first = pinned(&raw const SLOTS as u64) as *mut Slot;
    unsafe { Some(&mut *first.add(number as usize)) }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn in_chunk(number: u64) -> Option<&'static mut Slot> {
    let number = number as u32 - FIRST_SLOTS;
    let chunk = number / CHUNK_SLOTS;
    let within = number % CHUNK_SLOTS;
    unsafe {
        let chunk = bpf_map_lookup_elem(&raw const CHUNKS as _, &raw const chunk as _);
        if chunk.is_null() {
            return None;
        }
        bpf_map_lookup_elem(chunk, &raw const within as _)
            .cast::<Slot>()
            .as_mut()
    }
}

/// The number of the queue's slot. Every choice is tried, even past an empty entry, so that
/// freeing an entry needs no tombstone.
#[inline(never)]
#[unsafe(no_mangle)]
fn look_up(queue: u64, may_take: u64) -> u64 {
    stands_alone(2);
    for choice in 0..INDEX_CHOICES {
        let entry = entry(place(queue, choice, INDEX_BITS));
        if entry.key == queue {
            return opaque(entry.slot.into());
        }
    }
    opaque(if may_take != 0 { take(queue) } else { NONE })
}

/// The queue's slot, even if it is muted.
#[inline(always)]
pub fn find(queue: u64) -> Option<&'static mut Slot> {
    numbered(look_up(queue, pinned(0)) & !u64::from(MUTED))
}

#[inline(always)]
pub fn find_or_take(queue: u64) -> Option<&'static mut Slot> {
    numbered(look_up(queue, pinned(1)) & !u64::from(MUTED))
}

/// The slot to count in: none for a queue that is filtered out, or when there is no room.
#[inline(always)]
pub fn for_counting(queue: u64) -> Option<&'static mut Slot> {
    let first = entry(place(queue, 0, INDEX_BITS));
    numbered(if first.key == queue {
        first.slot.into()
    } else {
        core::hint::cold_path();
        look_up(queue, pinned(1))
    })
}

/// Takes an entry and a slot for a new queue, and returns the number of the slot. Two CPUs may end up
/// with a slot each for one queue. User space then frees one of them.
#[inline(always)]
fn take(queue: u64) -> u64 {
    let mut places = (0..INDEX_CHOICES).map(|choice| place(queue, choice, INDEX_BITS));
    if let Some(place) = places.find(|place| claim(&mut entry(*place).claims)) {
        let entry = entry(place);
        let number = claim_slot(queue);
        if let Some(slot) = numbered(number) {
            describe(slot, queue);
            slot.entry = place as u32;
            entry.slot = number as u32;
            unsafe {
                // User space takes a slot that has a key for finished, so the keys are written last.
                core::arch::asm!("", options(nostack));
                (&raw mut entry.key).write_volatile(queue);
                (&raw mut slot.key).write_volatile(queue);
            }
            return number;
        }
        unclaim(&mut entry.claims);
    }
    losses::no_free_slot(1);
    NONE
}

#[inline(never)]
#[unsafe(no_mangle)]
fn claim_slot(queue: u64) -> u64 {
    let slots = opaque(SLOT_COUNT.get(0).map_or(0, |count| (*count).into())) as u32;
    for choice in 0..SLOT_CHOICES[0] + SLOT_CHOICES[1] {
        let number = opaque(slot_choice(queue, choice, slots).into());
        if numbered(number).is_some_and(|slot| claim(&mut slot.claims)) {
            return opaque(number);
        }
    }
    opaque(NONE)
}

/// Keeps the probes from finding the slot again. User space then frees the slot and its entry.
#[inline(always)]
pub fn unlink(slot: &mut Slot, queue: u64) {
    let entry = entry(pinned(slot.entry.into()) % INDEX_ENTRIES as u64);
    unsafe {
        (&raw mut entry.key).write_volatile(0);
        (&raw mut slot.key).write_volatile(queue | UNLINKED);
    }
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
    match config!(word_cast_type) {
        0 => {
            core::hint::cold_path();
            any_position(queue)
        }
        cast_type => load(with_config!(queue, "+", ring.head), cast_type),
    }
}

/// Like [`position`], but it needs no call for the shape of ring that a netdev's queue has.
#[inline(always)]
pub fn netdev_position(queue: u64) -> u64 {
    if config!(halves_cast_type) == 0 {
        core::hint::cold_path();
        return any_position(queue);
    }
    let head: u16 = load(with_config!(queue, "+", ring.head), config!(cast_type));
    let tail: u16 = load(with_config!(queue, "+", ring.tail), config!(cast_type));
    u64::from(head) | u64::from(tail) << 32
}

#[inline(never)]
#[unsafe(no_mangle)]
fn any_position(queue: u64) -> u64 {
    if config!(ring_is_one_word) != 0 {
        return word(with_config!(queue, "+", ring.head));
    }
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

/// Adds a step to the flight recorder. Time is in jiffies: reading them is a load, where any finer clock is a helper call.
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
