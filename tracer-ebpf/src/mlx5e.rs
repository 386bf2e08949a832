//! mlx5's netdev send queues, which enhanced IPoIB uses in place of verbs.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{fentry, kprobe};
use aya_ebpf::programs::{FEntryContext, ProbeContext};
use tracer_common::RESET;

use crate::call::{kprobe_arguments, traced_argument};
use crate::memory::add;
use crate::{config, hook_counters, slots};

#[inline(always)]
fn on_transmit(queue: u64) {
    let is_our_turn = hook_counters::hit();
    if !is_our_turn {
        return;
    }
    if let Some(slot) = slots::for_counting(queue) {
        add(&mut slot.posts.offered, 1);
        slots::record(&mut slot.posts.history, slots::netdev_position(queue), 1);
    }
}

/// Runs on every NAPI poll, so a queue with nothing outstanding is left at once.
#[inline(always)]
fn on_poll(cq: u64) {
    let is_our_turn = hook_counters::hit();
    if !is_our_turn {
        return;
    }
    let queue = cq - u64::from(config!(argument_offset));
    let position = slots::netdev_position(queue);
    if position & 0xffff_ffff != position >> 32
        && let Some(slot) = slots::for_counting(queue)
    {
        slots::record(&mut slot.polls.history, position, 0);
    }
}

#[kprobe]
fn transmit_kprobe(context: ProbeContext) -> u32 {
    hook_counters::pass_turn();
    on_transmit(kprobe_arguments(context.regs)[0]);
    0
}

#[fentry]
fn transmit_fentry(context: FEntryContext) -> u32 {
    on_transmit(traced_argument::<0>(context.as_ptr()));
    0
}

#[kprobe]
fn tx_poll_kprobe(context: ProbeContext) -> u32 {
    hook_counters::pass_turn();
    on_poll(kprobe_arguments(context.regs)[0]);
    0
}

#[fentry]
fn tx_poll_fentry(context: FEntryContext) -> u32 {
    on_poll(traced_argument::<0>(context.as_ptr()));
    0
}

/// A reopened interface's queue often gets the address of the old queue, and must not get the old slot.
#[kprobe]
fn tx_reset_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [queue, ..] = kprobe_arguments(context.regs);
    if let Some(slot) = slots::find(queue) {
        slots::end(slot, queue, RESET);
        slots::unlink(slot, queue);
    }
    0
}
