//! "Not RDMA" needs evidence. Without it the answer is "cannot tell", and the status 3.

use crate::{explain, first, run, text};

const BOOT: &str = "[ 9.000000] mlx5_core 0000:4b:00.0: firmware version: 20.39.1002\n";

fn status(log: &str) -> Option<i32> {
    run(&[], log.as_bytes()).status.code()
}

#[test]
fn a_complaint_about_rdma_in_unknown_words_is_shown() {
    for line in [
        "[ 90.000000] ib0: the flux is stuck",
        "[ 90.000000] newfs: RDMA channel 4 lost",
        "[ 90.000000] ibs1f0: packet len 4092 (> 2044) too long to send, dropping",
        "[ 90.000000] bnxt_en 0000:82:00.0: QPLIB: RCFW: CMDQ is full!",
        "[ 90.000000] hns3 0000:7d:00.0 hns_0: DB overflow.",
        "[ 90.000000] mana 7870:00:00.0 eth1: TX: CQE error 34",
        "[ 90.000000] __ib_cache_gid_add: unable to add gid fe80::1 error=-28",
        "[ 90.000000] mlx5_core 0000:4b:00.0: FW did not return all pages. giving up...",
        "[ 90.000000]  ib_new_wait+0x10/0x20 [ib_core]",
        "gpu1:40:77 [0] net_ib.cc:1 NCCL WARN NET/IB : the flux is low",
        "Mar  4 01:00:00 n1 store[700]: ibv_new_call: Invalid argument",
    ] {
        let log = format!(
            "{BOOT}[ 80.000000] NETDEV WATCHDOG: eno1 (tg3): transmit queue 0 timed out\n{line}\n"
        );
        assert_eq!(status(&log), Some(3), "{line}");
        assert!(text(&log).contains("does not know (1) - line 3"), "{line}");
    }
}

#[test]
fn routine_noise_is_no_incident() {
    for noise in [
        "[ 9.500000] mlx5_core 0000:4b:00.0 ens3f0: Link down",
        "[ 9.500000] mlx5_core 0000:4b:00.0 ens3f0: Link up\n[ 20.000000] mlx5_core 0000:4b:00.0 ens3f0: Link down\n[ 23.000000] mlx5_core 0000:4b:00.0 ens3f0: Link up",
        "[ 9.500000] mlx5_core 0000:4b:00.0: Port module event: module 1, Cable unplugged",
        "[ 9.500000] mlx5_ib: module verification failed: signature and/or required key missing - tainting kernel",
        "gpu1:40:77 [0] NCCL INFO Failed to open libibverbs.so[.1]",
        "gpu1:40:77 [0] NCCL INFO Call to ibv_set_ece failed with error Operation not supported errno 95",
        "gpu1:40:77 [0] NCCL INFO NET/MLX5: Call to mlx5dv_internal_get_data_direct_sysfs_path failed with error No such device errno 19",
        "libibverbs: Warning: couldn't stat '/sys/class/infiniband/mlx5_7'.",
        "[ 9.500000] mlx5_core 0000:4b:00.0: mlx5_pci_vsc_init:137:(pid 90): Failed to get valid vendor specific ID",
        "[ 9.500000] mlx5_core 0000:4b:00.0: mlx5_query_mcia:350:(pid 90): query_mcia_reg failed: status: 0x3",
        "[ 9.500000] ena 0000:00:05.0 eth0: Failed to create IO CQ. error: -22",
        "gpu1:40:77 [0] net_ib.cc:200 NCCL WARN NET/IB : mlx5_0:1 Got async event : client reregistration",
        "WARNING: There was an error initializing an OpenFabrics device.",
    ] {
        assert_eq!(status(&format!("{BOOT}{noise}\n")), Some(0), "{noise}");
    }
}

#[test]
fn a_link_that_goes_down_long_after_the_boot_is_not_dated_from_it() {
    let link =
        |at: u32, state| format!("[ {at}.000000] mlx5_core 0000:4b:00.0 ens3f0: Link {state}\n");
    let explanation = explain(
        [
            BOOT.to_owned(),
            link(10, "down"),
            link(12, "up"),
            link(500, "down"),
        ]
        .concat(),
    );
    assert_eq!(explanation["rdma_related"], true);
    assert_eq!(first(&explanation)["onset_uptime_s"], 500.0);
}

#[test]
fn what_could_not_have_shown_an_incident_clears_nothing() {
    assert_eq!(
        status("step 10, loss 2.5\nTraceback (most recent call last):\n"),
        Some(3)
    );
    assert_eq!(status(&format!("{BOOT}{}\n", "x".repeat(2 << 20))), Some(3));
    assert_eq!(
        status("[ 5.000000] usb 1-4: new high-speed USB device\n"),
        Some(0)
    );
}

#[test]
fn other_devices_events_never_crowd_out_an_rdma_device_s() {
    let timeout = |host, device| {
        format!("n{host}: [ 100.0] NETDEV WATCHDOG: {device}: transmit queue 0 timed out\n")
    };
    let crowd: String = (0..4030)
        .map(|host| timeout(host, "eth0 (e1000e)"))
        .collect();
    assert_eq!(
        first(&explain(crowd.clone() + &timeout(9, "ib0 (mlx5_core)")))["facts"]["netdev"],
        "ib0"
    );
    let explanation = explain(crowd);
    assert!(explanation["rdma_related"].is_null() && explanation["complete"] == false);
}
