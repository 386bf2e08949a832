//! `cargo xtask bench explain`: `qptrace explain` against `rg -c` with the same anchor words.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use vm_tests::host::{self, Checked};

use super::native::{self, measure};

const ROUNDS: usize = 3;

/// What a busy node's syslog is mostly made of. `#` stands for a number that changes.
const ORDINARY: [&str; 12] = [
    "systemd[1]: Started Session # of user batch.",
    "sshd[#]: Accepted publickey for batch from 192.0.2.9 port # ssh2: ED25519 SHA256:uW7mJ0cQk3vYtR5xA9pL2nB8sD4fG6hE1zK",
    "slurmd[#]: launch task StepId=#.0 request from UID:5001 GID:5001 HOST:192.0.2.9 PORT:#",
    "kernel: audit: type=1400 audit(#.120:#): apparmor=\"ALLOWED\" operation=\"open\" name=\"/proc/#/stat\" comm=\"agent\"",
    "kernel: FIREWALL IN=eno1 OUT= SRC=192.0.2.77 DST=192.0.2.10 LEN=60 TOS=0x00 TTL=64 ID=# DF PROTO=TCP SPT=# DPT=22",
    "systemd[1]: session-#.scope: Deactivated successfully.",
    "kernel: solver[#]: segfault at 0 ip 00007f2a10# sp 00007ffd40# error 4 in libm.so.6",
    "chronyd[#]: Selected source 192.0.2.1, offset 0.000# seconds",
    "sshd[#]: pam_unix(sshd:session): session closed for user batch",
    "agent[#]: request # failed with status 503, retrying after a timeout of 5 seconds",
    "kernel: XFS (dm-3): Mounting V5 Filesystem, log sequence #",
    "slurmstepd[#]: done with job #",
];
const TROUBLE: [&str; 6] = [
    "kernel: ib0: transmit timeout: latency # msecs",
    "kernel: ib0: queue stopped 1, tx_head 4224, tx_tail 4096, global_tx_head 4224, global_tx_tail 4096",
    "kernel: LNet: 900:0:(o2iblnd_cb.c:3400:kiblnd_check_conns()) Timed out tx for 192.0.2.40@o2ib: 3 seconds",
    "kernel: nvme nvme3: RECV for CQE 0x0000# failed with status WR flushed (5)",
    "kernel: mlx5_core 0000:4b:00.0: wait_func:1180:(pid #): QUERY_QP(0x50b) timeout. Will cause a leak of a command resource",
    "kernel: blk_update_request: I/O error, dev nvme3n1, sector # op 0x1:(WRITE) flags 0x0 phys_seg 1 prio class 0",
];

/// A training job's output under `srun --label`. `@` stands for a rank's host, and `&` for its peer.
const JOB_ORDINARY: [&str; 5] = [
    "[2025-03-04 01:00:00,120] INFO: step # | loss 2.# | lr 0.000# | tokens/s # | grad norm 0.#",
    "gpu@:#:# [0] NCCL INFO Channel 03/0 : @[0] -> &[0] [send] via NET/IB/1/GDRDMA",
    "gpu@:#:# [0] NCCL INFO AllReduce: opCount # sendbuff 0x7f21# recvbuff 0x7f22# count # datatype 7 op 0 root 0",
    "[2025-03-04 01:00:00,480] WARNING: skipped # samples of shard #, which are longer than the context",
    "saving checkpoint # to /data/run/iter_#/model.pt took 3.# s",
];
const JOB_TROUBLE: [&str; 3] = [
    "gpu@:#:# [0] transport/net_ib.cc:2100 NCCL WARN NET/IB: Got completion from peer 192.0.2.&<#> with status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_1",
    "gpu@:#:# [0] transport/net_ib.cc:2100 NCCL WARN NET/IB: Got completion from peer 192.0.2.&<#> with status=5 opcode=# len=# vendor err 249 (Recv) hca mlx5_1",
    "[gpu@:#:0:#] ib_mlx5_log.c:170  Transport retry count exceeded on mlx5_0:1/IB (synd 0x15 vend 0x81 hw_synd 0/0)",
];
const JOB_HOSTS: u64 = 128;

