//! The job that a process belongs to, from its cgroups and its environment. Both are read from
//! memory with no lock, so a process that hangs while it holds its locks cannot hold us up.

mod names;

use qptrace_target::btf::Btf;
use qptrace_target::layout::offsets;
use qptrace_target::process::{PageFields, ProcessMemory};
use qptrace_target::{KernelAddress, KernelMemory, Symbols};
use qptrace_trace::Job;

offsets! {
    struct TaskFields in "vmlinux" {
        pid: "task_struct.tgid",
        leader: "task_struct.group_leader",
        parent: "task_struct.real_parent",
        state: "task_struct.__state|task_struct.state",
        sleeps: "task_struct.nvcsw",
        address_space: "task_struct.mm",
        environment: "mm_struct.env_start",
        environment_end: "mm_struct.env_end",
    }
}

offsets! {
    struct CgroupFields in "vmlinux" {
        of_task: "task_struct.cgroups",
        unified: "css_set.dfl_cgrp",
        controllers: "css_set.subsys",
        of_controller: "cgroup_subsys_state.cgroup",
        directory: "cgroup.kn",
        name: "kernfs_node.name",
        parent: "kernfs_node.parent|kernfs_node.__parent",
    }
}

const MOST_ANCESTORS: usize = 256;
const DEEPEST_CGROUP: usize = 32;
const MOST_CONTROLLERS: usize = 32;
const LARGEST_ENVIRONMENT: u64 = 2 << 20;
const UNINTERRUPTIBLE: u64 = 0x2;

pub struct Tasks {
    fields: TaskFields,
    cgroups: Option<CgroupFields>,
    processes: Option<ProcessMemory>,
}

impl Tasks {
    pub fn new(vmlinux: &Btf, symbols: &Symbols) -> Option<Self> {
        let sets = [TaskFields::FIELDS, CgroupFields::FIELDS, PageFields::FIELDS];
        let layout = vmlinux.layout(sets.iter().flat_map(|set| set.paths()), false);
        Some(Self {
            fields: TaskFields::resolve(&layout).ok()?,
            cgroups: CgroupFields::resolve(&layout).ok(),
            processes: ProcessMemory::new(&layout, symbols).ok(),
        })
    }

    /// The first thread of a thread's process.
    fn leader(&self, memory: &dyn KernelMemory, task: KernelAddress) -> KernelAddress {
        memory.follow(task, self.fields.leader).unwrap_or(task)
    }

    /// The process's first thread, and then this thread. Either may have exited, so both are tried.
    fn threads(&self, memory: &dyn KernelMemory, task: KernelAddress) -> [KernelAddress; 2] {
        [self.leader(memory, task), task]
    }

    /// The pids of the process's parent, its grandparent and so on.
    pub fn ancestors(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Vec<u32> {
        let parent = |task: &KernelAddress| memory.follow(*task, self.fields.parent);
        std::iter::successors(parent(&self.leader(memory, task)), parent)
            .take(MOST_ANCESTORS)
            .map_while(|task| memory.field(task, self.fields.pid).ok())
            .map(|pid| pid as u32)
            .take_while(|pid| *pid != 0)
            .collect()
    }

    /// A number that differs for each sleep, if the process is in a sleep that no signal ends.
    pub fn deep_sleep(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<u64> {
        self.threads(memory, task).into_iter().find_map(|thread| {
            let state = memory.field(thread, self.fields.state).ok()?;
            if state & UNINTERRUPTIBLE == 0 {
                return None;
            }
            memory.field(thread, self.fields.sleeps).ok()
        })
    }

    /// The process's job. `None` if nothing tells of a job.
    pub fn job(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<Job> {
        let threads = self.threads(memory, task);
        let has_memory = |thread| Some((thread, memory.follow(thread, self.fields.address_space)?));
        let (thread, mm) = threads.into_iter().find_map(has_memory)?;
        let environment = self.environment(memory, mm).unwrap_or_default();
        let cgroups = self.cgroup_names(memory, thread).unwrap_or_default();
        names::job(&cgroups, &environment)
    }

    /// The environment as it was at the last `exec`, less any part that is not in RAM.
    fn environment(&self, memory: &dyn KernelMemory, mm: KernelAddress) -> Option<Vec<u8>> {
        let fields = &self.fields;
        let [start, end] = memory
            .fields(mm, [fields.environment, fields.environment_end])
            .ok()?;
        let len = end.checked_sub(start)?.min(LARGEST_ENVIRONMENT);
        let mut environment = Vec::new();
        for page in self.processes?.pages(memory, mm, start, len as usize) {
            // A missing page breaks the entries on both sides of it. The gap joins their remains
            // into one entry that is never taken for a variable.
            environment.extend(page.unwrap_or_else(|_| vec![names::GAP]));
        }
        Some(environment)
    }

    /// The name of each directory on the task's path in each hierarchy of cgroups, the deepest
    /// first.
    fn cgroup_names(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<Vec<String>> {
        let fields = self.cgroups?;
        let set = memory.follow(task, fields.of_task)?;
        let count = MOST_CONTROLLERS.min(fields.controllers.size as usize / 8);
        let controllers = memory.pointers(set + fields.controllers, count).ok()?;
        let mut cgroups = Vec::from_iter(memory.follow(set, fields.unified));
        for controller in controllers {
            cgroups.extend(memory.follow(controller, fields.of_controller));
        }
        cgroups.dedup();
        let paths = cgroups.into_iter().flat_map(|cgroup| {
            let parent = |directory: &KernelAddress| memory.follow(*directory, fields.parent);
            std::iter::successors(memory.follow(cgroup, fields.directory), parent)
                .take(DEEPEST_CGROUP)
        });
        let name = |directory| {
            memory
                .string(memory.follow(directory, fields.name)?, 256)
                .ok()
        };
        Some(paths.filter_map(name).collect())
    }
}
