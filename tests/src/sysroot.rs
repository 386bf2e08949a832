//! Programs of Debian 13, run from the cache on their own libraries.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::Archive;
use crate::host;

/// A directory that stands for `/` to some packages of Debian 13 and to all that they need.
pub struct Sysroot {
    pub root: PathBuf,
}

impl Sysroot {
    /// Downloads the packages, unless the cache has them.
    pub fn fetch(packages: &[&str]) -> Result<Self> {
        let name = packages.join("+");
        let _lock = host::lock(&format!("sysroot-{name}"))?;
        let root = host::cache_dir()?.join("debian-13").join(&name);
        let stamp = root.join("complete");
        if !stamp.exists() {
            eprintln!("Downloading Debian 13's {name} into {}", root.display());
            host::empty_dir(&root)?;
            Archive::open(&root.join("apt"), &["trixie"])
                .and_then(|archive| archive.unpack_with_dependencies(packages, &root))
                .with_context(|| format!("cannot fetch Debian 13's {name}"))?;
            fs::write(stamp, "")?;
        }
        Ok(Self { root })
    }

    /// Runs the program at this path under the root.
    pub fn command(&self, program: &str) -> Command {
        let [loader, arguments @ ..] = self.loader();
        let mut command = Command::new(loader);
        command.args(arguments).arg(self.root.join(program));
        command
    }

    /// The words that, put before a program's path, run it on this root's libraries.
    pub fn loader(&self) -> [OsString; 3] {
        let libraries = self.root.join("usr/lib/x86_64-linux-gnu");
        let loader = libraries.join("ld-linux-x86-64.so.2");
        [loader.into(), "--library-path".into(), libraries.into()]
    }
}
