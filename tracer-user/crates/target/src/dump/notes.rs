//! What a dump says of itself: the kernel's VMCOREINFO, and the registers that QEMU saves.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Buf;

use super::file::DumpFile;
use super::{DAMAGED, TRUNCATED};
use crate::arch::Root;
use crate::{Field, KernelAddress, Platform, ReadResult};

/// Each CPU has a note or two, and a few devices have one.
const MAX_NOTES: usize = 1 << 16;
/// A note's header has the lengths of its name and of its contents, and its type.
const HEADER: u64 = 12;
/// The notes that are read have names and contents far shorter than these. A device's own dump
/// may take gigabytes.
const MAX_NAME: u64 = 32;
const MAX_CONTENTS: u64 = 1 << 20;
/// The page tables of this many CPUs are tried.
const MAX_CPUS: usize = 4;

#[derive(Default)]
pub struct Notes {
    pub info: Option<Vmcoreinfo>,
    /// The notes that QEMU has saved for the first few CPUs.
    qemu_cpus: Vec<Vec<u8>>,
}

impl Notes {
    /// Reads VMCOREINFO and QEMU's notes, and steps over all other notes.
    pub fn read(file: &DumpFile, offset: u64, len: u64) -> ReadResult<Self> {
        let end = offset.checked_add(len).ok_or(DAMAGED)?;
        if end > file.len() {
            return Err(TRUNCATED);
        }
        let mut notes = Self::default();
        let mut place = offset;
        for _ in 0..MAX_NOTES {
            if end.saturating_sub(place) < HEADER {
                break;
            }
            let mut lengths = &file.array::<8>(place)?[..];
            let name_len = u64::from(lengths.get_u32_le());
            let contents_len = u64::from(lengths.get_u32_le());
            let name_at = place + HEADER;
            let contents_at = name_at.saturating_add(name_len.next_multiple_of(4));
            if contents_at.saturating_add(contents_len) > end {
                break;
            }
            if name_len <= MAX_NAME && contents_len <= MAX_CONTENTS {
                let name = file.bytes(name_at, name_len as usize)?;
                let contents = || file.bytes(contents_at, contents_len as usize);
                match name.split(|byte| *byte == 0).next() {
                    Some(b"VMCOREINFO") => notes.info = Some(Vmcoreinfo::parse(&contents()?)),
                    Some(b"QEMU") if notes.qemu_cpus.len() < MAX_CPUS => {
                        notes.qemu_cpus.push(contents()?)
                    }
                    _ => {}
                }
            }
            place = contents_at.saturating_add(contents_len.next_multiple_of(4));
        }
        Ok(notes)
    }

    /// The page tables that the CPUs may have been using, if QEMU has saved their registers.
    pub fn roots(&self, platform: Platform) -> Vec<Root> {
        let roots_of = platform.arch.dumps.roots_from_qemu_note;
        self.qemu_cpus
            .iter()
            .flat_map(|note| roots_of(note, platform))
            .collect()
    }
}

/// The kernel's description of itself, in lines such as `SYMBOL(prb)=ffffffff82a5d2c0` and `OFFSET(page.mapping)=24`.
#[derive(Default)]
pub struct Vmcoreinfo(BTreeMap<String, String>);

impl Vmcoreinfo {
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(
            pairs
                .map(|(key, value)| (key.into(), value.into()))
                .collect(),
        )
    }

    pub fn text(&self, key: &str) -> Result<&str> {
        let value = self.0.get(key).map(String::as_str);
        value.with_context(|| format!("its VMCOREINFO lacks {key}"))
    }

    fn parsed<T>(&self, key: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        parse(self.text(key)?).with_context(|| format!("{key} is damaged in its VMCOREINFO"))
    }

    pub fn symbol(&self, name: &str) -> Result<KernelAddress> {
        let hex = |text: &str| u64::from_str_radix(text, 16).ok().map(KernelAddress);
        self.parsed(&format!("SYMBOL({name})"), hex)
    }

    /// A negative number wraps around.
    pub fn number(&self, name: &str) -> Result<u64> {
        let signed = |text: &str| text.parse().ok().map(i64::cast_unsigned);
        self.parsed(&format!("NUMBER({name})"), signed)
    }

    pub fn page_bytes(&self) -> Result<u64> {
        self.parsed("PAGESIZE", |text| text.parse().ok())
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        let small = |text: &str| text.parse::<u16>().ok().map(u64::from);
        self.parsed(&format!("SIZE({name})"), small)
    }

    /// VMCOREINFO gives only a member's offset, so the caller gives its size.
    pub fn field(&self, path: &str, size: u32) -> Result<Field> {
        let field = |text: &str| Some(Field::new(text.parse::<u16>().ok()?.into(), size));
        self.parsed(&format!("OFFSET({path})"), field)
    }
}
