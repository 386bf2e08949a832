//! Records in, findings out. It has no clock and does no I/O, so a saved trace is judged exactly
//! as the live run was. docs/verdicts.md has the rules.

mod adapter;
mod blind_spells;
mod finding;
mod ledger;
mod progress;
mod queue;
mod summary;
#[cfg(test)]
mod tests;
mod tick;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use rustc_hash::FxHashSet;

use self::adapter::AdapterState;
use self::blind_spells::BlindSpells;
pub use self::finding::*;
use self::ledger::Ledger;
pub use self::queue::Queue;
use self::queue::{Moment, Suspect};
pub use self::summary::*;
use self::tick::Ticks;
use crate::roll::Roll;
use crate::trace::{
    BootTime, Coverage, DeviceFault, Event, Header, QueueId, Record, UnboundCard, errno_name,
};

/// Of the closed queues that had no finding, and of events, only the latest are kept.
const KEPT_CLOSED: usize = 1024;
const KEPT_EVENTS: usize = 256;

pub struct Detector {
    header: Header,
    queues: Roll<QueueId, Queue>,
    adapters: BTreeMap<String, AdapterState>,
    ledger: Ledger,
    /// The queues that a tick may have to look at.
    suspects: Roll<QueueId, Suspect>,
    closed: VecDeque<QueueId>,
    closed_left_out: u64,
    events: VecDeque<(BootTime, Event)>,
    unbound_cards: Vec<UnboundCard>,
    coverage: Coverage,
    blind_spells: BlindSpells,
    ticks: Option<Ticks>,
    sampling_gaps: u64,
    dropped_records: u64,
    has_seen_queue: bool,
    end: Option<(Option<i32>, Option<u64>)>,
}

impl Detector {
    pub fn new(header: Header) -> Self {
        let mut detector = Self {
            coverage: Coverage {
                hooks: header.hooks.clone(),
                ..Coverage::default()
            },
            header,
            queues: Roll::default(),
            adapters: BTreeMap::new(),
            ledger: Ledger::default(),
            suspects: Roll::default(),
            closed: VecDeque::new(),
            closed_left_out: 0,
            events: VecDeque::new(),
            unbound_cards: Vec::new(),
            blind_spells: BlindSpells::default(),
            ticks: None,
            sampling_gaps: 0,
            dropped_records: 0,
            has_seen_queue: false,
            end: None,
        };
        for adapter in detector.header.adapters.clone() {
            detector.push(&Record::Adapter(Box::new(adapter)));
        }
        detector
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The time of the last whole pass.
    pub fn now(&self) -> BootTime {
        self.ticks
            .as_ref()
            .map_or(self.header.started, |ticks| ticks.last)
    }

    pub fn first_pass(&self) -> BootTime {
        self.ticks
            .as_ref()
            .map_or(self.header.started, |ticks| ticks.first)
    }

    /// From the first pass to the last.
    pub fn observed_for(&self) -> Duration {
        self.ticks
            .as_ref()
            .map_or(Duration::ZERO, |ticks| ticks.last.since(ticks.first))
    }

    /// In no particular order.
    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values()
    }

    pub fn queue(&self, id: QueueId) -> Option<&Queue> {
        self.queues.get(&id)
    }

    pub fn finding(&self, id: FindingId) -> Option<&Finding> {
        self.ledger.get(id)
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.ledger.all()
    }

    /// The findings that were made or have changed since the last call. Ask after a tick.
    pub fn take_news(&mut self) -> Vec<Finding> {
        self.ledger.take_news()
    }

    pub fn push(&mut self, record: &Record) {
        match record {
            Record::Modules { modules } => self.header.modules.clone_from(modules),
            Record::Adapter(adapter) => self.adapter(&adapter.device).adapter = (**adapter).clone(),
            Record::UnboundCard(card) => self.unbound_cards.push(card.clone()),
            Record::Health { t, device, fault } => {
                let is_first_look = self.ticks.is_none();
                let adapter = adapter_entry(&mut self.adapters, device);
                adapter.take_health(fault.clone(), *t, is_first_look, &mut self.ledger);
            }
            Record::Port(reading) => self
                .adapter(&reading.device)
                .take_reading((**reading).clone()),
            Record::Queue { id, info, .. } => {
                self.has_seen_queue = true;
                let queue = self
                    .queues
                    .entry(*id)
                    .or_insert_with(|| Queue::new(*id, Default::default()));
                queue.info = (**info).clone();
            }
            Record::Sample { t, id, sample } => {
                let is_first_look = self.ticks.is_none();
                let has_completed = self.with_queue(*id, *t, |queue, at, ledger| {
                    queue.take_sample((**sample).clone(), is_first_look, at, ledger)
                });
                if let Some(queue) = self.queues.find(id).filter(|_| has_completed == Some(true)) {
                    let device = &queue.info.device;
                    match self.adapters.get_mut(device) {
                        Some(adapter) => adapter.last_completion = Some(*t),
                        None => {
                            adapter_entry(&mut self.adapters, device).last_completion = Some(*t)
                        }
                    }
                }
            }
            Record::History { t, id, steps } => {
                self.with_queue(*id, *t, |queue, _, ledger| {
                    queue.take_history(steps.clone(), ledger)
                });
            }
            Record::Closed { t, id } => self.close(*id, *t),
            Record::Event { t, event } => self.take_event(*t, event),
            Record::Coverage(coverage) => {
                let (now, stall_after) = (self.now(), self.header.settings.stall_after());
                self.blind_spells
                    .follow(&coverage.blind_spots, now, stall_after);
                self.coverage = (**coverage).clone();
            }
            Record::Tick { t, took_us } => self.tick(*t, Duration::from_micros(*took_us)),
            Record::Frame { t, dropped, open } => {
                self.dropped_records = self.dropped_records.saturating_add(*dropped);
                let open: FxHashSet<_> = open.iter().collect();
                let gone: BTreeSet<_> = self
                    .queues
                    .keys()
                    .filter(|id| !open.contains(id))
                    .copied()
                    .collect();
                gone.into_iter().for_each(|id| self.close(id, *t));
            }
            Record::End {
                command_status,
                cpu_ms,
                ..
            } => self.end = Some((*command_status, *cpu_ms)),
            Record::Clock { wall_offset_ns, .. } => self.header.wall_offset_ns = *wall_offset_ns,
            Record::Missing { reason } => self.blind_spells.past.push(Unobserved {
                reason: reason.clone(),
                ..Unobserved::default()
            }),
            Record::Header(_)
            | Record::KernelMessagesLost { .. }
            | Record::KernelMessage { .. }
            | Record::Continued
            | Record::Unknown => {}
        }
    }

