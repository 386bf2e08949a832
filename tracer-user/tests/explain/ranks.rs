//! A whole job's output, or many nodes' logs: what do the errors have in common?

use serde_json::{Value, json};

use crate::{explain, file, run, text};

/// Eight hosts announce themselves, and then each pair's first fails to reach its second.
fn job(failures: &[(u32, u32)], line: impl Fn(u32, &str) -> String) -> String {
    let start = (1..=8).map(|host| {
        (
            host,
            format!("NCCL INFO Bootstrap : Using eth0:192.0.2.{host}<0>"),
        )
    });
    let errors = failures.iter().flat_map(|(from, to)| {
        [(12, *to), (5, 8)].map(|(status, to)| {
            (*from, format!("net_ib.cc:2100 NCCL WARN NET/IB: Got completion from peer 192.0.2.{to}<40001> with status={status} opcode=0 len=0 vendor err 129 (Recv) hca mlx5_{from}"))
        })
    });
    let lines = start.chain(errors);
    lines
        .map(|(host, text)| line(host * 8, &format!("gpu{host}:40:77 [0] {text}")) + "\n")
        .collect()
}

fn plain(failures: &[(u32, u32)]) -> String {
    job(failures, |_, text| text.to_owned())
}

fn in_common(log: impl AsRef<[u8]>) -> Value {
    let found = &explain(log)["in_common"];
    json!([found["shared"], found["ends"], found["confidence"]])
}

const AROUND_3: [(u32, u32); 5] = [(1, 3), (2, 3), (3, 4), (5, 3), (3, 1)];

#[test]
fn the_host_at_one_end_of_every_error_is_named_and_the_others_are_cleared() {
    let explanation = explain(plain(&AROUND_3));
    assert_eq!(
        in_common(plain(&AROUND_3)),
        json!(["host", ["gpu3"], "likely"])
    );
    assert_eq!(explanation["in_common"]["device"], "mlx5_3");
    let role = |diagnosis: &Value| json!([diagnosis["host"], diagnosis["adapter_role"]]);
    assert_eq!(role(&explanation["diagnosis"]), json!(["gpu3", "unknown"]));
    assert_eq!(
        role(&explanation["other_diagnoses"][0]),
        json!(["gpu1", "victim"])
    );
    assert!(
        text(&plain(&AROUND_3))
            .starts_with("RDMA incident: The errors that name a peer have gpu3 in common")
    );
}

#[test]
fn no_launcher_s_prefix_changes_that() {
    let launchers: [fn(u32, &str) -> String; 8] = [
        |rank, text| format!("{rank:3}: {text}"),
        |rank, text| format!("[1,{rank}]<stdout>:{text}"),
        |rank, text| format!("Tue Mar  4 01:00:00 2025[1,{rank}]<stderr>:{text}"),
        |rank, text| format!("[default{rank}]:{text}"),
        |rank, text| format!("[pod/train-{rank}/main] 2025-03-04T01:00:00.123456789Z {text}"),
        |_, text| format!("2025-03-04T01:00:00.123456789Z stdout F {text}"),
        |_, text| json!({"log": format!("{text}\n"), "time": "2025-03-04T01:00:00.1Z"}).to_string(),
        |_, text| format!(" 40%|####      | 4/10\r 50%|#####     | 5/10 [00:01<00:01]{text}"),
    ];
    for launcher in launchers {
        let log = job(&AROUND_3, launcher);
        assert_eq!(
            in_common(&log),
            json!(["host", ["gpu3"], "likely"]),
            "{log}"
        );
    }
}

#[test]
fn errors_with_no_one_end_name_a_link_or_nothing() {
    let cases: [(&[_], _); 4] = [
        (
            &[(1, 2), (2, 1)],
            json!(["link", ["gpu2", "gpu1"], "possible"]),
        ),
        (&[(1, 2), (3, 4), (5, 6)], json!(["none", [], "unknown"])),
        (
            &[(1, 2), (2, 3), (3, 4), (4, 1)],
            json!(["none", [], "unknown"]),
        ),
        (
            &[(1, 3), (2, 3), (4, 3), (5, 3), (6, 7)],
            json!(["host", ["gpu3"], "possible"]),
        ),
    ];
    for (failures, expected) in cases {
        assert_eq!(in_common(plain(failures)), expected, "{failures:?}");
    }
    assert!(text(&plain(&[(1, 2), (3, 4)])).contains("no host or link in common"));
}

