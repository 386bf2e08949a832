//! Finds libmlx5's count of a QP's requests, which lies in the process's heap.
//!
//! The kernel is not told how many requests the library will accept, and a CQ forgets. So where the
//! pinned pages leave a question open, the library's counters are looked for near the handle that
//! it gave the kernel. They are taken only if they agree with the ring and the doorbell record.

use std::ops::RangeInclusive;

use qptrace_target::{KernelAddress, KernelMemory};

use super::LOG_BLOCK;
use super::pinned_qp::PinnedQp;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Counters {
    pub max_requests: u32,
    /// How many requests were ever posted.
    pub posted: u32,
    /// How many requests the process has not yet seen complete.
    pub outstanding: u32,
}

/// `heads` are the blocks at which the ring's head may be by now. That range may wrap.
pub fn read(
    memory: &dyn KernelMemory,
    qp: &PinnedQp,
    heads: RangeInclusive<u16>,
) -> Option<Counters> {
    let fields = &qp.reader.fields;
    let members = memory.fields(qp.identity.address, [fields.uobject, fields.buffer]);
    let [uobject, umem] = members.ok()?.map(KernelAddress);
    let words = qp.reader.umems.library_words(memory, uobject, umem)?;
    words
        .array_windows()
        .find_map(|words| recognize(words, qp.pages.blocks.entries, &heads))
}

/// Reads the counters from these words, if they fit the ring. The first five words have stood in
/// this order in every release. The log of a block's size follows one or two words later.
fn recognize(words: &[u32; 8], ring_blocks: u32, heads: &RangeInclusive<u16>) -> Option<Counters> {
    let [
        blocks,
        max_requests,
        head,
        tail,
        next_block,
        _,
        log_block @ ..,
    ] = *words;
    let outstanding = head.wrapping_sub(tail);
    let ahead = |head: u16| head.wrapping_sub(*heads.start());
    // A process that writes its requests itself leaves these counters at zero.
    let agrees =
        blocks == ring_blocks && next_block != 0 && ahead(next_block as u16) <= ahead(*heads.end());
    let is_sound = (1..=blocks).contains(&max_requests) && outstanding <= max_requests;
    (agrees && is_sound && log_block.contains(&(LOG_BLOCK as u32))).then_some(Counters {
        max_requests,
        posted: head,
        outstanding,
    })
}
