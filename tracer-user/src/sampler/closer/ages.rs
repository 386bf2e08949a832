//! How long each queue's outstanding work has waited, as far as the kernel's own dates tell. A
//! live run needs none of this, since it can wait and look again.

use std::cell::LazyCell;

use crate::rdma::block::BlockQueues;
use crate::rdma::netdev::TxQueue;
use crate::sampler::queue::Queue;
use crate::sampler::{Pass, Sampler};
use crate::target::layout::offsets;
use crate::trace::{BootTime, Dating, Record};

offsets! {
    struct SendFields in "vmlinux" {
        last_send: "netdev_queue.trans_start",
        sending_cpu: "netdev_queue.xmit_lock_owner",
    }
}

const NO_CPU: u64 = u32::MAX as u64;

impl Sampler {
    /// Follows a pass.
    pub fn date_outstanding(&self, pass: &Pass, records: &mut Vec<Record>) {
        let (vmlinux, symbols) = (&pass.readers.layouts.vmlinux, &pass.readers.symbols);
        let sends = SendFields::resolve(&vmlinux.layout(SendFields::FIELDS.paths(), false)).ok();
        let block = LazyCell::new(|| BlockQueues::list(pass.memory, vmlinux, symbols));
        for queue in self.table.queues.values() {
            let Ok(ring) = &queue.ring else { continue };
            let sample = ring.sample();
            let dated = match queue.source.tx_queue() {
                _ if !sample.awaits_progress() || queue.info.user => None,
                Some(tx_queue) => last_send(pass, sends, tx_queue).zip(Some(Dating::LastSend)),
                None => oldest_request(pass, block.as_ref(), queue, sample.signaled)
                    .zip(Some(Dating::BlockRequest)),
            };
            records.extend(dated.map(|(since, by)| Record::Outstanding {
                t: pass.t,
                id: queue.id,
                since,
                by,
            }));
        }
    }
}

/// All that is outstanding was sent by then.
fn last_send(pass: &Pass, fields: Option<SendFields>, queue: TxQueue) -> Option<BootTime> {
    let wanted = [fields?.last_send, fields?.sending_cpu];
    let [jiffies, cpu] = pass.memory.fields(queue.address, wanted).ok()?;
    // A send is dated only after it is posted.
    (cpu == NO_CPU && jiffies != 0).then(|| pass.jiffies.boot_time(jiffies as u32))
}

/// Each request has one signaled send, and sends complete in order. So those that are outstanding
/// are the newest requests', and an older request may only be waiting for its target.
fn oldest_request(
    pass: &Pass,
    block: Option<&BlockQueues>,
    queue: &Queue,
    signaled: Option<u32>,
) -> Option<BootTime> {
    let context = pass.core()?.qp_context(pass.memory, queue.source.qp()?)?;
    let issued = block?.issued(pass.memory, context).ok()?.into_iter();
    let mut issued: Vec<_> = issued.map(|at| pass.jiffies.boot_time(at)).collect();
    issued.sort_unstable();
    let oldest = issued.len().saturating_sub(signaled? as usize);
    issued.get(oldest).copied()
}
