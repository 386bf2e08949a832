//! Faults and events outside the data path.

use crate::harness::prelude::*;

/// A ConnectX-3 whose reset semaphore is held, which mlx4_core gives up on after 10 seconds.
fn failed_probe(kernel: Kernel) -> Run {
    FRESH_BOOT.run(
        kernel,
        "
        start_watch
        plug_card family=mlx4 hold_semaphore=1
        modprobe mlx4_core
        await_finding pci-probe-failed 15 || true
        stop_watch
        start_rxe
        scan --fail-on node
        card hold_semaphore 0
        echo 0000:00:03.0 >/sys/bus/pci/drivers_probe
        modprobe mlx4_ib
        record released qptrace scan --json --fail-on node
    ",
    )
}

/// Comes first, so that the trace's first changes of state are its own.
const STATE_CHANGES: Case = Case {
    shape: "",
    script: "load flush 1; load reset 1",
};
const STUCK_DRAIN: Case = Case {
    shape: "",
    script: "
        load post 3; settle
        card hold_flush 1
        load drain 1
        await_finding drain-stuck || true
        scan
        mend_card
        await 5 prints N load draining
        nap 0.6
    ",
};
const ASYNC_ERROR: Case = Case {
    shape: "",
    script: "card break_qpn $(load qpn); await_finding qp-error 2 || true",
};
const PORT_FLAP: Case = Case {
    shape: "",
    script: "
        card port_up 0
        await 5 holds /sys/class/net/ib0/carrier 0
        card port_up 1
        await_link ib0
    ",
};
const SERIES: Series = Series {
    watch_args: "",
    cases: &[STATE_CHANGES, STUCK_DRAIN, ASYNC_ERROR, PORT_FLAP],
};

fn events(kernel: Kernel, kind: &str) -> Vec<Value> {
    let mut records = SERIES.run_all(kernel).json_lines("watch.jsonl");
    records.retain(|record| record["type"] == "event" && record["kind"] == kind);
    records
}

scenarios! {
    fn failed_probe_is_found_by_a_watch_older_than_any_rdma_module(kernel) {
        let run = failed_probe(kernel);
        let watch = run.report("watch");
        let finding = watch.only_finding();
        assert_has!(finding, {
            "verdict": "pci-probe-failed", "scope": "node",
            "evidence": {"driver": "mlx4_core", "pci_address": "0000:00:03.0"},
        });
        let evidence = &finding["evidence"];
        assert_eq!(evidence["errno"].as_i64().map(i64::abs), Some(11), "{evidence:#}");
        let took = evidence["took_ms"].as_u64().expect("the time taken");
        assert!((10_000..12_000).contains(&took), "{evidence:#}");
        assert_eq!(watch.status, 1);
    }

    fn a_later_scan_finds_the_failed_probe_beside_a_working_device(kernel) {
        let scan = failed_probe(kernel).report("scan");
        assert_has!(scan.only_finding(), {
            "verdict": "pci-probe-failed", "scope": "node",
            "evidence": {"driver": "mlx4_core", "pci_address": "0000:00:03.0", "errno": -11, "from_log": true},
        });
        assert_eq!(scan.status, 1);
    }

    fn a_card_that_binds_at_the_next_try_is_no_longer_blamed(kernel) {
        let scan = failed_probe(kernel).report("released");
        assert!(!scan.queues(json!({"device": "mlx4_0"})).is_empty(), "{:#}", scan.summary);
        assert!(scan.findings(json!({"outcome": "ongoing"})).is_empty(), "{:#}", scan.summary);
        assert_eq!(scan.status, 0);
    }

    fn watch_finds_a_stuck_drain_and_its_end(kernel) {
        let run = SERIES.run(kernel, &STUCK_DRAIN);
        let watch = run.report("watch");
        assert_has!(watch.only_finding(), {"verdict": "drain-stuck", "lqpn": run.load_qpn(0)});
        assert_ne!(watch.only_finding()["outcome"], "ongoing");
    }

    fn scan_finds_a_stuck_drain(kernel) {
        let run = SERIES.run(kernel, &STUCK_DRAIN);
        assert_has!(run.report("scan").only_finding(), {"verdict": "drain-stuck", "lqpn": run.load_qpn(0)});
    }

    fn asynchronous_qp_error_is_found(kernel) {
        let watch = SERIES.run(kernel, &ASYNC_ERROR).report("watch");
        assert_has!(watch.only_finding(), {"verdict": "qp-error"});
    }

    fn qp_state_changes_are_in_the_trace(kernel) {
        let events = events(kernel, "qp-state");
        let states: Vec<_> = events.iter().map(|event| &event["state"]).take(8).collect();
        assert_eq!(states, ["INIT", "RTR", "RTS", "ERR", "RESET", "INIT", "RTR", "RTS"]);
    }

    fn port_events_are_in_the_trace(kernel) {
        let events = events(kernel, "device");
        assert_eq!(events.len(), 2, "{events:#?}");
        for event in &events {
            assert_has!(event, {"device": "mlx5_0", "port": 1, "fatal": false});
        }
        assert_ne!(events[0]["event"], events[1]["event"]);
    }
}

scenarios! {
    on [linux_5_10];

    fn failed_probe_is_found_with_no_module_btf(kernel) {
        let watch = failed_probe(kernel).report("watch");
        assert_has!(watch.only_finding(), {"verdict": "pci-probe-failed", "evidence": {"driver": "mlx4_core"}});
    }
}
