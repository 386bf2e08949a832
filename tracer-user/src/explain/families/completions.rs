//! Work that completed with an error, as consumers and drivers report it.

use crate::explain::codes::{self, WC_FLUSHED};
use crate::explain::cqe::ErrorCqe;
use crate::explain::diagnose::reading::Reading;
use crate::explain::explanation::{AdapterRole::*, Confidence::*};
use crate::explain::rule::{Kind, Layer, Rule, aside, detail, echo, event};

static WC_ERROR: Kind = Kind::new("wc-error", Layer::Queue, wc_error);
/// For messages that say "flushed". One that gives only a number is a `wc-error`, decoded.
static WR_FLUSH: Kind = Kind::new("wr-flush", Layer::Aftermath, wc_error);
pub static MLX5_ERROR_CQE: Kind = Kind::new("mlx5-error-cqe", Layer::Queue, error_cqe);

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(&MLX5_ERROR_CQE, "dump_cqe", r"dump error cqe"),
    echo(&MLX5_ERROR_CQE, "essage:", r"WC error: {wc_status:d}, [Mm]essage: {wc_status_text:t}"),
    event(&MLX5_ERROR_CQE, "mlx5_poll_one", r"{side=Request[oe]r|Responder} error cqe on cqn {cqn:x}"),
    aside(&MLX5_ERROR_CQE, "mlx5_poll_one", r"\): syndrome {syndrome:x}, vendor syndrome {vendor_syndrome:x}"),
    event(&MLX5_ERROR_CQE, "syndrome", r"Error cqe on cqn {cqn:x}, ci {ci:x}, (sqn {sqn:x}|qn {qn:x}),( opcode {opcode:x},)? syndrome {syndrome:x}, vendor syndrome {vendor_syndrome:x}"),
    echo(&MLX5_ERROR_CQE, "mlx5_", r"ERR CQE on (RQ: {rqn:x}|SQ: {sqn:x}|ICOSQ: {icosqn:x})"),
    detail(&MLX5_ERROR_CQE, "cqe_dump:", r"cqe_dump: 00000000: "),
    // libmlx5 prints the same dump for a program's own queues.
    event(&MLX5_ERROR_CQE, "mlx5:", r"mlx5: %s got completion with error:"),

    event(&WR_FLUSH, "flushed", r"({ulp=nvmet_rdma}: )?{operation:t} for CQE (%s )?failed with status {wc_status_text=WR flushed} \({wc_status:d}\)").with("transport", "rdma"),
    event(&WC_ERROR, "CQE", r"({ulp=nvmet_rdma}: )?{operation:t} for CQE (%s )?failed with status {wc_status_text:t} \({wc_status:d}\)").with("transport", "rdma"),

    event(&WR_FLUSH, "ib_srp", r"{ulp=ib_srp}: failed {operation:t} status {wc_status_text=WR flushed} \({wc_status:d}\)"),
    event(&WC_ERROR, "ib_srp", r"{ulp=ib_srp}: failed {operation:t} status {wc_status_text:t} \({wc_status:d}\)"),
    event(&WC_ERROR, "ib_srp", r"{ulp=ib_srp}: ({operation=FAST_REG_MR|LOCAL_INV} failed with|failed {operation=send|receive}) status {wc_status:d}"),
    event(&WC_ERROR, "ib_srpt", r"{ulp=ib_srpt}:? {operation=receiving|sending response|RDMA_READ|RDMA_WRITE|RDMA t %d}( failed)? for (idx|ioctx) %s (failed )?with status {wc_status:d}"),

    event(&WR_FLUSH, "flushed", r"{ulp=isert?}: (\w+: )?{operation:t} failure: {wc_status_text=WR flushed} \({wc_status:d}\)"),
    event(&WC_ERROR, "vend_err", r"{ulp=isert?}: ?(\w+: ?)?({operation:t} failure: |wr id %x )?{wc_status_text=[A-Za-z ]{1,40}} \({wc_status:d}\):? (wr id %x )?vend_err {vendor_err:x}"),
    event(&WC_ERROR, "vend_err", r"{ulp=isert?}: ?(\w+: ?)?wr id %x status {wc_status:d} vend_err {vendor_err:x}"),
    event(&WC_ERROR, "vend_err", r"{netdev:w}: (\w+: )?(failed {operation=(cm )?(send|recv)} event|{operation=cm recv} error) \(status={wc_status:d}, wrid=%d vend_err {vendor_err:x}\)").with("ulp", "ib_ipoib"),

    event(&WR_FLUSH, "flushed", r"{ulp=rpcrdma|svcrdma}: {operation:t}: {wc_status_text=WR flushed} \({wc_status:d}/{vendor_err:x}\)"),
    event(&WC_ERROR, "rpcrdma svcrdma", r"{ulp=rpcrdma|svcrdma}: {operation:t}: {wc_status_text:t} \({wc_status:d}/{vendor_err:x}\)"),
    event(&WC_ERROR, "rpcrdma_", r"RPC: {ulp=rpcrdma}_\w+: .{0,50}(status|error) {wc_status_text=[A-Za-z ]{1,40}} \({wc_status:d}\)"),
    event(&WC_ERROR, "rpcrdma_", r"RPC: {ulp=rpcrdma}_\w+: .{0,50}status {wc_status:d}"),
    event(&WR_FLUSH, "flushed", r"{operation=send|recv} completion (on )?<?\S+( %d>)? had status {wc_status:d} \({wc_status_text=WR flushed}\)").with("ulp", "rds"),
    event(&WC_ERROR, "RDS/ disconnecting", r"{operation=send|recv} completion (on )?<?\S+( %d>)? (had )?status {wc_status:d}( \({wc_status_text:t}\))?(,? vendor.err {vendor_err:x})?").with("ulp", "rds"),
    event(&WR_FLUSH, "flushed", r"{ulp=rtrs}_(client|server)\b.{0,80}failed: {wc_status_text=WR flushed}"),

    event(&WC_ERROR, "syndrome", r"CQE (completed in )?error - (cqn {cqn:x}, ci {ci:x}, )?vendor syndrome: ?{vendor_syndrome=0x%x} syndrome: ?{syndrome:x}"),
    event(&WC_ERROR, "syndrome", r"CQE completed in error - vendor syndrome: ?{vendor_syndrome:d} syndrome: ?{syndrome:d}"),
    event(&WC_ERROR, "syndrome", r"{wc_status_text=local QP operation err} \(QPN {qpn:x}, WQE (index|@) %x, (CQN {cqn:x}|vendor syndrome {vendor_syndrome:x})"),
    event(&WC_ERROR, "(QPN", r"{wc_status_text=local QP operation err} \(QPN {qpn:x}"),
    event(&WC_ERROR, "umr", r"reg umr failed \({wc_status:d}\)").with("operation", "UMR"),
];

