//! One queue from pass to pass: reads it, and states what changed.

use tracer_common::RingAddresses;

use super::Pass;
use super::cqs::{CqKeys, Cqs, Latest};
use super::describe::Describer;
use super::history::Recorder;
use super::interfaces::Interfaces;
use super::tally::{Counted, Tally};
use crate::collect::node::Node;
use crate::collect::probes::SlotTable;
use crate::drivers::ib_core::Qp;
use crate::drivers::netdev::TxQueue;
use crate::drivers::{Outstanding, RingReading, SendRing};
use crate::target::prefetch::Script;
use crate::target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use crate::trace::{
    BootTime, Failure, ProcessState, QpState, QueueId, QueueInfo, Record, Sample, Settings, Side,
    WcStatus,
};

/// A new QP gets its port and its peer over its first moments.
const YOUNG_PASSES: u8 = 3;

pub struct Queue {
    script: Script,
    state: State,
}

pub struct State {
    pub id: QueueId,
    pub address: KernelAddress,
    pub listed_at: KernelAddress,
    pub first_seen: BootTime,
    pub info: QueueInfo,
    pub qp: Option<Qp>,
    /// Its reader, or why it has none.
    pub ring: Result<Box<dyn SendRing>, String>,
    pub cqs: CqKeys,
    pub tx_queue: Option<TxQueue>,
    pub ring_addresses: Option<RingAddresses>,
    pub tally: Tally,
    /// Its table could not be read in this pass, so it may be gone.
    pub unlisted: Option<ReadError>,
    pub recorder: Recorder,
    descriptions_left: u8,
    is_introduced: bool,
    is_announced: bool,
    /// The last reading that worked, and whether this pass's did.
    reading: Option<RingReading>,
    error: Option<ReadError>,
    outstanding: Option<Outstanding>,
    tail_moved: bool,
    timeouts: u32,
    failure: Option<Failure>,
    stated: Option<Sample>,
    /// Its last sample owed nothing and was no news, and it has read the same since.
    is_resting: bool,
}

impl std::ops::Deref for Queue {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl std::ops::DerefMut for Queue {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Queue {
    pub fn new(
        id: QueueId,
        address: KernelAddress,
        info: QueueInfo,
        t: BootTime,
        predates_us: bool,
        counted: Counted,
    ) -> Self {
        let state = State {
            id,
            address,
            listed_at: address,
            first_seen: t,
            info,
            qp: None,
            ring: Err("it came and went between two samples".to_owned()),
            cqs: [None; 2],
            tx_queue: None,
            ring_addresses: None,
            tally: Tally::new(counted, predates_us),
            unlisted: None,
            recorder: Recorder::default(),
            descriptions_left: if predates_us { 1 } else { YOUNG_PASSES },
            is_introduced: false,
            is_announced: false,
            reading: None,
            error: None,
            outstanding: None,
            tail_moved: false,
            timeouts: 0,
            failure: None,
            stated: None,
            is_resting: false,
        };
        Self {
            script: Script::default(),
            state,
        }
    }

    pub fn with_script(&mut self) -> (&mut Script, &mut State) {
        (&mut self.script, &mut self.state)
    }
}

impl State {
    /// States who it is, and again when that changes.
    pub fn introduce(
        &mut self,
        pass: &Pass,
        describer: &mut Describer,
        interfaces: &Interfaces,
        records: &mut Vec<Record>,
    ) {
        let mut is_news = !self.is_introduced;
        if let Some(qp) = self
            .qp
            .filter(|qp| self.descriptions_left > 0 || (interfaces.changed && !qp.user))
            && let Some(device) = pass
                .devices
                .into_iter()
                .flatten()
                .find(|device| device.address == qp.identity.device)
        {
            self.descriptions_left = self.descriptions_left.saturating_sub(1);
            let (found, tx_queue) = describer.describe(pass, interfaces, device, &qp);
            // A connection's id goes before its QP does, and what it told us still holds.
            let known = self.info.clone();
            self.info = QueueInfo {
                generation: known.generation,
                port: found.port.or(known.port),
                peer: found.peer.or(known.peer.clone()),
                owner: found.owner.or(known.owner.clone()),
                netdev: found.netdev.or(known.netdev.clone()),
                txq: found.txq.or(known.txq),
                ..found
            };
            self.tx_queue = tx_queue.or(self.tx_queue);
            is_news |= self.info != known;
        }
        if is_news {
            self.state_info(pass.t, records);
        }
    }

    pub fn state_info(&mut self, t: BootTime, records: &mut Vec<Record>) {
        self.is_introduced = true;
        records.push(Record::Queue {
            t,
            id: self.id,
            info: Box::new(self.info.clone()),
        });
    }

