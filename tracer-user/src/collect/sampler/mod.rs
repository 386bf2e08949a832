//! One pass over every queue: who is there, what each ring and CQ shows, what the probes counted.

mod by_queue;
mod bypassing;
mod census;
mod cqs;
mod describe;
mod events;
mod history;
mod interfaces;
mod queue;
mod reopen;
mod slots;
mod tally;

use tracer_common::Slot;

use self::bypassing::Bypassing;
use self::census::{Generations, Listing};
use self::cqs::Cqs;
use self::interfaces::Interfaces;
use self::queue::Queue;
use super::IpoibModes;
use super::node::Node;
use super::probes::{Probes, SlotHead};
use crate::drivers::ib_core::Device;
use crate::roll::Roll;
use crate::target::live::clock::Jiffies;
use crate::target::{KernelAddress, KernelMemory, ReadResult, prefetch};
use crate::trace::{BlindSpot, BootTime, Qpn, QueueId, QueueInfo, Record, Settings};

type ByAddress<T> = Roll<KernelAddress, T>;

/// Which queues were asked for. An empty list asks for all.
#[derive(Clone, Debug)]
pub struct Selection {
    pub devices: Vec<String>,
    pub lqpns: Vec<Qpn>,
    pub pids: Vec<u32>,
    pub max_queues: usize,
}

fn allows<T: PartialEq>(wanted: &[T], value: Option<T>) -> bool {
    wanted.is_empty() || value.is_some_and(|value| wanted.contains(&value))
}

impl Selection {
    pub fn has_device(&self, name: &str) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|device| device == name)
    }

    fn has(&self, queue: &QueueInfo) -> bool {
        self.has_device(&queue.device)
            && allows(&self.lqpns, queue.lqpn)
            && allows(&self.pids, queue.pid)
    }
}

/// What one pass reads from.
pub struct Pass<'a> {
    pub t: BootTime,
    pub memory: &'a dyn KernelMemory,
    pub node: &'a Node,
    pub devices: ReadResult<&'a [Device]>,
    pub jiffies: Jiffies,
}

pub struct Sampler {
    selection: Selection,
    settings: Settings,
    passes: u64,
    next_id: u64,
    /// Everything in the kernel's tables, selected or not, by its address there.
    listings: ByAddress<Listing>,
    queues: ByAddress<Queue>,
    /// Gone since the last pass. They still get their last counts and events.
    departed: ByAddress<Vec<Queue>>,
    /// The slots of QPs that were reset before their first census.
    early_resets: Vec<(SlotHead, Slot)>,
    cqs: Cqs,
    interfaces: Interfaces,
    bypassing: Bypassing,
    generations: Generations,
    left_out: u64,
}

impl Sampler {
    pub fn new(selection: Selection, settings: Settings) -> Self {
        Self {
            selection,
            settings,
            passes: 0,
            next_id: 0,
            listings: ByAddress::default(),
            queues: ByAddress::default(),
            departed: ByAddress::default(),
            early_resets: Vec::new(),
            cqs: Cqs::default(),
            interfaces: Interfaces::default(),
            bypassing: Bypassing::default(),
            generations: Generations::default(),
            left_out: 0,
        }
    }

    pub fn left_out(&self) -> u64 {
        self.left_out
    }

    pub fn ipoib_modes(&self) -> IpoibModes {
        self.interfaces.ipoib_modes()
    }

    /// States every open queue again, behind a frame.
    pub fn restate(&self, t: BootTime, dropped: u64, records: &mut Vec<Record>) {
        let open = self.queues.values().map(|queue| queue.id).collect();
        records.push(Record::Frame { t, dropped, open });
        self.queues
            .values()
            .for_each(|queue| queue.restate(t, records));
    }

    fn new_id(&mut self) -> QueueId {
        self.next_id += 1;
        QueueId(self.next_id)
    }

    pub fn pass(
        &mut self,
        pass: &Pass,
        mut probes: Option<&mut Probes>,
        records: &mut Vec<Record>,
        blind_spots: &mut Vec<BlindSpot>,
    ) {
        self.passes += 1;
        let events = probes
            .as_deref_mut()
            .map(Probes::take_events)
            .unwrap_or_default();
        if let Some(probes) = &probes {
            self.settle_ended_slots(pass, probes, records);
        }
        self.take_census(pass, probes.as_deref(), records, blind_spots);
        self.note_peers(pass, &events, records);

        // A CQ is read before its rings. If a stall ends in between, the ring then shows progress;
        // the other way round, the CQ would seem to have been empty.
        self.cqs.read_waiting(pass.memory);
        let queues = self.queues.values_mut().map(|queue| queue.with_script());
        let mut replaced = Vec::new();
        prefetch::for_each(pass.memory, queues, |memory, queue| {
            queue.read(memory, pass.node, &mut self.cqs);
            replaced.extend(queue.is_replaced().then_some(queue.address));
        });
        for address in replaced {
            self.depart(address);
        }
        self.cqs.read_taken(pass.memory);

        if let Some(probes) = &probes {
            self.settle_linked_slots(pass, probes, records);
        }
        self.state_events(pass, &events, records);
        let slots = probes.as_deref().map(|probes| &probes.slots);
        let mut new_tx_rings = Vec::new();
        for queue in self.queues.values_mut() {
            queue.state(pass, &self.settings, &mut self.cqs, slots, records);
            new_tx_rings.extend(queue.unannounced_tx_ring());
        }
        for mut queue in self.departed.drain(..).flat_map(|(_, queues)| queues) {
            if let Some((probes, tx_queue)) = probes.as_deref_mut().zip(queue.tx_queue) {
                probes.set_tx_ring(&tx_queue, None);
            }
            // The watchdog may be what closed it.
            if queue
                .tx_queue
                .is_some_and(|tx_queue| self.interfaces.has(tx_queue.netdev))
            {
                queue.read_timeouts(pass.memory);
            }
            queue.close(pass, records);
        }
        // Only now, since a queue that has gone may have had the same netdev queue.
        if let Some(probes) = probes {
            for (tx_queue, ring) in new_tx_rings {
                probes.set_tx_ring(&tx_queue, Some(ring));
            }
        }
    }
}
