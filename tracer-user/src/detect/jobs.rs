//! Processes as a whole: whether anything of one moves, whether it is stopped, and which of its
//! QPs the adapter should be asked about.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Serialize;

use super::progress::Since;
use super::{Detector, Finding, FindingId, Outcome, Queue, Scope, Unobserved, Verdict};
use crate::trace::{BootTime, Job, QpState, Qpn, QueueId, Record, TaskState, millis};

/// A process that stands for this many times `--stall-after` is still, whatever it did before.
const LONGEST_PAUSE: u32 = 30;
/// A scan waits no longer than this for the adapter's answers.
const PATIENCE_WITH_ADAPTERS: Duration = Duration::from_secs(10);
const NO_PROGRESS: &str = "this job made no progress, and the fabric cannot be cleared: its last \
                           requests asked for no completion, and the adapter has not confirmed them";

struct Process {
    queues: BTreeSet<QueueId>,
    /// When a ring of it last moved, or it was first seen.
    moved: Since,
    longest_pause: Duration,
    task: (TaskState, Since),
    stop: Option<FindingId>,
    last_stop: Option<FindingId>,
}

#[derive(Default)]
pub struct Jobs {
    processes: BTreeMap<u32, Process>,
    /// The queues that may have a question, now or later.
    curious: BTreeSet<QueueId>,
}

/// A process that has open queues.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProcessSummary {
    pub pid: u32,
    pub owner: Option<String>,
    pub job: Option<Box<Job>>,
    pub task: TaskState,
    /// For how long nothing of it has moved, if that is unlike it.
    pub still_ms: Option<u64>,
    pub unconfirmed: u64,
    /// Its queues that are stalled, have failed, or were not observed.
    pub queues_in_doubt: usize,
}

/// About one QP, for its adapter.
#[derive(Clone, Debug, PartialEq)]
pub struct QpQuestion<'a> {
    pub id: QueueId,
    pub device: &'a str,
    pub port: u32,
    pub lqpn: Qpn,
    /// The size of its send ring.
    pub blocks: u32,
    pub lacks_far_end: bool,
}

impl Process {
    fn note_movement(&mut self, t: BootTime) {
        self.longest_pause = self.longest_pause.max(t.since(self.moved.t));
        self.moved = Since {
            t,
            is_lower_bound: false,
        };
    }

    /// A job may compute between its messages, so a pause counts once it outlasts those before.
    fn still_for(&self, now: BootTime, stall_after: Duration) -> Option<Duration> {
        let usual = (self.longest_pause.saturating_mul(2))
            .clamp(stall_after, stall_after.saturating_mul(LONGEST_PAUSE));
        let pause = now.since(self.moved.t);
        (pause >= usual || (self.moved.is_lower_bound && !pause.is_zero())).then_some(pause)
    }
}

impl Detector {
    /// Follows the rest of the detector's work on a record.
    pub(super) fn follow_jobs(&mut self, record: &Record) {
        let is_lower_bound = self.ticks.is_none();
        match *record {
            Record::Queue { t, id, ref info } if info.user => {
                let now = Since { t, is_lower_bound };
                self.jobs.curious.insert(id);
                let Some(pid) = info.pid else { return };
                let process = self.jobs.processes.entry(pid).or_insert(Process {
                    queues: BTreeSet::new(),
                    moved: now,
                    longest_pause: Duration::ZERO,
                    task: (TaskState::Running, now),
                    stop: None,
                    last_stop: None,
                });
                if process.queues.insert(id) && !is_lower_bound {
                    process.note_movement(t);
                }
            }
            Record::Sample { t, id, .. } if !self.jobs.processes.is_empty() => {
                self.follow_user_sample(id, Since { t, is_lower_bound })
            }
            Record::Context { t, id, context } => {
                let now = self.now().max(t);
                self.with_queue(id, now, |queue, at, findings| {
                    queue.take_context((t, context), (now, at.settings), findings)
                });
            }
            Record::Process { t, pid, state } => {
                let process = self.jobs.processes.get_mut(&pid);
                if let Some(process) = process.filter(|own| own.task.0 != state) {
                    process.task = (state, Since { t, is_lower_bound });
                    (self.findings).end(&mut process.stop, Outcome::Recovered, t);
                }
            }
            Record::Tick { t, .. } => self.judge_processes(t),
            _ => {}
        }
    }

    fn follow_user_sample(&mut self, id: QueueId, now: Since) {
        let Some(pid) = self.queues.get(&id).and_then(|queue| queue.info.pid) else {
            return;
        };
        let has_moved = self.with_queue(id, now.t, |queue, _, findings| {
            queue.follow_standstill(now, findings)
        });
        self.jobs.curious.insert(id);
        if let (Some(true), Some(process)) = (has_moved, self.jobs.processes.get_mut(&pid)) {
            process.note_movement(now.t);
        }
    }

