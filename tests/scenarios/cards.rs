//! The older families on their own drivers: mthca on 6.1, and mlx4 on 6.12 and, with no BTF, on 5.10.

use crate::counts::{ERRORS, INVALID_REQUEST, RESET, SIG_ALL};
use crate::harness::job::JOB;
use crate::harness::layouts::{discovery_flag, has_module_btf, truth_flag};
use crate::harness::prelude::*;

/// Most of a series is waiting, in which the card and the sampler still cost the host time.
macro_rules! quick {
    () => {
        "--stall-after 400ms --interval 100ms"
    };
}

/// Traffic that works, the fault, and once `watch` has had its chance, a scan.
macro_rules! fault {
    ($verdict:literal, $shape:literal, $inject:literal) => {
        Case {
            shape: $shape,
            script: concat!(
                "load post 40; settle\n",
                $inject,
                "\nawait_finding ",
                $verdict,
                "; scan ",
                quick!()
            ),
        }
    };
}

const CHAINS: Case = Case {
    shape: "qps=3 depth=300 signal_every=3",
    script: "
        index=0
        for length in 1 17 100; do
            load chain $length
            for round in {1..9}; do qp $index post 1; settle; done
            index=$((index + 1))
        done
    ",
};
const OVERFLOW: Case = Case {
    shape: "chain=20 signal_every=5",
    script: "card stall_qpn -1; load post 8; mend_card; settle",
};
const SHARED_CQ: Case = Case {
    shape: "qps=4 ud=1 shared_cq=1 receives=1 chain=3",
    script: r#"load post 45; settle; await 5 prints "$(load posted)" load received"#,
};
const STALL: Case = fault!(
    "no-completions",
    "",
    "card stall_qpn $(load qpn); load post 5"
);
/// On mthca such requests bear no mark.
const STALL_OF_SIG_ALL: Case = fault!(
    "no-completions",
    "sig_all=1 signal_every=0",
    "card stall_qpn $(load qpn); load post 5"
);
const UNSIGNALED: Case = fault!("unsignaled-full", "", "load signal_every 0; load post 130");
const LOST_INTERRUPT: Case = fault!("missed-interrupt", "", "card drop_irq 1; load post 3");
const LOST_EVENT: Case = fault!("missed-interrupt", "", "card drop_events 1; load post 3");
const STUCK_POLLER: Case = fault!(
    "not-polled",
    "poll_ctx=1",
    "load hang 1; load post 1; settle; load post 5"
);
const RETRIES_EXCEEDED: Case = fault!("qp-error", "", "card fail_qpn $(load qpn); load post 3");
const STUCK_DRAIN: Case = fault!("drain-stuck", "", "card hold_flush 1; load drain 1");
const ASYNC_ERROR: Case = Case {
    shape: "",
    script: "card break_qpn $(load qpn); await_finding qp-error",
};
/// IPoIB's datagram QP stops completing, and its ring fills. Its number is in ib0's address.
const IPOIB_STALL: Case = Case {
    shape: "",
    script: concat!(
        r#"
        broadcast 100; nap 0.3
        IFS=: read -r _ high middle low _ </sys/class/net/ib0/address
        echo $((0x$high$middle$low)) >ib0.qpn
        card stall_qpn "$(<ib0.qpn)"
        broadcast 200
        await_finding no-completions
        scan "#,
        quick!()
    ),
};
/// Both drivers answer an error of the firmware's with a reset, and make the device anew.
const FIRMWARE_ERROR: Case = Case {
    shape: "",
    script: "
        card syndrome 1
        await_finding device-fatal 15
        await 15 prints 0 card syndrome
        await 15 holds /sys/class/net/ib0/operstate down
        await 15 eval 'load post 1 2>/dev/null'
        settle
    ",
};
const SERIES: Series = Series {
    watch_args: quick!(),
    cases: &[
        CHAINS,
        OVERFLOW,
        INVALID_REQUEST,
        SIG_ALL,
        SHARED_CQ,
        ERRORS,
        RESET,
        STALL,
        STALL_OF_SIG_ALL,
        UNSIGNALED,
        LOST_INTERRUPT,
        LOST_EVENT,
        STUCK_POLLER,
        RETRIES_EXCEEDED,
        STUCK_DRAIN,
        ASYNC_ERROR,
        IPOIB_STALL,
        FIRMWARE_ERROR,
    ],
};

