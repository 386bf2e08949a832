//! A dump's bytes by offset. makedumpfile's flattened form is read in place, through an index.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use bytes::Buf;

use super::{DAMAGED, TRUNCATED};
use crate::{ReadError, ReadResult};

pub const FLATTENED: &[u8] = b"makedumpfile\0";
const FLATTENED_HEADER: u64 = 4096;
const RECORD_HEADER: u64 = 16;
const LAST_RECORD: u64 = u64::MAX;

pub struct DumpFile {
    file: File,
    len: u64,
    /// For a flattened dump, the stretches of the ordinary form, by their start in that form.
    extents: Option<BTreeMap<u64, Extent>>,
    /// True if a flattened dump lacks its last record.
    pub is_unfinished: bool,
}

/// A stretch of the ordinary form, which is stored in one piece.
#[derive(Clone, Copy)]
struct Extent {
    end: u64,
    /// Where the stretch lies in the flattened file.
    place: u64,
}

impl DumpFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe would wait for its writer.
        let kind = fs::metadata(path)?.file_type();
        if kind.is_dir() {
            return Err(io::Error::other("it is a folder; name the dump in it"));
        }
        if !kind.is_file() && !kind.is_block_device() {
            let advice = "a dump is not read in order, so save it to a file first";
            return Err(io::Error::other(advice));
        }
        let mut file = File::open(path)?;
        let mut dump = Self {
            len: file.seek(io::SeekFrom::End(0))?,
            file,
            extents: None,
            is_unfinished: false,
        };
        if dump.starts_with(FLATTENED) {
            dump.index();
        }
        Ok(dump)
    }

    /// Indexes a flattened dump. Such a dump is a series of writes, each an offset, a length and the
    /// bytes.
    fn index(&mut self) {
        let mut extents = BTreeMap::new();
        let mut place = FLATTENED_HEADER;
        self.is_unfinished = true;
        while let Ok(header) = self.array::<16>(place) {
            let mut header = &header[..];
            let start = header.get_u64();
            if start == LAST_RECORD {
                self.is_unfinished = false;
                break;
            }
            place += RECORD_HEADER;
            let len = header.get_u64().min(self.len - place);
            match start.checked_add(len) {
                Some(end) if len > 0 => overwrite(&mut extents, start, Extent { end, place }),
                _ => break,
            }
            place += len;
        }
        self.len = extents.values().next_back().map_or(0, |last| last.end);
        self.extents = Some(extents);
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn starts_with(&self, magic: &[u8]) -> bool {
        self.bytes(0, magic.len()).is_ok_and(|first| first == magic)
    }

    pub fn array<const N: usize>(&self, offset: u64) -> ReadResult<[u8; N]> {
        let mut bytes = [0; N];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    pub fn bytes(&self, offset: u64, len: usize) -> ReadResult<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(offset, &mut bytes).map(|()| bytes)
    }

    pub fn read(&self, mut offset: u64, mut into: &mut [u8]) -> ReadResult<()> {
        if offset.checked_add(into.len() as u64).ok_or(DAMAGED)? > self.len {
            return Err(TRUNCATED);
        }
        let Some(extents) = &self.extents else {
            return self.read_in_place(offset, into);
        };
        while !into.is_empty() {
            let holder = extents.range(..=offset).next_back();
            let holder = holder.filter(|(_, extent)| extent.end > offset);
            let next = || extents.range(offset..).next().map(|(start, _)| *start);
            let end = holder.map(|(_, extent)| extent.end).or_else(next);
            let len = (end.unwrap_or(self.len) - offset).min(into.len() as u64);
            let (part, rest) = into.split_at_mut(len as usize);
            match holder {
                Some((start, extent)) => self.read_in_place(extent.place + offset - start, part)?,
                None if self.is_unfinished => return Err(TRUNCATED),
                None => part.fill(0),
            }
            offset += len;
            into = rest;
        }
        Ok(())
    }

    fn read_in_place(&self, place: u64, into: &mut [u8]) -> ReadResult<()> {
        let failed = |_| ReadError::NotInDump("the dump's file cannot be read there");
        self.file.read_exact_at(into, place).map_err(failed)
    }
}

/// Adds an extent, in place of whatever earlier extents had there.
fn overwrite(extents: &mut BTreeMap<u64, Extent>, start: u64, new: Extent) {
    while let Some((&old_start, &old)) = extents.range(..new.end).next_back()
        && old.end > start
    {
        if old.end > new.end {
            let place = old.place + (new.end - old_start);
            extents.insert(new.end, Extent { place, ..old });
        }
        if old_start < start {
            extents.insert(old_start, Extent { end: start, ..old });
        } else {
            extents.remove(&old_start);
        }
    }
    extents.insert(start, new);
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    fn flattened(writes: &[(usize, Vec<u8>)], is_finished: bool) -> DumpFile {
        let mut stream = FLATTENED.to_vec();
        stream.resize(FLATTENED_HEADER as usize, 0);
        for (offset, bytes) in writes {
            stream.extend(
                [*offset, bytes.len()]
                    .map(usize::to_be_bytes)
                    .as_flattened(),
            );
            stream.extend(bytes);
        }
        stream.extend(if is_finished { &[0xff; 16][..] } else { &[] });
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&stream).unwrap();
        DumpFile::open(file.path()).unwrap()
    }

    #[test]
    fn a_gap_in_an_unfinished_stream_is_not_taken_for_zeros() {
        let file = flattened(&[(0, vec![1; 8]), (16, vec![2; 8])], false);
        assert_eq!(file.bytes(16, 8), Ok(vec![2; 8]));
        assert_eq!(file.bytes(4, 8), Err(TRUNCATED));
    }

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn a_flattened_dump_reads_as_the_file_that_its_writes_would_make(
            writes in prop::collection::vec((0..60usize, prop::collection::vec(1..=255u8, 1..30)), 1..9),
        ) {
            let mut whole = Vec::new();
            for (offset, bytes) in &writes {
                whole.resize(whole.len().max(offset + bytes.len()), 0);
                whole[*offset..][..bytes.len()].copy_from_slice(bytes);
            }
            let file = flattened(&writes, true);
            prop_assert_eq!(file.bytes(1, whole.len() - 1), Ok(whole[1..].to_vec()));
            prop_assert_eq!(file.bytes(1, whole.len()), Err(TRUNCATED));
        }
    }
}
