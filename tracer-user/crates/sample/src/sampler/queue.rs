//! One queue from pass to pass: reads it, and records what changed.

use std::num::NonZeroU64;
use std::sync::Arc;

use qptrace_target::prefetch::{Script, Scripted};
use qptrace_target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use qptrace_trace::{
    BootTime, Failure, Peer, ProcessState, QpState, Qpn, QueueId, QueueInfo, Record, Sample,
    Settings, Side, WcStatus,
};
use tracer_common::RingAddresses;

use super::Pass;
use super::counts::{Countable, Counter};
use super::cqs::{CqKeys, Cqs, Latest};
use super::describe::Describer;
use super::history::{self, Recorder};
use super::ring::{SampledRing, unobserved};
use crate::drivers::generic::{Backlog, Losses};
use crate::probes::Probes;
use crate::rdma::ib_core::Qp;
use crate::rdma::netdev::TxQueue;
use crate::rdma::{Driver, RingReading, SendRing};

/// A new QP gets its port and its peer over its first moments.
const YOUNG_PASSES: u8 = 3;

/// Where a queue was found.
#[derive(Clone)]
pub enum Source {
    /// In the RDMA core's table. With it, the netdev queue whose watchdog watches it.
    Qp(Qp, Option<Box<TxQueue>>),
    /// Among an interface's send queues.
    Netdev(TxQueue),
    /// Among a process's objects, and not in the core's table. With a thread of that process.
    Untracked(Option<KernelAddress>),
    /// Only in a probe's slot: it came and went between two passes.
    ShortLived,
}

impl Source {
    pub fn qp(&self) -> Option<&Qp> {
        match self {
            Self::Qp(qp, _) => Some(qp),
            _ => None,
        }
    }

    pub fn tx_queue(&self) -> Option<TxQueue> {
        match self {
            Self::Qp(_, tx_queue) => tx_queue.as_deref().copied(),
            Self::Netdev(tx_queue) => Some(*tx_queue),
            Self::Untracked(_) | Self::ShortLived => None,
        }
    }
}

/// All that is known of a queue before its first sample.
pub struct NewQueue {
    pub address: KernelAddress,
    pub info: QueueInfo,
    pub source: Source,
    /// Or why it cannot be read.
    pub ring: Result<SampledRing, String>,
    pub countable: Countable,
}

/// What a second look may use of a queue.
pub struct OpenQueue<'a> {
    pub id: QueueId,
    pub info: &'a QueueInfo,
    pub source: &'a Source,
    /// What the reader's last `read` gave.
    pub reading: RingReading,
    pub signaled: Option<u32>,
    pub reader: &'a mut dyn SendRing,
}

pub struct Queue {
    pub id: QueueId,
    pub address: KernelAddress,
    /// Differs for a QP that is shown in the place of its front.
    pub listed_at: KernelAddress,
    pub first_seen: BootTime,
    /// Shared with the records and the detector, as is the sample.
    pub info: Arc<QueueInfo>,
    pub source: Source,
    pub ring: Result<SampledRing, String>,
    /// Stands in for the ring at the generic level.
    pub backlog: Option<Box<Backlog>>,
    pub counter: Counter,
    script: Script,
    recorder: Recorder,
    descriptions_left: u8,
    is_introduced: bool,
    /// So that a successor with its address and number inherits neither a stall nor counts.
    incarnation: Option<NonZeroU64>,
    timeouts: u32,
    failure: Option<Failure>,
    recorded: Option<Arc<Sample>>,
    /// Its last sample owed nothing and was no news, and it has read the same since.
    is_resting: bool,
}

impl Scripted for Queue {
    fn script(&mut self) -> &mut Script {
        &mut self.script
    }

    fn rests(&self) -> bool {
        self.is_resting
    }
}

impl Queue {
    pub fn new(id: QueueId, t: BootTime, predates_us: bool, new: NewQueue) -> Self {
        Self {
            id,
            address: new.address,
            listed_at: new.address,
            first_seen: t,
            info: Arc::new(new.info),
            source: new.source,
            ring: new.ring,
            backlog: None,
            counter: Counter::new(new.countable, predates_us),
            script: Script::default(),
            recorder: Recorder::default(),
            descriptions_left: if predates_us { 1 } else { YOUNG_PASSES },
            is_introduced: false,
            incarnation: None,
            timeouts: 0,
            failure: None,
            recorded: None,
            is_resting: false,
        }
    }

