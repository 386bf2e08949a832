//! The ways in which a job ends by itself, as CUDA, Python, the launchers and the kernel report them.

use super::library::Library;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Action, Rule, event};
use crate::terms::Ending::{self, *};
use crate::terms::Kind::*;
use crate::terms::{Fact, Layer, Value};

const fn end(ending: Ending, anchors: &'static str, format: &'static str) -> Rule {
    event(JobFailure, anchors, format).ending(ending)
}

const fn hint(anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Hint, anchors, format).only_for_jobs()
}

/// A format for the last line of a Python traceback.
macro_rules! exception {
    ($names:literal, $rest:literal) => {
        concat!(r"(^|\] )(\w+\.)*{exception=", $names, r"}", $rest)
    };
}
const EXCEPTION: &str = "Error: Exception: AssertionError MemoryError";

#[rustfmt::skip]
pub static KERNEL_RULES: &[Rule] = &[
    end(GpuHardware, "NVRM:", r"NVRM: Xid \((PCI:)?{gpu_pci=[0-9a-f:.]+}\): {xid:d},").with(Fact::Problem, "a GPU reported an error"),
    end(HostMemory, "Killed~proc", r"[Oo]ut of memory( \(\w+\))?: Killed process {pid:d} \({task=[^\)]{1,40}}\)").with(Fact::Problem, "the kernel killed a process for lack of memory"),
];

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    end(GpuMemory, "CUDA~ Cuda~ HIP", r"{problem=(CUDA|HIP) out of memory}|(CUDA|Cuda|HIP) (error|failure)\b.{0,12}?{problem=out of memory}"),
    end(GpuMemory, "CUDA~ Cuda~", r"WARN Failed to CUDA (host )?[cm]?alloc|CUBLAS_STATUS_ALLOC_FAILED"),
    end(GpuHardware, "CUDA~ Cuda~ HIP", r"(CUDA|Cuda|HIP) (error|failure)\b.{0,12}?{problem=uncorrectable (ECC|NVLink) error|[Ii]nvalid access of peer GPU memory}"),
    end(GpuCode, "CUDA~ Cuda~ HIP", r"(CUDA|Cuda|HIP) (error|failure)\b.{0,12}?{problem=(an )?illegal (memory access|instruction)|device-side assert|misaligned address|CUBLAS_STATUS_(EXECUTION_FAILED|NOT_INITIALIZED|INTERNAL_ERROR)}"),
    end(GpuTrap, "launch~fail", r"(?i:cuda|hip) (error|failure)\b.{0,120}?{problem=unspecified launch failure}"),
    end(Setup, "shared~memory /dev/shm/nccl", r"{problem=(Error while|failed to) (creating|attaching to|create|extend) (shared memory|/dev/shm/nccl)}").unless_chatter(),
    end(Setup, "Duplicate~GPU", r"{problem=Duplicate GPU detected}"),
    end(Setup, "Cuda~ HIP", r"WARN (Cuda|HIP) failure( %d)?( '{reason=[^']{1,80}}')?").with(Fact::Problem, "a call to the GPU's runtime failed"),

    end(HostMemory, "oom-kill oom_kill", r"(slurmstepd.{0,40}|error: )Detected %d oom.kill event").with(Fact::Problem, "it ran out of memory"),
    end(HostMemory, "srun:", r"srun: error: {host:a}: tasks? {rank:d}\S*: Out Of Memory").with(Fact::Problem, "it ran out of memory"),
    end(HostMemory, "bad_alloc", r"what\(\): std::bad_alloc").with(Fact::Problem, "it ran out of memory").only_for_jobs(),
    end(TimeLimit, "CANCELLED DUE~TO", r"(CANCELLED AT %s |^)DUE TO TIME LIMIT").with(Fact::Problem, "it reached its time limit").only_for_jobs(),
    end(TimeLimit, "walltime", r"job killed: walltime %d exceeded limit").with(Fact::Problem, "it reached its time limit").only_for_jobs(),
    end(Preemption, "CANCELLED DUE~TO", r"(CANCELLED AT %s |^)DUE TO (PREEMPTION|JOB REQUEUE)").with(Fact::Problem, "it was preempted or requeued").only_for_jobs(),
    end(Killed, "CANCELLED", r"CANCELLED AT %s DUE TO NODE FAILURE").with(Fact::Problem, "Slurm lost one of its nodes").only_for_jobs(),
    end(Killed, "CANCELLED", r"CANCELLED AT %s (DUE to SIGNAL \w+ )?\*\*\*").with(Fact::Problem, "it was cancelled").only_for_jobs(),
    end(Killed, "srun:", r"srun: error: {host:a}: tasks? {rank:d}\S*: {problem=Killed|Segmentation fault|Bus error|Floating point exception|Illegal instruction}"),
    end(Killed, "noticed~that", r"process rank {rank:d} with PID %d on node {host:a} exited on signal %d \({problem=Killed|Segmentation fault|Bus error|Floating point exception|Illegal instruction}\)"),
    end(Killed, "(exitcode:", r"failed \(exitcode: -{signal=[1-9]1?}\) local_rank: ").with(Fact::Problem, "it was killed").only_for_jobs(),

    // srun and torchrun tell where a rank ran, in the lines with which they give up.
    hint("srun:", r"srun: error: {host:a}: tasks? {srun_task:d}\S*: "),
    hint("host~: host~~~~~~:", r"^host : {host:a}$"),
    hint("(local_rank:", r"^rank : {rank:d} \(local_rank: %d\)"),
];

