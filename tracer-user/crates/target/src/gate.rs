//! The one gate that every read passes. Reading a dead card's registers can panic the node, and
//! the kernel would let us, so only RAM gets through.
//!
//! Kernel and module images are admitted as they are. The direct map is admitted where it shows
//! System RAM. Any other address is looked up in the page tables and, if RAM is behind it, read
//! through the direct map: a vmalloc range that is freed and `ioremap`ped meanwhile is then
//! harmless. `/proc/vmallocinfo` would be stale at once, and by default hides its addresses.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::paging::{PAGE, PRESENT, Paging};
use super::{KernelAddress, KernelMemory, Platform, ReadError, ReadResult, Span, Symbols};

/// The kernel's image and its modules. The fixmap, which holds registers, lies above.
const IMAGES: Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_ff00_0000;
pub const SYMBOLS: [&str; 3] = ["page_offset_base", "physical_mask", "init_top_pgt"];

pub struct RamGate<M> {
    raw: M,
    ram: Vec<Range<u64>>,
    paging: Paging,
    top_table: KernelAddress,

    table_entries: RefCell<FxHashMap<KernelAddress, u64>>,
}

/// The physical ranges that `/proc/iomem` calls System RAM.
pub fn system_ram(iomem: &str) -> Vec<Range<u64>> {
    let range = |line: &str| {
        let (range, name) = line.trim_start().split_once(" : ")?;
        let (first, last) = range.split_once('-')?;
        let [first, last] = [first, last].map(|text| u64::from_str_radix(text, 16).ok());
        // Without privilege every range reads as zero.
        (name.starts_with("System RAM") && last? != 0).then_some(first?..last?.checked_add(1)?)
    };
    let mut ram: Vec<_> = iomem.lines().filter_map(range).collect();
    ram.sort_by_key(|range| range.start);
    ram.dedup_by(|next, range| {
        let touches = next.start <= range.end;
        if touches {
            range.end = range.end.max(next.end);
        }
        touches
    });
    ram
}

impl<M: KernelMemory> RamGate<M> {
    pub fn new(raw: M, ram: Vec<Range<u64>>, symbols: &Symbols) -> ReadResult<Self> {
        let in_image = |name| {
            symbols
                .address(None, name)
                .filter(|at| IMAGES.contains(&at.0))
        };
        let [base, mask, top_table] = SYMBOLS.map(in_image);
        Ok(Self {
            paging: Paging::read(&raw, [base, mask])?,
            top_table: top_table.ok_or(ReadError::Implausible(
                "the kernel lists no data symbols (CONFIG_KALLSYMS_ALL is off)",
            ))?,
            raw,
            ram,
            table_entries: RefCell::default(),
        })
    }

    pub fn raw(&self) -> &M {
        &self.raw
    }

    /// Mappings change, so what was looked up is kept for one pass only.
    pub fn forget_mappings(&self) {
        self.table_entries.borrow_mut().clear();
    }

    fn is_ram(&self, physical: u64, len: u64) -> bool {
        let index = self.ram.partition_point(|range| range.end <= physical);
        self.ram
            .get(index)
            .is_some_and(|range| range.start <= physical && len <= range.end - physical)
    }

    fn admits_as_is(&self, span: Span) -> bool {
        let (start, len) = (span.address.0, span.len as u64);
        (IMAGES.contains(&start) && len <= IMAGES.end - start)
            || start
                .checked_sub(self.paging.direct_map.0)
                .is_some_and(|physical| self.is_ram(physical, len))
    }

    fn table_entry(&self, address: KernelAddress) -> ReadResult<u64> {
        if let Some(&entry) = self.table_entries.borrow().get(&address) {
            return Ok(entry);
        }
        if !self.admits_as_is(Span { address, len: 8 }) {
            return Err(ReadError::NotRam);
        }
        let entry = (&self.raw as &dyn KernelMemory).pointer(address)?.0;
        if entry & PRESENT != 0 {
            self.table_entries.borrow_mut().insert(address, entry);
        }
        Ok(entry)
    }

    /// The direct map's address for `len` bytes within one page.
    fn translate(&self, address: u64, len: u64) -> ReadResult<KernelAddress> {
        let ((lowest, _), entry) = (self.paging.top(), |at| self.table_entry(at));
        if address < lowest {
            return Err(ReadError::NotRam);
        }
        let physical = self.paging.walk(self.top_table, address, entry)?;
        let place = self
            .is_ram(physical, len)
            .then(|| self.paging.direct_map + physical);
        place.ok_or(ReadError::NotRam)
    }

    /// `last` is a page and its place, which spares its other words the lookup.
    fn admit_word(&self, address: u64, last: &mut Option<(u64, u64)>) -> ReadResult<u64> {
        let (page, within) = (address & !(PAGE - 1), address % PAGE);
        let place = match *last {
            _ if !address.is_multiple_of(8) => return Err(ReadError::NotRam),
            Some((known, place)) if known == page => place,
            _ => {
                let (address, len) = (KernelAddress(page), PAGE as usize);
                match self.admits_as_is(Span { address, len }) {
                    true => page,
                    false => self.translate(page, PAGE)?.0,
                }
            }
        };
        *last = Some((page, place));
        Ok(place + within)
    }

    /// Appends the admitted spans that together show `span`.
    fn admit(&self, span: Span, admitted: &mut Vec<Span>) -> ReadResult<()> {
        if self.admits_as_is(span) {
            admitted.push(span);
            return Ok(());
        }
        let (mut address, mut left) = (span.address.0, span.len as u64);
        while left > 0 {
            let len = left.min(PAGE - address % PAGE);
            admitted.push(Span {
                address: self.translate(address, len)?,
                len: len as usize,
            });
            (address, left) = (address.wrapping_add(len), left - len);
        }
        Ok(())
    }
}

impl<M: KernelMemory> KernelMemory for RamGate<M> {
    fn platform(&self) -> Platform {
        self.raw.platform()
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let span = Span {
            address,
            len: into.len(),
        };
        if self.admits_as_is(span) {
            return self.raw.read(address, into);
        }
        let (mut admitted, mut results) = (Vec::new(), Vec::new());
        self.admit(span, &mut admitted)?;
        self.raw.read_batch(&admitted, into, &mut results);
        results.into_iter().collect()
    }

    fn gather(&self, addresses: &[u64], words: &mut [u64]) -> Vec<usize> {
        // Nearly all lie in the largest stretch of RAM, and then need no copy.
        let largest = self.ram.iter().max_by_key(|range| range.end - range.start);
        let (start, len) = largest.map_or((0, 0), |range| (range.start, range.end - range.start));
        let (start, len) = ((self.paging.direct_map + start).0, len.saturating_sub(7));
        let is_usual = |address: &u64| address.wrapping_sub(start) < len;
        if addresses.iter().all(is_usual) {
            return self.raw.gather(addresses, words);
        }
        let (mut admitted, mut failed, mut last_page) = (addresses.to_vec(), Vec::new(), None);
        for (index, address) in admitted.iter_mut().enumerate() {
            if !is_usual(address) {
                *address = self
                    .admit_word(*address, &mut last_page)
                    .unwrap_or_else(|_| {
                        failed.push(index);
                        self.top_table.0
                    });
            }
        }
        failed.extend(self.raw.gather(&admitted, words));
        failed
    }
}

#[cfg(test)]
#[path = "gate_tests.rs"]
mod tests;
