//! Input that is missing, damaged, huge or hostile.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::forms::gzip;
use crate::{events, explain, file, first, run};

const TIMEOUT: &str = "[ 10.000000] ib0: transmit timeout: latency 2000 msecs\n";

#[test]
fn what_is_no_log_is_refused_with_the_reason() {
    let noise: Vec<u8> = (0..4096_u32)
        .map(|n| (n.wrapping_mul(2_654_435_761) >> 13) as u8)
        .collect();
    let cases: [(&[&str], &[u8], &str); 9] = [
        (&[], b"", "standard input is empty"),
        (&[], b" \r\n\n", "standard input is empty"),
        (&[], &[0; 4096], "standard input is empty"),
        (&[], &noise, "it is not text"),
        (&[], b"\x7fELF\x02\x01", "vmcore-dmesg.txt"),
        (
            &[],
            b"\x1f\x8b\x08 this is not gzip at all",
            "compressed data is damaged",
        ),
        (&["/no/such/log"], b"", "cannot open /no/such/log"),
        (
            &[],
            include_bytes!("../report/format-1.jsonl"),
            "give it to \"qptrace report\"",
        ),
        (&["/"], b"", "is a directory"),
    ];
    for (args, input, reason) in cases {
        let output = run(args, input);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && stderr.contains(reason),
            "{reason}: {stderr}"
        );
    }
}

#[test]
fn an_overlong_line_is_skipped_and_counted() {
    let explanation = explain(format!("{}\n{TIMEOUT}", TIMEOUT.trim_end().repeat(20_000)));
    assert_eq!(
        [
            &explanation["overlong_lines"],
            &first(&explanation)["line"],
            &first(&explanation)["count"]
        ],
        [1, 2, 1]
    );
}

#[test]
fn a_truncated_archive_gives_what_it_has_and_never_passes_for_clean() {
    let filler: String = (0..5000)
        .map(|n| format!("[ 11.000000] audit: serial={n}\n"))
        .collect();
    for (start, status) in [(TIMEOUT, 1), ("", 2)] {
        let packed = gzip(format!("{start}{filler}").as_bytes());
        let output = run(&[], &packed[..packed.len() / 2]);
        assert_eq!(output.status.code(), Some(status));
        assert!(String::from_utf8_lossy(&output.stderr).contains("breaks off after"));
    }
}

#[test]
fn one_bad_file_does_not_hide_the_others() {
    let (good, empty) = (
        file("explain-good.log", TIMEOUT),
        file("explain-empty.log", ""),
    );
    let output = run(&[&empty, &good, "-"], TIMEOUT.as_bytes());
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("explain-empty.log is empty"));
    assert!(String::from_utf8_lossy(&output.stdout).contains("explain-good.log:1"));
}

#[test]
fn log_text_never_reaches_the_terminal_as_control_codes() {
    let hostile = "\u{1b}]0;x\u{7}\u{1b}c\u{9b}2J\u{202e}\u{8}";
    let entry = serde_json::json!({"_HOSTNAME": hostile, "MESSAGE": format!("Kernel panic - not syncing: a{hostile}b")});
    for args in [&[][..], &["--all"], &["--json"]] {
        let stdout = String::from_utf8(run(args, entry.to_string().as_bytes()).stdout).unwrap();
        assert!(
            stdout.contains("panicked")
                && stdout.chars().all(|c| c == '\n' || matches!(c, ' '..='~')),
            "{stdout:?}"
        );
    }
}

#[test]
fn damaged_lines_of_every_format_are_shown_safely() {
    let debris = [
        "\u{1b}[",
        "\u{202e}",
        "é",
        "\"",
        "9223372036854775807",
        "\u{9b}",
        "\r",
    ];
    let lines = crate::kinds::cases()
        .into_iter()
        .flat_map(|case| case.lines);
    let damaged = lines.enumerate().map(|(index, line)| {
        let (start, end) = line.split_at(line.floor_char_boundary(index * 7 % 150));
        format!("{start}{}{end}\n", debris[index % debris.len()])
    });
    let log: String = damaged.collect();
    for args in [&[][..], &["--all"], &["--json"]] {
        let output = run(args, log.as_bytes());
        assert_eq!(output.status.code(), Some(1));
        assert!(
            String::from_utf8(output.stdout)
                .unwrap()
                .chars()
                .all(|c| c == '\n' || !c.is_control())
        );
    }
}

#[test]
fn a_flood_of_distinct_events_is_bounded_and_leaves_room_for_a_new_kind() {
    let mut log: String = (0..4090).map(|n| format!("n{n}: {TIMEOUT}")).collect();
    log += "n1: [ 12.000000] mlx4_core 0000:83:00.0: Internal error detected:\n";
    let explanation = explain(log);
    assert!(events(&explanation).len() < 4050);
    assert!(
        explanation["diagnosis"]["summary"]
            .as_str()
            .unwrap()
            .contains("fatal internal error")
    );
    assert!(
        explanation["warnings"][0]
            .as_str()
            .unwrap()
            .contains("left out")
    );
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_qptrace"));
    let output = command
        .args(["explain", &file("explain-pipe.log", TIMEOUT)])
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!(
        (output.status.code(), output.stderr.as_slice()),
        (Some(1), &b""[..])
    );
}

#[test]
fn a_line_with_no_end_is_refused() {
    let mut child = Command::new(env!("CARGO_BIN_EXE_qptrace"))
        .arg("explain")
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut input = child.stdin.take().unwrap();
    let chunk = vec![b'x'; 1 << 20];
    let is_refused = (0..100).any(|_| input.write_all(&chunk).is_err());
    drop(input);
    let output = child.wait_with_output().unwrap();
    assert!(is_refused && output.status.code() == Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("has no end"));
}
