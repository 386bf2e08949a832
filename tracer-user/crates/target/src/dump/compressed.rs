//! makedumpfile's compressed format. It has a header, a bitmap of the frames that are RAM, a bitmap
//! of the frames that were kept, a descriptor for each kept frame, and the pages, each compressed
//! alone. The parts before the descriptors fill whole blocks, and a block has the size of a page.

use std::ffi::CStr;
use std::io::Read;

use anyhow::{Result, ensure};
use bytes::Buf;

use super::file::DumpFile;
use super::notes::Notes;
use super::{Container, DAMAGED, Frame, TRUNCATED, other_architecture};
use crate::arch::Arch;
use crate::{PageSize, Platform, ReadError, ReadResult};

pub const MAGIC: &[u8] = b"KDUMP   ";

// Offsets in the first block.
const MACHINE: u64 = 272;
const MACHINE_LEN: usize = 65;
const STATUS: u64 = 424;
// Offsets in the second block.
const IMAGE_BASE: u64 = 0;
const SPLIT: u64 = 12;
const NOTES: u64 = 48;

// The flags of a page's compression.
const ZLIB: u32 = 1;
const LZO: u32 = 2;
const SNAPPY: u32 = 4;
const ZSTD: u32 = 0x20;
/// The flag that makedumpfile sets in the status if it has run out of space.
const INCOMPLETE: u32 = 8;

const DESCRIPTOR_BYTES: u64 = 24;
/// This is enough for two bitmaps of 64 TiB of the smallest pages.
const MAX_BITMAP_BYTES: u64 = 4 << 30;

pub struct Compressed {
    file: DumpFile,
    platform: Platform,
    /// This member and the next two are offsets in the file.
    ram_bitmap: u64,
    kept_bitmap: u64,
    descriptors: u64,
    /// For each block of the second bitmap, how many frames were kept before that block.
    kept_before: Vec<u64>,
    is_truncated: bool,
}

/// Where a kept page lies in the file, and how it is stored.
struct Descriptor {
    offset: u64,
    len: u32,
    compression: u32,
}

fn count_ones(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let words = words.iter().map(|word| u64::from_le_bytes(*word));
    let all = words.chain(rest.iter().map(|byte| u64::from(*byte)));
    all.map(|word| u64::from(word.count_ones())).sum()
}

/// The architecture that the header names. Newer QEMU names none, which gives `Ok(None)`.
fn named_architecture(file: &DumpFile) -> Result<Option<&'static Arch>> {
    let field = file.array::<MACHINE_LEN>(MACHINE)?;
    if field.starts_with(b"Unknown") {
        return Ok(None);
    }
    let name = CStr::from_bytes_until_nul(&field).unwrap_or_default();
    let arch = Arch::named(&name.to_string_lossy()).ok_or_else(other_architecture)?;
    Ok(Some(arch))
}

/// The architecture whose registers QEMU has saved in the notes.
fn architecture_of_registers(notes: &Notes) -> Result<&'static Arch> {
    let arch = Arch::all().find(|arch| !notes.roots(arch.with_smallest_pages()).is_empty());
    arch.ok_or_else(other_architecture)
}

impl Compressed {
    pub fn open(file: DumpFile) -> Result<(Self, Notes)> {
        let named = named_architecture(&file)?;
        let mut header = &file.array::<16>(STATUS)?[..];
        let status = header.get_u32_le();
        let block_bytes = u64::from(header.get_u32_le());
        let header_blocks = u64::from(header.get_u32_le());
        let bitmaps_len = u64::from(header.get_u32_le()) * block_bytes;
        ensure!(
            PageSize::from_bytes(block_bytes).is_some() && bitmaps_len <= MAX_BITMAP_BYTES,
            DAMAGED
        );
        // The second header is looked for only with a size that the architecture can have.
        ensure!(
            named.is_none_or(|arch| arch.with_page_bytes(block_bytes).is_some()),
            DAMAGED
        );

        ensure!(
            file.array(block_bytes + SPLIT)? == [0; 4],
            "it is one part of a split dump; join the parts with \"makedumpfile --reassemble\""
        );
        let mut place = &file.array::<16>(block_bytes + NOTES)?[..];
        let notes = Notes::read(&file, place.get_u64_le(), place.get_u64_le())?;
        let arch = match named {
            Some(arch) => arch,
            None => architecture_of_registers(&notes)?,
        };

        let ram_bitmap = (1 + header_blocks) * block_bytes;
        let mut dump = Self {
            is_truncated: file.is_unfinished || status & INCOMPLETE != 0,
            file,
            platform: arch.with_page_bytes(block_bytes).ok_or(DAMAGED)?,
            ram_bitmap,
            kept_bitmap: ram_bitmap + bitmaps_len / 2,
            descriptors: ram_bitmap + bitmaps_len,
            kept_before: Vec::new(),
        };
        let kept = dump.index_kept_frames()?;
        dump.is_truncated |= dump.lacks_its_end(kept);
        Ok((dump, notes))
    }

