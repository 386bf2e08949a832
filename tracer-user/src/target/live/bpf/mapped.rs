//! An eBPF array, mapped into this process.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

/// Probes write to it at any time, so it hands out copies and atomics, not references.
pub struct Mapped<T> {
    memory: MmapRaw,
    element: PhantomData<T>,
}

impl<T: Pod> Mapped<T> {
    pub fn new(map: impl AsFd, len: usize) -> io::Result<Self> {
        let mut options = MmapOptions::new();
        let memory = options.len(len * size_of::<T>());
        Ok(Self {
            memory: memory.map_raw(map.as_fd().as_raw_fd())?,
            element: PhantomData,
        })
    }

    pub fn len(&self) -> usize {
        self.memory.len() / size_of::<T>()
    }

    fn place<Part>(&self, index: usize, offset: usize) -> *mut Part {
        assert!(index < self.len() && offset + size_of::<Part>() <= size_of::<T>());
        let start = index * size_of::<T>() + offset;
        let place = self.memory.as_mut_ptr().wrapping_add(start).cast::<Part>();
        assert!(place.is_aligned());
        place
    }

    /// The part of element `index` that lies at `offset`. Each word of it is whole.
    pub fn read<Part: Pod>(&self, index: usize, offset: usize) -> Part {
        let mut part = Part::zeroed();
        for (word, into) in bytemuck::bytes_of_mut(&mut part).chunks_mut(8).enumerate() {
            let value = self.u64(index, offset + word * 8).load(Ordering::Acquire);
            into.copy_from_slice(&value.to_ne_bytes()[..into.len()]);
        }
        part
    }

    pub fn u64(&self, index: usize, offset: usize) -> &AtomicU64 {
        // SAFETY: `place` checked bounds and alignment, and the mapping lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.place(index, offset)) }
    }

    pub fn u32(&self, index: usize, offset: usize) -> &AtomicU32 {
        // SAFETY: as in `u64`.
        unsafe { AtomicU32::from_ptr(self.place(index, offset)) }
    }

    /// For the one array that only a program that we run ourselves writes to.
    pub fn first_mut(&mut self) -> &mut T {
        // SAFETY: in bounds and aligned, and any bytes are a valid `Pod`. The program cannot run
        // while this borrow lasts, since its owner runs it.
        unsafe { &mut *self.place(0, 0) }
    }
}
