//! RHEL 8's kernel and MLNX_OFED, built once from source trees that the user names, and LNet's
//! modules for them.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use crate::host::{self, Checked};
use crate::{Kernel, Unpacked};

/// Debian 12 has nothing nearer to RHEL 8's gcc 8.
const COMPILER: &str = "gcc-11";

const PACKAGES: &[&str] = &[
    COMPILER,
    "autoconf",
    "automake",
    "bc",
    "bison",
    "dwarves",
    "flex",
    "git",
    "libelf-dev",
    "libssl-dev",
];

/// What one of the two kernels is built from.
struct Recipe {
    flag: &'static str,
    what: &'static str,
    origin: &'static str,
    /// A file that such a tree has.
    landmark: &'static str,
    script: &'static str,
}

const KERNEL: Recipe = Recipe {
    flag: "--kernel-source",
    what: "RHEL 8.8's kernel",
    origin: "https://github.com/mkuron/almalinux-kernel at commit 80b34d4202",
    landmark: "almalinux/kernel-x86_64.config",
    script: "tests/el8/kernel.sh",
};

const OFED: Recipe = Recipe {
    flag: "--ofed-source",
    what: "MLNX_OFED 5.8",
    origin: "https://github.com/knneth/mlnx-ofa_kernel at branch 5.8",
    landmark: "mlnx-ofa_kernel.spec",
    script: "tests/el8/ofed.sh",
};

const LUSTRE_FILES: [&str; 4] = [
    "libcfs/libcfs/libcfs.ko",
    "lnet/lnet/lnet.ko",
    "lnet/klnds/o2iblnd/ko2iblnd.ko",
    "lnet/utils/lnetctl",
];

impl Kernel {
    pub fn is_el8(self) -> bool {
        matches!(self, Self::El8 | Self::El8Ofed)
    }

    fn recipe(self) -> &'static Recipe {
        match self {
            Self::El8Ofed => &OFED,
            _ => &KERNEL,
        }
    }

    pub(crate) fn how_to_build(self) -> String {
        let Recipe {
            flag, what, origin, ..
        } = self.recipe();
        format!("{self} is built from source: check out {what} from {origin}, and give {flag} DIR")
    }

    /// Builds it from a copy of `tree`, unless the cache has it.
    pub fn build(self, tree: &Path) -> Result<()> {
        let (recipe, root) = (self.recipe(), self.root()?);
        ensure!(
            tree.join(recipe.landmark).is_file(),
            "{} has no {}; {}",
            tree.display(),
            recipe.landmark,
            self.how_to_build()
        );
        let _lock = host::lock(&format!("kernel-{self}"))?;
        if root.join("release").exists() {
            eprintln!(
                "Using {self} as it is in {}; delete that to build it anew",
                root.display()
            );
            return Ok(());
        }
        let mut script = Command::new(host::workspace().join(recipe.script));
        script.arg(&root);
        if self == Self::El8Ofed {
            script.arg(Self::El8.fetch()?.root);
        }
        host::install(&[PACKAGES, crate::PACKAGES].concat())?;
        copy_tree(tree, &root)?;
        show_progress(script, recipe.what, &root.join("build.log"))?;
        let release = Self::El8
            .root()?
            .join("source/include/config/kernel.release");
        Ok(fs::write(
            root.join("release"),
            fs::read_to_string(release)?.trim(),
        )?)
    }
}

/// The build writes to its tree, which must outlast the user's.
fn copy_tree(tree: &Path, root: &Path) -> Result<()> {
    host::empty_dir(root)?;
    let copy = root.join("source");
    fs::create_dir(&copy)?;
    let entries = fs::read_dir(tree)?.collect::<Result<Vec<_>, _>>()?;
    let entries = entries.iter().filter(|entry| entry.file_name() != ".git");
    Command::new("cp")
        .args(["-a", "-t"])
        .arg(copy)
        .arg("--")
        .args(entries.map(fs::DirEntry::path))
        .check()
}

