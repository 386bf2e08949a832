//! `cargo xtask vm`: one script in one boot.

use std::path::{Path, PathBuf};
use std::process::{self, Command, ExitCode};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use vm_tests::host::{self, Checked};
use vm_tests::{Clock, Ending, Guest, Kernel, Machine};

/// What `timeout` exits with.
pub const NEVER_FINISHED: u8 = 124;

#[derive(clap::Args)]
pub struct Args {
    /// 5.10, 6.1, 6.12, backports, vendor, or the name of a kernel that "kernel add" has taken in
    kernel: Kernel,
    /// A bash script, or - for standard input. It runs as root in $OUT, with the helpers of
    /// tests/rig/guest loaded
    script: PathBuf,
    /// Keep what the script wrote to $OUT and $DISK, and the console's log, here
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Give up after this many seconds of the host's time
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u64,
    /// Count one guest nanosecond per instruction and skip idle time, as the scenarios do
    #[arg(long)]
    icount: bool,
    /// How many CPUs the guest has
    #[arg(long, default_value_t = 2)]
    cpus: u32,
    /// Have Intel's IOMMU translate the card's DMA addresses
    #[arg(long)]
    iommu: bool,
    /// Add current UCX, Open MPI, MPICH and libfabric from conda-forge, which takes micromamba
    #[arg(long)]
    clients: bool,
    /// Neither build qptrace nor put it in the guest
    #[arg(long)]
    no_qptrace: bool,
}

/// The text of a file, or for `-` of standard input.
pub fn read_script(file: &Path) -> Result<String> {
    if file == Path::new("-") {
        io::read_to_string(io::stdin())
    } else {
        fs::read_to_string(file)
    }
    .with_context(|| format!("cannot read {}", file.display()))
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let script = read_script(&args.script)?;
    let mut machine = Machine::new(args.kernel);
    machine.cpus = args.cpus;
    machine.iommu = args.iommu;
    if args.icount {
        machine.clock = Clock::Instructions;
    }
    if args.clients {
        machine.add_clients()?;
    }
    if !args.no_qptrace {
        machine.programs.push(host::build_qptrace()?);
    }
    let timeout = Duration::from_secs(args.timeout);
    Ok(run_script(&machine, &script, timeout, args.out.as_deref())?.into())
}

/// Boots the machine, shows the script's output, copies its files to `out`, and returns its status.
pub fn run_script(
    machine: &Machine,
    script: &str,
    timeout: Duration,
    out: Option<&Path>,
) -> Result<u8> {
    let dir = host::target_dir().join(format!("vm/run-{}", process::id()));
    let mut guest = machine.boot(&dir)?;
    let status = match guest.run(script, timeout, &mut io::stdout())? {
        Ending::Exited(status) => status,
        Ending::Crashed => {
            eprintln!("{}\nThe guest crashed.", guest.last_words());
            NEVER_FINISHED
        }
        Ending::TimedOut => {
            eprintln!(
                "{}\nThe guest ran out of time after {timeout:?}.",
                guest.last_words()
            );
            NEVER_FINISHED
        }
    };
    if let Some(out) = out {
        keep_files(&guest, out)?;
    }
    drop(guest);
    fs::remove_dir_all(dir)?;
    Ok(status)
}

/// Copies what the last script wrote to `$OUT` and `$DISK`, and the console's log, into `out`.
pub fn keep_files(guest: &Guest, out: &Path) -> Result<()> {
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    Command::new("cp")
        .arg("-r")
        .args([guest.out_dir().join("."), guest.disk_dir().join(".")])
        .arg(guest.console_log())
        .arg(out)
        .check()
}
