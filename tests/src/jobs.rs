//! Builds the programs of `tests/rig/job`, which the guests run.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::host::{self, Checked};

/// A verbs program that misbehaves on request.
pub fn job() -> Result<PathBuf> {
    build_for_verbs("main", "job")
}

/// A ring of ranks that post as NCCL does.
pub fn collective() -> Result<PathBuf> {
    build_for_verbs("collective", "collective")
}

/// An MPI job, on Debian's Open MPI.
pub fn allreduce() -> Result<PathBuf> {
    host::install(crate::JOB_PACKAGES)?;
    build(Command::new("mpicc.openmpi"), "allreduce", "allreduce", &[])
}

fn build_for_verbs(source: &str, name: &str) -> Result<PathBuf> {
    host::install(&["gcc", "libibverbs-dev"])?;
    build(Command::new("gcc"), source, name, &["-libverbs", "-lmlx5"])
}

/// Compiles `tests/rig/job/SOURCE.c` into a program called `vm-NAME`, and returns its path.
pub(crate) fn build(
    mut compiler: Command,
    source: &str,
    name: &str,
    libraries: &[&str],
) -> Result<PathBuf> {
    let program = host::target_dir().join(format!("vm-{name}"));
    compiler
        .args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"])
        .arg(&program)
        .arg(host::workspace().join(format!("tests/rig/job/{source}.c")))
        .args(libraries)
        .check()?;
    Ok(program)
}
