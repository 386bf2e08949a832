//! Counts a verbs driver's `post_send`, per QP.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{fentry, fexit, kprobe, kretprobe};
use aya_ebpf::programs::{FEntryContext, FExitContext, ProbeContext, RetProbeContext};
use tracer_common::Slot;

use crate::call::{self, traced_argument, traced_result};
use crate::memory::{add, cast, copy, low_half, opaque};
use crate::{config, hook_counters, losses, slots, timing};

/// A longer chain is counted up to here, and the rest as one lost event. `losses` states this number.
const MAX_CHAIN: u32 = 128;

const ENOMEM: u64 = 12;
const EINVAL: u64 = 22;
const SIGNALED_BIT: u32 = 1;

/// How `ib_send_wr` has begun in every kernel and vendor tree.
#[repr(C)]
#[derive(Clone, Copy)]
struct SendWr {
    next: u64,
    id_and_list: [u64; 2],
    num_sge: u32,
    opcode: u32,
    flags: u32,
}

struct Request {
    next: u64,
    num_sge: u64,
    signaled: u64,
}

#[inline(always)]
fn request(address: u64) -> Request {
    let (next, num_sge, flags) = match config!(cast_type) {
        0 => {
            core::hint::cold_path();
            let wr: SendWr = copy(address);
            (wr.next, wr.num_sge, wr.flags)
        }
        cast_type => unsafe {
            let wr = cast(address, cast_type).cast::<SendWr>();
            (
                (&raw const (*wr).next).read_volatile(),
                (&raw const (*wr).num_sge).read_volatile(),
                (&raw const (*wr).flags).read_volatile(),
            )
        },
    };
    Request {
        next,
        num_sge: num_sge.into(),
        signaled: u64::from(flags) >> SIGNALED_BIT & 1,
    }
}

struct Chain {
    requests: u64,
    signaled: u64,
    /// The bitwise or of every request's `num_sge`, which is no less than the largest of them.
    sge_bound: u64,
}

/// Walks a chain of requests. The result is a [`Chain`], packed into the one register that a function
/// can return.
#[inline(never)]
#[unsafe(no_mangle)]
fn walk(mut next: u64) -> u64 {
    let mut packed = opaque(0);
    for _ in 0..MAX_CHAIN {
        let request = request(next);
        packed = (packed + 1 + (request.signaled << 16)) | request.num_sge << 32;
        next = request.next;
        if next == 0 {
            return packed;
        }
    }
    losses::long_chain(1);
    packed
}

#[inline(always)]
fn on_post(qp: u64, first: u64) {
    let is_our_turn = hook_counters::hit();
    // Soft-RoCE's user queues ring the kernel through this function, with no request.
    if !is_our_turn || first == 0 {
        return;
    }
    let Some(slot) = slots::for_counting(qp) else {
        return;
    };
    let position = slots::position(qp);
    // The driver may recycle the requests before it returns, so they are read now.
    let request = request(first);
    if request.next != 0 {
        core::hint::cold_path();
        count_chain(slot, position, first);
        return;
    }
    let single = Chain {
        requests: 1,
        signaled: request.signaled,
        sge_bound: request.num_sge,
    };
    count_post(slot, position, first, &single);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn count_chain(slot: &mut Slot, position: u64, first: u64) {
    let packed = walk(first);
    let chain = Chain {
        requests: packed & 0xffff,
        signaled: packed >> 16 & 0xffff,
        sge_bound: packed >> 32,
    };
    count_post(slot, position, first, &chain);
}

#[inline(always)]
fn count_post(slot: &mut Slot, position: u64, first: u64, chain: &Chain) {
    add(&mut slot.posts.offered, chain.requests);
    add(&mut slot.posts.offered_signaled, chain.signaled);
    let outstanding = low_half(position.wrapping_sub(position >> 32));
    if config!(exact_errors) == 0
        && (outstanding + chain.requests > slot.capacity.into()
            || chain.sge_bound > slot.max_sge.into())
    {
        infer_refusal(slot, first, outstanding);
    } else {
        timing::on_post(slot, position, chain.signaled);
    }
    slots::record(&mut slot.posts.history, position, chain.requests as u32);
}

/// Makes the driver's own two checks, in the driver's order, to find the request that will be refused.
#[inline(never)]
#[unsafe(no_mangle)]
fn infer_refusal(slot: &mut Slot, mut next: u64, outstanding: u64) {
    let mut room = u64::from(slot.capacity).saturating_sub(outstanding);
    let mut errno = 0;
    for _ in 0..MAX_CHAIN {
        let request = request(next);
        if request.num_sge > slot.max_sge.into() {
            errno = EINVAL;
        } else if room == 0 {
            errno = ENOMEM;
        }
        if errno != 0 || request.next == 0 {
            break;
        }
        next = request.next;
        room = opaque(room - 1);
    }
    if errno != 0 {
        count_failure(slot, next, opaque(errno));
    }
}

/// Counts a failed post. `refused` is the first request that was not accepted, or 0.
#[inline(never)]
#[unsafe(no_mangle)]
fn count_failure(slot: &mut Slot, refused: u64, errno: u64) {
    if config!(latency) != 0 && slot.timing.place == low_half(slots::position(slot.key)) {
        timing::abandon(slot);
    }
    let posts = &mut slot.posts;
    if refused != 0 {
        let chain = walk(refused);
        add(&mut posts.refused, chain & 0xffff);
        add(&mut posts.refused_signaled, chain >> 16 & 0xffff);
    }
    add(&mut posts.failed_calls, 1);
    for entry in &mut posts.errnos {
        if entry.errno == 0 || entry.errno == errno {
            entry.errno = errno;
            add(&mut entry.calls, 1);
            return;
        }
    }
}

/// Refused requests still belong to the caller, so they can be read after the call.
#[inline(always)]
fn on_post_return(qp: u64, bad_wr: u64, result: i32) {
    if result != 0
        && hook_counters::in_turn().is_some()
        && let Some(slot) = slots::for_counting(qp)
    {
        count_failure(slot, copy(bad_wr), result.unsigned_abs().into());
    }
}

#[kprobe]
fn post_kprobe(context: ProbeContext) -> u32 {
    let [qp, first, _] = call::kprobe_arguments(context.regs);
    hook_counters::pass_turn();
    on_post(qp, first);
    0
}

#[fentry]
fn post_fentry(context: FEntryContext) -> u32 {
    let context = context.as_ptr();
    on_post(traced_argument::<0>(context), traced_argument::<1>(context));
    0
}

#[kretprobe]
fn post_kretprobe(context: RetProbeContext) -> u32 {
    if let Some(([qp, _, bad_wr], result)) = call::recall(context.regs) {
        on_post_return(qp, bad_wr, result);
    }
    0
}

#[fexit]
fn post_fexit(context: FExitContext) -> u32 {
    let context = context.as_ptr();
    let result = traced_result(context);
    if result != 0 {
        // The verifier allows no direct load of an argument that points at a pointer.
        let bad_wr = copy(context as u64 + 2 * 8);
        on_post_return(traced_argument::<0>(context), bad_wr, result);
    }
    0
}
