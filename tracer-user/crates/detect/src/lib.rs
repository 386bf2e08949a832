//! Records in, findings out. It has no clock and does no I/O, so a saved trace is judged exactly
//! as the live run was. docs/verdicts.md has the rules.

mod adapter;
mod blame;
mod consumers;
mod coverage;
mod finding;
mod findings;
pub mod fleet;
mod instant;
mod jobs;
mod past;
mod port;
mod progress;
mod questions;
mod queue;
mod recalled;
mod summary;
#[cfg(test)]
mod tests;
mod tick;
mod unobserved;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use qptrace_trace::{
    Adapter, BootTime, ConsumerKey, Coverage, Event, Header, Logged, Mode, QueueId, QueueInfo,
    Recalled, Record, SequentialMap, UnboundCard,
};
use rustc_hash::FxHashSet;

use self::adapter::AdapterState;
pub use self::blame::Reason;
use self::consumers::Outage;
pub use self::coverage::{Tally, Topic};
pub use self::finding::*;
use self::findings::Findings;
use self::jobs::Jobs;
pub use self::jobs::{ProcessSummary, Standstill, StandstillCounts};
use self::port::ExpectedPorts;
use self::progress::Since;
pub use self::questions::Queries;
pub use self::queue::Queue;
use self::queue::{Moment, Suspect};
pub use self::summary::{PortSummary, Summary};
use self::tick::Ticks;
use self::unobserved::Blindness;
pub use self::unobserved::Unobserved;

/// Of the closed queues that had no finding, and of events, only the latest are kept.
const KEPT_CLOSED: usize = 1024;
const KEPT_EVENTS: usize = 256;

#[derive(Default)]
pub struct Detector {
    header: Header,
    queues: SequentialMap<QueueId, Queue>,
    adapters: BTreeMap<String, AdapterState>,
    findings: Findings,
    jobs: Jobs,
    /// The queues that a tick may have to look at.
    suspects: SequentialMap<QueueId, Suspect>,
    /// The connected QPs that have no buffer posted, and those that just had none.
    without_receives: BTreeSet<QueueId>,
    outages: BTreeMap<ConsumerKey, Outage>,
    closed: VecDeque<QueueId>,
    closed_left_out: u64,
    events: VecDeque<(BootTime, Event)>,
    unbound_cards: Vec<UnboundCard>,
    /// The finding about each card that has no driver, by PCI address.
    failed_cards: BTreeMap<String, Option<FindingId>>,
    /// To be judged once this pass has stated its queues and adapters.
    logged: Option<Box<Logged>>,
    /// The time of the log's oldest message, if a scan was asked about an earlier time too.
    log_begins_within_recent: Option<BootTime>,
    /// To be opened at the end of this pass.
    recalled: Vec<Recalled>,
    expected_ports: ExpectedPorts,
    queries: Queries,
    is_ending: bool,
    /// The last pass in which any queue was stalled.
    last_stall_seen: Option<BootTime>,
    coverage: Coverage,
    blindness: Blindness,
    ticks: Option<Ticks>,
    has_seen_queue: bool,
    has_closed_user_queue: bool,
    lost_kernel_messages: u64,
    end: Option<(Option<i32>, Option<u64>)>,
}

impl Detector {
    pub fn new(header: Header) -> Self {
        let mut detector = Self {
            findings: Findings::new(header.settings),
            ..Self::default()
        };
        detector.coverage.hooks.clone_from(&header.hooks);
        for adapter in &header.adapters {
            detector.push(&Record::Adapter(Box::new(adapter.clone())));
        }
        Self { header, ..detector }
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// True for a scan, live or of a dump. It is asked what is so now, and a watch what happens.
    pub fn is_scan(&self) -> bool {
        self.header.settings.mode() != Mode::Watch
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
        self.findings.get(id)
    }

    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.findings.all()
    }

    /// The findings that were made or have changed since the last call. Ask after a tick.
    pub fn take_news(&mut self) -> Vec<Finding> {
        self.findings.take_news()
    }

