//! A module on disk, or its separate debuginfo: its name, its build id and its types.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use object::{Object, ObjectSection};
use qptrace_trace::decompress;

use super::file::ModuleLayout;
use super::{Layout, dwarf};
use crate::arch::Arch;
use crate::btf::Btf;

/// This is twice the size of the largest kernel with all its DWARF.
const MAX_BYTES: u64 = 2 << 30;

const ELF: &[u8] = b"\x7fELF";
const RAW_BTF: &[u8] = &[0x9f, 0xeb];

/// The module that a file such as `mlx5_ib.ko.xz` or `mlx5_ib.ko.debug` is named for.
pub fn module_name(path: &Path) -> Option<String> {
    let (name, suffix) = path.file_name()?.to_str()?.split_once(".ko")?;
    let mut suffixes = suffix.split('.');
    suffixes
        .all(|suffix| ["", "debug", "gz", "xz", "zst"].contains(&suffix))
        .then(|| name.replace('-', "_"))
}

/// Reads and unpacks a file, but no further than its first bytes if those promise no types.
fn unpack(path: &Path) -> Result<Vec<u8>> {
    let mut source = decompress(File::open(path)?)?;
    let mut bytes = Vec::new();
    source.by_ref().take(4).read_to_end(&mut bytes)?;
    ensure!(
        bytes.starts_with(ELF) || bytes.starts_with(RAW_BTF),
        "it is neither ELF nor BTF"
    );
    source.take(MAX_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn section<'a>(file: &object::File<'a>, name: &str) -> Option<&'a [u8]> {
    let bytes = file.section_by_name(name)?.data().ok();
    bytes.filter(|bytes| !bytes.is_empty())
}

/// The kernel's BTF, from a `vmlinux` or from a copy of `/sys/kernel/btf/vmlinux`.
pub fn kernel_btf(path: &Path) -> Result<Arc<Btf>> {
    let bytes = unpack(path)?;
    let raw = if bytes.starts_with(ELF) {
        section(&object::File::parse(&*bytes)?, ".BTF").context("it has no BTF")?
    } else {
        &bytes
    };
    ensure!(!Btf::is_split(raw), "its BTF is a module's, not a kernel's");
    let btf = Btf::parse(raw, None).context("its BTF is of an unknown form")?;
    Ok(Arc::new(btf))
}

pub struct ModuleFile {
    pub name: String,
    pub build_id: String,
    bytes: Vec<u8>,
}

/// An entry of `.modinfo`, which separate debuginfo lacks.
fn modinfo<'a>(file: &object::File<'a>, key: &str) -> Option<&'a str> {
    let entries = section(file, ".modinfo")?.split(|byte| *byte == 0);
    let mut texts = entries.filter_map(|entry| str::from_utf8(entry).ok());
    texts.find_map(|text| text.strip_prefix(key)?.strip_prefix('='))
}

/// `None` if the file is not for a 64-bit architecture that qptrace knows.
fn architecture(file: &object::File) -> Option<&'static Arch> {
    let object::File::Elf64(elf) = file else {
        return None;
    };
    Arch::of_elf(elf.elf_header().e_machine.get(elf.endian()))
}

impl ModuleFile {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = unpack(path)?;
        ensure!(
            bytes.starts_with(ELF),
            "bare BTF has no build id to tie a layout to; give the module's .ko file"
        );
        let file = object::File::parse(&*bytes).context("it is damaged")?;
        ensure!(
            architecture(&file).is_some(),
            "it is not for {}",
            Arch::titles()
        );
        // Debuginfo is often reached through a link that is named for its build id.
        let by_path = || module_name(path).or_else(|| module_name(&path.canonicalize().ok()?));
        let name = modinfo(&file, "name").map(str::to_owned).or_else(by_path);
        let name = name.context("it does not say which module it is; name it MODULE.ko.debug")?;
        let build_id = file.build_id().ok().flatten();
        let build_id = build_id.context("it has no build id to tie a layout to")?;
        Ok(Self {
            name,
            build_id: crate::hex(build_id),
            bytes,
        })
    }

    /// The fields for those of `paths` that the file describes. `kernel` gives the BTF of a kernel
    /// release, and is called only if the module's BTF needs that.
    pub fn layout(
        &self,
        paths: &[&str],
        kernel: impl FnOnce(&str) -> Result<Arc<Btf>>,
    ) -> Result<ModuleLayout> {
        let file = object::File::parse(&*self.bytes)?;
        let (made_from, fields) = if file.section_by_name(".debug_info").is_some() {
            let fields = dwarf::fields(&file, paths).context("its DWARF is damaged")?;
            ("DWARF", fields)
        } else if let Some(btf) = section(&file, ".BTF") {
            ("BTF", btf_fields(&file, btf, paths, kernel)?)
        } else {
            bail!("it has neither DWARF nor BTF; give its debuginfo package's file instead");
        };
        ensure!(
            !fields.is_empty(),
            "its {made_from} describes none of the structs that qptrace reads"
        );
        Ok(ModuleLayout {
            name: self.name.clone(),
            build_id: self.build_id.clone(),
            made_from: made_from.to_owned(),
            fields,
        })
    }
}

fn btf_fields(
    file: &object::File,
    bytes: &[u8],
    paths: &[&str],
    kernel: impl FnOnce(&str) -> Result<Arc<Btf>>,
) -> Result<Layout> {
    let base = match section(file, ".BTF.base") {
        Some(outline) => Btf::parse(outline, None).map(Arc::new),
        None if Btf::is_split(bytes) => {
            let vermagic = modinfo(file, "vermagic").unwrap_or_default();
            Some(kernel(vermagic.split(' ').next().unwrap_or_default())?)
        }
        None => None,
    };
    let btf = Btf::parse(bytes, base);
    // The module's structs can be found by name only through the right kernel's strings.
    let btf = btf.filter(|btf| paths.iter().any(|path| btf.module_field(path).is_some()));
    let btf = btf.context("its BTF is damaged, or does not go on from that kernel's")?;
    Ok(btf.layout(paths.iter().copied(), modinfo(file, "intree").is_none()))
}
