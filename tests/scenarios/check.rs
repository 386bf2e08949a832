//! What keeps qptrace from observing gets one clear message with the way out, and status 3.

use crate::harness::prelude::*;

fn with_a_card(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        "
        record check qptrace check
        record nobody-check as_nobody qptrace check
        record nobody-watch as_nobody qptrace watch --duration 1s
        record nobody-scan as_nobody qptrace scan
    ",
    )
}

fn without_a_card(kernel: Kernel) -> Run {
    FRESH_BOOT.run(
        kernel,
        "
        record check qptrace check
        record scan qptrace scan --stall-after 200ms
        record watch qptrace watch --attach none --duration 200ms
        mount -t securityfs - /sys/kernel/security
        mode=/sys/kernel/security/lockdown
        if grep -q confidentiality $mode; then echo confidentiality >$mode; fi
        record lockdown qptrace check
    ",
    )
}

#[track_caller]
fn assert_refusal(run: &Run, name: &str, words: &[&str]) {
    let said = run.said(name);
    assert_eq!(run.status(name), 3, "{name} said: {said}");
    for word in words {
        assert!(
            said.to_lowercase().contains(word),
            "{name} does not say {word:?}: {said}"
        );
    }
}

scenarios! {
    fn healthy_node_passes(kernel) {
        let run = with_a_card(kernel);
        assert_eq!(run.status("check"), 0, "{}", run.said("check"));
        assert!(run.said("check").contains("mlx5_0"), "{}", run.said("check"));
    }

    fn user_who_is_not_root_is_told_to_use_sudo(kernel) {
        for name in ["nobody-check", "nobody-watch", "nobody-scan"] {
            assert_refusal(&with_a_card(kernel), name, &["root", "sudo"]);
        }
    }

    fn node_with_no_device_is_not_called_healthy(kernel) {
        for name in ["check", "scan", "watch"] {
            assert_refusal(&without_a_card(kernel), name, &["no rdma device"]);
        }
    }

    fn lockdown_is_named(kernel) {
        assert_refusal(&without_a_card(kernel), "lockdown", &["lockdown"]);
    }

    /// Disarmed kprobes attach without complaint, and then never fire.
    fn disarmed_kprobes_are_named_and_rings_are_still_read(kernel) {
        let run = MLX5.run(kernel, r#"
            start_load
            card stall_qpn "$(load qpn)"
            load post 5
            echo 0 >/sys/kernel/debug/kprobes/enabled
            record check qptrace check
            record watch qptrace watch --json --stall-after 300ms --duration 1s
            echo 1 >/sys/kernel/debug/kprobes/enabled
        "#);
        assert!(run.said("check").contains("kprobes/enabled"), "{}", run.said("check"));
        assert_has!(run.report("watch").only_finding(), {"verdict": "no-completions"});
    }

    fn missing_hooks_do_not_stop_the_others(kernel) {
        let run = MLX5.then_replug().run(kernel, "
            rmmod ib_ipoib
            start_load
            start_watch
            load post 9; settle
            stop_watch
        ");
        let watch = run.report("watch");
        watch.assert_healthy();
        assert_has!(watch.hook("mlx5_ib_post_send"), {"status": "attached", "hits": 9});
    }
}
