//! Reports a timeout of the netdev watchdog, with the ring's position at that moment.

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::HashMap;
use aya_ebpf::programs::RawTracePointContext;
use tracer_common::{RingAddresses, TxQueueKey, UNREAD};

use crate::call::traced;
use crate::events::{event, send};
use crate::hook_counters;
use crate::memory::copy;

#[map]
static TX_RINGS: HashMap<TxQueueKey, RingAddresses> = HashMap::with_max_entries(8192, 0);

/// Runs before the driver's handler, which on newer kernels throws the ring away.
#[raw_tracepoint]
fn tx_timeout_tracepoint(context: RawTracePointContext) -> u32 {
    hook_counters::hit();
    let key = TxQueueKey {
        netdev: traced::<0>(context.as_ptr()),
        index: traced::<1>(context.as_ptr()) & 0xffff_ffff,
    };
    let mut head = UNREAD;
    let mut tail = UNREAD;
    if let Some(ring) = unsafe { TX_RINGS.get(key) } {
        let mask = if ring.width == 2 { 0xffff } else { u32::MAX };
        head = (copy::<u32>(ring.head) & mask).into();
        tail = (copy::<u32>(ring.tail) & mask).into();
    }
    send(&event(key.netdev, [key.index, head, tail]));
    0
}
