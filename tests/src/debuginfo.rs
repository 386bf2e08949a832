//! The DWARF of a kernel and of its RDMA modules.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::debian::Archive;
use crate::{Kernel, host};

const MODULES: [&str; 6] = [
    "ib_core",
    "ib_ipoib",
    "mlx5_core",
    "mlx5_ib",
    "rdma_cm",
    "rdma_rxe",
];

impl Kernel {
    /// The directory that holds it. A stock kernel's comes from Debian's debug package, of which
    /// only these few files are kept.
    pub fn debuginfo(self) -> Result<PathBuf> {
        let kernel = self.fetch()?;
        if self == Self::Vendor {
            return Ok(kernel.vendor_dir().join("debug"));
        }
        if self.is_el8() {
            return Ok(kernel.root.join("debuginfo"));
        }
        self.pick("debuginfo", &MODULES.map(|module| format!("*/{module}.ko")))
    }

    /// The kernel's own image with its DWARF, which a debugger needs to open a crash dump.
    pub fn vmlinux(self) -> Result<PathBuf> {
        let file = format!("usr/lib/debug/boot/vmlinux-{}", self.fetch()?.release);
        Ok(self.pick("vmlinux", &[format!("*/{file}")])?.join(file))
    }

    /// A directory of this name, with the files of the debug package that match the patterns.
    fn pick(self, name: &str, patterns: &[String]) -> Result<PathBuf> {
        let kernel = self.fetch()?;
        let _lock = host::lock(&format!("{name}-{self}"))?;
        let dir = kernel.root.join(name);
        if !dir.exists() {
            let package = format!("linux-image-{}-dbg", kernel.release);
            eprintln!("Downloading {package} into {}", dir.display());
            let staged = dir.with_extension("new");
            host::empty_dir(&staged)?;
            Archive::open(&staged.join("apt"), self.suites())
                .and_then(|archive| archive.pick(&package, patterns, &staged))
                .with_context(|| format!("cannot fetch {package}"))?;
            fs::rename(staged, &dir)?;
        }
        Ok(dir)
    }
}
