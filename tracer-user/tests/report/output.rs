//! The file that `-o` names.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::{Outcome, TRACE, report_in};

fn report_on_trace_in(directory: &Path, args: &[&str]) -> Outcome {
    fs::write(directory.join("t.jsonl"), TRACE).expect("a file");
    report_in(directory, &[&["t.jsonl"], args].concat())
}

#[test]
fn a_report_is_private_and_its_suffix_counts_in_any_case() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(
        report_on_trace_in(directory.path(), &["-o", "R.HTML"]).status,
        Some(1)
    );
    let path = directory.path().join("R.HTML");
    assert!(
        fs::read_to_string(&path)
            .unwrap()
            .starts_with("<!DOCTYPE html>")
    );
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_file_with_content_is_overwritten_only_when_asked_and_a_trace_never() {
    let directory = tempfile::tempdir().unwrap();
    let text = |name: &str| fs::read_to_string(directory.path().join(name)).unwrap();
    for (name, content) in [("notes", "precious"), ("empty", ""), ("other.jsonl", TRACE)] {
        fs::write(directory.path().join(name), content).unwrap();
    }
    let refused = report_on_trace_in(directory.path(), &["-o", "notes"]);
    assert!(refused.status == Some(2) && refused.stderr.contains("--force"));
    assert_eq!(text("notes"), "precious");
    for trace in ["t.jsonl", "other.jsonl"] {
        assert_eq!(
            report_on_trace_in(directory.path(), &["-o", trace, "--force"]).status,
            Some(2)
        );
        assert_eq!(text(trace), TRACE);
    }

    let printed = report_on_trace_in(directory.path(), &["-o", "-"]).stdout;
    report_on_trace_in(directory.path(), &["-o", "notes", "--force"]);
    report_on_trace_in(directory.path(), &["-o", "empty"]);
    assert!(printed.contains("no completions"));
    assert_eq!([text("notes"), text("empty")], [printed.clone(), printed]);
}
