//! What a dump says of itself: the kernel's VMCOREINFO, and the registers that QEMU saves.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;

use super::DAMAGED;
use super::file::DumpFile;
use crate::target::{Field, KernelAddress, ReadResult};

/// Each CPU has a note or two of under 1 KiB.
const MAX_NOTES: u64 = 16 << 20;
/// Places in QEMU's note on a CPU.
const CR3: usize = 416;
const CR4: usize = 424;
const FIVE_LEVELS: u64 = 1 << 12;

#[derive(Default)]
pub struct Notes {
    pub info: Option<Vmcoreinfo>,
    pub cpus: Vec<Cpu>,
}

#[derive(Clone, Copy)]
pub struct Cpu {
    pub cr3: u64,
    pub has_five_levels: bool,
}

impl Notes {
    pub fn read(file: &DumpFile, offset: u64, len: u64) -> ReadResult<Self> {
        let len = Some(len).filter(|len| *len <= MAX_NOTES).ok_or(DAMAGED)?;
        let (bytes, mut notes) = (file.bytes(offset, len as usize)?, Self::default());
        let all = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &bytes).map_err(|_| DAMAGED)?;
        for note in all.map_while(Result::ok) {
            let word = |at: usize| Some(u64::from_le_bytes(*note.desc().get(at..)?.first_chunk()?));
            match (note.name(), word(CR3).zip(word(CR4))) {
                (b"VMCOREINFO", _) => notes.info = Some(Vmcoreinfo::parse(note.desc())),
                (b"QEMU", Some((cr3, cr4))) => notes.cpus.push(Cpu {
                    cr3,
                    has_five_levels: cr4 & FIVE_LEVELS != 0,
                }),
                _ => {}
            }
        }
        Ok(notes)
    }
}

/// Lines such as `SYMBOL(prb)=ffffffff82a5d2c0` and `OFFSET(page.mapping)=24`.
#[derive(Default)]
pub struct Vmcoreinfo(BTreeMap<String, String>);

impl Vmcoreinfo {
    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        Self(pairs.map(|(key, to)| (key.into(), to.into())).collect())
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

    /// A negative one wraps.
    pub fn number(&self, name: &str) -> Result<u64> {
        let signed = |text: &str| text.parse().ok().map(i64::cast_unsigned);
        self.parsed(&format!("NUMBER({name})"), signed)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        let small = |text: &str| text.parse::<u16>().ok().map(u64::from);
        self.parsed(&format!("SIZE({name})"), small)
    }

    /// VMCOREINFO gives no member's size.
    pub fn field(&self, path: &str, size: u32) -> Result<Field> {
        let field = |text: &str| Some(Field::new(text.parse::<u16>().ok()?.into(), size));
        self.parsed(&format!("OFFSET({path})"), field)
    }
}
