//! Advice follows who printed the line and its errno, and the text holds the facts that were read.

use serde_json::json;

use crate::{events, explain, first, kinds, text};

const NCCL: &str = "gpu1:40:77 [0] net_ib.cc:900 NCCL WARN ";

#[test]
fn advice_leads_to_the_usual_cause_and_not_elsewhere() {
    let nccl = |line: &str| format!("{NCCL}{line}");
    #[rustfmt::skip]
    let cases = [
        (nccl("NET/IB : Got completion with error 4, opcode 0, len 8, vendor err 81"), "ACS", "later kernels"),
        ("nvme nvme1: SEND for CQE 0x01 failed with status local protection error (4)".into(), "later kernels", "ACS"),
        (nccl("Call to ibv_reg_mr failed with error Bad address"), "nvidia_peermem", "ulimit"),
        (nccl("Call to ibv_reg_mr failed with error Cannot allocate memory"), "ulimit -l", "nvidia_peermem"),
        (nccl("Call to ibv_modify_qp failed with error Invalid argument errno 22"), "NCCL_IB_GID_INDEX", "vendor"),
        (
            nccl("Call to ibv_modify_qp failed with 110 Connection timed out, on dev mlx5_3:1, curr state INIT, next state RTR, local GID index 3, local GID ::ffff:192.0.2.1, remote GID ::ffff:192.0.2.2"),
            "ping -I 192.0.2.1 192.0.2.2",
            "firmware",
        ),
        (nccl("socketStartConnect: Connect to 172.17.0.2<4000> failed : No route to host"), "NCCL_SOCKET_IFNAME", "qptrace scan"),
        (nccl("socketProgress: Connection closed by remote peer gpu2<4000>"), "NCCL_DEBUG", "qptrace scan"),
        ("OFI poll failed (ofi_events.c:1:MPIDI_OFI_handle_cq_error:Input/output error)".into(), "FI_LOG_LEVEL", "NCCL"),
        ("Failed to modify UD QP to INIT on mlx5_0: Operation not permitted".into(), "FI_PROVIDER=verbs", "firmware"),
        ("nvme nvme1: rdma connection establishment failed (-22)".into(), "This node refused", "sminfo"),
        ("nvme nvme1: rdma connection establishment failed (-110)".into(), "sminfo", "This node refused"),
        ("mlx5_core 0000:4b:00.0: CREATE_QP(0x500) op_mod(0x0) failed, status limits exceeded(0x8), syndrome (0x1a2b3c)".into(), "rdma resource show", "versions"),
        ("UCX ERROR connect(fd=9, dest_addr=172.17.0.9:4000) failed: No route to host".into(), "UCX_NET_DEVICES", "NCCL"),
        ("ib1: failed to modify QP to RTR: -22".into(), "no sign of a sick adapter", "Drain"),
    ];
    for (line, wanted, unwanted) in cases {
        let shown = text(&line);
        assert!(
            shown.contains(wanted) && !shown.contains(unwanted),
            "{shown}"
        );
    }
}

#[test]
fn the_text_holds_the_device_host_rank_peer_and_errno_of_the_first_event() {
    let names = ["ibdev", "host", "rank", "peer", "remote_gid", "errno"];
    let has_one = |case: &kinds::Case| names.iter().any(|name| case.values.contains_key(*name));
    for case in kinds::cases().into_iter().filter(has_one) {
        let shown = text(&case.lines.join("\n"));
        for value in names.iter().filter_map(|name| case.values.get(*name)) {
            assert!(
                shown.contains(value.to_string().trim_matches('"')),
                "{value}: {shown}"
            );
        }
    }
}

#[test]
fn a_line_that_is_cut_short_keeps_what_can_be_read_and_no_half_of_a_number() {
    let line = format!(
        "{NCCL}NET/IB : Got completion from peer 192.0.2.7<4000> with status=12 opcode=0 len=0 vendor err 129"
    );
    let facts_up_to = |end: &str| {
        let explanation = explain(&line[..line.find(end).unwrap() + end.len()]);
        let facts = &first(&explanation)["facts"];
        json!([facts["peer"], facts["wc_status"]])
    };
    assert_eq!(facts_up_to("opc"), json!(["192.0.2.7", 12]));
    assert_eq!(facts_up_to("status=1"), json!(["192.0.2.7", null]));
}

#[test]
fn lines_that_run_together_each_keep_their_own_host() {
    let error = |host: u32, status: u32| {
        format!(
            "gpu{host}:40:77 [0] net_ib.cc:900 NCCL WARN NET/IB : Got completion with error {status}, opcode 0, len 0, vendor err 129"
        )
    };
    let found = |log: String| {
        let explanation = explain(log);
        let events = events(&explanation).iter();
        let mut found: Vec<_> = events
            .map(|event| {
                format!(
                    "{} {}",
                    event["facts"]["host"], event["facts"]["vendor_err"]
                )
            })
            .collect();
        found.sort();
        found.join(", ").replace('"', "")
    };
    let routine = "gpu2:40:77 [0] NCCL INFO Channel 01/0 : 8[0] -> 0[0] [send] via NET/IB/0";
    assert_eq!(found(format!("{routine}{}", error(1, 12))), "gpu1 129");
    assert_eq!(found(format!("{}{routine}", error(1, 12))), "gpu1 129");
    assert_eq!(found(error(1, 12) + &error(3, 4)), "gpu1 129, gpu3 129");
}

#[test]
fn an_unknown_line_of_a_library_does_not_swallow_the_messages_below_it() {
    let explanation = explain(
        "[1741050000.000100] [cn4:900 :0] flux.c:10 UCX ERROR the flux is bad\n\
         [cn4:900] pml_ucx.c:400 Error: ucp_ep_create(proc=7) failed: Destination is unreachable\n\
         giving up\n",
    );
    assert_eq!(
        [
            &first(&explanation)["line"],
            &explanation["unrecognized_rdma_errors"]
        ],
        [2, 1]
    );
}