    /// For changing its ring, which the next pass will then read whatever memory shows.
    pub fn ring_to_change(&mut self) -> &mut Result<SampledRing, String> {
        self.is_resting = false;
        &mut self.ring
    }

    pub fn set_peer(&mut self, peer: Peer) {
        Arc::make_mut(&mut self.info).peer = Some(peer);
    }

    pub fn opened(&mut self) -> Option<OpenQueue<'_>> {
        let ring = self.ring.as_mut().ok().filter(|ring| ring.was_read())?;
        Some(OpenQueue {
            id: self.id,
            info: &self.info,
            source: &self.source,
            reading: ring.reading?,
            signaled: ring.outstanding.map(|outstanding| outstanding.signaled),
            reader: &mut *ring.reader,
        })
    }

    pub fn describe_again(&mut self) {
        self.descriptions_left = self.descriptions_left.max(1);
    }

    pub fn cqs(&self) -> CqKeys {
        self.ring.as_ref().map_or([None; 2], |ring| ring.cqs)
    }

    /// Records who it is, and again when that changes.
    pub fn introduce(&mut self, describer: &mut Describer, records: &mut Vec<Record>) {
        let mut is_news = !std::mem::replace(&mut self.is_introduced, true);
        if let Source::Qp(qp, tx_queue) = &mut self.source
            && (self.descriptions_left > 0 || (describer.interfaces.changed && !qp.user))
            && let Some(device) = describer.pass.device_at(qp.identity.device)
        {
            self.descriptions_left = self.descriptions_left.saturating_sub(1);
            let super::describe::Description {
                info: found,
                watched_by,
            } = describer.describe(device, qp);
            // A connection's id goes before its QP does, and what it told us still holds.
            let known = &self.info;
            let info = QueueInfo {
                generation: known.generation,
                port: found.port.or(known.port),
                peer: found.peer.or(known.peer.clone()),
                rqpn: known.rqpn,
                job: known.job.clone(),
                loopback: found.loopback.or(known.loopback),
                owner: found.owner.or(known.owner.clone()),
                netdev: found.netdev.or(known.netdev.clone()),
                txq: found.txq.or(known.txq),
                serves: found.serves.or(known.serves.clone()),
                ..found
            };
            if info != **known {
                (self.info, is_news) = (Arc::new(info), true);
            }
            *tx_queue = watched_by.map(Box::new).or(tx_queue.take());
        }
        if is_news {
            records.push(self.info_record(describer.pass.t));
        }
    }

    /// Gives a record if that is news.
    pub fn lead_to(&mut self, t: BootTime, peer: Option<Peer>, rqpn: Qpn) -> Option<Record> {
        let (rqpn, known) = (Some(rqpn), &self.info);
        if (&known.peer, known.rqpn) == (&peer, rqpn) {
            return None;
        }
        self.info = QueueInfo {
            peer,
            rqpn,
            ..QueueInfo::clone(known)
        }
        .into();
        Some(self.info_record(t))
    }

    pub fn info_record(&self, t: BootTime) -> Record {
        let (id, info) = (self.id, self.info.clone());
        Record::Queue { t, id, info }
    }

    pub fn sample_record(&self, t: BootTime) -> Option<Record> {
        let (id, sample) = (self.id, self.recorded.clone()?);
        Some(Record::Sample { t, id, sample })
    }

    pub fn unannounced_tx_ring(&mut self) -> Option<(TxQueue, RingAddresses)> {
        let tx_queue = self.source.tx_queue()?;
        Some((tx_queue, self.ring.as_mut().ok()?.announce(self.address)?))
    }

    pub fn read_timeouts(&mut self, memory: &dyn KernelMemory) {
        if let Some(Ok(timeouts)) = self.source.tx_queue().map(|own| own.timeouts(memory)) {
            self.is_resting &= self.timeouts == timeouts;
            self.timeouts = timeouts;
        }
    }

    pub fn read(
        &mut self,
        memory: &dyn KernelMemory,
        pass: &Pass,
        driver: Option<&dyn Driver>,
        cqs: &mut Cqs,
    ) -> ReadResult<()> {
        self.read_timeouts(memory);
        let Ok(ring) = &mut self.ring else {
            return Ok(());
        };
        let (state_before, qp) = (ring.qp_state(), pass.core().zip(self.source.qp()));
        let had_reading = ring.reading.is_some();
        // Before the ring, whose requests may not have been fetched ahead.
        if let Some(now) =
            driver.and_then(|driver| NonZeroU64::new(driver.incarnation(memory, self.address)?))
            && self.incarnation.replace(now).is_some_and(|own| own != now)
        {
            return Err(ReadError::Replaced);
        }
        let confirm = || qp.map_or(Ok(()), |(core, qp)| core.confirm(memory, &qp.identity));
        let is_news = ring.read(memory, confirm);
        self.is_resting &= is_news == Ok(false);
        if ring.tail_moved {
            cqs.note_moved_ring(ring.cqs[0]);
        }
        if is_news? && let Some(reading) = &ring.reading {
            if had_reading && state_before != reading.qp_state {
                self.descriptions_left = self.descriptions_left.max(1);
            }
            if self.info.user {
                (self.counter).note_library(reading.ring.head, || ring.reader.posted(memory));
            }
            self.counter.note_ring(reading, ring.outstanding);
        }
        Ok(())
    }

    /// Records the sample if it differs from the last.
    pub fn record(
        &mut self,
        pass: &Pass,
        settings: &Settings,
        cqs: &mut Cqs,
        probes: Option<&Probes>,
        records: &mut Vec<Record>,
    ) {
        let slots = probes.map(|probes| &probes.slots);
        let (has_new_counts, keys) = (self.counter.update(slots), self.cqs());
        if self.is_resting && !has_new_counts && !cqs.show_completions(&keys) {
            return;
        }
        let had_failure = self.failure;
        self.follow_failure(cqs);
        if self.failure.is_some() {
            cqs.note_failure(&keys);
        }
        let has_failed = self.failure.is_some();
        let standing = (self.ring.as_ref().ok()).filter(|ring| has_failed || !ring.tail_moved);
        if let Some((peer, rqpn)) = standing.and_then(|ring| ring.reader.far_end()) {
            records.extend(self.lead_to(pass.t, Some(peer), rqpn));
        }
        let (mut sample, tail_moved) = match (&self.ring, &mut self.backlog) {
            (Ok(ring), _) => (ring.sample(), ring.tail_moved),
            (_, Some(backlog)) => {
                let hooked = || probes?.hooked(self.source.qp()?.identity.device);
                let losses = hooked().map_or(Losses::Some, |device| device.losses);
                backlog.sample(
                    &self.counter.counts().unpack(),
                    self.counter.resets(),
                    losses,
                )
            }
            (Err(reason), None) => (unobserved(Some(reason.clone())), false),
        };
        sample.resets = self.counter.resets();
        if !settings.mode().is_dump() {
            sample.counts = self.counter.counts();
        }
        self.add_totals(&mut sample);
        if sample.unobserved.is_none() {
            let is_due = [sample.awaits_progress(), sample.receives > Some(0)];
            [sample.send_cq, sample.recv_cq] = [Side::Send, Side::Recv].map(|side| {
                let (key, is_due) = (keys[side as usize], is_due[side as usize]);
                cqs.state(pass.memory, key, (&self.info, side), is_due)
            });
        }
        // Only when it moves, or a busy queue would make news of each idle one on its CQ.
        if self.info.user && sample.ring.is_some_and(|ring| !ring.hides_laps) {
            let now = tail_moved
                .then(|| cqs.total(pass.memory, keys[0]))
                .flatten();
            sample.send_cq_total = now
                .map(Box::new)
                .or_else(|| self.recorded.as_ref()?.send_cq_total.clone());
        }
        let bears_on_cq = sample.send_cq.is_some() || sample.recv_cq.is_some();
        sample.process = bears_on_cq.then(|| self.process_state(pass)).flatten();

        let is_suspect = !tail_moved && (sample.awaits_progress() || sample.recv_cq.is_some());
        let is_new_cause = self.failure != had_failure
            && self.failure.is_some_and(|f| f.status != WcStatus::FLUSHED);
        let (t, id, slot) = (pass.t, self.id, || self.counter.latest_slot(slots));
        let steps = (self.recorder).follow(pass, settings, is_suspect, is_new_cause, slot);
        records.extend(steps.map(|steps| Record::History { t, id, steps }));

        let is_calm = !(tail_moved || bears_on_cq || sample.awaits_progress())
            && (sample.unobserved.is_none() || (self.ring.is_err() && self.backlog.is_none()))
            && sample.failure.is_none()
            && sample.receives.is_none();
        self.is_resting = !self.record_sample(t, sample, records) && is_calm;
    }

    fn add_totals(&self, sample: &mut Sample) {
        (sample.failure, sample.timeouts) = (self.failure, self.timeouts);
        sample.latency = self.counter.latency();
    }

    fn process_state(&self, pass: &Pass) -> Option<ProcessState> {
        let core = pass.core().filter(|_| self.info.user)?;
        let task = match &self.source {
            Source::Untracked(task) => *task,
            source => core.task_of(pass.memory, source.qp()?),
        };
        Some(
            match task.and_then(|task| core.is_task_stopped(pass.memory, task)) {
                Some(true) => ProcessState::Stopped,
                _ => ProcessState::Running,
            },
        )
    }

    /// No probe sees a process's completions, and it may exit on the first that fails. Its pages
    /// are freed by now, but as a rule still hold what they did.
    pub fn leaves_cqs_to_read(&self) -> bool {
        self.info.user && self.recorded.is_some()
    }

    pub fn close(&mut self, pass: &Pass, cqs: &mut Cqs, records: &mut Vec<Record>) {
        let (t, id) = (pass.t, self.id);
        if self.leaves_cqs_to_read() {
            self.follow_failure(cqs);
            cqs.leave(&self.cqs());
        }
        self.counter.update(None);
        if let Some(failure) = self.counter.take_failure() {
            self.note_failure(failure);
            let slot = self.counter.latest_slot(None);
            let steps = slot.map(|slot| history::steps(&slot, &pass.jiffies));
            records.extend(steps.map(|steps| Record::History { t, id, steps }));
        }
        let mut sample = self.recorded.as_deref().cloned().unwrap_or_default();
        sample.counts = self.counter.counts();
        self.add_totals(&mut sample);
        self.record_sample(t, sample, records);
        records.push(Record::Closed { t, id });
    }

    /// Tells whether it was news.
    fn record_sample(&mut self, t: BootTime, sample: Sample, records: &mut Vec<Record>) -> bool {
        let is_news = self.recorded.as_deref() != Some(&sample);
        if is_news {
            self.recorded = Some(Arc::new(sample));
            records.extend(self.sample_record(t));
        }
        is_news
    }

    fn note_failure(&mut self, failure: Failure) {
        let is_better = |known: Failure| {
            known.status == WcStatus::FLUSHED
                || (known.status == failure.status && known.side.is_none())
        };
        if self.failure.is_none_or(is_better) {
            self.failure = Some(failure);
        }
    }

    fn follow_failure(&mut self, cqs: &mut Cqs) {
        let Ok(ring) = &self.ring else {
            if let Some(failure) = self.counter.take_failure() {
                self.note_failure(failure);
            }
            return;
        };
        let (Some(reading), keys) = (ring.reading, ring.cqs) else {
            return;
        };
        // A failed QP flushes its receives, and a failed send has moved the head.
        let has_receives = ring.receives() > Some(0) && reading.qp_state != Some(QpState::Err);
        let is_unused = reading.ring.head == 0 && reading.recv.is_none_or(|(head, _)| head == 0);
        let looks_sound = has_receives || is_unused;
        let is_stale_flush = |failure: Failure| failure.status == WcStatus::FLUSHED && looks_sound;
        let resets_before = self.recorded.as_ref().map(|sample| sample.resets);
        let has_restarted = resets_before.is_some_and(|resets| resets != self.counter.resets());
        if has_restarted || self.failure.is_some_and(is_stale_flush) {
            self.failure = None;
        }
        for side in [Side::Send, Side::Recv] {
            match cqs.latest(keys[side as usize], self.info.lqpn, side) {
                Some(Latest::Succeeded) => {
                    self.failure = self.failure.filter(|failure| failure.side != Some(side))
                }
                // These may be left from an earlier QP of this number, or from before a reset.
                Some(_) if has_restarted || (self.recorded.is_none() && looks_sound) => {}
                Some(Latest::Failed(failure)) => {
                    self.counter.note_side(&failure);
                    self.note_failure(failure);
                }
                None => {}
            }
        }
        if let Some(failure) = self.counter.take_failure() {
            self.note_failure(failure);
        }
    }
}
