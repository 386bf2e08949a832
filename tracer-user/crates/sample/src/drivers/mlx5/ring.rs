//! The send ring of a kernel QP.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadResult};
use qptrace_trace::Request;

use super::buffer::Buffers;
use super::request::{self, Blocks, WorkRequest};
use super::srq::Srqs;
use crate::drivers::mellanox::kernel_ring::{KernelIndexes, request_id};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{Outstanding, Receives, RingReading, SendRing};

offsets! {
    pub struct QpFields in "mlx5_ib" {
        buffer: "mlx5_ib_qp.sq.fbc",
        pub head: "mlx5_ib_qp.sq.head",
        pub tail: "mlx5_ib_qp.sq.tail",
        pub max_post: "mlx5_ib_qp.sq.max_post",
        pub max_sge: "mlx5_ib_qp.sq.max_gs",
        head_block: "mlx5_ib_qp.sq.cur_post",
        tail_block: "mlx5_ib_qp.sq.last_poll",
        recv_head: "mlx5_ib_qp.rq.head",
        pub recv_tail: "mlx5_ib_qp.rq.tail",
        pub signal_bits: "mlx5_ib_qp.sq_signal_bits",
    }
    optional {
        pub state: "mlx5_ib_qp.state",
        request_ids: "mlx5_ib_qp.sq.wrid",
        pub hardware_gsi: "mlx5_ib_qp.gsi.rx_qp",
        pub core_qp: "mlx5_ib_qp.trans_qp.base.mqp",
    }
}

/// What the readers of all kernel QPs share.
pub struct KernelQps {
    pub fields: QpFields,
    buffers: Buffers,
    srqs: Option<Srqs>,
}

impl KernelQps {
    pub fn new(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            fields: QpFields::resolve(layout)?,
            buffers: Buffers::new(layout, page)?,
            srqs: Srqs::new(layout, page).ok(),
        })
    }
}

pub struct KernelRing {
    shared: Rc<KernelQps>,
    qp: KernelAddress,
    qp_type: QpType,
    has_srq: bool,
    /// The blocks that the last read found in use. The QP's head and tail count requests instead.
    in_use: Blocks,
    /// How many requests the last read found outstanding.
    outstanding: u32,
}

impl KernelRing {
    pub fn new(shared: Rc<KernelQps>, qp: &Qp) -> Self {
        Self {
            shared,
            qp: qp.identity.address,
            qp_type: qp.qp_type,
            has_srq: qp.has_srq,
            in_use: Blocks::default(),
            outstanding: 0,
        }
    }

    fn blocks(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        self.shared
            .buffers
            .open(memory, self.qp + self.shared.fields.buffer)
    }

    /// The requests that the last read found outstanding. `None` if the ring has moved on since.
    fn requests(
        &self,
        memory: &dyn KernelMemory,
        ring: &RingBuffer,
    ) -> ReadResult<Option<Vec<WorkRequest>>> {
        let Some(mut requests) = request::list(memory, ring, self.in_use, None)? else {
            return Ok(None);
        };
        // A failed completion moves the tail but not `last_poll`, so the first requests may be
        // done. How many are cannot be told if there is a signature request, which is several in
        // the ring.
        if requests
            .iter()
            .all(|request| request.opcode != request::SET_PSV)
        {
            requests.drain(..requests.len().saturating_sub(self.outstanding as usize));
        }
        Ok(Some(requests))
    }
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &self.shared.fields;
        let members = [
            fields.head,
            fields.tail,
            fields.max_post,
            fields.head_block,
            fields.tail_block,
            fields.recv_head,
            fields.recv_tail,
            // The list has a fixed length, so the head stands in for a state that is not known.
            fields.state.unwrap_or(fields.head),
        ];
        let [
            head,
            tail,
            capacity,
            head_block,
            tail_block,
            recv_head,
            recv_tail,
            state,
        ] = memory.fields(self.qp, members)?;
        let state = fields.state.is_some().then_some(state);
        let indexes = KernelIndexes {
            head,
            tail,
            capacity,
            recv_head,
            recv_tail,
            state,
        };
        let reading = indexes.reading(self.has_srq)?;
        self.in_use = Blocks {
            tail: tail_block as u16,
            head: head_block as u16,
        };
        self.outstanding = reading.ring.outstanding;
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let requests = self.requests(memory, &self.blocks(memory)?)?;
        Ok(requests.as_deref().map(request::count))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let ring = self.blocks(memory).ok()?;
        let requests = self.requests(memory, &ring).ok()??;
        let oldest = request::oldest(&requests)?;
        let decoded = oldest.decode(memory, &ring, Some(self.qp_type))?;
        let slot = u32::from(oldest.first_block) % ring.entries;
        Some((
            decoded,
            request_id(memory, self.qp, self.shared.fields.request_ids, slot),
        ))
    }

    fn receives(&mut self, memory: &dyn KernelMemory) -> Option<Receives> {
        if !self.has_srq {
            return None;
        }
        self.shared.srqs.as_ref()?.receives(memory, self.qp)
    }
}
