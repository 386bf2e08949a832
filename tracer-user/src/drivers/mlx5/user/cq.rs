//! A process's CQ. Besides showing what waits, it is the only record of how far each of its QPs has
//! got, for as long as the entries are not overwritten.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Reader;
use crate::drivers::mlx5::buffer::last_block;
use crate::drivers::mlx5::cq::{decode, is_unwritten, is_valid};
use crate::rdma::ring_buffer::{BAD_GEOMETRY, MAX_SCAN, RingBuffer, be32};
use crate::rdma::{Completion, CompletionQueue, Notification};
use crate::target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use crate::trace::{Qpn, Side};

/// The doorbell record holds this much of the consumer index.
const INDEX_BITS: u32 = 24;
/// Up to this many new entries are all read, so that what is known of the older ones still holds.
const SMALL_GAP: u32 = 256;
/// A busy QP's last entry is among the newest few.
const FIRST_STEP: u32 = 8;
const STEP: u32 = 64;
const MAX_QPS: usize = 1 << 16;
/// Both format bits: one entry stands for many, and those behind it lack their owner bits.
const COMPRESSED: u8 = 0x0c;

pub struct UserCq {
    reader: Rc<Reader>,
    address: KernelAddress,
    record: KernelAddress,
    cqn: u32,
    /// The `ib_umem`, which a resize replaces, and its entries.
    buffer: RefCell<(u64, RingBuffer)>,
    consumer_index: Cell<Option<u32>>,
    log: RefCell<Log>,
}

/// What the entries from `start` up to `end` say.
#[derive(Default)]
struct Log {
    start: u32,
    end: u32,
    /// For each QP, the index of its last send completion and the block that this completes.
    last_sends: FxHashMap<Qpn, (u32, u16)>,
}

/// What a CQ shows of one QP's sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastSend {
    /// The request that begins at this block was the last to complete.
    Block(u16),
    None,
    Overwritten,
}

pub fn is_after(index: u32, other: u32) -> bool {
    index.wrapping_sub(other).cast_signed() > 0
}

fn send_of(entry: &[u8]) -> Option<(Qpn, u16)> {
    let completion = decode(entry).filter(|completion| completion.side == Side::Send)?;
    Some((completion.qpn?, (be32(last_block(entry), 60) >> 16) as u16))
}

impl Log {
    fn at(index: u32) -> Self {
        Self {
            start: index,
            end: index,
            ..Self::default()
        }
    }

    /// Moves the end to the first entry that is not written. `taken` lies before that.
    fn extend(
        &mut self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        taken: u32,
    ) -> ReadResult<()> {
        let is_near = taken.wrapping_sub(self.end) <= SMALL_GAP.min(ring.entries / 2)
            || self.end.wrapping_sub(taken) <= ring.entries;
        let is_overgrown =
            self.end.wrapping_sub(self.start) >> INDEX_BITS != 0 || self.last_sends.len() > MAX_QPS;
        if !is_near || is_overgrown {
            *self = Self::at(taken);
        }
        for _ in 0..2 {
            ring.scan(memory, self.end, ring.entries, |index, entry| {
                let is_written = is_valid(ring, index, entry);
                if is_written {
                    let send = send_of(entry).map(|(qpn, block)| (qpn, (index, block)));
                    self.last_sends.extend(send);
                    self.end = index.wrapping_add(1);
                }
                is_written
            })?;
            if !is_after(taken, self.end) {
                break;
            }
            *self = Self::at(taken);
        }
        Ok(())
    }

    /// Reads back from the start, as far as `since` or the QP's last send.
    fn search(
        &mut self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        qpn: Qpn,
        since: Option<u32>,
    ) -> ReadResult<LastSend> {
        let is_new = |index| since.is_none_or(|since| !is_after(since, index));
        loop {
            match self.last_sends.get(&qpn) {
                Some(&(index, block)) if is_new(index) => return Ok(LastSend::Block(block)),
                _ if !is_new(self.start.wrapping_sub(1)) => return Ok(LastSend::None),
                _ => {}
            }
            let read = self.end.wrapping_sub(self.start);
            let left = ring.entries.min(MAX_SCAN).saturating_sub(read);
            let count = left.min(if read < FIRST_STEP { FIRST_STEP } else { STEP });
            if count == 0 {
                return Ok(LastSend::Overwritten);
            }
            let first = self.start.wrapping_sub(count);
            let entries = ring.decode(memory, first, count, |index, entry| {
                Some(match is_valid(ring, index, entry) {
                    true => Ok(send_of(entry)),
                    false => Err(is_unwritten(entry)),
                })
            })?;
            for entry in entries.into_iter().rev() {
                match entry {
                    Ok(send) => {
                        self.start = self.start.wrapping_sub(1);
                        if let Some((qpn, block)) = send {
                            self.last_sends.entry(qpn).or_insert((self.start, block));
                        }
                    }
                    Err(_) if self.last_sends.contains_key(&qpn) => break,
                    // This is where the CQ began, and not where a resize left off.
                    Err(true) if self.start << (32 - INDEX_BITS) == 0 => return Ok(LastSend::None),
                    Err(_) if !is_new(self.start.wrapping_sub(1)) => break,
                    Err(_) => return Ok(LastSend::Overwritten),
                }
            }
        }
    }
}

