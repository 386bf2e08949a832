//! One node has a fault of its own. The report names it, and Slurm drains it and no other.

use crate::harness::{scenarios, strings};

scenarios! {
    on [soft_roce];

    fn a_pulled_cable_is_named(fabric) {
        let run = fabric.run_then_reboot("
            start_ring
            pull_cable 2
            scan_job
            check_health
            on 1 record drained drained_nodes
        ");
        let answer = run.answer();
        assert_eq!(answer.status, 1);
        assert_eq!(answer.at_fault(), ["node2"]);
        assert_eq!(strings(&answer.fleet["at_fault"], "verdict"), ["port-down"]);
        assert!(answer.headline.contains("node2"));
        run.assert_drained_only("node2", &format!("port-down on {}", fabric.device()));
    }
}

scenarios! {
    on [infiniband];

    fn a_dead_card_is_named(fabric) {
        let run = fabric.run_then_reboot("
            start_ring
            on 3 card dead 1
            on 3 await_log 'health compromised' 60
            scan_job
            check_health
            on 1 record drained drained_nodes
        ");
        let answer = run.answer();
        assert_eq!(answer.status, 1);
        assert_eq!(answer.at_fault(), ["node3"]);
        assert_eq!(strings(&answer.fleet["at_fault"], "verdict"), ["device-fatal"]);
        assert!(answer.headline.contains("node3"));
        run.assert_drained_only("node3", "device-fatal on mlx5_0");
    }
}
