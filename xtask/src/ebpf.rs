//! Builds the committed eBPF objects, one for each CPU architecture, and tells when they are stale.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use vm_tests::host::{self, Checked};

use crate::toolchain::{self, Toolchain};

const CRATE: &str = "tracer-ebpf";
const TARGET: &str = "bpfel-unknown-none";
/// This folder has one file for each architecture, named as Rust names the architecture.
const ARCHITECTURES: &str = "tracer-ebpf/src/arch";
const OBJECTS: &str = "tracer-user/ebpf";
const STAMP: &str = "tracer-user/ebpf/qptrace.bpf.stamp";
const REMEDY: &str = "run `cargo xtask build-ebpf` and commit the result";

/// Stay on v2: v3 miscompiles an atomic add whose result is used, and 5.10 rejects its atomics.
const RUSTFLAGS: [&str; 2] = ["-Ctarget-cpu=v2", "-Clink-arg=--btf"];

/// Rebuilds the committed objects and their stamp.
pub fn update() -> Result<()> {
    for architecture in architectures()? {
        let built = fs::read(build(&architecture, &[])?)?;
        let object = committed_object(&architecture);
        // An untouched file spares tracer-user a rebuild.
        if fs::read(&object).ok().as_ref() != Some(&built) {
            fs::write(&object, &built)?;
        }
        eprintln!("Wrote {} ({} bytes)", object.display(), built.len());
    }
    let stamp = format!("{}\n{}\n", compiler_line()?, contents_line()?);
    Ok(fs::write(host::workspace().join(STAMP), stamp)?)
}

/// Fails if the committed objects were not made from today's sources.
pub fn check_fresh() -> Result<()> {
    let stamp = fs::read_to_string(host::workspace().join(STAMP))
        .with_context(|| format!("cannot read {STAMP}; {REMEDY}"))?;
    let is_stamped = |wanted: String| stamp.lines().any(|line| line == wanted);
    ensure!(
        is_stamped(contents_line()?),
        "an object in {OBJECTS}, or its sources, changed since it was built; {REMEDY}"
    );
    // Only the compiler that made an object makes the same code again.
    if !is_stamped(compiler_line()?) {
        eprintln!("Another compiler built {OBJECTS}, so only the hash of the sources was compared");
        return Ok(());
    }
    for architecture in architectures()? {
        let fresh = build(&architecture, &["--locked"])?;
        let committed = committed_object(&architecture);
        ensure!(
            listing(&fresh)? == listing(&committed)?,
            "{} differs from a fresh build; {REMEDY}",
            committed.display()
        );
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    let tools = Toolchain::install()?;
    for architecture in architectures()? {
        cargo("clippy", &architecture, &tools)?
            .args(["--locked", "--", "-D", "warnings"])
            .check()?;
    }
    Ok(())
}

fn architectures() -> Result<Vec<String>> {
    let files = host::files_under(&host::workspace().join(ARCHITECTURES))?;
    let names = files.iter().filter_map(|file| file.file_stem()?.to_str());
    Ok(names.map(str::to_owned).collect())
}

fn committed_object(architecture: &str) -> PathBuf {
    let name = format!("qptrace-{architecture}.bpf.o");
    host::workspace().join(OBJECTS).join(name)
}

fn compiler_line() -> Result<String> {
    Ok(format!("compiler: {}", toolchain::compiler()?))
}

fn contents_line() -> Result<String> {
    let root = host::workspace();
    let mut files: Vec<_> = architectures()?
        .iter()
        .map(|name| committed_object(name))
        .collect();
    files.push(root.join(CRATE).join("Cargo.lock"));
    for name in [CRATE, "tracer-common"] {
        files.push(root.join(name).join("Cargo.toml"));
        files.extend(host::files_under(&root.join(name).join("src"))?);
    }
    Ok(format!(
        "object and sources: {}",
        host::hash_sources(&files)?
    ))
}

fn target_dir() -> PathBuf {
    host::target_dir().join("ebpf")
}

/// All that is loaded from an object. The objects' bytes cannot be compared: mangled names hold a hash of
/// the checkout's path.
fn listing(object: &Path) -> Result<Vec<String>> {
    let code = ["--disassemble", "--reloc", "--demangle"].as_slice();
    let data = [
        "--full-contents",
        "--section=maps",
        "--section=.rodata",
        "--section=license",
    ]
    .as_slice();
    let tools = Toolchain::install()?;
    let mut lines = Vec::new();
    for flags in [code, data] {
        let mut objdump = Command::new("llvm-objdump");
        let text = objdump
            .env("PATH", &tools.path)
            .args(flags)
            .arg(object)
            .read()?;
        let content = text.lines().filter(|line| !line.contains("file format"));
        lines.extend(content.map(str::to_owned));
    }
    Ok(lines)
}

/// Builds and strips the object for one architecture, and returns its path.
fn build(architecture: &str, cargo_args: &[&str]) -> Result<PathBuf> {
    let tools = Toolchain::install()?;
    cargo("build", architecture, &tools)?
        .args(cargo_args)
        .check()?;
    let stripped = target_dir().join("stripped.o");
    Command::new("llvm-objcopy")
        .env("PATH", &tools.path)
        .arg("--strip-debug")
        .arg(target_dir().join(TARGET).join("release").join(CRATE))
        .arg(&stripped)
        .check()?;
    Ok(stripped)
}

fn cargo(subcommand: &str, architecture: &str, tools: &Toolchain) -> Result<Command> {
    let cargo_home = env::var_os("CARGO_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cargo")))
        .context("cannot find cargo's home: set CARGO_HOME")?;
    // BTF names source files, and the object must not depend on where they lie.
    let registries = fs::read_dir(cargo_home.join("registry/src"));
    let registries = registries.into_iter().flatten().flatten();
    let places = [
        (host::workspace().to_owned(), "/qptrace"),
        (tools.library.clone(), "/library"),
    ];
    let places = places
        .into_iter()
        .chain(registries.map(|registry| (registry.path(), "/crates")));
    let remaps = places.map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()));
    let mut flags = vec![format!("--cfg=bpf_target_arch=\"{architecture}\"")];
    flags.extend(RUSTFLAGS.map(str::to_owned));
    flags.extend(remaps);

    let mut cargo = host::cargo();
    cargo
        .current_dir(host::workspace().join(CRATE))
        .args([
            subcommand,
            "--release",
            "--target",
            TARGET,
            "-Zbuild-std=core",
        ])
        .env("PATH", &tools.path)
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", &tools.library)
        .env("CARGO_TARGET_DIR", target_dir())
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
    Ok(cargo)
}
