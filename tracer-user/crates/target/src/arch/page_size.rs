//! The size of a kernel's pages, and the arithmetic that goes with it.

/// The size of the kernel's pages: its `PAGE_SIZE`. An adapter's own pages have another size, which
/// each driver knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageSize {
    shift: u8,
}

impl PageSize {
    pub const KIB_4: Self = Self { shift: 12 };
    pub const KIB_16: Self = Self { shift: 14 };
    pub const KIB_64: Self = Self { shift: 16 };
    /// Every page begins and ends at a multiple of this size, so it is a safe step for reading.
    pub const SMALLEST: Self = Self::KIB_4;

    /// `None` unless `bytes` is 4, 16 or 64 KiB.
    pub fn from_bytes(bytes: u64) -> Option<Self> {
        [Self::KIB_4, Self::KIB_16, Self::KIB_64]
            .into_iter()
            .find(|size| size.bytes() == bytes)
    }

    pub const fn bytes(self) -> u64 {
        1 << self.shift
    }

    /// The kernel's `PAGE_SHIFT`.
    pub const fn shift(self) -> u32 {
        self.shift as u32
    }

    /// The number of the page that holds `address`, counted from address zero.
    pub const fn index(self, address: u64) -> u64 {
        address >> self.shift
    }

    /// How far into its page `address` lies.
    pub const fn offset(self, address: u64) -> u64 {
        address & (self.bytes() - 1)
    }

    /// The first address of the page that holds `address`.
    pub const fn start(self, address: u64) -> u64 {
        address - self.offset(address)
    }

    /// The number of bytes from `address` to the end of its page.
    pub const fn rest(self, address: u64) -> u64 {
        self.bytes() - self.offset(address)
    }

    /// The number of pages that `len` bytes fill, if they begin at the start of a page.
    pub const fn count(self, len: u64) -> u64 {
        len.div_ceil(self.bytes())
    }
}
