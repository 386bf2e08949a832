//! Each fault of one queue gets its own verdict, from `watch` and from a `scan` that comes later.

use crate::harness::prelude::*;

/// Traffic that works, the fault, and once `watch` has had its chance, a scan.
macro_rules! fault {
    ($verdict:literal, $shape:literal, $inject:literal) => {
        Fault {
            verdict: $verdict,
            case: Case {
                shape: $shape,
                script: concat!(
                    "load post 40; settle\n",
                    $inject,
                    "\nawait_finding ",
                    $verdict,
                    " || true; scan"
                ),
            },
        }
    };
}

struct Fault {
    verdict: &'static str,
    case: Case,
}

const STALL: Fault = fault!("no-completions", "", "card stall_qpn -1; load post 5");
const UNSIGNALED: Fault = fault!("unsignaled-full", "", "load signal_every 0; load post 300");
const LOST_INTERRUPT: Fault = fault!("missed-interrupt", "", "card drop_irq 1; load post 3");
const LOST_EVENT: Fault = fault!("missed-interrupt", "", "card drop_events 1; load post 3");
const STUCK_POLLER: Fault = fault!(
    "not-polled",
    "poll_ctx=1",
    "load hang 1; load post 1; settle; load post 5"
);
const RETRIES_EXCEEDED: Fault = fault!("qp-error", "", "card fail_qpn $(load qpn); load post 3");
const STALL_AMONG_NEIGHBOURS: Fault = fault!(
    "no-completions",
    "qps=4 shared_cq=1",
    "for index in 1 2 3; do qp $index pump 10; done; card stall_qpn $(load qpn); qp 0 post 5"
);
const SERIES: Series = Series {
    watch_args: "",
    cases: &[
        STALL.case,
        UNSIGNALED.case,
        LOST_INTERRUPT.case,
        LOST_EVENT.case,
        STUCK_POLLER.case,
        RETRIES_EXCEEDED.case,
        STALL_AMONG_NEIGHBOURS.case,
    ],
};

impl Fault {
    fn run(&self, kernel: Kernel) -> Run {
        SERIES.run(kernel, &self.case)
    }

    /// The one finding of "watch" or "scan", which must be this verdict on the load's first QP.
    #[track_caller]
    fn found_by(&self, command: &str, kernel: Kernel) -> Value {
        let run = self.run(kernel);
        let report = run.report(command);
        let finding = report.only_finding();
        assert_has!(finding, {"verdict": self.verdict, "device": "mlx5_0", "lqpn": run.load_qpn(0)});
        assert_eq!(report.status, 1);
        finding.clone()
    }
}

