//! Reads the system call that a sleeping task is in, from the registers on its kernel stack.

use crate::btf::Btf;
use crate::{Field, KernelAddress, KernelMemory, Layout, Platform};

const REGISTERS: &str = "pt_regs";

/// The places of the registers that a task saves when it enters the kernel.
#[derive(Clone, Copy)]
pub struct SavedRegisters {
    platform: Platform,
    /// The size of `pt_regs`.
    size: u64,
    number: Field,
    first_argument: Field,
    mode: Field,
}

impl SavedRegisters {
    /// The struct and the members that [`Self::resolve`] needs.
    pub fn paths(platform: Platform) -> [&'static str; 4] {
        let abi = &platform.arch.system_calls;
        [REGISTERS, abi.number, abi.first_argument, abi.mode]
    }

    /// `None` if the kernel's types do not describe the registers.
    pub fn new(vmlinux: &Btf, platform: Platform) -> Option<Self> {
        let layout = vmlinux.layout(Self::paths(platform).into_iter(), false);
        Self::resolve(&layout, platform)
    }

    pub fn resolve(layout: &Layout, platform: Platform) -> Option<Self> {
        let abi = &platform.arch.system_calls;
        Some(Self {
            platform,
            size: layout.get(REGISTERS)?.size.into(),
            number: layout.get(abi.number)?,
            first_argument: layout.get(abi.first_argument)?,
            mode: layout.get(abi.mode)?,
        })
    }

    /// The file descriptor that a task's system call works on. `stack` is the value of the task's
    /// `task_struct.stack`. `None` if the call takes no descriptor, or the stack cannot be read.
    pub fn descriptor_in_use(
        &self,
        memory: &dyn KernelMemory,
        stack: KernelAddress,
    ) -> Option<u64> {
        let abi = &self.platform.arch.system_calls;
        let top = stack + abi.stack_bytes.max(self.platform.page.bytes());
        for gap in abi.gaps_above_registers {
            let registers = KernelAddress(top.0.wrapping_sub(gap + self.size));
            let fields = [self.number, self.first_argument, self.mode];
            let Ok([number, descriptor, mode]) = memory.fields(registers, fields) else {
                continue;
            };
            if (abi.is_user_mode)(mode) {
                let is_on_a_descriptor = abi.calls_on_a_descriptor.contains(&number);
                return is_on_a_descriptor.then_some(descriptor);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PageSize;
    use crate::fake::FakeMemory;

    const FSYNC: u64 = 74;
    const NANOSLEEP: u64 = 35;

    /// The descriptor that is found for a task in call `number`, with 7 as its first argument.
    fn descriptor(page: PageSize, stack_bytes: usize, gap: u64, number: u64) -> Option<u64> {
        let memory = FakeMemory::with_page_size(page);
        let paths = SavedRegisters::paths(memory.platform());
        let fields = [(0, 168), (120, 8), (112, 8), (136, 8)];
        let fields = fields.map(|(offset, size)| Field::new(offset, size));
        let layout = paths.into_iter().zip(fields).collect();
        let saved = SavedRegisters::resolve(&layout, memory.platform()).unwrap();

        let stack = memory.allocate(stack_bytes);
        let registers = stack + (stack_bytes as u64 - gap - saved.size);
        memory.set(registers, saved.number, number);
        memory.set(registers, saved.first_argument, 7);
        memory.set(registers, saved.mode, 0x33);
        saved.descriptor_in_use(&memory, stack)
    }

    #[test]
    fn the_descriptor_is_found_below_either_gap_and_on_a_stack_of_one_large_page() {
        assert_eq!(descriptor(PageSize::KIB_4, 16 << 10, 0, FSYNC), Some(7));
        assert_eq!(descriptor(PageSize::KIB_4, 16 << 10, 16, FSYNC), Some(7));
        assert_eq!(descriptor(PageSize::KIB_64, 64 << 10, 0, FSYNC), Some(7));
    }

    #[test]
    fn a_call_that_takes_no_descriptor_has_none() {
        assert_eq!(descriptor(PageSize::KIB_4, 16 << 10, 0, NANOSLEEP), None);
    }
}
