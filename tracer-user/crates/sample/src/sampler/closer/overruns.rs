//! The queues on a CQ of which the kernel's log tells an overrun. Memory alone does not: a CQ may
//! be exactly full, and well.

use qptrace_target::KernelAddress;
use qptrace_trace::{AsyncEvent, Event, Record};

use crate::rdma::ib_core::Qp;
use crate::sampler::past::Overrun;
use crate::sampler::{Pass, Sampler};

pub fn record(sampler: &mut Sampler, pass: &Pass, records: &mut Vec<Record>) {
    let mut overruns = sampler.past.take_overruns();
    for device in pass
        .devices()
        .iter()
        .take_while(|_| !overruns.is_empty())
        .collect::<Vec<_>>()
    {
        let names = [Some(device.name.clone()), pass.bus_address(device)];
        let own = overruns.extract_if(.., |overrun| {
            names.iter().flatten().any(|name| *name == overrun.device)
        });
        let own: Vec<_> = own.collect();
        for queue in sampler.open_queues().take_while(|_| !own.is_empty()) {
            let qp = queue
                .source
                .qp()
                .filter(|qp| qp.identity.device == device.address);
            let overrun = qp.and_then(|qp| {
                [qp.send_cq, qp.recv_cq]
                    .into_iter()
                    .find_map(|cq| of_cq(pass, qp, cq, &own))
            });
            records.extend(overrun.map(|overrun| Record::Event {
                t: overrun.t.min(pass.t),
                event: Box::new(Event::QueueAsync {
                    queue: queue.id,
                    event: AsyncEvent::CqOverrun,
                    fatal: true,
                }),
            }));
        }
    }
}

fn of_cq<'a>(
    pass: &Pass,
    qp: &Qp,
    address: KernelAddress,
    overruns: &'a [Overrun],
) -> Option<&'a Overrun> {
    let (memory, driver) = (pass.memory, pass.driver_at(qp.identity.device)?);
    let cq = driver.open_cq(memory, address.non_null()?, qp).ok()??;
    let number = cq.notification(memory).ok()?.cqn?;
    let overrun = overruns.iter().rfind(|overrun| overrun.cqn == number)?;
    // An old message may be of an earlier CQ with this number.
    let is_full = || {
        let waiting = cq.waiting(memory, cq.consumer_index(memory).ok()?).ok()?;
        Some(waiting.len() as u64 >= pass.core()?.cq_capacity(memory, address)?.max(1))
    };
    (!overrun.is_old || is_full()?).then_some(overrun)
}
