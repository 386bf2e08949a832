//! The committed eBPF object: building it, and telling when it is stale.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use vm_tests::host::{self, Checked};

use crate::toolchain::{self, Toolchain};

const CRATE: &str = "tracer-ebpf";
const TARGET: &str = "bpfel-unknown-none";
const OBJECT: &str = "tracer-user/ebpf/qptrace.bpf.o";
const STAMP: &str = "tracer-user/ebpf/qptrace.bpf.stamp";
const REMEDY: &str = "run `cargo xtask build-ebpf` and commit the result";

/// Stay on v2: v3 miscompiles an atomic add whose result is used, and 5.10 rejects its atomics.
const RUSTFLAGS: [&str; 3] = [
    "--cfg=bpf_target_arch=\"x86_64\"",
    "-Ctarget-cpu=v2",
    "-Clink-arg=--btf",
];

/// Rebuilds the committed object and its stamp.
pub fn update() -> Result<()> {
    let built = build(&[])?;
    let object = host::workspace().join(OBJECT);
    fs::create_dir_all(object.parent().unwrap_or(host::workspace()))?;
    // An untouched file spares tracer-user a rebuild.
    if fs::read(&object).ok().as_ref() != Some(&built) {
        fs::write(&object, &built)?;
    }
    let stamp = format!("{}\n{}\n", compiler_line()?, contents_line()?);
    fs::write(host::workspace().join(STAMP), stamp)?;
    eprintln!("Wrote {OBJECT} ({} bytes)", built.len());
    Ok(())
}

/// Fails if the committed object was not made from today's sources.
pub fn check_fresh() -> Result<()> {
    let read = |name| {
        fs::read(host::workspace().join(name))
            .with_context(|| format!("cannot read {name}; {REMEDY}"))
    };
    let stamp = String::from_utf8(read(STAMP)?)?;
    let is_stamped = |wanted: String| stamp.lines().any(|line| line == wanted);
    ensure!(
        is_stamped(contents_line()?),
        "{OBJECT} or its sources changed since it was built; {REMEDY}"
    );
    // Only the compiler that made the object makes the same code again.
    if is_stamped(compiler_line()?) {
        build(&["--locked"])?;
        ensure!(
            listing(&stripped_object())? == listing(&host::workspace().join(OBJECT))?,
            "{OBJECT} differs from a fresh build; {REMEDY}"
        );
    } else {
        eprintln!("Another compiler built {OBJECT}, so only the hash of its sources was compared");
    }
    Ok(())
}

pub fn clippy() -> Result<()> {
    cargo("clippy", &Toolchain::install()?)?
        .args(["--locked", "--", "-D", "warnings"])
        .check()
}

fn compiler_line() -> Result<String> {
    Ok(format!("compiler: {}", toolchain::compiler()?))
}

fn contents_line() -> Result<String> {
    let root = host::workspace();
    let mut files = vec![root.join(OBJECT), root.join(CRATE).join("Cargo.lock")];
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

fn stripped_object() -> PathBuf {
    target_dir().join("stripped.o")
}

/// All that is loaded from an object. Its bytes cannot be compared: mangled names hold a hash of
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
    let (tools, mut lines) = (Toolchain::install()?, Vec::new());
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

/// The stripped object.
fn build(cargo_args: &[&str]) -> Result<Vec<u8>> {
    let tools = Toolchain::install()?;
    cargo("build", &tools)?.args(cargo_args).check()?;
    let stripped = stripped_object();
    Command::new("llvm-objcopy")
        .env("PATH", &tools.path)
        .arg("--strip-debug")
        .arg(target_dir().join(TARGET).join("release").join(CRATE))
        .arg(&stripped)
        .check()?;
    Ok(fs::read(stripped)?)
}

fn cargo(subcommand: &str, tools: &Toolchain) -> Result<Command> {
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
    let flags = Vec::from_iter(RUSTFLAGS.map(str::to_owned).into_iter().chain(remaps));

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