#[derive(Clone, Copy, Debug)]
enum Log {
    Syslog,
    Job,
}

/// Each log, and one in how many of its lines is an error.
const LOGS: [(Log, u64); 6] = [
    (Log::Syslog, 1000),
    (Log::Syslog, 10),
    (Log::Syslog, 1),
    (Log::Job, 1000),
    (Log::Job, 10),
    (Log::Job, 1),
];

#[derive(clap::Args)]
pub struct Args {
    /// The size of each log, in MB
    #[arg(long, default_value_t = 1000)]
    megabytes: u64,
}

pub fn run(args: &Args) -> Result<()> {
    host::install(&["ripgrep", "time"])?;
    let qptrace = native::build_qptrace()?;
    let dir = host::target_dir().join("bench-explain");
    host::empty_dir(&dir)?;
    let log = dir.join("messages");
    let anchors = dir.join("anchors");
    let words = host::cargo()
        .args(["run", "--quiet", "--package", "qptrace-explain"])
        .args(["--example", "anchors"])
        .read()?;
    fs::write(&anchors, words)?;

    println!(
        "{} MB; CPU time, the best of {ROUNDS} alternating rounds",
        args.megabytes
    );
    println!(
        "{:<22}{:>10}{:>10}{:>8}{:>14}",
        "lines that are errors", "explain", "rg -c", "ratio", "peak memory"
    );
    for (kind, one_in) in LOGS {
        write_log(&log, kind, args.megabytes * 1_000_000, one_in)?;
        let (mut ours, mut theirs, mut peak_mb) = (f64::MAX, f64::MAX, 0.0_f64);
        for _ in 0..ROUNDS {
            // It exits with 1 when it has found the incident.
            let cost = measure(
                &dir,
                Command::new(&qptrace).args(["explain", "--json"]).arg(&log),
                1,
            )?;
            (ours, peak_mb) = (ours.min(cost.cpu_s), peak_mb.max(cost.peak_mb));
            let rg = measure(
                &dir,
                Command::new("rg")
                    .args(["--no-config", "-c", "-F", "-f"])
                    .args([&anchors, &log]),
                0,
            )?;
            theirs = theirs.min(rg.cpu_s);
        }
        println!(
            "{:<22}{ours:>8.2} s{theirs:>8.2} s{:>8.2}{peak_mb:>11.1} MB",
            format!("{kind:?}, 1 in {one_in}"),
            ours / theirs
        );
    }
    Ok(fs::remove_dir_all(&dir)?)
}

fn write_log(path: &Path, kind: Log, bytes: u64, one_in: u64) -> Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let (mut written, mut random) = (0, 1_u64);
    let mut next = || {
        random = random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        random >> 33
    };
    for number in 0_u64.. {
        let choices: &[&str] = match (kind, next() % one_in) {
            (Log::Syslog, 0) => &TROUBLE,
            (Log::Syslog, _) => &ORDINARY,
            (Log::Job, 0) => &JOB_TROUBLE,
            (Log::Job, _) => &JOB_ORDINARY,
        };
        let text = choices[next() as usize % choices.len()]
            .replace('#', &(10_000 + next() % 90_000).to_string());
        let line = match kind {
            Log::Syslog => {
                let second = number / 100;
                let (day, hour, minute) = (
                    1 + second / 86_400 % 28,
                    second / 3600 % 24,
                    second / 60 % 60,
                );
                format!(
                    "Mar {day:2} {hour:02}:{minute:02}:{:02} node1 {text}\n",
                    second % 60
                )
            }
            Log::Job => {
                let rank = next() % (8 * JOB_HOSTS);
                let (host, peer) = (rank / 8, (rank / 8 + 1) % JOB_HOSTS);
                let text = text
                    .replace('@', &host.to_string())
                    .replace('&', &peer.to_string());
                format!("{rank:4}: {text}\n")
            }
        };
        out.write_all(line.as_bytes())?;
        written += line.len() as u64;
        if written >= bytes {
            break;
        }
    }
    Ok(out.flush()?)
}
