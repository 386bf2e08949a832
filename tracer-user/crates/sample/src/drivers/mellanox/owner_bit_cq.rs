//! The reader for the CQs of mlx4 and mlx5, the kernel's and a process's alike.
//!
//! Each entry has an owner bit, which the adapter flips on every lap, and the consumer never writes
//! to an entry. So the bit tells whether an entry is the one that was written at a given index,
//! both ahead of the consumer and behind it.

use qptrace_target::{KernelMemory, ReadError, ReadResult};

use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{Completion, CompletionQueue, Mark, Notification, ReadMark};

const COMPRESSED: ReadError = ReadError::Implausible("the CQ's entries are compressed");

/// What differs between these CQs: where their parts are, and the format of an entry.
pub trait CqParts {
    /// Set if the last byte of an entry tells whether the entry is written, and how it ended.
    const MARK: Option<ReadMark> = None;

    /// The consumer index, which runs free in 32 bits.
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32>;

    /// The ring as it is now. A resize replaces it.
    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer>;

    /// Whether `entry` is the one that the adapter wrote at `index`.
    fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool;

    /// Whether a written entry stands for several, so that the entries behind it cannot be read.
    fn is_compressed(_entry: &[u8]) -> bool {
        false
    }

    /// `None` for an entry that completes nothing, such as the mark of a resize.
    fn decode(&self, entry: &[u8]) -> Option<Completion>;

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification>;
}

pub struct OwnerBitCq<Parts>(pub Parts);

impl<Parts: CqParts> CompletionQueue for OwnerBitCq<Parts> {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        self.0.consumer_index(memory)
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let ring = self.0.entries(memory)?;
        // Most often nothing waits, and one byte tells that.
        if let Some(mark) = Parts::MARK
            && mark(ring.last_byte(memory, first)?, ring.is_odd_lap(first)) == Mark::Unwritten
        {
            return Ok(Vec::new());
        }
        let mut is_compressed = false;
        let is_readable = |index, entry: &[u8]| {
            if !Parts::is_written(&ring, index, entry) {
                return false;
            }
            is_compressed = Parts::is_compressed(entry);
            !is_compressed
        };
        let waiting =
            ring.decode_written(memory, first, is_readable, |entry| self.0.decode(entry))?;
        if is_compressed {
            return Err(COMPRESSED);
        }
        Ok(waiting)
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        let ring = self.0.entries(memory)?;
        ring.decode_before(memory, end, count, |index, entry| {
            if !Parts::is_written(&ring, index, entry) {
                return None;
            }
            self.0.decode(entry)
        })
    }

    fn marks(&self, memory: &dyn KernelMemory) -> Option<(RingBuffer, ReadMark)> {
        let mark = Parts::MARK?;
        Some((self.0.entries(memory).ok()?, mark))
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        self.0.notification(memory)
    }
}

/// What can be told of a process's CQ. The sequence number that would show whether the CQ is armed
/// is private to the process's library.
pub fn user_notification(cqn: u32) -> Notification {
    Notification {
        cqn: Some(cqn),
        ..Notification::default()
    }
}
