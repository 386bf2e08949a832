//! mlx5's completions and events, and the kernel's CQs, which verbs and netdev queues have alike.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadResult};
use qptrace_trace::{EqState, Qpn, Side};

use super::buffer::{Buffers, last_block};
use crate::drivers::mellanox;
use crate::drivers::mellanox::completion::failure;
use crate::drivers::mellanox::events::{self, ArmRequest, EventQueue};
use crate::drivers::mellanox::owner_bit_cq::CqParts;
use crate::rdma::ring_buffer::{Pages, RingBuffer, be32};
use crate::rdma::{Completion, Mark, Notification, ReadMark};

offsets! {
    pub struct CoreCqFields in "mlx5_core" {
        cqn: "mlx5_core_cq.cqn",
        arm_record: "mlx5_core_cq.arm_db",
        arm_sequence: "mlx5_core_cq.arm_sn",
    }
}

offsets! {
    pub struct EqFields in "mlx5_core" {
        of_cq: "mlx5_core_cq.eq",
        consumer_index: "mlx5_eq_comp.core.cons_index",
        eqn: "mlx5_eq_comp.core.eqn",
        irq: "mlx5_eq_comp.core.irqn",
    }
    optional {
        buffer: "mlx5_eq_comp.core.fbc",
        /// In Linux 5.10 the ring is one piece.
        piece: "mlx5_eq_comp.core.buf.frags",
        entries: "mlx5_eq_comp.core.nent",
    }
}

/// A bit of the doorbell record that arms a CQ.
const SOLICITED_ONLY: u32 = 1 << 24;
const LOG_EVENT_SIZE: u64 = 6;
/// A completion has its QP's number here, and an event its CQ's.
pub const NUMBER: usize = 56;

// An entry's last byte holds its opcode in the upper half, then its format, then its owner bit.
const OWNER: u8 = 1;
/// Both format bits are set in an entry that stands for many. Those behind it lack their owner
/// bits.
const COMPRESSED: u8 = 0x0c;
const SENT: u8 = 0;
const FIRST_RECEIVED: u8 = 1;
const LAST_RECEIVED: u8 = 4;
const SEND_FAILED: u8 = 13;
const RECEIVE_FAILED: u8 = 14;
const INVALID_OPCODE: u8 = 15;

/// These are the vendor's syndrome, and the syndrome for an aborted operation.
const PAGE_FAULT_IN_SRQ: [u8; 2] = [0x93, 0x22];

fn last_byte(entry: &[u8]) -> u8 {
    last_block(entry)[63]
}

/// Whether an entry with this last byte was written in an odd lap. `None` if it never was written.
pub fn lap_of(last_byte: u8) -> Option<bool> {
    (last_byte >> 4 != INVALID_OPCODE).then_some(last_byte & OWNER != 0)
}

pub fn mark(last_byte: u8, is_odd_lap: bool) -> Mark {
    let opcode = last_byte >> 4;
    if opcode == INVALID_OPCODE || (last_byte & OWNER != 0) != is_odd_lap {
        Mark::Unwritten
    } else if opcode <= LAST_RECEIVED {
        Mark::Succeeded
    } else {
        Mark::Other
    }
}

/// Whether a completion is the one that the adapter wrote at this index.
pub fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
    mark(last_byte(entry), ring.is_odd_lap(index)) != Mark::Unwritten
}

/// Whether the entry is still as the CQ's maker left it.
pub fn is_blank(entry: &[u8]) -> bool {
    lap_of(last_byte(entry)).is_none()
}

pub fn is_compressed(entry: &[u8]) -> bool {
    last_byte(entry) & COMPRESSED == COMPRESSED
}

/// The block at which the request that an entry completes begins.
pub fn completed_block(entry: &[u8]) -> u16 {
    (be32(last_block(entry), 60) >> 16) as u16
}

/// `None` for the entries that complete nothing, such as a resize.
pub fn decode(entry: &[u8]) -> Option<Completion> {
    let entry = last_block(entry);
    let (side, has_failed) = match entry[63] >> 4 {
        SENT => (Side::Send, false),
        FIRST_RECEIVED..=LAST_RECEIVED => (Side::Recv, false),
        SEND_FAILED => (Side::Send, true),
        // libmlx5 posts the buffer again, and shows this to nobody.
        RECEIVE_FAILED if entry[54..56] == PAGE_FAULT_IN_SRQ => return None,
        RECEIVE_FAILED => (Side::Recv, true),
        _ => return None,
    };
    Some(Completion {
        qpn: Some(Qpn(mellanox::number(entry, NUMBER))),
        side,
        side_is_a_guess: false,
        error: has_failed.then(|| failure(entry[55], entry[54])),
    })
}

