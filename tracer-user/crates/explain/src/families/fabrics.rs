//! UCX, Open MPI, MPICH, MVAPICH and libfabric, with EFA and Slingshot.

use crate::matching::rule::{Rule, aside, detail, echo, event};
use crate::terms::Ending::Tcp;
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
    event(WcError, "(synd", r" on {ibdev=\w+}:{port:d}/{link_layer=IB|RoCE} \(synd {syndrome:x} vend {vendor_syndrome:x}( hw_synd %d/%d)?").by("UCX"),
    event(WcError, "(synd", r"Error on ({ibdev=\w+}:{port:d} )?(\w+ )?QP {qpn:x} wqe\[%d\]: [\w -]+ \(synd {syndrome:x} vend {vendor_syndrome:x}[^\)]*\)( opcode {operation=[A-Z_]+})?").by("UCX"),
    event(WcError, "(synd", r"\(synd {syndrome:x} vend {vendor_syndrome:x}").by("UCX"),
    aside(WcError, "wqe[", r"\b{qp_type=RC|DCI|UD|SRQ} QP {qpn:x} wqe\[%d\]: (opcode )?{operation=[A-Z_]+}(.{0,120}?\[rqpn {remote_qpn:x}(.{0,20}?\b[rd]lid[ =]{remote_lid=[1-9]\d*}\b)?(.{0,80}?\bdgid[ =]{remote_gid=[0-9a-f:.]+})?)?").by("UCX"),
    event(WcError, "with~error", r"\b{operation=[Ss]end|[Rr]eceive} completion(\[%d\]| \(wr_id=%x\)?)? with error( on (qp {qpn:x}|{ibdev=\w+}/%x|XRQ))?: {wc_status_text=[A-Za-z]+( [A-Za-z]+){0,3}? ([Ee]rror|exceeded)}( \[?qpn {qpn:x} wrid %x ?vendor_err {vendor_err:x}|,? (vendor_err|syndrome) {vendor_err:x})?").by("UCX"),
    event(RdmaConnectFailed, "UD~endpoint", r"UD endpoint %s to (<no debug data>|{peer=[\w.-]+}:%d): unhandled timeout error").by("UCX"),
    event(RdmaConnectFailed, "ibv_create_ah", r"{step=ibv_create_ah}\(.{0,120}?(dgid={remote_gid=[0-9a-f:.]+}.{0,120}?)?\)( for [\w ]+?)?( on {ibdev:w})? failed: {error_text:t}").by("UCX"),
    event(QpModifyFailed, "ibv_ mlx5dv_", concat!(ucx_call!(r"ibv_(exp_)?modify_qp|mlx5dv_devx_qp_modify"), strerror!())).by("UCX"),
    event(VerbsCallFailed, "ibv_ mlx5dv_", concat!(ucx_call!(r"(ibv|mlx5dv)_\w+"), strerror!())).by("UCX"),
    event(VerbsCallFailed, "UCX", concat!(r"UCX ERROR ({ibdev=\w+}: )?(iface[ =]%s )?failed to {call=create (\w+ )?(QP|CQ|SRQ|DCT)}", strerror!())).by("UCX").if_it_complains(),
    event(JobFailure, "dest_addr=", r"UCX ERROR connect\(fd=%d, dest_addr={peer=[\w.:]+}:%d\) failed").ending(Tcp).by("UCX").with(Fact::Problem, "a TCP connection could not be made"),
    event(JobCommError, "transport~to", r"UCX ERROR no {call=[a-z ]{1,30}} transport to ").by("UCX").with(Fact::Problem, "no transport reaches the other rank"),
    event(VerbsCallFailed, "not~available", r"UCX WARN network devices? '{ibdev=[\w.-]+}\S* (is|are) {problem=not available}").by("UCX").with(Fact::Call, "open device").with(Fact::Outcome, "Skipping transport"),
    event(JobCommError, "Endpoint~timeout", r"(UCX|ucx|ucp_).{0,160}{problem=Endpoint timeout}").by("UCX"),

    event(WcError, "polling", r"(to: {peer=[A-Za-z][\w.-]*} )?error polling (\w+ )?CQ with status [A-Z_ ]+ status number {wc_status:d}( for wr_id %x opcode {wc_opcode:d})?( vendor error {vendor_err:d})?").by("Open MPI"),
    echo(WcError, "InfiniBand~retry", r"The InfiniBand retry count between two MPI processes").by("Open MPI").with(Fact::WcStatusText, "transport retry counter exceeded"),
    echo(WcError, "OpenFabrics", r#"The OpenFabrics "receiver not ready" retry count"#).by("Open MPI").with(Fact::WcStatusText, "RNR retry counter exceeded"),
    aside(WcError, "Local~device: Peer~host:", r"Local device: {ibdev:w}|Peer host: {peer:a}").by("Open MPI"),
    event(PostSendFailed, "posting~send", concat!(r"\] error posting send (request|on QP)", strerror!())).by("Open MPI"),
    event(PostRecvFailed, "posting~rece", concat!(r"\] error (%d )?posting receive (descriptors|on (QP|qp))", strerror!())).by("Open MPI"),
    event(VerbsCallFailed, "creating~qp creating~cq", r"error {call=creating (qp|cq)},? errno says {error_text:t}").by("Open MPI"),
    event(JobCommError, "pml_ucx", r"pml_ucx\S+ Error: {problem=(ucx [a-z ]+|ucp_ep_create)}(\(proc=%d\))? failed").by("UCX"),
    detail(JobCommError, "pml_ucx", r"pml_ucx\S+ Error: Failed to (resolve|receive) UCX (endpoint|worker address)").by("UCX"),
    event(JobCommError, "fi_cq_read", r"{problem=Error returned from fi_cq_read(err)?}").by("libfabric"),
    event(VerbsCallFailed, "(openib)", r"\(openib\) BTL failed to initialize while trying to").by("Open MPI"),
    event(WcError, "vendor~code", r"[Cc]ompletion with error {wc_status:d}, vendor code={vendor_err:x}").by("MVAPICH"),

    event(WcError, "OFI~poll cq_error:", r"(OFI poll failed|handle_cq_error:).{0,120}? - {provider_error=UNDELIVERABLE|CANCELED|(PTLTE|VNI|ENTRY)_NOT_FOUND}").by("MPICH").with(Fact::LinkLayer, "Slingshot"),
    event(WcError, "OFI~poll cq_error:", r"(OFI poll failed|handle_cq_error:).{0,120}? - {wc_status_text=(local|remote) [A-Za-z ]{1,30} error|(transport|RNR) retry counter exceeded|Work Request Flushed Error}").by("MPICH"),
    event(JobCommError, "OFI~poll", concat!(r"{problem=OFI poll failed}", strerror!())).by("MPICH"),
    event(VerbsCallFailed, "OFI~", concat!(r"\): OFI {call=memory registration|(endpoint|EP) (open|enable)|fi_open domain|address vector open|event queue create} fail(ed|ure)", strerror!())).by("MPICH"),
    detail(JobCommError, "Other~MPI~error", r"Fatal error in P?{operation=MPI_\w+}: Other MPI error").by("MPICH"),

    event(WcError, "NET/OFI", r"NET/OFI .{0,60}completed with error.{0,60}?\({provider_error=UNDELIVERABLE|CANCELED|(PTLTE|VNI|ENTRY)_NOT_FOUND}\)").by("libfabric").with(Fact::LinkLayer, "Slingshot"),
    event(WcError, "NET/OFI", efa!(r"NET/OFI .{0,60}completed with error.{0,60}?(Error: {provider_errno:d} \(|prov_errno: {provider_errno:d}, strerror: )")).by("libfabric"),
    event(WcError, "NET/OFI", r"NET/OFI .{0,60}completed with error(\. RC: %d\. Error: {provider_error=[\w -]{1,60}})?").by("libfabric"),
    event(WcError, "message:", efa!(r":efa:cq:.{0,100}\berr: %d, message: ")).by("libfabric"),
    event(WcError, "prov_err", efa!(r"(:efa:|Unable to write to EQ).{0,160}\bprov_err(no)?: ")).by("libfabric").unless_chatter(),
    event(WcError, "EFA~internal", efa!(r"EFA internal error: \({provider_errno:d}\) ")).by("libfabric"),
    // Over TCP, the provider's error is an errno.
    event(WcError, "prov_err", r"fi_cq_readerr: err: .{1,60}, prov_err: {wc_status_text=[A-Za-z ]{1,40}([Ee]rror|exceeded)} \({wc_status=[1-9]|1\d|2[0-3]}\)").by("libfabric"),
    event(JobCommError, "prov_err", r"{problem=fi_[ce]q_readerr}: err: ").by("libfabric"),
    event(VerbsCallFailed, "NET/OFI", concat!(r"WARN NET/OFI (Unable to|Couldn't|Could not) {call=register memory|(open|create|allocate|enable) (AV|CQ|completion queue|endpoint)}", strerror!())).by("libfabric"),
];
