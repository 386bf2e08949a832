//! UCX, Open MPI, MVAPICH and libfabric, with EFA.

use crate::matching::rule::{Rule, aside, echo, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for what libfabric's EFA provider adds to an error.
macro_rules! efa {
    ($before:literal) => {
        concat!(
            $before,
            r"{provider_error=[A-Za-z][\w -]{1,60}?}( \([^\)]*\))?(\.? My EFA addr: \S*\[{local_gid=[0-9a-f:]+}\].{0,80}?Peer EFA addr: \S*\[{remote_gid=[0-9a-f:]+}\]|[^\w -]| \(|$)"
        )
    };
}

/// A format for a failed call that UCX cannot do without.
macro_rules! ucx_call {
    ($names:literal) => {
        concat!(
            r"UCX (ERROR|FATAL) .{0,40}?\b({ibdev=\w+\d}: )?{call=",
            $names,
            r"}\(.{0,160}?\)( on {ibdev:w})? failed( on {ibdev:w})?(, syndrome {syndrome:x})?"
        )
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "(synd", r" on {ibdev=\w+}:{port:d}/{link_layer=IB|RoCE} \(synd {syndrome:x} vend {vendor_syndrome:x}( hw_synd %d/%d)?").with(Fact::Ulp, "UCX"),
    event(WcError, "(synd", r"Error on ({ibdev=\w+}:{port:d} )?(\w+ )?QP {qpn:x} wqe\[%d\]: [\w -]+ \(synd {syndrome:x} vend {vendor_syndrome:x}[^\)]*\)( opcode {operation=[A-Z_]+})?").with(Fact::Ulp, "UCX"),
    event(WcError, "(synd", r"\(synd {syndrome:x} vend {vendor_syndrome:x}").with(Fact::Ulp, "UCX"),
    aside(WcError, "wqe[", r"\b{qp_type=RC|DCI|UD|SRQ} QP {qpn:x} wqe\[%d\]: (opcode )?{operation=[A-Z_]+}(.{0,120}?\[rqpn {remote_qpn:x}(.{0,20}?\b[rd]lid[ =]{remote_lid=[1-9]\d*}\b)?(.{0,80}?\bdgid[ =]{remote_gid=[0-9a-f:.]+})?)?").with(Fact::Ulp, "UCX"),
    event(WcError, "with~error", r"\b{operation=[Ss]end|[Rr]eceive} completion(\[%d\]| \(wr_id=%x\)?)? with error( on (qp {qpn:x}|{ibdev=\w+}/%x|XRQ))?: {wc_status_text=[A-Za-z]+( [A-Za-z]+){0,3}? ([Ee]rror|exceeded)}( \[?qpn {qpn:x} wrid %x ?vendor_err {vendor_err:x}|,? (vendor_err|syndrome) {vendor_err:x})?").with(Fact::Ulp, "UCX"),
    event(RdmaConnectFailed, "UD~endpoint", r"UD endpoint %s to (<no debug data>|{peer=[\w.-]+}:%d): unhandled timeout error").with(Fact::Ulp, "UCX"),
    event(RdmaConnectFailed, "ibv_create_ah", r"{step=ibv_create_ah}\(.{0,120}?(dgid={remote_gid=[0-9a-f:.]+}.{0,120}?)?\)( for [\w ]+?)?( on {ibdev:w})? failed: {error_text:t}").with(Fact::Ulp, "UCX"),
    event(QpModifyFailed, "ibv_ mlx5dv_", concat!(ucx_call!(r"ibv_(exp_)?modify_qp|mlx5dv_devx_qp_modify"), strerror!())).with(Fact::Ulp, "UCX"),
    event(VerbsCallFailed, "ibv_ mlx5dv_", concat!(ucx_call!(r"(ibv|mlx5dv)_\w+"), strerror!())).with(Fact::Ulp, "UCX"),
    event(VerbsCallFailed, "UCX", concat!(r"UCX ERROR ({ibdev=\w+}: )?(iface[ =]%s )?failed to {call=create (\w+ )?(QP|CQ|SRQ|DCT)}", strerror!())).with(Fact::Ulp, "UCX").if_it_complains(),
    event(JobCommError, "Endpoint~timeout", r"(UCX|ucx|ucp_).{0,160}{problem=Endpoint timeout}"),

    event(WcError, "polling", r"(to: {peer=[A-Za-z][\w.-]*} )?error polling (\w+ )?CQ with status [A-Z_ ]+ status number {wc_status:d}( for wr_id %x opcode {wc_opcode:d})?( vendor error {vendor_err:d})?").with(Fact::Ulp, "Open MPI"),
    echo(WcError, "InfiniBand~retry", r"The InfiniBand retry count between two MPI processes").with(Fact::Ulp, "Open MPI").with(Fact::WcStatusText, "transport retry counter exceeded"),
    echo(WcError, "OpenFabrics", r#"The OpenFabrics "receiver not ready" retry count"#).with(Fact::Ulp, "Open MPI").with(Fact::WcStatusText, "RNR retry counter exceeded"),
    aside(WcError, "Local~device: Peer~host:", r"Local device: {ibdev:w}|Peer host: {peer:a}").with(Fact::Ulp, "Open MPI"),
    event(PostSendFailed, "posting~send", concat!(r"\] error posting send (request|on QP)", strerror!())).with(Fact::Ulp, "Open MPI"),
    event(PostRecvFailed, "posting~rece", concat!(r"\] error (%d )?posting receive (descriptors|on (QP|qp))", strerror!())).with(Fact::Ulp, "Open MPI"),
    event(VerbsCallFailed, "creating~qp creating~cq", r"error {call=creating (qp|cq)},? errno says {error_text:t}").with(Fact::Ulp, "Open MPI"),
    event(JobCommError, "pml_ucx", r"pml_ucx\S+ Error: {problem=(ucx [a-z ]+|ucp_ep_create)}(\(proc=%d\))? failed"),
    event(JobCommError, "fi_cq_read OFI~poll", r"{problem=Error returned from fi_cq_read(err)?|OFI poll failed}"),
    event(VerbsCallFailed, "(openib)", r"\(openib\) BTL failed to initialize while trying to").with(Fact::Ulp, "Open MPI"),
    event(WcError, "vendor~code", r"[Cc]ompletion with error {wc_status:d}, vendor code={vendor_err:x}").with(Fact::Ulp, "MVAPICH"),

    event(WcError, "NET/OFI", efa!(r"NET/OFI .{0,60}completed with error.{0,60}?(Error: {provider_errno:d} \(|prov_errno: {provider_errno:d}, strerror: )")).with(Fact::Ulp, "libfabric"),
    event(WcError, "NET/OFI", r"NET/OFI .{0,60}completed with error(\. RC: %d\. Error: {provider_error=[\w -]{1,60}})?").with(Fact::Ulp, "libfabric"),
    event(WcError, "message:", efa!(r":efa:cq:.{0,100}\berr: %d, message: ")).with(Fact::Ulp, "libfabric"),
    event(WcError, "prov_err", efa!(r"(:efa:|Unable to write to EQ).{0,160}\bprov_err(no)?: ")).with(Fact::Ulp, "libfabric").unless_chatter(),
    event(WcError, "EFA~internal", efa!(r"EFA internal error: \({provider_errno:d}\) ")).with(Fact::Ulp, "libfabric"),
    // Over TCP, the provider's error is an errno.
    event(WcError, "prov_err", r"fi_cq_readerr: err: .{1,60}, prov_err: {wc_status_text=[A-Za-z ]{1,40}([Ee]rror|exceeded)} \({wc_status=[1-9]|1\d|2[0-3]}\)").with(Fact::Ulp, "libfabric"),
    event(JobCommError, "prov_err", r"{problem=fi_[ce]q_readerr}: err: "),
    event(VerbsCallFailed, "NET/OFI", concat!(r"WARN NET/OFI (Unable to|Couldn't|Could not) {call=register memory|(open|create|allocate|enable) (AV|CQ|completion queue|endpoint)}", strerror!())).with(Fact::Ulp, "libfabric"),
];
