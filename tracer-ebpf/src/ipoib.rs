//! IPoIB's own send and poll functions. Their requests are counted where they reach the verbs
//! driver; the hits here show which path the interface takes, and that the interface still polls.

use aya_ebpf::macros::{fentry, kprobe};
use aya_ebpf::programs::{FEntryContext, ProbeContext};

use crate::hook_counters;

#[kprobe]
fn hit_kprobe(_: ProbeContext) -> u32 {
    hook_counters::pass_turn();
    hook_counters::hit();
    0
}

#[fentry]
fn hit_fentry(_: FEntryContext) -> u32 {
    hook_counters::hit();
    0
}
