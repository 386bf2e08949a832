//! The ways in which a probe can lose a call or an event. Each loss adds to `lost_events`.
//!
//! Under `-v` the probe also logs why, but only the first time for each reason, so that a busy
//! queue cannot flood the log. Without `-v` the verifier removes the logging.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use aya_log_ebpf::debug;

use crate::{hook_counters, with_config};

/// Each function in this file has a reason of its own.
#[derive(Clone, Copy)]
enum Reason {
    NoFreeSlot,
    LongChain,
    LongBatch,
    TooManyOpenCalls,
    FullEventBuffer,
}

const REASONS: u32 = Reason::FullEventBuffer as u32 + 1;

/// Nonzero for each reason that has been logged.
#[map]
static LOGGED_LOSSES: Array<u32> = Array::with_max_entries(REASONS, 0);

/// Notes that `reason` is being logged, and returns whether this is the first time. CPUs that lose a
/// call at the same instant may each get `true`.
#[inline(always)]
fn note_logged(reason: Reason) -> bool {
    let Some(is_logged) = LOGGED_LOSSES.get_ptr_mut(reason as u32) else {
        return false;
    };
    let is_first = unsafe { *is_logged } == 0;
    if is_first {
        unsafe { *is_logged = 1 };
    }
    is_first
}

/// Defines the function `$name(count)`, which counts that many losses and logs `$text`.
///
/// Each reason has a function of its own, as aya-log needs its text as a constant. The function is
/// not inlined, so that it changes neither the registers nor the order of its caller's code.
macro_rules! loss {
    ($name:ident, $reason:expr, $text:literal) => {
        #[inline(never)]
        #[unsafe(no_mangle)]
        pub fn $name(count: u64) {
            hook_counters::add_lost(count);
            // With `config!` here, the compiler gave the loop over a poll's completions one more jump.
            if with_config!(0, "+", logs_losses) == 0 {
                return;
            }
            let is_first = note_logged($reason);
            if is_first {
                debug!((), $text);
            }
        }
    };
}

loss!(
    no_free_slot,
    Reason::NoFreeSlot,
    "a probe lost a call: no slot was free for a new queue"
);
loss!(
    long_chain,
    Reason::LongChain,
    "a probe lost requests: one post had more than 128 of them"
);
loss!(
    long_batch,
    Reason::LongBatch,
    "a probe lost completions: one poll returned more than 64 of them"
);
loss!(
    too_many_open_calls,
    Reason::TooManyOpenCalls,
    "a probe lost a call: its table of calls that have not returned was full"
);
loss!(
    full_event_buffer,
    Reason::FullEventBuffer,
    "a probe lost an event: the buffer of events was full"
);
