//! SPDK's NVMe over RDMA, target and host.

use crate::matching::rule::{Rule, aside, detail, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "Error~on~CQ WC~error", r"(Error on CQ|WC error,) .{0,100}?\btype ({operation=[A-Z]+}|%d), (opcode {wc_opcode:d}, )?status: \({wc_status:d}\)").by("SPDK"),
    event(WcError, "CQ~error~on", r"CQ error on (CQ|Queue Pair) .{0,80}?\({wc_status:d}\): ").by("SPDK"),
    aside(WcError, "Destroying~qpair", r"Destroying qpair when queue depth is %d").by("SPDK"),
    event(PostSendFailed, "Failed~to~post", r"Failed to post (WRs on send queue,|a send for the qpair %s with) errno {errno:d}").by("SPDK"),
    event(PostRecvFailed, "Failed~to~post", r"Failed to post (WRs on receive queue,|a recv for the \w+ %s with) errno {errno:d}").by("SPDK"),
    detail(RdmaConnectFailed, "*ERROR*", r"\*ERROR\*: (\[.{0,200}\] ?)?RDMA {step=(address|route) resolution|connect} error").by("SPDK"),
    event(RdmaConnectFailed, "*ERROR*", r"\*ERROR\*: Error {errno:d} on \w*rdma_\w*accept").by("SPDK"),
    event(PostSendFailed, "*ERROR*", r"Failure posting rdma send for NVMf completion: {errno:d}").by("SPDK"),
    event(PostRecvFailed, "*ERROR*", r"Failed to re-post recv WR to SRQ, err {errno:d}|Failure posting rdma recv|Unable to (post capsule for RDMA RECV|(re-post|post connection) rx desc)").by("SPDK"),
    event(QpAsyncError, "rqpair", r"Fatal event received for rqpair").by("SPDK").with(Fact::Event, "QP fatal error"),
    event(DeviceFatal, "Fatal", r"Device Fatal event\[[^\]]*\] received on {ibdev=\w+}"),
    event(VerbsCallFailed, "*ERROR*", concat!(r"rdma\S*\.c: ?%d:%s \*ERROR\*: (Unable to {call=create (completion queue|CQ)}|RDMA {call=CQ resize} failed)", strerror!())).by("SPDK"),
    // SPDK prints these two messages for every transport, though they speak of a CQ.
    detail(JobCommError, "CQ~transport", r"{problem=CQ transport error} {errno:d}").by("SPDK"),
    detail(JobCommError, "CQ~error,", r"{problem=CQ error}, abort requests after transport retry").by("SPDK"),
];
