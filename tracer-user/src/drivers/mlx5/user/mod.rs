//! QPs that a process posts to. The kernel never sees their traffic, but it has pinned their rings
//! and doorbell records, and those show what was posted, what completed and what was taken.

mod cq;
pub mod devx;
mod library;
mod ring;

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;

use self::cq::UserCq;
use self::ring::UserRing;
use crate::drivers::mellanox::umem::{NOT_IN_HOST_MEMORY, Umems};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{CompletionQueue, NoSendRing, OpenedQp};
use crate::target::layout::offsets;
use crate::target::{
    KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult, Symbols,
};

offsets! {
    pub struct UserFields in "mlx5_ib" {
        state: "mlx5_ib_qp.state",
        maker: "mlx5_ib_qp.trans_qp.base.mqp.pid",
        send_cq: "mlx5_ib_qp.ibqp.send_cq",
        buffer: "mlx5_ib_qp.trans_qp.base.ubuffer.umem",
        offset: "mlx5_ib_qp.sq.offset",
        blocks: "mlx5_ib_qp.sq.wqe_cnt",
        record: "mlx5_ib_qp.db",
        uobject: "mlx5_ib_qp.ibqp.uobject",
        cq_buffer: "mlx5_ib_cq.buf.umem",
        cq_mask: "mlx5_ib_cq.ibcq.cqe",
        cq_stride: "mlx5_ib_cq.cqe_size",
        cq_record: "mlx5_ib_cq.db",
        cqn: "mlx5_ib_cq.mcq.cqn",
        record_page: "mlx5_db.u.user_page",
        record_dma: "mlx5_db.dma",
    }
    optional {
        /// Linux 7.3 no longer keeps them.
        cq_flags: "mlx5_ib_cq.create_flags",
    }
}

const CQ_IGNORES_OVERRUN: u64 = 1 << 1;
const LOG_BLOCK: u64 = 6;

struct Reader {
    fields: UserFields,
    umems: Umems,
}

/// Where a QP's sends are. A process's pages outlive the QP, and go on showing what it last did.
#[derive(PartialEq)]
struct SendPages {
    /// The thread that made the QP.
    maker: u64,
    blocks: RingBuffer,
    record: KernelAddress,
}

impl Reader {
    fn send_pages(&self, memory: &dyn KernelMemory, qp: KernelAddress) -> ReadResult<SendPages> {
        let f = &self.fields;
        let [maker, umem] = memory.fields(qp, [f.maker, f.buffer])?;
        let [offset, blocks] = memory.fields(qp, [f.offset, f.blocks])?;
        Ok(SendPages {
            maker,
            blocks: self
                .umems
                .ring(memory, (KernelAddress(umem), offset), blocks, LOG_BLOCK)?,
            record: self.record(memory, qp + f.record)?,
        })
    }

    /// The doorbell record that an `mlx5_db` stands for.
    fn record(&self, memory: &dyn KernelMemory, own: KernelAddress) -> ReadResult<KernelAddress> {
        let f = &self.fields;
        self.umems
            .record(memory, own, [f.record_page, f.record_dma])
    }
}

pub struct UserQueues {
    reader: Rc<Reader>,
    /// The QPs of one CQ share what has been read of it.
    cqs: RefCell<FxHashMap<KernelAddress, Weak<UserCq>>>,
}

impl UserQueues {
    pub fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        Ok(Self {
            reader: Rc::new(Reader {
                fields: UserFields::resolve(layout)?,
                umems: Umems::new(layout, symbols)?,
            }),
            cqs: RefCell::default(),
        })
    }

    pub fn open_qp(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        match self.open_ring(memory, qp) {
            Err(ReadError::NotRam) => Ok(OpenedQp::Unobserved(NOT_IN_HOST_MEMORY)),
            opened => opened,
        }
    }

    fn open_ring(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        let (f, address) = (&self.reader.fields, qp.identity.address);
        let [umem, blocks] = memory.fields(address, [f.buffer, f.blocks])?;
        if blocks == 0 {
            return Ok(OpenedQp::Ring(Box::new(NoSendRing)));
        }
        if umem == 0
            || !matches!(
                qp.qp_type,
                QpType::RC | QpType::UC | QpType::UD | QpType::XRC_INI
            )
        {
            return Ok(OpenedQp::Unobserved("user QPs of this type are not read"));
        }
        let Some(cq) = self.cq(memory, qp.send_cq)? else {
            return Ok(OpenedQp::Unobserved(match f.cq_flags {
                Some(_) => "its CQ may be overrun, so its owner need not record what it has taken",
                None => "this driver does not record whether its CQ may be overrun",
            }));
        };
        let pages = self.reader.send_pages(memory, address)?;
        let ring = UserRing::new(self.reader.clone(), qp.identity, pages, cq);
        Ok(OpenedQp::Ring(Box::new(ring)))
    }

    pub fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        Ok(self.cq(memory, address)?.map(|cq| Box::new(cq) as _))
    }

    /// `None` for one whose consumer index may mean nothing.
    fn cq(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
    ) -> ReadResult<Option<Rc<UserCq>>> {
        let flags = memory.optional(address, self.reader.fields.cq_flags)?;
        if flags.is_none_or(|flags| flags & CQ_IGNORES_OVERRUN != 0) {
            return Ok(None);
        }
        let cq = UserCq::open(memory, self.reader.clone(), address)?;
        let mut cqs = self.cqs.borrow_mut();
        let known = cqs.get(&address).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| known.is_same_as(&cq)) {
            return Ok(Some(known));
        }
        if cqs.len() == cqs.capacity() {
            cqs.retain(|_, cq| cq.strong_count() > 0);
        }
        let cq = Rc::new(cq);
        cqs.insert(address, Rc::downgrade(&cq));
        Ok(Some(cq))
    }
}
