//! Work that completed with an error, as consumers and drivers report it.

use super::job_completions;
use crate::diagnosis::explanation::{AdapterRole, Confidence};
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::codes::WC_FLUSHED;
use crate::terms::cqe::{Decoded, ErrorCqe};
use crate::terms::{Fact, Facts, codes};

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(Mlx5ErrorCqe, "dump_cqe", r"dump error cqe"),
    echo(Mlx5ErrorCqe, "essage:", r"WC error: {wc_status:d}, [Mm]essage: {wc_status_text:t}"),
    event(Mlx5ErrorCqe, "mlx5_poll_one", r"{side=Request[oe]r|Responder} error cqe on cqn {cqn:x}"),
    aside(Mlx5ErrorCqe, "mlx5_poll_one", r"\): syndrome {syndrome:x}, vendor syndrome {vendor_syndrome:x}"),
    event(Mlx5ErrorCqe, "syndrome", r"Error cqe on cqn {cqn:x}, ci {ci:x}, (sqn {sqn:x}|qn {qn:x}),( opcode {opcode:x},)? syndrome {syndrome:x}, vendor syndrome {vendor_syndrome:x}"),
    echo(Mlx5ErrorCqe, "mlx5_", r"ERR CQE on (RQ: {rqn:x}|SQ: {sqn:x}|ICOSQ: {icosqn:x})"),
    detail(Mlx5ErrorCqe, "cqe_dump:", r"cqe_dump: 00000000: "),

    event(WcError, "CQE", r"({ulp=nvmet_rdma}: )?{operation:t} for CQE (%s )?failed with status {wc_status_text:t} \({wc_status:d}\)").with(Fact::Transport, "rdma"),

    event(WcError, "ib_srp", r"{ulp=ib_srp}: failed {operation:t} status {wc_status_text:t} \({wc_status:d}\)"),
    event(WcError, "ib_srp", r"{ulp=ib_srp}: ({operation=FAST_REG_MR|LOCAL_INV} failed with|failed {operation=send|receive}) status {wc_status:d}"),
    event(WcError, "ib_srpt", r"{ulp=ib_srpt}:? {operation=receiving|sending response|RDMA_READ|RDMA_WRITE|RDMA t %d}( failed)? for (idx|ioctx) %s (failed )?with status {wc_status:d}"),

    event(WcError, "iser", r"{ulp=isert?}: (\w+: )?{operation:t} failure: {wc_status_text:t} \({wc_status:d}\)( vend_err {vendor_err:x})?"),
    event(WcError, "vend_err", r"{ulp=isert?}: ?(\w+: ?)?({operation:t} failure: |wr id %x )?{wc_status_text=[A-Za-z ]{1,40}} \({wc_status:d}\):? (wr id %x )?vend_err {vendor_err:x}"),
    event(WcError, "vend_err", r"{ulp=isert?}: ?(\w+: ?)?wr id %x status {wc_status:d} vend_err {vendor_err:x}"),
    event(WcError, "vend_err", r"{netdev:w}: (\w+: )?(failed {operation=(cm )?(send|recv)} event|{operation=cm recv} error) \(status={wc_status:d}, wrid=%d vend_err {vendor_err:x}\)").by("ib_ipoib"),

    event(WcError, "rpcrdma svcrdma", r"{ulp=rpcrdma|svcrdma}: {operation:t}: {wc_status_text:t} \({wc_status:d}/{vendor_err:x}\)"),
    event(WcError, "rpcrdma_", r"RPC: {ulp=rpcrdma}_\w+: .{0,50}(status|error) {wc_status_text=[A-Za-z ]{1,40}} \({wc_status:d}\)"),
    event(WcError, "rpcrdma_", r"RPC: {ulp=rpcrdma}_\w+: .{0,50}status {wc_status:d}"),
    event(WcError, "RDS/ disconnecting", r"{operation=send|recv|frmr} completion (on )?(<%s?,{peer:a}(, ?%d)*>|<?\S+( %d>)?) (had )?status {wc_status:d}( ?\({wc_status_text:t}\))?(,? vendor.err {vendor_err:x})?").by("rds"),
    event(WcError, "rtrs_", r"{ulp=rtrs}_(client|server)\b.{0,120}?[Ff]ailed( IB_WR_{operation=\w+})?: {wc_status_text=WR flushed|[A-Za-z ]{1,40}(error|exceeded)}"),
    event(WcError, "rtrs_", r"{ulp=rtrs}_server\b.{0,120}?: {wc_status_text=[A-Za-z ]{1,40}} \(wr_cqe: %s type: %d, vendor_err: {vendor_err:x}"),
    event(WcError, "smb_direct:", r"{ulp=ksmbd}: smb_direct: {operation=Send|Recv|read/write} error\. (opcode = %d, )?status ?= ?'?{wc_status_text=[A-Za-z ]{1,40}?} ?\({wc_status:d}\)"),
    aside(WcError, "ksmbd:", r"{ulp=ksmbd}: (smb_direct: (Send|Recv) completed\.|Failed to send message: {errno:d})"),
    event(WcError, "wc->status=", r"{operation=send|recv}_done:%d wc->status={wc_status=[1-9]\d*}").by("cifs"),
    event(WcError, "(wc_status:", r"{ulp=beegfs}: .{0,100}Connection error \(wc_status: {wc_status:d};"),

    event(WcError, "syndrome", r"CQE (completed in )?error - (cqn {cqn:x}, ci {ci:x}, )?vendor syndrome: ?{vendor_syndrome=0x%x} syndrome: ?{syndrome:x}"),
    event(WcError, "syndrome", r"CQE completed in error - vendor syndrome: ?{vendor_syndrome:d} syndrome: ?{syndrome:d}"),
    event(WcError, "syndrome", r"{wc_status_text=local QP operation err} \(QPN {qpn:x}, WQE (index|@) %x, (CQN {cqn:x}|vendor syndrome {vendor_syndrome:x})"),
    event(WcError, "(QPN", r"{wc_status_text=local QP operation err} \(QPN {qpn:x}"),
    event(WcError, "umr", r"reg umr failed \({wc_status:d}\)").with(Fact::Operation, "UMR"),
];

