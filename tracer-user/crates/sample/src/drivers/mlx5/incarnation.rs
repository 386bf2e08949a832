//! Tells a QP from an earlier one that had its address and its number, as the allocator and the
//! firmware both hand out what was freed last. Nothing in the QP differs, but the driver makes a
//! directory in debugfs for each, and inode numbers are not reused.

use qptrace_target::layout::offsets;
use qptrace_target::{Field, KernelAddress, KernelMemory, Layout, MissingField};

offsets! {
    pub struct DebugFields in "mlx5_ib" {
        core_qp: "mlx5_ib_qp.trans_qp.base.mqp",
        entry: "mlx5_ib_qp.trans_qp.base.mqp.dbg",
    }
}

offsets! {
    pub struct InodeFields in "vmlinux" {
        inode: "dentry.d_inode",
        number: "inode.i_ino",
    }
}

// An `mlx5_rsc_debug` points at the object that it describes, and at that object's directory.
const OBJECT: Field = Field::new(8, 8);
const DIRECTORY: Field = Field::new(24, 8);

#[derive(Clone, Copy)]
pub struct Incarnations {
    debug: DebugFields,
    inodes: InodeFields,
}

impl Incarnations {
    pub fn new(layout: &Layout) -> Result<Self, MissingField> {
        Ok(Self {
            debug: DebugFields::resolve(layout)?,
            inodes: InodeFields::resolve(layout)?,
        })
    }

    /// The inode number of the QP's directory in debugfs.
    pub fn of(&self, memory: &dyn KernelMemory, qp: KernelAddress) -> Option<u64> {
        let entry = memory.pointer(qp + self.debug.entry).ok()?.non_null()?;
        let [object, directory] = memory
            .fields(entry, [OBJECT, DIRECTORY])
            .ok()?
            .map(KernelAddress);
        let inode = memory.pointer(directory + self.inodes.inode).ok()?;
        let number = memory.field(inode, self.inodes.number).ok()?;
        (object == qp + self.debug.core_qp).then_some(number)
    }
}
