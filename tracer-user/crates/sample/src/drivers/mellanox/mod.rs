//! What mthca, mlx4 and mlx5 have kept the same over their generations.

pub mod completion;
pub mod events;
pub mod kernel_ring;
pub mod open_cqs;
pub mod owner_bit_cq;
pub mod record_page;
pub mod request;
pub mod send_log;
pub mod umem;

use crate::rdma::ring_buffer::be32;

/// The adapters lay out their registers in pages of this size, whatever the kernel's page size is.
pub const ADAPTER_PAGE: u64 = 4096;

const NUMBER_MASK: u32 = 0xff_ffff;

/// The number of a QP or CQ, in the word at `offset`.
pub fn number(entry: &[u8], offset: usize) -> u32 {
    be32(entry, offset) & NUMBER_MASK
}
