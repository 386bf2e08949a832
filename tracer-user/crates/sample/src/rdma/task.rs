//! The process behind a user QP: its name, and whether somebody has stopped it.

use qptrace_target::layout::offsets;
use qptrace_target::{Field, KernelAddress, KernelMemory};

offsets! {
    pub struct TaskFields in "vmlinux" {
        pid: "task_struct.tgid",
        leader: "task_struct.group_leader",
        command: "task_struct.comm",
        state: "task_struct.__state|task_struct.state",
    }
    optional {
        job_control: "task_struct.jobctl",
        flags: "task_struct.flags",
    }
}

/// The bits of a task's state for stopped, traced and frozen.
const TASK_HELD: u64 = 0x4 | 0x8 | 0x8000;
/// Under cgroup v2 a frozen task only sleeps, and its `jobctl` tells why.
const CGROUP_FROZEN: u64 = 1 << 23;
/// The flag of cgroup v1's freezer. Later kernels set it on no process.
const FROZEN_BEFORE_6_1: u64 = 0x1_0000;

impl TaskFields {
    /// The pid and the command of a thread's process.
    pub fn process(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<(u32, String)> {
        let pid = memory.field(task, self.pid).ok()?;
        let leader = memory.pointer(task + self.leader).ok()?;
        let command = memory.string(leader + self.command, 16).ok()?;
        Some((pid as u32, command))
    }

    /// Looks at the thread and at its process's first thread, because either may have exited.
    pub fn is_process_stopped(
        &self,
        memory: &dyn KernelMemory,
        task: KernelAddress,
    ) -> Option<bool> {
        if self.is_thread_stopped(memory, task)? {
            return Some(true);
        }
        self.is_thread_stopped(memory, memory.pointer(task + self.leader).ok()?)
    }

    fn is_thread_stopped(&self, memory: &dyn KernelMemory, task: KernelAddress) -> Option<bool> {
        let has_bits = |field: Option<Field>, bits: u64| {
            let value = memory.optional(task, field).ok()?;
            Some(value.unwrap_or(0) & bits != 0)
        };
        Some(
            has_bits(Some(self.state), TASK_HELD)?
                || has_bits(self.job_control, CGROUP_FROZEN)?
                || has_bits(self.flags, FROZEN_BEFORE_6_1)?,
        )
    }
}
