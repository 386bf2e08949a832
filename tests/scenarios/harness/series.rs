//! Several loads, one after the other, under one `watch`. Attaching is what costs most time.

use std::fmt::Write;

use vm_tests::Kernel;

use super::pool::{MLX5, Setup};
use super::run::Run;

/// Each case's QPs get a block of numbers to themselves, which tells their results apart.
const QPNS_PER_CASE: u64 = 0x100;

/// A load of some shape, and what happens to it. The load is gone before the watch ends.
#[derive(PartialEq)]
pub struct Case {
    pub shape: &'static str,
    pub script: &'static str,
}

pub struct Series {
    pub watch_args: &'static str,
    pub cases: &'static [Case],
}

fn first_qpn(index: usize) -> u64 {
    (index as u64 + 1) * QPNS_PER_CASE
}

impl Series {
    /// The run of every case.
    pub fn run_all(&self, kernel: Kernel) -> Run {
        self.run_all_on(MLX5, kernel)
    }

    pub fn run_all_on(&self, setup: Setup, kernel: Kernel) -> Run {
        let mut text = format!("start_watch {}\n", self.watch_args);
        for (index, Case { shape, script }) in self.cases.iter().enumerate() {
            let first = first_qpn(index);
            let _ = writeln!(text, "body() {{\nstart_load {shape}\n{script}\n}}");
            let _ = writeln!(text, "run_case {index} {first} body");
        }
        setup.run(kernel, &(text + "stop_watch"))
    }

    /// One case's files. Its "watch" report holds only that case's queues and findings.
    pub fn run(&self, kernel: Kernel, case: &Case) -> Run {
        let (mut run, index) = self.files(MLX5, kernel, case);
        run.case_qpns = Some(first_qpn(index)..first_qpn(index + 1));
        run
    }

    /// The same for mlx4 and mthca, whose drivers number QPs in turn, whatever the card would like.
    pub fn run_on(&self, setup: Setup, kernel: Kernel, case: &Case) -> Run {
        let (mut run, _) = self.files(setup, kernel, case);
        let last = run.load_counts().len() - 1;
        let [first, last] = [0, last].map(|index| run.load_qpn(index).as_u64().expect("a number"));
        run.case_qpns = Some(first..last + 1);
        run
    }

    fn files(&self, setup: Setup, kernel: Kernel, case: &Case) -> (Run, usize) {
        let index = self.cases.iter().position(|listed| listed == case);
        let index = index.expect("the series lists the case");
        let mut run = self.run_all_on(setup, kernel);
        run.dir.push(index.to_string());
        assert_eq!(run.status("case"), 0, "how the case's script ended");
        (run, index)
    }
}
