//! NCCL, RCCL and their plugins, and what PyTorch and Slurm say when a job fails.

use crate::diagnosis::explanation::Confidence::*;
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Rule, aside, context, detail, echo, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for an error completion, as each release from 2.3 on has worded it.
macro_rules! completion {
    ($before:literal) => {
        concat!(
            $before,
            r"NET/IB\S* ?: ?Got completion (from peer ({peer:a}(\x25[\w.-]+)?(<%d>)? |.{0,120}?))?with (error |status=(\w+\()?){wc_status:d}\)?,? ",
            r"opcode[ =](\w+\()?{wc_opcode:d}\)?,? ((len|reqSize)[ =]%d,? )?vendor[ _]err[ =]{vendor_err:d}",
            r"( (\(|req_type=)?{operation=Send|Recv|Flush|IPut|Unused}\)?)?",
            r"( localGid {local_gid=[0-9a-f:.]*[0-9a-f]} remoteGids? ?{remote_gid=[0-9a-f:.]+})?( hca {ibdev:w})?"
        )
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "vendor", completion!("WARN ")).with(Fact::Ulp, "NCCL"),
    // PyTorch repeats the completion under "Last error:".
    echo(WcError, "vendor", completion!("")).with(Fact::Ulp, "NCCL"),
    context("devIndex=", r"NET/IB: (\w+: )?Got (CQE|completion) with error \(devIndex"),
    aside(WcError, "communicator", r"communicator encountered a fatal error").with(Fact::Ulp, "NCCL"),
    event(QpModifyFailed, "ibv_modify_qp", r"Call to ibv_modify_qp failed with (error |%d ){error_text=[A-Z][a-z]+( [a-z]+){0,4}?}( errno %d|, on dev {ibdev:w}:%d, curr state \w+, next state {qp_state:w}(, local GID index %d, local GID {local_gid=[0-9a-f:.]+}, remote GID {remote_gid=[0-9a-f:.]+})?|\W*$)").with(Fact::Ulp, "NCCL").unless_chatter(),
    event(VerbsCallFailed, "ibv_ mlx5dv_", concat!(r"Call to {call=(ibv|mlx5dv)_\w+}(\(\))? (failed|returned)", strerror!())).with(Fact::Ulp, "NCCL").unless_chatter(),
    event(VerbsCallFailed, "Unable", r"NET/IB ?: Unable to {call=open|query} device {ibdev:w}").with(Fact::Ulp, "NCCL"),
    context("OOB", r"NET/IB\S* ?: Using .*OOB [\w.-]+:{address:a}"),
    context("Bootstrap", r"NCCL INFO Bootstrap ?: Using (\[%d\])?[\w.-]+:{address:a}"),
    context("Using~network", r"NCCL INFO Using network {job_network=Socket|IB|AWS|Libfabric|OFI|UCX}"),

    event(JobCommError, "Watchdog", r"Watchdog caught collective operation timeout(: WorkNCCL\((SeqNum=%d, )?OpType={collective=[A-Z_]+}.{0,120}? ran for {ran_ms:d} milliseconds)?").with(Fact::Problem, "a collective timed out"),
    detail(JobCommError, "ncclRemoteError ncclSystemError", r"\b{problem=ncclRemoteError|ncclSystemError}\b"),
    detail(JobCommError, "NCCL~error NCCL~failure", r"NCCL (error|failure)\b.{0,120}?{problem=remote process exited|unhandled system error}"),
    event(JobCommError, "remote~peer", r"{problem=Connection closed by remote peer} {peer:a}"),

    event(JobFailure, "CUDA~ Cuda~ HIP", r"{problem=(CUDA|HIP) out of memory}|(CUDA|Cuda|HIP) (error|failure)\b.{0,12}?{problem=out of memory|(an )?illegal (memory access|instruction)|device-side assert|uncorrectable (ECC|NVLink) error|unspecified launch failure}"),
    event(JobFailure, "oom-kill oom_kill", r"slurmstepd.{0,40}Detected %d oom.kill event").with(Fact::Problem, "it ran out of memory"),
    event(JobFailure, "shared~memory", r"WARN .{0,30}{problem=(Error while|failed to) (creating|attaching to|extend) shared memory}"),
    event(JobFailure, "Duplicate~GPU", r"{problem=Duplicate GPU detected}"),
    event(JobFailure, "Cuda~ HIP", r"WARN (Cuda|HIP) failure").with(Fact::Problem, "a call to the GPU's runtime failed"),
    event(JobFailure, "socketStartConnect socketPollConnect Connect~to", r"WARN (socket(Start|Poll)Connect:?|Net :) (([Cc]onnect )?to {peer:a}|exceeded|connect returned)").with(Fact::Problem, "a TCP connection could not be made"),
];

pub fn comm_error(reading: &mut Reading) {
    reading.say("the job's communication failed[: {problem*}][ ({collective})]");
    if reading.boot.general.is(Fact::JobNetwork, "Socket") {
        reading.rule_out_rdma(Likely);
        reading.note("NCCL says that it uses TCP sockets, not RDMA.");
        return;
    }
    reading.concern = Concern::Unknown;
    reading.note("A rank says this once another has failed or fallen behind, whatever the reason.");
    reading.suggest(
        "Give the output of all ranks, from a run with NCCL_DEBUG=WARN or UCX_LOG_LEVEL=warn.",
    );
    reading.suggest("While the job hangs, see on each node which queues stand still: qptrace scan");
}

pub fn failure(reading: &mut Reading) {
    reading.say("the job failed outside RDMA: {problem*}");
    reading.rule_out_rdma(Likely);
    reading.note("Once a rank has gone, the others' requests to it fail too.");
}
