//! Reaches a process's memory through the direct map. That takes none of the process's locks and
//! faults nothing in, so a process that hangs, forks or exits can neither block us nor notice us.

use std::rc::Rc;

use bytes::Buf;

use super::layout::offsets;
use super::paging::{FIXED_DIRECT_MAP, FIXED_PAGE_ARRAY, PAGE, Paging, variable};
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

pub const SYMBOLS: [&str; 3] = ["page_offset_base", "physical_mask", "vmemmap_base"];

/// The largest CQ that an adapter offers.
const MAX_PAGES: usize = 1 << 17;
const IS_CHAIN: u64 = 1;
const IS_LAST: u64 = 2;
const BAD_LIST: ReadError = ReadError::Implausible("the list of pinned pages does not add up");

#[derive(Clone, Copy)]
pub struct ProcessMemory {
    fields: PageFields,
    /// The kernel's variables for [`SYMBOLS`].
    variables: [Option<KernelAddress>; 3],
}

impl ProcessMemory {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            fields: PageFields::resolve(layout)?,
            variables: SYMBOLS.map(|name| symbols.address(None, name)),
        })
    }

    /// The pages that hold the first `len` bytes of a scatterlist. They stay the ones that the
    /// adapter uses, whatever the process maps in their place.
    pub fn pinned(
        &self,
        memory: &dyn KernelMemory,
        mut piece: KernelAddress,
        len: u64,
    ) -> ReadResult<Rc<[KernelAddress]>> {
        let (f, [base, _, vmemmap]) = (&self.fields, self.variables);
        let direct_map = variable(memory, base, FIXED_DIRECT_MAP)?;
        let page_array = variable(memory, vmemmap, FIXED_PAGE_ARRAY)?;
        let page = memory.platform().page;
        let (wanted, mut pages) = (page.count(len) as usize, Vec::new());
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
            let frames = (first..).take(page.count(length) as usize);
            let frames = frames.take(wanted - pages.len());
            pages.extend(frames.map(|frame| direct_map + frame.wrapping_mul(page.bytes())));
            if pages.len() == wanted {
                return Ok(pages.into());
            } else if link & IS_LAST != 0 {
                break;
            }
            piece = piece + u64::from(f.piece.size);
        }
        Err(BAD_LIST)
    }

    /// The `len` bytes at `address` in the address space `mm`, in a piece for each page.
    pub fn pages(
        self,
        memory: &dyn KernelMemory,
        mm: KernelAddress,
        mut address: u64,
        mut len: usize,
    ) -> impl Iterator<Item = ReadResult<Vec<u8>>> {
        std::iter::from_fn(move || {
            let piece = Some(len.min((PAGE - address % PAGE) as usize)).filter(|len| *len > 0)?;
            let place = self.translate(memory, mm, address);
            (address, len) = (address.wrapping_add(piece as u64), len - piece);
            Some(place.and_then(|place| memory.bytes(place, piece)))
        })
    }

    /// Up to `count` 32-bit words at `address` in the address space `mm`, as far as they are in RAM.
    pub fn words(
        &self,
        memory: &dyn KernelMemory,
        mm: KernelAddress,
        address: u64,
        count: usize,
    ) -> Vec<u32> {
        let pages = self.pages(memory, mm, address, count * 4);
        let bytes: Vec<u8> = pages.map_while(Result::ok).flatten().collect();
        let words = bytes.chunks_exact(4);
        words.map(|mut word| word.get_u32_le()).collect()
    }

    fn translate(
        &self,
        memory: &dyn KernelMemory,
        mm: KernelAddress,
        address: u64,
    ) -> ReadResult<KernelAddress> {
        let [base, mask, _] = self.variables;
        let paging = Paging::read(memory, [base, mask])?;
        let table = memory.pointer(mm + self.fields.top_table)?;
        Ok(paging.direct_map + paging.walk(table, address, |at| Ok(memory.pointer(at)?.0))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Field;
    use crate::fake::FakeMemory;

    #[test]
    fn a_process_is_read_where_page_table_entries_are_marked_as_encrypted() {
        const ENCRYPTED: u64 = 1 << 47;
        let memory = FakeMemory::default();
        let pages = [(); 5].map(|()| memory.allocate(PAGE as usize));
        for pair in pages.windows(2) {
            let entry = (pair[1].0 - FakeMemory::BASE) | ENCRYPTED | 1;
            memory.set_pointer(pair[0], KernelAddress(entry));
        }
        let [mm, mask] = [8; 2].map(|size| memory.allocate(size));
        memory.set_pointer(mm, pages[0]);
        memory.set_pointer(mask, KernelAddress(!ENCRYPTED));
        memory.write(pages[4] + 40, &[7]);
        let fields = PageFields::FIELDS
            .paths()
            .map(|path| (path, Field::new(0, 8)));
        let kallsyms = format!("{:x} D physical_mask\n", mask.0);
        let symbols = Symbols::parse(kallsyms.as_bytes(), &SYMBOLS, &[]);
        let processes = ProcessMemory::new(&fields.collect(), &symbols).unwrap();
        assert_eq!(processes.words(&memory, mm, 40, 1), [7]);
    }
}