/// These come after every rule that knows an exception's words, or that finds RDMA named in them.
#[rustfmt::skip]
pub static EXCEPTION_RULES: &[Rule] = &[
    // torchrun raises these because a rank has ended.
    hint(EXCEPTION, exception!("ChildFailedError|SignalException|ProcessRaisedException|ProcessExitedException", ":")),
    // An exception that may be about the network is not known to be the job's own.
    Rule::new(Action::UnknownFatal, EXCEPTION, r"(?i:(timeout|connection|network|pipe)\w*Error:|(Error|Exception): .*(nccl|\bmpi|socket|connect|timed? ?out|\bpeer|transfer|collective|communicat))").unless_chatter(),
    end(HostMemory, EXCEPTION, exception!(r"MemoryError|OSError: \[Errno 12\]|RuntimeError: .{0,100}can't allocate memory", r"(\W|$)")).only_for_jobs(),
    end(Exception, EXCEPTION, exception!("(Key|Value|Index|Type|Attribute|Name|UnboundLocal|Assertion|ZeroDivision|FloatingPoint|Overflow|Recursion|NotImplemented|Import|ModuleNotFound|FileNotFound|FileExists|IsADirectory|NotADirectory|Permission|UnicodeDecode|JSONDecode|Unpickling|Syntax)Error", "(: {reason=.{1,120}}|$)")).only_for_jobs(),
    end(Exception, EXCEPTION, exception!("RuntimeError|OSError", r": (\[Errno %d\] )?{reason=(No space left on device|Disk quota exceeded|Too many open files|DataLoader worker|The (expanded )?size of|mat1 and mat2|shape |Sizes of tensors|Expected (all tensors|to have finished reduction)|Error\(s\) in loading state_dict|cuDNN error).{0,100}}")).only_for_jobs(),
    // If a rank prints one of these, that is an event too.
    Rule::new(Action::UnknownFatal, EXCEPTION, exception!(r"\w*(Error|Exception)", ": {reason=.{1,120}}")).ending(UnknownException).unless_chatter().only_for_jobs(),
];

/// The Xids with which NVIDIA's driver reports a program's fault, or that a GPU is lost to its jobs.
const XIDS_THAT_END_JOBS: [i64; 15] = [
    13, 31, 43, 48, 62, 64, 74, 79, 94, 95, 109, 119, 120, 140, 154,
];

pub fn failure(reading: &mut Reading) {
    let Some(ending) = Ending::of(&reading.facts) else {
        return;
    };
    reading.rule_out_rdma(Likely);
    if !reading.is_programs() {
        kernels_report(reading);
    } else if ending.is_schedulers() {
        reading.say("the scheduler ended the job: {problem*}");
    } else if matches!(ending, Killed | UnknownException) {
        reading
            .say("{who} ended[: {problem*}][ by signal {signal}][ with {exception}][: {reason}]");
    } else {
        reading.say(
            "{who} failed outside RDMA[: {problem*}][: {exception}][: {reason}][, towards {peer*}]",
        );
    }
    if matches!(ending, Killed | UnknownException | TimeLimit) {
        reading.concern = Concern::Unknown;
        reading.role = Unknown;
    }
    advise(reading, ending);
}

