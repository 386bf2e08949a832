//! `cargo xtask bench probes`: what each tracer adds to the data path, all in one boot.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use vm_tests::{Kernel, Sysroot};

use super::guest::Counter;
use super::targets::Targets;

const SCRIPT: &str = include_str!("../../scripts/bench-probes.sh");

const BPFTRACE_FENTRY: &str = "bpftrace, fentry";
const BPFTRACE_KPROBE: &str = "bpftrace, kprobe";
const DEFAULT: &str = "watch";
const KPROBE: &str = "watch --attach kprobe";
const LATENCY: &str = "watch --latency";
const NONE: &str = "watch --attach none";
const SCAN: &str = "scan";

/// A name, the script's command for it, and the row that it is compared with.
const TRACERS: [(&str, &str, Option<&str>); 10] = [
    (BPFTRACE_FENTRY, "under_bpftrace fentry", None),
    (DEFAULT, "under_probes", Some(BPFTRACE_FENTRY)),
    (LATENCY, "under_latency --attach fentry", Some(DEFAULT)),
    (BPFTRACE_KPROBE, "under_bpftrace kprobe", None),
    (
        KPROBE,
        "under_probes --attach kprobe",
        Some(BPFTRACE_KPROBE),
    ),
    (
        "watch --exact-errors",
        "under_probes --exact-errors",
        Some(BPFTRACE_FENTRY),
    ),
    (
        "watch --exact-errors --attach kprobe",
        "under_probes --exact-errors --attach kprobe",
        Some(BPFTRACE_KPROBE),
    ),
    (
        "watch --lqpn, of another queue",
        "under_filter",
        Some(BPFTRACE_FENTRY),
    ),
    (NONE, "under_sampling", None),
    (SCAN, "under_scan", None),
];

pub fn run(kernel: Kernel, targets: &mut Targets) -> Result<()> {
    let sysroot = Sysroot::fetch(&["bpftrace"])?;
    let program = sysroot.root.join("usr/bin/bpftrace").into_os_string();
    let words = sysroot.loader().into_iter().chain([program]);
    let words = words.map(|word| format!("'{}'", word.to_string_lossy().replace('\'', r"'\''")));
    let bpftrace = format!("bpftrace=({})", words.collect::<Vec<_>>().join(" "));

    let mut guest = Counter::boot(kernel, "probes")?;
    guest.run(&format!(
        "{bpftrace}\n\"${{bpftrace[@]}}\" --version && start_mlx5 enhanced=1 && start_load poll_ctx=3"
    ))?;
    let mut cost = |command: &str| {
        (guest.run(&format!("{bpftrace}\n{SCRIPT}\n{command}")))
            .with_context(|| format!("cannot measure {command}"))?;
        anyhow::Ok([guest.figure("requests")?, guest.figure("packets")?])
    };
    let [request, packet] = cost("under_nothing")?;
    println!("\nInstructions on {kernel} with no tracer: {request} a request, {packet} a packet");
    println!(
        "{:<38}{:>10}{:>7}{:>10}{:>7}",
        "added by", "a request", "ratio", "a packet", "ratio"
    );
    let mut added = BTreeMap::<_, [f64; 2]>::new();
    for (name, command, rival) in TRACERS {
        let [with_request, with_packet] = cost(command)?;
        let own = [with_request - request, with_packet - packet];
        added.insert(name, own);
        let columns = [0, 1].map(|unit| {
            let ratio = rival.map(|rival| format!("{:.2}", own[unit] / added[rival][unit]));
            format!("{:>10}{:>7}", own[unit], ratio.unwrap_or_default())
        });
        let rival = rival.map(|rival| format!("  of {rival}"));
        println!(
            "{name:<38}{}{}",
            columns.concat(),
            rival.unwrap_or_default()
        );
    }
    for (name, rival, unit, target) in [
        (DEFAULT, BPFTRACE_FENTRY, 0, [0.4, 0.5]),
        (KPROBE, BPFTRACE_KPROBE, 0, [0.6, 0.7]),
        (DEFAULT, BPFTRACE_FENTRY, 1, [0.7, 0.85]),
        (KPROBE, BPFTRACE_KPROBE, 1, [0.7, 0.95]),
        (LATENCY, DEFAULT, 0, [1.1, 1.1]),
    ] {
        let what = format!("{name}: a {}, against {rival}", ["request", "packet"][unit]);
        targets.on_the_way(target, &what, added[name][unit] / added[rival][unit]);
    }
    for name in [NONE, SCAN] {
        let what = format!("{name}: instructions added to a request");
        targets.at_most(0.0, &what, added[name][0]);
    }
    Ok(())
}