    pub fn push(&mut self, record: &Record) {
        let is_first_look = self.ticks.is_none();
        match record {
            Record::Modules { modules } => {
                for adapter in self.adapters.values_mut() {
                    adapter.follow_modules(&self.header.modules, modules);
                }
                self.header.modules.clone_from(modules);
            }
            Record::Adapter(adapter) => {
                let failed = adapter
                    .pci_address
                    .as_ref()
                    .and_then(|address| self.failed_cards.remove(address));
                let now = self.now();
                self.findings
                    .end(&mut failed.flatten(), Outcome::Recovered, now);
                adapter_entry(&mut self.adapters, &adapter.device).describe(adapter);
            }
            Record::UnboundCard(card) => self.unbound_cards.push((**card).clone()),
            Record::Logged(logged) => self.logged = Some(logged.clone()),
            Record::Health { t, device, fault } => {
                let adapter = adapter_entry(&mut self.adapters, device);
                adapter.take_fault(fault.clone(), *t, is_first_look, &mut self.findings);
            }
            Record::Syndrome {
                t,
                device,
                syndrome,
            } => {
                let adapter = adapter_entry(&mut self.adapters, device);
                adapter.take_syndrome(*syndrome, *t, is_first_look, &mut self.findings);
            }
            Record::Link { t, link } => {
                self.port(&link.device, link.port)
                    .take_link(link, *t, is_first_look)
            }
            Record::Port(reading) => self
                .port(&reading.device, reading.port)
                .take_reading((**reading).clone()),
            Record::Recalled(recalled) => self.recalled.push((**recalled).clone()),
            Record::Queue { id, info, .. } => self.take_queue(*id, info),
            Record::Sample { t, id, sample } => {
                self.with_queue(*id, *t, |queue, at, findings| {
                    queue.take_sample(sample.clone(), at, findings)
                });
            }
            Record::History { t, id, steps } => {
                self.with_queue(*id, *t, |queue, _, findings| {
                    queue.take_history(steps.clone(), findings)
                });
            }
            &Record::Outstanding {
                t,
                id,
                since,
                by,
                is_lower_bound,
            } => {
                let since = Since {
                    t: since,
                    is_lower_bound,
                };
                self.with_queue(id, t, |queue, at, findings| {
                    queue.take_date(since, by, at, findings)
                });
            }
            Record::Request { t, id, request } => {
                self.with_queue(*id, *t, |queue, _, _| {
                    queue.take_request((**request).clone())
                });
            }
            &Record::Receives { t, id, empty } => {
                let taken = self.with_queue(id, t, |queue, at, _| queue.take_receives(empty, at));
                self.without_receives.extend(taken.and(Some(id)));
            }
            Record::Consumer { t, consumer } => self.take_consumer(consumer, *t),
            Record::Closed { t, id } => self.close(*id, *t),
            Record::Event { t, event } => self.take_event(*t, event),
            Record::Coverage(coverage) => {
                let (now, stall_after) = (self.now(), self.header.settings.stall_after());
                self.blindness
                    .follow(coverage::stated_by_sampler(coverage), now, stall_after);
                self.coverage = (**coverage).clone();
            }
            Record::Tick { t, took_us } => self.tick(*t, Duration::from_micros(*took_us)),
            Record::Frame { t, dropped, open } => {
                let so_far = &mut self.blindness.dropped_records;
                *so_far = so_far.saturating_add(*dropped);
                self.findings.follows_hole = false;
                self.expect_outages_restated();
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
            Record::Missing { reason } => {
                // Before the first record that states anything, nothing can be out of date.
                self.findings.follows_hole |= !is_first_look || self.has_seen_queue;
                self.blindness.note(Unobserved::new(Topic::Records, reason));
            }
            Record::KernelMessagesLost { count, .. } => {
                self.lost_kernel_messages = self.lost_kernel_messages.saturating_add(*count)
            }
            Record::Header(_)
            | Record::KernelMessage { .. }
            | Record::LogClock { .. }
            | Record::Continued
            | Record::Context { .. }
            | Record::Process { .. }
            | Record::Unknown => {}
        }
        self.follow_jobs(record);
    }

    fn take_queue(&mut self, id: QueueId, info: &Arc<QueueInfo>) {
        self.has_seen_queue = true;
        let adapter = adapter_entry(&mut self.adapters, &info.device);
        if let Some(number) = info.port {
            adapter.ports.entry(number).or_default();
        } else if adapter.ports.is_empty() {
            adapter.ports.entry(1).or_default();
        }
        let queue = self.queues.entry(id).or_insert_with(|| {
            adapter.note_new_queue(id, info);
            Queue::new(id)
        });
        queue.info = info.clone();
    }

    fn described_adapters(&self) -> impl Iterator<Item = &Adapter> {
        let described = self.adapters.values().filter(|state| state.is_described);
        described.map(|state| &state.adapter)
    }

    fn port(&mut self, device: &str, number: u32) -> &mut port::Port {
        let ports = &mut adapter_entry(&mut self.adapters, device).ports;
        ports.entry(number).or_default()
    }

    /// Does nothing for a queue that is closed or was never stated.
    fn with_queue<T>(
        &mut self,
        id: QueueId,
        t: BootTime,
        act: impl FnOnce(&mut Queue, &mut Moment, &mut Findings) -> T,
    ) -> Option<T> {
        let queue = self.queues.find(&id).filter(|queue| !queue.is_closed)?;
        let (adapter, settings) = (
            self.adapters.get_mut(&queue.info.device)?,
            &self.header.settings,
        );
        let ticks = self.ticks.as_ref();
        let port_number = adapter.port_of(&queue.info);
        let mut at = Moment {
            t,
            settings,
            last_pass: ticks.map(|ticks| ticks.last),
            follows_gap: ticks.is_some_and(|ticks| match ticks.last == t {
                true => ticks.followed_gap,
                false => ticks.gap_before(t, settings).is_some(),
            }),
            adapter_is_flushing: adapter.is_flushing(),
            fatal: adapter.fatal,
            port: port_number.and_then(|number| adapter.ports.get_mut(&number)),
        };
        let is_long = queue
            .unobserved_since
            .as_deref()
            .is_some_and(|&(since, _)| t.since(since) > settings.stall_after());
        let spell = queue.sample.unobserved.as_ref().filter(|_| is_long);
        let spell = spell.map(|reason| Unobserved::queue(queue, reason));
        let result = act(queue, &mut at, &mut self.findings);
        if let Some(spell) = spell.filter(|_| queue.is_closed || queue.unobserved_since.is_none()) {
            self.blindness.note_spell(spell);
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
        self.leave_process(id, t);
        let closed = self.with_queue(id, t, |queue, at, findings| {
            queue.close(at, findings);
            (queue.has_had_finding, queue.info.user)
        });
        let Some((has_had_finding, is_users)) = closed else {
            return;
        };
        self.has_closed_user_queue |= is_users;
        if let Some(queue) = self.queues.get(&id)
            && let Some(adapter) = self.adapters.get_mut(&queue.info.device)
        {
            adapter.note_closed_queue(id);
        }
        // The first few with a finding are kept for good.
        if !has_had_finding || self.findings.left_out() > 0 {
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
            self.with_queue(id, t, |queue, at, findings| match event {
                Event::TxTimeout { ring, .. } => queue.note_timeout(*ring, at, findings),
                Event::QpState { state, .. } => queue.note_state_change(*state),
                Event::Drain { .. } => queue.note_drain(t),
                Event::QueueAsync {
                    event, fatal: true, ..
                } => queue.fail(None, Some(event), at, findings),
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
                    &mut self.findings,
                );
            }
            Event::Device {
                device,
                port: Some(port),
                event,
                ..
            } => self.port(device, *port).take_event(event, t),
            Event::Renamed { device, to } => self.rename(device, to),
            Event::PciProbeFailed {
                driver,
                pci_address,
                errno,
                took_ms,
            } => {
                let mut finding = past::failed_probe(pci_address, driver, *errno, t);
                finding.evidence.took_ms = Some(*took_ms);
                let id = self.findings.open(finding);
                self.failed_cards.insert(pci_address.clone(), Some(id));
            }
            _ => {}
        }
        if matches!(
            event,
            Event::Device { .. } | Event::Renamed { .. } | Event::Reattached { .. }
        ) {
            if self.events.len() == KEPT_EVENTS {
                self.events.pop_front();
            }
            self.events.push_back((t, event.clone()));
        }
    }

    fn rename(&mut self, from: &str, to: &str) {
        let Some(mut state) = self.adapters.remove(from) else {
            return;
        };
        to.clone_into(&mut state.adapter.device);
        self.adapters.insert(to.to_owned(), state);
        self.findings.rename_device(from, to);
        for queue in self
            .queues
            .values_mut()
            .filter(|own| own.info.device == from)
        {
            to.clone_into(&mut Arc::make_mut(&mut queue.info).device);
        }
    }
}

fn port_number(adapters: &BTreeMap<String, AdapterState>, queue: &QueueInfo) -> Option<u32> {
    adapters.get(&queue.device)?.port_of(queue)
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
