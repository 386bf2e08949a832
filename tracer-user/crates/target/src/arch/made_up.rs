//! An architecture for tests, which is x86-64 with other names and 64 KiB pages.

use super::{Arch, PageSize, Platform, X86_64};

pub static LARGE_PAGES: Arch = Arch {
    machine: "made_up",
    title: "a made-up architecture",
    elf_machine: 0xfeed,
    page_sizes: &[PageSize::KIB_64],
    ..X86_64
};

/// One platform with small pages, and one with large pages.
pub fn platforms() -> [Platform; 2] {
    [&X86_64, &LARGE_PAGES].map(Arch::with_smallest_pages)
}
