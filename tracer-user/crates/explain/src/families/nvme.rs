//! NVMe. Most of its messages are the same over RDMA, TCP, Fibre Channel and PCIe.

use crate::diagnosis::explanation::Confidence::*;
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Rule, aside, context, detail, echo, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// The default of `nvme_core.io_timeout`. Admin commands wait longer.
const IO_TIMEOUT_S: f64 = 30.0;

/// A format for how a timeout names its command, in old kernels and new.
macro_rules! command {
    () => {
        r"I/O (tag )?{tag:d} (\([^\)]*\) )?(opcode {opcode:x} \([^\)]*\) )?QID {qid:d} timeout"
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(NvmeTimeout, "nvme", concat!(command!(), ", {action=aborting|disable controller|completion polled}")).with(Fact::Transport, "pcie").after_waiting(IO_TIMEOUT_S),
    // For a few releases nvme-rdma printed this too.
    event(NvmeTimeout, "nvme", concat!(command!(), ", {action=reset controller}")).with(Fact::Transport, "pcie or fabrics").after_waiting(IO_TIMEOUT_S),
    event(NvmeTimeout, "nvme", command!()).after_waiting(IO_TIMEOUT_S),
    event(NvmeTimeout, "nvme", r"queue {qid:d}: timeout (request|cid) {tag:x} type %d").with(Fact::Transport, "tcp").after_waiting(IO_TIMEOUT_S),
    event(NvmeTimeout, "nvme", r"I/O tag {tag:d} \(%x\) type %d opcode {opcode:x} \([^\)]*\) QID {qid:d} timeout").with(Fact::Transport, "tcp").after_waiting(IO_TIMEOUT_S),
    event(NvmeTimeout, "NVME-FC", r"NVME-FC\S+ io timeout").with(Fact::Transport, "fc").after_waiting(IO_TIMEOUT_S),
    aside(NvmeTimeout, "Property", r"Property (Set error: {property_set_error:d}|Get error: {property_get_error:d}), offset {offset:x}"),
    aside(NvmeTimeout, "nvme", r"(Removing after probe failure status|Disabling device after reset failure): {errno:d}|Abort status: {abort_status:x}|Device not ready; aborting \w+(, CSTS={csts:x})?"),

    event(NvmeKeepaliveFailure, "nvme_keep_alive_end_io", r"failed nvme_keep_alive_end_io error={keepalive_error:d}"),
    event(NvmeKeepaliveFailure, "keep-alive", r"keep-alive failed(: {errno:d})?").on_device(),
    event(NvmeKeepaliveFailure, "keep-alive", r"ctrl {target_ctrl:d} keep-alive timer \({timeout_s:d} seconds\) expired"),
    aside(NvmeKeepaliveFailure, "nvmet", r"ctrl %d fatal error occurred"),

    event(NvmeErrorRecovery, "nvme", r"starting error recovery").on_device().with(Fact::Transport, "fabrics"),
    detail(NvmeErrorRecovery, "nvme", r"[Rr]econnecting in {reconnect_delay_s:d} seconds").on_device().with(Fact::Transport, "fabrics"),
    detail(NvmeErrorRecovery, "nvme", r"Failed reconnect attempt( {reconnect_attempt:d})?").on_device().with(Fact::Transport, "fabrics"),
    detail(NvmeErrorRecovery, "nvme", r"{outcome=Successfully reconnected|Removing controller}").on_device().with(Fact::Transport, "fabrics"),
    echo(NvmeErrorRecovery, "nvme", r"controller is down; will reset: CSTS={csts:x}").with(Fact::Transport, "pcie"),
    aside(NvmeErrorRecovery, "nvme_ns_head_", r"nvme_ns_head_\w+: {suppressed_callbacks:d} callbacks suppressed"),
    aside(NvmeErrorRecovery, "usable", r"no usable path - requeuing I/O"),

    context("nvme", r"pci function ").on_device().with(Fact::Transport, "pcie"),
    context("nvme", r"failed to (connect socket|send request)|receive failed|unsupported pdu type|(data|header) digest error").on_device().with(Fact::Transport, "tcp"),
    context("NVME-FC", r"NVME-FC").on_device().with(Fact::Transport, "fc"),
    context("nvme", r"new ctrl: NQN .{0,230}addr ").on_device().with(Fact::Transport, "fabrics"),
    context("nvmet_", r"^nvmet_{nvmet_transport=rdma|tcp|fc}:"),
];

/// All that this boot has shown of the controller's transport.
fn shown_transports<'a>(reading: &Reading<'a>) -> Vec<&'a str> {
    let is_target = reading.facts.has(Fact::TargetCtrl);
    let mut shown = Vec::new();
    if let Some(name) = reading.facts.text(Fact::Controller)
        && let Some(controller) = reading.boot.controller(name)
    {
        shown.extend(controller.texts(Fact::Transport));
    }
    if is_target {
        shown.extend(reading.boot.general.texts(Fact::NvmetTransport));
    }
    // Where nothing better does, a stack or a message of a transport's module shows the transport.
    if shown.iter().all(|transport| transport.contains("fabrics")) {
        let module_stem = if is_target { "nvmet_" } else { "nvme_" };
        for other in reading
            .episode()
            .filter(|other| !other.facts.has(Fact::Controller))
        {
            for fact in [Fact::Ulp, Fact::Module, Fact::WorkModule] {
                let modules = other.facts.texts(fact);
                shown.extend(modules.filter_map(|module| module.strip_prefix(module_stem)));
            }
        }
    }
    shown
}

