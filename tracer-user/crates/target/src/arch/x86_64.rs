//! x86-64.

use super::{Arch, SystemCallAbi};

/// The kernel's half of the address space starts here with five levels of page tables.
const FIVE_LEVEL_START: u64 = 0xff00_0000_0000_0000;
/// The kernel's image is mapped from here, apart from KASLR's offset. Its modules follow.
const IMAGE_MAP: u64 = 0xffff_ffff_8000_0000;
/// The code segment of a 64-bit program.
const USER_CODE_SEGMENT: u64 = 0x33;

pub static X86_64: Arch = Arch {
    kernel_start: FIVE_LEVEL_START,
    is_in_image: |address| address.0 >= IMAGE_MAP,
    system_calls: SystemCallAbi {
        number: "pt_regs.orig_ax",
        first_argument: "pt_regs.di",
        mode: "pt_regs.cs",
        is_user_mode: |segment| segment & 0xffff == USER_CODE_SEGMENT,
        stack_bytes: 16 << 10,
        // A kernel that is built for FRED leaves 16 bytes.
        gaps_above_registers: &[0, 16],
        calls_on_a_descriptor: &[
            0,   // read
            1,   // write
            5,   // fstat
            16,  // ioctl
            17,  // pread64
            18,  // pwrite64
            19,  // readv
            20,  // writev
            74,  // fsync
            75,  // fdatasync
            77,  // ftruncate
            138, // fstatfs
            217, // getdents64
            277, // sync_file_range
            285, // fallocate
            295, // preadv
            296, // pwritev
            306, // syncfs
            327, // preadv2
            328, // pwritev2
        ],
    },
};
