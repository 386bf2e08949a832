//! `qptrace layout`: writes the drivers' struct offsets, from their DWARF or BTF, to a file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qptrace_sample::{consumers, drivers};
use qptrace_target::btf::Btf;
use qptrace_target::layout::file::{LayoutFile, ModuleLayout};
use qptrace_target::layout::module_file::{self, ModuleFile};
use qptrace_target::live::sysfs;
use walkdir::WalkDir;

use super::{Quiet, Status, say, warn};

#[derive(clap::Args)]
#[command(after_help = "\
Where a driver has no BTF, qptrace finds its offsets in the live objects. A layout file gives them \
where that falls short. Write it on any machine, from the driver's debuginfo package:

  rpm2cpio kmod-mlnx-ofa_kernel-debuginfo-*.rpm | cpio -id
  qptrace layout usr/lib/debug -o layout.json
  qptrace scan --layout layout.json")]
pub struct Args {
    /// Modules with DWARF or BTF, compressed or not; their separate debuginfo; or directories to
    /// search [default: the running kernel's modules and debuginfo]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the output file if it exists
    #[arg(long, requires = "output")]
    force: bool,
    /// The kernel that the modules' BTF goes on from: a vmlinux, or a copy of its
    /// /sys/kernel/btf/vmlinux [default: the running one, if it is theirs]
    #[arg(long, value_name = "FILE")]
    vmlinux: Option<PathBuf>,
}

fn running_release() -> String {
    sysfs::host().kernel
}

/// The files under `directory` that are named for one of `modules`. Links to directories, such as
/// a kernel's `build`, are not followed.
fn search(directory: &Path, modules: &[&str]) -> Result<Vec<PathBuf>> {
    fs::read_dir(directory).with_context(|| format!("cannot list {}", directory.display()))?;
    let mut paths = Vec::new();
    for entry in WalkDir::new(directory).sort_by_file_name() {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => {
                let name = module_file::module_name(entry.path());
                if name.is_some_and(|name| modules.contains(&name.as_str())) {
                    paths.push(entry.into_path());
                }
            }
            Err(error) => warn(&error.to_string()),
        }
    }
    Ok(paths)
}

/// The running kernel's debuginfo and modules, as far as they are installed.
fn default_directories() -> Vec<PathBuf> {
    let roots = ["/usr/lib/debug/lib/modules", "/lib/modules"];
    let directories = roots.map(|root| Path::new(root).join(running_release()));
    directories
        .into_iter()
        .filter(|path| path.is_dir())
        .collect()
}

/// The paths of all the fields that qptrace reads in a module's structs.
fn fields_of(module: &str) -> Vec<&'static str> {
    drivers::paths_of(module)
        .chain(consumers::paths_of(module))
        .collect()
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Build {
    module: String,
    build_id: String,
}

/// Why a file gave no layout.
struct Failure {
    /// The build that the file is of, if that is known. Another file of that build may yet serve.
    build: Option<Build>,
    error: anyhow::Error,
}

/// Collects one layout for each build of a module.
struct Builder {
    /// The modules of which qptrace reads any struct.
    modules: Vec<&'static str>,
    vmlinux: Option<Arc<Btf>>,
    layouts: BTreeMap<Build, ModuleLayout>,
}

impl Builder {
    fn new(vmlinux: Option<&Path>) -> Result<Self> {
        let vmlinux =
            vmlinux.map(|path| module_file::kernel_btf(path).with_context(|| cannot_use(path)));
        let mut modules = [drivers::modules(), consumers::modules()].concat();
        modules.retain(|module| !fields_of(module).is_empty());
        Ok(Self {
            modules,
            vmlinux: vmlinux.transpose()?,
            layouts: BTreeMap::new(),
        })
    }

    /// The BTF of the kernel that a module was built for.
    fn kernel(&self, release: &str) -> Result<Arc<Btf>> {
        match &self.vmlinux {
            Some(given) => Ok(given.clone()),
            None if release == running_release() => {
                module_file::kernel_btf(Path::new("/sys/kernel/btf/vmlinux"))
                    .context("cannot read the running kernel's BTF; give --vmlinux")
            }
            None => {
                bail!("its BTF goes on from that of kernel {release}; give that with --vmlinux")
            }
        }
    }