struct Card {
    setup: Setup,
    device: &'static str,
    modules: &'static [&'static str],
    hooks: [&'static str; 2],
}

fn card(kernel: Kernel) -> Card {
    match kernel {
        Kernel::V6_1 => Card {
            setup: MTHCA,
            device: "mthca0",
            modules: &["ib_mthca"],
            hooks: ["mthca_arbel_post_send", "mthca_poll_cq"],
        },
        _ => Card {
            setup: MLX4,
            device: "mlx4_0",
            modules: &["mlx4_ib", "mlx4_core"],
            hooks: ["_mlx4_ib_post_send", "mlx4_ib_poll_cq"],
        },
    }
}

/// The firmware's error stays in the log, where any later scan would find it.
fn whole(kernel: Kernel) -> Run {
    SERIES.run_all_on(card(kernel).setup.then_reboot(), kernel)
}

fn run(kernel: Kernel, case: &Case) -> Run {
    SERIES.run_on(card(kernel).setup.then_reboot(), kernel, case)
}

/// Asserts that the case did to its last QP what it set out to, and that every count is true.
#[track_caller]
fn assert_counted(kernel: Kernel, case: &Case, last_qp: Value) {
    let run = run(kernel, case);
    let (watch, counts) = (run.report("watch"), run.load_counts());
    assert_has!(counts.last().expect("a QP"), last_qp);
    for truth in counts {
        // The last case resets the adapter, and the first numbers are given out again.
        let queue = watch.queue(json!({"lqpn": truth["lqpn"], "generation": 0}));
        assert_has!(queue, {"send": truth["send"], "recv": truth["recv"]});
    }
}

/// Asserts that `watch` and a later `scan` each give this verdict on the load's QP and no other.
#[track_caller]
fn assert_found(kernel: Kernel, case: &Case, verdict: &str, evidence: Value) {
    let run = run(kernel, case);
    for command in ["watch", "scan"] {
        assert_has!(run.report(command).only_finding(), {
            "verdict": verdict, "device": card(kernel).device, "lqpn": run.load_qpn(0),
        });
    }
    assert_has!(run.report("scan").only_finding(), {"evidence": evidence});
}

/// What needs no probe: discovery, and on mlx4 a process's queues.
fn sampled(kernel: Kernel) -> Run {
    let benchmarks = r#"
        start_pair 18501 ib_write_bw -F -s 64 -D 1000
        start_pair 18502 ibv_rc_pingpong -n 1000000000
        record healthy qptrace watch --json --attach none "${quick[@]}" --duration 600ms
        card stall_qpn "$(cat ib*.qpn | paste -sd,)"
        record benchmarks qptrace scan --json "${quick[@]}"
        kill -KILL $(jobs -p | grep -vx $job_pid)
        card stall_qpn 0
    "#;
    let misbehaviour = r#"
        tell_job run 300
        tell_job run 1000 1
        record overwritten qptrace scan --json "${quick[@]}" --pid $job_pid
        card stall_qpn "${job_qpns[0]}"
        tell_job post 5
        record stalled qptrace scan --json "${quick[@]}" --pid $job_pid
        card stall_qpn 0
        kill -STOP $job_pid
        record stopped qptrace scan --json "${quick[@]}" --pid $job_pid
        kill -CONT $job_pid
        tell_job take 5
        tell_job post-unsignaled 1000
        echo "$REPLY" >accepted
        card fail_qpn "${job_qpns[1]}"
        tell_job post 1 1
        record broken qptrace scan --json "${quick[@]}" --pid $job_pid
    "#;
    let (flag, job) = (discovery_flag(kernel), &*JOB);
    let middle = match kernel {
        Kernel::V6_1 => "look found".to_owned(),
        Kernel::V5_10 => format!("start_job; look found; {misbehaviour}"),
        _ => format!("start_job; look found; {benchmarks} {misbehaviour}"),
    };
    let truth = if kernel == Kernel::V5_10 {
        String::new()
    } else {
        truth_flag(kernel)
    };
    let script = format!(
        r#"
        {job}; quick=(--stall-after 200ms --interval 25ms)
        look() {{ record "$1" qptrace check --json --attach none {flag}; }}
        {middle}
        record truth qptrace check --json --attach none {truth}
        start_load
        card drop_irq 1; load post 3
        scan {flag} "${{quick[@]}}" --lqpn "$(load qpn)"
    "#
    );
    card(kernel).setup.run(kernel, &script)
}

