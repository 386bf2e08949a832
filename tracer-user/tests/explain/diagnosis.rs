//! What came first, what followed, and who is not to blame.

use serde_json::json;

use crate::{event, explain, first, kinds, run, text};

const ENHANCED_IPOIB_HANG: &str = "\
[ 8000.000000] LNet: 900:0:(o2iblnd_cb.c:3400:kiblnd_check_conns()) Timed out tx for 192.0.2.40@o2ib: 1 seconds
[ 8000.000010] LNet: 900:0:(o2iblnd_cb.c:3400:kiblnd_check_conns()) Skipped 11 previous similar messages
[ 8040.000000] NETDEV WATCHDOG: ib1 (mlx5_core): transmit queue 6 timed out
[ 8040.000010] WARNING: CPU: 3 PID: 0 at net/sched/sch_generic.c:480 dev_watchdog+0x200/0x210
[ 8040.000020] ---[ end trace 0000000000000000 ]---
[ 8040.000030] ib1: transmit timeout: latency 12000 msecs
[ 8040.000040] ib1: queue stopped 0, tx_head 0, tx_tail 0, global_tx_head 0, global_tx_tail 0
[ 8075.000000] mlx5_core 0000:4b:00.0 ib1: RX timeout on channel: 0, ICOSQ: 0x310, RQ: 0x311, CQ: 0x70
[ 8075.000010] mlx5_core 0000:4b:00.0 ib1: EQ 0x9: Cons = 0x5120, irqn = 0x88
";

#[test]
fn lustre_is_the_victim_of_an_adapter_that_complains_later() {
    let explanation = explain(ENHANCED_IPOIB_HANG);
    assert_eq!(
        kinds(&explanation),
        [
            "lustre-o2ib-timeout",
            "netdev-watchdog",
            "ipoib-tx-timeout",
            "mlx5-rx-timeout"
        ]
    );
    assert_eq!(first(&explanation)["line"], 3);
    assert_eq!(first(&explanation)["onset_uptime_s"], 8028.00003);
    assert_eq!(explanation["diagnosis"]["adapter_role"], "cause");
    assert_eq!(event(&explanation, "lustre-o2ib-timeout")["count"], 12);
    let text = text(ENHANCED_IPOIB_HANG);
    for phrase in [
        "queue 6 timed out in enhanced mode",
        "counters mean nothing",
        "Lustre is a victim",
        "Reopening ib1 failed too (line 8)",
        "No lost interrupt was recovered",
        "read-only:",
        "disruptive:",
    ] {
        assert!(text.contains(phrase), "{phrase}: {text}");
    }
}

#[test]
fn lustre_s_transport_comes_before_its_requests() {
    let explanation = explain(
        "[ 10.000000] LustreError: 5:0:(events.c:450:server_bulk_callback()) event type 5, status -103, desc 00000000aabbccdd
[ 10.500000] LNetError: 6:0:(o2iblnd_cb.c:1080:kiblnd_init_rdma()) RDMA has too many fragments for peer 192.0.2.40@o2ib (256)",
    );
    assert_eq!(first(&explanation)["kind"], "lustre-o2ib-error");
}

#[test]
fn a_recovered_interrupt_takes_the_blame_off_the_adapter() {
    let log = format!(
        "{ENHANCED_IPOIB_HANG}[ 8075.000020] mlx5_core 0000:4b:00.0 ib1: Recovered 2 eqes on EQ 0x9\n"
    );
    assert_eq!(explain(&log)["diagnosis"]["adapter_role"], "unknown");
    assert!(!text(&log).contains("No lost interrupt"));
}

#[test]
fn a_stuck_cpu_is_the_cause_only_if_it_began_first() {
    let log = |stuck_s| {
        format!(
            "[ 500.000000] mlx5_core 0000:4b:00.1 ens3f1: NETDEV WATCHDOG: CPU: 1: transmit queue 0 timed out 15000 ms\n\
             [ 520.000000] watchdog: BUG: soft lockup - CPU#5 stuck for {stuck_s}s! [solver:81]\n"
        )
    };
    let (earlier, later) = (explain(log(48)), explain(log(22)));
    assert_eq!(
        [
            &first(&earlier)["kind"],
            &earlier["diagnosis"]["adapter_role"]
        ],
        ["soft-lockup", "victim"]
    );
    assert_eq!(first(&later)["kind"], "netdev-watchdog");
}

