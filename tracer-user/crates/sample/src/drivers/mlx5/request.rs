//! mlx5's work requests. Each takes one or more blocks of a send ring, and begins with its own
//! index.

use qptrace_target::{KernelMemory, ReadResult};
use qptrace_trace::{Opcode, Qpn, Request};

use crate::drivers::mellanox::request::{SEGMENT, data_length, data_segments, is_signaled, opcode};
use crate::rdma::Outstanding;
use crate::rdma::ib_core::QpType;
use crate::rdma::ring_buffer::{RingBuffer, be32};

/// No request takes more blocks than this.
pub const LARGEST_REQUEST: u32 = 16;

/// The opcode of the padding at a ring's end.
const NOP: u8 = 0x00;
pub const SET_PSV: u8 = 0x20;
/// The opcode that registers a memory key, and that invalidates one.
const UMR: u8 = 0x25;
/// The bits of a request's eighth byte that count its segments.
pub const SEGMENTS: u8 = 0x3f;
const FENCES: u8 = 0xe0;
/// In a UMR, the key's context follows the two control segments.
const KEY_STATUS: usize = 64;
/// The context begins with this bit if the key is to be invalidated.
const FREE: u8 = 0x40;
/// IPoIB's QPs have a segment of zeros, and one for checksums, before their data.
const OFFLOADS: usize = 2 * SEGMENT;

/// The blocks of a send ring from `tail` up to `head`. Both run free in 16 bits.
#[derive(Clone, Copy, Default)]
pub struct Blocks {
    pub tail: u16,
    pub head: u16,
}

/// What the first eight bytes of a block say, if a request begins there.
pub struct Header {
    pub opcode: u8,
    pub index: u16,
    pub qpn: Qpn,
    pub blocks: u8,
}

impl Header {
    #[inline]
    pub fn read(block: &[u8]) -> Self {
        let index_and_opcode = be32(block, 0);
        let qpn_and_size = be32(block, 4);
        Self {
            opcode: index_and_opcode as u8,
            index: (index_and_opcode >> 8) as u16,
            qpn: Qpn(qpn_and_size >> 8),
            blocks: (qpn_and_size as u8 & SEGMENTS).div_ceil(4),
        }
    }
}

pub struct WorkRequest {
    pub opcode: u8,
    pub signaled: bool,
    pub first_block: u16,
    pub blocks: u8,
}

/// The work requests in some blocks of a ring. `None` if the blocks do not hold a chain of
/// requests, as when the ring moved on while it was read.
///
/// With a QP `sought`, the tail need not begin a request: the chain starts at that QP's first.
pub fn list(
    memory: &dyn KernelMemory,
    ring: &RingBuffer,
    in_use: Blocks,
    sought: Option<Qpn>,
) -> ReadResult<Option<Vec<WorkRequest>>> {
    let count = u32::from(in_use.head.wrapping_sub(in_use.tail));
    if count > ring.entries {
        return Ok(None);
    }
    let mut requests = Vec::new();
    let mut next = in_use.tail;
    ring.scan(memory, in_use.tail.into(), count, |index, block| {
        if index as u16 != next {
            return true;
        }
        let header = Header::read(block);
        if header.index == next && header.blocks != 0 && sought.is_none_or(|qpn| qpn == header.qpn)
        {
            requests.push(WorkRequest {
                opcode: header.opcode,
                signaled: is_signaled(block),
                first_block: next,
                blocks: header.blocks,
            });
            next = next.wrapping_add(header.blocks.into());
            return true;
        }
        let seeks_the_start = sought.is_some() && requests.is_empty();
        if seeks_the_start {
            next = next.wrapping_add(1);
        }
        seeks_the_start
    })?;
    Ok((next == in_use.head).then_some(requests))
}

pub fn count(requests: &[WorkRequest]) -> Outstanding {
    let count = |test: fn(&&WorkRequest) -> bool| requests.iter().filter(test).count() as u32;
    Outstanding {
        requests: count(|request| request.opcode != NOP),
        signaled: count(|request| request.signaled),
    }
}

/// The first of `requests` that is more than padding.
pub fn oldest(requests: &[WorkRequest]) -> Option<&WorkRequest> {
    requests.iter().find(|request| request.opcode != NOP)
}

/// Decodes the oldest request of a process's QP. `None` if no request in use is signaled, since any
/// of them may then be done.
pub fn oldest_owed(
    memory: &dyn KernelMemory,
    ring: &RingBuffer,
    qpn: Qpn,
    in_use: Blocks,
    qp_type: Option<QpType>,
) -> Option<Request> {
    let requests = list(memory, ring, in_use, Some(qpn)).ok()??;
    if !requests.iter().any(|request| request.signaled) {
        return None;
    }
    oldest(&requests)?.decode(memory, ring, qp_type)
}

/// A request's data segments, less the segments that IPoIB puts before them.
fn without_offloads(data: &[u8]) -> &[u8] {
    if data.starts_with(&[0; SEGMENT]) {
        return data.get(OFFLOADS..).unwrap_or_default();
    }
    data
}

impl WorkRequest {
    /// Reads the whole request from its ring. Its length is known only if its QP's type is, and a
    /// netdev's queue has no type.
    pub fn decode(
        &self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
        qp_type: Option<QpType>,
    ) -> Option<Request> {
        let blocks = ring.decode(
            memory,
            self.first_block.into(),
            self.blocks.into(),
            |_, block| Some(block.to_vec()),
        );
        let bytes = blocks.ok()?.concat();
        let bytes = bytes.get(..SEGMENT * usize::from(bytes.get(7)? & SEGMENTS))?;
        let opcode = match self.opcode {
            UMR if bytes.get(KEY_STATUS)? & FREE != 0 => Opcode::LocalInv,
            UMR => Opcode::RegMr,
            other => opcode(other),
        };
        let data = qp_type.and_then(|qp_type| data_segments(bytes, opcode, qp_type));
        let length = data.map(without_offloads).map(data_length);
        let is_fenced = bytes.get(11)? & FENCES != 0;
        Some(Request::new(opcode, length, self.signaled, is_fenced))
    }
}
