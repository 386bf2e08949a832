//! A port's health, and who its node is on the fabric.

use crate::harness::layouts::use_true_layouts;
use crate::harness::prelude::*;

fn flap(kernel: Kernel) -> Run {
    MLX5.run(
        kernel,
        r#"
        record check qptrace check --attach none
        for name in ib0 mlx5_0/1 mlx5_0:1 mlx5_0/2; do
            record "${name/\//.}" qptrace scan --json --stall-after 100ms --device $name
        done
        start_load
        start_watch --attach none --stall-after 1s --interval 100ms
        card port_up 0; nap 0.5; card port_up 1; await_link ib0
        card stall_qpn "$(load qpn)"; load post 1
        await_finding no-completions
        stop_watch
    "#,
    )
}

scenarios! {
    fn a_port_has_its_rate_and_its_names(kernel) {
        let run = flap(kernel);
        assert!(run.text("check.out").contains("Port mlx5_0/1: ACTIVE, 200 Gb/s (4X HDR)."), "{}", run.text("check.out"));
        let port = &run.replay("watch.jsonl").summary["ports"][0];
        assert_has!(port, {"state": "ACTIVE", "width": 4, "lid": 1, "guid": "0x0002c90300000001", "outages": 1});
        let addresses = port["addresses"].as_array().expect("addresses");
        assert!(addresses.contains(&json!("192.0.2.1")) && addresses.contains(&json!("fe80::2:c903:0:1")), "{port}");
    }

    fn a_flap_is_shown_beside_the_stall_that_follows_it(kernel) {
        let watch = flap(kernel).report("watch");
        let lasted = watch.only_finding()["evidence"]["link"]["flap"]["lasted_ms"].as_u64();
        assert!(matches!(lasted, Some(400..=700)), "{lasted:?}");
    }

    fn a_device_may_be_named_by_its_interface_or_its_port(kernel) {
        let run = flap(kernel);
        for name in ["ib0", "mlx5_0.1", "mlx5_0:1"] {
            let scan = run.report(name);
            scan.assert_healthy();
            scan.queue(json!({"netdev": "ib0"}));
        }
        assert_ne!(run.status("mlx5_0.2"), 0);
        assert!(run.said("mlx5_0.2").contains("no RDMA device mlx5_0/2"));
    }

    fn pause_frames_are_read_on_an_ethernet_port(kernel) {
        // The card has no RoCE, and so no QP1 to discover the RDMA core's layout by.
        let run = ETHERNET.then_reboot().run(kernel, &(use_true_layouts(kernel) + "
            modprobe mlx5_ib; await 10 test -e /sys/class/infiniband/mlx5_0
            card no_credits 1; broadcast 3
            scan
        "));
        let scan = run.report("scan");
        let stall = scan.finding(json!({"netdev": "eth0"}));
        assert!(stall["evidence"]["counters"]["grew"]["rx_pause_ctrl_phy"].as_u64() > Some(0), "{stall}");
    }
}
