//! Times some of a queue's signaled requests, from their post to the poll that takes them.
//!
//! Reading the clock twice costs as much as all the rest of a probe. So one request is followed at
//! a time, and a random number of posts goes untimed before the next, whatever their rhythm.

use tracer_common::{LATENCY_BUCKETS, Slot, latency_bucket};

use crate::config;
use crate::events::now_ns;
use crate::memory::{add, low_half, opaque, pinned};

/// Fewer posts than this go untimed between two timed requests.
const LONGEST_PAUSE: u64 = 32;

#[inline(always)]
pub fn on_post(slot: &mut Slot, position: u64, signaled: u64) {
    if config!(latency) != 0 && slot.posts.history.recorded >= slot.timing.due_at {
        core::hint::cold_path();
        if signaled != 0 || slot.signal_all != 0 {
            begin(slot, position);
        }
    }
}

#[inline(never)]
#[unsafe(export_name = "begin_timing")]
fn begin(slot: &mut Slot, position: u64) {
    slot.timing.place = low_half(position);
    slot.timing.due_at = u64::MAX;
    let now = now_ns();
    unsafe { (&raw mut slot.timing.posted_ns).write_volatile(now) };
}

/// Ends the timing if the tail has passed the timed request. `position` is the ring's position after
/// a poll that took sends.
#[inline(always)]
pub fn on_poll(slot: &mut Slot, position: u64) {
    if config!(latency) != 0 && slot.timing.posted_ns != 0 {
        core::hint::cold_path();
        // A request at the head is still being posted. The comparison holds wherever the indexes wrap.
        let from_tail = |place: u64| low_half(place.wrapping_sub(position >> 32));
        if from_tail(slot.timing.place) > from_tail(position) {
            finish(slot);
        }
    }
}

#[inline(never)]
#[unsafe(export_name = "finish_timing")]
fn finish(slot: &mut Slot) {
    let timing = &mut slot.timing;
    let posted_ns = unsafe { (&raw const timing.posted_ns).read_volatile() };
    // Another CPU's poll may have come first.
    if posted_ns == 0 {
        return;
    }
    unsafe { (&raw mut timing.posted_ns).write_volatile(0) };
    let now = now_ns();
    let ns = now.saturating_sub(posted_ns);
    add(&mut timing.sum_ns, ns);
    timing.max_ns = timing.max_ns.max(ns);
    let bucket = opaque(latency_bucket(ns));
    let bucket = if pinned(bucket) < LATENCY_BUCKETS as u64 {
        bucket
    } else {
        LATENCY_BUCKETS as u64 - 1
    };
    add(
        unsafe { timing.buckets.get_unchecked_mut(bucket as usize) },
        1,
    );
    let pause = tracer_common::place(now, 0, LONGEST_PAUSE.ilog2());
    unsafe { (&raw mut timing.due_at).write_volatile(slot.posts.history.recorded + pause) };
}

/// Stops timing a request that was refused or has failed, as its time would say nothing.
#[inline(always)]
pub fn abandon(slot: &mut Slot) {
    slot.timing.posted_ns = 0;
    slot.timing.due_at = 0;
}
