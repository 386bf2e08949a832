//! Counts the completions that a verbs driver's `poll_cq` returns, per QP.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{fexit, kretprobe};
use aya_ebpf::programs::{FExitContext, RetProbeContext};
use tracer_common::{EITHER_SIDE, RECV_SIDE, SEND_SIDE, STATUSES, Slot};

use crate::call::{self, traced_argument, traced_result};
use crate::memory::{add, copy, opaque, pinned, stands_alone, words};
use crate::{hook_counters, losses, slots, timing, with_config};

/// A longer batch is counted up to here, and the rest as lost events. `losses` states this number.
const MAX_BATCH: i64 = 64;

// `ib_wc` and `ib_qp` have begun like this in every kernel and vendor tree.
const WC_STATUS: u64 = 8;
const WC_RECV_BIT: u64 = 32 + 7;
const WC_FLUSHED: u32 = 5;
const QP_SEND_CQ: u64 = 16;
/// No completion has this status and opcode.
const LIKE_NONE: u64 = u64::MAX;

/// Neighbouring completions of one QP, which take one lookup together.
struct Run {
    cq: u64,
    qp: u64,
    /// The low half counts the successes. The bits from `WC_RECV_BIT` up count the receives among them.
    sum: u64,
    /// The status and opcode of the latest completions, which are not in `sum` yet.
    alike: u64,
    /// How many completions were left in the batch at the first of the latest completions.
    alike_from: u64,
}

impl Run {
    /// Takes a completion that differs from the one before it.
    #[inline(never)]
    #[unsafe(export_name = "take_different")]
    fn take_different(&mut self, qp: u64, status_and_opcode: u64, left: u64, status_address: u64) {
        self.add_alike(left);
        self.alike = status_and_opcode;
        self.alike_from = left;
        if qp != self.qp {
            self.count();
            self.sum = opaque(0);
            self.qp = qp;
        }
        if status_and_opcode as u32 != 0 {
            pinned(count_error(qp, self.cq, status_address));
            self.alike = opaque(LIKE_NONE);
        }
    }

    /// Adds the latest completions to `sum`, if they were successes. `left` remain in the batch.
    #[inline(always)]
    fn add_alike(&mut self, left: u64) {
        if self.alike as u32 == 0 {
            self.sum += (1 + (self.alike & 1 << WC_RECV_BIT)) * (self.alike_from - left);
        }
    }

    #[inline(always)]
    fn count(&self) {
        if self.sum != 0 {
            pinned(count_run(self.qp, self.sum));
        }
    }
}

#[inline(always)]
fn on_poll_return(cq: u64, completions: u64, polled: i32) {
    // The count is signed, and tested against constants only, so that old verifiers see the loop end.
    let mut left = pinned(polled as u64) as i64;
    let is_our_turn = hook_counters::hit();
    if !is_our_turn || left <= 0 {
        return;
    }
    if left > MAX_BATCH {
        losses::long_batch((left - MAX_BATCH) as u64);
        left = MAX_BATCH;
    }
    let mut status_address = completions + WC_STATUS;
    // In most batches all completions are like the first, and the loop then calls nothing.
    let [first, qp] = words::<3, 2>(status_address, [0, 2]);
    let mut run = Run {
        cq,
        qp,
        sum: opaque(0),
        alike: opaque(if first as u32 == 0 { first } else { LIKE_NONE }),
        alike_from: opaque(left as u64),
    };
    // These are copies of the run's members, so that they stay in registers.
    let mut usual = [run.alike, run.qp];
    while left > 0 {
        let [status_and_opcode, qp] = words::<3, 2>(status_address, [0, 2]);
        if status_and_opcode != usual[0] || qp != usual[1] {
            core::hint::cold_path();
            run.take_different(qp, status_and_opcode, opaque(left as u64), status_address);
            usual = [run.alike, run.qp];
        }
        status_address = with_config!(status_address, "+", qp.wc_size);
        left = pinned(left as u64 - 1) as i64;
    }
    run.add_alike(0);
    run.count();
}

#[inline(never)]
#[unsafe(no_mangle)]
fn count_run(qp: u64, sum: u64) -> u64 {
    if let Some(slot) = slots::for_counting(qp) {
        count_successes(slot, qp, sum);
    }
    stands_alone(2)
}

#[inline(always)]
fn count_successes(slot: &mut Slot, qp: u64, sum: u64) {
    let received = sum >> WC_RECV_BIT;
    let sent = (sum & 0xffff_ffff) - received;
    add(&mut slot.polls.received, received);
    if sent != 0 {
        add(&mut slot.polls.sent, sent);
        let position = slots::position(qp);
        timing::on_poll(slot, position);
        slots::record(&mut slot.polls.history, position, sent as u32);
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
fn count_error(qp: u64, cq: u64, status_address: u64) -> u64 {
    if let Some(slot) = slots::for_counting(qp) {
        count_failed_completion(slot, qp, cq, status_address);
    }
    stands_alone(3)
}

/// A failed completion's opcode is stale, so only the CQ can tell its side.
#[inline(always)]
fn count_failed_completion(slot: &mut Slot, qp: u64, cq: u64, status_address: u64) {
    let [status, _, vendor_err] = copy::<[u32; 3]>(status_address);
    let [send_cq, recv_cq] = copy::<[u64; 2]>(qp + QP_SEND_CQ);
    let side = if send_cq == recv_cq {
        EITHER_SIDE
    } else if cq == send_cq {
        SEND_SIDE
    } else {
        RECV_SIDE
    };
    timing::abandon(slot);
    let polls = &mut slot.polls;
    let column = opaque(status.min(STATUSES as u32 - 1).into()) as usize % STATUSES;
    add(&mut polls.errors[side][column], 1);
    add(&mut polls.failed, 1);
    if status != WC_FLUSHED && polls.first_status == 0 {
        polls.first_vendor_err = vendor_err;
        polls.first_side = side as u32;
        unsafe { (&raw mut polls.first_status).write_volatile(status) };
    }
    // Flushes would push out the polls that led up to the fault.
    if status != WC_FLUSHED && side != RECV_SIDE {
        slots::record(&mut polls.history, slots::position(qp), 1);
    }
}

#[kretprobe]
fn poll_kretprobe(context: RetProbeContext) -> u32 {
    if let Some(([cq, _, completions], polled)) = call::recall(context.regs) {
        on_poll_return(cq, completions, polled);
    }
    hook_counters::pass_turn();
    0
}

#[fexit]
fn poll_fexit(context: FExitContext) -> u32 {
    let context = context.as_ptr();
    let cq = traced_argument::<0>(context);
    let completions = traced_argument::<2>(context);
    on_poll_return(cq, completions, traced_result(context));
    0
}
