//! What the detector wants a second look at. The answers come back as records.
//!
//! A question to an adapter is a firmware command, so each is put only when something is suspected
//! and its verdict needs the answer.

use std::collections::BTreeSet;
use std::time::Duration;

use qptrace_trace::{PortName, QpQuestion, Question, QueueId};

use super::port::Port;
use super::progress::Since;
use super::queue::Due;
use super::{Detector, Queue};

/// A scan waits no longer than this for the adapter's answers.
const PATIENCE_WITH_ADAPTERS: Duration = Duration::from_secs(10);

/// What the adapters may be asked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Queries {
    Nothing,
    /// Only about queues that are stuck. Unconfirmed requests and empty receive rings are left
    /// alone, as they can never show a fault of the node.
    AboutNode,
    #[default]
    AboutAll,
}

impl Detector {
    /// All that the detector wants to know after this pass. Questions about QPs come in the order in
    /// which they should be put.
    pub fn take_questions(&mut self) -> Vec<Question> {
        let mut questions = Vec::new();
        let name = |(device, port): (&str, u32)| PortName {
            device: device.to_owned(),
            port,
        };
        questions.extend(
            self.take_queues_of_interest()
                .into_iter()
                .map(Question::OldestRequest),
        );
        questions.extend(self.qp_questions().into_iter().map(Question::QpContext));
        questions.extend(
            self.ports_of_interest()
                .into_iter()
                .map(name)
                .map(Question::PortCounters),
        );
        questions.extend(
            self.ports_with_empty_rings()
                .into_iter()
                .map(name)
                .map(Question::PortRefusals),
        );
        questions
    }

    pub fn limit_queries(&mut self, queries: Queries) {
        self.queries = queries;
    }

    /// The run is about to end, so a queue that rests can no longer be left to move by itself.
    pub fn expect_end(&mut self) {
        self.is_ending = true;
    }

    /// Whether a queue is due to be asked about, and has had no answer in its present rest.
    pub fn has_unasked_queue(&self) -> bool {
        let mut questions = self.questions();
        questions.any(|(queue, due)| due.at <= self.now() && queue.awaits_first_answer())
    }

    /// Early enough that the answer is there when the verdict is due. A scan has no time to wait
    /// and see whether what it finds standing moves by itself.
    fn is_worth_asking(&self, since: Since, after: Duration) -> bool {
        let interval = self.header.settings.interval();
        let after = if since.is_lower_bound {
            interval.min(after)
        } else {
            after
        };
        self.now().since(since.t) >= after
    }

    fn standing(&self) -> impl Iterator<Item = (&Queue, Since)> {
        let half = self.header.settings.stall_after() / 2;
        let least = half.min(self.header.settings.interval());
        let suspects = self.suspects_for(least).into_iter();
        let queues = suspects.filter_map(|id| self.queues.get(&id));
        let clocks = queues.filter_map(|queue| Some((queue, queue.progress.ring?)));
        clocks.filter(move |(_, since)| self.is_worth_asking(*since, half))
    }

