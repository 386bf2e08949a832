//! Counts each hook's hits and losses, and tells which of a hook's two kinds of probe counts.

use aya_ebpf::bindings::bpf_func_id::BPF_FUNC_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_common::{CpuCounters, HookCounters};

use crate::memory::{add, pinned};
use crate::{MAPPED, placeholder, with_config};

/// The array has a row for each CPU. A per-CPU map would do, but cannot be mapped. The loader makes the rows
/// one element, and puts the address of the hook's first counters where the map's would be.
#[map]
static HOOK_COUNTERS: Array<CpuCounters> = Array::with_max_entries(1, MAPPED);

#[inline(always)]
fn counters() -> &'static mut HookCounters {
    // With this type, the helper's result needs no widening.
    let cpu: extern "C" fn() -> u64 =
        unsafe { core::mem::transmute(BPF_FUNC_get_smp_processor_id as usize) };
    let row = with_config!(cpu(), "&", cpu_mask);
    let counters = pinned(&raw const HOOK_COUNTERS as u64) + row * size_of::<CpuCounters>() as u64;
    unsafe { &mut *(counters as *mut HookCounters) }
}

/// The hook's counters, unless it is the turn of the hook's other kind of probe.
#[inline(always)]
pub fn in_turn() -> Option<&'static mut HookCounters> {
    let counters = counters();
    (counters.turn == placeholder!(turn) as u64).then_some(counters)
}

/// Takes up the turn that user space has offered. If the turn changed between the two probes of one
/// call, both would count the call, or neither. So only a kprobe calls this: on entry it runs before fentry, and on return after fexit.
#[inline(always)]
pub fn pass_turn() {
    let counters = counters();
    counters.turn = counters.next_turn;
}

/// Counts the call, and tells whether this program is the one to count it.
#[inline(always)]
pub fn hit() -> bool {
    let Some(counters) = in_turn() else {
        return false;
    };
    // No program interrupts itself, so a plain add is enough.
    counters.hits += 1;
    true
}

/// Only `losses` calls this, so that each loss has a reason.
#[inline(always)]
pub fn add_lost(events: u64) {
    add(&mut counters().lost, events);
}
