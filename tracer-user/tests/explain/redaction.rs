//! `--redact` keeps the diagnosis, and none of the site's names.

use serde_json::{Value, json};

use crate::{explain, file, kinds, qptrace, run};

const LOG: &str = include_str!("site-names.log");
const NAMES: &str = "gpu17 dell 0c4y3r filer0 secret 10.11. 10.21. 10.31. 10.41. 10.51. 10-51 fd12 \
    fe80 2001: aabb aa:bb aa-bb aa.bb nqn iqn 4c4c4544 purestorage scratch stor3 stor4 stor5 stor6 \
    user1 user2 merger job_77 headnode sn5ecret projects rack42";

fn assert_no_names(output: &[u8], what: &str) {
    let text = String::from_utf8_lossy(output).to_lowercase();
    assert!(text.contains("host-1"), "{what}: {text}");
    for name in NAMES.split(' ') {
        assert!(!text.contains(name), "{what} shows {name}: {text}");
    }
}

#[test]
fn no_name_survives_in_an_explanation() {
    let log = file("rack42.log", LOG);
    for detail in ["--all", "--json"] {
        let output = run(
            &["--redact", detail, &log, "-", "/no/rack42"],
            LOG.as_bytes(),
        );
        assert_no_names(&[output.stdout, output.stderr].concat(), detail);
    }
}

#[test]
fn no_name_survives_in_any_report_of_a_trace_that_holds_the_lines() {
    let (header, records) = include_str!("../report/format-1.jsonl")
        .split_once('\n')
        .unwrap();
    let t = &serde_json::from_str::<Value>(header).unwrap()["started"];
    let messages: String = LOG
        .lines()
        .filter_map(|line| line.split_once("kernel: "))
        .map(|(_, text)| json!({"type": "kernel-message", "t": t, "level": 3, "text": text}))
        .map(|record| format!("{record}\n"))
        .collect();
    let trace = file("rack42.jsonl", &format!("{header}\n{messages}{records}"));
    let plain = qptrace(&["report", &trace, "--format=csv"], b"");
    assert!(String::from_utf8_lossy(&plain.stdout).contains("secretpw"));
    for format in [
        "--format=text",
        "--format=html",
        "--format=csv",
        "--format=perfetto",
        "--json",
    ] {
        let output = qptrace(&["report", &trace, "--redact", format], b"");
        assert_eq!(output.status.code(), plain.status.code());
        assert_no_names(&[output.stdout, output.stderr].concat(), format);
    }
}

#[test]
fn every_format_is_diagnosed_as_it_is_without_redaction() {
    let verdict = |explanation: &Value| {
        let diagnosis = &explanation["diagnosis"];
        let fields = ["rdma_related", "first_event", "adapter_role", "confidence"];
        json!([kinds(explanation), fields.map(|name| &diagnosis[name])])
    };
    for case in kinds::cases() {
        let log = case.lines.join("\n");
        let redacted = run(&["--json", "--redact"], log.as_bytes()).stdout;
        let redacted = serde_json::from_slice(&redacted).unwrap();
        assert_eq!(verdict(&redacted), verdict(&explain(&log)), "{log}");
    }
}
