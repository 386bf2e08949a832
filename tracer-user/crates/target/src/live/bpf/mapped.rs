//! An eBPF array, mapped into this process.

#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

/// Probes write to the array at any time, so this type hands out copies and atomics, not references.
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

    pub fn is_empty(&self) -> bool {
        self.len() == 0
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

    /// A copy of an element. Each word is read atomically, but the element as a whole is not.
    pub fn read(&self, index: usize) -> T {
        let mut copy = T::zeroed();
        let first = self.place::<T>(index, 0).cast::<u64>();
        let words: &mut [u64] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut copy));
        for (offset, word) in words.iter_mut().enumerate() {
            // SAFETY: `place` checked the element, which the cast has shown to be aligned words.
            *word = unsafe { AtomicU64::from_ptr(first.add(offset)) }.load(Ordering::Acquire);
        }
        copy
    }

    pub fn u64(&self, index: usize, offset: usize) -> &AtomicU64 {
        // SAFETY: `place` checked bounds and alignment, and the mapping lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.place(index, offset)) }
    }

    pub fn u32(&self, index: usize, offset: usize) -> &AtomicU32 {
        // SAFETY: as in `u64`.
        unsafe { AtomicU32::from_ptr(self.place(index, offset)) }
    }

    /// The first element. This is only for `peek`'s buffer, whose programs run only when we run them.
    pub fn first_mut(&mut self) -> &mut T {
        // SAFETY: in bounds and aligned, and any bytes are a valid `Pod`. The program cannot run
        // while this borrow lasts, since its owner runs it.
        unsafe { &mut *self.place(0, 0) }
    }
}
