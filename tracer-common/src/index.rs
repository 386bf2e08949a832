//! How a queue's address leads to its slot.
//!
//! The index is large and nearly empty, so queues seldom meet in it. A slot is a hundred times
//! the size of an entry, so the slots come in chunks that user space adds as queues appear.

use bytemuck::{Pod, Zeroable};

/// The index is one element of a map, and old kernels take no larger element than this makes.
pub const INDEX_BITS: u32 = 18;
pub const INDEX_ENTRIES: usize = 1 << INDEX_BITS;
/// How many places a queue's entry may take in the index.
pub const INDEX_CHOICES: u32 = 24;

/// The probes reach these slots with no lookup.
pub const FIRST_SLOTS: u32 = 1024;
pub const CHUNK_SLOTS: u32 = 2048;
pub const MAX_CHUNKS: u32 = 128;
/// How many slots a new queue tries among the first slots, and then how many among all.
pub const SLOT_CHOICES: [u32; 2] = [8, 32];

/// User space sets this bit in [`IndexEntry::slot`] for a queue that is filtered out.
pub const MUTED: u32 = 1 << 30;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct IndexEntry {
    /// The queue's address, or 0.
    pub key: u64,
    /// Nonzero while the entry is taken. Whoever adds 1 and then reads 1 owns the entry.
    pub claims: u32,
    pub slot: u32,
}

/// The first choice is on the data path, and takes one multiplication. That keeps the pattern in
/// which queues are allocated. The other choices must break the pattern, or all would collide alike.
#[inline(always)]
const fn hash(address: u64, choice: u32) -> u64 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut hash = address.wrapping_mul(GOLDEN);
    if choice != 0 {
        hash = (hash ^ hash >> 32)
            .wrapping_add(choice as u64)
            .wrapping_mul(GOLDEN);
        hash = (hash ^ hash >> 32).wrapping_mul(GOLDEN);
    }
    hash
}

/// The `choice`th place for `address` in a table of `1 << bits`.
#[inline(always)]
pub const fn place(address: u64, choice: u32, bits: u32) -> u64 {
    hash(address, choice) >> (u64::BITS - bits)
}

/// The `choice`th slot that the queue at `address` tries, when there are `slots` in all.
#[inline(always)]
pub const fn slot_choice(address: u64, choice: u32, slots: u32) -> u32 {
    let among = if choice < SLOT_CHOICES[0] {
        FIRST_SLOTS
    } else {
        slots
    };
    (((hash(address, choice + 1) >> 32) * among as u64) >> 32) as u32
}

/// The number of chunks that keeps the slots at most half full, with room for what appears within a pass.
pub fn chunks_for(queues: usize) -> u32 {
    let chunks = (2 * queues).div_ceil(CHUNK_SLOTS as usize);
    chunks.clamp(1, MAX_CHUNKS as usize) as u32
}

#[cfg(test)]
mod tests {
    extern crate std;

    use super::*;

    fn addresses(count: u64, log_distance: u32) -> impl Iterator<Item = u64> {
        (0..count).map(move |queue| 0xffff_8881_0400_0000 + (queue << log_distance))
    }

    #[test]
    fn the_most_queues_at_any_regular_distance_all_find_an_entry_and_a_slot() {
        for log_distance in 9..16 {
            let mut index = std::vec![false; INDEX_ENTRIES];
            let mut slots = std::vec![false; (FIRST_SLOTS + MAX_CHUNKS * CHUNK_SLOTS) as usize];
            for (count, address) in addresses(1 << 17, log_distance).enumerate() {
                let len = FIRST_SLOTS + chunks_for(count) * CHUNK_SLOTS;
                let take = |taken: &mut bool| !core::mem::replace(taken, true);
                let has_entry = (0..INDEX_CHOICES)
                    .any(|choice| take(&mut index[place(address, choice, INDEX_BITS) as usize]));
                let has_slot = (0..SLOT_CHOICES.iter().sum())
                    .any(|choice| take(&mut slots[slot_choice(address, choice, len) as usize]));
                assert!(
                    has_entry && has_slot,
                    "queue {count}, 2^{log_distance} bytes apart"
                );
            }
        }
    }

    #[test]
    fn ten_thousand_neighbours_all_get_their_first_choice_of_entry() {
        for log_distance in 10..13 {
            let first =
                addresses(10_000, log_distance).map(|address| place(address, 0, INDEX_BITS));
            assert_eq!(
                first.collect::<std::collections::BTreeSet<_>>().len(),
                10_000
            );
        }
    }
}
