//! Loads from kernel memory, and the few instructions that Rust cannot ask for.

use core::arch::asm;
use core::intrinsics::{AtomicOrdering, atomic_xadd};
use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated::bpf_probe_read_kernel;
use tracer_common::{CAST_PLACEHOLDER, STANDS_ALONE};

use crate::config;

/// A load-time constant. This takes one instruction, where a constant in a map would take two.
#[inline(always)]
pub fn constant<const PLACEHOLDER: usize>() -> u32 {
    let value: u64;
    unsafe {
        asm!("{0} = {1}", out(reg) value, const PLACEHOLDER, options(nostack, nomem));
        core::hint::assert_unchecked(value <= u32::MAX.into());
    }
    value as u32
}

/// Has the verifier check the calling function once for all its calls. The call may stand anywhere
/// in that function.
#[inline(always)]
pub fn stands_alone(arguments: u64) -> u64 {
    pinned(STANDS_ALONE as u64 + arguments)
}

/// The value at `address`, or zeroes where nothing is mapped.
#[inline(always)]
pub fn copy<T: Copy>(address: u64) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    unsafe {
        bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as _,
        );
        value.assume_init()
    }
}

#[inline(always)]
pub fn field<T: Copy>(base: u64, offset: u32) -> T {
    copy(base + u64::from(offset))
}

/// The `wanted` words among the `SPAN` words at `address`. This is for the data path, where a helper call costs more than all else together.
/// Each direct load still costs about eight instructions, for its guard.
#[inline(always)]
pub fn words<const SPAN: usize, const N: usize>(address: u64, wanted: [usize; N]) -> [u64; N] {
    let cast_type = config!(cast_type);
    if cast_type == 0 {
        core::hint::cold_path();
        let all: [u64; SPAN] = copy(address);
        return wanted.map(|index| all[index]);
    }
    let pointer = cast(address, cast_type);
    wanted.map(|index| unsafe { pointer.add(index).read_volatile() })
}

#[inline(always)]
pub fn word(address: u64) -> u64 {
    words::<1, 1>(address, [0])[0]
}

/// Loads a value directly, with no helper. `cast_type` must not be 0.
#[inline(always)]
pub fn load<T: Copy>(address: u64, cast_type: u32) -> T {
    unsafe { cast(address, cast_type).cast::<T>().read_volatile() }
}

/// Calls `bpf_rdonly_cast`. The verifier removes the call, and guards each load through the result
/// against faults.
#[inline(always)]
pub fn cast(address: u64, cast_type: u32) -> *const u64 {
    let cast: extern "C" fn(u64, u64) -> *const u64 =
        unsafe { core::mem::transmute(CAST_PLACEHOLDER as usize) };
    cast(address, cast_type.into())
}

/// A typed pointer as a plain number, which can be hashed. On a little-endian CPU this takes no
/// instruction.
#[inline(always)]
pub fn as_number(mut pointer: u64) -> u64 {
    unsafe { asm!("{0} = le64 {0}", inout(reg) pointer, options(nostack, nomem)) };
    pointer
}

/// The same value, of which the verifier now knows nothing, so that it merges paths that differ
/// only in a count. The verifier sees through ever more arithmetic, but cannot know where the stack lies.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    unsafe {
        asm!(
            "{stack} = r10", "{stack} = le64 {stack}", "{value} ^= {stack}", "{value} ^= {stack}",
            stack = out(reg) _, value = inout(reg) value, options(nostack, nomem),
        );
    }
    value
}

/// The low 32 bits of a value. This takes one instruction, where the compiler would take two.
#[inline(always)]
pub fn low_half(mut value: u64) -> u64 {
    unsafe {
        asm!("{0} = le32 {0}", inout(reg) value, options(nostack, nomem));
        core::hint::assert_unchecked(value <= u32::MAX.into());
    }
    value
}

/// The same value, hidden from the compiler alone, which would otherwise rewrite a loop's test into one
/// that the verifier cannot follow.
#[inline(always)]
pub fn pinned(mut value: u64) -> u64 {
    unsafe { asm!("/* {0} */", inout(reg) value, options(nostack, nomem)) };
    value
}

/// Adds atomically. The result is left unused on purpose: fetching atomics are newer than our oldest kernel.
#[inline(always)]
pub fn add<T: Copy>(counter: &mut T, amount: T) {
    unsafe { atomic_xadd::<T, T, { AtomicOrdering::Relaxed }>(counter, amount) };
}

/// Tries to take what `claims` guards, and returns whether that worked. Old kernels have no
/// compare-and-swap. Two CPUs that add to `claims` together may both back off, but cannot both read 1.
///
/// That holds only on a CPU which orders an atomic add before later loads, as x86-64 does.
#[inline(always)]
pub fn claim(claims: &mut u32) -> bool {
    add(claims, 1);
    let is_ours = unsafe { (&raw const *claims).read_volatile() } == 1;
    if !is_ours {
        unclaim(claims);
    }
    is_ours
}

#[inline(always)]
pub fn unclaim(claims: &mut u32) {
    add(claims, u32::MAX);
}
