//! When the whole adapter is to blame, and when it is not.

use crate::harness::layouts::use_true_layouts;
use crate::harness::prelude::*;

/// The kernel takes about 2 seconds to remove the probes, whatever the state of the card.
const DETACHING: f64 = 3.0;

const STALL_ALL: &str = "
    load post 3; settle
    card stall_qpn -1
    load post 3
    await_finding no-completions || true
    scan
";
const WITH_DATAGRAMS: Case = Case {
    shape: "qps=6 ud=1",
    script: STALL_ALL,
};
const ONE_PEER: Case = Case {
    shape: "qps=6",
    script: STALL_ALL,
};
const SERIES: Series = Series {
    watch_args: "",
    cases: &[WITH_DATAGRAMS, ONE_PEER],
};

#[track_caller]
fn assert_one_story(report: &Report, queues: usize) {
    let story = report.finding(json!({"parent": null}));
    assert_has!(story, {"verdict": "device-stalled", "device": "mlx5_0", "scope": "node"});
    let parts = json!({"verdict": "no-completions", "parent": story["id"], "severity": "error"});
    assert_eq!(
        report.findings(parts).len(),
        queues,
        "{:#}",
        report.summary["findings"]
    );
}

/// A firmware command is left hanging too, with the locks that it holds.
fn dead_firmware(kernel: Kernel) -> Run {
    MLX5.then_reboot().run(
        kernel,
        "
        start_watch
        card dead 1
        rdma resource show qp >/dev/null 2>&1 &
        await_finding device-fatal 20 || true
        stop_watch
        scan
        record late qptrace watch --json --attach none --duration 3s
    ",
    )
}

/// Soft-RoCE stands for the node's other card.
fn left_the_bus(kernel: Kernel) -> Run {
    MLX5.then_reboot().run(
        kernel,
        r#"
        if modprobe -qn rdma_rxe; then load_rxe dummy; ip link add d0 type dummy; rdma link add rxe0 type rxe netdev d0; fi
        start_load qps=2
        qp 1 qpn >refusing.qpn
        start_watch --stall-after 500ms
        card stall_qpn "$(qp 0 qpn)"; qp 0 post 3
        await_finding no-completions
        card leave_bus 1
        await_log 'Fatal error' 10
        qp 1 post 4
        await 200 test ! -e /sys/class/infiniband/mlx5_0
        stop_watch
        scan --fail-on node --recent 0
    "#,
    )
}

scenarios! {
    fn queues_that_stop_with_a_datagram_queue_are_one_story(kernel) {
        let run = SERIES.run(kernel, &WITH_DATAGRAMS);
        assert_one_story(&run.report("watch"), 6);
        assert_one_story(&run.report("scan"), 6);
        SERIES.run_all(kernel).assert_replays("watch");
    }

    fn stalled_adapter_comes_with_two_readings_of_its_port(kernel) {
        let watch = SERIES.run(kernel, &WITH_DATAGRAMS).report("watch");
        let evidence = &watch.finding(json!({"verdict": "device-stalled"}))["evidence"];
        let [first, second] = [0, 1].map(|index| &evidence["port_readings"][index]);
        assert!(first["state"].as_str().is_some_and(|state| state.contains("ACTIVE")), "{evidence:#}");
        assert!(first["port_xmit_data"].is_u64() && first["port_xmit_wait"].is_u64(), "{evidence:#}");
        assert_eq!(first["port_xmit_data"], second["port_xmit_data"], "nothing was sent in between");
    }

    fn queues_that_stop_to_several_addresses_accuse_it_once_it_sends_no_retry(kernel) {
        let run = MLX5.run(kernel, &(use_true_layouts(kernel) + "
            start_watch --rc-stall-after 4s
            start_load qps=6 peers=3
            card stall_qpn -1; load post 3
            await_finding no-completions
            await_finding device-stalled || true
            stop_watch
        "));
        assert!(run.seconds_between("no-completions", "device-stalled") >= 4.0);
        assert_one_story(&run.report("watch"), 6);
    }

    fn queues_that_stop_to_one_peer_do_not_accuse_the_adapter(kernel) {
        let run = SERIES.run(kernel, &ONE_PEER);
        for report in [run.report("watch"), run.report("scan")] {
            let stalls = report.findings(json!({"verdict": "no-completions", "severity": "warning"}));
            assert_eq!(stalls.len(), 6, "{:#}", report.summary["findings"]);
            assert!(report.announced.iter().all(|finding| finding["verdict"] != "device-stalled"));
            assert_eq!(report.findings(json!({"scope": "node"})), [&Value::Null; 0]);
        }
    }

    fn adapter_with_a_moving_queue_is_not_stalled(kernel) {
        let run = MLX5.run(kernel, r#"
            start_load qps=3 ud=2
            qp 2 pump 20
            card stall_qpn "$(qp 0 qpn),$(qp 1 qpn)"
            qp 0 post 3; qp 1 post 3
            scan
        "#);
        let scan = run.report("scan");
        assert_eq!(scan.findings(json!({"verdict": "no-completions"})).len(), 2);
        assert_eq!(scan.findings(json!({})).len(), 2, "{:#}", scan.summary["findings"]);
    }

    fn watch_finds_dead_firmware_and_exits_on_time(kernel) {
        let run = dead_firmware(kernel);
        for name in ["watch", "late"] {
            let report = run.report(name);
            assert_has!(report.finding(json!({"parent": null})), {"verdict": "device-fatal", "device": "mlx5_0", "scope": "node"});
        }
        let (stopping, late) = (run.seconds_between("watch.stop", "watch"), run.duration("late"));
        assert!(stopping <= DETACHING, "watch took {stopping:.2}s to stop");
        assert!(late <= 3.0 + 1.5, "a watch of 3s took {late:.2}s, its start included");
    }

    fn scan_finds_dead_firmware_and_exits_on_time(kernel) {
        let run = dead_firmware(kernel);
        assert_has!(run.report("scan").finding(json!({"parent": null})), {"verdict": "device-fatal", "device": "mlx5_0"});
        assert!(run.duration("scan") <= 3.0, "scan took {:.2}s", run.duration("scan"));
    }

    fn watch_finds_a_card_that_left_the_bus_and_nothing_on_it_recovers(kernel) {
        let watch = left_the_bus(kernel).report("watch");
        assert_has!(watch.finding(json!({"verdict": "device-fatal"})), {"device": "mlx5_0", "scope": "node"});
        assert!(!watch.findings(json!({"verdict": "no-completions"})).is_empty());
        assert_eq!(watch.findings(json!({"outcome": "recovered"})), [&Value::Null; 0]);
    }

    fn posts_that_a_dead_card_refuses_are_counted(kernel) {
        let run = left_the_bus(kernel);
        let queue = json!({"lqpn": run.number("refusing.qpn"), "device": "mlx5_0"});
        assert_has!(run.report("watch").queue(queue), {"send": {"post_errors": 4, "post_errnos": {"EIO": 4}}});
    }

    fn scan_finds_that_one_of_two_cards_is_gone(kernel) {
        let scan = left_the_bus(kernel).report("scan");
        assert_has!(scan.only_finding(), {"verdict": "device-fatal", "scope": "node", "outcome": "ongoing"});
        assert_eq!(scan.status, 1);
    }
}
