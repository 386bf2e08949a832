//! What these drivers keep of a kernel QP's rings.

use qptrace_target::{Field, KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{QpState, Ring};

use crate::rdma::RingReading;
use crate::rdma::ring_buffer::OVERFULL;

/// The members of a kernel QP that are read on every pass. The indexes count requests, and run free
/// in 32 bits.
pub struct KernelIndexes {
    pub head: u64,
    pub tail: u64,
    pub capacity: u64,
    pub recv_head: u64,
    pub recv_tail: u64,
    /// An `ib_qp_state`. `None` if its offset is not known.
    pub state: Option<u64>,
}

impl KernelIndexes {
    #[inline]
    pub fn reading(&self, has_srq: bool) -> ReadResult<RingReading> {
        let ring = Ring::free_running(self.head as u32, self.tail as u32, self.capacity as u32);
        if ring.outstanding > ring.capacity {
            return Err(OVERFULL);
        }
        Ok(RingReading {
            qp_state: self.state.and_then(QpState::from_raw),
            recv: (!has_srq).then_some((self.recv_head as u32, self.recv_tail as u32)),
            ..RingReading::new(ring)
        })
    }
}

/// The `wr_id` that a consumer gave the request in `slot`. `ids` is the QP's pointer to its array
/// of those.
pub fn request_id(
    memory: &dyn KernelMemory,
    qp: KernelAddress,
    ids: Option<Field>,
    slot: u32,
) -> Option<KernelAddress> {
    let array = memory.follow(qp, ids?)?;
    memory.pointer(array + 8 * u64::from(slot)).ok()
}
