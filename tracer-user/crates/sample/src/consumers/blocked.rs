//! The tasks in an uninterruptible sleep, and the file or the path that each is working on.

use std::cell::OnceCell;

use qptrace_target::btf::Btf;
use qptrace_target::layout::offsets;
use qptrace_target::system_call::SavedRegisters;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::Blocked;

use super::reader::{Client, is_on_disk};

offsets! {
    struct TaskFields in "vmlinux" {
        next_process: "task_struct.tasks",
        signal: "task_struct.signal",
        threads: "signal_struct.thread_head",
        next_thread: "task_struct.thread_node",
        state: "task_struct.__state|task_struct.state",
        flags: "task_struct.flags",
        process: "task_struct.tgid",
        command: "task_struct.comm",
        stack: "task_struct.stack",
        lookup: "task_struct.nameidata",
        files: "task_struct.files",
        table: "files_struct.fdt",
        descriptors: "fdtable.fd",
        count: "fdtable.max_fds",
        inode: "file.f_inode",
        entry: "file.f_path.dentry",
        name: "dentry.d_name.name",
        mode: "inode.i_mode",
        superblock: "inode.i_sb",
        device: "super_block.s_id",
        mount_of_lookup: "nameidata.path.mnt",
        mounted: "vfsmount.mnt_sb",
    }
}

const MAX_TASKS: usize = 1 << 17;
/// At most this many commands are named for one client.
const NAMED_TASKS: usize = 4;
// These two are bits of a task's state. An idle worker has both.
const UNINTERRUPTIBLE: u64 = 0x2;
const IDLE: u64 = 0x400;
const KERNEL_THREAD: u64 = 0x0020_0000;
const FILE_TYPE: u64 = 0o170_000;
const BLOCK_DEVICE: u64 = 0o060_000;

/// A task in an uninterruptible sleep.
pub struct Waiter {
    process: u32,
    command: String,
    /// `None` if what the task works on is not known.
    storage: Option<Storage>,
}

/// The file system or the block device that a task works on.
struct Storage {
    /// This is null if the task has opened the block device itself.
    superblock: KernelAddress,
    device: String,
}

pub struct Waiters {
    fields: TaskFields,
    first_task: KernelAddress,
    /// These are looked up at their first use, when the memory tells its architecture.
    registers: OnceCell<Option<SavedRegisters>>,
}

impl Waiters {
    pub fn new(vmlinux: &Btf, first_task: KernelAddress) -> Option<Self> {
        let layout = vmlinux.layout(TaskFields::FIELDS.paths(), false);
        let fields = TaskFields::resolve(&layout).ok()?;
        Some(Self {
            fields,
            first_task,
            registers: OnceCell::new(),
        })
    }

    /// Lists the tasks that are in an uninterruptible sleep now.
    pub fn list(&self, memory: &dyn KernelMemory, vmlinux: &Btf) -> ReadResult<Vec<Waiter>> {
        let fields = &self.fields;
        let registers = self
            .registers
            .get_or_init(|| SavedRegisters::new(vmlinux, memory.platform()));
        let mut waiters = Vec::new();
        let mut left = MAX_TASKS;
        for link in memory.list(self.first_task + fields.next_process, MAX_TASKS)? {
            // A process that has just exited has no threads to list.
            let signal = memory.follow(link - fields.next_process, fields.signal);
            let threads = signal.and_then(|signal| memory.list(signal + fields.threads, left).ok());
            for link in threads.unwrap_or_default() {
                left -= 1;
                waiters.extend(self.waiter(memory, link - fields.next_thread, registers.as_ref()));
            }
        }
        Ok(waiters)
    }

    fn waiter(
        &self,
        memory: &dyn KernelMemory,
        task: KernelAddress,
        registers: Option<&SavedRegisters>,
    ) -> Option<Waiter> {
        let fields = &self.fields;
        let state = memory.field(task, fields.state).ok()?;
        if state & (UNINTERRUPTIBLE | IDLE) != UNINTERRUPTIBLE {
            return None;
        }
        // A worker that began a call for NFS has long since gone on to other work.
        if memory.field(task, fields.flags).ok()? & KERNEL_THREAD != 0 {
            return None;
        }
        Some(Waiter {
            process: memory.field(task, fields.process).ok()? as u32,
            command: memory.string(task + fields.command, 16).ok()?,
            storage: self.storage(memory, task, registers),
        })
    }

