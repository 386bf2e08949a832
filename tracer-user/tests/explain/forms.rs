//! Logs as people really have them give the result of the clean form.

use std::io::Write;

use serde_json::{Value, json};

use crate::{events, explain, kinds};

/// A CPU stall that is printed last and began first, a dump, a stack, and lines that mean nothing.
const MESSAGES: &[(f64, &str)] = &[
    (
        3600.0,
        "systemd-journald[400]: Received client request to flush runtime journal.",
    ),
    (
        3700.25,
        "mlx5_core 0000:4b:00.1 ens3f1: NETDEV WATCHDOG: CPU: 9: transmit queue 4 timed out 16000 ms",
    ),
    (
        3700.5,
        "mlx5_core 0000:4b:00.1 ens3f1: TX timeout on queue: 4, SQ: 0x1c4, CQ: 0x52, SQ Cons: 0x100 SQ Prod: 0x180, usecs since last trans: 16000000",
    ),
    (
        3702.0,
        "infiniband mlx5_1: dump_cqe:272:(pid 0): dump error cqe",
    ),
    (
        3702.0,
        "00000000: 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00 00",
    ),
    (
        3702.0,
        "00000030: 00 00 00 00 00 00 81 15 0a 00 02 10 00 09 11 d0",
    ),
    (
        3703.0,
        "nvme nvme3: SEND for CQE 0x0000000011aa22bb failed with status transport retry counter exceeded (12)",
    ),
    (
        3704.0,
        "usb 1-4: new high-speed USB device number 3 using xhci_hcd",
    ),
    (
        3705.0,
        "LNetError: 900:0:(o2iblnd_cb.c:3380:kiblnd_check_conns()) Timed out RDMA with 192.0.2.40@o2ib (52): c: 0, oc: 0, rc: 8",
    ),
    (
        3705.0,
        "LNetError: 900:0:(o2iblnd_cb.c:3380:kiblnd_check_conns()) Skipped 6 previous similar messages",
    ),
    (
        3710.0,
        "watchdog: BUG: soft lockup - CPU#17 stuck for 44s! [solver:8100]",
    ),
    (
        3710.0,
        "RIP: 0010:native_queued_spin_lock_slowpath+0x5b/0x1d0",
    ),
    (3710.0, "Call Trace:"),
    (3710.0, " xfs_log_commit_cil+0x90/0x5f0 [xfs]"),
];

fn log(line: impl Fn(f64, &str) -> String) -> String {
    MESSAGES
        .iter()
        .map(|(time, text)| line(*time, text) + "\n")
        .collect()
}

fn dmesg() -> String {
    log(|time, text| format!("[{time:12.6}] {text}"))
}