/// The kernel reports such ends all the time. One matters only if a job's errors follow from it.
fn kernels_report(reading: &mut Reading) {
    reading.layer = Layer::Minor;
    reading.say("{problem}[ on {host}][: Xid {xid*}][ at {gpu_pci*}][: {task*}]");
    let ends_jobs =
        |xid: &Value| matches!(xid, Value::Number(xid) if XIDS_THAT_END_JOBS.contains(xid));
    if reading.facts.has(Fact::Xid) && !reading.facts.all(Fact::Xid).any(ends_jobs) {
        reading.facts.remove(Fact::Ending);
    }
}

fn advise(reading: &mut Reading, ending: Ending) {
    match ending {
        GpuMemory => {
            reading.note("The communication library needs GPU memory too, for its buffers.");
            reading.suggest("See whether another process holds the GPU's memory[ on {host}]. If none does, make the batch or the model's share smaller: nvidia-smi");
        }
        HostMemory => {
            reading.suggest("See which process was killed[ on {host}], and how much it held: dmesg | grep -i 'killed process'");
        }
        GpuHardware => {
            reading.suggest("Read the GPU's errors[ on {host}]: dmesg | grep Xid; nvidia-smi -q -d ECC,ROW_REMAPPER");
            reading.suggest_disruptive("If the GPU has an uncorrectable error or is lost, drain its node and reset the GPU. Xids 13, 31 and 43 usually mean a bug in the program instead.");
        }
        GpuCode | GpuTrap => {
            reading.note("A bug in a GPU kernel does this, and so does a faulty GPU.");
            reading.suggest("See whether the driver reports an Xid[ on {host}]: dmesg | grep Xid");
            reading.suggest("To find the kernel that fails, run the job with: CUDA_LAUNCH_BLOCKING=1");
        }
        Setup if reading.facts.texts(Fact::Problem).any(|problem| problem.contains("shared") || problem.contains("shm")) => {
            reading.suggest("In the job's own environment, see the size of shared memory. A container's default is too small: df -h /dev/shm");
        }
        Setup => reading.suggest("In the job's own environment, see which GPUs it has, and the driver's version. Each rank needs a GPU of its own: nvidia-smi"),
        TimeLimit => {
            reading.note("A job that is too slow ends this way, and so does a job that hangs.");
            reading.suggest("See whether the job's output went on until the limit.");
        }
        Preemption => reading.suggest("See why the scheduler ended it: sacct -j JOB -o jobid,state,reason"),
        Exception | UnknownException => reading.suggest("Read the traceback above this line."),
        Killed => {
            reading.note("The log does not say why. A process that is killed with no word has often run out of memory.");
            reading.suggest("See what the kernel says[ on {host}]: dmesg | qptrace explain");
        }
        Tcp => tcp(reading),
    }
}

fn tcp(reading: &mut Reading) {
    const PRIVATE_TO_A_NODE: [&str; 5] = ["127.", "172.17.", "169.254.", "192.168.122.", "fe80:"];
    reading.may_have_lost_peer();
    reading.note("Ranks first reach one another over TCP, before any RDMA. That fails if they pick an interface that does not join the nodes, if a firewall is between them, or if the other rank has already ended.");
    let setting = Library::of(reading).and_then(Library::interface_setting);
    reading.suggest(&format!(
        "Find the interface that joins all nodes, and use it in {}: ip -br address",
        setting.unwrap_or("the address that the job is given")
    ));
    let peer = reading.facts.text(Fact::Peer).unwrap_or_default();
    if PRIVATE_TO_A_NODE
        .iter()
        .any(|start| peer.starts_with(start))
    {
        reading.note("Other nodes usually cannot reach an address like {peer}. It belongs to a loopback, a local bridge or a single link.");
    } else {
        reading.suggest("See whether this node reaches that address. If it does, look for a firewall: ping {peer}");
    }
}
