//! Finds each QP's last send completion in a process's CQ.
//!
//! The CQ is the only record of how far each of its QPs has got, and only for as long as the
//! entries are not overwritten.

use std::cell::{Cell, RefCell};

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::Qpn;
use rustc_hash::FxHashMap;

use crate::rdma::ring_buffer::{MAX_SCAN, RingBuffer};

/// The doorbell record holds this many bits of the consumer index.
const INDEX_BITS: u32 = 24;
const UNRECORDED_BITS: u32 = 32 - INDEX_BITS;
/// Up to this many new entries are all read, so that what is known of the older ones still holds.
const SMALL_GAP: u32 = 256;
/// A search backwards first reads this many entries: a busy QP's last is among the newest few.
const FIRST_STEP: u32 = 8;
const STEP: u32 = 64;
const MAX_QPS: usize = 1 << 16;
pub const OVERWRITTEN: &str = "its CQ has overwritten the entries that would show whether its \
                               last signaled request completed";

/// The request that an entry of a CQ completes.
#[derive(Clone, Copy)]
pub struct CompletedRequest {
    pub qpn: Qpn,
    /// The block of the QP's ring at which the request begins.
    pub block: u16,
}

/// How one family of adapters writes its completions.
pub struct Format {
    /// Whether the entry is the one that the adapter wrote at this index.
    pub is_written: fn(&RingBuffer, u32, &[u8]) -> bool,
    /// Whether the entry has not been written in any lap.
    pub is_blank: fn(&[u8]) -> bool,
    /// `None` for an entry that the log is to pass over, such as a receive's.
    pub request_of: fn(&[u8]) -> Option<CompletedRequest>,
}

/// What has been read of one CQ. All QPs of the CQ share it.
pub struct SendLog {
    format: &'static Format,
    /// The doorbell record with the consumer index.
    pub record: KernelAddress,
    consumer_index: Cell<Option<u32>>,
    window: RefCell<Window>,
}

/// What the CQ's entries from `start` up to `end` say.
#[derive(Default)]
struct Window {
    start: u32,
    end: u32,
    last_sends: FxHashMap<Qpn, SeenSend>,
}

#[derive(Clone, Copy)]
struct SeenSend {
    /// The index of the completion in the CQ.
    index: u32,
    block: u16,
}

/// What a search backwards finds at an index.
enum OlderEntry {
    Written(Option<CompletedRequest>),
    Blank,
    OfAnotherLap,
}

/// What a CQ shows of one QP's sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastSend {
    /// The request that begins at this block was the last to complete.
    Block(u16),
    /// No send has completed among the entries that were asked about.
    None,
    /// Some of those entries are gone, so a send may have completed unseen.
    Overwritten,
}

pub struct SendSearch {
    pub found: LastSend,
    /// The CQ's entries before this index are accounted for. The next search goes on from here.
    pub checked: u32,
}

/// Whether one free-running index comes after another.
pub fn is_after(index: u32, other: u32) -> bool {
    index.wrapping_sub(other).cast_signed() > 0
}

impl Window {
    fn empty_at(index: u32) -> Self {
        Self {
            start: index,
            end: index,
            ..Self::default()
        }
    }

    /// Moves the window's end to the first entry that is not written. `taken` is the consumer
    /// index, which cannot lie past that entry.
    fn extend(
        &mut self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        format: &Format,
        taken: u32,
    ) -> ReadResult<()> {
        let is_near = taken.wrapping_sub(self.end) <= SMALL_GAP.min(ring.entries / 2)
            || self.end.wrapping_sub(taken) <= ring.entries;
        let is_overgrown =
            self.end.wrapping_sub(self.start) >> INDEX_BITS != 0 || self.last_sends.len() > MAX_QPS;
        if !is_near || is_overgrown {
            *self = Self::empty_at(taken);
        }
        // If the scan stops short of the consumer, it met an overwritten entry, and starts once
        // more.
        for _ in 0..2 {
            ring.scan(memory, self.end, ring.entries, |index, entry| {
                if !(format.is_written)(ring, index, entry) {
                    return false;
                }
                if let Some(CompletedRequest { qpn, block }) = (format.request_of)(entry) {
                    self.last_sends.insert(qpn, SeenSend { index, block });
                }
                self.end = index.wrapping_add(1);
                true
            })?;
            if !is_after(taken, self.end) {
                break;
            }
            *self = Self::empty_at(taken);
        }
        Ok(())
    }

