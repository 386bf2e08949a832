//! `qptrace explain` as its users run it. Every log here is written from the kernel's formats.

mod advice;
mod collectives;
mod diagnosis;
mod doubt;
mod floods;
mod forms;
mod input;
mod kinds;
mod own_end;
mod ranks;
mod redaction;

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

fn file(name: &str, content: &str) -> String {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, content).expect("the test's directory is writable");
    path.display().to_string()
}

fn run(args: &[&str], input: &[u8]) -> Output {
    qptrace(&[&["explain"], args].concat(), input)
}

fn qptrace(args: &[&str], input: &[u8]) -> Output {
    let mut child = Command::new(env!("CARGO_BIN_EXE_qptrace"))
        .args(args)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("qptrace starts");
    // It may refuse the input before it has read all of it.
    let _ = child.stdin.take().expect("stdin is piped").write_all(input);
    child.wait_with_output().expect("qptrace ends")
}

fn explain(log: impl AsRef<[u8]>) -> Value {
    let output = run(&["--json"], log.as_ref());
    let stderr = String::from_utf8_lossy(&output.stderr);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|error| panic!("{error}: {stderr}"))
}

/// The text output, unwrapped.
fn text(log: &str) -> String {
    let output = String::from_utf8(run(&[], log.as_bytes()).stdout).expect("the output is UTF-8");
    output.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn events(explanation: &Value) -> &[Value] {
    explanation["events"]
        .as_array()
        .expect("events is an array")
}

fn kinds(explanation: &Value) -> Vec<&str> {
    events(explanation)
        .iter()
        .filter_map(|event| event["kind"].as_str())
        .collect()
}

fn first(explanation: &Value) -> &Value {
    let index = explanation["diagnosis"]["first_event"]
        .as_u64()
        .expect("there is a first event");
    &events(explanation)[index as usize]
}

fn event<'a>(explanation: &'a Value, kind: &str) -> &'a Value {
    let found = events(explanation)
        .iter()
        .find(|event| event["kind"] == kind);
    found.unwrap_or_else(|| panic!("no {kind} in {explanation:#}"))
}