    /// Comes before a queue is closed.
    pub(super) fn leave_process(&mut self, id: QueueId, t: BootTime) -> Option<()> {
        let pid = self.queues.get(&id)?.info.pid?;
        let process = self.jobs.processes.get_mut(&pid)?;
        process.queues.remove(&id).then(|| process.note_movement(t));
        if process.queues.is_empty() {
            (self.findings).end(&mut process.stop, Outcome::Destroyed, t);
            self.jobs.processes.remove(&pid);
        }
        Some(())
    }

    fn judge_processes(&mut self, t: BootTime) {
        let (settings, queues, findings) =
            (&self.header.settings, &self.queues, &mut self.findings);
        self.jobs.curious.retain(|id| {
            let Some(queue) = queues.get(id) else {
                return false;
            };
            if let Some(context) = queue.stuck_context() {
                findings.revise_if(queue.stall, |finding| {
                    finding.evidence.qp_context = Some(context);
                    finding.evidence.unsignaled_outstanding = Some(queue.sample.unconfirmed);
                });
            }
            queue.next_question(settings).is_some()
        });
        for process in self.jobs.processes.values_mut() {
            let (task, since) = process.task;
            if task != TaskState::Stopped || t.since(since.t) < settings.stall_after() {
                continue;
            }
            let own = || process.queues.iter().filter_map(|id| queues.get(id));
            let is_unpolled = |Queue { sample, .. }: &Queue| {
                let mut cqs = sample.send_cq.iter().chain(&sample.recv_cq);
                cqs.any(|cq| cq.waiting_for_queue > 0) && sample.qp_state != Some(QpState::Err)
            };
            // Only ranks hold others up, and `not-polled` says the same of one.
            if process.stop.is_none()
                && let Some(queue) = own().min_by_key(|queue| queue.info.rqpn.is_none())
                && queue
                    .info
                    .job
                    .as_ref()
                    .is_some_and(|job| job.rank.is_some())
                && !own().any(is_unpolled)
            {
                let finding = Finding::new(Verdict::RankStopped, Scope::Job, t);
                let finding = finding.about(queue.id, &queue.info).begun(since);
                process.stop = Some(findings.open_again(&mut process.last_stop, finding));
            }
            findings.age(process.stop, t);
        }
    }

    fn questions(&self) -> impl Iterator<Item = (&Queue, BootTime, bool)> {
        self.jobs.curious.iter().filter_map(|id| {
            let queue = self.queues.get(id)?;
            let (due, is_awaited) = queue.next_question(&self.header.settings)?;
            Some((queue, due, is_awaited))
        })
    }

    /// Those that are due, the most telling first: of a stall, then of a process that stands still.
    pub fn qp_questions(&self) -> Vec<QpQuestion<'_>> {
        let due = self.questions().filter(|(_, due, _)| *due <= self.now());
        let mut queues: Vec<_> = due.map(|(queue, due, _)| (queue, due)).collect();
        queues.sort_by_cached_key(|(queue, due)| {
            let process = queue.info.pid.and_then(|pid| self.jobs.processes.get(&pid));
            let stands = queue.progress.ring.is_some() || queue.sample.unconfirmed > 0;
            let is_moving = process.is_some_and(|own| own.moved.t == self.now());
            (queue.stall.is_none(), !stands, is_moving, *due)
        });
        let questions = queues.into_iter().filter_map(|(queue, _)| {
            Some(QpQuestion {
                id: queue.id,
                device: &queue.info.device,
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
            && self.questions().any(|(.., is_awaited)| is_awaited)
    }

    pub(super) fn processes(&self) -> Vec<ProcessSummary> {
        let (now, stall_after) = (self.now(), self.header.settings.stall_after());
        let processes = self.jobs.processes.iter().filter_map(|(&pid, process)| {
            let queues = || process.queues.iter().filter_map(|id| self.queues.get(id));
            let is_in_doubt = |queue: &&Queue| {
                queue.progress.ring.is_some()
                    || queue.sample.unobserved.is_some()
                    || (queue.sample.failure.is_some()
                        && queue.sample.qp_state != Some(QpState::Err))
            };
            let info = &queues().next()?.info;
            let is_lasting = now.since(process.task.1.t) >= stall_after / 2;
            Some(ProcessSummary {
                pid,
                owner: info.owner.clone(),
                job: info.job.clone(),
                task: if is_lasting {
                    process.task.0
                } else {
                    TaskState::Running
                },
                still_ms: process.still_for(now, stall_after).map(millis),
                unconfirmed: queues().map(|queue| u64::from(queue.unconfirmed())).sum(),
                queues_in_doubt: queues().filter(is_in_doubt).count(),
            })
        });
        processes.collect()
    }

    /// Nearly every idle connection is unconfirmed, so that counts only where nothing else moves.
    pub(super) fn unconfirmed_processes(&self) -> impl Iterator<Item = Unobserved> {
        let is_in_doubt = |own: &ProcessSummary| own.still_ms.is_some() && own.unconfirmed > 0;
        let processes = self.processes().into_iter().filter(is_in_doubt);
        processes.map(|process| Unobserved {
            pid: Some(process.pid),
            user: true,
            ..Unobserved::because(NO_PROGRESS)
        })
    }
}
