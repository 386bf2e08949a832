//! The rules of docs/architecture.md that the crates' boundaries do not already enforce.

use std::fs;
use std::path::Path;

use regex::Regex;
use walkdir::WalkDir;

const EXPLAIN_LAYERS: [&str; 6] = [
    "terms",
    "framing",
    "matching",
    "events",
    "diagnosis",
    "families",
];
/// Within a crate, a folder uses none that comes after it here.
const ORDERS: [(&str, &[&str]); 3] = [
    (
        "crates/sample/src",
        &["rdma", "drivers", "consumers", "probes", "sampler"],
    ),
    ("crates/explain/src", &EXPLAIN_LAYERS),
    ("src", &["setup", "redact", "render", "session", "cli"]),
];
const FILES_AND_CLOCKS: &str = r#""/(sys|proc|dev)\b|\b(fs::|(Instant|SystemTime|Timestamp)::now)"#;

/// Each line of product code below `folder` that matches, with the name of its file.
fn lines_matching(folder: &str, pattern: &str) -> Vec<String> {
    let pattern = Regex::new(pattern).expect("a valid pattern");
    let mut found = Vec::new();
    for entry in WalkDir::new(Path::new(env!("CARGO_MANIFEST_DIR")).join(folder)) {
        let entry = entry.expect("the folder exists");
        let name = entry.path().strip_prefix(env!("CARGO_MANIFEST_DIR"));
        let name = name.expect("it is in this package").display().to_string();
        if !name.ends_with(".rs") || name.ends_with("tests.rs") || name.contains("/tests/") {
            continue;
        }
        let source = fs::read_to_string(entry.path()).expect("a readable file");
        for line in source.lines().take_while(|line| *line != "mod tests {") {
            if !line.trim_start().starts_with("//") && pattern.is_match(line) {
                found.push(format!("{name}: {}", line.trim()));
            }
        }
    }
    found
}

#[track_caller]
fn assert_none(lines: &[String]) {
    assert!(lines.is_empty(), "{}", lines.join("\n"));
}

#[test]
fn no_folder_uses_a_later_one() {
    for (root, folders) in ORDERS {
        for (place, folder) in folders.iter().enumerate() {
            for later in &folders[place + 1..] {
                let pattern = format!(r"\b(crate|super)::(\{{.*)?\b{later}\b");
                assert_none(&lines_matching(&format!("{root}/{folder}"), &pattern));
            }
        }
    }
}

/// The files at the top of the crate use every layer, so a layer could reach a later one through them.
#[test]
fn no_layer_of_explain_uses_the_top_of_its_crate() {
    let top = r"\bcrate::(\{|[A-Z]|scanner|mask|signs)|\bsuper::super\b";
    for layer in EXPLAIN_LAYERS {
        assert_none(&lines_matching(&format!("crates/explain/src/{layer}"), top));
    }
}

#[test]
fn the_readers_learn_of_the_machine_only_through_the_target() {
    assert_none(&lines_matching("crates/sample/src", FILES_AND_CLOCKS));
    let mut live = lines_matching("crates/sample/src", r"qptrace_target::(\{.*)?\blive\b");
    // Probes exist only in a live kernel.
    live.retain(|line| !(line.contains("/probes/") && line.contains("live::bpf")));
    assert_none(&live);
}

#[test]
fn the_detector_has_no_clock_and_reads_no_file() {
    assert_none(&lines_matching("crates/detect/src", FILES_AND_CLOCKS));
}

#[test]
fn the_search_finds_what_is_allowed_elsewhere() {
    assert!(!lines_matching("crates/target/src/live", FILES_AND_CLOCKS).is_empty());
    assert!(!lines_matching("src/cli", r"\bcrate::session\b").is_empty());
}
