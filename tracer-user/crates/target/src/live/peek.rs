//! The running kernel's memory, read by the `peek` and `gather` programs.

use std::cell::{OnceCell, RefCell};
use std::fs;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use qptrace_trace::BootTime;
use tracer_common::{
    Config, GATHER_STEP, GATHERED_WORDS, PEEK_BYTES, PEEK_SPAN_BYTES, PEEK_SPANS, PeekBuffer,
    PeekSpan,
};

use super::bpf::{Mapped, Object, Program, ProgramKind};
use super::clock;
use crate::Jiffies;
use crate::btf::Btf;
use crate::gate::{RamGate, system_ram};
use crate::{KernelAddress, KernelMemory, Platform, ReadError, ReadResult, Span, Symbols};

pub struct Peek {
    object: RefCell<Option<Object>>,
    program: Program,
    /// Without it, every word is read as it is asked for.
    gather: OnceCell<Program>,
    buffer: RefCell<Mapped<PeekBuffer>>,
}

/// The only way to get a [`Peek`] is behind the gate.
pub fn open(symbols: &Symbols) -> Result<RamGate<Peek>> {
    let ram = system_ram(&fs::read_to_string("/proc/iomem").context("cannot read /proc/iomem")?);
    ensure!(
        !ram.is_empty(),
        "/proc/iomem shows no RAM; run as root on the host, with CAP_SYS_ADMIN"
    );
    let load = || {
        let object = Object::new(|name| (name == "PEEK").then_some(1), None)?;
        let program = object.load("peek", ProgramKind::RawTracepoint, &Config::zeroed())?;
        program
            .run(0)
            .context("the kernel cannot run a program on demand")?;
        let buffer = RefCell::new(object.mapped("PEEK", 1)?);
        anyhow::Ok(Peek {
            object: RefCell::new(Some(object)),
            program,
            gather: OnceCell::new(),
            buffer,
        })
    };
    let peek = load().context(
        "cannot read kernel memory, which needs eBPF as in Linux 5.10 or RHEL 8.8, and no \
         lockdown in confidentiality mode",
    )?;
    RamGate::new(peek, ram, symbols).context("cannot tell RAM from device memory")
}

impl Peek {
    /// The kernel's BTF tells whether words can be loaded with no call to a helper.
    pub fn learn(&self, vmlinux: &Btf) {
        if let Some(mut object) = self.object.take() {
            object.learn(vmlinux);
            match object.load_direct("gather", ProgramKind::RawTracepoint, &Config::zeroed()) {
                Ok(program) => drop(self.gather.set(program)),
                Err(error) => log::debug!("{error:#}"),
            }
        }
    }

    pub fn jiffies(&self) -> Jiffies {
        let _ = self.program.run(0);
        let mut buffer = self.buffer.borrow_mut();
        let buffer = buffer.first_mut();
        Jiffies {
            jiffies: buffer.jiffies as u32,
            at: BootTime(buffer.time_ns),
            length: clock::jiffy(),
        }
    }

    /// Copies as many of `spans` as one run can take. Returns how many spans, and how many bytes.
    fn run(&self, spans: &[Span], into: &mut [u8], mut done: impl FnMut(bool)) -> (usize, usize) {
        let mut buffer = self.buffer.borrow_mut();
        let (mut count, mut used) = (0, 0);
        for (span, request) in spans.iter().zip(&mut buffer.first_mut().spans) {
            if span.len > PEEK_SPAN_BYTES || span.len == 0 || used + span.len > PEEK_BYTES {
                break;
            }
            *request = PeekSpan {
                address: span.address.0,
                offset: used as u32,
                len: span.len as u16,
                status: -1,
            };
            (count, used) = (count + 1, used + span.len);
        }
        // If the run fails, each span keeps the status that it was given above.
        let _ = self.program.run(count as u64);
        let buffer = buffer.first_mut();
        into[..used].copy_from_slice(&buffer.data[..used]);
        buffer.spans[..count]
            .iter()
            .for_each(|span| done(span.status == 0));
        (count, used)
    }
}

fn result(copied: bool) -> ReadResult<()> {
    copied.then_some(()).ok_or(ReadError::Unmapped)
}

impl KernelMemory for Peek {
    fn platform(&self) -> Platform {
        Platform {
            arch: &crate::arch::X86_64,
            page: crate::PageSize::KIB_4,
        }
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let (mut copied, len) = (true, into.len());
        if (1..=PEEK_SPAN_BYTES).contains(&len) {
            self.run(&[Span { address, len }], into, |ok| copied = ok);
            return result(copied);
        }
        for (index, part) in into.chunks_mut(PEEK_BYTES).enumerate() {
            let mut spans = [Span { address, len: 0 }; PEEK_BYTES / PEEK_SPAN_BYTES];
            for (page, (span, bytes)) in spans
                .iter_mut()
                .zip(part.chunks(PEEK_SPAN_BYTES))
                .enumerate()
            {
                span.address = address + (index * PEEK_BYTES + page * PEEK_SPAN_BYTES) as u64;
                span.len = bytes.len();
            }
            self.run(&spans, part, |ok| copied &= ok);
        }
        result(copied)
    }

    fn gather(&self, addresses: &[u64], words: &mut [u64]) -> Vec<usize> {
        let (mut buffer, len) = (self.buffer.borrow_mut(), addresses.len());
        let program = self.gather.get().filter(|_| len <= GATHERED_WORDS);
        if let Some((program, last)) = program.zip(addresses.last()) {
            let steps = len.div_ceil(GATHER_STEP);
            let (wanted, spare) = buffer.first_mut().words[..steps * GATHER_STEP].split_at_mut(len);
            wanted.copy_from_slice(addresses);
            // What the last run left there has not passed the gate.
            spare.fill(*last);
            if program.run(steps as u64).is_ok() {
                words.copy_from_slice(&buffer.first_mut().words[..len]);
                return Vec::new();
            }
        }
        (0..len).collect()
    }

    fn read_batch(
        &self,
        mut spans: &[Span],
        mut into: &mut [u8],
        results: &mut Vec<ReadResult<()>>,
    ) {
        while let Some(first) = spans.first() {
            let (count, used) = if (1..=PEEK_SPAN_BYTES).contains(&first.len) {
                let spans = &spans[..spans.len().min(PEEK_SPANS)];
                self.run(spans, into, |copied| results.push(result(copied)))
            } else {
                results.push(self.read(first.address, &mut into[..first.len]));
                (1, first.len)
            };
            (spans, into) = (&spans[count..], &mut into[used..]);
        }
    }
}