    /// Reads the next few entries before the window's start, oldest first. There are none once the
    /// window holds all that can be read.
    fn read_older(
        &self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        format: &Format,
    ) -> ReadResult<Vec<OlderEntry>> {
        let held = self.end.wrapping_sub(self.start);
        let left = ring.entries.min(MAX_SCAN).saturating_sub(held);
        let count = left.min(if held < FIRST_STEP { FIRST_STEP } else { STEP });
        ring.decode(
            memory,
            self.start.wrapping_sub(count),
            count,
            |index, entry| {
                if (format.is_written)(ring, index, entry) {
                    Some(OlderEntry::Written((format.request_of)(entry)))
                } else if (format.is_blank)(entry) {
                    Some(OlderEntry::Blank)
                } else {
                    Some(OlderEntry::OfAnotherLap)
                }
            },
        )
    }

    /// Moves the window's start back, until it holds the QP's last send or reaches `since`.
    fn search(
        &mut self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        format: &Format,
        qpn: Qpn,
        since: Option<u32>,
    ) -> ReadResult<LastSend> {
        let is_wanted = |index| since.is_none_or(|since| !is_after(since, index));
        loop {
            if let Some(send) = self.last_sends.get(&qpn)
                && is_wanted(send.index)
            {
                return Ok(LastSend::Block(send.block));
            }
            if !is_wanted(self.start.wrapping_sub(1)) {
                return Ok(LastSend::None);
            }
            let older = self.read_older(memory, ring, format)?;
            if older.is_empty() {
                return Ok(LastSend::Overwritten);
            }
            for entry in older.into_iter().rev() {
                match entry {
                    OlderEntry::Written(request) => {
                        self.start = self.start.wrapping_sub(1);
                        if let Some(CompletedRequest { qpn, block }) = request {
                            let index = self.start;
                            self.last_sends
                                .entry(qpn)
                                .or_insert(SeenSend { index, block });
                        }
                    }
                    _ if self.last_sends.contains_key(&qpn) => break,
                    // This is where the CQ began, and not where a resize left off.
                    OlderEntry::Blank if self.start << UNRECORDED_BITS == 0 => {
                        return Ok(LastSend::None);
                    }
                    _ if !is_wanted(self.start.wrapping_sub(1)) => break,
                    _ => return Ok(LastSend::Overwritten),
                }
            }
        }
    }
}

impl SendLog {
    pub fn new(format: &'static Format, record: KernelAddress) -> Self {
        Self {
            format,
            record,
            consumer_index: Cell::default(),
            window: RefCell::default(),
        }
    }

    /// The consumer index, widened to run free in 32 bits. It may go back a little, because a read
    /// that was fetched ahead can be older than the read before it.
    pub fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let recorded = memory.be32(self.record)?;
        let last = self
            .consumer_index
            .get()
            .unwrap_or(recorded | 1 << INDEX_BITS);
        let moved =
            (recorded.wrapping_sub(last) << UNRECORDED_BITS).cast_signed() >> UNRECORDED_BITS;
        let index = last.wrapping_add_signed(moved);
        self.consumer_index.set(Some(index));
        Ok(index)
    }

    /// Looks for the QP's last send among the entries from `since` on, or else among all.
    pub fn last_send(
        &self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        qpn: Qpn,
        since: Option<u32>,
    ) -> ReadResult<SendSearch> {
        let mut window = self.window.borrow_mut();
        let old_start = window.start;
        let old_end = window.end;
        window.extend(memory, ring, self.format, self.consumer_index(memory)?)?;
        let mut found = window.search(memory, ring, self.format, qpn, since)?;
        let checked = window.end;

        // An entry that was overwritten twice while we read has its owner bit back.
        let oldest_read = if window.start == old_start {
            old_end
        } else {
            window.start
        };
        let was_lapped = is_after(
            self.consumer_index(memory)?,
            oldest_read.wrapping_add(ring.entries),
        );
        if was_lapped || since.is_some_and(|since| is_after(since, checked)) {
            *window = Window::default();
            found = LastSend::Overwritten;
        }
        Ok(SendSearch { found, checked })
    }
}