/// Decides whether the controller runs over RDMA.
fn judge_transport(reading: &mut Reading) {
    let shown = shown_transports(reading);
    let named = ["rdma", "tcp", "fc", "pcie"]
        .into_iter()
        .find(|name| shown.contains(name));
    let seems_local = shown.contains(&"pcie or fabrics") && !shown.contains(&"fabrics");
    let transport = named.or(seems_local.then_some("pcie"));
    reading.facts.remove(Fact::Transport);
    reading.derive(Fact::Transport, transport);
    reading.derive(Fact::TransportVisibleInLog, transport.is_some());
    match transport {
        Some("rdma") => reading.note("NVMe reports that the target did not answer, not why. The target, the path and this node's adapter are all possible."),
        Some(_) => {
            reading.rule_out_rdma(if named.is_some() { Certain } else { Likely });
            reading.note("{controller|The target} runs over {transport}, not over RDMA.");
            return;
        }
        None => {
            reading.concern = Concern::Unknown;
            reading.note("No line shows which transport {controller|the target} uses, so the log cannot tell whether RDMA is involved.");
            reading.suggest("See which transport it is: cat /sys/class/nvme/{controller}/transport");
        }
    }
    reading.suggest("Read the other end's log at that time.");
    reading.suggest("If it runs over RDMA, record the next failure: qptrace watch -o nvme.jsonl");
}

pub fn timeout(reading: &mut Reading) {
    if let Some(status) = reading
        .facts
        .number(Fact::PropertySetError)
        .filter(|status| *status > 0)
    {
        reading.derive(Fact::StatusHex, format!("{status:#x}"));
    }
    reading.say("{controller|NVMe}: commands timed out[ on queue {qid*}]");
    judge_transport(reading);
}

pub fn keepalive(reading: &mut Reading) {
    reading.say(if reading.facts.has(Fact::TargetCtrl) {
        "NVMe target: the host of controller {target_ctrl*} sent no keep-alive for {timeout_s} s"
    } else {
        "{controller|NVMe}: a keep-alive failed[ with status {keepalive_error}]"
    });
    judge_transport(reading);
}

pub fn recovery(reading: &mut Reading) {
    reading.say("{controller|NVMe}: the controller went into error recovery[; then: {outcome*}]");
    judge_transport(reading);
}
