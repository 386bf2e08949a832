//! The latencies that `--latency` measures are the delays that the card was told to make.

use crate::harness::prelude::*;

const MS: u64 = 1_000_000;
/// An idle card looks for work every 2 ms, and the load takes a completion within the rest. One that
/// delays looks more often, which leaves that time for whatever else the guest runs meanwhile.
const SLACK: u64 = 3 * MS;

/// Each QP has its turn alone. No pass comes in between, as all CPUs advance the guest's one clock.
fn delays(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        r#"
        start_load qps=5 depth=8
        start_watch --latency --attach kprobe --interval 30s --stall-after 60s
        for index in 0 1; do
            card delay_us $((3000 + 6000 * index))
            qp $index pump 16; nap 1.6; qp $index pump 0; settle
        done
        card delay_us 0

        card stall_qpn -1; mark stall.start; qp 2 post 100; nap 0.3; card stall_qpn 0; settle; mark stall
        qp 2 pump 4; nap 0.6; qp 2 pump 0; settle

        load select 3; card fail_qpn "$(load qpn)"; load post 1; load select -1; settle
        load signal_every 0; qp 4 post 3
        nap 0.5
        stop_watch
    "#,
    )
}

fn latency(run: &Run, index: usize) -> Value {
    let watch = run.report("watch");
    watch.queue(json!({"lqpn": run.load_qpn(index)}))["latency"].clone()
}

fn member(latency: &Value, name: &str) -> u64 {
    let number = latency[name].as_u64();
    number.unwrap_or_else(|| panic!("no {name} in {latency}"))
}

scenarios! {
    fn latencies_match_the_cards_delays(kernel) {
        let run = delays(kernel);
        for (index, delay) in [3 * MS, 9 * MS].into_iter().enumerate() {
            let latency = latency(&run, index);
            assert!(member(&latency, "samples") >= 3, "{latency}");
            for name in ["p50_ns", "p99_ns", "max_ns"] {
                assert!((delay..delay + SLACK).contains(&member(&latency, name)), "{name} in {latency}");
            }
        }
        run.assert_replays("watch");
    }

    /// Its ring is full meanwhile, and the refused posts must not end the timing.
    fn one_slow_request_shows_in_the_maximum_and_not_in_the_median(kernel) {
        let run = delays(kernel);
        let (latency, longest) = (latency(&run, 2), (run.duration("stall") * 1e9) as u64);
        assert!((300 * MS..longest).contains(&member(&latency, "max_ns")), "{latency}");
        assert!(member(&latency, "p50_ns") < SLACK, "{latency}");
    }

    fn failed_and_unsignaled_requests_have_no_latency(kernel) {
        let run = delays(kernel);
        assert_eq!([3, 4].map(|index| latency(&run, index)), [Value::Null, Value::Null]);
    }
}
