//! Tells the verifier which of a program's functions it may check once. Otherwise the verifier
//! checks them at each call, and so again for each turn of the loop over a poll's completions.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use aya_obj::generated::{BPF_CALL, BPF_JMP, BPF_PSEUDO_CALL, bpf_insn};
use tracer_common::STANDS_ALONE;

use super::syscall;

const NAMES: &[u8] = b"\0long\0qptrace\0a\0b\0c\0";
const INT: u32 = 1 << 24;
const FUNCTION: u32 = 12 << 24;
const PROTOTYPE: u32 = 13 << 24;
const GLOBAL: u32 = 1;

/// These BTF types are `long`, `static long qptrace()`, `long qptrace(long a, long b)` and
/// `long qptrace(long a, long b, long c)`. Each function follows its prototype.
#[rustfmt::skip]
const TYPES: [u32; 32] = [
    1, INT, 8, 64,
    0, PROTOTYPE, 1,
    6, FUNCTION, 2,
    0, PROTOTYPE | 2, 1, 14, 1, 16, 1,
    6, FUNCTION | GLOBAL, 4,
    0, PROTOTYPE | 3, 1, 14, 1, 16, 1, 18, 1,
    6, FUNCTION | GLOBAL, 6,
];
// The ids of the three functions in `TYPES`.
const ORDINARY: u32 = 3;
const ALONE_WITH_TWO: u32 = 5;
const ALONE_WITH_THREE: u32 = 7;

pub struct Functions {
    pub(super) btf: OwnedFd,
    /// Each function's first instruction, and its type.
    pub(super) starts: Vec<[u32; 2]>,
}

/// The type of a function that stands alone, if this is the instruction that says so.
fn declared_type(instruction: &bpf_insn) -> Option<u32> {
    match instruction.imm.wrapping_sub(STANDS_ALONE) {
        2 => Some(ALONE_WITH_TWO),
        3 => Some(ALONE_WITH_THREE),
        _ => None,
    }
}

fn btf_of_types() -> Vec<u8> {
    let types_len = size_of_val(&TYPES) as u32;
    let header = [0x1_eb9f, 24, 0, types_len, types_len, NAMES.len() as u32];
    [
        bytemuck::cast_slice(&header),
        bytemuck::cast_slice(&TYPES),
        NAMES,
    ]
    .concat()
}

impl Functions {
    /// `None` if no function stands alone, or the kernel knows of no such thing.
    pub fn describe(code: &[bpf_insn]) -> Option<Self> {
        code.iter().find_map(declared_type)?;
        let calls = (1u32..).zip(code).filter(|(_, instruction)| {
            u32::from(instruction.code) == BPF_JMP | BPF_CALL
                && u32::from(instruction.src_reg()) == BPF_PSEUDO_CALL
        });
        let callees = calls.map(|(next, call)| next.wrapping_add_signed(call.imm));
        let starts: BTreeSet<_> = callees.chain([0]).collect();
        let ends = starts.iter().copied().skip(1).chain([code.len() as u32]);
        let typed = |(&start, end): (&u32, u32)| {
            let body = code.get(start as usize..end as usize)?;
            Some([
                start,
                body.iter().find_map(declared_type).unwrap_or(ORDINARY),
            ])
        };
        Some(Self {
            starts: starts.iter().zip(ends).map(typed).collect::<Option<_>>()?,
            btf: syscall::load_btf(&btf_of_types()).ok()?,
        })
    }
}
