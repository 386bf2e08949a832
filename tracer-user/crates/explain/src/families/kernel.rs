//! Crashes, warnings, blocked tasks and stuck CPUs. Their stack decides whether they concern RDMA.

use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Action, Heading, Rule, detail, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A rule for the first line of a report that goes on with a call stack.
const fn report(heading: Heading, anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::StackReport(heading), anchors, format)
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    Rule::new(Action::Boot, "Linux~version --~Boot Reboot", r"^Linux version \d+\.\d+|Linux version \d+\.\d+\S* \(\S+@|^-- (Reboot|Boot [0-9a-f]{32}) --"),
    Rule::new(Action::KdumpBoot, "elfcorehdr", r"[Cc]ommand line:.*\belfcorehdr=|^elfcorehdr: "),

    report(Heading::Oops, "dereference", r"(BUG:|[Uu]nable to handle) (unable to handle )?[Kk]ernel NULL pointer dereference( on \w+)?((, address:| at( virtual address)?) {fault_address:x}\b)?").with(Fact::Fault, "NULL pointer dereference"),
    report(Heading::Oops, "BUG: nable~to~handle", r"[Uu]nable to handle (page fault for address:|kernel (paging request|data access|instruction fetch|unaligned access|(write to|read from|execute from|access to) )[\w -]{0,50}? (at|address)) {fault_address=(0x)?[0-9a-f]{8,16}}\b").with(Fact::Fault, "bad memory access"),
    report(Heading::Oops, "protection", r"{fault=general protection fault}((, (probably|maybe) for (non-canonical )?address {fault_address:x})|: [0-9a-f]{4} \[)"),
    report(Heading::Oops, "BUG", r"{fault=kernel BUG} at {source=\S+:\d+}!"),
    report(Heading::Oops, "KASAN:", r"BUG: {fault=KASAN: [\w-]+} in {function=[\w.]+}(\S* \[{module:w}\])?"),
    report(Heading::Oops, "Internal SError", r"Internal error: {fault=synchronous external abort|Oops - \w+|BRK handler|SP/PC alignment exception|undefined instruction}: %x \[#|{fault=SError} Interrupt on CPU"),
    report(Heading::Oops, "Oops", r"\bOops(: [0-9a-f]{4}\b|: [\w ]+, sig: %d|: [0-9a-f]+ \[#| - \w+)"),
    report(Heading::Oops, "opcode: divide segment:", r"{fault=invalid opcode|divide error|stack segment}: [0-9a-f]{4} \[#?%d\]"),
    report(Heading::Warning, "WARNING:~CPU WARNING:~at", r"WARNING: (CPU: {cpu:d} PID: {pid:d} )?at {source=\S+}( {function=[\w.]+}(\S* \[{module:w}\])?)?"),
    report(Heading::Warning, "WARNING:~drivers WARNING:~include WARNING:~kernel WARNING:~lib WARNING:~mm/ WARNING:~net/ WARNING:~fs/ WARNING:~block WARNING:~./ WARNING:~/", r"WARNING: {source=\S+:\d+} at {function=[\w.]+}(\S* \[{module:w}\])?"),
    detail(RdmaWarning, "field-spanning", r#"detected {problem=field-spanning write} \(size %d\) of single field "({field=eseg->inline_hdr\.start}|[^"]+)" at \S*(infiniband|mellanox/mlx[45])/"#),
    report(Heading::Warning, "BUG:", r"BUG: {problem=sleeping function called from invalid context|scheduling while atomic|using smp_processor_id\(\) in preemptible}"),
    report(Heading::Warning, "locking inconsistent suspicious UBSAN:", r"(WARNING|INFO): {problem=possible (circular|recursive) locking|inconsistent lock state|suspicious RCU usage}|{problem=UBSAN}: [\w -]+ in {source=\S+:\d+}"),
    report(Heading::HungTask, "blocked", r"task {task=.{1,40}}:{pid:d} blocked (in I/O wait )?for more than {blocked_s:d} seconds"),
    report(Heading::SoftLockup, "lockup", r"soft lockup - CPU#{stalled_cpu:d} stuck for {stuck_s:d}s!( \[{task=.{1,40}}:{pid:d}\])?"),
    report(Heading::SoftLockup, "LOCKUP", r"Watchdog detected {lockup=hard} LOCKUP on cpu {stalled_cpu:d}").after_waiting(10.0),
    // 21 s is the lowest default for how long RCU waits.
    report(Heading::RcuStall, "rcu_", r"INFO: rcu_\w+ (self-detected stall on CPU( \{? ?{stalled_cpu:d}\}?)?|detected (expedited )?stalls? on CPUs?(/tasks: \{ ?{stalled_cpu:d})?)(.{0,40}t={stall_jiffies:d} jiffies)?").after_waiting(21.0),
    report(Heading::Missing, "RIP: Trace: trace:", r"\b(RIP: 0010:|Call [Tt]race:\W*$)").with(Fact::Heading, "missing"),
    event(KernelPanic, "syncing", r"\bKernel panic - not syncing: {reason=.{1,120}}"),
];

/// Takes an event away from RDMA, unless RDMA code is on its stack.
fn follow_stack(reading: &mut Reading) {
    let has_stack = reading.facts.has_any(&[
        Fact::FaultingFunction,
        Fact::BlockedIn,
        Fact::StalledFunction,
    ]);
    if !has_stack {
        reading.concern = Concern::Unknown;
        reading.note("The log holds no stack for it, so it cannot tell whose code this is.");
    } else if !reading.facts.has(Fact::RdmaFunction) {
        reading.rule_out_rdma(Likely);
        reading.note("No RDMA code is on its stack. A driver's name under \"Modules linked in\" shows only that it was loaded.");
    }
}

