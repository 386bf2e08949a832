//! What a process's registered buffers hold, as UCX lays them out.

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};

use super::objects::{Kind, Object};
use crate::drivers::mellanox;
use crate::drivers::mellanox::umem::RingInUmem;
use crate::drivers::mlx5::cq::{NUMBER, decode, is_blank};
use crate::drivers::mlx5::user::{LOG_BLOCK, Reader, SEND_COUNTER};
use crate::rdma::ring_buffer::{BAD_GEOMETRY, RingBuffer, be32};

/// A pool of doorbell records takes one or two of the kernel's pages. A buffer of more pages than
/// this is taken to be no pool.
const MOST_POOL_PAGES: u64 = 4;
/// So many blocks are looked at to tell the size of a CQ's entries.
const PROBED_BLOCKS: u32 = 64;

/// The whole of a buffer, in entries of `1 << log_stride` bytes.
pub fn ring(
    memory: &dyn KernelMemory,
    reader: &Reader,
    buffer: &Object,
    log_stride: u64,
) -> ReadResult<RingBuffer> {
    let Kind::Buffer { umem, .. } = buffer.kind else {
        return Err(BAD_GEOMETRY);
    };
    let entries = reader.umems.length(memory, umem)? >> log_stride;
    reader.umems.ring(
        memory,
        RingInUmem {
            umem,
            offset: 0,
            entries,
            log_stride,
        },
    )
}

/// The addresses of the send counters in a buffer, if it is a pool of doorbell records. Each record
/// holds the buffer's id and its own offset.
pub fn send_counters(
    memory: &dyn KernelMemory,
    reader: &Reader,
    buffer: &Object,
) -> ReadResult<Vec<KernelAddress>> {
    let Kind::Buffer { umem, id } = buffer.kind else {
        return Ok(Vec::new());
    };
    let most_records = (MOST_POOL_PAGES * reader.umems.page.bytes()) >> LOG_BLOCK;
    if reader.umems.length(memory, umem)? >> LOG_BLOCK > most_records {
        return Ok(Vec::new());
    }
    let pool = ring(memory, reader, buffer, LOG_BLOCK)?;
    let places = pool.decode(memory, 0, pool.entries, |index, record| {
        let offset = u64::from(index) << LOG_BLOCK;
        (record[8..12] == id.to_le_bytes() && record[16..24] == offset.to_le_bytes())
            .then_some(index)
    })?;
    let counter = |index| Ok(pool.address(memory, index)? + SEND_COUNTER);
    places.into_iter().map(counter).collect()
}

/// A buffer as the ring of a CQ. An entry takes one block or two. If it takes two, the first holds
/// received data or nothing.
pub fn completions(
    memory: &dyn KernelMemory,
    reader: &Reader,
    buffer: &Object,
) -> ReadResult<RingBuffer> {
    let blocks = ring(memory, reader, buffer, LOG_BLOCK)?;
    let are_entries = blocks.decode(memory, 0, PROBED_BLOCKS, |_, block| {
        let names_qp = decode(block).is_some() && mellanox::number(block, NUMBER) != 0;
        Some(names_qp || (is_blank(block) && be32(block, NUMBER) == 0))
    })?;
    let is_every_other_from = |first| {
        are_entries
            .iter()
            .skip(first)
            .step_by(2)
            .all(|is_entry| *is_entry)
    };
    if !is_every_other_from(1) {
        return Err(BAD_GEOMETRY);
    }
    if is_every_other_from(0) {
        return Ok(blocks);
    }
    ring(memory, reader, buffer, LOG_BLOCK + 1)
}
