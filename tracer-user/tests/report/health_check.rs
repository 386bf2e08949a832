//! The Slurm health check, among stand-ins for the programs that it runs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

const SCRIPT: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../packaging/qptrace-health.sh"
);
/// As the real one does, it gives 2 if it cannot make its trace.
const QPTRACE: &str = r#"
while [ $# -gt 0 ] && [ "$1" != -o ]; do shift; done
if [ $# -gt 0 ]; then echo "$CHECK" >"$2" || exit 2; fi
exit "$STATUS""#;

struct Node(tempfile::TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(tempfile::tempdir().expect("a directory"));
        let note = r#"echo "${0##*/} $*" >>calls"#;
        for (name, body) in [("qptrace", QPTRACE), ("scontrol", note), ("logger", note)] {
            let path = node.0.path().join(name);
            // A file that this process had open for writing may be busy when it is run.
            let write = Command::new("sh")
                .args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" >"$0""#])
                .arg(&path)
                .arg(body)
                .status();
            assert!(write.expect("sh runs").success());
            fs::set_permissions(path, PermissionsExt::from_mode(0o755)).expect("a mode");
        }
        node
    }

    /// What it told Slurm and the log. The trace holds `label`.
    fn check(&self, status: u8, label: &str) -> String {
        let calls = self.0.path().join("calls");
        fs::write(&calls, "").expect("a file");
        let mut script = Command::new(SCRIPT);
        script
            .current_dir(&self.0)
            .env_clear()
            .env("PATH", self.0.path())
            .envs([
                ("QPTRACE_HEALTH_DIRECTORY", "traces"),
                ("SLURMD_NODENAME", "n7"),
                ("STATUS", &status.to_string()),
                ("CHECK", label),
            ]);
        assert!(script.output().expect("it runs").status.success());
        fs::read_to_string(calls).expect("a file")
    }

    fn traces(&self) -> Vec<String> {
        let entries = self
            .0
            .path()
            .join("traces")
            .read_dir()
            .expect("a directory");
        let texts = entries
            .flatten()
            .map(|entry| fs::read_to_string(entry.path()).expect("a file"));
        texts
            .filter(|text| !text.is_empty())
            .map(|text| text.trim().to_owned())
            .collect()
    }
}

#[test]
fn only_a_fault_drains_the_node_and_leaves_a_trace() {
    let node = Node::new();
    assert_eq!(node.check(0, "well"), "");
    assert!(
        node.check(3, "blind")
            .starts_with("logger -t qptrace-health could not observe")
    );
    let drained = node.check(1, "fault");
    let reason = "scontrol update NodeName=n7 State=DRAIN Reason=qptrace: RDMA fault; see ";
    let trace = drained.strip_prefix(reason).unwrap().trim();
    assert_eq!(
        fs::read_to_string(node.0.path().join(trace)).unwrap(),
        "fault\n"
    );
    assert_eq!(node.traces(), ["fault"]);
}

#[test]
fn a_node_that_fails_for_days_keeps_every_incident_and_a_bounded_number_of_repeats() {
    let node = Node::new();
    node.check(1, "first");
    node.check(0, "well");
    node.check(1, "second");
    (0..52).for_each(|number| drop(node.check(1, &format!("again {number}"))));
    let traces = node.traces();
    let has = |label: &str| traces.iter().any(|trace| trace == label);
    assert!(
        has("first") && has("second") && has("again 51") && !has("again 1"),
        "{traces:?}"
    );
    assert_eq!(traces.len(), 52);
}

#[test]
fn a_node_with_no_place_for_a_trace_is_still_drained() {
    let node = Node::new();
    fs::write(node.0.path().join("traces"), "in the way").unwrap();
    assert!(
        node.check(1, "fault")
            .ends_with("State=DRAIN Reason=qptrace: RDMA fault; no trace could be saved\n")
    );
}
