//! A job's own end comes first, unless the log shows that RDMA had failed before it.

use serde_json::{Value, json};

use crate::{explain, file, first, run, text};

const START: &str = "\
gpu1:40:77 [0] NCCL INFO Bootstrap : Using ib0:192.0.2.1<0>
gpu2:40:77 [0] NCCL INFO Bootstrap : Using ib0:192.0.2.2<0>
gpu3:40:77 [0] NCCL INFO Bootstrap : Using ib0:192.0.2.3<0>
gpu1:40:77 [0] NCCL INFO comm 0x55aa rank 0 nranks 3 cudaDev 0 busId 1000 - Init COMPLETE
";
const OUT_OF_MEMORY: &str = "[rank0]: torch.OutOfMemoryError: CUDA out of memory.\n";
const TIME_LIMIT: &str = "slurmstepd: error: *** STEP 7.0 ON gpu1 CANCELLED AT 2025-03-04T05:00:00 DUE TO TIME LIMIT ***\n";

fn completion(host: u32, peer: u32, status: u32) -> String {
    format!(
        "gpu{host}:40:77 [0] net_ib.cc:900 NCCL WARN NET/IB : Got completion from peer 192.0.2.{peer}<4000> with status={status} opcode=0 len=0 vendor err 129 (Recv)\n"
    )
}

fn retries() -> String {
    completion(2, 1, 12) + &completion(3, 1, 12)
}

fn answer(parts: &[&str]) -> Value {
    let explanation = explain(START.to_owned() + &parts.concat());
    json!([explanation["rdma_related"], first(&explanation)["kind"]])
}

#[test]
fn peers_that_run_out_of_retries_are_no_incident_in_whichever_order() {
    for end in [
        OUT_OF_MEMORY,
        TIME_LIMIT,
        "[rank0]: KeyError: 'labels'\n",
        "[rank0]: RuntimeError: the loss is not finite\n",
        "[rank0]: RuntimeError: CUDA error: uncorrectable ECC error encountered\n",
        "srun: error: gpu1: task 0: Out Of Memory\n",
        "slurmstepd: error: *** JOB 7 ON gpu1 CANCELLED AT 2025-03-04T05:00:00 DUE TO PREEMPTION ***\n",
        "Mar  4 01:00:00 gpu1 kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=40, GPU has fallen off the bus.\n",
        "Mar  4 01:00:00 gpu1 kernel: Out of memory: Killed process 40 (python3) total-vm:100kB\n",
    ] {
        let expected = json!([false, "job-failure"]);
        assert_eq!(answer(&[end, &retries()]), expected, "{end}");
        assert_eq!(answer(&[&retries(), end]), expected, "{end}");
    }
}

#[test]
fn the_rank_and_its_host_are_named_from_whatever_line_shows_them() {
    let died = "[rank9]: KeyError: 'labels'\n";
    for hint in [
        "gpu2:40:77 [1] NCCL INFO comm 0x55aa rank 9 nranks 16 cudaDev 1 busId 2000 - Init COMPLETE\n\
         gpu3:40:77 [1] NCCL INFO comm 0x55bb rank 9 nranks 12 cudaDev 1 busId 2000 - Init COMPLETE\n",
        "srun: error: gpu2: task 9: Exited with exit code 1\n",
        "  host      : gpu2\n  rank      : 9 (local_rank: 1)\n",
    ] {
        let shown = text(&[START, died, hint].concat());
        assert!(
            shown.contains("rank 9 on gpu2 failed outside RDMA: KeyError"),
            "{shown}"
        );
    }
    let unnamed = text(&[START, "KeyError: 'labels'\n"].concat());
    assert!(unnamed.contains("the job failed outside RDMA"), "{unnamed}");
}

