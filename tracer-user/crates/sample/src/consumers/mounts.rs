//! The mounts that process 1 sees. Nothing here asks a file system, which may be the one that
//! hangs.

use std::cell::RefCell;

use qptrace_target::btf::Btf;
use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};

use super::reader::MAX_LIST;

offsets! {
    struct MountFields in "vmlinux" {
        next_process: "task_struct.tasks",
        directories: "task_struct.fs",
        root: "fs_struct.root.mnt",
        public: "mount.mnt",
        superblock: "mount.mnt.mnt_sb",
        top: "mount.mnt.mnt_root",
        parent: "mount.mnt_parent",
        point: "mount.mnt_mountpoint",
        children: "mount.mnt_mounts",
        sibling: "mount.mnt_child",
        device: "super_block.s_id",
        above: "dentry.d_parent",
        name: "dentry.d_name.name",
    }
}

const MAX_DEPTH: usize = 256;
const MAX_NAME: usize = 256;
/// Bind mounts can repeat one file system by the thousand.
const MAX_PATHS: usize = 16;

struct Mount {
    address: KernelAddress,
    superblock: KernelAddress,
    device: String,
}

pub struct Mounts {
    fields: MountFields,
    first_task: KernelAddress,
    /// The mounts as they were last listed. The root comes first.
    known: RefCell<Option<Vec<Mount>>>,
}

impl Mounts {
    pub fn new(vmlinux: &Btf, first_task: KernelAddress) -> Option<Self> {
        let layout = vmlinux.layout(MountFields::FIELDS.paths(), false);
        Some(Self {
            fields: MountFields::resolve(&layout).ok()?,
            first_task,
            known: RefCell::default(),
        })
    }

    pub fn forget(&self) {
        self.known.take();
    }

    /// The mount points of the file systems that `wanted` picks by superblock and by device name.
    pub fn paths(
        &self,
        memory: &dyn KernelMemory,
        wanted: impl Fn(KernelAddress, &str) -> bool,
    ) -> Vec<String> {
        let mut known = self.known.borrow_mut();
        let all = known.get_or_insert_with(|| self.list(memory).unwrap_or_default());
        let picked = all
            .iter()
            .filter(|mount| wanted(mount.superblock, &mount.device));
        let paths = picked.filter_map(|mount| self.path(memory, mount.address, all[0].address));
        let mut paths: Vec<_> = paths.take(MAX_PATHS).collect();
        paths.sort();
        paths.dedup();
        paths
    }

    fn list(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<Mount>> {
        let fields = &self.fields;
        let init = memory.pointer(self.first_task + fields.next_process)? - fields.next_process;
        let root = memory.pointer(memory.pointer(init + fields.directories)? + fields.root)?
            - fields.public;
        let mut all = Vec::new();
        let mut next = vec![root];
        while all.len() < MAX_LIST {
            let Some(address) = next.pop() else {
                break;
            };
            let superblock = memory.pointer(address + fields.superblock)?;
            let device = memory.string(superblock + fields.device, fields.device.size as usize)?;
            all.push(Mount {
                address,
                superblock,
                device,
            });
            let children = memory.list(address + fields.children, MAX_LIST - next.len())?;
            next.extend(children.into_iter().map(|link| link - fields.sibling));
        }
        Ok(all)
    }

    /// Spells a mount's path, by walking up through its directories and their mounts to the root.
    fn path(
        &self,
        memory: &dyn KernelMemory,
        mut mount: KernelAddress,
        root: KernelAddress,
    ) -> Option<String> {
        let fields = &self.fields;
        let mut names = Vec::new();
        let mut entry = memory.follow(mount, fields.top)?;
        for _ in 0..MAX_DEPTH {
            if Some(entry) != memory.follow(mount, fields.top) {
                let name = memory.follow(entry, fields.name)?;
                names.push(memory.string(name, MAX_NAME).ok()?);
                entry = memory.follow(entry, fields.above)?;
            } else if mount != root {
                entry = memory.follow(mount, fields.point)?;
                mount = memory.follow(mount, fields.parent)?;
            } else {
                names.reverse();
                return Some(format!("/{}", names.join("/")));
            }
        }
        None
    }
}
