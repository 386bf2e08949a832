//! What differs between CPU architectures, and between kernels with different page sizes.
//!
//! Each architecture is one file that fills in an [`Arch`] table. No code outside this folder names
//! an architecture or assumes a page size.

mod page_size;
mod x86_64;

pub use self::page_size::PageSize;
pub use self::x86_64::X86_64;
use crate::KernelAddress;

/// The architecture and the page size of the kernel under study. For a crash dump they may differ
/// from those of the machine that qptrace runs on.
#[derive(Clone, Copy)]
pub struct Platform {
    pub arch: &'static Arch,
    pub page: PageSize,
}

impl Platform {
    /// Whether `address` could point at an object that the kernel has allocated.
    pub fn is_heap_pointer(self, address: KernelAddress) -> bool {
        self.arch.kernel_start <= address.0 && !self.is_in_image(address)
    }

    /// Whether `address` could point into the kernel's image or a module's. This only tells what
    /// kind of pointer a word is. The gate decides what is safe to read.
    pub fn is_in_image(self, address: KernelAddress) -> bool {
        (self.arch.is_in_image)(address)
    }
}

/// All that qptrace knows of one CPU architecture.
pub struct Arch {
    /// The lowest address that a kernel can use, however its page tables are set up.
    pub(crate) kernel_start: u64,
    pub(crate) is_in_image: fn(KernelAddress) -> bool,
    pub(crate) system_calls: SystemCallAbi,
}

/// How the kernel saves a task's registers when the task makes a system call.
pub(crate) struct SystemCallAbi {
    /// The member of `pt_regs` that holds the number of the call.
    pub number: &'static str,
    /// The member of `pt_regs` that holds the call's first argument.
    pub first_argument: &'static str,
    /// The member of `pt_regs` that tells which mode the CPU was in.
    pub mode: &'static str,
    /// Whether a value of `mode` is that of a 64-bit program.
    pub is_user_mode: fn(u64) -> bool,
    /// The size of a task's kernel stack, which is never less than a page.
    pub stack_bytes: u64,
    /// The sizes of the gap that a kernel may leave between `pt_regs` and the top of the stack.
    pub gaps_above_registers: &'static [u64],
    /// The calls that read, write, list, sync or examine the descriptor in their first argument.
    pub calls_on_a_descriptor: &'static [u64],
}
