//! QPs that a process posts to, read from the pages that the kernel has pinned for the adapter.

mod cq;
mod ring;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadError, ReadResult,
    Symbols,
};

use self::cq::UserCq;
use self::ring::UserRing;
use super::{CqFields, QpFields};
use crate::drivers::mellanox::open_cqs::OpenCqs;
use crate::drivers::mellanox::owner_bit_cq::OwnerBitCq;
use crate::drivers::mellanox::umem::{NOT_IN_HOST_MEMORY, RingInUmem, Umems};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{CompletionQueue, NoSendRing, OpenedQp};

offsets! {
    pub struct UserFields in "mlx4_ib" {
        buffer: "mlx4_ib_qp.umem",
        recv_entries: "mlx4_ib_qp.rq.wqe_cnt",
        recv_log_stride: "mlx4_ib_qp.rq.wqe_shift",
        cq_buffer: "mlx4_ib_cq.umem",
        cq_record: "mlx4_ib_cq.db",
        record_page: "mlx4_db.u.user_page",
        record_dma: "mlx4_db.dma",
    }
}

/// The layout that the readers of all user QPs and CQs share.
struct Reader {
    user: UserFields,
    qp: QpFields,
    cq: CqFields,
    uobject: Field,
    umems: Umems,
}

impl Reader {
    /// A QP's send ring. The kernel does not note where that begins in the QP's buffer, but the
    /// ring with the larger entries comes first.
    fn requests(&self, memory: &dyn KernelMemory, qp: KernelAddress) -> ReadResult<RingBuffer> {
        let members = [
            self.user.buffer,
            self.qp.entries,
            self.qp.log_stride,
            self.user.recv_entries,
            self.user.recv_log_stride,
        ];
        let [umem, entries, log_stride, recv_entries, recv_log_stride] =
            memory.fields(qp, members)?;
        let offset = if recv_log_stride > log_stride {
            recv_entries << recv_log_stride.min(31)
        } else {
            0
        };
        let umem = KernelAddress(umem);
        self.umems.ring(
            memory,
            RingInUmem {
                umem,
                offset,
                entries,
                log_stride,
            },
        )
    }
}

pub struct UserQueues {
    reader: Rc<Reader>,
    cqs: OpenCqs<UserCq>,
}

impl UserQueues {
    pub fn new(layout: &Layout, symbols: &Symbols, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            reader: Rc::new(Reader {
                user: UserFields::resolve(layout)?,
                qp: QpFields::resolve(layout)?,
                cq: CqFields::resolve(layout)?,
                uobject: layout.require("ib_qp.uobject")?,
                umems: Umems::new(layout, symbols, page)?,
            }),
            cqs: OpenCqs::default(),
        })
    }

    pub fn open_qp(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        if memory.field(qp.identity.address, self.reader.qp.entries)? == 0 {
            return Ok(OpenedQp::Ring(Box::new(NoSendRing)));
        }
        if ![QpType::RC, QpType::UC, QpType::UD, QpType::XRC_INI].contains(&qp.qp_type) {
            return Ok(OpenedQp::Unobserved("user QPs of this type are not read"));
        }
        let cq = self.cq(memory, qp.send_cq);
        match cq.and_then(|cq| UserRing::open(memory, qp.identity, cq)) {
            Err(ReadError::NotRam) => Ok(OpenedQp::Unobserved(NOT_IN_HOST_MEMORY)),
            ring => Ok(OpenedQp::Ring(Box::new(ring?))),
        }
    }

    pub fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
    ) -> ReadResult<Box<dyn CompletionQueue>> {
        Ok(Box::new(OwnerBitCq(self.cq(memory, address)?)))
    }

    fn cq(&self, memory: &dyn KernelMemory, address: KernelAddress) -> ReadResult<Rc<UserCq>> {
        let cq = UserCq::open(memory, self.reader.clone(), address)?;
        Ok(self.cqs.share(address, cq, UserCq::is_same_as))
    }
}