#[test]
fn a_message_quoted_in_prose_supports_little() {
    let explanation = explain(
        "Every second we get \"NETDEV WATCHDOG: ib4: transmit timed out\", or else \"post_send failed\".",
    );
    assert_eq!(kinds(&explanation), ["netdev-watchdog"]);
    assert_eq!(first(&explanation)["facts"], json!({"netdev": "ib4"}));
    assert_eq!(
        [
            &explanation["diagnosis"]["adapter_role"],
            &explanation["diagnosis"]["confidence"]
        ],
        ["unknown", "possible"]
    );
}

#[test]
fn the_kdump_kernel_is_not_a_second_failure() {
    let text = text(
        "[ 900.000000] BUG: kernel NULL pointer dereference, address: 0000000000000018
[ 900.000001] RIP: 0010:t4_sge_intr_msix+0x20/0x60 [cxgb4]
[ 900.000002] Call Trace:
[ 900.000003]  <IRQ>
[   0.000000] Linux version 6.1.0 (gcc)
[   0.000000] Command line: ro nr_cpus=1 elfcorehdr=0x7f000000
[  70.000000] mlx5_core 0000:4b:00.0: wait_func:1180:(pid 31): ENABLE_HCA(0x104) timeout. Will cause a leak of a command resource
",
    );
    assert!(text.starts_with("RDMA incident: NULL pointer dereference at address 0x18 in t4_sge_intr_msix (cxgb4), in interrupt context."), "{text}");
    assert!(
        text.contains("From line 5 on, the log is the kdump kernel booting"),
        "{text}"
    );
}

#[test]
fn unknown_nmis_before_a_failed_probe_suggest_pcie() {
    let explanation = explain(
        "Uhhuh. NMI received for unknown reason 2c on CPU 4.
mlx4_core 0000:83:00.0: Failed to obtain HW semaphore, aborting
mlx4_core 0000:83:00.0: probe with driver mlx4_core failed with error -11",
    );
    assert_eq!(first(&explanation)["kind"], "unknown-nmi");
    assert_eq!(
        explanation["diagnosis"]["summary"],
        "mlx4_core's probe of 0000:83:00.0 failed with -11 (EAGAIN) on the reset semaphore, after unknown NMIs (reason 2c), which suggest a PCIe or other hardware error."
    );
}

#[test]
fn enomem_from_a_post_is_a_full_queue() {
    let text = text(
        "mlx5_3:mlx5_ib_post_send:4000:(pid 12):\nnvme nvme8: nvme_rdma_post_send failed with error code -12\n",
    );
    assert!(
        text.contains("the send queue of nvme8 on mlx5_3 was full")
            && text.contains("does not mean that memory ran out"),
        "{text}"
    );
}

