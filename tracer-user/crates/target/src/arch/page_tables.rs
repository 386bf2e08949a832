//! Walks page tables, the kernel's and a process's alike.

use super::Platform;
use crate::{ReadError, ReadResult};

/// An entry has 8 bytes.
const ENTRY_SHIFT: u32 = 3;

/// The shape of a kernel's page tables. Each table fills at most one page.
#[derive(Clone, Copy)]
pub struct PageTables {
    pub platform: Platform,
    /// How many bits of an address the tables translate.
    pub address_bits: u32,
    /// The lowest address that is the kernel's, and not a process's.
    pub kernel_start: u64,
    /// The bits of an entry that hold a physical address. A bit that marks a page as encrypted is
    /// not among them.
    pub frame_mask: u64,
}

impl PageTables {
    /// Whether an entry leads to anything, at whichever level it is.
    pub fn is_present(&self, entry: u64) -> bool {
        entry & self.platform.arch.memory.present_bit != 0
    }

    /// The physical address that `address` is mapped to.
    ///
    /// `read_entry` is given the physical address of a table, or `None` for the top table, and the
    /// offset of an entry in that table.
    pub fn walk(
        &self,
        address: u64,
        read_entry: impl Fn(Option<u64>, u64) -> ReadResult<u64>,
    ) -> ReadResult<u64> {
        let Platform { arch, page } = self.platform;
        let bits_per_level = page.shift() - ENTRY_SHIFT;
        let levels = (self.address_bits - page.shift()).div_ceil(bits_per_level);
        let address = low_bits(address, self.address_bits);
        let mut table = None;
        for level in (0..levels).rev() {
            let shift = page.shift() + level * bits_per_level;
            let index = low_bits(address >> shift, bits_per_level);
            let entry = read_entry(table, index << ENTRY_SHIFT)?;
            if !self.is_present(entry) {
                break;
            }
            let frame = page.start(entry & self.frame_mask);
            if level == 0 || (arch.memory.is_huge_page)(entry, shift) {
                return Ok(frame - low_bits(frame, shift) + low_bits(address, shift));
            }
            table = Some(frame);
        }
        Err(ReadError::Unmapped)
    }
}

fn low_bits(value: u64, count: u32) -> u64 {
    value & ((1 << count) - 1)
}