fn layout(run: &Run, name: &str, module: &str) -> Value {
    let mut lines = run.json_lines(&format!("{name}.out")).into_iter();
    let line = lines.find(|line| line["type"] == "layout" && line["module"] == module);
    line.expect("the module is loaded")
}

scenarios! {
    on [linux_6_1, linux_6_12, linux_5_10];

    fn chains_of_any_length_are_counted(kernel) {
        assert_counted(kernel, &CHAINS, json!({"send": {"posted": 900, "signaled": 300}}));
    }

    fn chain_that_overflows_the_ring_counts_its_accepted_half(kernel) {
        assert_counted(kernel, &OVERFLOW, json!({"einval": 0}));
        let truth = &run(kernel, &OVERFLOW).load_counts()[0];
        assert!(truth["enomem"].as_u64() > Some(1), "{truth}");
    }

    fn chain_with_an_invalid_request_counts_its_accepted_half(kernel) {
        assert_counted(kernel, &INVALID_REQUEST, json!({"send": {"posted": 30}, "einval": 5}));
    }

    fn sq_sig_all_signals_every_request(kernel) {
        assert_counted(kernel, &SIG_ALL, json!({"send": {"signaled": 100, "completed": 100}}));
    }

    fn shared_cq_is_split_by_qp_and_side(kernel) {
        assert_counted(kernel, &SHARED_CQ, json!({"recv": {"completed": 135}}));
    }

    fn error_completions_are_counted_on_their_own_side(kernel) {
        assert_counted(kernel, &ERRORS, json!({
            "send": {"completed": 18, "completion_errors": 8}, "recv": {"completion_errors": 49},
        }));
    }

    fn reset_loses_no_count(kernel) {
        assert_counted(kernel, &RESET, json!({"send": {"posted": 42, "completed": 42}}));
    }

    fn healthy_traffic_has_no_finding(kernel) {
        for case in [CHAINS, OVERFLOW, INVALID_REQUEST, SIG_ALL, SHARED_CQ, RESET] {
            run(kernel, &case).report("watch").assert_no_finding();
        }
    }

    fn the_drivers_own_hooks_fire_and_the_trace_replays(kernel) {
        let (run, card) = (whole(kernel), card(kernel));
        let watch = run.report("watch");
        for name in card.hooks {
            assert!(watch.hook(name)["hits"].as_u64() > Some(100), "{}", watch.hook(name));
        }
        run.assert_replays("watch");
    }

    fn stalled_qp_has_no_completions(kernel) {
        for case in [STALL, STALL_OF_SIG_ALL] {
            assert_found(kernel, &case, "no-completions", json!({
                "ring": {"head": 45, "tail": 40}, "signaled_outstanding": 5, "cq": {"waiting": 0},
            }));
        }
    }

    fn ring_full_of_unsignaled_requests_is_found(kernel) {
        assert_found(kernel, &UNSIGNALED, "unsignaled-full", json!({"signaled_outstanding": 0}));
    }

    fn lost_interrupt_and_lost_event_are_told_apart(kernel) {
        for (case, event_waiting) in [(LOST_INTERRUPT, true), (LOST_EVENT, false)] {
            assert_found(kernel, &case, "missed-interrupt", json!({
                "cq": {"waiting": 3, "armed": true, "eq": {"event_waiting": event_waiting}},
            }));
        }
    }

    fn stuck_poller_is_found(kernel) {
        assert_found(kernel, &STUCK_POLLER, "not-polled", json!({"cq": {"waiting": 5, "armed": false}}));
    }

    fn retries_exceeded_is_found(kernel) {
        assert_found(kernel, &RETRIES_EXCEEDED, "qp-error", json!({
            "error": {"status": 12, "side": "send", "cause_overwritten": false},
        }));
    }

    fn stuck_drain_is_found(kernel) {
        assert_found(kernel, &STUCK_DRAIN, "drain-stuck", json!({}));
    }

    fn asynchronous_qp_error_is_found(kernel) {
        let watch = run(kernel, &ASYNC_ERROR).report("watch");
        assert_has!(watch.only_finding(), {"verdict": "qp-error", "evidence": {"async_event": "QP_FATAL"}});
    }

    /// The history holds what a patch to the driver would otherwise have to log: the last polls,
    /// and the posts that followed them.
    fn ipoib_that_stops_completing_is_found_with_its_history(kernel) {
        let run = run(kernel, &IPOIB_STALL);
        let stall = json!({"verdict": "no-completions", "netdev": "ib0", "lqpn": run.number("ib0.qpn")});
        let scan = run.report("scan");
        assert_has!(scan.finding(stall.clone()), {"evidence": {"signaled_outstanding": 128}});
        let watch = whole(kernel).report("watch");
        let evidence = &watch.finding(stall)["evidence"];
        let steps = evidence["history"].as_array().expect("a history");
        let ends = |step: &Value| ["head", "tail"].map(|end| step[end].as_u64().expect("an index"));
        let [head, tail] = ends(&evidence["ring"]);
        assert_eq!(head - tail, 128);
        assert!(steps.iter().any(|step| ends(step) == [tail, tail]), "{steps:#?}");
        // It is frozen by the first sample that sees the stall, which may fall among those posts.
        let [last_head, last_tail] = steps.last().map(ends).expect("a step");
        assert!((tail + 1..head).contains(&last_head) && last_tail == tail, "{steps:#?}");
    }

    fn firmware_error_is_fatal_to_the_device(kernel) {
        run(kernel, &FIRMWARE_ERROR);
        let watch = whole(kernel).report("watch");
        assert_has!(watch.finding(json!({"verdict": "device-fatal"})), {"device": card(kernel).device, "scope": "node"});
    }

    fn discovery_alone_reaches_the_event_queue(kernel) {
        let run = sampled(kernel);
        for module in card(kernel).modules {
            assert_has!(layout(&run, "found", module), {"layout": "discovery", "gaps": []});
        }
        assert_has!(run.report("scan").only_finding(), {
            "verdict": "missed-interrupt", "evidence": {"cq": {"eq": {"event_waiting": true}}},
        });
    }
}

