//! Turns the probes' events, which name addresses, into records that name queues.

use tracer_common::{RawEvent, UNREAD};

use super::queue::Queue;
use super::{Pass, Sampler};
use crate::drivers::hooks::{RDMA_PCI_DRIVERS, Role};
use crate::drivers::ib_core;
use crate::target::KernelAddress;
use crate::trace::{BootTime, Event, QpState, QueueId, Record, millis};

/// The driver will be asked again, so this is no failure.
const EPROBE_DEFER: u64 = 517;

fn text(name: &[u8]) -> String {
    let name = name.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(name).into_owned()
}

impl Sampler {
    pub(super) fn state_events(
        &self,
        pass: &Pass,
        events: &[(Role, RawEvent)],
        records: &mut Vec<Record>,
    ) {
        for (role, raw) in events {
            let t = BootTime(raw.time_ns);
            let events = self.translate(pass, *role, raw).into_iter();
            records.extend(events.map(|event| Record::Event {
                t,
                event: Box::new(event),
            }));
        }
    }

    /// Gives a QP whose peer nobody keeps the one that it was last seen to be connected to.
    pub(super) fn note_peers(
        &mut self,
        pass: &Pass,
        events: &[(Role, RawEvent)],
        records: &mut Vec<Record>,
    ) {
        for (role, raw) in events.iter().rev() {
            if let (Role::QpModified, Some(core)) = (role, &pass.node.core)
                && let Some(queue) = self.queues.get_mut(&KernelAddress(raw.subject))
                && queue
                    .info
                    .lqpn
                    .is_some_and(|number| u64::from(number.0) == raw.values[1])
                && queue.info.peer.is_none()
                && let Some(peer) = core.peer_of_path(raw.names.as_flattened())
            {
                queue.info.peer = Some(peer);
                queue.state_info(pass.t, records);
            }
        }
    }

    /// Those that have just gone come first: the event was taken before the census missed them.
    fn all_queues(&self) -> impl Iterator<Item = &Queue> {
        self.departed.values().flatten().chain(self.queues.values())
    }

    /// Several QPs may have had the address in turn since the last pass.
    fn queue_at(&self, address: KernelAddress, raw: &RawEvent) -> Option<QueueId> {
        let departed = self.departed.get(&address).into_iter().flatten();
        let then = departed
            .filter(|queue| {
                queue
                    .tally
                    .destroyed_at()
                    .is_none_or(|end| end.0 >= raw.time_ns)
            })
            .min_by_key(|queue| queue.tally.destroyed_at());
        then.or(self.queues.get(&address)).map(|queue| queue.id)
    }

    fn translate(&self, pass: &Pass, role: Role, raw: &RawEvent) -> Vec<Event> {
        let (subject, [first, second, third]) = (KernelAddress(raw.subject), raw.values);
        let async_event = |queue, (event, fatal): (&str, bool)| Event::QueueAsync {
            queue,
            event: event.to_owned(),
            fatal,
        };
        let event = match role {
            Role::CqAsync(name) => {
                let users = self
                    .all_queues()
                    .filter(|queue| queue.cqs.contains(&Some(subject)));
                return users
                    .map(|queue| async_event(queue.id, name(first as u32)))
                    .collect();
            }
            Role::QpAsync(name) => self
                .queue_at(subject, raw)
                .map(|queue| async_event(queue, name(first as u32))),
            Role::NumberedQpAsync | Role::NumberedCqAsync => {
                let number = first as u32 & 0xff_ffff;
                let is_concerned = |queue: &&Queue| match (queue.qp, role) {
                    (Some(qp), _) if qp.identity.device != subject => false,
                    (Some(qp), Role::NumberedQpAsync) => qp.identity.number.0 == number,
                    (Some(_), _) => self.cqs.has_number(pass.memory, &queue.cqs, number),
                    (None, _) => false,
                };
                let queues = self.all_queues().filter(is_concerned);
                return queues
                    .map(|queue| async_event(queue.id, ib_core::queue_event(second)))
                    .collect();
            }
            Role::CompletionAsync => self
                .queue_at(KernelAddress(second), raw)
                .map(|queue| async_event(queue, ib_core::queue_event(third))),
            Role::Drain => self
                .queue_at(subject, raw)
                .map(|queue| Event::Drain { queue }),
            Role::QpModified => {
                let change = self.queue_at(subject, raw).zip(QpState::from_raw(first));
                change.map(|(queue, state)| Event::QpState { queue, state })
            }
            Role::TxTimeout => {
                let is_it = |queue: &&Queue| {
                    queue
                        .tx_queue
                        .is_some_and(|tx| (tx.netdev, tx.index.into()) == (subject, first))
                };
                self.all_queues().find(is_it).map(|queue| Event::TxTimeout {
                    queue: queue.id,
                    ring: (second != UNREAD).then_some((second as u32, third as u32)),
                })
            }
            Role::DeviceEvent => {
                let device = pass
                    .devices
                    .into_iter()
                    .flatten()
                    .find(|device| device.address == subject);
                let device = device.filter(|device| self.selection.has_device(&device.name));
                device
                    .zip(ib_core::device_event(first))
                    .map(|(device, (event, fatal))| Event::Device {
                        device: device.name.clone(),
                        port: Some(second as u32).filter(|port| *port != 0 && !fatal),
                        event: event.to_owned(),
                        fatal,
                    })
            }
            Role::PciProbe => {
                let [driver, pci_address] = raw.names.map(|name| text(&name));
                (RDMA_PCI_DRIVERS.contains(&driver.as_str()) && first != EPROBE_DEFER).then(|| {
                    Event::PciProbeFailed {
                        driver,
                        pci_address,
                        errno: -(first as i32),
                        took_ms: millis(BootTime(raw.time_ns).since(BootTime(second))),
                    }
                })
            }
            _ => None,
        };
        event.into_iter().collect()
    }
}
