//! The rig does what the other scenarios take for granted. No qptrace runs here.

use crate::harness::prelude::*;

scenarios! {
    on [linux_5_10, linux_6_1, linux_6_12];

    fn load_and_card_agree_on_what_was_sent(kernel) {
        let run = MLX5.run(kernel, r#"
            start_load qps=200 shared_cq=1 chain=5 signal_every=5
            before=$(card wqes)
            load post 3
            settle
            echo $(($(card wqes) - before)) >executed
        "#);
        assert_eq!(run.number("executed"), 200 * 15);
        for counts in run.load_counts() {
            assert_has!(counts, {"send": {"posted": 15, "signaled": 3, "completed": 3}});
        }
    }
}

scenarios! {
    fn waiting_for_a_message_ends_only_its_own_reader(kernel) {
        let run = MLX5.run(kernel, r#"
            sleep 1000 &
            job=$!
            echo awaited >/dev/kmsg
            await_log awaited 10
            nap 0.2
            record job kill -0 $job
            record reader grep -qsx dmesg /proc/[0-9]*/comm
        "#);
        assert_eq!([run.status("job"), run.status("reader")], [0, 1]);
    }

    fn a_scenario_inherits_no_process_and_no_kernel_message(kernel) {
        let run = MLX5.run(kernel, r#"
            echo stale >/dev/kmsg
            (sleep 1000 &)
            record before is_alone
            tidy_up
            record after is_alone
            begin_scenario
            echo fresh >/dev/kmsg
        "#);
        assert_eq!([run.status("before"), run.status("after")], [1, 0]);
        let log = run.text("kernel.log");
        assert!(log.contains("fresh") && !log.contains("stale"), "{log}");
    }
}
