//! Where a kprobe finds a call's arguments, result and stack pointer on x86-64.

use aya_ebpf::bindings::pt_regs;

/// The call's argument number `INDEX`, counted from 0, on entry to the function.
#[inline(always)]
pub fn argument<const INDEX: usize>(registers: &pt_regs) -> u64 {
    const { assert!(INDEX < 6, "later arguments are on the stack") };
    match INDEX {
        0 => registers.rdi,
        1 => registers.rsi,
        2 => registers.rdx,
        3 => registers.rcx,
        4 => registers.r8,
        _ => registers.r9,
    }
}

/// The call's result, on return from the function.
#[inline(always)]
pub fn result(registers: &pt_regs) -> u64 {
    registers.rax
}

/// The stack pointer on entry to the function.
#[inline(always)]
pub fn stack_on_entry(registers: &pt_regs) -> u64 {
    registers.rsp
}

/// What [`stack_on_entry`] was, given the registers on return from the function.
#[inline(always)]
pub fn stack_before_return(registers: &pt_regs) -> u64 {
    // The return has popped the return address.
    registers.rsp - 8
}