    fn block_bytes(&self) -> u64 {
        self.platform.page.bytes()
    }

    /// Fills in `kept_before`, and returns the number of frames that were kept in all.
    fn index_kept_frames(&mut self) -> ReadResult<u64> {
        let block_bytes = self.block_bytes();
        let mut kept = 0;
        for start in (self.kept_bitmap..self.descriptors).step_by(block_bytes as usize) {
            self.kept_before.push(kept);
            let len = block_bytes.min(self.descriptors - start);
            kept += count_ones(&self.file.bytes(start, len as usize)?);
        }
        Ok(kept)
    }

    /// Whether the file ends before its last page does. Pages are stored in order, except that all
    /// pages of zeros share the first page that is stored.
    fn lacks_its_end(&self, kept: u64) -> bool {
        let page_of_zeros = self.descriptors + kept * DESCRIPTOR_BYTES;
        for index in (0..kept).rev() {
            let Ok(page) = self.descriptor(index) else {
                return true;
            };
            if page.offset != page_of_zeros {
                return page.offset.saturating_add(page.len.into()) > self.file.len();
            }
        }
        false
    }

    fn descriptor(&self, index: u64) -> ReadResult<Descriptor> {
        let place = self.descriptors + index * DESCRIPTOR_BYTES;
        let mut bytes = &self.file.array::<16>(place)?[..];
        let descriptor = Descriptor {
            offset: bytes.get_u64_le(),
            len: bytes.get_u32_le(),
            compression: bytes.get_u32_le(),
        };
        // makedumpfile never got to write a descriptor that is still zero.
        if descriptor.offset == 0 {
            return Err(TRUNCATED);
        }
        Ok(descriptor)
    }

    /// The index of the frame's descriptor. `None` if the frame was not kept.
    fn index_of(&self, frame: u64) -> ReadResult<Option<u64>> {
        let frames_per_block = self.block_bytes() * 8;
        let block = frame / frames_per_block;
        let before_block = self
            .kept_before
            .get(block as usize)
            .ok_or(ReadError::NotRam)?;
        let last_byte = (frame % frames_per_block / 8) as usize;
        let block_start = self.kept_bitmap + block * self.block_bytes();
        let bits = self.file.bytes(block_start, last_byte + 1)?;
        let from_frame_on = bits[last_byte] >> (frame % 8);
        if from_frame_on & 1 == 0 {
            return Ok(None);
        }
        let in_block = count_ones(&bits) - u64::from(from_frame_on.count_ones());
        Ok(Some(before_block + in_block))
    }

    fn is_ram(&self, frame: u64) -> ReadResult<bool> {
        let [bits] = self.file.array(self.ram_bitmap + frame / 8)?;
        Ok(bits >> (frame % 8) & 1 != 0)
    }
}

/// `None` unless `packed` unpacks to exactly the length of `into`.
fn unpack(compression: u32, packed: &[u8], into: &mut [u8]) -> Option<()> {
    let len = match compression {
        0 => (&*packed).read(into).ok()?,
        ZLIB => {
            let mut zlib = flate2::Decompress::new(true);
            let status = zlib.decompress(packed, into, flate2::FlushDecompress::Finish);
            (status.ok()? == flate2::Status::StreamEnd).then_some(zlib.total_out() as usize)?
        }
        LZO => lzokay::decompress::decompress(packed, into).ok()?,
        SNAPPY => snap::raw::Decoder::new().decompress(packed, into).ok()?,
        ZSTD => zstd::bulk::decompress_to_buffer(packed, into).ok()?,
        _ => return None,
    };
    (len == into.len()).then_some(())
}

impl Container for Compressed {
    fn platform(&self) -> Platform {
        self.platform
    }

    fn read(&self, frame: u64, into: &mut [u8]) -> ReadResult<Frame> {
        let Some(index) = self.index_of(frame)? else {
            if self.is_ram(frame)? {
                return Ok(Frame::Filtered);
            }
            return Err(ReadError::NotRam);
        };
        let page = self.descriptor(index)?;
        if page.len as usize > into.len() {
            return Err(DAMAGED);
        }
        let packed = self.file.bytes(page.offset, page.len as usize)?;
        unpack(page.compression, &packed, into).ok_or(DAMAGED)?;
        Ok(Frame::Stored)
    }

    fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    fn image_base(&self) -> Option<u64> {
        let bytes = self.file.array(self.block_bytes() + IMAGE_BASE);
        bytes.ok().map(u64::from_le_bytes)
    }
}
