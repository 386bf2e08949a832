//! Programs that use libibverbs directly: perftest and rdma-core's own, and what any may print.

use super::advice;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, aside, context, echo, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for how NCCL, UCX, SPDK and Open MPI lead up to libibverbs' words for an asynchronous event.
macro_rules! async_event {
    ($event:literal) => {
        concat!(
            r"(({ibdev=\w+}:{port:d} )?(Got (non-fatal )?)?[Aa]sync (error |fatal |QP )?event( for unknown QP| on {ibdev=[a-z]\w+}(:%d)?| on [A-Z]+\b[^:]*)? ?: |Error number: %d \()",
            $event
        )
    };
}

/// A format for a call of libibverbs or librdmacm that failed, in the words of any program.
macro_rules! failed_call {
    ($name:literal) => {
        concat!(
            r"({ulp=NCCL|UCX} (WARN|ERROR) .{0,60}?)?\b",
            $name,
            r"(\(.{0,120}?\))?( to dst addr %s)? (failed|returned -?[1-9])",
            strerror!()
        )
    };
}
const ASYNC: &str = "sync~ Error~number";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(Mlx5ErrorCqe, "mlx5:", r"mlx5: %s got completion with error:"),

    event(DeviceFatal, ASYNC, async_event!("(local catastrophic error|IBV_EVENT_DEVICE_FATAL)")),
    event(PortDown, ASYNC, async_event!("(port error|IBV_EVENT_PORT_ERR)")).with(Fact::WasActive, "yes"),
    aside(PortDown, ASYNC, async_event!("port {link_state=active}")),
    event(QpAsyncError, ASYNC, async_event!("{event=CQ error|[A-Za-z ]{0,30}work queue( catastrophic)? error|SRQ catastrophic error|path migration request error|WQ fatal|DCT (access error|key violation|request error)|IBV_EVENT_(QP|CQ|SRQ)_\\w*(ERR|FATAL)}( on QPN {qpn:x})?")),
    event(GidChange, ASYNC, async_event!("(GID table change|IBV_EVENT_GID_CHANGE)")),
    context(ASYNC, async_event!("(client reregistration|(LID|SM|P_Key) change|communication established|last WQE reached|SRQ limit reached|send queue drained|SRQ-attached QP)")),

    event(RdmaConnectFailed, "RDMA_CM_EVENT_", r"RDMA_CM_EVENT_REJECTED( \(%d\) from CM event channel \(status =|, (error|status):?) {reject_status:d}"),
    event(RdmaConnectFailed, "RDMA_CM_EVENT_", r"(received|event:?) RDMA_CM_EVENT_{cm_event=(ADDR|ROUTE|CONNECT)_ERROR|UNREACHABLE|REJECTED}(.{0,40}?{errno:e})?"),

    event(WcError, "syndrom", r"Failed status(-[\w ]+ \(| ){wc_status:d}\)?: wr_id %d syndrom {vendor_err:x}").by("perftest"),
    echo(WcError, "Completion~with", r"Completion with error at {side=client|server}").by("perftest"),
    event(WcError, "send~CQ", r"Poll send CQ error status={wc_status:d}").by("perftest"),
    event(RdmaConnectFailed, "blka", r"Unexpected CM event bl blka 8\b").by("perftest").with(Fact::CmEvent, "REJECTED"),
    event(RdmaConnectFailed, "blka", r"Unexpected CM event bl blka").by("perftest"),
    event(WcError, "ibv_", r"ibv_poll_cq failed, status: {wc_status=[1-9]\d?}\b"),
    event(WcError, "wr_id", r"Failed status [\w ]+ \({wc_status:d}\) for wr_id"),
    event(WcError, "cq~completion", r"cq completion failed status {wc_status:d}"),
    event(PortDown, "Port~number", r"Port number {port:d} state is {port_state=Down|Init|Armed}").with(Fact::WasActive, "unknown"),
    event(QpModifyFailed, "modify~UD~QP", concat!(r"Failed to modify UD QP to {qp_state=INIT|RTR|RTS} on {ibdev=\w+}", strerror!())).by("PSM3"),
    event(QpModifyFailed, "modify modifing", concat!(r"([Ff]ailed to modify|[Ee]rror modify?ing) (\w+ ){0,2}(QP|qp|DCT)(\[%x\]| %x)? to (IBV_QPS_)?{qp_state=INIT|RTR|RTS}( on {ibdev=\w+\d}\b)?", strerror!())).unless_chatter(),
    event(QpModifyFailed, "ibv_", failed_call!("ibv_modify_qp")).unless_chatter(),
    event(PostSendFailed, "ibv_", failed_call!("ibv_(post_send|wr_complete)")).unless_chatter(),
    event(PostRecvFailed, "ibv_", failed_call!("ibv_post_(srq_)?recv")).unless_chatter(),
    event(RdmaConnectFailed, "rdma_", failed_call!("{step=rdma_(resolve_addr|resolve_route|connect|accept)}")).unless_chatter(),
    event(VerbsCallFailed, "ibv_ rdma_", failed_call!(r"{call=ibv_(reg_mr\w*|create_(qp|cq|srq|ah)|alloc_pd|poll_cq)|rdma_create_qp}")).unless_chatter(),
    // These are in the manner of perror().
    event(QpModifyFailed, "ibv_", concat!(r"\bibv_modify_qp(\(\))?: ", error_words!())).unless_chatter(),
    event(VerbsCallFailed, "ibv_ rdma_create_qp", concat!(r"\b{call=ibv_(reg_mr\w*|create_(qp|cq|srq|ah)|alloc_pd|open_device)|rdma_create_qp}(\(\))?: ", error_words!())).unless_chatter(),
    event(PostSendFailed, "Couldn't", r"Couldn't post send"),
    event(PostRecvFailed, "Couldn't", r"Couldn't post (recv|receive)"),
    event(VerbsCallFailed, "Couldn't Unable", r"(Couldn't|Unable to) {call=(allocate|register) MR|create (QP|CQ|SRQ)}\b"),
    event(VerbsCallFailed, "libibverbs:", r"libibverbs: Fatal: {call=couldn't allocate device}"),
    context("libibverbs:", r"libibverbs: Warning: (couldn't (open config directory|load driver|stat)|no userspace device-specific driver)"),

    // These are the words of ibv_wc_status_str(), which any program may print.
    event(WcError, "counter~exceeded", r"{wc_status_text=(transport|RNR) retry counter exceeded}"),
    event(WcError, "Request~Flushed", r"{wc_status_text=Work Request Flushed Error}"),
    event(WcError, "access~error protection~error length~error operation~error request~error", r"(?i:complet|status|wr_id|opcode|\bwc\b|\bcqe?\b).{0,400}\b{wc_status_text=(local|remote) (access|protection|length|(QP )?operation|invalid request) error}").unless_chatter(),
    event(WcError, "IBV_WC_", r"\bIBV_WC_{wc_status_name=[A-Z_]+}_ERR\b").unless_chatter(),
];

pub fn device_fatal(reading: &mut Reading) {
    reading.say("{adapter|an adapter} reported a fatal error");
    reading.blame(Cause, Likely);
    reading.note("Every queue on the adapter is lost. A reset or the driver's removal is reported in the same way.");
    reading.suggest("See what the driver says of it: dmesg | qptrace explain");
    advice::failed_firmware(reading);
}