scenarios! {
    on [linux_6_1, linux_6_12];

    fn every_offset_of_a_verdict_is_discovered_and_is_the_true_one(kernel) {
        let run = sampled(kernel);
        for module in card(kernel).modules {
            let truth = layout(&run, "truth", module);
            assert_eq!(truth["layout"], if has_module_btf(kernel) { "btf" } else { "file" });
            // Only the name of a request's completion function needs this one.
            let mut offsets = truth["offsets"].as_object().cloned().expect("offsets");
            offsets.remove("mlx4_ib_qp.sq.wrid");
            assert_eq!(layout(&run, "found", module)["offsets"], json!(offsets));
        }
    }
}

scenarios! {
    fn mlx4_benchmarks_are_quiet_until_they_stall(kernel) {
        let run = sampled(kernel);
        let (healthy, stalled) = (run.report("healthy"), run.report("benchmarks"));
        healthy.assert_healthy();
        for name in ["ib_write_bw", "ibv_rc_pingpong"] {
            let [lqpn, pid] = ["qpn", "pid"].map(|file| run.number(&format!("{name}.{file}")));
            let queue = healthy.queue(json!({"lqpn": lqpn, "pid": pid}));
            assert!(queue["ring"].is_object() && queue["state"] != "unobserved", "{queue:#}");
            assert_has!(stalled.finding(json!({"lqpn": lqpn, "pid": pid})), {"verdict": "no-completions"});
        }
    }
}

scenarios! {
    on [linux_6_12, linux_5_10];

    fn mlx4_user_qp_is_read_after_its_cq_has_forgotten_it(kernel) {
        let run = sampled(kernel);
        let (idle, lqpn) = (run.report("overwritten"), run.number("job0.qpn"));
        idle.assert_healthy();
        assert_has!(idle.queue(json!({"lqpn": lqpn})), {"ring": {"head": 300, "tail": 300}});
        assert_has!(run.report("stalled").only_finding(), {
            "verdict": "no-completions", "lqpn": lqpn, "pid": run.number("job.pid"),
            "evidence": {"ring": {"head": 305, "tail": 300}, "signaled_outstanding": 5},
        });
    }

    fn mlx4_job_that_misbehaves_is_found(kernel) {
        let run = sampled(kernel);
        assert_has!(run.report("stopped").only_finding(), {"verdict": "not-polled", "scope": "job"});
        let broken = run.report("broken");
        assert_has!(broken.finding(json!({"lqpn": run.number("job0.qpn")})), {
            "verdict": "unsignaled-full", "evidence": {"ring": {"capacity": run.number("accepted")}},
        });
        assert_has!(broken.finding(json!({"lqpn": run.number("job1.qpn")})), {
            "verdict": "qp-error", "evidence": {"error": {"status": 12}},
        });
    }
}
