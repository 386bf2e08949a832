//! Crashes a guest once for all the tests that read its dumps.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use anyhow::Result;
use vm_tests::kdump::Doomed;
use vm_tests::{Ending, Kernel, Machine, host};

use super::cores::Core;
use super::report::Report;
use super::run::Run;
use super::{failures, pool};

/// On the host's clock. A scan takes a hundredth of it, so only a hang comes near.
const PATIENCE: &str = "120";

/// Its run has `vmcore`, which kdump took, beside what `script` left in `$OUT`.
pub struct Crash<'a> {
    pub name: &'static str,
    pub script: &'a str,
    /// The flags and the file's name for a `dump-guest-memory` after the script.
    pub by_qemu: Option<[&'a str; 2]>,
    /// The panic follows this at once.
    pub last_moments: &'a str,
    /// More for the second kernel to do.
    pub capture: &'a str,
}

type Shared = Arc<OnceLock<Result<Run, String>>>;
static RUNS: LazyLock<Mutex<HashMap<(&str, Kernel), Shared>>> = LazyLock::new(Mutex::default);

impl Crash<'_> {
    pub fn run(&self, kernel: Kernel) -> Run {
        failures::announce();
        let mut runs = RUNS.lock().expect("no holder panics");
        let shared = runs.entry((self.name, kernel)).or_default().clone();
        drop(runs);
        let crash = || self.run_once(kernel).map_err(|error| format!("{error:#}"));
        let run = shared.get_or_init(crash).clone();
        let run = run.unwrap_or_else(|error| panic!("the rig failed: {error}"));
        run.describe();
        run
    }

    fn run_once(&self, kernel: Kernel) -> Result<Run> {
        let mut machine = Machine::new(kernel);
        machine.memory_gib = 1;
        machine.programs.push(pool::qptrace().clone());
        let _core = Core::take();
        let dir = host::target_dir().join(format!("vm/dumps/{}-{kernel}", self.name));
        let mut node = Doomed::boot(machine, self.capture, &dir)?;
        node.run(&format!("begin_scenario\n{}", self.script))?;
        if let Some([flags, name]) = self.by_qemu {
            node.guest.dump_memory(flags, name);
        }
        node.crash(self.last_moments)?;
        Ok(Run {
            dir: node.guest.disk_dir(),
            case_qpns: None,
            ending: Ending::Crashed,
            printed: node.printed,
        })
    }
}

impl Run {
    /// The status of `scan --vmcore` on the host, its output and its errors. A hang gives 124.
    pub fn scan_file(&self, file: &str, args: &[&str]) -> (u64, String, String) {
        let mut scan = Command::new("timeout");
        scan.arg(PATIENCE).arg(pool::qptrace());
        scan.args(["scan", "--vmcore", file]).args(args);
        let output = scan.current_dir(&self.dir).output().expect("it starts");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let status = output.status.code().map_or(u64::MAX, |code| code as u64);
        (status, text(&output.stdout), text(&output.stderr))
    }

    pub fn scan_dump(&self, file: &str, args: &[&str]) -> Report {
        let (status, printed, errors) = self.scan_file(file, &[args, &["--json"]].concat());
        println!("{errors}");
        Report::parse(&printed, status)
    }
}
