//! Finds the queues on a CQ whose overrun the kernel has logged. Memory alone cannot show an
//! overrun, since a CQ may be exactly full and still be well.

use qptrace_target::KernelAddress;
use qptrace_trace::{AsyncEvent, Event, Record};

use crate::rdma::CompletionQueue;
use crate::rdma::ib_core::Qp;
use crate::sampler::Pass;
use crate::sampler::kernel_log::Overrun;
use crate::sampler::table::QueueTable;

pub fn record(
    pass: &Pass,
    mut overruns: Vec<Overrun>,
    table: &mut QueueTable,
    records: &mut Vec<Record>,
) {
    for device in pass.devices() {
        if overruns.is_empty() {
            return;
        }
        let pci_address = pass.bus_address(device);
        let is_of_device = |overrun: &mut Overrun| {
            overrun.device == device.name || pci_address.as_ref() == Some(&overrun.device)
        };
        let of_device: Vec<_> = overruns.extract_if(.., is_of_device).collect();
        if of_device.is_empty() {
            continue;
        }
        for queue in table.open_queues() {
            if let Some(qp) = queue.source.qp()
                && qp.identity.device == device.address
                && let Some(overrun) = overrun_of_qp(pass, qp, &of_device)
            {
                records.push(Record::Event {
                    t: overrun.t.min(pass.t),
                    event: Box::new(Event::QueueAsync {
                        queue: queue.id,
                        event: AsyncEvent::CqOverrun,
                        fatal: true,
                    }),
                });
            }
        }
    }
}

fn overrun_of_qp<'a>(pass: &Pass, qp: &Qp, overruns: &'a [Overrun]) -> Option<&'a Overrun> {
    let mut cqs = [qp.send_cq, qp.recv_cq].into_iter();
    cqs.find_map(|cq| overrun_of_cq(pass, qp, cq, overruns))
}

fn overrun_of_cq<'a>(
    pass: &Pass,
    qp: &Qp,
    address: KernelAddress,
    overruns: &'a [Overrun],
) -> Option<&'a Overrun> {
    let driver = pass.driver_at(qp.identity.device)?;
    let cq = driver
        .open_cq(pass.memory, address.non_null()?, qp)
        .ok()??;
    let number = cq.notification(pass.memory).ok()?.cqn?;
    let overrun = overruns.iter().rfind(|overrun| overrun.cqn == number)?;
    // An old message may be about an earlier CQ with this number.
    if overrun.is_old && !is_full(pass, &*cq, address)? {
        return None;
    }
    Some(overrun)
}

fn is_full(pass: &Pass, cq: &dyn CompletionQueue, address: KernelAddress) -> Option<bool> {
    let consumer_index = cq.consumer_index(pass.memory).ok()?;
    let waiting = cq.waiting(pass.memory, consumer_index).ok()?;
    let capacity = pass.core()?.cq_capacity(pass.memory, address)?;
    Some(waiting.len() as u64 >= capacity.max(1))
}