    /// What holds the path that a task is looking up, or else the file that its system call is on.
    fn storage(
        &self,
        memory: &dyn KernelMemory,
        task: KernelAddress,
        registers: Option<&SavedRegisters>,
    ) -> Option<Storage> {
        let fields = &self.fields;
        let file_system = |superblock: KernelAddress| {
            let device = memory.string(superblock + fields.device, 32).ok()?;
            Some(Storage { superblock, device })
        };
        if let Some(lookup) = memory.follow(task, fields.lookup) {
            let mount = memory.follow(lookup, fields.mount_of_lookup)?;
            return file_system(memory.follow(mount, fields.mounted)?);
        }
        let file = self.file_of_call(memory, task, registers?)?;
        let inode = memory.follow(file, fields.inode)?;
        if memory.field(inode, fields.mode).ok()? & FILE_TYPE != BLOCK_DEVICE {
            return file_system(memory.follow(inode, fields.superblock)?);
        }
        let name = memory.follow(memory.follow(file, fields.entry)?, fields.name)?;
        Some(Storage {
            superblock: KernelAddress(0),
            device: memory.string(name, 32).ok()?,
        })
    }

    fn file_of_call(
        &self,
        memory: &dyn KernelMemory,
        task: KernelAddress,
        registers: &SavedRegisters,
    ) -> Option<KernelAddress> {
        let fields = &self.fields;
        let descriptor = registers.descriptor_in_use(memory, memory.follow(task, fields.stack)?)?;
        let table = memory.follow(memory.follow(task, fields.files)?, fields.table)?;
        let [files, count] = memory
            .fields(table, [fields.descriptors, fields.count])
            .ok()?;
        if descriptor >= count {
            return None;
        }
        memory
            .pointer(KernelAddress(files) + 8 * descriptor)
            .ok()?
            .non_null()
    }
}

impl Waiter {
    fn waits_for(&self, client: &Client) -> bool {
        let Some(storage) = &self.storage else {
            return client.callers.contains(&self.process);
        };
        client.superblocks.contains(&storage.superblock)
            || client
                .serves
                .disks
                .iter()
                .any(|disk| is_on_disk(&storage.device, disk))
    }
}

/// Counts the waiters that a client holds up, and names a few.
pub fn by(client: &Client, waiters: &[Waiter]) -> Blocked {
    let mut blocked = Blocked::default();
    for waiter in waiters.iter().filter(|waiter| waiter.waits_for(client)) {
        blocked.tasks += 1;
        if blocked.commands.len() < NAMED_TASKS && !blocked.commands.contains(&waiter.command) {
            blocked.commands.push(waiter.command.clone());
        }
    }
    blocked
}

#[cfg(test)]
mod tests {
    use qptrace_target::fake::FakeMemory;
    use qptrace_target::{Field, Layout};

    use super::*;

    #[test]
    fn a_kernel_worker_is_not_blocked_by_the_call_that_it_once_began() {
        let places = TaskFields::FIELDS.paths().zip(0..);
        let layout: Layout = places
            .map(|(path, place)| (path, Field::new(16 * place, 8)))
            .collect();
        let fields = TaskFields::resolve(&layout).unwrap();
        let tasks = Waiters {
            fields,
            first_task: KernelAddress(0),
            registers: OnceCell::new(),
        };
        let memory = FakeMemory::default();
        let sleepers = [(7, "kworker/0:1", KERNEL_THREAD), (8, "dd", 0)];
        let waiters = sleepers.map(|(process, command, flags)| {
            let task = memory.allocate(1024);
            memory.set(task, fields.state, UNINTERRUPTIBLE);
            memory.set(task, fields.process, process);
            memory.set(task, fields.flags, flags);
            memory.write(task + fields.command, command.as_bytes());
            tasks.waiter(&memory, task, None)
        });
        let client = Client {
            callers: vec![7, 8],
            ..Client::default()
        };
        let blocked = by(&client, &Vec::from_iter(waiters.into_iter().flatten()));
        assert_eq!(
            (blocked.tasks, blocked.commands),
            (1, vec!["dd".to_owned()])
        );
    }
}
