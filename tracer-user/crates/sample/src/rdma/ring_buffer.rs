//! A ring of equal entries in host memory, however its pages are found.

use std::cell::Cell;
use std::rc::Rc;

use qptrace_target::{KernelAddress, KernelMemory, PageSize, ReadError, ReadResult, Span};

/// A scan ends after this many entries however large the queue, so that one pass stays short.
pub const MAX_SCAN: u32 = 1 << 15;
const MAX_ENTRIES: u64 = 1 << 24;
/// No read of a ring takes more bytes than this, so no entry may be larger.
const LONGEST_READ: u64 = 4096;
/// A read of up to this many bytes needs no allocation.
const SHORT_READ: usize = 256;

pub const BAD_GEOMETRY: ReadError = ReadError::Implausible("the ring's geometry does not add up");
pub const OVERFULL: ReadError = ReadError::Implausible("the ring holds more than it has room for");

/// Where a ring's bytes are. A ring in several pieces is cut at the kernel's pages.
#[derive(Clone, PartialEq)]
pub enum Pages {
    Contiguous(KernelAddress),
    /// The driver has an array with a struct for each page, which begins with the page's address.
    Listed {
        list: KernelAddress,
        element_size: u32,
        page: PageSize,
    },
    /// The pages are a process's. Each is given by its address in the direct map.
    Pinned {
        addresses: Rc<[KernelAddress]>,
        page: PageSize,
    },
}

impl Pages {
    /// The address of the byte at `offset`, and how many bytes from there on are sure to be
    /// neighbours in memory.
    #[inline]
    fn locate(&self, memory: &dyn KernelMemory, offset: u64) -> ReadResult<(KernelAddress, u64)> {
        match self {
            Self::Contiguous(start) => Ok((*start + offset, LONGEST_READ)),
            Self::Listed {
                list,
                element_size,
                page,
            } => {
                let start =
                    memory.pointer(*list + page.index(offset) * u64::from(*element_size))?;
                Ok((start + page.offset(offset), page.rest(offset)))
            }
            Self::Pinned { addresses, page } => {
                let start = addresses
                    .get(page.index(offset) as usize)
                    .ok_or(BAD_GEOMETRY)?;
                Ok((*start + page.offset(offset), page.rest(offset)))
            }
        }
    }
}

/// A run of a ring's entries, such as the requests that are outstanding.
#[derive(Clone, Copy, Default)]
pub struct Run {
    pub first: u32,
    pub count: u32,
}

/// An entry's *slot* is its place in the ring. Its *index* goes on counting past the ring's end,
/// and so also tells the lap.
#[derive(Clone, PartialEq)]
pub struct RingBuffer {
    pages: Pages,
    /// Where the first entry lies in the pages.
    offset: u64,
    pub entries: u32,
    /// The size of an entry in bytes.
    pub stride: usize,
}

impl RingBuffer {
    pub fn new(pages: Pages, offset: u64, entries: u64, stride: u64) -> ReadResult<Self> {
        if !(1..=MAX_ENTRIES).contains(&entries) || !(16..=LONGEST_READ).contains(&stride) {
            return Err(BAD_GEOMETRY);
        }
        Ok(Self {
            pages,
            offset: offset & u64::from(u32::MAX),
            entries: entries as u32,
            stride: stride as usize,
        })
    }

    /// Makes a ring that is indexed through a mask, and whose entries take `1 << log_stride` bytes.
    pub fn masked(pages: Pages, offset: u64, mask: u64, log_stride: u64) -> ReadResult<Self> {
        let entries = mask.wrapping_add(1);
        if !entries.is_power_of_two() {
            return Err(BAD_GEOMETRY);
        }
        Self::new(pages, offset, entries, 1 << log_stride.min(63))
    }

    /// The same ring with another number of entries.
    pub fn with_mask(self, mask: u64) -> ReadResult<Self> {
        Self::masked(self.pages, self.offset, mask, self.stride.ilog2().into())
    }

    /// The address of the entry in `slot`, and how many bytes can be read from there in one piece.
    /// Those hold at least that entry.
    #[inline]
    fn locate(&self, memory: &dyn KernelMemory, slot: u32) -> ReadResult<(KernelAddress, u64)> {
        let stride = self.stride as u64;
        let (address, room) = self
            .pages
            .locate(memory, self.offset + u64::from(slot) * stride)?;
        if room < stride {
            return Err(BAD_GEOMETRY);
        }
        Ok((address, room))
    }

    /// As many of the `count` entries from `slot` on as one read can get. `count` is not zero.
    fn span(&self, memory: &dyn KernelMemory, slot: u32, count: u32) -> ReadResult<Span> {
        let stride = self.stride as u64;
        let (address, room) = self.locate(memory, slot)?;
        let before_end = u64::from(count.min(self.entries - slot));
        let count = before_end.min(room.min(LONGEST_READ) / stride);
        let len = (count * stride) as usize;
        Ok(Span { address, len })
    }

    pub fn address(&self, memory: &dyn KernelMemory, index: u32) -> ReadResult<KernelAddress> {
        let (address, _) = self.locate(memory, index % self.entries)?;
        Ok(address)
    }

    pub fn last_byte(&self, memory: &dyn KernelMemory, index: u32) -> ReadResult<u8> {
        let (entry, _) = self.locate(memory, index % self.entries)?;
        let [byte] = memory.array(entry + (self.stride as u64 - 1))?;
        Ok(byte)
    }

