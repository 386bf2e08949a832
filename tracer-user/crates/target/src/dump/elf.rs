//! ELF dumps: a copy of `/proc/vmcore`, `makedumpfile -E`, and QEMU's `dump-guest-memory`.

use std::cmp::Reverse;

use anyhow::{Result, ensure};
use object::elf::{ET_CORE, FileHeader64, PN_XNUM, PT_LOAD, PT_NOTE};
use object::elf::{ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, Pod, pod};

use super::file::DumpFile;
use super::notes::Notes;
use super::{Container, DAMAGED, Frame, TRUNCATED, other_architecture};
use crate::arch::Arch;
use crate::{Platform, ReadError, ReadResult};

const MAGIC: &[u8] = b"\x7fELF\x02\x01";
/// The flag that makedumpfile sets if it has run out of space.
const INCOMPLETE: u32 = 1;
const MAX_SEGMENTS: usize = 1 << 22;

pub struct Elf {
    file: DumpFile,
    platform: Platform,
    /// The segments, in the order of `start`.
    segments: Vec<Segment>,
    is_truncated: bool,
    image_base: Option<u64>,
}

/// RAM from `start` to `end`, of which the file has `stored` bytes. The rest was filtered out.
struct Segment {
    start: u64,
    end: u64,
    offset: u64,
    stored: u64,
}

fn read_all<T: Pod>(file: &DumpFile, offset: u64, count: usize) -> ReadResult<Vec<T>> {
    let bytes = file.bytes(offset, count * size_of::<T>())?;
    let all = pod::slice_from_all_bytes(&bytes);
    all.map(<[T]>::to_vec).map_err(|()| DAMAGED)
}

/// Tells a dump from the ELF files that may lie beside one.
pub fn is_core(start: &[u8]) -> bool {
    start.starts_with(MAGIC) && start.get(16..18) == Some(&ET_CORE.to_le_bytes())
}

impl Elf {
    pub fn open(file: DumpFile) -> Result<(Self, Notes)> {
        let header = read_all::<FileHeader64<LE>>(&file, 0, 1)?[0];
        let arch = Arch::of_elf(header.e_machine.get(LE)).ok_or_else(other_architecture)?;
        let count = match header.e_phnum.get(LE) {
            PN_XNUM => {
                let first = read_all::<SectionHeader64<LE>>(&file, header.e_shoff.get(LE), 1)?;
                first[0].sh_info.get(LE) as usize
            }
            count => count.into(),
        };
        ensure!(count <= MAX_SEGMENTS, DAMAGED);
        let mut notes = None;
        let mut segments = Vec::new();
        let mut image_base = None;
        let mut is_truncated = file.is_unfinished || header.e_flags.get(LE) & INCOMPLETE != 0;
        for segment in read_all::<ProgramHeader64<LE>>(&file, header.e_phoff.get(LE), count)? {
            let offset = segment.p_offset.get(LE);
            let stored = segment.p_filesz.get(LE);
            let start = segment.p_paddr.get(LE);
            match segment.p_type.get(LE) {
                PT_NOTE if notes.is_none() => notes = Some(Notes::read(&file, offset, stored)?),
                PT_LOAD => {
                    is_truncated |= stored > 0 && offset.saturating_add(stored) > file.len();
                    if image_base.is_none() {
                        image_base = (arch.dumps.base_from_segment)(segment.p_vaddr.get(LE), start);
                    }
                    segments.push(Segment {
                        start,
                        end: start.saturating_add(segment.p_memsz.get(LE)),
                        offset,
                        stored,
                    });
                }
                _ => {}
            }
        }
        // The kernel's image has a segment of its own, which lies within another segment.
        segments.sort_by_key(|segment| (segment.start, Reverse(segment.end)));
        segments.dedup_by(|next, before| next.end <= before.end);
        let notes = notes.unwrap_or_default();
        let elf = Self {
            file,
            platform: platform(arch, &notes),
            segments,
            is_truncated,
            image_base,
        };
        Ok((elf, notes))
    }
}

/// ELF's headers do not give the page size. Without VMCOREINFO, it is taken to be the smallest.
fn platform(arch: &'static Arch, notes: &Notes) -> Platform {
    let page_bytes = notes.info.as_ref().and_then(|info| info.page_bytes().ok());
    let stated = page_bytes.and_then(|bytes| arch.with_page_bytes(bytes));
    stated.unwrap_or(arch.with_smallest_pages())
}

impl Container for Elf {
    fn platform(&self) -> Platform {
        self.platform
    }

    fn read(&self, frame: u64, into: &mut [u8]) -> ReadResult<Frame> {
        let page_bytes = self.platform.page.bytes();
        let address = frame.checked_mul(page_bytes).ok_or(ReadError::NotRam)?;
        let index = self
            .segments
            .partition_point(|segment| segment.end <= address);
        let segment = match self.segments.get(index) {
            Some(segment) if segment.start <= address => segment,
            // makedumpfile lists a segment only once it has come to that segment.
            _ if self.is_truncated => return Err(TRUNCATED),
            _ => return Err(ReadError::NotRam),
        };
        let within = address - segment.start;
        if within >= segment.stored {
            return Ok(Frame::FilteredOrZero);
        }
        let (stored, rest) = into.split_at_mut((segment.stored - within).min(page_bytes) as usize);
        rest.fill(0);
        let offset = segment.offset.checked_add(within).ok_or(DAMAGED)?;
        self.file.read(offset, stored).map(|()| Frame::Stored)
    }

    fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    fn image_base(&self) -> Option<u64> {
        self.image_base
    }
}
