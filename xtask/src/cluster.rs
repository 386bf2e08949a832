//! `cargo xtask cluster`: the cluster's scenarios, or scripts of the user's own on its nodes.

use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use vm_tests::cluster::{self, Cluster, Plan, Software};
use vm_tests::host::{self, Checked};
use vm_tests::{Ending, Kernel};

use crate::dist;
use crate::vm::{self, NEVER_FINISHED};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the scenarios whose names contain one of these
    #[arg(conflicts_with = "script")]
    scenarios: Vec<String>,
    /// In place of the scenarios, run this bash script, or - for standard input, on every node at
    /// once. Several run in turn in one boot, and each is read when its turn comes
    #[arg(long, value_name = "FILE")]
    script: Vec<PathBuf>,
    /// 5.10, 6.1, 6.12, backports, vendor, or the name of a kernel that "kernel add" has taken in
    #[arg(long, default_value = "6.12", requires = "script")]
    kernel: Kernel,
    /// How many nodes there are
    #[arg(long, default_value_t = 3, requires = "script")]
    nodes: usize,
    /// Boot Debian's systemd and install qptrace's .deb, as start_slurm needs
    #[arg(long, requires = "script")]
    systemd: bool,
    /// Add current UCX, Open MPI, MPICH and libfabric from conda-forge, which takes micromamba
    #[arg(long, requires = "script")]
    clients: bool,
    /// Keep $SHARED, and what each node wrote to $OUT and $DISK, here
    #[arg(long, value_name = "DIR", requires = "script")]
    out: Option<PathBuf>,
    /// Give up on a script after this many seconds of the host's time
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 900,
        requires = "script"
    )]
    timeout: u64,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if args.script.is_empty() {
        scenarios(&args.scenarios)?;
        return Ok(ExitCode::SUCCESS);
    }
    Ok(scripts(args)?.into())
}

/// Runs the scenarios whose names contain one of the words, or with no word all.
pub fn scenarios(words: &[String]) -> Result<()> {
    let harness = || {
        let mut cargo = host::cargo();
        cargo.args(["test", "--locked", "--package", "vm-tests"]);
        cargo.args(["--test", "cluster", "--"]).args(words);
        cargo
    };
    ensure!(
        harness().arg("--list").read()?.contains(": test"),
        "no scenario's name contains any of {words:?}"
    );
    // The scenarios take turns in one cluster, whose nodes keep the cores busy.
    let status = harness()
        .arg("--test-threads=1")
        .env(cluster::DEB_VARIABLE, deb()?)
        .status()?;
    ensure!(status.success(), "the scenarios failed ({status})");
    Ok(())
}

fn deb() -> Result<PathBuf> {
    let out = host::target_dir().join("cluster-package");
    dist::deb_of(&host::build_qptrace()?, &out)
}

/// Returns the first status that is not 0.
fn scripts(args: &Args) -> Result<u8> {
    for file in &args.script {
        let is_there = file == Path::new("-") || file.exists();
        ensure!(is_there, "there is no file {}", file.display());
    }
    let software = if args.systemd {
        Software::Systemd { deb: deb()? }
    } else {
        let qptrace = host::build_qptrace()?;
        Software::Bare { qptrace }
    };
    let mut plan = Plan::new(args.kernel, software);
    plan.nodes = args.nodes;
    if args.clients {
        plan.machine.add_clients()?;
    }
    let dir = host::target_dir().join(format!("vm/cluster-{}", process::id()));
    let mut cluster = plan.boot(&dir)?;

    let timeout = Duration::from_secs(args.timeout);
    let mut first_failure = None;
    for file in &args.script {
        let ending = cluster.run(&vm::read_script(file)?, timeout, &mut io::stdout())?;
        if let Some(out) = &args.out {
            keep_files(&cluster, out)?;
        }
        let Ending::Exited(status) = ending else {
            first_failure = Some(NEVER_FINISHED);
            break;
        };
        if status != 0 {
            first_failure.get_or_insert(status);
        }
    }
    drop(cluster);
    fs::remove_dir_all(dir)?;
    Ok(first_failure.unwrap_or(0))
}

fn keep_files(cluster: &Cluster, out: &Path) -> Result<()> {
    for (node, guest) in (1..).zip(cluster.guests()) {
        vm::keep_files(guest, &out.join(cluster::node_name(node)))?;
    }
    Command::new("cp")
        .arg("-r")
        .arg(cluster.shared_dir())
        .arg(out)
        .check()
        .context("cannot keep the shared directory")
}
