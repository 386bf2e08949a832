//! Hits per hook, and what the probes had to drop.

use aya_ebpf::bindings::bpf_func_id::BPF_FUNC_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use tracer_common::{CpuCounters, HookCounters};

use crate::memory::{add, pinned};
use crate::{MAPPED, placeholder, with_config};

/// A row for each CPU. A per-CPU map would do, but cannot be mapped. The loader makes the rows
/// one element, and puts the address of the hook's first counters where the map's would be.
#[map]
static HOOK_COUNTERS: Array<CpuCounters> = Array::with_max_entries(1, MAPPED);

#[inline(always)]
fn counters() -> &'static mut HookCounters {
    // Typed so, its result needs no widening.
    let cpu: extern "C" fn() -> u64 =
        unsafe { core::mem::transmute(BPF_FUNC_get_smp_processor_id as usize) };
    let row = with_config!(cpu(), "&", cpu_mask);
    let counters = pinned(&raw const HOOK_COUNTERS as u64) + row * size_of::<CpuCounters>() as u64;
    unsafe { &mut *(counters as *mut HookCounters) }
}

/// The hook's counters, unless it is the turn of its other kind of probe.
#[inline(always)]
pub fn own() -> Option<&'static mut HookCounters> {
    let counters = counters();
    (counters.turn == placeholder!(turn) as u64).then_some(counters)
}

/// If the turn changed after one probe of a call and before the other, both would count it, or
/// neither. So the kprobe changes it: on entry it runs before fentry, and on return after fexit.
#[inline(always)]
pub fn pass_turn() {
    let counters = counters();
    counters.turn = counters.next_turn;
}

/// Counts the call, and tells whether this program is the one to count it.
#[inline(always)]
pub fn hit() -> bool {
    // No program interrupts itself, so a plain add is enough.
    own().map(|counters| counters.hits += 1).is_some()
}

#[inline(always)]
pub fn lose(events: u64) {
    add(&mut counters().lost, events);
}
