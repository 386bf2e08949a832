//! Recognizes `mlx5_frag_buf_ctrl`, which heads every ring. Its numbers repeat each other, so it is
//! the landmark that the other mlx5 structs are found by.

use std::ops::Range;

use qptrace_target::{Field, KernelAddress, KernelMemory, PageSize, ReadResult};

use crate::rdma::discovery::object::{Object, only, words};
use crate::rdma::discovery::{Found, pinned};

/// The struct that the list of a ring's pages has for each page.
pub const FRAGMENT: &str = "mlx5_buf_list";
/// That struct holds the page's address and its DMA address, and in newer trees more.
const FRAGMENT_SIZES: Range<u32> = 16..64;

/// The size of an `mlx5_frag_buf_ctrl`.
pub const SIZE: u32 = 24;
/// The log of the size of a send ring's blocks, and of most CQ and EQ entries.
pub const LOG_BLOCK: u8 = 6;
const MAX_LOG_ENTRIES: u8 = 23;

// Offsets in an `mlx5_frag_buf_ctrl`.
const MASK: u32 = 8;
const FRAGMENT_MASK: u32 = 12;
const FIRST: u32 = 14;
const LOG_ENTRIES: u32 = 16;
const LOG_STRIDE: u32 = 17;
const LOG_PER_FRAGMENT: u32 = 18;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub fragments: KernelAddress,
    pub entries: u32,
    pub log_stride: u8,
    /// Each fragment is one of the kernel's pages.
    page: PageSize,
}

/// The ring that is described at `at`, if one is.
pub fn geometry(object: &Object, at: u32) -> Option<Geometry> {
    let fragments = object.pointer(at)?;
    let [log_entries, log_stride, log_per_fragment] =
        [LOG_ENTRIES, LOG_STRIDE, LOG_PER_FRAGMENT].map(|member| object.u8(at + member));
    let page = object.platform().page;
    let log_page = page.shift() as u8;
    let fits = log_entries <= MAX_LOG_ENTRIES
        && (4..=log_page).contains(&log_stride)
        && log_per_fragment == log_page - log_stride
        && object.u32(at + MASK) == (1 << log_entries) - 1
        && object.u16(at + FRAGMENT_MASK) == (1 << log_per_fragment) - 1;
    fits.then(|| Geometry {
        fragments,
        entries: 1 << log_entries,
        log_stride,
        page,
    })
}

/// Whether a ring is described at `at`, and its pages right after it, as in a CQ or an EQ.
pub fn is_with_pages(object: &Object, at: u32) -> bool {
    geometry(object, at).is_some_and(|ring| object.word(at + SIZE) == ring.fragments)
}

impl Geometry {
    /// Where an entry ends, in a ring that has its pages to itself.
    pub fn end_of(
        &self,
        memory: &dyn KernelMemory,
        fragment: Field,
        index: u32,
    ) -> ReadResult<KernelAddress> {
        let start = u64::from(index % self.entries) << self.log_stride;
        let page =
            memory.pointer(self.fragments + self.page.index(start) * u64::from(fragment.size))?;
        Ok(page + (self.page.offset(start) + (1 << self.log_stride)))
    }

    /// The size of an element of the list of pages, which is where the second page is described.
    /// `None` for a ring of one page.
    fn fragment_size(&self, memory: &dyn KernelMemory) -> Option<u32> {
        if u64::from(self.entries) << self.log_stride <= self.page.bytes() {
            return None;
        }
        let list = Object::read(memory, self.fragments, FRAGMENT_SIZES.end + 16);
        let is_aligned = |at| self.page.offset(list.word(at).0) == 0;
        words(FRAGMENT_SIZES).find(|&at| {
            list.is_pointer(at) && is_aligned(at) && !list.is_pointer(at + 8) && is_aligned(at + 8)
        })
    }
}

/// The members that finding these rings has proved.
pub fn members(memory: &dyn KernelMemory, rings: impl IntoIterator<Item = Geometry>) -> Found {
    let sizes = rings
        .into_iter()
        .filter_map(|ring| ring.fragment_size(memory));
    Ok(vec![
        pinned(FRAGMENT, 0, only("the list of a ring's pages", sizes)?),
        pinned("mlx5_frag_buf_ctrl.frags", 0, 8),
        pinned("mlx5_frag_buf_ctrl.sz_m1", MASK, 4),
        pinned("mlx5_frag_buf_ctrl.strides_offset", FIRST, 2),
        pinned("mlx5_frag_buf_ctrl.log_stride", LOG_STRIDE, 1),
        pinned("mlx5_frag_buf_ctrl.log_frag_strides", LOG_PER_FRAGMENT, 1),
    ])
}

#[cfg(test)]
mod tests {
    use qptrace_target::fake::FakeMemory;

    use super::*;

    /// The words after the first two hold pointers that happen to be aligned like pages.
    fn discovered_size(page: PageSize, size: u64, pages: u32) -> Option<u32> {
        let memory = FakeMemory::with_page_size(page);
        let fragments = memory.allocate(1024);
        for at in (0..size * 4).step_by(8) {
            let is_dma_address = at % size == 8;
            let word = if is_dma_address {
                KernelAddress(at * page.bytes())
            } else {
                memory.allocate(page.bytes() as usize)
            };
            memory.set_pointer(fragments + at, word);
        }
        let control = memory.allocate(SIZE as usize);
        let log_per_fragment = page.shift() - u32::from(LOG_BLOCK);
        let entries = pages << log_per_fragment;
        memory.set_pointer(control, fragments);
        for (offset, width, value) in [
            (MASK, 4, entries - 1),
            (FRAGMENT_MASK, 2, (1 << log_per_fragment) - 1),
            (LOG_ENTRIES, 1, entries.ilog2()),
            (LOG_STRIDE, 1, LOG_BLOCK.into()),
            (LOG_PER_FRAGMENT, 1, log_per_fragment),
        ] {
            memory.set(control, Field::new(offset, width), value.into());
        }
        let ring = geometry(&Object::read(&memory, control, SIZE), 0).unwrap();
        Some(members(&memory, [ring]).ok()?[0].field.size)
    }

    #[test]
    fn a_list_of_two_pages_or_more_shows_the_size_of_its_elements() {
        for page in [PageSize::KIB_4, PageSize::KIB_64] {
            for size in [16, 24, 32] {
                assert_eq!(discovered_size(page, size, 2), Some(size as u32));
                assert_eq!(discovered_size(page, size, 1), None);
            }
        }
    }
}
