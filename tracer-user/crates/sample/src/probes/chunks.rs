//! The slots beyond the first array. They are added in chunks while the probes run.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{io, thread};

use anyhow::{Context, Result};
use qptrace_target::live::bpf::{self, Mapped};
use tracer_common::{CHUNK_SLOTS, MAX_CHUNKS, Slot};

pub struct Chunks {
    /// The array of maps through which the probes reach the chunks.
    outer: Arc<OwnedFd>,
    pub all: Vec<Mapped<Slot>>,
}

fn create() -> io::Result<OwnedFd> {
    bpf::create_array(size_of::<Slot>(), CHUNK_SLOTS, None)
}

impl Chunks {
    /// Starts with one chunk.
    pub fn new() -> Result<Self> {
        let new = || {
            let first = create()?;
            let outer = bpf::create_array(size_of::<u32>(), MAX_CHUNKS, Some(first.as_fd()))?;
            let mut chunks = Self {
                outer: Arc::new(outer),
                all: Vec::new(),
            };
            chunks.add(first).map(|()| chunks)
        };
        new().context("cannot create the eBPF maps of slots")
    }

    pub fn grow(&mut self) -> io::Result<()> {
        self.add(create()?)
    }

    fn add(&mut self, chunk: OwnedFd) -> io::Result<()> {
        let mapped = Mapped::new(&chunk, CHUNK_SLOTS as usize)?;
        let outer = self.outer.clone();
        let key = self.all.len() as u32;
        // Linking the chunk waits for every CPU, and sampling must not wait. Until the chunk is linked,
        // the probes try other slots.
        thread::Builder::new().spawn(move || bpf::set_inner_map(&outer, key, chunk))?;
        self.all.push(mapped);
        Ok(())
    }
}

impl AsFd for Chunks {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.outer.as_fd()
    }
}
