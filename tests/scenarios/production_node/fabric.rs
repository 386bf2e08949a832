//! Connections between InfiniBand ports over a wire: their retries, their links, and ends that differ.

use super::{LOOK, assert_drains_nobody, assert_fails_with, assert_passes, port};
use crate::harness::prelude::*;

/// Nobody on the wire has LID 2, which the load talks to by default.
const RETRIES: &str = r#"
    start_load device=mlx5_1 port=2 timeout=16 retry_count=3 signal_every=0
    mark posted; load post 3
    await 5 prints 3 load completed; mark timed_out
    counter mlx5_1/2 local_ack_timeout_err >timeouts.count
    counter mlx5_1/1 local_ack_timeout_err >other_port.count
    look exhausted
    stop_load

    starve() { start_load peers=0 receives=1 depth=8 rnr_timer=26 "$@"; load leak 1; load post 8; settle; }
    starve rnr_retry_count=3
    mark refused; load post 1; settle; mark gave_up
    counter mlx5_0/1 rnr_nak_retry_err >rnr_naks.count
    look not_ready
    stop_load

    starve rnr_retry_count=7
    load post 2
    for looks_sent in 0 1; do
        card rnr_looks_sent $looks_sent; nap 0.1
        rdma -j resource show qp link mlx5_0/1 lqpn "$(load qpn)" >context.$looks_sent
    done
    record endless qptrace scan --json --device mlx5_0/1
    stop_load
"#;

const LINKS: &str = r#"
    pingpong() { connect_ends "$1" - 127.0.0.1 ibv_rc_pingpong "-n 5 -c -d mlx5_0 $2" "-n 5 -c -d mlx5_1 $3"; }
    on_card 1/1 drop_every 5; pingpong lossy
    on_card 1/1 retransmissions >retransmissions.count
    mend_card
    on_card 0/1 drop_sent 1; pingpong unanswered; pingpong other_port '-i 2'
    mend_card
    pingpong mtu '-m 1024' '-m 2048'
    on_card 1/1 pkeys 8001; pingpong pkey; on_card 1/1 pkeys ffff

    await_link ib2
    on_card 1/2 port_up 0
    look second_port
"#;

fn wired(kernel: Kernel) -> Run {
    let setup = WIRED.then_replug();
    setup.run(kernel, &format!("{LOOK}{RETRIES}{LINKS}"))
}

scenarios! {
    /// Four tries of 268 ms each.
    fn unsignaled_requests_run_out_of_retries_by_the_qps_own_timeout(kernel) {
        let run = wired(kernel);
        let seconds = run.seconds_between("posted", "timed_out");
        assert!((1.07..1.25).contains(&seconds), "{seconds}");
        assert_eq!([run.number("timeouts.count"), run.number("other_port.count")], [4, 0]);
        let scan = run.report("exhausted");
        assert_has!(scan.only_finding(), {
            "verdict": "qp-error", "device": "mlx5_1", "port": 2, "evidence": {"error": {"name": "RETRY_EXC_ERR"}},
        });
        assert_drains_nobody(&scan);
    }

    /// Three pauses of 82 ms each.
    fn a_refused_send_runs_out_of_rnr_retries(kernel) {
        let run = wired(kernel);
        let seconds = run.seconds_between("refused", "gave_up");
        assert!((0.24..0.35).contains(&seconds), "{seconds}");
        assert_eq!(run.number("rnr_naks.count"), 4);
        let scan = run.report("not_ready");
        assert_has!(scan.only_finding(), {"verdict": "qp-error", "evidence": {"error": {"name": "RNR_RETRY_EXC_ERR"}}});
        assert_drains_nobody(&scan);
    }

    fn a_send_that_is_refused_for_ever_shows_in_its_context_in_either_way(kernel) {
        let run = wired(kernel);
        let next_psn = |file| run.json_lines(file)[0][0]["sq-psn"].clone();
        assert_eq!([next_psn("context.0"), next_psn("context.1")], [8, 10]);
        let scan = run.report("endless");
        assert_has!(scan.finding(json!({"verdict": "peer-not-ready"})), {"owner": "qpload"});
        assert_drains_nobody(&scan);
    }

    fn a_lossy_link_is_mended_by_retries_and_a_silent_one_is_not(kernel) {
        let run = wired(kernel);
        assert_passes(&run, "lossy");
        assert!(run.number("retransmissions.count") > 0);
        assert_fails_with(&run, "unanswered", "transport retry counter exceeded");
        assert_passes(&run, "other_port");
    }

    fn ends_that_differ_in_mtu_or_p_key_fail(kernel) {
        let run = wired(kernel);
        assert_fails_with(&run, "mtu", "remote invalid request");
        assert_fails_with(&run, "pkey", "transport retry counter exceeded");
    }

    fn a_cards_second_port_is_named_when_its_cable_is_pulled(kernel) {
        let scan = wired(kernel).report("second_port");
        assert_has!(scan.only_finding(), {"verdict": "port-down", "device": "mlx5_1", "port": 2, "scope": "node"});
        assert_has!(port(&scan, "mlx5_1", 1), {"state": "ACTIVE", "lid": 515});
        assert_has!(scan.queue(json!({"netdev": "ib3"})), {"device": "mlx5_1", "port": 2});
    }
}
