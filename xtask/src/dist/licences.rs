//! The notices of all that is linked into the binary.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use vm_tests::host::{self, Checked};

const PREFACE: &str = "\
qptrace is under the MIT licence or the Apache License 2.0, at your choice: see LICENSE-MIT and
LICENSE-APACHE. So is Rust's standard library, which it contains.

The static binary also contains the GNU C Library, under the LGPL 2.1 or later. To link it with
another build of that library, run `cargo xtask dist` in qptrace's source.

It contains these crates. The texts of their licences follow, each once.
";
const C_LIBRARY_NOTICES: [&str; 2] = [
    "/usr/share/doc/libc6/copyright",
    "/usr/share/common-licenses/LGPL-2.1",
];

pub fn notices() -> Result<String> {
    let linked = host::cargo()
        .args([
            "tree",
            "--locked",
            "--package",
            "tracer-user",
            "--target",
            super::ARCHITECTURE.rust_target,
        ])
        .args(["--edges", "normal,no-proc-macro", "--prefix", "none"])
        .read()?;
    let metadata = host::cargo()
        .args([
            "metadata",
            "--locked",
            "--format-version=1",
            "--filter-platform",
            super::ARCHITECTURE.rust_target,
        ])
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut notices = format!("{PREFACE}\n");
    // Each text of a licence, with the names of all that is under that licence.
    let mut texts = BTreeMap::<String, Vec<String>>::new();
    for package in metadata["packages"]
        .as_array()
        .context("cargo listed no packages")?
    {
        let field = |name| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        if package["source"].is_null()
            || !linked
                .lines()
                .any(|line| line.trim_end_matches(" (*)") == name)
        {
            continue;
        }
        notices += &format!("  {name}: {}\n", field("license"));
        for file in licence_files(&Path::new(field("manifest_path")).with_file_name(""))? {
            let text = String::from_utf8_lossy(&fs::read(file)?).into_owned();
            texts.entry(text).or_default().push(name.clone());
        }
    }
    // Slim systems lack the first of these files.
    for text in C_LIBRARY_NOTICES.iter().flat_map(fs::read_to_string) {
        texts
            .entry(text)
            .or_default()
            .push("the GNU C Library".into());
    }
    for (text, names) in texts {
        notices += &format!("\n==== {}\n\n{text}", names.join(", "));
    }
    Ok(notices)
}

/// A crate's licence files at any depth, since a crate may bundle a C library.
fn licence_files(root: &Path) -> Result<Vec<PathBuf>> {
    let mut files = host::files_under(root)?;
    files.retain(|file| {
        let name = file
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_uppercase();
        ["LICENSE", "LICENCE", "COPYRIGHT", "NOTICE"]
            .iter()
            .any(|start| name.starts_with(start))
    });
    Ok(files)
}
