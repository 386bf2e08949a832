//! Reads the kernel's addresses in a dump: it walks the page tables, caches frames, and says why a
//! frame is missing.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::pages::{FILTERED, Owner, PageArray};
use super::{Container, DAMAGED, Frame};
use crate::arch::Root;
use crate::{KernelAddress, KernelMemory, Platform, ReadError, ReadResult};

const CACHED_BYTES: u64 = 16 << 20;

pub struct DumpMemory {
    container: Box<dyn Container>,
    platform: Platform,
    frames: RefCell<FxHashMap<u64, ReadResult<Rc<[u8]>>>>,
    root: Option<Root>,
    /// The direct map is read without its page tables. Those lie at the top of RAM, which a
    /// truncated dump lacks. The range starts at the address that shows physical address zero.
    pub direct_map: Range<u64>,
    pub page_array: Option<PageArray>,
    has_met_damage: Cell<bool>,
}

/// The same memory, except that it does not look into why a frame is missing. That look itself reads
/// memory, through this type.
struct Unexplained<'a>(&'a DumpMemory);

impl KernelMemory for Unexplained<'_> {
    fn platform(&self) -> Platform {
        self.0.platform
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.0.copy(address, into, None)
    }
}

impl DumpMemory {
    /// The memory shows nothing until it is given page tables.
    pub fn new(container: Box<dyn Container>) -> Self {
        Self {
            platform: container.platform(),
            container,
            frames: RefCell::default(),
            root: None,
            direct_map: 0..0,
            page_array: None,
            has_met_damage: Cell::new(false),
        }
    }

    pub fn use_tables(&mut self, root: Root) {
        self.root = Some(root);
    }

    pub fn is_truncated(&self) -> bool {
        self.container.is_truncated()
    }

    /// Whether a page that was asked for could not be unpacked.
    pub fn has_met_damage(&self) -> bool {
        self.has_met_damage.get()
    }

    /// The frame's bytes, through the cache. With `page_array`, an error says why they are missing.
    fn frame(&self, frame: u64, page_array: Option<&PageArray>) -> ReadResult<Rc<[u8]>> {
        if let Some(cached) = self.frames.borrow().get(&frame) {
            return cached.clone();
        }
        let found = self.read_frame(frame, page_array);
        if matches!(found, Err(error) if error == DAMAGED) {
            self.has_met_damage.set(true);
        }
        let mut frames = self.frames.borrow_mut();
        if frames.len() as u64 == self.platform.page.count(CACHED_BYTES) {
            frames.clear();
        }
        frames.insert(frame, found.clone());
        found
    }

    fn read_frame(&self, frame: u64, page_array: Option<&PageArray>) -> ReadResult<Rc<[u8]>> {
        let mut page = vec![0; self.platform.page.bytes() as usize];
        let owner = || page_array.map(|array| array.owner(&Unexplained(self), frame));
        match self.container.read(frame, &mut page)? {
            Frame::Stored => Ok(page.into()),
            Frame::Filtered => match owner() {
                Some(Ok(owner)) => Err(owner.why_filtered()),
                _ => Err(FILTERED),
            },
            Frame::FilteredOrZero => match owner() {
                None | Some(Ok(Owner::Nobody | Owner::Kernel)) => Ok(page.into()),
                Some(Ok(owner)) => Err(owner.why_filtered()),
                Some(Err(_)) => Err(FILTERED),
            },
        }
    }

    /// The physical address that `address` is mapped to.
    fn translate(&self, address: u64) -> ReadResult<u64> {
        let Root { top_table, tables } = self.root.ok_or(ReadError::Unmapped)?;
        if address < tables.kernel_start {
            return Err(ReadError::NotRam);
        }
        if self.direct_map.contains(&address) {
            return Ok(address - self.direct_map.start);
        }
        let page = self.platform.page;
        tables.walk(address, |table, offset| {
            let physical = table.unwrap_or(top_table).wrapping_add(offset);
            let frame = self.frame(page.index(physical), None)?;
            let (entries, _) = frame.as_chunks();
            Ok(u64::from_le_bytes(
                entries[page.offset(physical) as usize / 8],
            ))
        })
    }

    fn copy(
        &self,
        mut address: KernelAddress,
        mut into: &mut [u8],
        page_array: Option<&PageArray>,
    ) -> ReadResult<()> {
        let page = self.platform.page;
        while !into.is_empty() {
            let frame = self.frame(page.index(self.translate(address.0)?), page_array)?;
            let bytes = &frame[page.offset(address.0) as usize..];
            let (part, rest) = into.split_at_mut(bytes.len().min(into.len()));
            part.copy_from_slice(&bytes[..part.len()]);
            address = address + part.len() as u64;
            into = rest;
        }
        Ok(())
    }
}

impl KernelMemory for DumpMemory {
    fn platform(&self) -> Platform {
        self.platform
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.copy(address, into, self.page_array.as_ref())
    }
}