    fn adapter(&mut self, device: &str) -> &mut AdapterState {
        adapter_entry(&mut self.adapters, device)
    }

    /// Does nothing for a queue that is closed or was never stated.
    fn with_queue<T>(
        &mut self,
        id: QueueId,
        t: BootTime,
        act: impl FnOnce(&mut Queue, &Moment, &mut Ledger) -> T,
    ) -> Option<T> {
        let queue = self.queues.find(&id).filter(|queue| !queue.is_closed)?;
        let (adapter, settings) = (self.adapters.get(&queue.info.device), &self.header.settings);
        let at = Moment {
            t,
            settings,
            adapter_works: adapter.is_some_and(|adapter| {
                adapter.last_completion > queue.last_completion && adapter.works(t, settings)
            }),
            adapter_is_flushing: adapter
                .is_some_and(|adapter| adapter.fault == Some(DeviceFault::ErrorState)),
        };
        let is_long = queue
            .unobserved_since
            .is_some_and(|since| t.since(since) >= settings.stall_after());
        let spell = queue
            .sample
            .unobserved
            .as_ref()
            .filter(|_| is_long)
            .map(|reason| Unobserved::queue(queue, reason));
        let result = act(queue, &at, &mut self.ledger);
        if let Some(spell) = spell.filter(|_| queue.is_closed || queue.unobserved_since.is_none()) {
            self.blind_spells.note(spell);
        }
        match (queue.suspect(), self.suspects.find(&id)) {
            (Some(suspect), Some(known)) => *known = suspect,
            (Some(suspect), None) => drop(self.suspects.insert(id, suspect)),
            (None, Some(_)) => drop(self.suspects.swap_remove(&id)),
            (None, None) => {}
        }
        Some(result)
    }

    fn close(&mut self, id: QueueId, t: BootTime) {
        let was_quiet = self.with_queue(id, t, |queue, _, ledger| {
            queue.close(t, ledger);
            !queue.has_had_finding
        });
        // The first few with a finding are kept for good.
        if was_quiet == Some(true) || (was_quiet.is_some() && self.ledger.left_out() > 0) {
            self.closed.push_back(id);
        }
        if self.closed.len() > KEPT_CLOSED
            && let Some(oldest) = self.closed.pop_front()
        {
            self.queues.swap_remove(&oldest);
            self.closed_left_out += 1;
        }
    }

    fn take_event(&mut self, t: BootTime, event: &Event) {
        if let Some(id) = event.queue() {
            self.with_queue(id, t, |queue, at, ledger| match event {
                Event::TxTimeout { ring, .. } => queue.note_timeout(t, *ring, ledger),
                Event::QpState { state, .. } => queue.note_state_change(*state),
                Event::Drain { .. } => queue.note_drain(t),
                Event::QueueAsync {
                    event, fatal: true, ..
                } => queue.fail(None, Some(event), at, ledger),
                _ => {}
            });
        }
        match event {
            Event::Device {
                device,
                event,
                fatal: true,
                ..
            } => {
                adapter_entry(&mut self.adapters, device).take_fatal_event(
                    event,
                    t,
                    &mut self.ledger,
                );
            }
            Event::PciProbeFailed {
                driver,
                pci_address,
                errno,
                took_ms,
            } => {
                let mut finding = Finding::new(Verdict::PciProbeFailed, Scope::Node, t);
                finding.evidence = Evidence {
                    driver: Some(driver.clone()),
                    pci_address: Some(pci_address.clone()),
                    errno: Some(*errno),
                    errno_name: Some(errno_name(errno.saturating_abs())),
                    took_ms: Some(*took_ms),
                    ..Evidence::default()
                };
                self.ledger.open(finding);
            }
            _ => {}
        }
        if matches!(event, Event::Device { .. } | Event::Reattached { .. }) {
            if self.events.len() == KEPT_EVENTS {
                self.events.pop_front();
            }
            self.events.push_back((t, event.clone()));
        }
    }
}

fn adapter_entry<'a>(
    adapters: &'a mut BTreeMap<String, AdapterState>,
    device: &str,
) -> &'a mut AdapterState {
    let state = adapters.entry(device.to_owned()).or_default();
    if state.adapter.device.is_empty() {
        device.clone_into(&mut state.adapter.device);
    }
    state
}