/// The status, in whichever way the message gave it.
fn printed_status(facts: &Facts) -> Option<i64> {
    facts
        .number(Fact::WcStatus)
        .or_else(|| codes::mlx5_wc_status(facts.number(Fact::Syndrome)?))
        .or_else(|| codes::bnxt_re_wc_status(facts.number(Fact::BnxtStatus)?))
        .or_else(|| codes::wc_status_of_text(facts.text(Fact::WcStatusText)?))
        .or_else(|| codes::wc_status_of_name(facts.text(Fact::WcStatusName)?))
}

pub fn wc_error(reading: &mut Reading) {
    // MPICH names the rank in the heading of its report, and the error many lines below.
    if let Some(heading) = reading
        .near(JobCommError)
        .filter(|heading| heading.facts.has(Fact::Operation))
    {
        reading.facts.adopt(Fact::Rank, &heading.facts);
    }
    let status = printed_status(&reading.facts);
    if let Some(status) = status {
        reading.derive(Fact::WcStatus, status);
        reading.derive(Fact::WcStatusText, codes::wc_status(status));
    }
    reading.say("{consumer}: {operation*|a work request}[ to {far_end}] failed[ with {wc_status_text}][ with \"{provider_error}\"][ (status {wc_status})]");
    let provider_status = reading
        .facts
        .text(Fact::ProviderError)
        .and_then(codes::provider_wc_status);
    explain_status(reading, status.or(provider_status));
    reading.note("Vendor error {vendor_err*} has no public meaning.");
}

pub fn error_cqe(reading: &mut Reading) {
    let mut cqes: Vec<_> = reading
        .facts
        .texts(Fact::CqeTail)
        .filter_map(ErrorCqe::from_hex)
        .map(ErrorCqe::decode)
        .collect();
    cqes.sort_by_key(|cqe| cqe.wc_status == Some(WC_FLUSHED));
    let status = cqes
        .first()
        .and_then(|cqe| cqe.wc_status)
        .or_else(|| printed_status(&reading.facts));
    reading.derive(Fact::WcStatusText, status.and_then(codes::wc_status));
    reading.say("{device|mlx5}: error completion[: {wc_status_text}][ on receive queue {rqn*}][ on send queue {sqn*}]");
    for cqe in cqes.iter().take(2) {
        reading.notes.push(describe(cqe));
    }
    reading.derive(Fact::Cqes, &cqes);
    explain_status(reading, status);
    reading.suggest("Give the vendor the whole dump and the firmware version[ ({fw_version})], if the rest leads nowhere.");
}

