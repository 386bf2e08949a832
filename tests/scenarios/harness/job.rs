//! The programs of `tests/rig/job`. Each is built at first use, and is the assignment that a script
//! needs in order to start it.

use std::process::Command;
use std::sync::LazyLock;

use vm_tests::host::{self, Checked};

/// A verbs program that misbehaves on request.
pub static JOB: LazyLock<String> = LazyLock::new(|| build("gcc", "main", "job"));
/// Posts as NCCL does.
pub static COLLECTIVE: LazyLock<String> =
    LazyLock::new(|| build("gcc", "collective", "collective"));
pub static ALLREDUCE: LazyLock<String> = LazyLock::new(|| {
    host::install(vm_tests::JOB_PACKAGES).expect("Open MPI installs");
    build("mpicc.openmpi", "allreduce", "allreduce")
});

fn build(compiler: &str, source: &str, name: &str) -> String {
    let program = host::target_dir().join(format!("vm-{name}"));
    let source = host::workspace().join(format!("tests/rig/job/{source}.c"));
    host::install(&["gcc", "libibverbs-dev"]).expect("the job's packages install");
    Command::new(compiler)
        .args(["-O1", "-Wall", "-Wextra", "-Werror", "-o"])
        .args([&program, &source])
        .args(["-libverbs", "-lmlx5"])
        .check()
        .expect("the job builds");
    format!("{}='{}'", name.to_uppercase(), program.display())
}