scenarios! {
    on [linux_6_1, linux_6_12];

    fn watch_finds_a_stalled_qp(kernel) {
        STALL.found_by("watch", kernel);
        let first = &STALL.run(kernel).report("watch").announced[0];
        assert_has!(first, {
            "severity": "warning", "scope": "unknown", "parent": null, "outcome": "ongoing",
            "age_is_lower_bound": false, "pid": null, "netdev": null, "txq": null,
            "evidence": {"ring": {"head": 45, "tail": 40}},
        });
        assert!(first["stalled_ms"].as_u64() >= Some(2000), "{first:#}");
    }

    fn scan_finds_a_stalled_qp_and_takes_its_age_from_the_watch_beside_it(kernel) {
        assert_has!(STALL.found_by("scan", kernel), {
            "age_is_lower_bound": false, "evidence": {"dated_by": "watch", "signaled_outstanding": 5, "cq": {"waiting": 0}},
        });
    }

    fn scan_answers_within_a_second_of_stall_after(kernel) {
        let took = STALL.run(kernel).duration("scan");
        assert!(took <= 3.0, "scan took {took:.2}s");
    }

    fn scan_attaches_nothing_and_counts_by_the_ring(kernel) {
        let run = STALL.run(kernel);
        let scan = run.report("scan");
        assert_has!(scan.summary, {"coverage": {"hooks": []}});
        assert_has!(scan.queue(json!({"lqpn": run.load_qpn(0)})), {
            "state": "stalled", "owner": "qpload", "send": {"posted": 0, "signaled": null}, "ring": {"head": 45, "tail": 40},
        });
    }

    fn watch_finds_a_ring_full_of_unsignaled_requests(kernel) {
        let finding = UNSIGNALED.found_by("watch", kernel);
        let run = UNSIGNALED.run(kernel);
        assert_has!(run.load_counts()[0], {"enomem": 215});
        assert_has!(run.report("watch").queue(json!({"lqpn": finding["lqpn"]})), {
            "send": {"posted": 125, "signaled": 40, "post_errors": 215, "post_errnos": {"ENOMEM": 215}},
            "ring": {"head": 125, "tail": 40, "capacity": 85},
        });
    }

    fn scan_finds_a_ring_full_of_unsignaled_requests(kernel) {
        assert_has!(UNSIGNALED.found_by("scan", kernel), {"evidence": {"signaled_outstanding": 0}});
    }

    /// 215 refused posts follow the stall, and must not push out what led up to it.
    fn flight_recorder_outlasts_a_flood_of_failed_posts(kernel) {
        let finding = UNSIGNALED.found_by("watch", kernel);
        let steps = finding["evidence"]["history"].as_array().expect("a history");
        let mut heads: Vec<_> = steps.iter().map(|step| step["head"].as_u64()).collect();
        heads.dedup();
        assert!(steps.len() >= 32 && heads.len() >= 30, "{steps:#?}");
        assert!(heads.last() >= Some(&Some(124)), "{steps:#?}");
    }

    fn watch_finds_a_lost_interrupt(kernel) {
        assert_has!(LOST_INTERRUPT.found_by("watch", kernel), {"scope": "node", "severity": "error"});
    }

    fn scan_finds_a_lost_interrupt(kernel) {
        assert_has!(LOST_INTERRUPT.found_by("scan", kernel)["evidence"], {
            "cq": {"waiting": 3, "armed": true, "eq": {"event_waiting": true}},
        });
    }

    fn watch_finds_an_event_that_was_never_raised(kernel) {
        LOST_EVENT.found_by("watch", kernel);
    }

    fn scan_finds_an_event_that_was_never_raised(kernel) {
        assert_has!(LOST_EVENT.found_by("scan", kernel)["evidence"], {
            "cq": {"waiting": 3, "armed": true, "eq": {"event_waiting": false}},
        });
    }

    fn watch_finds_a_stuck_poller(kernel) {
        STUCK_POLLER.found_by("watch", kernel);
    }

    fn scan_finds_a_stuck_poller(kernel) {
        assert_has!(STUCK_POLLER.found_by("scan", kernel)["evidence"], {
            "cq": {"waiting": 5, "armed": false, "eq": {"event_waiting": false}},
        });
    }

    fn watch_finds_retries_exceeded(kernel) {
        let finding = RETRIES_EXCEEDED.found_by("watch", kernel);
        assert_has!(finding, {"evidence": {"error": {"status": 12, "side": "send", "cause_overwritten": false}}});
    }

    fn scan_finds_retries_exceeded(kernel) {
        let finding = RETRIES_EXCEEDED.found_by("scan", kernel);
        assert_has!(finding, {"evidence": {"error": {"status": 12, "side": "send", "cause_overwritten": false}}});
    }

    fn watch_finds_a_stall_on_a_cq_that_busy_neighbours_share(kernel) {
        STALL_AMONG_NEIGHBOURS.found_by("watch", kernel);
    }

    fn scan_finds_a_stall_on_a_cq_that_busy_neighbours_share(kernel) {
        STALL_AMONG_NEIGHBOURS.found_by("scan", kernel);
    }

    fn report_gives_the_same_findings(kernel) {
        SERIES.run_all(kernel).assert_replays("watch");
        for fault in [STALL, UNSIGNALED, LOST_INTERRUPT, STUCK_POLLER, RETRIES_EXCEEDED] {
            fault.run(kernel).assert_replays("scan");
        }
    }
}