fn describe(cqe: &Decoded) -> String {
    let request = match (cqe.wqe_opcode_name, &cqe.wqe_opcode) {
        (Some(name), _) => format!("the {} request", name),
        (None, Some(opcode)) => format!("the request with opcode {}", opcode),
        (None, None) => "the receive".to_owned(),
    };
    format!(
        "The dump decodes to: {} side, QPN {}, {} at index {}, {} (syndrome {}). Vendor syndrome {} and hardware syndrome {} have no public meaning.",
        cqe.side,
        cqe.qpn,
        request,
        cqe.wqe_counter,
        cqe.wc_status_text.unwrap_or("an unknown error"),
        cqe.syndrome,
        cqe.vendor_syndrome,
        cqe.hw_syndrome,
    )
}

/// What a group of completion statuses means.
struct Meaning {
    statuses: &'static [i64],
    look_at: &'static str,
    waits_on_peer: bool,
    role: AdapterRole,
    confidence: Confidence,
    note: &'static str,
    step: &'static str,
}

const MEANINGS: [Meaning; 6] = [
    Meaning {
        statuses: &[WC_FLUSHED],
        look_at: "earlier errors",
        waits_on_peer: false,
        role: Unknown,
        confidence: Possible,
        note: "A flush is a consequence: the queue pair was already in error, or being closed. The cause came earlier.",
        step: "Look before this line, and in the peer's log, for the first error or a port that went down.",
    },
    Meaning {
        statuses: &[12, 20],
        look_at: "peer or path",
        waits_on_peer: true,
        role: Unknown,
        confidence: Possible,
        note: "The adapter retried, and no acknowledgement came. The peer had gone, or the path lost the packets, this node's link included.",
        step: "Check that the peer and its process were up, and the ports and switches between the two. On RoCE, compare the two ends' GID index, MTU and flow control.",
    },
    Meaning {
        statuses: &[13],
        look_at: "peer",
        waits_on_peer: true,
        role: Victim,
        confidence: Likely,
        note: "The peer answered, but had no receive buffer posted: its consumer is stalled or overloaded.",
        step: "Read the peer's log and load at that time.",
    },
    Meaning {
        statuses: &[7, 9, 10, 11, 15, 16],
        look_at: "peer",
        waits_on_peer: true,
        role: Victim,
        confidence: Likely,
        note: "The peer refused or failed the request, as it does for a stale memory key or a wrong length.",
        step: "Read the peer's log at that time: it holds the other half of this error.",
    },
    Meaning {
        statuses: &[1, 2, 4, 6, 8],
        look_at: "consumer or its memory",
        waits_on_peer: false,
        role: Victim,
        confidence: Possible,
        note: "The adapter refused a request on this node. Usually the consumer's key, length or mapping is wrong; firmware faults look the same.",
        step: "Look for IOMMU faults just before this line, and for fixes to the consumer in later kernels.",
    },
    Meaning {
        statuses: &[19, 21],
        look_at: "adapter",
        waits_on_peer: false,
        role: Cause,
        confidence: Possible,
        note: "The adapter reported an error of its own.",
        step: "Look for firmware and PCIe errors around this line.",
    },
];

fn explain_status(reading: &mut Reading, status: Option<i64>) {
    let is_for_status =
        |meaning: &&Meaning| status.is_some_and(|status| meaning.statuses.contains(&status));
    let Some(meaning) = MEANINGS.iter().find(is_for_status) else {
        reading.may_have_lost_peer();
        reading.suggest(
            "Catch the next one with its queue and history: qptrace watch -o errors.jsonl",
        );
        return;
    };
    if status == Some(WC_FLUSHED) {
        reading.kind = WrFlush;
        reading.layer = WrFlush.layer();
    }
    reading.waits_on_peer = meaning.waits_on_peer;
    match reading.facts.get(Fact::RemoteLid) {
        Some(lid) if meaning.waits_on_peer => {
            reading.derive(Fact::LookAt, format!("the node with LID {}", lid))
        }
        _ => reading.derive(Fact::LookAt, meaning.look_at),
    }
    reading.derive(Fact::Meaning, meaning.note);
    reading.blame(meaning.role, meaning.confidence);
    reading.note(meaning.note);
    if meaning.waits_on_peer || status == Some(WC_FLUSHED) {
        reading.may_have_lost_peer();
    }
    let mut has_steps = false;
    if reading.is_programs()
        && let Some(status) = status
    {
        has_steps = job_completions::advise(reading, status);
    }
    if !has_steps {
        reading.suggest(meaning.step);
    }
}