#[test]
fn an_end_does_not_hide_rdma_trouble_that_it_cannot_account_for() {
    let at_one_o_clock = format!("[2025-03-04 01:00:00] {}", completion(2, 1, 12));
    let timed_out = "[rank1]:[E ProcessGroupNCCL.cpp:600] [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600040 milliseconds\n";
    let steps = "step 1\n".repeat(300);
    let cases: [(&str, &[&str]); 10] = [
        (
            "a fault on this node",
            &[OUT_OF_MEMORY, &completion(2, 1, 4)],
        ),
        (
            "errors toward another host",
            &[OUT_OF_MEMORY, &completion(2, 3, 12)],
        ),
        ("hours before the limit", &[&at_one_o_clock, TIME_LIMIT]),
        (
            "hung before the limit",
            &[&retries(), timed_out, TIME_LIMIT],
        ),
        (
            "killed afterwards",
            &[&retries(), "srun: error: gpu1: task 0: Killed\n"],
        ),
        (
            "the same host failed first",
            &[
                &completion(1, 2, 12),
                &retries(),
                "[rank0]: KeyError: 'x'\n",
            ],
        ),
        (
            "an exception about the network",
            &["[rank0]: TimeoutError: no answer\n", &retries()],
        ),
        (
            "an exception that was caught",
            &["ImportError: no module named fast\n", &steps, &retries()],
        ),
        (
            "an Xid that ends no job",
            &[
                "[ 5.000000] NVRM: Xid (PCI:0000:3b:00): 63, row remapped\n",
                &retries(),
            ],
        ),
        (
            "the kernel's own queues",
            &[
                OUT_OF_MEMORY,
                "nvme nvme1: SEND for CQE 0x01 failed with status transport retry counter exceeded (12)\n",
            ],
        ),
    ];
    for (what, parts) in cases {
        assert_eq!(answer(parts)[0], true, "{what}");
    }
}

#[test]
fn the_launch_failure_with_which_deep_ep_gives_up_is_not_its_cause() {
    let trap = "[rank0]: RuntimeError: CUDA error: unspecified launch failure\n";
    let timeout =
        "DeepEP combine RDMA receiver timeout, channel: 1, RDMA: 0, nvl: 0, src RDMA: 1, tail: 0\n";
    assert_eq!(answer(&[trap, timeout]), json!([true, "job-comm-error"]));
}

#[test]
fn an_end_in_one_file_accounts_for_another_only_if_the_errors_lead_to_its_host() {
    let status = |end: &str| {
        let other = file("own-end-other.log", &retries());
        run(&[&other, "-"], end.as_bytes()).status.code()
    };
    assert_eq!(status(&[START, OUT_OF_MEMORY].concat()), Some(0));
    assert_eq!(status(OUT_OF_MEMORY), Some(1));
}

#[test]
fn what_a_system_log_says_of_jobs_and_daemons_clears_nothing_and_doubts_nothing() {
    let status = |log: &str| run(&[], log.as_bytes()).status.code();
    let cancelled = "Mar  4 01:00:00 n1 slurmstepd[70]: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-04T01:00:00 DUE TO TIME LIMIT ***\n";
    let killed =
        "Mar  4 01:00:00 n1 kernel: Out of memory: Killed process 40 (python3) total-vm:100kB\n";
    let unclear = "Mar  4 01:00:50 n1 kernel: nfs: server filer not responding, still trying\n";
    assert_eq!(status(&[cancelled, killed].concat()), Some(0));
    assert_eq!(status(&[killed, unclear].concat()), Some(3));
    assert_eq!(
        status("Mar  4 01:00:00 n1 store[700]: KeyError: 'x'\n"),
        Some(3)
    );
}

#[test]
fn what_is_printed_around_an_end_does_not_take_its_place() {
    let killed = "srun: error: gpu1: task 0: Killed\n";
    let cancelled =
        "slurmstepd: error: *** STEP 7.0 ON gpu1 CANCELLED AT 2025-03-04T05:00:00 ***\n";
    let oom_kill = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n";
    let fallback = "gpu1:40:77 [0] NCCL INFO NET/IB : No device found.\ngpu1:40:77 [0] NCCL INFO Using network Socket\n";
    for parts in [
        [OUT_OF_MEMORY, cancelled],
        [killed, oom_kill],
        [fallback, OUT_OF_MEMORY],
    ] {
        let shown = text(&[START, &parts.concat()].concat());
        assert!(
            shown.starts_with("Not an RDMA incident") && shown[..100].contains("out of memory"),
            "{shown}"
        );
    }
    let lost = "gpu2:40:77 [0] socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer gpu1<4000>\n";
    assert_eq!(answer(&[TIME_LIMIT, lost]), json!([null, "job-failure"]));
}