fn clock(time: f64) -> String {
    let seconds = time as u32;
    format!(
        "{:02}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// What must not depend on the form.
fn essence(explanation: &Value) -> Value {
    let events = events(explanation).iter().map(|event| {
        let (mut facts, mut derived) = (event["facts"].clone(), event["derived"].clone());
        facts.as_object_mut().and_then(|facts| facts.remove("host"));
        derived
            .as_object_mut()
            .and_then(|derived| derived.remove("tx_stall_began_uptime_s"));
        json!([
            event["kind"],
            event["count"],
            event["relation"],
            facts,
            derived
        ])
    });
    json!([
        explanation["rdma_related"],
        explanation["diagnosis"]["summary"],
        events.collect::<Vec<_>>()
    ])
}

fn assert_same_as_clean(forms: &[(&str, Vec<u8>)]) {
    let clean = explain(dmesg());
    assert_eq!(
        kinds(&clean),
        [
            "soft-lockup",
            "netdev-watchdog",
            "mlx5-tx-timeout",
            "mlx5-error-cqe",
            "wc-error",
            "lustre-o2ib-timeout"
        ]
    );
    for (name, form) in forms {
        assert_eq!(essence(&explain(form)), essence(&clean), "{name}");
    }
}

fn wrap(text: &str, width: usize, quote: &str) -> String {
    let mut wrapped = String::new();
    for line in text.lines() {
        let mut row = quote.to_owned();
        for word in line.split_inclusive(' ') {
            if row.len() + word.trim_end().len() > width {
                wrapped += &(std::mem::replace(&mut row, quote.to_owned()) + "\n");
            }
            row += word;
        }
        wrapped += &(row + "\n");
    }
    wrapped
}

#[test]
fn every_logger_s_prefix_is_understood() {
    let journal = |time: f64, text: &str| json!({"MESSAGE": text, "_HOSTNAME": "n1", "_TRANSPORT": "kernel", "__MONOTONIC_TIMESTAMP": (time * 1e6).to_string()});
    let human = |(index, (time, text)): (usize, &(f64, &str))| match index {
        0 => format!("[Mar 4 01:00] {text}\n"),
        _ => format!("[{:+11.6}] {text}\n", time - MESSAGES[index - 1].0),
    };
    let forms = [
        (
            "dmesg -r",
            log(|time, text| format!("<4>[{time:12.6}] {text}")),
        ),
        (
            "dmesg -x",
            log(|time, text| format!("kern  :warn  : [{time:12.6}] {text}")),
        ),
        (
            "dmesg -T",
            log(|time, text| format!("[Tue Mar  4 {} 2025] {text}", clock(time))),
        ),
        (
            "dmesg -T, German",
            log(|time, text| format!("[Di Mär  4 {} 2025] {text}", clock(time))),
        ),
        ("dmesg -H", MESSAGES.iter().enumerate().map(human).collect()),
        (
            "dmesg iso",
            log(|time, text| format!("2025-03-04T{},000000+01:00 {text}", clock(time))),
        ),
        (
            "caller ids",
            log(|time, text| format!("[{time:12.6}][  T412] {text}")),
        ),
        (
            "/dev/kmsg",
            log(|time, text| {
                format!(
                    "4,1207,{},-;{text}\n SUBSYSTEM=pci\n DEVICE=+pci:0000:4b:00.1",
                    time * 1e6
                )
            }),
        ),
        (
            "syslog",
            log(|time, text| {
                format!(
                    "Mar  4 {0} n1 kernel: {text}\nMar  4 {0} n1 sshd[90]: NETDEV WATCHDOG: ib7: transmit timed out",
                    clock(time)
                )
            }),
        ),
        (
            "rsyslog",
            log(|time, text| {
                format!(
                    "2025-03-04T{}.000001+01:00 n1 kernel: [{time:12.6}] {text}",
                    clock(time)
                )
            }),
        ),
        (
            "short-monotonic",
            log(|time, text| format!("[{time:12.6}] n1 kernel: {text}")),
        ),
        (
            "short-unix",
            log(|time, text| format!("{:.6} n1 kernel: {text}", time + 1.7e9)),
        ),
        (
            "journal JSON",
            log(|time, text| journal(time, text).to_string()),
        ),
        (
            "journal JSON, indented",
            log(|time, text| format!("{:#}", journal(time, text))),
        ),
        (
            "journal JSON, bytes",
            log(|time, text| {
                json!({"MESSAGE": text.as_bytes(), "__MONOTONIC_TIMESTAMP": (time * 1e6).to_string()}).to_string()
            }),
        ),
        (
            "console server",
            log(|time, text| format!("2025-03-04 {} [{time:12.6}] {text}\r\r", clock(time))),
        ),
        (
            "pdsh",
            log(|time, text| format!("n1: [{time:12.6}] {text}")),
        ),
        (
            "grep -Hn",
            log(|time, text| format!("logs/dmesg.txt:12:[{time:12.6}] {text}")),
        ),
    ];
    assert_same_as_clean(&forms.map(|(name, form)| (name, form.into_bytes())));
}

#[test]
fn the_message_is_found_in_any_container_and_after_any_prefix() {
    let numbered = dmesg()
        .lines()
        .enumerate()
        .map(|(index, line)| format!("{:6}\t{line}\n", index + 1))
        .collect();
    let entries: Vec<_> = MESSAGES
        .iter()
        .map(|(time, text)| json!({"pri": 4, "time": time, "msg": text}))
        .collect();
    let ansible = json!({"stdout": dmesg(), "stdout_lines": dmesg().lines().collect::<Vec<_>>()});
    let cell = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
    let rows = log(|time, text| format!("2025-03-04 {},n1,{},warn", clock(time), cell(text)));
    let forms = [
        (
            "German",
            log(|time, text| format!("Okt 04 {} n1 kernel: {text}", clock(time))),
        ),
        (
            "French",
            log(|time, text| format!("déc. 04 {} n1 kernel: {text}", clock(time))),
        ),
        (
            "Japanese",
            log(|time, text| format!("10月 04 {} n1 kernel: {text}", clock(time))),
        ),
        ("cat -n", numbered),
        (
            "a collector's own",
            log(|time, text| format!("site=a/rack 4 | Mar  4 {} n1 kernel: {text}", clock(time))),
        ),
        ("dmesg --json", format!("{:#}", json!({"dmesg": entries}))),
        (
            "dmesg --json, on one line",
            json!({"dmesg": entries}).to_string(),
        ),
        (
            "journal export",
            log(|time, text| {
                format!(
                    "__MONOTONIC_TIMESTAMP={}\nPRIORITY=4\nMESSAGE={text}\n_HOSTNAME=n1\n",
                    time * 1e6
                )
            }),
        ),
        ("CSV", format!("Timestamp,Host,Message,Level\n{rows}")),
        ("CSV with no heading", rows),
        ("Ansible", format!("n1 | CHANGED | rc=0 >>\n{}", dmesg())),
        ("Ansible's JSON", format!("ok: [n1] => {ansible:#}")),
        (
            "Ansible's JSON, on one line",
            format!("changed: [n1] => {ansible}"),
        ),
    ];
    assert_same_as_clean(&forms.map(|(name, form)| (name, form.into_bytes())));
}

#[test]
fn a_stack_is_read_after_a_prefix_that_holds_nothing_known() {
    let case = kinds::cases()
        .into_iter()
        .find(|case| case.kind == "hung-task-ib-drain")
        .unwrap();
    let log: String = case
        .lines
        .iter()
        .map(|line| format!("~ rack 4, slot 2 ~ {line}\n"))
        .collect();
    assert_eq!(kinds(&explain(log)), ["hung-task-ib-drain"]);
}

#[test]
fn the_seconds_that_dmesg_h_drops_do_not_move_an_onset() {
    let log = "[Mar 4 01:00] ib0: transmit timeout: latency 2000 msecs
[Mar 4 01:01] ib0: transmit timeout: latency 100000 msecs
[  +1.000000] scsi host3: SRP abort called";
    assert_eq!(crate::first(&explain(log))["lead_s"], 2.0);
    assert!(crate::text(log).contains("may be a minute off"));
}

#[test]
fn quoting_wrapping_and_prose_change_nothing() {
    let cut = |line: &str| {
        line.as_bytes()
            .chunks(80)
            .map(|row| String::from_utf8_lossy(row) + "\n")
            .collect::<String>()
    };
    let forms = [
        (
            "quoted",
            dmesg()
                .lines()
                .map(|line| format!("> > {line}\n"))
                .collect(),
        ),
        ("wrapped at 72", wrap(&dmesg(), 72, "")),
        ("wrapped at 60", wrap(&dmesg(), 60, "")),
        ("quoted and wrapped", wrap(&dmesg(), 76, "> ")),
        ("cut at column 80", dmesg().lines().map(cut).collect()),
        ("double-spaced", dmesg().replace('\n', "\n\n")),
        (
            "prose",
            format!(
                "We saw \"BUG: soft lockup - CPU#17 stuck for 44s!\" and a general protection fault?\n\n```\n{}```\nAny idea?",
                dmesg()
            ),
        ),
    ];
    assert_same_as_clean(&forms.map(|(name, form)| (name, form.into_bytes())));
}

#[test]
fn a_wrapped_message_is_found_deep_among_lines_that_are_never_parsed() {
    let filler = "[ 3600.000000] audit: nothing to see\n".repeat(20);
    let log = filler + &dmesg();
    assert_same_as_clean(&[60, 72].map(|width| ("deep", wrap(&log, width, "").into_bytes())));
    let oops = explain(wrap(
        &(log
            + "[ 3800.000000] usb 1-4: gone\n".repeat(90).as_str()
            + "[ 3800.000000] BUG: kernel NULL pointer dereference, address: 0000000000000010"),
        52,
        "",
    ));
    assert_eq!(
        crate::event(&oops, "non-rdma-oops")["facts"]["fault_address"],
        "0000000000000010"
    );
}

#[test]
fn wrapped_messages_with_no_times_are_joined_too() {
    for case in kinds::cases() {
        let log = case.lines.join("\n");
        let (clean, wrapped) = (explain(&log), explain(wrap(&log, 72, "> ")));
        assert_eq!(kinds(&wrapped), kinds(&clean), "{log}");
    }
}

#[test]
fn encodings_and_terminal_debris_change_nothing() {
    let utf16 = |bom: &str, bytes: fn(u16) -> [u8; 2]| {
        (bom.to_owned() + &dmesg())
            .encode_utf16()
            .flat_map(bytes)
            .collect()
    };
    let noisy = dmesg()
        .bytes()
        .flat_map(|byte| {
            if byte == b'\n' {
                vec![0xff, 0xc3, 0, b'\n']
            } else {
                vec![byte]
            }
        })
        .collect();
    let latin1 = dmesg()
        .bytes()
        .map(|byte| if byte == b' ' { 0xa0 } else { byte })
        .collect();
    assert_same_as_clean(&[
        ("CRLF", dmesg().replace('\n', "\r\n").into()),
        ("CR", dmesg().replace('\n', "\r").into()),
        ("BOM", format!("\u{feff}{}", dmesg()).into()),
        ("UTF-16LE", utf16("\u{feff}", u16::to_le_bytes)),
        ("UTF-16BE", utf16("\u{feff}", u16::to_be_bytes)),
        ("UTF-16 with no BOM", utf16("", u16::to_le_bytes)),
        (
            "colour",
            log(|time, text| {
                format!(
                    "\x1b[32m[{time:12.6}] \x1b[0m{}",
                    text.replace("WATCH", "\x1b[01;31m\x1b[KWATCH\x1b[m\x1b[K")
                )
            })
            .into(),
        ),
        ("no-break spaces", dmesg().replace(' ', "\u{a0}").into()),
        ("Latin-1 no-break spaces", latin1),
        ("invalid UTF-8", noisy),
        (
            "a hole of zeros",
            [vec![0; 300_000], dmesg().into()].concat(),
        ),
    ]);
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder
        .write_all(bytes)
        .and_then(|()| encoder.finish())
        .expect("gzip compresses")
}

#[test]
fn compressed_logs_are_read_whole() {
    let xz = |bytes: &[u8]| {
        let mut encoder =
            lzma_rust2::XzWriter::new(Vec::new(), lzma_rust2::XzOptions::with_preset(1)).unwrap();
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let log = dmesg();
    let (head, tail) = log.as_bytes().split_at(300);
    assert_same_as_clean(&[
        ("gzip", [gzip(head), gzip(tail)].concat()),
        ("xz", [xz(head), xz(tail)].concat()),
        ("zstd", [zstd(head), zstd(tail)].concat()),
    ]);
}

#[test]
fn interleaved_hosts_are_kept_apart() {
    let healthy = "mlx5_core 0000:4b:00.1: firmware version: 20.39.1002";
    let both = explain(log(|time, text| {
        format!(
            "n1: [{time:12.6}] {text}\nn2: [{:12.6}] {text}\nn3: [9.000000] {healthy}",
            time + 5e4
        )
    }));
    let alone = explain(dmesg());
    assert_eq!(kinds(&both), [kinds(&alone), kinds(&alone)].concat());
    assert_eq!(
        both["other_diagnoses"][0]["summary"],
        alone["diagnosis"]["summary"]
    );
    assert_eq!(
        [
            &both["diagnosis"]["host"],
            &both["other_diagnoses"][0]["host"]
        ],
        ["n1", "n2"]
    );
}

#[test]
fn hosts_are_told_from_devices_where_there_are_no_times() {
    let timeout = "ib0: transmit timeout: latency 2000 msecs";
    let rule = "---------------";
    for log in [
        format!("gpu7: {timeout}\ngpu8: {timeout}\n"),
        format!("{rule}\ngpu7\n{rule}\n{timeout}\n{rule}\ngpu8\n{rule}\n{timeout}\n"),
    ] {
        let explanation = explain(&log);
        let places: Vec<_> = events(&explanation)
            .iter()
            .map(|event| json!([event["host"], event["facts"]["netdev"]]))
            .collect();
        assert_eq!(
            places,
            [json!(["gpu7", "ib0"]), json!(["gpu8", "ib0"])],
            "{log}"
        );
    }
}

#[test]
fn boots_are_kept_apart() {
    for seam in [
        "[    0.000000] Linux version 6.1.0 (gcc)\n",
        "-- Reboot --\n",
        "[    8.000000] mlx5_core 0000:4b:00.1: Link up\n",
    ] {
        let explanation = explain(dmesg() + seam + &dmesg());
        assert_eq!(explanation["other_diagnoses"][0]["boot"], 1, "{seam}");
        assert_eq!(
            explanation["other_diagnoses"][0]["summary"],
            explanation["diagnosis"]["summary"]
        );
    }
}