fn wc_error(r: &mut Reading) {
    let status = r
        .facts
        .number("wc_status")
        .or_else(|| r.facts.number("syndrome").and_then(codes::mlx5_wc_status));
    if let Some(status) = status {
        r.derive("wc_status", status);
        r.derive("wc_status_text", codes::wc_status(status));
    }
    let who = ["controller", "ulp", "netdev", "ibdev", "pci"]
        .iter()
        .find_map(|name| r.facts.text(name))
        .unwrap_or("a consumer")
        .to_owned();
    r.say(&format!("{who}: {{operation*|a work request}} failed[ with {{wc_status_text}}][ (status {{wc_status}})]"));
    status_meaning(r, status);
}

fn error_cqe(r: &mut Reading) {
    let cqes: Vec<_> = r
        .facts
        .texts("cqe_tail")
        .filter_map(ErrorCqe::from_hex)
        .map(ErrorCqe::decode)
        .collect();
    let printed = || {
        r.facts
            .number("wc_status")
            .or_else(|| r.facts.number("syndrome").and_then(codes::mlx5_wc_status))
    };
    let status = cqes.first().and_then(|cqe| cqe.wc_status).or_else(printed);
    r.derive("wc_status_text", status.and_then(codes::wc_status));
    r.say("{device|mlx5}: error completion[: {wc_status_text}][ on receive queue {rqn*}][ on send queue {sqn*}]");
    for cqe in cqes.iter().take(2) {
        let request = match (cqe.wqe_opcode_name, &cqe.wqe_opcode) {
            (Some(name), _) => format!("the {name} request"),
            (None, Some(opcode)) => format!("the request with opcode {opcode}"),
            (None, None) => "the receive".to_owned(),
        };
        r.note(&format!(
            "The dump decodes to: {} side, QPN {}, {request} at index {}, {} (syndrome {}). Vendor syndrome {} and hardware syndrome {} have no public meaning.",
            cqe.side, cqe.qpn, cqe.wqe_counter, cqe.wc_status_text.unwrap_or("an unknown error"), cqe.syndrome, cqe.vendor_syndrome, cqe.hw_syndrome,
        ));
    }
    r.derive("cqes", &cqes);
    status_meaning(r, status);
    r.look("Give the vendor the whole dump and the firmware version[ ({fw_version})], if the rest leads nowhere.");
}

/// Where a completion status says to look.
fn status_meaning(r: &mut Reading, status: Option<i64>) {
    let (look_at, role, confidence, meaning, step) = match status {
        Some(WC_FLUSHED) => {
            r.layer = Layer::Aftermath;
            (
                "earlier errors",
                Unknown,
                Possible,
                "Status 5 is a flush: the queue pair was already in error, or being closed. The cause came earlier.",
                "Look before this line, and in the peer's log, for the first error or a port that went down.",
            )
        }
        Some(12 | 20) => (
            "peer or path",
            Victim,
            Likely,
            "The adapter sent and retried, and no acknowledgement came. That points at the peer or the path to it, this node's link included.",
            "Check that the peer was up, and the ports and switches between the two. If many peers fail at once, suspect this node's link.",
        ),
        Some(13) => (
            "peer",
            Victim,
            Likely,
            "The peer answered, but had no receive buffer posted: its consumer is stalled or overloaded.",
            "Read the peer's log and load at that time.",
        ),
        Some(7 | 9..=11 | 15 | 16) => (
            "peer",
            Victim,
            Likely,
            "The peer refused or failed the request, as it does for a stale memory key or a wrong length.",
            "Read the peer's log at that time: it holds the other half of this error.",
        ),
        Some(1 | 2 | 4 | 6 | 8) => (
            "consumer or its memory",
            Victim,
            Possible,
            "The adapter refused a request on this node. Usually the consumer's key, length or mapping is wrong; firmware faults look the same.",
            "Look for IOMMU faults just before this line, and for fixes to the consumer in later kernels.",
        ),
        Some(19 | 21) => (
            "adapter",
            Cause,
            Possible,
            "The adapter reported an error of its own.",
            "Look for firmware and PCIe errors around this line.",
        ),
        _ => {
            return r.look(
                "Catch the next one with its queue and history: qptrace watch -o errors.jsonl",
            );
        }
    };
    r.derive("look_at", look_at);
    r.derive("meaning", meaning);
    r.blame(role, confidence);
    r.note(meaning);
    r.look(step);
}