impl UserCq {
    pub(super) fn open(
        memory: &dyn KernelMemory,
        reader: Rc<Reader>,
        address: KernelAddress,
    ) -> ReadResult<Self> {
        Ok(Self {
            record: reader.record(memory, address, reader.fields.cq_record)?,
            cqn: memory.field(address, reader.fields.cqn)? as u32,
            buffer: RefCell::new(Self::buffer(memory, &reader, address)?),
            consumer_index: Cell::default(),
            log: RefCell::default(),
            reader,
            address,
        })
    }

    fn buffer(
        memory: &dyn KernelMemory,
        reader: &Reader,
        address: KernelAddress,
    ) -> ReadResult<(u64, RingBuffer)> {
        let f = &reader.fields;
        let [umem, mask, stride] = memory.fields(address, [f.cq_buffer, f.cq_mask, f.cq_stride])?;
        if !matches!(stride, 64 | 128) {
            return Err(BAD_GEOMETRY);
        }
        let buffer = (KernelAddress(umem), 0);
        let ring = reader.ring(memory, buffer, mask.wrapping_add(1), stride.ilog2().into())?;
        Ok((umem, ring))
    }

    /// A new CQ may take an old one's address, and its `ib_umem`'s too.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.record == other.record && self.buffer.borrow().1 == other.buffer.borrow().1
    }

    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let mut buffer = self.buffer.borrow_mut();
        if memory.field(self.address, self.reader.fields.cq_buffer)? != buffer.0 {
            *buffer = Self::buffer(memory, &self.reader, self.address)?;
        }
        Ok(buffer.1.clone())
    }

    /// Runs free in 32 bits. Reads that were fetched ahead may show it a little earlier than before.
    pub fn taken(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let (recorded, unused) = (memory.be32(self.record)?, 32 - INDEX_BITS);
        let last = self
            .consumer_index
            .get()
            .unwrap_or(recorded | 1 << INDEX_BITS);
        let moved = (recorded.wrapping_sub(last) << unused).cast_signed() >> unused;
        let index = last.wrapping_add_signed(moved);
        self.consumer_index.set(Some(index));
        Ok(index)
    }

    /// Looks among the entries from `since` on, or among all. Also gives the index to go on from.
    pub fn last_send(
        &self,
        memory: &dyn KernelMemory,
        qpn: Qpn,
        since: Option<u32>,
    ) -> ReadResult<(LastSend, u32)> {
        let (ring, mut log) = (self.entries(memory)?, self.log.borrow_mut());
        let (taken, before) = (self.taken(memory)?, (log.start, log.end));
        log.extend(memory, &ring, taken)?;
        let found = log.search(memory, &ring, qpn, since)?;
        let (end, oldest_read) = (
            log.end,
            if log.start == before.0 {
                before.1
            } else {
                log.start
            },
        );
        // An entry that was overwritten twice while we read has its owner bit back.
        let was_lapped = is_after(self.taken(memory)?, oldest_read.wrapping_add(ring.entries));
        if was_lapped || since.is_some_and(|since| is_after(since, end)) {
            *log = Log::default();
            return Ok((LastSend::Overwritten, end));
        }
        Ok((found, end))
    }
}

impl CompletionQueue for Rc<UserCq> {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        UserCq::taken(self, memory)
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let (ring, is_compressed) = (self.entries(memory)?, Cell::new(false));
        let written = |index, entry: &[u8]| {
            let is_written = is_valid(&ring, index, entry);
            is_compressed.set(is_written && last_block(entry)[63] & COMPRESSED == COMPRESSED);
            is_written && !is_compressed.get()
        };
        let waiting = ring.decode_written(memory, first, written, decode)?;
        match is_compressed.get() {
            true => Err(ReadError::Implausible("the CQ's entries are compressed")),
            false => Ok(waiting),
        }
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        let ring = self.entries(memory)?;
        ring.decode_before(memory, end, count, |index, entry| {
            decode(entry).filter(|_| is_valid(&ring, index, entry))
        })
    }

    /// The sequence number that would tell whether it is armed is the library's own.
    fn notification(&self, _: &dyn KernelMemory) -> ReadResult<Notification> {
        Ok(Notification {
            cqn: Some(self.cqn),
            ..Notification::default()
        })
    }
}
