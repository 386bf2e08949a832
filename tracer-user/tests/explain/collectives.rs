//! What the lines of PyTorch's watchdog show when the ranks are compared.

use serde_json::Value;

use crate::{explain, text};

fn timeout(rank: u32, sequence: u32, operation: &str, size: u32) -> String {
    format!(
        "[rank{rank}]:[E304 01:00:00.100000000 ProcessGroupNCCL.cpp:600] [Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600040 milliseconds before timing out.\n"
    )
}

fn all_reduce(ranks: &[u32], sequence: u32) -> String {
    let line = |rank: &u32| timeout(*rank, sequence, "ALLREDUCE", 64);
    ranks.iter().map(line).collect()
}

fn in_group(rank: u32, group: u32, words: &str) -> String {
    format!(
        "[rank{rank}]:[E304 01:00:00.200000000 ProcessGroupNCCL.cpp:2000] [PG ID {group} PG GUID {group}(name) Rank {rank}] {words}\n"
    )
}

#[track_caller]
fn assert_says(log: &str, rdma_related: Option<bool>, words: &str) {
    assert!(text(log).contains(words), "{}", text(log));
    assert_eq!(explain(log)["rdma_related"], Value::from(rdma_related));
}

#[test]
fn ranks_that_make_different_calls_are_named_and_clear_the_network() {
    let others = all_reduce(&[0, 1, 2], 40);
    assert_says(
        &(others.clone() + &timeout(3, 40, "ALLREDUCE", 1)),
        Some(false),
        "rank 3 called ALLREDUCE of size 1; ranks 0-2 called ALLREDUCE of size 64",
    );
    assert_says(
        &(others + &timeout(3, 40, "BROADCAST", 64)),
        Some(false),
        "rank 3 called BROADCAST",
    );
}

#[test]
fn calls_that_may_differ_are_no_disagreement() {
    let failed = "failure detected by watchdog at work sequence id: 40 PG status: last enqueued work: 40, last completed work: 39";
    for log in [
        timeout(0, 40, "ALLTOALL_BASE", 8) + &timeout(1, 40, "ALLTOALL_BASE", 9),
        timeout(0, 40, "SEND", 8) + &timeout(1, 40, "RECV", 8),
        timeout(0, 40, "ALLREDUCE", 8)
            + &in_group(0, 1, failed)
            + &timeout(1, 40, "ALLREDUCE", 9)
            + &in_group(1, 2, failed),
        timeout(0, 40, "ALLREDUCE", 8)
            + &timeout(1, 40, "ALLREDUCE", 9).replace("[Rank 1]", "[Rank 0]"),
    ] {
        assert_says(&log, None, "collective 40");
        assert!(!text(&log).contains("disagree"), "{log}");
    }
}

#[test]
fn ranks_that_are_late_behind_or_silent_are_named() {
    let idle = "Received a dump signal due to a collective timeout from rank 1 and we will try our best to dump the debug info. Last enqueued NCCL work: 39, last completed NCCL work: 39.This is most likely";
    let waiting = all_reduce(&[0, 1, 3], 40);
    assert_says(&waiting, None, "No timeout came from rank 2");
    assert_says(
        &(waiting.clone() + &in_group(2, 0, idle)),
        Some(false),
        "waited for rank 2, which never entered it",
    );
    assert_says(
        &(waiting + &all_reduce(&[2], 38)),
        None,
        "Furthest behind: rank 2, in collective 38",
    );
}

#[test]
fn a_timeout_in_the_very_first_collective_points_at_the_set_up() {
    let log = all_reduce(&[0, 1], 1);
    assert_says(&log, None, "the very first collective");
    assert!(!text(&log).contains("qptrace scan"));
}