    pub fn unannounced_tx_ring(&mut self) -> Option<(TxQueue, RingAddresses)> {
        let ring = self.tx_queue.zip(self.ring_addresses)?;
        (!std::mem::replace(&mut self.is_announced, true)).then_some(ring)
    }

    /// Reads the same ring by other offsets from now on.
    pub fn read_with(&mut self, ring: Box<dyn SendRing>, addresses: RingAddresses) {
        (self.ring, self.ring_addresses) = (Ok(ring), Some(addresses));
        self.is_announced = false;
    }

    pub fn restate(&self, t: BootTime, records: &mut Vec<Record>) {
        records.push(Record::Queue {
            t,
            id: self.id,
            info: Box::new(self.info.clone()),
        });
        let sample = self.stated.clone().map(Box::new);
        records.extend(sample.map(|sample| Record::Sample {
            t,
            id: self.id,
            sample,
        }));
    }

    pub fn read_timeouts(&mut self, memory: &dyn KernelMemory) {
        if let Some(timeouts) = self.tx_queue.and_then(|queue| queue.timeouts(memory).ok()) {
            self.is_resting &= self.timeouts == timeouts;
            self.timeouts = timeouts;
        }
    }

    pub fn is_replaced(&self) -> bool {
        self.error == Some(ReadError::Replaced)
    }

    pub fn read(&mut self, memory: &dyn KernelMemory, node: &Node, cqs: &mut Cqs) {
        self.read_timeouts(memory);
        self.error = self
            .unlisted
            .take()
            .or_else(|| self.read_ring(memory, node).err());
        self.is_resting &= self.error.is_none() && self.ring.is_ok();
        if self.tail_moved {
            cqs.note_moved_ring(self.cqs[0]);
        }
    }

    fn read_ring(&mut self, memory: &dyn KernelMemory, node: &Node) -> ReadResult<()> {
        let Ok(ring) = &mut self.ring else {
            return Ok(());
        };
        let (before, reading) = (self.reading, ring.read(memory)?);
        let outstanding = match self.outstanding {
            _ if reading.ring.outstanding == 0 => Some(Outstanding::default()),
            Some(known)
                if before.is_some_and(|before| {
                    (before.ring, before.progress) == (reading.ring, reading.progress)
                }) =>
            {
                Some(known)
            }
            _ => ring.inspect(memory)?,
        };
        if let Some((core, qp)) = node.core.as_ref().zip(self.qp) {
            core.confirm(memory, &qp.identity)?;
        }
        self.is_resting &=
            (before, self.outstanding) == (Some(reading), outstanding) && !reading.restarted;
        if self.is_resting {
            return Ok(());
        }
        if before.is_some_and(|before| before.qp_state != reading.qp_state) {
            self.descriptions_left = self.descriptions_left.max(1);
        }
        self.tail_moved = before.is_some_and(|before| {
            (before.ring.tail, before.progress) != (reading.ring.tail, reading.progress)
        });
        self.tally.note_ring(&reading, outstanding);
        (self.reading, self.outstanding) = (Some(reading), outstanding);
        Ok(())
    }

    /// States the sample if it differs from the last.
    pub fn state(
        &mut self,
        pass: &Pass,
        settings: &Settings,
        cqs: &mut Cqs,
        slots: Option<&SlotTable>,
        records: &mut Vec<Record>,
    ) {
        let has_new_counts = self.tally.update(slots);
        if self.is_resting && !has_new_counts && !cqs.show_completions(&self.cqs) {
            return;
        }
        let had_failure = self.failure;
        self.follow_failure(cqs);
        let mut sample = self.sample();
        if sample.unobserved.is_none() {
            let (is_due, lqpn) = (sample.awaits_progress(), self.info.lqpn);
            sample.send_cq = cqs.state(pass.memory, self.cqs[0], (lqpn, Side::Send), is_due);
            sample.recv_cq = cqs.state(
                pass.memory,
                self.cqs[1],
                (lqpn, Side::Recv),
                sample.receives > Some(0),
            );
            if sample.send_cq.is_some() || sample.recv_cq.is_some() {
                sample.process = self.process_state(pass);
            }
        }
        let is_suspect = !self.tail_moved && (sample.awaits_progress() || sample.recv_cq.is_some());
        let is_new_cause = self.failure != had_failure
            && self.failure.is_some_and(|f| f.status != WcStatus::FLUSHED);
        let slot = || self.tally.latest_slot(slots);
        if let Some(steps) = self
            .recorder
            .follow(pass, settings, is_suspect, is_new_cause, slot)
        {
            records.push(Record::History {
                t: pass.t,
                id: self.id,
                steps,
            });
        }
        let is_calm = !self.tail_moved
            && !sample.awaits_progress()
            && sample.unobserved.is_none()
            && sample.failure.is_none()
            && sample.receives.is_none()
            && sample.send_cq.is_none()
            && sample.recv_cq.is_none();
        let is_news = self.state_sample(pass.t, sample, records);
        self.is_resting = is_calm && !is_news;
    }

