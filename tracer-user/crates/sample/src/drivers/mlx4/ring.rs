//! mlx4's work requests, and the send ring of a kernel QP. Each request takes one entry.

use std::rc::Rc;

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{Opcode, Request};

use super::{Fields, OPCODE, OWNER};
use crate::drivers::mellanox::kernel_ring::{KernelIndexes, request_id};
use crate::drivers::mellanox::request::{self, SEGMENT, count_requests, is_signaled};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::ring_buffer::{RingBuffer, Run};
use crate::rdma::{Outstanding, RingReading, SendRing};

const REGISTER: u8 = 0x19;
const INVALIDATE: u8 = 0x1b;
// One byte of a work request holds both its fence and its number of segments.
const FENCE: u8 = 0x40;
const SEGMENTS: u8 = 0x3f;

/// How many requests a send ring takes. The driver and the library both keep 2 kB and one request
/// free, for the adapter to read ahead.
pub fn room_for_requests(entries: u32, log_stride: u32) -> u32 {
    entries.saturating_sub((2048 >> log_stride.min(31)) + 1)
}

/// Whether the request is the one that was posted at this index, and not a lap before.
pub fn is_posted(ring: &RingBuffer, index: u32, request: &[u8]) -> bool {
    (request[0] & OWNER != 0) == ring.is_odd_lap(index)
}

fn decode(entry: &[u8], qp_type: QpType) -> Option<Request> {
    let opcode = match entry[3] & OPCODE {
        REGISTER => Opcode::RegMr,
        INVALIDATE => Opcode::LocalInv,
        other => request::opcode(other),
    };
    let used = entry.get(..SEGMENT * usize::from(entry[7] & SEGMENTS))?;
    let length = request::data_segments(used, opcode, qp_type).map(request::data_length);
    let is_fenced = entry[7] & FENCE != 0;
    Some(Request::new(opcode, length, is_signaled(entry), is_fenced))
}

pub struct KernelRing {
    driver: Rc<Fields>,
    qp: Qp,
    /// The requests that the last read found outstanding.
    outstanding: Run,
}

impl KernelRing {
    pub(super) fn new(driver: Rc<Fields>, qp: Qp) -> Self {
        Self {
            driver,
            qp,
            outstanding: Run::default(),
        }
    }

    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let fields = &self.driver.qp;
        let qp = self.qp.identity.address;
        let [entries, offset, log_stride] =
            memory.fields(qp, [fields.entries, fields.offset, fields.log_stride])?;
        let pages = self.driver.pages(memory, qp + fields.buffer)?;
        RingBuffer::masked(pages, offset, entries.wrapping_sub(1), log_stride)
    }
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &self.driver.qp;
        let members = [
            fields.head,
            fields.tail,
            fields.max_post,
            fields.recv_head,
            fields.recv_tail,
            fields.state,
        ];
        let [head, tail, capacity, recv_head, recv_tail, state] =
            memory.fields(self.qp.identity.address, members)?;
        let indexes = KernelIndexes {
            head,
            tail,
            capacity,
            recv_head,
            recv_tail,
            state: Some(state),
        };
        let reading = indexes.reading(self.qp.has_srq)?;
        self.outstanding = Run {
            first: reading.ring.tail,
            count: reading.ring.outstanding,
        };
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let ring = self.entries(memory)?;
        let Run { first, count } = self.outstanding;
        let signaled = ring.decode(memory, first, count, |index, entry| {
            is_posted(&ring, index, entry).then(|| is_signaled(entry))
        })?;
        Ok(count_requests(&signaled, count))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let ring = self.entries(memory).ok()?;
        let Run { first, count } = self.outstanding;
        let oldest = ring.decode(memory, first, count.min(1), |index, entry| {
            if !is_posted(&ring, index, entry) {
                return None;
            }
            decode(entry, self.qp.qp_type)
        });
        let oldest = oldest.ok()?.pop()?;
        let ids = self.driver.qp.request_ids;
        let id = request_id(memory, self.qp.identity.address, ids, first % ring.entries);
        Some((oldest, id))
    }
}
