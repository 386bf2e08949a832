//! A hooked call's arguments and result, as either kind of probe sees them.

use core::arch::asm;
use core::ffi::c_void;

use aya_ebpf::bindings::pt_regs;
use aya_ebpf::macros::{kprobe, map};
use aya_ebpf::maps::{Array, HashMap};
use aya_ebpf::programs::ProbeContext;

use crate::memory::{as_number, claim, unclaim};
use crate::{arch, config, losses};

pub type Arguments = [u64; 3];

/// Calls that have not returned yet, by stack pointer. A pid would not do: calls nest, and a
/// softirq borrows the pid of whatever it interrupts.
#[map]
static OPEN_CALLS: HashMap<u64, Arguments> = HashMap::with_max_entries(4096, 0);

/// The usual place for an open call, at a tenth of the cost. A call goes to `OPEN_CALLS` only if its
/// cell is in use.
#[map]
static CALL_CELLS: Array<Cell> = Array::with_max_entries(1 << CELL_BITS, 0);

const CELL_BITS: u32 = 10;

#[repr(C)]
struct Cell {
    stack: u64,
    arguments: Arguments,
    claims: u32,
    padding: [u32; 7],
}

#[inline(always)]
fn cell(stack: u64) -> Option<&'static mut Cell> {
    let place = tracer_common::place(stack, 0, CELL_BITS) as u32;
    unsafe { Some(&mut *CALL_CELLS.get_ptr_mut(place)?) }
}

#[inline(always)]
pub fn kprobe_arguments(registers: *mut pt_regs) -> Arguments {
    let registers = unsafe { &*registers };
    [
        arch::argument::<0>(registers),
        arch::argument::<1>(registers),
        arch::argument::<2>(registers),
    ]
}

/// The `INDEX`th word that fentry and fexit are given, still typed if it is a pointer. This
/// is written in assembly, since the verifier wants the offset in the load itself.
#[inline(always)]
pub fn traced<const INDEX: usize>(context: *mut c_void) -> u64 {
    let value;
    unsafe {
        asm!("{0} = *(u64 *)({1} + {2})", lateout(reg) value, in(reg) context, const INDEX * 8, options(nostack, readonly));
    }
    value
}

#[inline(always)]
pub fn traced_argument<const INDEX: usize>(context: *mut c_void) -> u64 {
    as_number(traced::<INDEX>(context))
}

#[inline(always)]
pub fn traced_result(context: *mut c_void) -> i32 {
    if config!(arguments) == 4 {
        traced::<4>(context) as i32
    } else {
        traced::<3>(context) as i32
    }
}

/// Keeps a call's arguments for the probe on its return.
#[inline(always)]
pub fn remember(registers: *mut pt_regs, arguments: &Arguments) {
    let stack = arch::stack_on_entry(unsafe { &*registers });
    if let Some(cell) = cell(stack) {
        // A cell that has this stack already was left by a call whose return was missed.
        let is_ours = cell.stack == stack || claim(&mut cell.claims);
        if is_ours {
            cell.stack = stack;
            cell.arguments = *arguments;
            return;
        }
    }
    let inserted = OPEN_CALLS.insert(stack, arguments, 0);
    if inserted.is_err() {
        losses::too_many_open_calls(1);
    }
}

/// The arguments that were remembered on entry, and the call's result. `None` for a call that began
/// before the probe was attached.
#[inline(always)]
pub fn recall(registers: *mut pt_regs) -> Option<(Arguments, i32)> {
    let registers = unsafe { &*registers };
    let stack = arch::stack_before_return(registers);
    if let Some(cell) = cell(stack).filter(|cell| cell.stack == stack) {
        let arguments = unsafe { (&raw const cell.arguments).read_volatile() };
        unsafe { (&raw mut cell.stack).write_volatile(0) };
        unclaim(&mut cell.claims);
        return Some((arguments, arch::result(registers) as i32));
    }
    let arguments = *unsafe { OPEN_CALLS.get(stack) }?;
    let _ = OPEN_CALLS.remove(stack);
    Some((arguments, arch::result(registers) as i32))
}

/// The entry half of every kretprobe that needs the call's arguments.
#[kprobe]
fn remember_kprobe(context: ProbeContext) -> u32 {
    remember(context.regs, &kprobe_arguments(context.regs));
    0
}
