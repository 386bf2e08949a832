//! Follows the processes behind user queues: which job each belongs to, and whether it can run.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use qptrace_target::KernelAddress;
use qptrace_trace::{BootTime, Job, QueueInfo, Record, TaskState};

use super::Pass;
use super::table::QueueTable;
use crate::consumers::job::Tasks;

/// A queue, and the thread that made it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct OwnedQueue {
    queue: KernelAddress,
    task: KernelAddress,
}

struct Process {
    /// Some of these may have gone. They are weeded out when the list is full.
    queues: Vec<OwnedQueue>,
    /// What tells the thread's present uninterruptible sleep from a later one, as of the last pass.
    deep_sleep: Option<u64>,
    state: TaskState,
}

/// Where a process comes from.
#[derive(Default)]
struct Origin {
    job: Option<Job>,
    /// The pids of the processes above it.
    ancestors: Vec<u32>,
}

#[derive(Default)]
pub struct Processes {
    /// The reader of tasks is made when the first user queue appears.
    tasks: OnceCell<Option<Tasks>>,
    /// The origins that this pass has read, by pid.
    origins: BTreeMap<u32, Origin>,
    with_queues: BTreeMap<u32, Process>,
}

impl Processes {
    pub fn frame(&self, t: BootTime) -> impl Iterator<Item = Record> {
        self.with_queues
            .iter()
            .map(move |(&pid, process)| Record::Process {
                t,
                pid,
                state: process.state,
            })
    }

    fn origin(&mut self, pass: &Pass, pid: u32, task: KernelAddress) -> &Origin {
        self.origins.entry(pid).or_insert_with(|| {
            let open = || Tasks::new(&pass.readers.layouts.vmlinux, &pass.readers.symbols);
            match self.tasks.get_or_init(open) {
                Some(tasks) => Origin {
                    job: tasks.job(pass.memory, task),
                    ancestors: tasks.ancestors(pass.memory, task),
                },
                None => Origin::default(),
            }
        })
    }
}

impl QueueTable {
    /// Tells whether the new queue at `address` is selected. If a process's `task` has made the
    /// queue, `info` gets the job, and the process is followed from now on.
    pub fn admit(
        &mut self,
        pass: &Pass,
        address: KernelAddress,
        task: Option<KernelAddress>,
        info: &mut QueueInfo,
    ) -> bool {
        let (Some(pid), Some(task)) = (info.pid, task) else {
            return self.selection.has(info);
        };
        let origin = self.processes.origin(pass, pid, task);
        info.job = origin.job.clone().map(Box::new);
        if !self.selection.has_with_ancestors(info, &origin.ancestors) {
            return false;
        }
        let process = self.processes.with_queues.entry(pid).or_insert(Process {
            queues: Vec::new(),
            deep_sleep: None,
            state: TaskState::Running,
        });
        if process.queues.len() == process.queues.capacity() {
            process
                .queues
                .retain(|owned| self.queues.contains_key(&owned.queue));
            process.queues.sort_unstable();
            process.queues.dedup();
        }
        process.queues.push(OwnedQueue {
            queue: address,
            task,
        });
        true
    }

    /// Runs after the listing. Forgets the processes that have no queue left, and records each
    /// process whose state has changed.
    pub fn follow_processes(&mut self, pass: &Pass, records: &mut Vec<Record>) {
        self.processes.origins.clear();
        let tasks = self.processes.tasks.get().and_then(Option::as_ref);
        self.processes.with_queues.retain(|&pid, process| {
            let is_gone = |owned: &OwnedQueue| {
                let queue = self.queues.get(&owned.queue);
                queue.is_none_or(|queue| queue.info.pid != Some(pid))
            };
            while process.queues.last().is_some_and(is_gone) {
                process.queues.pop();
            }
            let (Some(&OwnedQueue { task, .. }), Some(core)) = (process.queues.last(), pass.core())
            else {
                return false;
            };
            let deep_sleep = tasks.and_then(|tasks| tasks.deep_sleep(pass.memory, task));
            let state = if core.is_task_stopped(pass.memory, task) == Some(true) {
                TaskState::Stopped
            } else if deep_sleep.is_some() && deep_sleep == process.deep_sleep {
                TaskState::Blocked
            } else {
                TaskState::Running
            };
            process.deep_sleep = deep_sleep;
            if state != process.state {
                process.state = state;
                records.push(Record::Process {
                    t: pass.t,
                    pid,
                    state,
                });
            }
            true
        });
    }
}
