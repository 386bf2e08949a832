//! UCX, Open MPI, MVAPICH and libfabric, with EFA.

use super::completions::WC_ERROR;
use super::connections::CONNECT;
use super::nccl::COMM_ERROR;
use super::verbs::CALL_FAILED;
use crate::explain::rule::{Rule, aside, echo, event};

/// What libfabric's EFA provider adds to an error.
macro_rules! efa {
    ($before:literal) => {
        concat!(
            $before,
            r"{provider_error=[A-Za-z][\w -]{1,60}?}( \([^\)]*\))?(\.? My EFA addr: \S*\[{local_gid=[0-9a-f:]+}\].{0,80}?Peer EFA addr: \S*\[{remote_gid=[0-9a-f:]+}\]|[^\w -]| \(|$)"
        )
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(&WC_ERROR, "(synd", r" on {ibdev=\w+}:{port:d}/{link_layer=IB|RoCE} \(synd {syndrome:x} vend {vendor_syndrome:x}( hw_synd %d/%d)?").with("ulp", "UCX"),
    event(&WC_ERROR, "(synd", r"Error on ({ibdev=\w+}:{port:d} )?(\w+ )?QP {qpn:x} wqe\[%d\]: [\w -]+ \(synd {syndrome:x} vend {vendor_syndrome:x}[^\)]*\)( opcode {operation=[A-Z_]+})?").with("ulp", "UCX"),
    event(&WC_ERROR, "(synd", r"\(synd {syndrome:x} vend {vendor_syndrome:x}").with("ulp", "UCX"),
    aside(&WC_ERROR, "wqe[", r"\b{qp_type=RC|DCI|UD|SRQ} QP {qpn:x} wqe\[%d\]: (opcode )?{operation=[A-Z_]+}(.{0,120}?\[rqpn {remote_qpn:x}(.{0,20}?\b[rd]lid[ =]{remote_lid=[1-9]\d*}\b)?(.{0,80}?\bdgid[ =]{remote_gid=[0-9a-f:.]+})?)?").with("ulp", "UCX"),
    event(&WC_ERROR, "completion~with", r"\b{operation=[Ss]end|[Rr]eceive} completion(\[%d\])? with error: {wc_status_text=[A-Za-z]+( [A-Za-z]+){1,3}?}( \[?qpn {qpn:x} wrid %x ?vendor_err {vendor_err:x}|\W*$)").with("ulp", "UCX"),
    event(&CONNECT, "UD~endpoint", r"UD endpoint %s to (<no debug data>|{peer=[\w.-]+}:%d): unhandled timeout error").with("ulp", "UCX"),
    event(&CONNECT, "ibv_create_ah", r"{step=ibv_create_ah}\(.{0,120}?(dgid={remote_gid=[0-9a-f:.]+}.{0,120}?)?\)( for [\w ]+?)?( on {ibdev:w})? failed: {error_text:t}").with("ulp", "UCX"),
    event(&CALL_FAILED, "ibv_ mlx5dv_", r"UCX (ERROR|FATAL) .{0,40}?\b{call=(ibv|mlx5dv)_\w+}\(.{0,160}?\)( on {ibdev:w})? failed(, syndrome {syndrome:x})?(: {error_text=[A-Z][a-z]+( [a-zI/O]+){0,4}})?").with("ulp", "UCX"),
    event(&COMM_ERROR, "Endpoint~timeout", r"(UCX|ucx|ucp_).{0,160}{problem=Endpoint timeout}"),

    event(&WC_ERROR, "polling", r"(to: {peer=[A-Za-z][\w.-]*} )?error polling (\w+ )?CQ with status [A-Z_ ]+ status number {wc_status:d}( for wr_id %x opcode {wc_opcode:d})?( vendor error {vendor_err:d})?").with("ulp", "Open MPI"),
    echo(&WC_ERROR, "InfiniBand~retry", r"The InfiniBand retry count between two MPI processes").with("ulp", "Open MPI").with("wc_status_text", "transport retry counter exceeded"),
    echo(&WC_ERROR, "OpenFabrics", r#"The OpenFabrics "receiver not ready" retry count"#).with("ulp", "Open MPI").with("wc_status_text", "RNR retry counter exceeded"),
    aside(&WC_ERROR, "Local~device: Peer~host:", r"Local device: {ibdev:w}|Peer host: {peer:a}").with("ulp", "Open MPI"),
    event(&CALL_FAILED, "creating~qp", r"error {call=creating qp} errno says {error_text:t}").with("ulp", "Open MPI"),
    event(&CALL_FAILED, "(openib)", r"\(openib\) BTL failed to initialize while trying to").with("ulp", "Open MPI"),
    event(&WC_ERROR, "vendor~code", r"[Cc]ompletion with error {wc_status:d}, vendor code={vendor_err:x}").with("ulp", "MVAPICH"),

    event(&WC_ERROR, "NET/OFI", efa!(r"NET/OFI .{0,60}completed with error.{0,60}?(Error: {provider_errno:d} \(|prov_errno: {provider_errno:d}, strerror: )")).with("ulp", "libfabric"),
    event(&WC_ERROR, "NET/OFI", r"NET/OFI .{0,60}completed with error(\. RC: %d\. Error: {provider_error=[\w -]{1,60}})?").with("ulp", "libfabric"),
    event(&WC_ERROR, "message:", efa!(r":efa:cq:.{0,100}\berr: %d, message: ")).with("ulp", "libfabric"),
    event(&WC_ERROR, "prov_err", r"fi_cq_readerr: err: .{1,60}, prov_err: {wc_status_text:t} \({wc_status:d}\)").with("ulp", "libfabric"),
    event(&CALL_FAILED, "NET/OFI", r"WARN NET/OFI {call=Unable to register memory}.{0,80}?(Error: {error_text:t}|$)").with("ulp", "libfabric"),
];
