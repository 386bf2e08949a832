use std::sync::Arc;

use qptrace_detect::Detector;
use qptrace_detect::fleet::waits::*;
use qptrace_trace::{Header, TaskState};
use serde_json::{Value, json};

use crate::render::prose::job::holdups;

const RANKS: u32 = 8;

/// What becomes of the rank on one node. Its QP to rank N has the number 100 + N.
#[derive(Clone, Copy, Default)]
struct Fate {
    stalled_to: Option<u32>,
    task: TaskState,
    is_port_down: bool,
    unconfirmed: u32,
    knows_no_peer: bool,
    lid_offset: u32,
    job: u32,
}

fn node(rank: u32, fate: Fate) -> Arc<Connections> {
    let host = format!("node{}", 5 + rank + 100 * fate.job);
    let mut detector = Detector::new(Header {
        host,
        ..Header::default()
    });
    let mut push = |record: Value| detector.push(&serde_json::from_value(record).unwrap());
    let state = if fate.is_port_down { "DOWN" } else { "ACTIVE" };
    push(
        json!({"type": "link", "t": 0, "device": "mlx5_1", "port": 1, "state": state, "lid": 1 + rank + fate.lid_offset}),
    );
    for other in (0..RANKS).filter(|other| *other != rank) {
        let job = json!({"scheduler": "slurm", "id": (42 + fate.job).to_string(), "rank": rank, "ranks": RANKS});
        let peer = (!fate.knows_no_peer).then(|| format!("lid {}", 1 + other));
        push(
            json!({"type": "queue", "t": 0, "id": other, "device": "mlx5_1", "port": 1, "lqpn": 100 + other, "generation": 0,
                    "qp_type": "RC", "pid": 900, "user": true, "job": job, "peer": peer, "rqpn": 100 + rank}),
        );
        let stuck = u32::from(fate.stalled_to == Some(other));
        let ring = json!({"head": 9 + stuck, "tail": 9, "capacity": 64, "unit": "wqebb", "outstanding": stuck, "full": false});
        push(
            json!({"type": "sample", "t": 0, "id": other, "ring": ring, "signaled": stuck, "unconfirmed": fate.unconfirmed}),
        );
    }
    push(json!({"type": "process", "t": 0, "pid": 900, "state": fate.task}));
    (0..9).for_each(|pass| push(json!({"type": "tick", "t": pass * 250_000_000, "took_us": 1})));
    Arc::new(Connections::of(&detector.summary()))
}

fn job(first_seven: Fate, last: Fate) -> Vec<Arc<Connections>> {
    (0..RANKS)
        .map(|rank| node(rank, if rank < 7 { first_seven } else { last }))
        .collect()
}

fn join(nodes: &[Arc<Connections>]) -> Vec<Holdup> {
    WaitGraph::new(nodes.iter().cloned()).holdups()
}

fn told(nodes: &[Arc<Connections>]) -> Vec<String> {
    holdups(&join(nodes))
}

fn to(rank: u32) -> Fate {
    Fate {
        stalled_to: Some(rank),
        ..Fate::default()
    }
}

#[test]
fn the_rank_that_all_wait_for_comes_first_with_its_port() {
    let nodes = job(
        to(7),
        Fate {
            is_port_down: true,
            ..to(0)
        },
    );
    assert_eq!(
        told(&nodes),
        [
            "Slurm job 42: ranks 0-6 have requests outstanding to rank 7 (node12, mlx5_1), whose port is down.",
            "Slurm job 42: rank 7 (node12, mlx5_1), whose port is down, has requests outstanding to rank 0 (node5, mlx5_1).",
        ]
    );
    assert_eq!(
        told(&nodes[..7]),
        ["Slurm job 42: ranks 0-6 have requests outstanding to lid 8, which no trace shows."]
    );
}

#[test]
fn with_no_address_the_two_numbers_join_the_ends_and_a_wrong_address_joins_none() {
    let nodes = job(
        Fate {
            knows_no_peer: true,
            ..to(7)
        },
        Fate::default(),
    );
    assert!(told(&nodes)[0].ends_with("to rank 7 (node12, mlx5_1)."));
    let nodes = job(
        to(7),
        Fate {
            lid_offset: 50,
            ..Fate::default()
        },
    );
    assert!(told(&nodes)[0].ends_with("to lid 8, which no trace shows."));
}

#[test]
fn another_subnets_job_with_the_same_lids_and_numbers_is_not_blamed() {
    let other = Fate {
        job: 1,
        is_port_down: true,
        ..Fate::default()
    };
    let mut nodes = job(other, other);
    nodes.extend(job(to(7), Fate::default()));
    assert!(told(&nodes)[0].ends_with("to rank 7 (node12, mlx5_1)."));
}

#[test]
fn the_wait_for_a_rank_that_cannot_run_is_inferred() {
    for (task, state) in [
        (TaskState::Stopped, "stopped"),
        (TaskState::Blocked, "blocked in the kernel"),
    ] {
        let lines = told(&job(
            Fate::default(),
            Fate {
                task,
                ..Fate::default()
            },
        ));
        let expected = format!(
            "Slurm job 42: rank 7 (node12, pid 900) is {state}, and ranks 0-6 stand still; that they wait for it is inferred."
        );
        assert_eq!(lines[0], expected);
    }
}

#[test]
fn the_fabric_is_cleared_only_if_every_rank_is_seen_and_every_request_confirmed() {
    let clears =
        |nodes: &[Arc<Connections>]| told(nodes)[0].contains("the hang is not the fabric's");
    let nodes = job(Fate::default(), Fate::default());
    assert!(clears(&nodes) && !clears(&nodes[1..]));
    let nodes = job(
        Fate::default(),
        Fate {
            unconfirmed: 2,
            ..Fate::default()
        },
    );
    assert!(told(&nodes)[0].ends_with("the fabric cannot be cleared (14 requests unconfirmed)."));
}
