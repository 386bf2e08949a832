//! Mooncake and NIXL, which move the caches of inference servers. NIXL also prints UCX's messages.

use crate::matching::rule::{Rule, context, detail, event};
use crate::terms::Ending::Tcp;
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for Mooncake's name of a remote adapter: `host:port@device`.
macro_rules! peer_nic {
    () => {
        r"\[?{peer=[\w.:-]+?}\]?(:%d)?@{remote_ibdev=\w+}"
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "for~slice", concat!(r"Process failed for slice \(opcode: %d,(.{0,120}? local_nic: {ibdev=\w+},( peer_nic: ", peer_nic!(), r")?)?(.{0,120}?\): {wc_status_text=[A-Za-z ]{1,40}([Ee]rror|exceeded)})?")).by("Mooncake"),
    event(VerbsCallFailed, "register~memory", concat!(r"rdma_context\.cpp:%d\] Failed to {call=register memory} %s", strerror!())).by("Mooncake"),
    event(VerbsCallFailed, "register~memory", concat!(r"Failed to {call=register memory}( 0x%x)?: ", error_words!())).unless_chatter(),
    event(VerbsCallFailed, "rdma_context.", r"rdma_context\.cpp:%d\] ({problem=Failed to retrieve dmabuf|DMA BUF supported required}|Buffer length %d {problem=exceeds device max_mr_size})").by("Mooncake").with(Fact::Call, "register memory"),
    event(VerbsCallFailed, "rdma_context. rdma_endpoint.", concat!(r"rdma_(context|endpoint)\.cpp:%d\] Failed to ({call=open device} {ibdev=\w+}|{call=create (QP|completion (queue|channel))|allocate new protection domain}( on device {ibdev=\w+})?)", strerror!())).by("Mooncake"),
    event(VerbsCallFailed, "RNIC matched~dev", r"(RdmaTransport: {problem=No available RNIC}|{problem=No matched device found}: {ibdev=\w+})").by("Mooncake").with(Fact::Call, "open device"),
    event(QpModifyFailed, "[Handshake]", concat!(r"\[Handshake\] Failed to modi[ft]y QP to {qp_state=RESET|INIT|RTR|RTS}(, check [a-z, ]+)?", strerror!())).by("Mooncake"),
    event(QpModifyFailed, "MC_GID_INDEX", r"GID is NULL, please check your GID index").by("Mooncake").with(Fact::ErrorText, "No data available"),
    event(PostSendFailed, "ibv_post_send", concat!(r"\] Failed to ibv_post_send", strerror!())).by("Mooncake"),
    event(PortDown, "context~async", r"Received context async event port error for context {ibdev=\w+}").with(Fact::WasActive, "yes"),
    event(DeviceFatal, "context~async", r"Received context async event local catastrophic error for context {ibdev=\w+}"),
    event(GidChange, "context~async", r"Received context async event GID table change for context {ibdev=\w+}").by("Mooncake"),
    event(QpAsyncError, "context~async", r"Received context async event {event=[A-Za-z ]{1,50}error} for context {ibdev=\w+}").by("Mooncake"),
    context("context~async", r"Received context async event "),
    event(JobCommError, "Cannot~make~c", concat!(r"Worker: {problem=Cannot make connection} for endpoint: ", peer_nic!())).by("Mooncake"),
    detail(JobCommError, "redispatch", r"Worker: {problem=Cannot redispatch slice}").by("Mooncake"),
    event(JobFailure, "SocketHandShakePlugin:", r"SocketHandShakePlugin: (connect\(\) ?|failed to get IP address of peer server ){peer=[\w.-]+}:%d").ending(Tcp).with(Fact::Problem, "Mooncake's handshake over TCP failed").by("Mooncake"),

    event(WcError, "CQ~read~fail", r"CQ read failed on rail %d with error: {error_text=[\w /]{1,60}?} prov_errno: {provider_errno:d}").by("NIXL"),
    event(VerbsCallFailed, "on~rail", concat!(r"{call=fi_mr_reg} failed on rail %d", strerror!())).by("NIXL"),
    event(VerbsCallFailed, "ucp_mem_map", concat!(r"[Ff]ailed to {call=ucp_mem_map}", strerror!())).by("NIXL"),
    event(VerbsCallFailed, "VRAM~memory", r"{problem=VRAM memory is detected as host by UCX}").by("NIXL").with(Fact::Call, "register memory"),
    detail(VerbsCallFailed, "potential~back", r"{call=registration} failed for the specified or all potential backends").by("NIXL"),
    detail(JobCommError, "NIXL_ERR_", r"\b{problem=NIXL_ERR_(REMOTE_DISCONNECT|BACKEND|CANCELED)}\b").by("NIXL"),
    detail(JobCommError, "remote~agent", r"remote agent %s {problem=was disconnected} after transfer request creation").by("NIXL"),
];
