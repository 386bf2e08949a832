//! The machine that runs the tests: its directories, its commands and its packages.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().unwrap_or(tests)
}

/// Where cargo puts what it builds.
pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Downloads and tools, shared by every checkout.
pub fn cache_dir() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("cannot place the cache: set HOME or XDG_CACHE_HOME")?;
    Ok(base.join("qptrace"))
}

/// Waits until no other thread or process holds the lock of this name; dropping the file frees it.
pub fn lock(name: &str) -> Result<File> {
    let dir = cache_dir()?.join("locks");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    let file = File::create(dir.join(name))?;
    file.lock()?;
    Ok(file)
}

/// A directory of the cache, filled once.
pub(crate) fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let _lock = lock(name)?;
    let dir = cache_dir()?.join(name);
    let stamp = dir.join("complete");
    if !stamp.exists() {
        eprintln!("Downloading {name} into {}", dir.display());
        empty_dir(&dir)?;
        fill(&dir)?;
        fs::write(stamp, "")?;
    }
    Ok(dir)
}

/// Makes `dir` exist and hold nothing.
pub fn empty_dir(dir: &Path) -> Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => fs::create_dir_all(dir),
    }
    .with_context(|| format!("cannot empty {}", dir.display()))
}

/// Deletes a file or a link, if there is one.
pub fn remove_if_present(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {}", file.display())),
    }
}

/// What lies directly in `dir`, sorted; nothing if that is no directory.
pub fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    if !dir.is_dir() {
        return Ok(Vec::new());
    }
    let listing = fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?;
    let mut paths = listing
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Every file and link at or under `path`, which need not exist. It follows no link.
pub fn walk(path: &Path) -> Result<Vec<PathBuf>> {
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(Vec::new());
    };
    if !metadata.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in entries(path)? {
        files.extend(walk(&entry)?);
    }
    Ok(files)
}

/// Every file under `dir`, which must exist, sorted.
pub fn files_under(dir: &Path) -> Result<Vec<PathBuf>> {
    ensure!(dir.is_dir(), "{} is no directory", dir.display());
    walk(dir)
}

/// A hash of the files' contents and of their names within the checkout.
pub fn hash_sources(files: &[PathBuf]) -> Result<String> {
    let mut hash = Sha256::new();
    for file in files {
        let name = file.strip_prefix(workspace()).unwrap_or(file);
        let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        hash.update(format!("{} {}\n", name.display(), bytes.len()));
        hash.update(bytes);
    }
    Ok(format!("{:x}", hash.finalize()))
}

/// Runs a command, and makes an error of any status but 0.
pub trait Checked {
    /// Lets its output through.
    fn check(&mut self) -> Result<()>;
    /// Returns its standard output; its standard error shows only if it fails.
    fn read(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn check(&mut self) -> Result<()> {
        let status = self.status().with_context(|| cannot_start(self))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| cannot_start(self))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        let status = output.status;
        ensure!(
            status.success(),
            "{self:?} failed ({status}):\n{stdout}{stderr}"
        );
        Ok(stdout.trim_end().to_owned())
    }
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start {}", command.get_program().display())
}

/// Cargo, at the root of the checkout.
pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(workspace());
    command
}

/// A command that runs as root, through sudo if need be.
pub fn as_root() -> Result<Command> {
    let is_root = Command::new("id").arg("-u").read()? == "0";
    let mut command = Command::new(if is_root { "env" } else { "sudo" });
    command.arg("DEBIAN_FRONTEND=noninteractive");
    Ok(command)
}

fn is_installed(packages: &[&str]) -> bool {
    Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n"])
        .args(packages)
        .read()
        .is_ok_and(|states| states.lines().all(|state| state == "installed"))
}

/// Installs those of the Debian packages that this machine lacks, and says so.
pub fn install(packages: &[&str]) -> Result<()> {
    if is_installed(packages) {
        return Ok(());
    }
    let _lock = lock("apt")?;
    let mut missing = packages.to_vec();
    missing.retain(|package| !is_installed(&[package]));
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("Installing Debian packages: {names}");
    let apt = ["apt-get", "-qq", "-o", "DPkg::Lock::Timeout=600"];
    // An unreachable third-party source fails the update, yet leaves Debian's lists usable.
    if let Err(error) = as_root()?.args(apt).arg("update").read() {
        eprintln!("warning: {error:#}");
    }
    as_root()?
        .args(apt)
        .args(["install", "--no-install-recommends"])
        .args(missing)
        .stdout(Stdio::null())
        .check()
        .with_context(|| format!("cannot install {names}; this needs Debian 12, and root or sudo"))
}

/// Builds `qptrace` and returns its path, unless `QPTRACE_BIN` names one to use as it is.
pub fn build_qptrace() -> Result<PathBuf> {
    if let Some(path) = env::var_os("QPTRACE_BIN") {
        let path = fs::canonicalize(path).context("cannot find the file that QPTRACE_BIN names")?;
        anyhow::ensure!(
            path.ends_with("qptrace"),
            "a guest finds QPTRACE_BIN only if it is named qptrace"
        );
        return Ok(path);
    }
    // Naming a test gives the dependencies the features of `cargo test`, so the two share one build.
    cargo()
        .args(["build", "--quiet", "--package", "tracer-user"])
        .args(["--bin", "qptrace", "--test", "report"])
        .check()?;
    Ok(target_dir().join("debug/qptrace"))
}

/// Builds one of the programs in `tracer-user/examples`, and returns its path.
pub fn build_example(name: &str) -> Result<PathBuf> {
    cargo()
        .args(["build", "--quiet", "--package", "tracer-user"])
        .args(["--example", name])
        .check()?;
    Ok(target_dir().join("debug/examples").join(name))
}
