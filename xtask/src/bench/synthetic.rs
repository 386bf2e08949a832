//! `cargo xtask bench synthetic`: the sampler and the detector on more QPs than a VM can hold.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use vm_tests::host::{self, Checked};

use super::native;
use super::targets::Targets;

const SIZES: [u32; 2] = [10_000, 100_000];
const ROUNDS: usize = 3;
const HALF_THE_INTERVAL_MS: f64 = 125.0;
const TRACE_BYTES: u64 = 1_000_000_000;
const TRACE_QUEUES: u32 = 10_000;

/// The time of a pass, and the memory that sampling and detection hold.
#[derive(Clone, Copy)]
struct Cost {
    ms: f64,
    mb: f64,
}

pub fn run(targets: &mut Targets) -> Result<()> {
    let program = native::build("synthetic", &["--features", "synthetic"])?;
    println!(
        "\nSynthetic QPs; CPU time of the median pass, the best of {ROUNDS} alternating rounds"
    );
    println!(
        "{:>8}{:>8}{:>12}{:>14}",
        "QPs", "busy", "a pass", "peak memory"
    );
    for busy in [0, 10, 100] {
        let mut costs = [Cost {
            ms: f64::MAX,
            mb: f64::MAX,
        }; 2];
        for _ in 0..ROUNDS {
            for (best, queues) in costs.iter_mut().zip(SIZES) {
                let cost = sample(&program, queues, busy)?;
                best.ms = best.ms.min(cost.ms);
                best.mb = best.mb.min(cost.mb);
            }
        }
        for (Cost { ms, mb }, queues) in costs.iter().zip(SIZES) {
            println!("{queues:>8}{busy:>7}%{ms:>9.1} ms{mb:>11.1} MB");
        }
        // Times are not compared, as only the smaller number of QPs fits in the CPU's cache. `bench queues` shows
        // in instructions that cost is linear.
        let [few, many] = costs;
        let what = |measure| format!("100,000 QPs, {busy}% busy: {measure}");
        targets.at_most(HALF_THE_INTERVAL_MS, &what("a pass, ms"), many.ms);
        targets.at_most(12.0, &what("memory, against 10,000"), many.mb / few.mb);
    }
    replay(&program, targets)
}

fn sample(program: &Path, queues: u32, busy: u32) -> Result<Cost> {
    let arguments = [format!("--queues={queues}"), format!("--busy={busy}")];
    let output = Command::new(program).args(arguments).read()?;
    let (ms, mb) = output.split_once(' ').context("it printed no figures")?;
    Ok(Cost {
        ms: ms.parse()?,
        mb: mb.parse()?,
    })
}

fn replay(program: &Path, targets: &mut Targets) -> Result<()> {
    host::install(&["time"])?;
    let dir = host::target_dir().join("bench/replay");
    host::empty_dir(&dir)?;
    let trace = dir.join("trace.jsonl");
    Command::new(program)
        .arg(format!("--queues={TRACE_QUEUES}"))
        .args(["--busy=100", &format!("--trace-bytes={TRACE_BYTES}")])
        .arg("--trace")
        .arg(&trace)
        .read()?;
    let mut report = Command::new(native::build_qptrace()?);
    let cost = native::measure(&dir, report.args(["report", "--json"]).arg(&trace), 0)?;
    println!(
        "\nreport on {:.2} GB from {TRACE_QUEUES} busy QPs: {:.1} s of CPU, {:.1} MB",
        fs::metadata(&trace)?.len() as f64 / 1e9,
        cost.cpu_s,
        cost.peak_mb
    );
    targets.at_most(128.0, "report on 1 GB: peak memory, MB", cost.peak_mb);
    Ok(fs::remove_dir_all(&dir)?)
}
