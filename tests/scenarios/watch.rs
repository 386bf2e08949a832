//! `watch` as a command: how it ends, what it selects, and what a person reads.

use crate::harness::prelude::*;

fn stalled_in_text(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        "
        start_load
        card stall_qpn -1
        record text qptrace watch --stall-after 500ms -o trace.jsonl -- \
            sh -c 'echo 5 >/sys/module/qpload/parameters/post; sleep 1.2'
        chmod a+r trace.jsonl
        record report as_nobody qptrace report trace.jsonl
    ",
    )
}

scenarios! {
    fn ends_with_its_command_and_keeps_stdout_for_json(kernel) {
        let run = MLX5.run(kernel, "record watch qptrace watch --json --attach none -- sh -c 'echo hello; exit 7'");
        let watch = run.report("watch");
        watch.assert_healthy();
        assert_has!(watch.summary, {"command_status": 7});
        assert!(run.text("watch.err").contains("hello"));
    }

    fn ends_on_sigint_with_a_summary(kernel) {
        let watch = MLX5.run(kernel, "start_watch --attach none; stop_watch INT").report("watch");
        watch.assert_healthy();
        assert_has!(watch.summary, {"command_status": null});
    }

    fn lqpn_selects_one_queue(kernel) {
        let run = MLX5.run(kernel, r#"
            start_load qps=2
            card stall_qpn "$(qp 0 qpn)"
            start_watch --stall-after 500ms --device mlx5_0 --lqpn "$(printf 0x%x "$(qp 1 qpn)")"
            load post 5
            nap 1.2
            stop_watch
        "#);
        let watch = run.report("watch");
        watch.assert_healthy();
        assert_has!(watch.queue(json!({})), {"lqpn": run.load_qpn(1), "send": {"completed": 5}});
    }

    fn attach_none_finds_a_stall_by_sampling_alone(kernel) {
        let run = MLX5.run(kernel, "
            start_load
            start_watch --attach none --stall-after 500ms
            cat /sys/kernel/debug/kprobes/list >kprobes
            card stall_qpn -1
            load post 5
            await_finding no-completions
            stop_watch
        ");
        assert_eq!(run.text("kprobes"), "");
        let watch = run.report("watch");
        assert_has!(watch.only_finding(), {"lqpn": run.load_qpn(0), "age_is_lower_bound": false});
        assert_has!(watch.queue(json!({"lqpn": run.load_qpn(0)})), {"send": {"posted": 5, "signaled": null}});
    }

    fn text_names_the_queue_and_the_fault(kernel) {
        let run = stalled_in_text(kernel);
        let text = run.text("text.out");
        for words in [&format!("lqpn {}", run.load_qpn(0)), "mlx5_0/1", "qpload", "no completions"] {
            assert!(text.contains(words), "no {words:?} in:\n{text}");
        }
        assert_eq!(run.status("text"), 1);
    }

    fn report_needs_no_root(kernel) {
        let run = stalled_in_text(kernel);
        assert!(run.text("report.out").contains("no completions"), "{}", run.said("report"));
        assert_eq!(run.status("report"), 1);
    }
}
