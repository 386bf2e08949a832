//! Reaches a process's memory through the direct map. That takes none of the process's locks and
//! faults nothing in, so a process that hangs, forks or exits can neither block us nor notice us.

use std::rc::Rc;

use bytes::Buf;

use super::gate::{FIXED_DIRECT_MAP, FOUR_LEVEL_START, FRAME, HUGE, PAGE, PRESENT};
use super::layout::offsets;
use super::{KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult, Symbols};

offsets! {
    pub struct PageFields in "vmlinux" {
        page: "page",
        piece: "scatterlist",
        link: "scatterlist.page_link",
        length: "scatterlist.length",
        top_table: "mm_struct.pgd",
    }
}

pub const SYMBOLS: [&str; 2] = ["page_offset_base", "vmemmap_base"];

/// Where the array of `struct page` lies in a kernel that cannot move it.
const FIXED_PAGE_ARRAY: u64 = 0xffff_ea00_0000_0000;
/// The largest CQ that an adapter offers.
const MAX_PAGES: usize = 1 << 17;
const IS_CHAIN: u64 = 1;
const IS_LAST: u64 = 2;
const BAD_LIST: ReadError = ReadError::Implausible("the list of pinned pages does not add up");

#[derive(Clone, Copy)]
pub struct ProcessMemory {
    fields: PageFields,
    /// The kernel's variables for [`SYMBOLS`].
    bases: [Option<KernelAddress>; 2],
}

impl ProcessMemory {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            fields: PageFields::resolve(layout)?,
            bases: SYMBOLS.map(|name| symbols.address(None, name)),
        })
    }

    fn base(&self, memory: &dyn KernelMemory, which: usize) -> ReadResult<KernelAddress> {
        let fixed = KernelAddress([FIXED_DIRECT_MAP, FIXED_PAGE_ARRAY][which]);
        self.bases[which].map_or(Ok(fixed), |variable| memory.pointer(variable))
    }

    /// The pages that hold the first `len` bytes of a scatterlist. They stay the ones that the
    /// adapter uses, whatever the process maps in their place.
    pub fn pinned(
        &self,
        memory: &dyn KernelMemory,
        mut piece: KernelAddress,
        len: u64,
    ) -> ReadResult<Rc<[KernelAddress]>> {
        let f = &self.fields;
        let (direct_map, page_array) = (self.base(memory, 0)?, self.base(memory, 1)?);
        let (wanted, mut pages) = (len.div_ceil(PAGE) as usize, Vec::new());
        if wanted > MAX_PAGES {
            return Err(BAD_LIST);
        }
        // Each link in the chain leads to at least one page.
        for _ in 0..2 * wanted {
            let [link, length] = memory.fields(piece, [f.link, f.length])?;
            let target = link & !(IS_CHAIN | IS_LAST);
            if link & IS_CHAIN != 0 {
                piece = KernelAddress(target);
                continue;
            }
            // A peer device's memory has bus addresses, and no pages.
            let place = target.checked_sub(page_array.0).ok_or(ReadError::NotRam)?;
            let first = place / u64::from(f.page.size.max(1));
            let frames = (first..).take(length.div_ceil(PAGE) as usize);
            let frames = frames.take(wanted - pages.len());
            pages.extend(frames.map(|frame| direct_map + frame.wrapping_mul(PAGE)));
            if pages.len() == wanted {
                return Ok(pages.into());
            } else if link & IS_LAST != 0 {
                break;
            }
            piece = piece + u64::from(f.piece.size);
        }
        Err(BAD_LIST)
    }

    /// Up to `count` 32-bit words at `address` in the address space `mm`, as far as they are in RAM.
    pub fn words(
        &self,
        memory: &dyn KernelMemory,
        mm: KernelAddress,
        address: u64,
        count: usize,
    ) -> Vec<u32> {
        let mut bytes = Vec::new();
        while bytes.len() < count * 4 {
            let address = address.wrapping_add(bytes.len() as u64);
            let len = (count * 4 - bytes.len()).min((PAGE - address % PAGE) as usize);
            let place = self.translate(memory, mm, address);
            match place.and_then(|place| memory.bytes(place, len)) {
                Ok(piece) => bytes.extend(piece),
                Err(_) => break,
            }
        }
        let words = bytes.chunks_exact(4);
        words.map(|mut word| word.get_u32_le()).collect()
    }

    fn translate(
        &self,
        memory: &dyn KernelMemory,
        mm: KernelAddress,
        address: u64,
    ) -> ReadResult<KernelAddress> {
        let direct_map = self.base(memory, 0)?;
        let mut shift = if direct_map.0 < FOUR_LEVEL_START {
            48
        } else {
            39
        };
        let mut table = memory.pointer(mm + self.fields.top_table)?;
        loop {
            let entry = memory.pointer(table + (address >> shift & 511) * 8)?.0;
            if entry & PRESENT == 0 {
                return Err(ReadError::Unmapped);
            }
            if shift == 12 || (shift <= 30 && entry & HUGE != 0) {
                let within = (1 << shift) - 1;
                return Ok(direct_map + (entry & FRAME & !within | address & within));
            }
            (table, shift) = (direct_map + (entry & FRAME), shift - 9);
        }
    }
}
