//! Under `-v`, a probe says why it has lost a call.

use crate::harness::prelude::*;

// The oldest verifier must take the logging too.
scenarios! {
    on [linux_5_10, linux_6_12];

    fn a_verbose_probe_says_once_why_it_lost_requests(kernel) {
        let run = MLX5.run(kernel, r#"
            start_load depth=512 chain=130 signal_every=130
            start_watch -v
            load post 3; settle
            nap 1
            stop_watch
        "#);
        assert_has!(run.report("watch").summary, {"coverage": {"lost_events": 3}});
        let log = run.text("watch.err");
        let losses: Vec<_> = log.lines().filter(|line| line.contains("a probe lost")).collect();
        assert_eq!(losses, ["qptrace: a probe lost requests: one post had more than 128 of them"], "{log}");
        assert!(!log.contains("cannot say why"), "{log}");
    }
}
