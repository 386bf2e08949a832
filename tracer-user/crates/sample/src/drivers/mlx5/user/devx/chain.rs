//! Finds a send ring's head with no doorbell record. Each request bears its QP's number and its own
//! index, which tells its lap.

use qptrace_target::{KernelMemory, ReadResult};
use qptrace_trace::Qpn;

use crate::drivers::mlx5::request::{Header, LARGEST_REQUEST};
use crate::rdma::ring_buffer::RingBuffer;

/// All that UCX writes into a new ring is a size of 1, in the ring's last block.
const NEW_RING_END: [u8; 8] = [0, 0, 0, 0, 0, 0, 0, 1];

/// The place of a request in its ring.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Posted {
    pub index: u16,
    blocks: u16,
}

impl Posted {
    /// The index of the block after the request.
    pub fn end(self) -> u16 {
        self.index.wrapping_add(self.blocks)
    }
}

/// A buffer, read as the send ring of one QP.
pub struct Chain {
    pub blocks: RingBuffer,
    pub qpn: Qpn,
}

impl Chain {
    fn control(&self, memory: &dyn KernelMemory, index: u32) -> ReadResult<[u8; 8]> {
        memory.array(self.blocks.address(memory, index)?)
    }

    /// The request that begins with `control`, if that is this QP's and belongs in this slot.
    fn request(&self, slot: u32, control: &[u8]) -> Option<Posted> {
        let Header {
            index, qpn, blocks, ..
        } = Header::read(control);
        let is_in_place = u32::from(index) % self.blocks.entries == slot % self.blocks.entries;
        let blocks = u16::from(blocks);
        (is_in_place && blocks != 0 && qpn == self.qpn).then_some(Posted { index, blocks })
    }

    /// The request that begins at this very index, and not a lap before.
    fn request_at(&self, memory: &dyn KernelMemory, index: u16) -> ReadResult<Option<Posted>> {
        let request = self.request(index.into(), &self.control(memory, index.into())?);
        Ok(request.filter(|request| request.index == index))
    }

    /// The first request that begins at `slot` or soon after, short of the ring's end.
    fn request_from(&self, memory: &dyn KernelMemory, slot: u32) -> ReadResult<Option<Posted>> {
        let count = LARGEST_REQUEST.min(self.blocks.entries - slot);
        let mut found = None;
        self.blocks.scan(memory, slot, count, |slot, control| {
            found = self.request(slot, control);
            found.is_none()
        })?;
        Ok(found)
    }

    /// Whether the buffer is as UCX leaves a ring that it has made or reset.
    pub fn is_new(&self, memory: &dyn KernelMemory) -> ReadResult<bool> {
        Ok(self.control(memory, 0)? == [0; 8]
            && self.control(memory, self.blocks.entries - 1)? == NEW_RING_END)
    }

    /// Finds the newest request, or `None` if the ring holds no request of this QP. If `known` is
    /// still the newest, that takes two small reads, and otherwise a binary search.
    pub fn newest(
        &self,
        memory: &dyn KernelMemory,
        known: Option<Posted>,
    ) -> ReadResult<Option<Posted>> {
        if let Some(known) = known
            && self.request_at(memory, known.end())?.is_none()
            && self.request_at(memory, known.index)? == Some(known)
        {
            return Ok(Some(known));
        }
        let Some(mut newest) = self.request_from(memory, 0)? else {
            return Ok(None);
        };
        let entries = self.blocks.entries;
        let lap = |request: Posted| u32::from(request.index) / entries;
        let slot = |request: Posted| u32::from(request.index) % entries;
        let mut end = entries;
        while end > slot(newest) + 1 {
            let middle = slot(newest).midpoint(end);
            match self.request_from(memory, middle)? {
                Some(later) if lap(later) == lap(newest) => newest = later,
                _ => end = middle,
            }
        }
        Ok(Some(newest))
    }
}
