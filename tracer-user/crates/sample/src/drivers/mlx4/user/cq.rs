//! A process's CQ.

use std::cell::RefCell;
use std::rc::Rc;

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::Side;

use super::Reader;
use crate::drivers::mellanox::completion::ManagementQps;
use crate::drivers::mellanox::owner_bit_cq::{CqParts, user_notification};
use crate::drivers::mellanox::send_log::{CompletedRequest, Format, SendLog};
use crate::drivers::mellanox::umem::CqBuffer;
use crate::drivers::mlx4::cq::{decode, is_entry_size, is_of_lap, meaningful};
use crate::rdma::ring_buffer::{BAD_GEOMETRY, RingBuffer, be32};
use crate::rdma::{Completion, Notification};

/// The driver fills a new CQ with this, where the firmware leaves that job to it.
const FILLER: u32 = 0xcccc_cccc;

const SENDS: Format = Format {
    is_written,
    is_blank,
    request_of: completed_send,
};

/// A new CQ's owner bits read as if a lap had gone before. The QP's number tells the truth, because
/// no process's QP is numbered 0.
fn is_blank(entry: &[u8]) -> bool {
    matches!(be32(meaningful(entry), 0), 0 | FILLER)
}

fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
    !is_blank(entry) && is_of_lap(ring, index, meaningful(entry))
}

fn completed_send(entry: &[u8]) -> Option<CompletedRequest> {
    let completion = decode(entry, ManagementQps::default())?;
    if completion.side != Side::Send {
        return None;
    }
    Some(CompletedRequest {
        qpn: completion.qpn?,
        block: (be32(meaningful(entry), 24) >> 16) as u16,
    })
}

impl Reader {
    /// The kernel does not note the size of a process's completions, so that follows from the
    /// length of their buffer.
    fn cq_buffer(&self, memory: &dyn KernelMemory, cq: KernelAddress) -> ReadResult<CqBuffer> {
        let [umem, mask] = memory.fields(cq, [self.user.cq_buffer, self.cq.mask])?;
        let umem = KernelAddress(umem);
        let entries = mask + 1;
        let stride = self.umems.length(memory, umem)? / entries;
        if !is_entry_size(stride) {
            return Err(BAD_GEOMETRY);
        }
        self.umems.cq_buffer(memory, umem, entries, stride)
    }
}

pub(super) struct UserCq {
    pub reader: Rc<Reader>,
    address: KernelAddress,
    cqn: u32,
    buffer: RefCell<CqBuffer>,
    pub sends: SendLog,
}

impl UserCq {
    pub fn open(
        memory: &dyn KernelMemory,
        reader: Rc<Reader>,
        address: KernelAddress,
    ) -> ReadResult<Self> {
        let fields = &reader.user;
        let record = address + fields.cq_record;
        let record = reader
            .umems
            .record(memory, record, fields.record_page, fields.record_dma)?;
        Ok(Self {
            cqn: memory.field(address, reader.cq.cqn)? as u32,
            buffer: RefCell::new(reader.cq_buffer(memory, address)?),
            sends: SendLog::new(&SENDS, record),
            reader,
            address,
        })
    }

    /// Tells this CQ from a new one that has taken its address.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.cqn == other.cqn
            && self.sends.record == other.sends.record
            && self.buffer == other.buffer
    }
}

impl CqParts for Rc<UserCq> {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        self.sends.consumer_index(memory)
    }

    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let mut buffer = self.buffer.borrow_mut();
        if memory.pointer(self.address + self.reader.user.cq_buffer)? != buffer.umem {
            *buffer = self.reader.cq_buffer(memory, self.address)?;
        }
        Ok(buffer.entries.clone())
    }

    fn is_written(ring: &RingBuffer, index: u32, entry: &[u8]) -> bool {
        is_written(ring, index, entry)
    }

    fn decode(&self, entry: &[u8]) -> Option<Completion> {
        decode(entry, ManagementQps::default())
    }

    fn notification(&self, _: &dyn KernelMemory) -> ReadResult<Notification> {
        Ok(user_notification(self.cqn))
    }
}
