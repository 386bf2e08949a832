//! The parts of a work request that all of these adapters lay out alike.

use qptrace_trace::Opcode;

use crate::rdma::Outstanding;
use crate::rdma::ib_core::QpType;
use crate::rdma::ring_buffer::be32;

/// A work request is made of segments of this size. The first is its control segment.
pub const SEGMENT: usize = 16;
/// The flag by which a control segment asks for a completion.
pub const WANTS_COMPLETION: u8 = 0x08;
/// The flag of a data segment that holds its data, and not the data's address.
const INLINE: u32 = 1 << 31;

/// Whether the work request that begins with `control` asks for a completion.
pub fn is_signaled(control: &[u8]) -> bool {
    control[11] & WANTS_COMPLETION != 0
}

pub fn opcode(raw: u8) -> Opcode {
    match raw {
        0x01 => Opcode::SendWithInv,
        0x08 => Opcode::RdmaWrite,
        0x09 => Opcode::RdmaWriteWithImm,
        0x0a => Opcode::Send,
        0x0b => Opcode::SendWithImm,
        0x0e => Opcode::Lso,
        0x10 => Opcode::RdmaRead,
        0x11 => Opcode::AtomicCmpAndSwp,
        0x12 => Opcode::AtomicFetchAndAdd,
        _ => Opcode::Other,
    }
}

/// The segments of a request that follow those which say where it goes. `None` if the request moves
/// no data.
pub fn data_segments(request: &[u8], opcode: Opcode, qp_type: QpType) -> Option<&[u8]> {
    use Opcode::*;
    let for_route = match qp_type {
        QpType::RC | QpType::UC => 0,
        QpType::UD => 3,
        _ => return None,
    };
    let for_remote_memory = match opcode {
        Send | SendWithImm | SendWithInv => 0,
        RdmaWrite | RdmaWriteWithImm | RdmaRead => 1,
        AtomicCmpAndSwp | AtomicFetchAndAdd => 2,
        Lso | LocalInv | RegMr | Other => return None,
    };
    request.get(SEGMENT * (1 + for_route + for_remote_memory)..)
}

/// How many bytes these data segments move.
pub fn data_length(mut segments: &[u8]) -> u64 {
    let mut total = 0;
    while segments.len() >= SEGMENT {
        let word = be32(segments, 0);
        let length = word & !INLINE;
        let size = if word & INLINE != 0 {
            (4 + length as usize).next_multiple_of(SEGMENT)
        } else {
            SEGMENT
        };
        total += u64::from(length);
        segments = segments.get(size..).unwrap_or_default();
    }
    total
}

/// Counts `expected` requests, from whether each is signaled. `None` if only some could be read.
pub fn count_requests(signaled: &[bool], expected: u32) -> Option<Outstanding> {
    (signaled.len() == expected as usize).then(|| Outstanding {
        requests: expected,
        signaled: signaled.iter().filter(|signaled| **signaled).count() as u32,
    })
}
