//! Properties of the whole parser, and the part of its interface that no command line reaches alone.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const FORMATS: &str = include_str!("../../../tests/explain/kinds.txt");
const PREFIXES: [&str; 12] = [
    "",
    "> ",
    "n1: ",
    "[ 5.000000] ",
    "[99999999.9] ",
    "[  +0.5] ",
    "[Dec31 23:59] ",
    "Feb 30 24:59:61 n2 kernel: ",
    "6,1,18446744073709551615,-;",
    "0000-00-00T00:00:00 ",
    "{\"MESSAGE\":\"",
    "message repeated 18446744073709551615 times: [ ",
];
const DEBRIS: [&str; 12] = [
    "\n",
    "\n\n",
    "\r",
    " ",
    "é",
    "\u{a0}",
    "\x1b[",
    "\"",
    "9223372036854775807",
    "-9223372036854775808",
    "\n---------------\n",
    "\nLinux version 6.1\n",
];

/// The last is text enough to get past the check for binary files.
const MAGICS: [&[u8]; 6] = [
    b"",
    b"\x1f\x8b\x08\0",
    b"\xfd7zXZ\0",
    b"\x28\xb5\x2f\xfd",
    b"\xff\xfe",
    &[b'.'; 8192],
];

/// A real format under some prefix, with debris put in at some place.
fn damaged_line() -> impl Strategy<Value = String> {
    let lines: Vec<_> = FORMATS
        .lines()
        .filter(|line| !line.starts_with(['=', '#']))
        .collect();
    (
        select(&PREFIXES[..]),
        select(lines),
        select(&DEBRIS[..]),
        0..200_usize,
    )
        .prop_map(|(prefix, line, debris, place)| {
            let mut line = format!("{prefix}{line}\n");
            line.insert_str(line.floor_char_boundary(place), debris);
            line
        })
}

fn assert_sound(log: &[u8]) {
    let mut explainer = Explainer::new();
    let _refusal = explainer.read_log("log", log);
    let explanation = explainer.finish();
    for diagnosis in explanation
        .other_diagnoses
        .iter()
        .chain([&explanation.diagnosis])
    {
        assert!(
            diagnosis
                .first_event
                .is_none_or(|index| explanation.events[index].relation == Relation::First)
        );
    }
    assert!(explanation.unrecognized_lines <= explanation.lines);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 64, ..ProptestConfig::default() })]

    #[test]
    fn damaged_logs_never_panic(lines in prop::collection::vec(damaged_line(), 400)) {
        assert_sound(lines.concat().as_bytes());
    }

    #[test]
    fn arbitrary_bytes_never_panic(
        magic in select(&MAGICS[..]),
        bytes in prop::collection::vec(any::<u8>(), 0..8000),
    ) {
        assert_sound(&[magic, &bytes].concat());
    }

    #[test]
    fn lines_that_look_like_prefixes_never_panic(lines in prop::collection::vec("(Jan |kern|\\[|\\]|[<>:;,.+T -]|[0-9]{1,4}|é|mlx5_){0,24} ib0: post_send failed\n", 400)) {
        assert_sound(lines.concat().as_bytes());
    }
}

const CRASH: [(u64, &str); 7] = [
    (
        5_000_001,
        "mlx4_core 0000:83:00.0: command 0x24 failed: fw status = 0x1",
    ),
    (100_100_003, "ib0: transmit timeout: latency 4000 msecs"),
    (101_100_007, "ib0: transmit timeout: latency 5000 msecs"),
    (
        102_000_009,
        "BUG: kernel NULL pointer dereference, address: 0000000000000008",
    ),
    (102_000_011, "RIP: 0010:kfree+0x10/0x200"),
    (102_000_013, " ipoib_cm_tx_reap+0x45/0x200 [ib_ipoib]"),
    (102_000_017, "Kernel panic - not syncing: Fatal exception"),
];

fn trace_then_crash_log(
    traced: std::ops::Range<usize>,
    logged: std::ops::Range<usize>,
) -> Explanation {
    let mut explainer = Explainer::new();
    for (micros, text) in &CRASH[traced] {
        explainer.push_message(Duration::from_micros(*micros), text);
    }
    let line = |(micros, text): &(u64, &str)| {
        format!(
            "[{:5}.{:06}] {text}\n",
            micros / 1_000_000,
            micros % 1_000_000
        )
    };
    let log: String = CRASH[logged].iter().map(line).collect();
    explainer
        .read_crash_log("vmcore-dmesg.txt", log.as_bytes())
        .unwrap();
    explainer.finish()
}

#[test]
fn a_crash_log_completes_a_trace_without_counting_anything_twice() {
    for end in 1..CRASH.len() {
        let explanation = trace_then_crash_log(1..end, 0..CRASH.len());
        let events: Vec<_> = explanation
            .events
            .iter()
            .map(|event| (event.kind.name(), event.count))
            .collect();
        assert_eq!(
            events,
            [
                ("mlx4-cmd-failed", 1),
                ("ipoib-tx-timeout", 2),
                ("rdma-oops", 1),
                ("kernel-panic", 1)
            ],
            "the trace ends at {end}"
        );
        assert_eq!(explanation.events[1].onset_uptime_s, Some(96.100003));
        assert!(explanation.other_diagnoses.is_empty() && explanation.warnings.is_empty());
    }
}

#[test]
fn a_crash_log_that_ends_before_the_trace_is_doubted() {
    assert!(trace_then_crash_log(1..3, 0..1).warnings[0].contains("same boot"));
}
