//! Puts into a copy of a program what only the running kernel and its drivers can tell.

use std::os::fd::RawFd;

use aya_obj::generated::{
    BPF_ALU, BPF_ALU64, BPF_CALL, BPF_JMP, BPF_PSEUDO_KFUNC_CALL, BPF_PSEUDO_MAP_FD,
    BPF_PSEUDO_MAP_VALUE, bpf_insn,
};
use tracer_common::{CAST_PLACEHOLDER, CONSTANT_PLACEHOLDER, Config};

const CLASS: u32 = 7;
const MOVE: u32 = 0xb0;
const LOAD_64_BITS: u32 = 0x18;

/// Replaces each operand that stands for a member of [`Config`] with that member's value.
pub fn fill_constants(code: &mut [bpf_insn], config: &Config) {
    let constants: &[i32] = bytemuck::cast_slice(std::slice::from_ref(config));
    let constant = |placeholder: i32| {
        let offset = usize::try_from(placeholder.checked_sub(CONSTANT_PLACEHOLDER)?).ok()?;
        constants.get(offset / size_of::<i32>()).copied()
    };
    for instruction in code {
        let opcode = u32::from(instruction.code);
        if matches!(opcode & CLASS, BPF_ALU64 | BPF_JMP)
            && let Some(constant) = constant(instruction.imm)
        {
            instruction.imm = constant;
            // The 32-bit move does not extend the sign.
            if opcode == BPF_ALU64 | MOVE {
                instruction.code = (BPF_ALU | MOVE) as u8;
            }
        }
    }
}

/// Turns each placeholder call into a call of `bpf_rdonly_cast`, whose BTF id is `function`.
pub fn fill_casts(code: &mut [bpf_insn], function: u32) {
    for instruction in code {
        if u32::from(instruction.code) == BPF_JMP | BPF_CALL && instruction.imm == CAST_PLACEHOLDER
        {
            instruction.set_src_reg(BPF_PSEUDO_KFUNC_CALL as u8);
            instruction.imm = function.cast_signed();
        }
    }
}

/// Turns each load of `map` into a load of the address `offset` bytes into the map's only element.
pub fn point_into(code: &mut [bpf_insn], map: RawFd, offset: u32) {
    for index in 1..code.len() {
        let load = &mut code[index - 1];
        if u32::from(load.code) == LOAD_64_BITS
            && u32::from(load.src_reg()) == BPF_PSEUDO_MAP_FD
            && load.imm == map
        {
            load.set_src_reg(BPF_PSEUDO_MAP_VALUE as u8);
            code[index].imm = offset.cast_signed();
        }
    }
}
