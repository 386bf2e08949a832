//! Status 0 is a claim that everything was seen.

use crate::harness::job::JOB;
use crate::harness::prelude::*;

fn paused(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        r#"
        pause() { kill -STOP $watch_pid; nap "$1"; kill -CONT $watch_pid; }
        start_load
        start_watch --attach none
        pause 25; nap 1
        stop_watch
        for suffix in out status; do mv watch.$suffix idle.$suffix; done

        start_watch --attach none
        card stall_qpn "$(load qpn)"; load post 3
        for _ in 1 2 3; do nap 0.6; pause 1.5; done
        stop_watch
    "#,
    )
}

fn renamed(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        r#"
        start_load
        start_watch --attach none --device mlx5_0 --stall-after 500ms
        rdma dev set mlx5_0 name hca7
        nap 0.3
        card stall_qpn "$(load qpn)"; load post 3
        await_finding no-completions || true
        stop_watch
        rdma dev set hca7 name mlx5_0
        mend_card; settle
        record mistyped qptrace check --attach none --device ib1
        record absent qptrace watch --attach none --duration 300ms --device mlx5_0 --device mlx5_1
    "#,
    )
}

scenarios! {
    fn a_watch_that_was_stopped_says_so(kernel) {
        let idle = paused(kernel).report("idle");
        idle.assert_no_finding();
        let unobserved = idle.summary["coverage"]["unobserved_ms"].as_u64().expect("a time");
        assert!((24_500..26_000).contains(&unobserved), "{unobserved}");
        assert_eq!(idle.status, 3);
    }

    fn gaps_do_not_hide_a_stall(kernel) {
        let run = paused(kernel);
        assert_has!(run.report("watch").only_finding(), {"verdict": "no-completions", "lqpn": run.load_qpn(0)});
        run.assert_replays("watch");
    }

    fn a_device_is_followed_through_a_rename(kernel) {
        let run = renamed(kernel);
        let watch = run.report("watch");
        assert_has!(watch.only_finding(), {"verdict": "no-completions", "device": "hca7", "generation": 0});
        assert_eq!(watch.queues(json!({"state": "closed"})), [&Value::Null; 0]);
        run.assert_replays("watch");
    }

    fn a_mistyped_device_is_named_beside_those_that_there_are(kernel) {
        let run = renamed(kernel);
        for (name, device) in [("mistyped", "ib1"), ("absent", "mlx5_1")] {
            let said = run.text(&format!("{name}.out"));
            assert!(said.contains(&format!("no RDMA device {device} (it has mlx5_0)")), "{said}");
            assert!(!said.contains("load its driver"), "{said}");
            assert_eq!(run.status(name), 3);
        }
    }
}

scenarios! {
    on [linux_5_10, linux_6_12];

    fn a_firmware_syndrome_is_found_though_the_heartbeat_goes_on(kernel) {
        let run = MLX5.run(kernel, "
            card syndrome 16; nap 6
            scan --fail-on node --stall-after 200ms
            card syndrome 0; nap 6
            record mended qptrace scan --json --stall-after 200ms
        ");
        let scan = run.report("scan");
        assert_has!(scan.only_finding(), {"verdict": "device-fatal", "evidence": {"firmware_syndrome": 16}});
        assert_eq!(scan.status, 1);
        run.report("mended").assert_healthy();
    }

    fn a_job_that_fails_and_exits_between_two_samples_is_not_cleared(kernel) {
        let run = MLX5.run(kernel, &format!(r#"{}
            fail() {{
                await 10 test -s numbers; read -r qpn _ <numbers
                card fail_qpn "$qpn"; nap 2.5; echo run 1
            }}
            record seen qptrace watch --json --attach none --interval 2s -- sh -c "$JOB >numbers" < <(fail)
            record unseen qptrace watch --json --interval 10s -- sh -c "$JOB </dev/null; exit 1"
        "#, *JOB));
        let error = json!({"error": {"name": "RETRY_EXC_ERR"}});
        assert_has!(run.report("seen").only_finding(), {"verdict": "qp-error", "owner": "vm-job", "evidence": error});
        assert_eq!(run.report("unseen").status, 3);
    }

    fn a_device_in_another_namespace_keeps_its_card_and_its_port(kernel) {
        let run = MLX5.then_reboot().run(kernel, r#"
            rdma system set netns exclusive
            ip netns add pod
            rdma dev set mlx5_0 netns pod
            ip netns exec pod rdma dev show mlx5_0
            await 20 test ! -e /sys/class/infiniband/mlx5_0
            card syndrome 8; nap 6
            scan
        "#);
        let scan = run.report("scan");
        assert_has!(scan.summary["adapters"][0], {"device": "mlx5_0", "pci_address": "0000:00:03.0"});
        assert_has!(scan.only_finding(), {"verdict": "device-fatal", "device": "mlx5_0"});
    }
}
