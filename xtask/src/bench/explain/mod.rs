//! `cargo xtask bench explain`: `qptrace explain` against `rg -c` with the same anchor words.

mod logs;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use vm_tests::host::{self, Checked};

use self::logs::Log;
use super::native::{self, measure};
use super::targets::Targets;

const ROUNDS: usize = 3;
/// How many times ripgrep's CPU time `explain` should take at most.
const GOAL: f64 = 3.0;
const MAX_MEMORY_MB: f64 = 32.0;
/// The status of `explain` when it has found the incident.
const INCIDENT: i32 = 1;

struct Case {
    log: Log,
    lines_per_error: u64,
    /// Above [`GOAL`] where that is missed. The limit then keeps the figure from getting worse.
    limit: f64,
}

#[rustfmt::skip]
const CASES: [Case; 6] = [
    Case { log: Log::Syslog, lines_per_error: 1000, limit: GOAL },
    Case { log: Log::Syslog, lines_per_error: 10, limit: 5.5 },
    Case { log: Log::Syslog, lines_per_error: 1, limit: 55.0 },
    Case { log: Log::Job, lines_per_error: 1000, limit: GOAL },
    Case { log: Log::Job, lines_per_error: 10, limit: 8.0 },
    Case { log: Log::Job, lines_per_error: 1, limit: 65.0 },
];

#[derive(clap::Args)]
pub struct Args {
    /// The size of each log, in MB
    #[arg(long, default_value_t = 300)]
    megabytes: u64,
}

/// The least CPU time of each program over all rounds, and the most memory that `explain` took.
struct Race {
    explain_s: f64,
    rg_s: f64,
    peak_mb: f64,
}

pub fn run(args: &Args, targets: &mut Targets) -> Result<()> {
    host::install(&["ripgrep", "time"])?;
    let qptrace = native::build_qptrace()?;
    let dir = host::target_dir().join("bench-explain");
    host::empty_dir(&dir)?;
    let anchors = dir.join("anchors");
    let words = host::cargo()
        .args(["run", "--quiet", "--package", "qptrace-explain"])
        .args(["--example", "anchors"])
        .read()?;
    fs::write(&anchors, words)?;
    let log = dir.join("messages");
    let mut explain = Command::new(&qptrace);
    explain.args(["explain", "--json"]).arg(&log);
    let mut rg = Command::new("rg");
    rg.args(["--no-config", "-c", "-F", "-f"])
        .args([&anchors, &log]);

    println!(
        "{} MB; CPU time, the best of {ROUNDS} alternating rounds",
        args.megabytes
    );
    println!(
        "{:<22}{:>10}{:>10}{:>8}{:>14}",
        "lines that are errors", "explain", "rg -c", "ratio", "peak memory"
    );
    let mut most_mb = 0.0_f64;
    for case in CASES {
        logs::write(
            &log,
            case.log,
            args.megabytes * 1_000_000,
            case.lines_per_error,
        )?;
        let Race {
            explain_s,
            rg_s,
            peak_mb,
        } = race(&dir, &explain, &rg)?;
        let name = format!("{:?}, 1 in {}", case.log, case.lines_per_error);
        let ratio = explain_s / rg_s;
        println!("{name:<22}{explain_s:>8.2} s{rg_s:>8.2} s{ratio:>8.2}{peak_mb:>11.1} MB");
        let what = format!("explain's CPU time over rg's: {name}");
        targets.on_the_way([GOAL, case.limit], &what, ratio);
        most_mb = most_mb.max(peak_mb);
    }
    targets.at_most(MAX_MEMORY_MB, "explain's memory, MB", most_mb);
    Ok(fs::remove_dir_all(&dir)?)
}

fn race(dir: &Path, explain: &Command, rg: &Command) -> Result<Race> {
    let mut race = Race {
        explain_s: f64::MAX,
        rg_s: f64::MAX,
        peak_mb: 0.0,
    };
    for _ in 0..ROUNDS {
        let cost = measure(dir, explain, INCIDENT)?;
        race.explain_s = race.explain_s.min(cost.cpu_s);
        race.peak_mb = race.peak_mb.max(cost.peak_mb);
        race.rg_s = race.rg_s.min(measure(dir, rg, 0)?.cpu_s);
    }
    Ok(race)
}
