//! Writes large logs in which words vary as well as numbers, so that hardly any line repeats.
//!
//! In a line's template, `#` stands for a number, `$` for a made-up name and `%` for a word of [`WORDS`].

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

/// Words of programs' logs. Some are also in the kernel's messages, and make `explain` parse a line.
const WORDS: &str = "\
    accepted active agent archive backup batch blocked buffer cache cancelled certificate changed channel \
    checkpoint cleanup client closed cluster commit completed config connection container created database \
    deleted detected directory disabled disk done enabled entry error event expired failed file finished \
    firmware flush group handler health image index initialized interval invalid job lease limit listener \
    loaded lock manager memory metrics missing mount network node offline opened package partition pending \
    plugin policy pool probe process queue quota ready received recovery refresh registered reload removed \
    request resource response restart retry rotation running scheduled server service session shutdown \
    snapshot socket started state status stopped stream successful task timeout token transaction unable \
    unit updated upload user version volume waiting warning worker";

/// What a busy node's syslog is mostly made of.
const SYSLOG: [&str; 14] = [
    "systemd[1]: Started Session # of user $.",
    "sshd[#]: Accepted publickey for $ from 192.0.2.9 port # ssh2: ED25519 SHA256:$$$$",
    "slurmd[#]: launch task StepId=#.0 request from UID:# GID:5001 HOST:192.0.2.9 PORT:#",
    "kernel: audit: type=1400 audit(#.120:#): apparmor=\"ALLOWED\" operation=\"open\" name=\"/$/#/%\" comm=\"$\"",
    "kernel: FIREWALL IN=eno1 OUT= SRC=192.0.2.77 DST=192.0.2.10 LEN=60 TOS=0x00 TTL=64 ID=# DF PROTO=TCP SPT=# DPT=22",
    "systemd[1]: $-#.scope: Deactivated successfully.",
    "kernel: $[#]: segfault at 0 ip 00007f2a10# sp 00007ffd40# error 4 in lib$.so.6",
    "chronyd[#]: Selected source 192.0.2.1, offset 0.000# seconds",
    "sshd[#]: pam_unix(sshd:session): session closed for user $",
    "$[#]: % % for % $ % after # ms",
    "containerd[#]: time=\"2025-03-04T01:00:00.#Z\" level=info msg=\"% % %\" id=$$ namespace=$",
    "kubelet[#]: I0304 01:00:00.1# # $.go:312] \"% % %\" pod=\"$/$-#\" %=$",
    "kernel: XFS (dm-3): Mounting V5 Filesystem $-$, log sequence #",
    "slurmstepd[#]: done with job # of $",
];
const SYSLOG_ERRORS: [&str; 7] = [
    "kernel: ib0: transmit timeout: latency # msecs",
    "kernel: ib0: queue stopped 1, tx_head #, tx_tail #, global_tx_head #, global_tx_tail #",
    "kernel: LNet: #:0:($.c:3400:kiblnd_check_conns()) Timed out tx for 192.0.2.40@o2ib: 3 seconds",
    "kernel: LustreError: 11-0: $-OST0001-osc-$: operation ost_% to node 192.0.2.40@o2ib failed: rc = -107",
    "kernel: nvme nvme3: RECV for CQE 0x0000# failed with status WR flushed (5)",
    "kernel: mlx5_core 0000:4b:00.0: wait_$:1180:(pid #): QUERY_QP(0x50b) timeout. Will cause a leak of a command resource",
    "kernel: blk_update_request: I/O error, dev $, sector # op 0x1:(WRITE) flags 0x0 phys_seg 1 prio class 0",
];

/// A training job's output under `srun --label`. `@` stands for a rank's host, and `&` for its peer.
const JOB: [&str; 6] = [
    "[2025-03-04 01:00:00,120] INFO: step # | loss 2.# | lr 0.000# | tokens/s # | $ 0.#",
    "gpu@:#:# [0] NCCL INFO Channel 03/0 : @[0] -> &[0] [send] via NET/IB/1/GDRDMA",
    "gpu@:#:# [0] NCCL INFO AllReduce: opCount # sendbuff 0x7f21# recvbuff 0x7f22# count # datatype 7 op 0 root 0",
    "[2025-03-04 01:00:00,480] WARNING: skipped # samples of shard $, which are longer than the context",
    "[2025-03-04 01:00:00,610] INFO: $.$: % % of % $",
    "saving checkpoint # to /data/$/iter_#/model.pt took 3.# s",
];
const JOB_ERRORS: [&str; 3] = [
    "gpu@:#:# [0] transport/$.cc:2100 NCCL WARN NET/IB: Got completion from peer 192.0.2.&<#> with status=12 opcode=0 len=0 vendor err 129 (Recv) hca mlx5_1",
    "gpu@:#:# [0] transport/$.cc:2100 NCCL WARN NET/IB: Got completion from peer 192.0.2.&<#> with status=5 opcode=# len=# vendor err 249 (Recv) hca mlx5_1",
    "[gpu@:#:0:#] $.c:170  Transport retry count exceeded on mlx5_0:1/IB (synd 0x15 vend 0x81 hw_synd 0/0)",
];
const JOB_HOSTS: u64 = 128;
const RANKS_PER_HOST: u64 = 8;
const LINES_PER_SECOND: u64 = 100;

#[derive(Clone, Copy, Debug)]
pub enum Log {
    Syslog,
    Job,
}

/// A linear congruential generator: every run writes the same log.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: u64) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) % limit
    }

    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.below(choices.len() as u64) as usize]
    }
}

/// One line in `lines_per_error` is an RDMA error.
pub fn write(path: &Path, log: Log, bytes: u64, lines_per_error: u64) -> io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let words: Vec<_> = WORDS.split(' ').collect();
    let mut random = Random(1);
    let mut written = 0;
    let mut number = 0;
    while written < bytes {
        let is_error = random.below(lines_per_error) == 0;
        let templates: &[&str] = match log {
            Log::Syslog if is_error => &SYSLOG_ERRORS,
            Log::Syslog => &SYSLOG,
            Log::Job if is_error => &JOB_ERRORS,
            Log::Job => &JOB,
        };
        let rank = random.below(JOB_HOSTS * RANKS_PER_HOST);
        let mut line = match log {
            Log::Syslog => format!("{} node1 ", syslog_time(number / LINES_PER_SECOND)),
            Log::Job => format!("{rank:4}: "),
        };
        let host = rank / RANKS_PER_HOST;
        let template = random.pick(templates);
        for character in template.chars() {
            match (character, log) {
                ('#', _) => line += &(10_000 + random.below(90_000)).to_string(),
                ('$', _) => push_name(&mut line, &mut random),
                ('%', _) => line += random.pick(&words),
                ('@', Log::Job) => line += &host.to_string(),
                ('&', Log::Job) => line += &((host + 1) % JOB_HOSTS).to_string(),
                _ => line.push(character),
            }
        }
        writeln!(out, "{line}")?;
        written += line.len() as u64 + 1;
        number += 1;
    }
    out.flush()
}

fn push_name(line: &mut String, random: &mut Random) {
    for _ in 0..5 + random.below(5) {
        line.push(char::from(b'a' + random.below(26) as u8));
    }
}

fn syslog_time(second: u64) -> String {
    let day = 1 + second / 86_400 % 28;
    let hour = second / 3600 % 24;
    let minute = second / 60 % 60;
    format!("Mar {day:2} {hour:02}:{minute:02}:{:02}", second % 60)
}