#[test]
fn a_healthy_adapter_is_not_blamed_for_its_neighbours() {
    let boot = "[ 9.000000] mlx5_core 0000:4b:00.0: firmware version: 20.39.1002\n[ 9.100000] mlx5_core 0000:4b:00.0 ens3f0: Link up\n";
    for trouble in [
        "",
        "[ 90.000000] NETDEV WATCHDOG: eno1 (tg3): transmit queue 0 timed out\n[ 95.000000] nfs: server filer not responding, still trying\n",
        "[ 90.000000] DMAR: [DMA Read] Request device [00:02.0] fault addr 1000 [fault reason 06] PTE Read access is not set\n",
        "[ 90.000000] WARNING: CPU: 1 PID: 5 at fs/inode.c:300 drop_nlink+0x30/0x40\n[ 90.000001] Modules linked in: mlx5_ib mlx5_core\n",
    ] {
        let output = run(&["--json"], format!("{boot}{trouble}").as_bytes());
        assert_eq!(output.status.code(), Some(0), "{trouble}");
        assert!(
            output.stdout.starts_with(br#"{"rdma_related":false"#),
            "{trouble}"
        );
    }
}

#[test]
fn nvme_s_transport_comes_from_its_other_lines() {
    let timeout = "[ 50.000000] nvme nvme1: I/O 4 QID 3 timeout\n";
    assert!(text(timeout).contains("No line shows which transport nvme1 uses"));
    let with = |line: &str| {
        event(
            &explain(format!("{timeout}[ 51.000000] {line}\n")),
            "nvme-timeout",
        )["rdma_related"]
            .clone()
    };
    assert_eq!(
        with("nvme nvme1: rdma connection establishment failed (-110)"),
        true
    );
    assert_eq!(with("nvme nvme1: failed to connect socket: -111"), false);
    assert_eq!(
        with("nvme nvme2: rdma connection establishment failed (-110)"),
        json!(null)
    );
}

#[test]
fn an_unknown_complaint_is_not_called_healthy() {
    let explanation =
        explain("mlx5_core 0000:4b:00.0: some_new_check:10:(pid 1): the flux failed\n");
    assert_eq!(
        [
            &explanation["rdma_related"],
            &explanation["unrecognized_rdma_errors"]
        ],
        [&json!(null), &json!(1)]
    );
}

#[test]
fn repeats_are_counted_however_they_were_hidden() {
    let line = "blk_update_request: I/O error, dev sdq, sector 8";
    let explanation = explain(format!(
        "{line}\nlast message repeated 3 times\nmessage repeated 5 times: [ {line}]\nblk_update_request: 90 callbacks suppressed\n\
         usb 1-4: USB disconnect\nlast message repeated 700 times\n"
    ));
    assert_eq!(
        [
            &first(&explanation)["count"],
            &first(&explanation)["suppressed"]
        ],
        [99, 93]
    );
}

#[test]
fn old_trouble_is_not_the_cause_of_new() {
    let explanation = explain(
        "Dec 20 09:00:00 n1 kernel: nvme nvme3: rdma connection establishment failed (-110)
Dec 31 23:59:50 n1 kernel: mlx4_core 0000:83:00.0: Internal error detected:
Jan  1 00:00:20 n1 kernel: scsi host12: SRP abort called",
    );
    assert_eq!(
        kinds(&explanation),
        [
            "mlx4-catastrophic-error",
            "srp-error-recovery",
            "rdma-connect-failed"
        ]
    );
    assert_eq!(explanation["diagnosis"]["events"], json!([0, 1]));
}

const MENDED_TIMEOUT: &str = "\
[ 100.000000] NETDEV WATCHDOG: ib0 (mlx5_core): transmit queue 0 timed out
[ 100.000010] ib0: transmit timeout: latency 2000 msecs
[ 100.000020] ib0: queue stopped 1, tx_head 140, tx_tail 12, global_tx_head 140, global_tx_tail 12
";

fn target_outage(at: u32, reason: &str) -> String {
    format!(
        "[ {at}.000000] nvme nvme0: starting error recovery
[ {at}.100000] nvme nvme0: Reconnecting in 2 seconds...
[ {}.200000] nvme nvme0: Connect rejected: status {reason}.
[ {0}.200010] nvme nvme0: rdma connection establishment failed (-104)\n",
        at + 2
    )
}

#[test]
fn a_target_that_refuses_is_an_incident_apart_from_a_mended_adapter() {
    let refusal = "8 (invalid service ID)";
    for log in [
        MENDED_TIMEOUT.to_owned() + &target_outage(115, refusal),
        target_outage(60, refusal) + MENDED_TIMEOUT,
    ] {
        let explanation = explain(&log);
        let (adapter, target) = (
            &explanation["diagnosis"],
            &explanation["other_diagnoses"][0],
        );
        assert_eq!(
            [&adapter["adapter_role"], &target["adapter_role"]],
            ["cause", "victim"]
        );
        assert!(
            !adapter["summary"].to_string().contains("NVMe"),
            "{adapter}"
        );
        assert!(
            target["summary"]
                .to_string()
                .contains("rejected: invalid service ID"),
            "{target}"
        );
    }
}

#[test]
fn a_consumer_is_a_victim_only_of_trouble_that_may_have_reached_it() {
    let is_victim = |after: &str| text(&format!("{MENDED_TIMEOUT}{after}")).contains("is a victim");
    assert!(is_victim(&target_outage(101, "8 (invalid service ID)")));
    assert!(is_victim(&target_outage(115, "10 (stale conn)")));
    assert!(is_victim("[ 200.000000] scsi host3: SRP abort called"));
    assert!(!is_victim("[ 800.000000] scsi host3: SRP abort called"));
}

#[test]
fn one_queue_s_error_does_not_clear_an_adapter_that_fails_later() {
    for (at, kind) in [(7800, "netdev-watchdog"), (7999, "wc-error")] {
        let error =
            "nvmet_rdma: RDMA READ for CQE 0x01 failed with status remote access error (10).";
        let explanation = explain(format!("[ {at}.000000] {error}\n{ENHANCED_IPOIB_HANG}"));
        assert_eq!(first(&explanation)["kind"], kind);
        assert_eq!(explanation["diagnosis"]["adapter_role"], "cause");
    }
}