    fn port_of<'a>(&'a self, queue: &'a Queue) -> Option<((&'a str, u32), &'a Port)> {
        let device = queue.info.device.as_str();
        let adapter = self.adapters.get(device)?;
        let number = adapter.port_of(&queue.info)?;
        Some(((device, number), adapter.ports.get(&number)?))
    }

    /// The ports whose counters a stall's finding lacks, or is about to.
    pub(crate) fn ports_of_interest(&self) -> BTreeSet<(&str, u32)> {
        let mut wanted = BTreeSet::new();
        if self.queries == Queries::Nothing {
            return wanted;
        }
        for (queue, since) in self.standing() {
            if let Some((name, port)) = self.port_of(queue)
                && port.wants_readings(since.t, queue.info.may_retry().then_some(self.now()))
            {
                wanted.insert(name);
            }
        }
        wanted
    }

    /// The ports of which only the counter of refused senders is wanted. An empty receive ring is
    /// the resting state of NCCL's QPs, so these are asked about for as long as a job runs.
    pub(crate) fn ports_with_empty_rings(&self) -> BTreeSet<(&str, u32)> {
        let mut wanted = BTreeSet::new();
        if self.queries != Queries::AboutAll {
            return wanted;
        }
        let stall_after = self.header.settings.stall_after();
        for queue in (self.without_receives.iter()).filter_map(|id| self.queues.get(id)) {
            if let Some(&(since, _)) = queue.no_receives.as_deref()
                && self.is_worth_asking(since, stall_after)
                && let Some((name, port)) = self.port_of(queue)
                && port.wants_refusals(since.t, self.now())
            {
                wanted.insert(name);
            }
        }
        wanted
    }

    /// The queues that have begun to stand, and whose oldest request is not yet known.
    pub(crate) fn take_queues_of_interest(&mut self) -> BTreeSet<QueueId> {
        let standing = self.standing();
        let new = standing.filter(|(queue, _)| !queue.was_asked_about);
        let ids: BTreeSet<_> = new.map(|(queue, _)| queue.id).collect();
        for id in &ids {
            if let Some(queue) = self.queues.get_mut(id) {
                queue.was_asked_about = true;
            }
        }
        ids
    }

    /// When to ask the adapter about one of a process's QPs, if at all.
    pub(super) fn next_question(&self, queue: &Queue) -> Option<Due> {
        if self.queries == Queries::Nothing || !queue.can_be_asked_about() {
            return None;
        }
        let settings = &self.header.settings;
        let mut about_far_end = queue.far_end_question(settings);
        if self.queries == Queries::AboutNode {
            return about_far_end;
        }
        // Whoever scans one job suspects it, and a join of nodes may need both ends of a wait.
        if settings.filtered && self.is_scan() && queue.may_learn_far_end() {
            about_far_end = about_far_end.or(self.unmoved_process_question(queue));
        }
        let overdue_at = if self.is_ending {
            let rest = queue.present_rest();
            rest.map(|(since, _)| since.t + settings.stall_after())
        } else {
            self.overdue_at(queue)
        };
        let about_requests = overdue_at.and_then(|at| queue.context_question(at, settings));
        let questions = about_far_end.into_iter().chain(about_requests);
        questions.min_by_key(|question| question.at)
    }

    fn questions(&self) -> impl Iterator<Item = (&Queue, Due)> {
        let candidates = self.jobs.query_candidates.iter();
        let queues = candidates.filter_map(|id| self.queues.get(id));
        queues.filter_map(|queue| Some((queue, self.next_question(queue)?)))
    }

    /// Those that are due, the most telling first: of a stall, then of a process that stands still.
    pub(crate) fn qp_questions(&self) -> Vec<QpQuestion> {
        let due = self.questions().filter(|(_, due)| due.at <= self.now());
        let mut queues: Vec<_> = due.collect();
        queues.sort_by_cached_key(|(queue, due)| {
            let stands = queue.progress.ring.is_some() || queue.sample.unconfirmed > 0;
            let is_moving = self.has_process_just_moved(queue);
            (queue.stall.is_none(), !stands, is_moving, due.at)
        });
        let questions = queues.into_iter().filter_map(|(queue, _)| {
            Some(QpQuestion {
                id: queue.id,
                device: queue.info.device.clone(),
                port: queue.info.port?,
                lqpn: queue.info.lqpn?,
                blocks: queue.sample.ring.map_or(0, |ring| ring.capacity),
                lacks_far_end: queue.lacks_far_end(),
            })
        });
        questions.collect()
    }

    /// Whether a scan that ended now would leave a queue unconfirmed that could be asked about.
    pub fn awaits_contexts(&self) -> bool {
        self.observed_for() < self.header.settings.stall_after() + PATIENCE_WITH_ADAPTERS
            && self.questions().any(|(_, due)| due.is_awaited)
    }
}