/// The layout of `mlx5_core`'s part of any kernel CQ.
pub struct CoreCqs {
    buffers: Buffers,
    core: Option<CoreCqFields>,
    eq: Option<EqFields>,
}

impl CoreCqs {
    pub fn new(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            buffers: Buffers::new(layout, page)?,
            core: CoreCqFields::resolve(layout).ok(),
            eq: EqFields::resolve(layout).ok(),
        })
    }

    pub fn shows_arming(&self) -> bool {
        self.core.is_some()
    }

    fn events(
        &self,
        memory: &dyn KernelMemory,
        fields: &EqFields,
        eq: KernelAddress,
    ) -> Option<RingBuffer> {
        if let Some(buffer) = fields.buffer {
            return self.buffers.open(memory, eq + buffer).ok();
        }
        let [piece, entries] = memory.fields(eq, [fields.piece?, fields.entries?]).ok()?;
        let pages = Pages::Contiguous(memory.pointer(KernelAddress(piece)).ok()?);
        RingBuffer::masked(pages, 0, entries.wrapping_sub(1), LOG_EVENT_SIZE).ok()
    }

    /// The state of the EQ that the `mlx5_core_cq` at `core` reports to.
    fn event_queue(
        &self,
        memory: &dyn KernelMemory,
        core: KernelAddress,
        cqn: u32,
    ) -> Option<EqState> {
        let fields = self.eq.as_ref()?;
        let eq = memory.pointer(core + fields.of_cq).ok()?;
        let [index, eqn, irq] = memory
            .fields(eq, [fields.consumer_index, fields.eqn, fields.irq])
            .ok()?;
        let eq = EventQueue {
            eqn: eqn as u32,
            irq: irq as u32,
            entries: self.events(memory, fields, eq)?,
            consumer_index: index as u32,
            cqn_offset: NUMBER,
        };
        eq.state(memory, cqn, |index, event| {
            let is_of_lap = (last_byte(event) & OWNER != 0) == eq.entries.is_odd_lap(index);
            is_of_lap.then_some(event)
        })
    }
}

/// The addresses of a kernel CQ's parts.
pub struct KernelCq {
    pub layout: Rc<CoreCqs>,
    /// The `mlx5_core_cq`.
    pub core: Option<KernelAddress>,
    pub consumer_index: KernelAddress,
    /// The `mlx5_frag_buf_ctrl`.
    pub buffer: KernelAddress,
    /// The number of entries less one, for a CQ whose `buffer` does not have that right.
    pub mask: Option<KernelAddress>,
    /// The entries name their QPs. A netdev queue's CQ serves that queue alone.
    pub names_qps: bool,
}

impl CqParts for KernelCq {
    const MARK: Option<ReadMark> = Some(mark);

    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        memory.array(self.consumer_index).map(u32::from_le_bytes)
    }

    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let ring = self.layout.buffers.open(memory, self.buffer)?;
        match self.mask {
            Some(mask) => ring.with_mask(u32::from_le_bytes(memory.array(mask)?).into()),
            None => Ok(ring),
        }
    }

    fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
        is_written(ring, index, entry)
    }

    fn decode(&self, entry: &[u8]) -> Option<Completion> {
        let mut completion = decode(entry)?;
        if !self.names_qps {
            completion.qpn = None;
        }
        Some(completion)
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let (Some(fields), Some(core)) = (self.layout.core, self.core) else {
            return Ok(Notification::default());
        };
        let [cqn, record, sequence] =
            memory.fields(core, [fields.cqn, fields.arm_record, fields.arm_sequence])?;
        let record = memory.be32(KernelAddress(record))?;
        let request = ArmRequest {
            sequence: record >> 28,
            is_solicited_only: record & SOLICITED_ONLY != 0,
        };
        let eq = self.layout.event_queue(memory, core, cqn as u32);
        Ok(events::notification(
            cqn as u32,
            Some(request),
            sequence as u32,
            eq,
        ))
    }
}
