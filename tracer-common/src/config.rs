//! What the loader tells each loaded copy of a program.

use bytemuck::{Pod, Zeroable};

/// Stands for an offset that this driver or layout does not have.
pub const ABSENT: u32 = u32::MAX;

/// No kernel has a helper of this number. The loader turns each call of that helper into a call of
/// the kfunc `bpf_rdonly_cast`, whose id only the running kernel knows.
pub const CAST_PLACEHOLDER: i32 = 0x7fff_0001;

/// An operand that is this number plus the offset of a member of [`Config`] stands for that member.
/// The loader puts the member's value in the operand's place.
pub const CONSTANT_PLACEHOLDER: i32 = 0x7ffe_0000;

/// Marks a function that the verifier is to check once for all its calls. The function must take two
/// or three plain numbers, and have this value plus their count as an operand.
pub const STANDS_ALONE: i32 = 0x7fff_0002;

/// Load-time constants. The verifier sees their values, and drops the branches that they rule out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Config {
    /// This hook's column in [`CpuCounters::hooks`].
    pub hook: u32,
    /// The program counts only while its hook's [`HookCounters::turn`] has this value.
    pub turn: u32,
    /// The number of arguments of the hooked function. fexit finds the result after the last one.
    pub arguments: u32,
    /// The offset of the first argument in the queue that the argument is a member of.
    pub argument_offset: u32,
    /// The number of rows of [`CpuCounters`], less one. The loader fills in this member and the next
    /// three.
    pub cpu_mask: u32,
    /// The result of [`RingOffsets::is_one_word`].
    pub ring_is_one_word: u32,
    /// `cast_type` if [`RingOffsets::is_one_word`], or else 0.
    pub word_cast_type: u32,
    /// `cast_type` if [`RingOffsets::is_two_halves`], or else 0.
    pub halves_cast_type: u32,
    /// The BTF id of a struct of plain words to cast addresses to. With 0, a helper copies memory.
    pub cast_type: u32,
    /// Whether a return probe counts failed posts, so that the entry probe need not infer them.
    pub exact_errors: u32,
    /// Whether requests are timed.
    pub latency: u32,
    /// Whether the program logs why it has lost a call.
    pub logs_losses: u32,
    pub qp: QpOffsets,
    pub ring: RingOffsets,
    pub pci: PciOffsets,
}

/// Offsets in `struct ib_qp`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct QpOffsets {
    pub uobject: u32,
    pub qp_num: u32,
    pub qp_type: u32,
    pub restrack_entry: u32,
    /// The size of the `ib_wc` that a poll fills for each completion, or [`ABSENT`].
    pub wc_size: u32,
}

/// Where a driver keeps its send ring's state, from the start of its queue.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct RingOffsets {
    /// The offsets of the pointers to follow, in order, to the struct that holds `head` and `tail`.
    pub hops: [u32; 2],
    pub head: u32,
    pub tail: u32,
    /// The size in bytes of the head and of the tail: 2 or 4.
    pub width: u32,
    /// The offset of the 32-bit limit on head - tail. It is [`ABSENT`] unless both indexes count
    /// requests and run free.
    pub capacity: u32,
    /// The offset of the 32-bit limit on a request's `num_sge`.
    pub max_sge: u32,
    /// Every request is signaled if the 32 bits here, under `signal_all_mask`, differ from
    /// `signal_on_request`.
    pub signal_all: u32,
    pub signal_all_mask: u32,
    pub signal_on_request: u32,
    /// The offset of the 32-bit count of receives that have completed.
    pub recv_tail: u32,
}

impl RingOffsets {
    pub const NONE: Self = Self {
        hops: [ABSENT; 2],
        head: ABSENT,
        tail: ABSENT,
        width: 4,
        capacity: ABSENT,
        max_sge: ABSENT,
        signal_all: ABSENT,
        signal_all_mask: 0,
        signal_on_request: 0,
        recv_tail: ABSENT,
    };

    /// Whether head and tail have 16 bits each, and lie in the queue itself.
    pub fn is_two_halves(&self) -> bool {
        self.hops[0] == ABSENT && self.head != ABSENT && self.width == 2
    }

    /// Whether one load gets both head and tail.
    pub fn is_one_word(&self) -> bool {
        self.tail == self.head.wrapping_add(4) && self.capacity != ABSENT
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PciOffsets {
    /// The offset of `pci_driver.name`.
    pub driver_name: u32,
    /// The offset of `pci_dev.dev.kobj.name`.
    pub device_name: u32,
}

pub const MAX_HOOKS: usize = 64;

/// One CPU's counts of probe hits, and of what the probes had to drop.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct CpuCounters {
    pub hooks: [HookCounters; MAX_HOOKS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HookCounters {
    pub hits: u64,
    /// The kind of probe that counts. While a hook moves from one kind of probe to the other, both
    /// are attached, and the turn keeps a call from being counted twice.
    pub turn: u64,
    /// User space sets the next turn, and the kprobe copies it into `turn` between two calls.
    pub next_turn: u64,
    pub lost: u64,
}
