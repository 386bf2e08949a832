//! Sends a rare event to user space.

use aya_ebpf::helpers::generated::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::RingBuf;
use bytemuck::Zeroable;
use tracer_common::RawEvent;

use crate::{config, losses};

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(1 << 20, 0);

#[inline(always)]
pub fn now_ns() -> u64 {
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn event(subject: u64, values: [u64; 3]) -> RawEvent {
    RawEvent {
        hook: config!(hook).into(),
        time_ns: now_ns(),
        subject,
        values,
        ..RawEvent::zeroed()
    }
}

#[inline(always)]
pub fn send(event: &RawEvent) {
    let sent = EVENTS.output::<RawEvent>(event, 0);
    if sent.is_err() {
        losses::full_event_buffer(1);
    }
}