    fn open(&self, path: &Path) -> Result<ModuleFile> {
        let file = ModuleFile::open(path).with_context(|| cannot_use(path))?;
        ensure!(
            self.modules.contains(&file.name.as_str()),
            "{}: qptrace reads nothing of {}, only of {}",
            cannot_use(path),
            file.name,
            self.modules.join(", ")
        );
        Ok(file)
    }

    /// Adds the layout of the file's build, unless an earlier file has given it.
    fn add(&mut self, path: &Path) -> Result<(), Failure> {
        let file = self
            .open(path)
            .map_err(|error| Failure { build: None, error })?;
        let build = Build {
            module: file.name.clone(),
            build_id: file.build_id.clone(),
        };
        if self.layouts.contains_key(&build) {
            return Ok(());
        }
        match file.layout(&fields_of(&file.name), |release| self.kernel(release)) {
            Ok(layout) => {
                self.layouts.insert(build, layout);
                Ok(())
            }
            Err(error) => Err(Failure {
                build: Some(build),
                error: error.context(cannot_use(path)),
            }),
        }
    }

    /// The errors of those failures that no other file has made up for.
    fn remaining_errors(&self, failures: Vec<Failure>) -> impl Iterator<Item = anyhow::Error> {
        let is_made_up_for = |build: &Build| self.layouts.contains_key(build);
        failures
            .into_iter()
            .filter(move |failure| !failure.build.as_ref().is_some_and(is_made_up_for))
            .map(|failure| failure.error)
    }

    /// A file that the user has named must serve. One that was only found gets a warning if it does
    /// not.
    fn add_all(&mut self, paths: &[PathBuf]) -> Result<()> {
        let (directories, named): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.is_dir());
        let mut found = Vec::new();
        for directory in directories {
            found.extend(search(directory, &self.modules)?);
        }
        let mut failures_of_found = Vec::new();
        for path in found {
            failures_of_found.extend(self.add(&path).err());
        }
        let mut failures_of_named = Vec::new();
        for path in named {
            match self.add(path) {
                Ok(()) => {}
                Err(Failure { build: None, error }) => return Err(error),
                Err(failure) => failures_of_named.push(failure),
            }
        }

        if let Some(error) = self.remaining_errors(failures_of_named).next() {
            return Err(error);
        }
        for error in self.remaining_errors(failures_of_found) {
            warn(&format!("{error:#}"));
        }
        Ok(())
    }
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

pub fn run(args: Args) -> Result<Status> {
    let mut builder = Builder::new(args.vmlinux.as_deref())?;
    if args.paths.is_empty() {
        builder.add_all(&default_directories())?;
    } else {
        builder.add_all(&args.paths)?;
    }
    ensure!(
        !builder.layouts.is_empty(),
        "found no DWARF or BTF of {}; unpack the driver's debuginfo package, and give its directory",
        builder.modules.join(", ")
    );

    let file = LayoutFile::new(builder.layouts.into_values().collect());
    write(&file, args.output.as_deref(), args.force)?;
    for ModuleLayout {
        name,
        build_id,
        made_from,
        fields,
    } in &file.modules
    {
        let count = fields.iter().count();
        say(&format!(
            "{name}: {count} offsets from {made_from}, for build id {build_id}"
        ));
    }
    Ok(Status::Clean)
}

fn write(file: &LayoutFile, output: Option<&Path>, force: bool) -> Result<()> {
    let text = serde_json::to_string_pretty(file)? + "\n";
    let Some(path) = output else {
        return Quiet(io::stdout())
            .write_all(text.as_bytes())
            .context("cannot write the layout");
    };
    let opened = if force {
        File::create(path)
    } else {
        File::create_new(path)
    };
    match opened.and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{} exists; give --force to replace it", path.display())
        }
        written => written.with_context(|| format!("cannot write {}", path.display())),
    }
}