/// Keeps the output in `log`, and shows how far it is: in one line, or off a terminal once a minute.
fn show_progress(mut script: Command, what: &str, log: &Path) -> Result<()> {
    eprintln!("Building {what}; its log is {}", log.display());
    let (output, writer) = io::pipe()?;
    let mut child = script.stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // It holds the pipe open.
    drop(script);
    let (mut file, started) = (File::create(log)?, Instant::now());
    let (is_terminal, mut compiled, mut shown) = (io::stderr().is_terminal(), 0, 0);
    for line in BufReader::new(output).split(b'\n') {
        let line = line?;
        file.write_all(&[&line[..], b"\n"].concat())?;
        compiled += u32::from(line.starts_with(b"  CC "));
        let minutes = started.elapsed().as_secs() / 60;
        if is_terminal || std::mem::replace(&mut shown, minutes) != minutes {
            let end = if is_terminal { '\r' } else { '\n' };
            eprint!("  {minutes} min, {compiled} files compiled{end}");
        }
    }
    eprintln!();
    let status = child.wait()?;
    ensure!(
        status.success(),
        "cannot build {what} ({status}); see {}",
        log.display()
    );
    Ok(())
}

impl Unpacked {
    /// What make needs in order to build a module for it, and against MLNX_OFED's headers.
    pub(crate) fn el8_flags(&self) -> Vec<String> {
        let mut flags =
            "KCFLAGS=-fno-reorder-blocks-and-partition -Wno-missing-attributes".to_owned();
        if self.series != Kernel::El8Ofed {
            return vec![flags, format!("CC={COMPILER}")];
        }
        let ofed = self.root.join("source");
        let ofed = ofed.display();
        flags += &format!(" -include {ofed}/include/linux/compat-2.6.h");
        vec![
            flags,
            format!("CC={COMPILER} -I{ofed}/include -I{ofed}/include/uapi"),
            format!("KBUILD_EXTRA_SYMBOLS={ofed}/Module.symvers"),
        ]
    }
}

fn lustre_dir() -> Result<PathBuf> {
    Ok(Kernel::El8Ofed.root()?.join("lustre"))
}

/// Keeps LNet's modules, stripped as a vendor ships them, and `lnetctl`.
pub fn adopt_lustre(tree: &Path) -> Result<()> {
    Kernel::El8Ofed.fetch()?;
    if let Some(missing) = LUSTRE_FILES.iter().find(|file| !tree.join(file).is_file()) {
        bail!(
            "{} has no {missing}; {}",
            tree.display(),
            how_to_get_lustre()?
        );
    }
    let dir = lustre_dir()?;
    let staged = dir.with_extension("new");
    host::empty_dir(&staged)?;
    for file in LUSTRE_FILES.map(|file| tree.join(file)) {
        let copy = staged.join(file.file_name().unwrap_or_default());
        Command::new("objcopy")
            .arg("--strip-debug")
            .args([&file, &copy])
            .read()
            .context("a module or program of Lustre is no ELF file; lnetctl must not be libtool's wrapper")?;
    }
    host::empty_dir(&dir)?;
    Ok(fs::rename(staged, dir)?)
}

/// The directory that [`adopt_lustre`] filled.
pub fn lustre() -> Result<PathBuf> {
    let dir = lustre_dir()?;
    ensure!(dir.exists(), "Lustre is missing; {}", how_to_get_lustre()?);
    Ok(dir)
}

fn how_to_get_lustre() -> Result<String> {
    let [kernel, ofed] =
        [Kernel::El8.root()?, Kernel::El8Ofed.root()?].map(|root| root.join("source"));
    Ok(format!(
        "give --lustre DIR, a tree of https://github.com/lustre/lustre-release at 2.15 that is \
         already built for the kernel in {} and the MLNX_OFED in {}",
        kernel.display(),
        ofed.display()
    ))
}