pub fn oops(reading: &mut Reading) {
    reading.derive(Fact::Oopses, reading.event.count());
    reading.say("{fault|kernel oops}");
    let is_null = reading.facts.is(Fact::Fault, "NULL pointer dereference");
    match reading.facts.number(Fact::FaultAddress) {
        // An offset into a struct is easier to read without its leading zeros.
        Some(offset) if is_null => reading.say_more(&format!(" at address {offset:#x}")),
        _ => reading.say_more("[ at address {fault_address}]"),
    }
    reading.say_more("[ in {faulting_function}][ ({module})][, in {context} context]");
    if reading.event.kind == RdmaOops {
        for ibdev in reading.boot.general.texts(Fact::Ibdev) {
            reading.facts.add(Fact::Ibdev, ibdev);
        }
        reading.blame(Unknown, Likely);
        reading.note("This is a software fault, in RDMA code or in the adapter's driver[, reached from {caller}]. The log does not show what set it off.");
    } else {
        follow_stack(reading);
    }
    if reading.facts.has(Fact::Context) {
        reading.note("An oops in interrupt context always ends in a panic.");
    }
    note_kdump(reading);
    reading.suggest("Keep the vmcore if there is one, and search the kernel's and the vendor's fixes for {faulting_function|this trace}.");
    if reading.boot.ended_at_line.is_none() && reading.near(KernelPanic).is_none() {
        reading.suggest_disruptive(
            "Reboot if the node still runs: its kernel cannot be trusted after an oops.",
        );
    }
}

fn note_kdump(reading: &mut Reading) {
    if reading.boot.ended_in_kdump
        && let Some(line) = reading.boot.ended_at_line
    {
        reading.derive(Fact::KdumpBootLine, line);
        reading.note("From line {kdump_boot_line} on, the log is the kdump kernel booting, not a second failure. Look for its vmcore in /var/crash.");
    }
}

pub fn panic(reading: &mut Reading) {
    reading.say("the kernel panicked: {reason}");
    reading.rule_out_rdma(Possible);
    // These reasons follow an oops or a stall, whose report would have shown whose code it was.
    let follows_report = |reason: &str| {
        ["Fatal exception", "hung", "LOCKUP", "NMI"]
            .iter()
            .any(|word| reason.contains(word))
    };
    if reading.episode().count() == 1 && reading.facts.texts(Fact::Reason).any(follows_report) {
        reading.concern = Concern::Unknown;
        reading.role = Unknown;
    }
    reading.note("Nothing before the panic points at RDMA.");
    note_kdump(reading);
    reading.suggest("Read the lines before the panic, and keep the vmcore if there is one.");
}

pub fn warning(reading: &mut Reading) {
    if reading.facts.has(Fact::Heading) {
        reading.say("a stack trace[ in {warn_function}][ ({module})]");
        reading.note(
            "Its heading is not in the log, so it may be a warning, a crash or a blocked task.",
        );
        reading.suggest("Get the lines above it.");
        return;
    }
    reading.say("kernel warning[ in {warn_function}][ ({module})][ at {source}][: {problem}]");
    if reading.facts.is(Fact::Problem, "field-spanning write") {
        reading.blame(NotInvolved, Likely);
        reading.note("This is the compiler's bounds check, which warns once and lets the copy go on. In drivers it is usually a false alarm about how a field is declared.");
        reading.note("For {field} it is one: mlx5 lets a header run on into the next segment on purpose. Nothing was overwritten, and later kernels declare the field otherwise.");
        reading.suggest("To be sure, see that the queues still move: qptrace scan");
    } else {
        reading.note("A check in the kernel failed on the RDMA path, and the kernel carried on.");
    }
    reading.suggest("Search the kernel's and the vendor's fixes for {warn_function|this warning}.");
}

pub fn hung_task(reading: &mut Reading) {
    reading.say("task {task*} was blocked for {blocked_s} s[ in {blocked_in}]");
    follow_stack(reading);
    if reading.facts.has(Fact::RdmaFunction) {
        reading.note("It waits inside RDMA code ({rdma_function}), for the firmware, a completion or a lock.");
        reading.suggest("While the node is stuck, see which queues stand still: qptrace scan");
    }
    reading
        .suggest("Print the stacks of all blocked tasks to the log: echo w > /proc/sysrq-trigger");
}

pub fn hung_drain(reading: &mut Reading) {
    reading.say("task {task*} waited {blocked_s} s for a queue pair to drain, in {blocked_in}[ from {caller}][ ({module})]");
    reading.note("A drain posts one last request and waits, with no timeout, for it to be flushed. The driver never flushed it, or nobody polls that completion queue.");
    reading.suggest("While the task is stuck, tell the two apart: qptrace scan -o drain.jsonl");
    reading.suggest_disruptive("The task cannot be killed. Reboot once the evidence is saved.");
}

pub fn cpu_stall(reading: &mut Reading) {
    reading.say("CPU[ {stalled_cpu*}] was stuck[ for {stuck_s} s][ in {stalled_function}][, running {task}]");
    follow_stack(reading);
    if reading.facts.has(Fact::RdmaFunction) {
        reading.note("It was running RDMA code ({rdma_function}).");
    }
    reading.suggest("Find what {stalled_function|that CPU} was waiting for. If it is a lock, another CPU's stack in the log shows the holder.");
}
