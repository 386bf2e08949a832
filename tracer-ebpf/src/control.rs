//! The control path: a QP's birth, changes and death, and what devices report.

use aya_ebpf::macros::kprobe;
use aya_ebpf::programs::ProbeContext;
use tracer_common::{ABSENT, DESTROYED, RESET, UNREAD};

use crate::call::kprobe_arguments;
use crate::events::{event, send};
use crate::memory::{copy, field};
use crate::{arch, config, hook_counters, slots};

const ATTR_STATE: u64 = 1;
const ATTR_PATH: u64 = 1 << 7;
const STATE_RESET: u32 = 0;

/// Only the kernel's QPs get slots. A job may make thousands of QPs at once, and no probe sees their
/// traffic.
#[inline(always)]
fn is_kernel_qp(qp: u64) -> bool {
    field::<u64>(qp, config!(qp.uobject)) == 0
}

/// Runs on `rdma_restrack_add`. A new QP must not inherit the slot of an old QP that had its address.
#[kprobe]
fn qp_created_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [entry, ..] = kprobe_arguments(context.regs);
    let qp = entry - u64::from(config!(qp.restrack_entry));
    if let Some(slot) = slots::find(qp) {
        slots::unlink(slot, qp);
    }
    0
}

/// The slot stays linked, since the QP's last completions may be polled while it is destroyed.
#[kprobe]
fn qp_destroyed_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [qp, ..] = kprobe_arguments(context.regs);
    if is_kernel_qp(qp)
        && let Some(slot) = slots::find_or_take(qp)
    {
        slots::end(slot, qp, DESTROYED);
    }
    0
}

/// A reset zeroes the ring, so counting goes on in a fresh slot.
#[kprobe]
fn qp_modified_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [qp, attributes, mask] = kprobe_arguments(context.regs);
    if mask & ATTR_PATH != 0 {
        let number: u32 = field(qp, config!(qp.qp_num));
        let mut event = event(qp, [UNREAD, number.into(), 0]);
        // The driver passes the path on to the adapter, and may keep no copy.
        if config!(argument_offset) != ABSENT {
            event.names = field(attributes, config!(argument_offset));
        }
        send(&event);
    }
    if mask & ATTR_STATE == 0 || !is_kernel_qp(qp) {
        return 0;
    }
    let state: u32 = copy(attributes);
    if state == STATE_RESET
        && let Some(slot) = slots::find_or_take(qp)
    {
        slots::end(slot, qp, RESET);
        slots::unlink(slot, qp);
    }
    send(&event(qp, [state.into(), 0, 0]));
    0
}

/// Runs on a drain, and on a driver's handler of asynchronous events. The hook's role tells which
/// arguments have meaning.
#[kprobe]
fn queue_event_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [member, second, third] = kprobe_arguments(context.regs);
    let fifth = arch::argument::<4>(unsafe { &*context.regs });
    let queue = member - u64::from(config!(argument_offset));
    send(&event(queue, [second & 0xffff_ffff, third, fifth]));
    0
}

/// Runs on `ib_dispatch_event`, whose `ib_event` holds the device, the port and the event.
#[kprobe]
fn device_event_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [ib_event, ..] = kprobe_arguments(context.regs);
    let [device, port, code] = copy::<[u64; 3]>(ib_event);
    send(&event(device, [code & 0xffff_ffff, port & 0xff, 0]));
    0
}
