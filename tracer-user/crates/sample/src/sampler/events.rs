//! Turns the probes' events, which name addresses, into records that name queues.

use qptrace_target::KernelAddress;
use qptrace_trace::codes::IbEvent;
use qptrace_trace::{AsyncEvent, BootTime, Event, QpState, QueueId, Record, millis};
use tracer_common::{RawEvent, UNREAD};

use super::Pass;
use super::queue::Queue;
use super::table::QueueTable;
use crate::drivers::is_rdma_pci_driver;
use crate::rdma::hooks::Role;
use crate::rdma::ib_core::Device;
use crate::rdma::netdev::TxQueue;
use crate::rdma::port;

/// The driver will be asked again, so this is no failure.
const EPROBE_DEFER: u64 = 517;

fn text(name: &[u8]) -> String {
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

pub fn record(
    table: &mut QueueTable,
    pass: &Pass,
    events: &[(Role, RawEvent)],
    records: &mut Vec<Record>,
) {
    for (role, raw) in events {
        let subject = KernelAddress(raw.subject);
        let is_connection = matches!(role, Role::QpModified) && raw.values[0] == UNREAD;
        let is_known = table.is_listed(subject) || table.departed.contains_key(&subject);
        table.unsampled += u64::from(is_connection && !is_known);
        let (t, events) = (BootTime(raw.time_ns), translate(table, pass, *role, raw));
        let events = events.into_iter().map(Box::new);
        records.extend(events.map(|event| Record::Event { t, event }));
    }
}

/// Gives a QP whose peer nobody keeps the one that it was last seen to be connected to.
pub fn note_peers(
    table: &mut QueueTable,
    pass: &Pass,
    events: &[(Role, RawEvent)],
    records: &mut Vec<Record>,
) {
    for (role, raw) in events.iter().rev() {
        if let (Role::QpModified, Some(core)) = (role, pass.core())
            && let Some(queue) = table.queues.get_mut(&KernelAddress(raw.subject))
            && queue.info.lqpn.map(|number| number.0.into()) == Some(raw.values[1])
            && queue.info.peer.is_none()
            && let Some(peer) = core.peer_of_path(raw.names.as_flattened())
        {
            queue.set_peer(peer);
            records.push(queue.info_record(pass.t));
        }
    }
}

/// Several QPs may have had the address in turn since the last pass.
fn queue_at(table: &QueueTable, address: KernelAddress, t: BootTime) -> Option<QueueId> {
    let end = |queue: &&Queue| queue.counter.destroyed_at();
    let departed = table.departed.get(&address).into_iter().flatten();
    let alive = departed.filter(|queue| end(queue).is_none_or(|end| end >= t));
    Some(alive.min_by_key(end).or(table.queues.get(&address))?.id)
}

/// A driver raises the same event when it stops a card on purpose, and on each face of one card.
fn is_fatal_event_a_fault(pass: &Pass, device: &Device) -> bool {
    let driver = pass.driver_at(device.address);
    let health = driver.and_then(|driver| driver.health(pass.memory, device.address).ok());
    health.is_none_or(|health| health.stopped_on_purpose.is_none())
        && !pass.ports(device).as_deref().is_ok_and(port::are_planes)
}

fn translate(table: &QueueTable, pass: &Pass, role: Role, raw: &RawEvent) -> Vec<Event> {
    let (subject, [first, second, third]) = (KernelAddress(raw.subject), raw.values);
    let t = BootTime(raw.time_ns);
    let queue_at = |address| queue_at(table, address, t);
    // Those that have just gone come first: the event was taken before the listing missed them.
    let mut queues = table
        .departed
        .values()
        .flatten()
        .chain(table.queues.values());
    let async_event = |queue, event: Option<IbEvent>| Event::QueueAsync {
        queue,
        event: event.map_or_else(|| AsyncEvent::Other("UNKNOWN".to_owned()), AsyncEvent::Ib),
        fatal: event.is_some_and(IbEvent::is_fatal),
    };
    let event = match role {
        Role::CqAsync(name) => {
            let users = queues.filter(|queue| queue.cqs().contains(&Some(subject)));
            let events = users.map(|queue| async_event(queue.id, name(first as u32)));
            return events.collect();
        }
        Role::QpAsync(name) => queue_at(subject).map(|own| async_event(own, name(first as u32))),
        Role::NumberedQpAsync | Role::NumberedCqAsync => {
            let number = first as u32 & 0xff_ffff;
            let concerned = queues.filter(|queue| match (queue.source.qp(), role) {
                (Some(qp), _) if qp.identity.device != subject => false,
                (Some(qp), Role::NumberedQpAsync) => qp.identity.number.0 == number,
                (Some(_), _) => table.cqs.has_number(pass.memory, &queue.cqs(), number),
                (None, _) => false,
            });
            let event = IbEvent::from_code(second as u32);
            return concerned.map(|own| async_event(own.id, event)).collect();
        }
        Role::CompletionAsync => {
            let queue = queue_at(KernelAddress(second));
            queue.map(|queue| async_event(queue, IbEvent::from_code(third as u32)))
        }
        Role::Drain => queue_at(subject).map(|queue| Event::Drain { queue }),
        Role::QpModified => {
            let change = queue_at(subject).zip(QpState::from_raw(first));
            change.map(|(queue, state)| Event::QpState { queue, state })
        }
        Role::TxTimeout => {
            let is_it = |tx: TxQueue| (tx.netdev, tx.index.into()) == (subject, first);
            let queue = queues.find(|queue| queue.source.tx_queue().is_some_and(is_it));
            queue.map(|queue| Event::TxTimeout {
                queue: queue.id,
                ring: (second != UNREAD).then_some((second as u32, third as u32)),
            })
        }
        Role::DeviceEvent => {
            let device = pass.device_at(subject);
            let device = device.filter(|device| table.selection.has_device(&device.name));
            let event = IbEvent::from_code(first as u32).filter(|event| event.concerns_device());
            let is_news = |(device, event): &(&Device, IbEvent)| {
                !event.is_fatal() || is_fatal_event_a_fault(pass, device)
            };
            device
                .zip(event)
                .filter(is_news)
                .map(|(device, event)| Event::Device {
                    device: device.name.clone(),
                    port: Some(second as u32).filter(|port| *port != 0 && !event.is_fatal()),
                    event: AsyncEvent::Ib(event),
                    fatal: event.is_fatal(),
                })
        }
        Role::PciProbe => {
            let [driver, pci_address] = raw.names.map(|name| text(&name));
            let has_failed = is_rdma_pci_driver(&driver) && first != EPROBE_DEFER;
            has_failed.then(|| Event::PciProbeFailed {
                driver,
                pci_address,
                errno: -(first as i32),
                took_ms: millis(t.since(BootTime(second))),
            })
        }
        _ => None,
    };
    event.into_iter().collect()
}