#[test]
fn a_name_and_an_address_are_not_called_one_host_without_evidence() {
    let log = plain(&AROUND_3).replace("Bootstrap", "Something");
    assert_eq!(
        in_common(log),
        json!(["host", ["gpu3", "192.0.2.3"], "possible"])
    );
}

#[test]
fn a_rank_s_own_failure_accounts_for_the_others_losing_it_in_either_order() {
    let died = "gpu1:40:77 [0] alloc.h:90 NCCL WARN Cuda failure 'out of memory'\n";
    let lost = "gpu2:40:77 [0] socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer gpu1<4000>\n";
    for log in [[died, lost], [lost, died]] {
        let explanation = explain(log.concat());
        assert_eq!(explanation["rdma_related"], false);
        assert_eq!(explanation["diagnosis"]["host"], "gpu1");
    }
}

#[test]
fn a_rank_that_died_first_is_told_of() {
    let died = "24: torch.OutOfMemoryError: CUDA out of memory.\n";
    let log = job(&[(1, 3), (2, 3), (4, 3)], |rank, text| {
        format!("{rank}: {text}")
    }) + died;
    let shown = text(&log);
    assert!(
        shown.starts_with(
            "Not an RDMA incident: rank 24 on gpu3 failed outside RDMA: CUDA out of memory"
        ),
        "{shown}"
    );
}

#[test]
fn nodes_logs_are_joined_by_their_peer_unless_they_are_far_apart_in_time() {
    let timeout = |host: &str, day: u32| {
        format!(
            "Mar {day} 01:00:00 {host} kernel: LNetError: 9:0:(o2iblnd_cb.c:3380:kiblnd_check_conns()) Timed out RDMA with 192.0.2.40@o2ib (52)\n"
        )
    };
    let together = ["n1", "n2", "n3"].map(|host| timeout(host, 4)).concat();
    assert_eq!(
        in_common(together),
        json!(["host", ["192.0.2.40"], "likely"])
    );
    assert_eq!(in_common(timeout("n1", 4) + &timeout("n2", 9))[0], "link");
}

#[test]
fn files_stand_in_for_hosts_that_have_no_names() {
    let retries = "[ 50.000000] nvme nvme1: SEND for CQE 0x01 failed with status transport retry counter exceeded (12)\n";
    let broken = "[ 70.000000] mlx4_core 0000:83:00.0: Internal error detected:\n";
    let files = [("a.dmesg", retries), ("b.dmesg", broken)].map(|(name, log)| file(name, log));
    let explanation: Value =
        serde_json::from_slice(&run(&["--json", &files[0], &files[1]], b"").stdout).unwrap();
    assert_eq!(explanation["in_common"]["ends"], json!([files[1]]));
}

#[test]
fn one_host_s_log_names_nothing_in_common() {
    assert_eq!(
        explain(
            plain(&[(1, 2), (1, 3)])
                .lines()
                .skip(8)
                .collect::<Vec<_>>()
                .join("\n")
        )["in_common"],
        Value::Null
    );
}

#[test]
fn one_host_s_adapters_that_all_fail_toward_one_peer_have_it_in_common() {
    let slice = |adapter: u32, peer: u32| {
        format!(
            "E0304 01:00:00.000100 900 worker_pool.cpp:200] Worker: Process failed for slice (opcode: 1, source_addr: 0x7f00, length: 4096, dest_addr: 0x7e00, local_nic: mlx5_{adapter}, peer_nic: 192.0.2.{peer}:1500{adapter}@mlx5_1, dest_rkey: 77, retry_cnt: 0): transport retry counter exceeded\n"
        )
    };
    assert_eq!(
        in_common(slice(0, 8) + &slice(1, 8)),
        json!(["host", ["192.0.2.8"], "possible"])
    );
    assert_eq!(
        in_common(slice(0, 8) + &slice(1, 9)),
        json!([null, null, null])
    );
}