    fn process_state(&self, pass: &Pass) -> Option<ProcessState> {
        let (core, qp) = pass.node.core.as_ref().zip(self.qp.filter(|qp| qp.user))?;
        Some(match core.is_process_stopped(pass.memory, &qp) {
            Some(true) => ProcessState::Stopped,
            _ => ProcessState::Running,
        })
    }

    pub fn close(&mut self, pass: &Pass, records: &mut Vec<Record>) {
        self.tally.update(None);
        if let Some(failure) = self.tally.take_failure() {
            self.note_failure(failure);
            let steps = self
                .tally
                .latest_slot(None)
                .map(|slot| super::history::steps(&slot, &pass.jiffies));
            records.extend(steps.map(|steps| Record::History {
                t: pass.t,
                id: self.id,
                steps,
            }));
        }
        let sample = Sample {
            counts: self.tally.counts().clone(),
            failure: self.failure,
            timeouts: self.timeouts,
            ..self.stated.clone().unwrap_or_default()
        };
        self.state_sample(pass.t, sample, records);
        records.push(Record::Closed {
            t: pass.t,
            id: self.id,
        });
    }

    /// Tells whether it was news.
    fn state_sample(&mut self, t: BootTime, sample: Sample, records: &mut Vec<Record>) -> bool {
        let is_news = self.stated.as_ref() != Some(&sample);
        if is_news {
            self.stated = Some(sample.clone());
            records.push(Record::Sample {
                t,
                id: self.id,
                sample: Box::new(sample),
            });
        }
        is_news
    }

    fn sample(&self) -> Sample {
        let doubt = self.reading.and_then(|reading| reading.doubt);
        let reading = self
            .reading
            .filter(|_| self.error.is_none() && doubt.is_none());
        let is_opaque = reading.is_some_and(|reading| !reading.ring.full)
            && self.outstanding.is_none()
            && !self.tail_moved;
        let qp_state = reading.and_then(|reading| reading.qp_state);
        Sample {
            ring: reading.map(|reading| reading.ring),
            progress: reading.and_then(|reading| reading.progress),
            frees_unsignaled: reading.is_some_and(|reading| reading.frees_unsignaled),
            signaled: reading
                .and(self.outstanding)
                .map(|outstanding| outstanding.signaled),
            receives: self.receives().filter(|_| qp_state == Some(QpState::Err)),
            qp_state,
            resets: self.tally.resets(),
            send_cq: None,
            recv_cq: None,
            process: None,
            failure: self.failure,
            timeouts: self.timeouts,
            counts: self.tally.counts().clone(),
            unobserved: match (&self.ring, self.error) {
                (Err(reason), _) => Some(reason.clone()),
                (_, Some(error)) => Some(format!("cannot read its ring: {error}")),
                _ if is_opaque && qp_state != Some(QpState::Err) => {
                    Some("cannot tell whether its outstanding requests are signaled".to_owned())
                }
                _ => doubt.map(str::to_owned),
            },
        }
    }

    fn receives(&self) -> Option<u32> {
        self.reading?
            .recv
            .map(|(head, tail)| head.wrapping_sub(tail))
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
        let Some(reading) = self.reading else {
            return;
        };
        // A failed QP flushes its receives, and a failed send has moved the head.
        let has_receives = self.receives() > Some(0) && reading.qp_state != Some(QpState::Err);
        let is_unused = reading.ring.head == 0 && reading.recv.is_none_or(|(head, _)| head == 0);
        let is_stale_flush =
            |failure: &Failure| failure.status == WcStatus::FLUSHED && (has_receives || is_unused);
        let has_restarted = self
            .stated
            .as_ref()
            .is_some_and(|stated| stated.resets != self.tally.resets());
        if has_restarted || self.failure.as_ref().is_some_and(is_stale_flush) {
            self.failure = None;
        }
        for side in [Side::Send, Side::Recv] {
            match cqs.latest(self.cqs[side as usize], self.info.lqpn, side) {
                Some(Latest::Succeeded) => {
                    self.failure = self.failure.filter(|failure| failure.side != Some(side))
                }
                // These may be left from an earlier QP of this number, or from before a reset.
                Some(Latest::Failed(_)) if has_restarted => {}
                Some(Latest::Failed(_)) if self.stated.is_none() && (has_receives || is_unused) => {
                }
                Some(Latest::Failed(failure)) => {
                    self.tally.note_side(&failure);
                    self.note_failure(failure);
                }
                None => {}
            }
        }
        if let Some(failure) = self.tally.take_failure() {
            self.note_failure(failure);
        }
    }
}
