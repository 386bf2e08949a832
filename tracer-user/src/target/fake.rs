//! Kernel memory made of test bytes.

use std::cell::{Cell, RefCell};

use super::{Field, KernelAddress, KernelMemory, ReadError, ReadResult};

#[derive(Default)]
pub struct FakeMemory {
    bytes: RefCell<Vec<u8>>,
    pub reads: Cell<usize>,
}

impl FakeMemory {
    pub const BASE: u64 = 0xffff_8880_0000_0000;

    /// Zeroed, and aligned as the kernel's allocator would align it.
    pub fn allocate(&self, size: usize) -> KernelAddress {
        let mut bytes = self.bytes.borrow_mut();
        let alignment = if size.is_multiple_of(4096) { 4096 } else { 64 };
        let start = bytes.len().next_multiple_of(alignment);
        bytes.resize(start + size, 0);
        KernelAddress(Self::BASE + start as u64)
    }

    pub fn write(&self, address: KernelAddress, data: &[u8]) {
        let start = (address.0 - Self::BASE) as usize;
        self.bytes.borrow_mut()[start..start + data.len()].copy_from_slice(data);
    }

    pub fn set(&self, base: KernelAddress, field: Field, value: u64) {
        self.write(base + field, &value.to_le_bytes()[..field.width()]);
    }

    pub fn set_pointer(&self, address: KernelAddress, to: KernelAddress) {
        self.write(address, &to.0.to_le_bytes());
    }
}

impl KernelMemory for FakeMemory {
    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.reads.set(self.reads.get() + 1);
        let bytes = self.bytes.borrow();
        let start = address.0.wrapping_sub(Self::BASE) as usize;
        let found = bytes.get(start..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(found.ok_or(ReadError::Unmapped)?);
        Ok(())
    }
}
