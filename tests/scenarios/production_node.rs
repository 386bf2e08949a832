//! Nodes with several cards and ports, RoCE, bonds and pods, whose cards fail as real ones do.

mod fabric;
mod rails;
mod roce;
mod switchdev;

use crate::harness::prelude::*;

/// `look NAME [ARGUMENTS]` records a short scan, with its trace in NAME.jsonl.
const LOOK: &str = r#"
    look() { record "$1" qptrace scan --json --stall-after 400ms --interval 100ms -o "$1.jsonl" "${@:2}"; }
"#;

/// The one port of a report that has the device's name and this number.
#[track_caller]
fn port<'a>(report: &'a Report, device: &str, number: u64) -> &'a Value {
    let ports = report.summary["ports"].as_array().expect("ports");
    let found = ports
        .iter()
        .find(|port| port["device"] == device && port["port"] == number);
    found.unwrap_or_else(|| panic!("no {device}/{number} in {ports:#?}"))
}

/// Asserts that a benchmark's client, which `connect_ends` recorded, finished.
#[track_caller]
fn assert_passes(run: &Run, name: &str) {
    assert_eq!(run.status(name), 0, "{name}: {}", run.said(name));
}

/// Asserts that such a client got a completion with this error.
#[track_caller]
fn assert_fails_with(run: &Run, name: &str, error: &str) {
    let said = run.said(name);
    assert!(said.contains(error), "{name}: {said}");
}

#[track_caller]
fn assert_drains_nobody(report: &Report) {
    let draining = report.findings(json!({"scope": "node"}));
    assert!(draining.is_empty(), "{draining:#?}");
}
