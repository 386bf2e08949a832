//! NVMe-oF over soft-RoCE: a driver and a fault that owe nothing to the virtual card.

use crate::harness::prelude::*;

/// Here a poll can interrupt a post's probe, and the kernel would then skip a kprobe, but not fentry.
fn healthy_then_dropped(kernel: Kernel) -> Run {
    FRESH_BOOT.run(
        kernel,
        "
        start_rxe_pair
        start_nvme host_traddr=192.0.2.2
        record healthy qptrace watch --json --attach fentry --stall-after 1s -- \
            sh -c 'dd if=/dev/nvme0n1 of=/dev/null bs=4k count=200 iflag=direct; sleep 1.5'
        start_watch --stall-after 1s
        drop_rxe_packets
        nvme_io 1 2>/dev/null &
        await_finding no-completions || true
        scan --stall-after 1s
        stop_watch
    ",
    )
}

scenarios! {
    fn scan_lists_the_qps_of_a_device_that_loops_back(kernel) {
        let scan = SOFT_ROCE.run(kernel, "start_nvme; scan --stall-after 500ms").report("scan");
        scan.assert_healthy();
        let queues = scan.queues(json!({"device": "rxe0", "qp_type": "RC", "peer": "192.0.2.1"}));
        assert_eq!(queues.len(), 6, "{:#}", scan.summary["queues"]);
    }

    fn healthy_nvme_gives_no_finding(kernel) {
        let watch = healthy_then_dropped(kernel).report("healthy");
        watch.assert_healthy();
        let queues = watch.queues(json!({"device": "rxe1", "owner": "nvme_rdma"}));
        let completed: u64 = queues.iter().filter_map(|queue| queue["recv"]["completed"].as_u64()).sum();
        assert!(completed >= 200, "only {completed} responses in {queues:#?}");
    }
}

// The driver's queues and its tasks were reworked between these.
scenarios! {
    on [linux_6_1, linux_6_12];

    /// Each read is a registration, a signaled command and a response.
    fn posts_and_completions_are_counted_exactly(kernel) {
        let watch = healthy_then_dropped(kernel).report("healthy");
        let mut queues = watch.queues(json!({"device": "rxe1", "owner": "nvme_rdma"}));
        // The first is the admin queue, whose keep-alives come when they like.
        queues.sort_by_key(|queue| queue["lqpn"].as_u64());
        let total = |side: &str, count: &str| queues[1..].iter().filter_map(|queue| queue[side][count].as_u64()).sum::<u64>();
        let sends = ["posted", "signaled", "completed", "post_errors"].map(|count| total("send", count));
        assert_eq!((sends, total("recv", "completed")), ([400, 200, 200, 0], 200));
    }

    fn nvme_whose_packets_are_dropped_is_reported(kernel) {
        let run = healthy_then_dropped(kernel);
        for report in [run.report("watch"), run.report("scan")] {
            let stalls = report.findings(json!({"verdict": "no-completions", "device": "rxe1"}));
            let first = stalls.first().unwrap_or_else(|| panic!("no stall in {:#}", report.summary));
            assert_has!(report.queue(json!({"device": "rxe1", "lqpn": first["lqpn"]})), {"owner": "nvme_rdma"});
            assert_eq!(report.status, 1);
        }
    }
}
