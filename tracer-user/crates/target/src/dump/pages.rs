//! What a frame was used for, which tells why makedumpfile left the frame out and how to keep it.

use anyhow::Result;

use super::notes::Vmcoreinfo;
use crate::{Field, KernelAddress, KernelMemory, ReadError, ReadResult};

const USER: ReadError = ReadError::NotInDump(
    "the dump leaves out the pages of processes; dump level 23 (makedumpfile -d 23) keeps them",
);
const CACHE: ReadError = ReadError::NotInDump(
    "the dump leaves out the page cache and shared memory; dump level 17 (makedumpfile -d 17) \
     keeps them",
);
/// makedumpfile 1.7.6 takes the second page of a compound page of Linux 7.3 for a process's.
const KERNEL: ReadError = ReadError::NotInDump(
    "the dump leaves out some of the kernel's own memory, as makedumpfile does when it is older \
     than the kernel; update it, or use dump level 23 (makedumpfile -d 23)",
);
const FREE: ReadError = ReadError::NotInDump(
    "the dump leaves out free pages; dump level 15 (makedumpfile -d 15) keeps them",
);
pub const FILTERED: ReadError = ReadError::NotInDump(
    "the page was filtered out of the dump; dump level 1 (makedumpfile -d 1) keeps it",
);

/// What a frame was used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Process,
    Cache,
    Kernel,
    /// The frame was free, or is a single page of the kernel's, which looks the same.
    Nobody,
}

impl Owner {
    /// Why a dump lacks such a frame, and how to keep it.
    pub fn why_filtered(self) -> ReadError {
        match self {
            Self::Process => USER,
            Self::Cache => CACHE,
            Self::Kernel => KERNEL,
            Self::Nobody => FREE,
        }
    }
}

/// The kernel's `struct page` for each frame.
pub struct PageArray {
    start: KernelAddress,
    /// `None` if VMCOREINFO does not describe the struct in a way that is known here.
    layout: Option<PageLayout>,
}

struct PageLayout {
    size: u64,
    /// `flags`, `mapping`, and the link from a compound page's later pages to its first.
    fields: [Field; 3],
    on_lru: u64,
    /// Linux 6.10 and later have such a mark.
    slab_mark: Option<SlabMark>,
}

/// A page is a slab if the top byte of this member has this value.
struct SlabMark {
    field: Field,
    top_byte: u64,
}

impl PageLayout {
    fn new(info: &Vmcoreinfo) -> Result<Self> {
        let field = |name| info.field(name, 8);
        // Linux 7.1 renamed this member.
        let link = field("page.compound_head").or_else(|_| field("page.compound_info"))?;
        let kind = info.field("page._mapcount", 4).ok();
        let slab = info.number("PAGE_SLAB_MAPCOUNT_VALUE").ok();
        Ok(Self {
            slab_mark: kind.zip(slab).map(|(field, value)| SlabMark {
                field,
                top_byte: value >> 24 & 0xff,
            }),
            size: info.size("page")?,
            fields: [field("page.flags")?, field("page.mapping")?, link],
            on_lru: 1 << (info.number("PG_lru")? % 64),
        })
    }
}

impl PageArray {
    pub fn new(start: KernelAddress, info: &Vmcoreinfo) -> Self {
        let layout = PageLayout::new(info).ok();
        Self { start, layout }
    }

    pub fn owner(&self, memory: &dyn KernelMemory, frame: u64) -> ReadResult<Owner> {
        let layout = self.layout.as_ref().ok_or(FILTERED)?;
        let page = self.start + frame.wrapping_mul(layout.size);
        let [.., link] = memory.fields(page, layout.fields)?;
        let is_later_page = link & 1 != 0;
        let head = if is_later_page {
            head_of(page, link)
        } else {
            page
        };
        let [flags, mapping, _] = memory.fields(head, layout.fields)?;
        // A slab keeps other things in the place of `mapping`.
        let is_slab = match &layout.slab_mark {
            Some(mark) => memory.field(head, mark.field)? >> 24 == mark.top_byte,
            None => false,
        };
        Ok(if is_slab || (is_later_page && mapping == 0) {
            Owner::Kernel
        } else if mapping == 0 {
            Owner::Nobody
        } else if mapping & 1 == 0 && flags & layout.on_lru != 0 {
            Owner::Cache
        } else {
            Owner::Process
        })
    }
}

/// The first `struct page` of the compound page that `page` is a later part of.
///
/// Apart from its lowest bit, `link` is that address. Since Linux 7.1 it may instead be a mask that
/// gives the address. VMCOREINFO does not say which. A mask has all its high bits set, and no address in the
/// array has.
fn head_of(page: KernelAddress, link: u64) -> KernelAddress {
    let value = link & !1;
    let is_mask = value >> 32 == u64::from(u32::MAX);
    if is_mask {
        KernelAddress(page.0 & value)
    } else {
        KernelAddress(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fake::FakeMemory;

    /// Of a later page of a process's compound page, of a slab and of the kernel's, and of a free
    /// page. Each has 8 frames. `link` is given the first `struct page`.
    fn owners(name: &str, link: fn(u64) -> u64) -> [ReadResult<Owner>; 4] {
        let memory = FakeMemory::default();
        let start = memory.allocate(4096);
        for (frame, mapping, kind) in [(8, 0x1001, 0u32), (16, 0x2001, 0xf5 << 24), (24, 0, 0)] {
            let head = start + frame * 64;
            memory.set_pointer(head + 24, KernelAddress(mapping));
            memory.write(head + 48, &kind.to_le_bytes());
            memory.set_pointer(head + 5 * 64 + 8, KernelAddress(link(head.0) | 1));
        }
        let info = format!(
            "SIZE(page)=64\nOFFSET(page.flags)=0\nOFFSET(page.mapping)=24\n\
             OFFSET(page.{name})=8\nOFFSET(page._mapcount)=48\nNUMBER(PG_lru)=5\n\
             NUMBER(PAGE_SLAB_MAPCOUNT_VALUE)=-184549376\n"
        );
        let array = PageArray::new(start, &Vmcoreinfo::parse(info.as_bytes()));
        [13, 21, 29, 3].map(|frame| array.owner(&memory, frame))
    }

    #[test]
    fn a_later_page_has_the_owner_of_its_first_by_either_name_and_either_kind_of_link() {
        let expected = [Owner::Process, Owner::Kernel, Owner::Kernel, Owner::Nobody].map(Ok);
        assert_eq!(owners("compound_head", |head| head), expected);
        assert_eq!(owners("compound_info", |head| head), expected);
        assert_eq!(owners("compound_info", |_| !(8 * 64 - 1)), expected);
    }

    /// An ELF dump's frame that has no owner is taken for zeros.
    #[test]
    fn with_an_unknown_struct_no_frame_is_said_to_have_no_owner() {
        assert_eq!(owners("renamed_again", |head| head), [Err(FILTERED); 4]);
    }
}
