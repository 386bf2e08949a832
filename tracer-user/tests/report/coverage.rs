//! Status 0 takes evidence for all that was asked about, whatever the format.

use super::formats::assert_in_every_format;
use super::made_up::*;

/// Two healthy runs of 20 s, the second from this second on.
fn restarted(second: u64) -> [(&'static str, Vec<u8>); 2] {
    let later = Trace::of("a").booted(BOOT + second);
    [("1", Trace::of("a").end()), ("2", later.end())]
}

#[test]
fn the_time_in_which_the_service_was_down_counts() {
    assert_in_every_format(report, &restarted(21)[..], &[], 0, &[]);
    let down = "othing was recorded for 30.0s from 2027-01-15T08:00:20Z";
    assert_in_every_format(report, &restarted(50)[..], &[], 3, &[down]);
    assert_in_every_format(
        report,
        &restarted(50)[..],
        &["--fail-on", "node"],
        3,
        &[down],
    );
    assert_in_every_format(
        report,
        &restarted(50)[..],
        &["--since", "2027-01-15 08:00:50"],
        0,
        &[],
    );
}

#[test]
fn a_peers_fault_in_a_history_with_no_gap_clears_the_node() {
    let mut trace = Trace::of("a").until(5);
    let consumer = serde_json::json!({"serves": {"kind": "nfs"}, "state": "down", "device": "mlx5_0", "port": 1});
    trace.add("consumer", consumer);
    let files = [("1", trace.known_as("192.0.2.2").end())];
    assert_in_every_format(report, &files[..], &["--fail-on", "peer"], 1, &[]);
    assert_in_every_format(report, &files[..], &["--fail-on", "node"], 0, &[]);
}

#[test]
fn a_selection_that_reaches_beyond_the_traces_is_not_covered() {
    let files = [("1", Trace::of("a").end())];
    let early = ["--since", "2027-01-15 07:59"];
    assert_in_every_format(
        report,
        &files[..],
        &early,
        3,
        &["othing was recorded for 1m00s"],
    );
    let late = ["--until", "2027-01-15 08:01"];
    assert_in_every_format(
        report,
        &files[..],
        &late,
        3,
        &["othing was recorded for 40.0s"],
    );
}

#[test]
fn a_node_that_has_no_trace_of_the_selected_time_is_not_left_out() {
    let files = [
        ("a", Trace::of("a").end()),
        ("b", Trace::of("b").booted(BOOT + 100).end()),
    ];
    assert_in_every_format(report, &files[..], &[], 0, &[]);
    let since = ["--since", "2027-01-15 08:01:40"];
    assert_in_every_format(
        report,
        &files[..],
        &since,
        3,
        &["othing was recorded on a at that time"],
    );
}

#[test]
fn each_selected_queue_and_device_must_have_been_seen() {
    let files = [("1", Trace::of("a").end())];
    assert_in_every_format(report, &files[..], &["--lqpn", "1"], 0, &[]);
    let flags = ["--lqpn", "1", "--lqpn", "77"];
    assert_in_every_format(
        report,
        &files[..],
        &flags,
        3,
        &["no queue matched --lqpn 77"],
    );
    let typo = report(&files, &["--device", "mlx5_0", "--device", "mlx5_O"]);
    assert_eq!(typo.status, Some(3));
}

#[test]
fn the_quiet_time_between_two_stalls_of_an_incident_is_healthy() {
    let trace = Trace::of("a").stall(5, "192.0.2.7").recover();
    let files = [("1", trace.stall(40, "192.0.2.7").end())];
    let quiet = [
        "--since",
        "2027-01-15 08:00:15",
        "--until",
        "2027-01-15 08:00:30",
    ];
    assert_in_every_format(report, &files[..], &quiet, 0, &[]);
}

#[test]
fn records_that_the_output_dropped_at_the_end_of_a_selection_count() {
    let mut trace = Trace::of("a").until(11);
    trace.add("frame", serde_json::json!({"dropped": 9, "open": [1]}));
    let outcome = report(&[("1", trace.end())], &["--until", "2027-01-15 08:00:10.5"]);
    assert_eq!(outcome.status, Some(3));
    assert_says(&outcome.stdout, &["did not take the last records"]);
}

#[test]
fn a_sample_from_before_a_hole_is_no_proof_against_the_node_in_a_later_selection() {
    let mut trace = Trace::of("a").until(3);
    trace.sample(1, 0);
    let waiting = serde_json::json!({"cqn": 1, "consumer_index": 0, "waiting": 1, "waiting_for_queue": 1,
        "polled_directly": false, "armed": true, "eq": {"eqn": 4, "irq": 31, "event_waiting": true}});
    trace.records.last_mut().unwrap()["send_cq"] = waiting;
    let mut trace = trace.until(4);
    let flags = ["--since", "2027-01-15 08:00:10", "--fail-on", "node"];
    assert_eq!(
        report(&[("1", trace.clone().end())], &flags).status,
        Some(1)
    );
    trace
        .records
        .push("this was the sample in which it moved".into());
    assert_eq!(report(&[("1", trace.end())], &flags).status, Some(3));
}

#[test]
fn the_list_and_the_fleet_state_what_they_were_asked_about() {
    let flags = ["--since", "2027-01-15 08:00:05", "--device", "mlx5_0"];
    assert_says(
        &report(&restarted(21), &flags).stdout,
        &[
            "Asked about: 1 node in 2 files, from 2027-01-15T08:00:05Z to 2027-01-15T08:00:41Z, only mlx5_0.",
        ],
    );
    let nodes = ["a", "b"].map(|host| (host, Trace::of(host).end()));
    assert_says(
        &report(&nodes, &[]).stdout,
        &["Asked about: 2 nodes in 2 files"],
    );
    assert_eq!(last_line(&report(&nodes, &["--json"]))["asked"]["nodes"], 2);
}