    /// Appends the address of the last word of each of `count` entries from `first` on.
    pub fn last_words(
        &self,
        memory: &dyn KernelMemory,
        (first, count): (u32, u32),
        addresses: &mut Vec<u64>,
    ) -> ReadResult<()> {
        let mut done = 0;
        while done < count {
            let slot = first.wrapping_add(done) % self.entries;
            let Span { address, len } = self.span(memory, slot, count - done)?;
            for end in (1..=len / self.stride).map(|entries| entries * self.stride) {
                addresses.push((address + (end as u64 - 8)).0);
                done += 1;
            }
        }
        Ok(())
    }

    /// Shows `visit` the index and the bytes of each of `count` entries, until it returns false.
    pub fn scan(
        &self,
        memory: &dyn KernelMemory,
        first: u32,
        count: u32,
        mut visit: impl FnMut(u32, &[u8]) -> bool,
    ) -> ReadResult<()> {
        let count = count.min(self.entries).min(MAX_SCAN);
        let is_short = count as usize * self.stride <= SHORT_READ;
        let mut on_stack = [0; SHORT_READ];
        let mut on_heap = Vec::new();
        let mut done = 0;
        while done < count {
            // Most long scans end at their first entry, so that is read by itself.
            let wanted = if done == 0 && !is_short {
                1
            } else {
                count - done
            };
            let slot = (first % self.entries + done) % self.entries;
            let Span { address, len } = self.span(memory, slot, wanted)?;
            let bytes = if len <= SHORT_READ {
                &mut on_stack[..len]
            } else {
                on_heap.resize(len, 0);
                &mut on_heap[..]
            };
            memory.read(address, bytes)?;
            for entry in bytes.chunks_exact(self.stride) {
                if !visit(first.wrapping_add(done), entry) {
                    return Ok(());
                }
                done += 1;
            }
        }
        Ok(())
    }

    /// Decodes the entries from `first` on, up to the first that is not written.
    pub fn decode_written<T>(
        &self,
        memory: &dyn KernelMemory,
        first: u32,
        mut is_written: impl FnMut(u32, &[u8]) -> bool,
        decode: impl Fn(&[u8]) -> Option<T>,
    ) -> ReadResult<Vec<T>> {
        let mut found = Vec::new();
        self.scan(memory, first, self.entries, |index, entry| {
            if !is_written(index, entry) {
                return false;
            }
            found.extend(decode(entry));
            true
        })?;
        Ok(found)
    }

    /// Collects what `decode` makes of each of `count` entries from `first` on.
    pub fn decode<T>(
        &self,
        memory: &dyn KernelMemory,
        first: u32,
        count: u32,
        mut decode: impl FnMut(u32, &[u8]) -> Option<T>,
    ) -> ReadResult<Vec<T>> {
        let mut found = Vec::new();
        self.scan(memory, first, count, |index, entry| {
            found.extend(decode(index, entry));
            true
        })?;
        Ok(found)
    }

    /// Decodes up to `count` entries that come before the index `end`, which has run free from
    /// zero.
    pub fn decode_before<T>(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
        decode: impl FnMut(u32, &[u8]) -> Option<T>,
    ) -> ReadResult<Vec<T>> {
        let count = count.min(self.entries).min(MAX_SCAN).min(end);
        self.decode(memory, end - count, count, decode)
    }

    /// Whether a free-running index is in an odd lap, counted from zero.
    pub fn is_odd_lap(&self, index: u32) -> bool {
        index & self.entries != 0
    }
}

/// Turns an index that wraps at its ring's size into one that runs free. Whole laps that pass
/// between two readings are not counted.
#[derive(Default)]
pub struct Odometer(Cell<Option<OdometerReading>>);

#[derive(Clone, Copy)]
struct OdometerReading {
    index: u32,
    total: u32,
}

impl Odometer {
    /// Takes the wrapping index, and returns the free-running one. The count starts one lap on,
    /// because the ring may have been used before the first reading.
    pub fn advance(&self, index: u32, lap: u32) -> u32 {
        let index = index % lap.max(1);
        let lap = u64::from(lap.max(1));
        let total = match self.0.get() {
            None => index.wrapping_add(lap as u32),
            Some(last) => {
                let moved = (u64::from(index) + lap - u64::from(last.index) % lap) % lap;
                last.total.wrapping_add(moved as u32)
            }
        };
        self.0.set(Some(OdometerReading { index, total }));
        total
    }
}

/// The big-endian word at `offset`.
pub fn be32(entry: &[u8], offset: usize) -> u32 {
    bytes::Buf::get_u32(&mut &entry[offset..])
}

#[cfg(test)]
mod tests {
    use qptrace_target::fake::FakeMemory;

    use super::*;

    /// mlx5's struct grew from 16 bytes to 24 by Linux 7.3.
    #[test]
    fn pages_are_found_whatever_the_size_of_the_struct_that_lists_each() {
        let page = PageSize::KIB_4;
        for element_size in [16, 24] {
            let memory = FakeMemory::default();
            let list = memory.allocate(4 * element_size as usize);
            for number in 0..4 {
                let start = memory.allocate(page.bytes() as usize);
                memory.write(start, &[number]);
                memory.set_pointer(list + u64::from(element_size * u32::from(number)), start);
            }
            let pages = Pages::Listed {
                list,
                element_size,
                page,
            };
            let ring = RingBuffer::new(pages, 0, 4, page.bytes()).unwrap();
            let numbers = ring.decode(&memory, 0, 4, |_, entry| Some(entry[0]));
            assert_eq!(numbers, Ok(vec![0, 1, 2, 3]));
        }
    }
}
