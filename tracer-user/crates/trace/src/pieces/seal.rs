//! The seal: the last bytes of a piece that was written whole. By the seal, `report` can check a
//! piece against its run's index without unpacking the piece. A seal is a skippable frame, which
//! zstd's readers pass over.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;

use bytes::{Buf, BufMut};
use flate2::{Crc, CrcWriter};

use crate::{BootTime, Record};

const SKIPPABLE_FRAME: u32 = 0x184d_2a51;
const CONTENT_LEN: u32 = 13;
const SEAL_LEN: usize = 8 + CONTENT_LEN as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Seal {
    pub last_pass: BootTime,
    /// False if the run goes on in another piece.
    pub ends_run: bool,
}

impl Seal {
    /// `None` if the file has no seal, or has changed since it was sealed.
    pub fn of_file(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let len = file.metadata().ok()?.len();
        let mut bytes = [0; SEAL_LEN];
        file.read_exact_at(&mut bytes, len.checked_sub(SEAL_LEN as u64)?)
            .ok()?;
        let mut fields = &bytes[..];
        if fields.get_u32_le() != SKIPPABLE_FRAME || fields.get_u32_le() != CONTENT_LEN {
            return None;
        }
        let seal = Self {
            last_pass: BootTime(fields.get_u64_le()),
            ends_run: fields.get_u8() == 1,
        };
        let mut summed = CrcWriter::new(io::sink());
        io::copy(&mut file.take(len - fields.len() as u64), &mut summed).ok()?;
        (summed.crc().sum() == fields.get_u32_le()).then_some(seal)
    }
}

/// A file, and the checksum of all that was written to it.
pub struct Summed {
    file: File,
    checksum: Rc<RefCell<Crc>>,
}

impl Write for Summed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.checksum.borrow_mut().update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// Follows what is written to one piece, to seal the piece in the end.
#[derive(Default)]
pub struct Sealer {
    checksum: Rc<RefCell<Crc>>,
    seal: Seal,
    has_last_record: bool,
    lacks_records: bool,
}

impl Sealer {
    /// Wraps the piece's file. All of the piece's bytes must be written through the result.
    pub fn around(&self, file: File) -> Summed {
        let checksum = self.checksum.clone();
        Summed { file, checksum }
    }

    pub fn note_written(&mut self, record: &Record) {
        match record {
            Record::Tick { t, .. } => self.seal.last_pass = *t,
            Record::Frame { dropped: 1.., .. } => self.lacks_records = true,
            Record::Continued => self.has_last_record = true,
            Record::End { .. } => {
                self.has_last_record = true;
                self.seal.ends_run = true;
            }
            _ => {}
        }
    }

    /// A piece that lacks anything gets no seal, and so is always read.
    pub fn seal(self, mut file: &File) -> io::Result<()> {
        if self.lacks_records || !self.has_last_record {
            return Ok(());
        }
        let mut bytes = Vec::with_capacity(SEAL_LEN);
        bytes.put_u32_le(SKIPPABLE_FRAME);
        bytes.put_u32_le(CONTENT_LEN);
        bytes.put_u64_le(self.seal.last_pass.0);
        bytes.put_u8(self.seal.ends_run.into());
        let mut checksum = self.checksum.borrow_mut();
        checksum.update(&bytes);
        bytes.put_u32_le(checksum.sum());
        file.write_all(&bytes)
    }
}
