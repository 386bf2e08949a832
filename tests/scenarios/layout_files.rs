//! `qptrace layout`, and what becomes of a file that is wrong.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use vm_tests::host::{self, Checked};

use crate::harness::layouts::layout_file;
use crate::harness::prelude::*;

/// The module, a path, and what jq makes of its offset. If believed, each would raise a false
/// alarm or hide queues.
const MISTAKES: [(&str, &str, &str); 4] = [
    ("mlx5_ib", "mlx5_ib_qp.sq.tail", ". - 28"),
    ("mlx5_ib", "mlx5_core_dev.priv.health.miss_counter", ". - 4"),
    ("ib_core", "ib_qp.qp_num", ". + 40"),
    // No object pins this one on an idle node, so only its values give it away.
    ("ib_core", "ib_qp.uobject", ". - 8"),
];

fn with_files(kernel: Kernel) -> Run {
    let file = layout_file(kernel);
    let mut script = format!(
        r#"
        try() {{
            jq "$2" '{file}' >"$1.json"
            record "$1" qptrace scan --json --stall-after 300ms --layout "$1.json" -o "$1.jsonl"
        }}
        start_load
        load post 40; settle
        try right .
        try other-build '.modules[].build_id = "00ff"'
    "#
    );
    for (module, path, change) in MISTAKES {
        let field =
            format!(r#"(.modules[] | select(.name == "{module}").fields["{path}"].offset)"#);
        let _ = writeln!(script, "try {path} '{field} |= {change}'");
    }
    MLX5.run(kernel, &script)
}

fn module(report: &Report, name: &str) -> Value {
    let mut modules = report.summary["modules"]
        .as_array()
        .expect("modules")
        .iter();
    modules
        .find(|module| module["name"] == name)
        .expect("it is loaded")
        .clone()
}

#[track_caller]
fn assert_refused(run: &Run, name: &str, refused: &str) {
    let said = run.text(&format!("{name}.err"));
    assert!(
        said.contains(&format!("{refused}: refused the layout file")),
        "{name}: {said}"
    );
    let report = run.report(name);
    report.assert_healthy();
    assert_has!(module(&report, refused), {"layout": "discovery"});
    assert_has!(report.queue(json!({"lqpn": run.load_qpn(0)})), {"ring": {"head": 40, "tail": 40}});
}

/// What `qptrace layout` prints on the host, or else what it says.
fn layout(run: &Run, args: &[&str]) -> Result<Value, String> {
    let output = run.on_host(&[&["layout"], args].concat());
    match output.status.code() {
        Some(0) => Ok(serde_json::from_slice(&output.stdout).expect("JSON")),
        Some(2) => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
        other => panic!("it ended with {other:?}"),
    }
}

scenarios! {
    on [linux_5_10];

    fn right_file_is_used_and_the_trace_says_so(kernel) {
        let run = with_files(kernel);
        assert_eq!(run.text("right.err").matches("refused").count(), 0);
        let replay = run.replay("right.jsonl");
        replay.assert_healthy();
        assert_has!(module(&replay, "mlx5_ib"), {"layout": "file"});
    }

    fn file_for_another_build_is_refused(kernel) {
        let run = with_files(kernel);
        assert_refused(&run, "other-build", "mlx5_ib");
        assert!(run.text("other-build.err").contains("build id 00ff"));
    }

    fn wrong_offsets_are_refused_and_give_no_finding(kernel) {
        let run = with_files(kernel);
        for (name, path, _) in MISTAKES {
            assert_refused(&run, path, name);
            let recorded = module(&run.replay(&format!("{path}.jsonl")), name);
            assert!(recorded["layout_refusals"][0].is_string(), "{recorded}");
        }
    }

    fn every_form_of_a_module_gives_the_same_layout(kernel) {
        let run = with_files(kernel);
        let files = host::files_under(&kernel.debuginfo().expect("debuginfo")).expect("its files");
        let original = files.iter().find(|file| file.ends_with("rdma_cm.ko")).expect("rdma_cm");
        fs::copy(original, run.dir.join("rdma_cm.ko")).expect("a copy");
        Command::new("sh").current_dir(&run.dir).args(["-ec", "
            gzip -k1 rdma_cm.ko; xz -k0 rdma_cm.ko; zstd -q rdma_cm.ko
            objcopy --only-keep-debug --compress-debug-sections=zlib rdma_cm.ko rdma_cm.ko.debug
            objcopy --strip-debug rdma_cm.ko stripped.ko
            head -c 100000 rdma_cm.ko >short.ko
        "]).check().expect("the other forms");
        let plain = layout(&run, &["rdma_cm.ko"]).expect("a layout");
        assert_has!(plain["modules"][0], {"name": "rdma_cm", "made_from": "DWARF"});
        for suffix in ["gz", "xz", "zst", "debug"] {
            assert_eq!(layout(&run, &[&format!("rdma_cm.ko.{suffix}")]).expect("a layout"), plain);
        }
        assert_eq!(layout(&run, &["stripped.ko", "rdma_cm.ko.debug"]).expect("a layout"), plain);
        for (args, reason) in [
            (&["stripped.ko"][..], "debuginfo"),
            (&["short.ko"], "damaged"),
            (&["right.json"], "neither ELF nor BTF"),
            (&["rdma_cm.ko", "-o", "right.json"], "--force"),
        ] {
            let said = layout(&run, args).expect_err("a refusal");
            assert!(said.contains(reason), "{args:?}: {said}");
        }
    }
}

scenarios! {
    fn file_from_btf_on_another_machine_serves_the_node(kernel) {
        let run = MLX5.run(kernel, "
            cat /sys/kernel/btf/vmlinux >vmlinux.btf
            record truth qptrace check --json --attach none
        ");
        let modules = kernel.fetch().expect("the kernel").modules().display().to_string();
        assert!(layout(&run, &[&modules]).expect_err("a refusal").contains("--vmlinux"));
        let file = layout(&run, &[&modules, "--vmlinux", "vmlinux.btf"]).expect("a layout");
        let (lines, report) = (run.json_lines("truth.out"), run.report("truth"));
        for name in ["ib_core", "ib_ipoib", "mlx5_core", "mlx5_ib"] {
            let own = file["modules"].as_array().expect("a list").iter().find(|own| own["name"] == name).expect("the module");
            assert_has!(own, {"made_from": "BTF", "build_id": module(&report, name)["build_id"]});
            let truth = lines.iter().find(|line| line["module"] == name).expect("the module");
            for (path, offset) in truth["offsets"].as_object().expect("offsets") {
                let measure = if path.contains('.') { "offset" } else { "size" };
                assert_eq!(&own["fields"][path][measure], offset, "{path}");
            }
        }
    }
}
