//! The kernel's addresses in a dump: page tables, a cache of frames, and why a frame is missing.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::pages::{FILTERED, Owner, PageArray};
use super::{Container, DAMAGED, Frame, Page};
use crate::paging::{FIVE_LEVEL_START, FOUR_LEVEL_START, PAGE, Paging};
use crate::{KernelAddress, KernelMemory, Platform, ReadError, ReadResult};

/// Where the kernel's image is mapped, KASLR's offset aside.
pub const IMAGE_MAP: u64 = 0xffff_ffff_8000_0000;
/// 16 MiB.
const CACHED_FRAMES: usize = 4096;

pub struct DumpMemory {
    container: Box<dyn Container>,
    frames: RefCell<FxHashMap<u64, ReadResult<Rc<Page>>>>,
    /// Its direct map is a stand-in, which tells it the levels and is taken off again.
    paging: Paging,
    top_table: u64,
    /// It is read without its tables, which lie at the top of RAM, where a truncated dump ends.
    pub direct_map: Range<u64>,
    pub page_array: Option<PageArray>,
    has_met_damage: Cell<bool>,
}

/// The same memory, but it does not look into why a frame is missing. That look reads memory too.
struct Unexplained<'a>(&'a DumpMemory);

impl KernelMemory for Unexplained<'_> {
    fn platform(&self) -> Platform {
        self.0.platform()
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.0.copy(address, into, None)
    }
}

impl DumpMemory {
    /// It shows nothing until it is given page tables.
    pub fn new(container: Box<dyn Container>) -> Self {
        Self {
            container,
            frames: RefCell::default(),
            paging: Paging::new(KernelAddress(FOUR_LEVEL_START), 0),
            top_table: 0,
            direct_map: 0..0,
            page_array: None,
            has_met_damage: Cell::new(false),
        }
    }

    /// `encryption` is the bit that marks a table's entry as encrypted, if any.
    pub fn use_tables(&mut self, top_table: u64, has_five_levels: bool, encryption: u64) {
        let start = match has_five_levels {
            true => FIVE_LEVEL_START,
            false => FOUR_LEVEL_START,
        };
        self.paging = Paging::new(KernelAddress(start), !encryption);
        self.top_table = top_table;
    }

    pub fn is_truncated(&self) -> bool {
        self.container.is_truncated()
    }

    /// Whether a page that was asked for could not be unpacked.
    pub fn has_met_damage(&self) -> bool {
        self.has_met_damage.get()
    }

    fn frame(&self, frame: u64, page_array: Option<&PageArray>) -> ReadResult<Rc<Page>> {
        if let Some(cached) = self.frames.borrow().get(&frame) {
            return cached.clone();
        }
        let mut page = [0; PAGE as usize];
        let found = self.container.read(frame, &mut page).and_then(|found| {
            let owner = || page_array.map(|array| array.owner(&Unexplained(self), frame));
            match found {
                Frame::Stored => Ok(()),
                Frame::Filtered => Err(match owner() {
                    Some(Ok(owner)) => owner.why_filtered(),
                    _ => FILTERED,
                }),
                Frame::FilteredOrZero => match owner() {
                    None | Some(Ok(Owner::Nobody | Owner::Kernel)) => Ok(()),
                    Some(Ok(owner)) => Err(owner.why_filtered()),
                    Some(Err(_)) => Err(FILTERED),
                },
            }
        });
        self.has_met_damage
            .update(|before| before || found == Err(DAMAGED));
        let (found, mut frames) = (found.map(|()| Rc::new(page)), self.frames.borrow_mut());
        if frames.len() == CACHED_FRAMES {
            frames.clear();
        }
        frames.insert(frame, found.clone());
        found
    }

    fn translate(&self, address: u64) -> ReadResult<u64> {
        let (physical, (lowest, _)) = (self.paging.direct_map, self.paging.top());
        if address < lowest {
            return Err(ReadError::NotRam);
        } else if self.direct_map.contains(&address) {
            return Ok(address - self.direct_map.start);
        }
        let entry = |at: KernelAddress| {
            let at = at.0.wrapping_sub(physical.0);
            let table = self.frame(at / PAGE, None)?;
            Ok(u64::from_le_bytes(
                table.as_chunks().0[(at % PAGE / 8) as usize],
            ))
        };
        self.paging.walk(physical + self.top_table, address, entry)
    }

    fn copy(
        &self,
        mut address: KernelAddress,
        mut into: &mut [u8],
        page_array: Option<&PageArray>,
    ) -> ReadResult<()> {
        while !into.is_empty() {
            let page = self.frame(self.translate(address.0)? / PAGE, page_array)?;
            let bytes = &page[(address.0 % PAGE) as usize..];
            let (part, rest) = into.split_at_mut(bytes.len().min(into.len()));
            part.copy_from_slice(&bytes[..part.len()]);
            (address, into) = (address + part.len() as u64, rest);
        }
        Ok(())
    }
}

impl KernelMemory for DumpMemory {
    fn platform(&self) -> Platform {
        Platform {
            arch: &crate::arch::X86_64,
            page: crate::PageSize::KIB_4,
        }
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.copy(address, into, self.page_array.as_ref())
    }
}
