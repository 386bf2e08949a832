//! Kprobes and fentry give the same results: two watches, one with each, see the same traffic.

use crate::harness::prelude::*;

fn assert_both_kinds_agree(kernel: Kernel, arguments: &str) {
    let script = r#"
        start_load qps=2 shared_cq=1 receives=1 chain=20 signal_every=5
        record kprobe qptrace watch --json --attach kprobe --ready-file first $arguments -- \
            bash -c 'until [[ -e over ]]; do sleep 0.5; done' &
        first=$!
        await 30 test -e first
        start_watch --attach fentry $arguments
        qp 0 post 2; settle
        card stall_qpn "$(load qpn)"; qp 0 post 6; mend_card; settle
        load select 1; card fail_qpn "$(load qpn)"; load post 1; load select -1
        await_finding qp-error
        broadcast 100
        nap 1
        stop_watch
        touch over
        wait $first
    "#;
    let run = ENHANCED.run(kernel, &format!("arguments='{arguments}'\n{script}"));
    let (kprobe, fentry) = (run.report("kprobe"), run.report("watch"));
    for hook in ["mlx5_ib_post_send", "mlx5_ib_poll_cq", "mlx5i_sq_xmit"] {
        assert_has!(fentry.hook(hook), {"probe": "fentry"});
        assert_has!(kprobe.hook(hook), {"probe": "kprobe", "hits": fentry.hook(hook)["hits"]});
    }
    let truths = run.load_counts();
    assert_has!(truths[0], {"send": {"post_errors": 2}});
    for truth in truths {
        let [first, second] =
            [&kprobe, &fentry].map(|run| run.queue(json!({"lqpn": truth["lqpn"]})));
        assert_has!(first, {"send": truth["send"], "recv": truth["recv"]});
        for part in ["send", "recv", "ring"] {
            assert_eq!(first[part], second[part]);
        }
    }
    for watch in [&kprobe, &fentry] {
        let queues = watch.queues(json!({"netdev": "ib0", "lqpn": null}));
        let packets = queues
            .iter()
            .filter_map(|queue| queue["send"]["completed"].as_u64());
        assert_eq!(packets.sum::<u64>(), 100);
        assert_has!(watch.only_finding(), {"verdict": "qp-error", "lqpn": run.load_qpn(1)});
    }
}

scenarios! {
    fn both_kinds_of_return_probe_count_errors_alike(kernel) {
        assert_both_kinds_agree(kernel, "--exact-errors");
    }
}

// Before 6.2 a probe reads memory through a helper.
scenarios! {
    on [linux_6_1, linux_6_12];

    fn both_kinds_of_probe_count_alike(kernel) {
        assert_both_kinds_agree(kernel, "");
    }
}
