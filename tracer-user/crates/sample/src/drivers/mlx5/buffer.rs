//! The rings that mlx5 keeps in the kernel. Each lies in a list of the kernel's pages, which the
//! driver calls fragments.

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadResult};

use crate::rdma::ring_buffer::{BAD_GEOMETRY, Pages, RingBuffer};

offsets! {
    pub struct BufferFields in "mlx5_core" {
        fragments: "mlx5_frag_buf_ctrl.frags",
        fragment: "mlx5_buf_list",
        mask: "mlx5_frag_buf_ctrl.sz_m1",
        first: "mlx5_frag_buf_ctrl.strides_offset",
        log_stride: "mlx5_frag_buf_ctrl.log_stride",
        log_per_fragment: "mlx5_frag_buf_ctrl.log_frag_strides",
    }
}

/// A send ring is made of blocks of this size. A completion or an event takes one block or two.
const BLOCK: usize = 64;

/// Opens rings by the `mlx5_frag_buf_ctrl` that describes each.
pub struct Buffers {
    fields: BufferFields,
    page: PageSize,
}

impl Buffers {
    pub fn new(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        let fields = BufferFields::resolve(layout)?;
        Ok(Self { fields, page })
    }

    /// Opens a send ring, a CQ or an EQ.
    pub fn open(
        &self,
        memory: &dyn KernelMemory,
        control: KernelAddress,
    ) -> ReadResult<RingBuffer> {
        let ring = self.open_with_any_stride(memory, control)?;
        if ring.stride != BLOCK && ring.stride != 2 * BLOCK {
            return Err(BAD_GEOMETRY);
        }
        Ok(ring)
    }

    pub fn open_with_any_stride(
        &self,
        memory: &dyn KernelMemory,
        control: KernelAddress,
    ) -> ReadResult<RingBuffer> {
        let fields = &self.fields;
        let members = [
            fields.fragments,
            fields.mask,
            fields.first,
            fields.log_stride,
            fields.log_per_fragment,
        ];
        let [fragments, mask, first, log_stride, log_per_fragment] =
            memory.fields(control, members)?;
        let log_page = u64::from(self.page.shift());
        if log_stride > log_page || log_per_fragment != log_page - log_stride {
            return Err(BAD_GEOMETRY);
        }
        let pages = Pages::Listed {
            list: KernelAddress(fragments),
            element_size: fields.fragment.size,
            page: self.page,
        };
        RingBuffer::masked(pages, (first & 0xffff) << log_stride, mask, log_stride)
    }
}

/// The part of a completion or an event that has meaning, whatever room it takes.
pub fn last_block(entry: &[u8]) -> &[u8] {
    &entry[entry.len() - BLOCK..]
}
