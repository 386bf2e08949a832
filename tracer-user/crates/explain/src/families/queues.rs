//! Queues that refused work, overflowed, or would not change state.

use super::advice;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, Sign, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, Facts, codes};

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    // mlx5 prints its function's name and nothing else, whatever the reason.
    echo(PostSendFailed, "_post_send", r"\b_?mlx5_ib_post_send:%d:\(pid %d\):( Failed to prepare WQE)?"),
    echo(PostSendFailed, "nreq)", r"SQ {qpn:x} full \({sq_head:d} head, {sq_tail:d} tail, {sq_max:d} max, %d nreq\)").with(Fact::Queue, "full"),
    echo(PostRecvFailed, "nreq)", r"RQ {qpn:x} full \({rq_head:d} head, {rq_tail:d} tail, {rq_max:d} max, %d nreq\)").with(Fact::Queue, "full"),
    event(PostSendFailed, "_post_send", r"{ulp=nvme_rdma}_post_send failed with error code {errno:d}").with(Fact::Transport, "rdma"),
    event(PostRecvFailed, "_post_recv", r"{ulp=nvme_rdma}_post_recv failed with error code {errno:d}").with(Fact::Transport, "rdma"),
    event(PostSendFailed, "Queueing", r"Queueing INV WR for rkey %x failed \({errno:d}\)").with(Fact::Transport, "rdma"),
    event(PostSendFailed, "nvmet_rdma", r"{ulp=nvmet_rdma}: sending cmd response failed"),
    event(PostRecvFailed, "nvmet_rdma", r"{ulp=nvmet_rdma}: post_recv cmd failed"),
    event(PostSendFailed, "post_send", r"{netdev:w}: (IPoIB/CM: ?)?post_send(_rss)? failed(, error {errno:d})?").on_rdma_device(),
    // People quote IPoIB's message without its interface.
    event(PostSendFailed, "post_send", r#"(^|")post_send failed\W*$|"post_send failed""#).by("ib_ipoib"),
    event(PostSendFailed, "smb_direct:", r"{ulp=ksmbd}: smb_direct: failed to post send( wr for RDMA R/W)?: {errno:d}"),
    event(PostRecvFailed, "smb_direct:", r"{ulp=ksmbd}: smb_direct: Can't post recv: {errno:d}"),
    event(PostSendFailed, "beegfs:", r"{ulp=beegfs}: .{0,100}ib_post_send(\(\))? failed\. ErrCode: {errno:d}"),
    event(PostRecvFailed, "beegfs:", r"{ulp=beegfs}: .{0,100}ib_post_recv failed\. ErrCode: {errno:d}"),
    event(PostRecvFailed, "buf", r"{netdev:w}: (ipoib_\w*post_receive\w*|post (srq|recv)|receive) failed for buf %d( \({errno:d}\))?"),
    event(PostSendFailed, "ib_srp", r"{ulp=ib_srp}: Send failed"),
    event(PostRecvFailed, "ib_srp", r"{ulp=ib_srp}: Recv failed with error code {errno:d}"),
    event(PostSendFailed, "ib_post_send", r"({ulp=isert?|ib_srpt|RDS/IB|rpcrdma|svcrdma|ib_mad}\b.{0,40})?ib_post_send(\(\))?( for \w+| to \S+)? (failed|returned)(,? ret[:=]? ?| rc=|: | with (ret: )?| ){errno:e}"),
    event(PostRecvFailed, "ib_post_recv", r"({ulp=isert?|ib_srpt|rpcrdma|svcrdma|ib_mad}\b.{0,40})?ib_post_recv(\(\))?( login)? (failed|returned)(,? ret[:=]? ?|: | with (ret: )?| ){errno:e}"),
    event(PostSendFailed, "rpcrdma", r"{ulp=rpcrdma}: (RDMA Send|FRMR (registration|invalidate)) ib_post_send (failed|returned) {errno:d}"),
    event(PostSendFailed, "svcrdma", r"{ulp=svcrdma}: failed to post (Send|Read|Write) (WR|chunk) \({errno:d}\)"),
    event(PostSendFailed, "svcrdma", r"{ulp=svcrdma}: Error {errno:d} posting RDMA_\w+"),
    event(PostRecvFailed, "svcrdma", r"{ulp=svcrdma}: (failure posting (a )?receive buffers?|could not post a receive buffer)(, err={errno:d})?"),
    event(PostRecvFailed, "disconnecting", r"recv post on {peer=\S+} returned {errno:d}").by("rds"),
    event(PostSendFailed, "post_send", r"post_send failed op:%x qps = %x rc = {errno:d}"),
    event(PostSendFailed, "drain", r"failed to drain send queue: {errno:d}"),
    event(PostRecvFailed, "drain", r"failed to drain (shared )?recv queue: {errno:d}"),

    event(CqOverrun, "overrun", r"CQ overrun on CQN {cqn:x}").sign_of(Sign::CqOverrun),
    event(CqOverrun, "syndrom", r"CQ error on CQN {cqn:x}, syndrome? {syndrome=0x1}\b").sign_of(Sign::CqOverrun),
    event(CqOverrun, "rxe_cq_post", r"{ibdev:w}: cq#{cqn:d} rxe_cq_post: queue full").sign_of(Sign::CqOverrun),
    event(CqOverrun, "overflow", r"CQ {cqn:x} overflow").on_device(),
    event(QpAsyncError, "syndrom", r"CQ error on CQN {cqn:x}, syndrome? {syndrome:x}").with(Fact::Event, "CQ error"),
    event(QpAsyncError, "violation", r"{event=CQ access violation} on CQN {cqn:x}"),
    event(QpAsyncError, "mlx5_ :~QP~", r"{ibdev:w}/%d: QP {qpn:d} error: {event:t} \({syndrome:x} {hw_syndrome_type:x} {hw_syndrome:x}\)"),
    event(QpAsyncError, "Unexpected", r"Unexpected event type {hw_event:d} on (QP {qpn:x}|CQ {cqn:x}|SRQ {srqn:x}|WQ %x)"),
    event(QpAsyncError, "bogus", r"[Aa]sync event (%x )?for bogus (QP {qpn:x}|CQ {cqn:x}|SRQ {srqn:x}|resource {qpn:x})"),
    event(QpAsyncError, "iser nvme rtrs ib_srp", r"({ulp=isert?|ib_srpt?|nvmet_rdma}\b.{0,60})?(QP|qp) event:? {event=[A-Za-z ]{1,30}error} \({ib_event:d}\)"),
    event(QpAsyncError, "iser ib_srp", r"{ulp=iser|ib_srpt?}\b.{0,40}(QP|qp) event:? {ib_event=[0-37]}\b"),
    event(QpAsyncError, "rpcrdma", r"{ulp=rpcrdma}: {event=[A-Za-z ]{1,30}error} on (device {ibdev:w}|connection)"),
    event(QpAsyncError, "wrid.hi", r"AE (cqid {cqn:x} )?qpid {qpn=(0x)?[0-9a-f]+} opcode {opcode:d} status {status:x}"),
    event(QpAsyncError, "ae_id", r"abnormal ae_id = {ae_id:x} bool qp=%d,? qp_id = {qpn:d}"),
    event(QpAsyncError, "fatal~QP", r"fatal QP event: {event=SQ in error but not flushed}, qp: {qpn:d}"),
    event(QpAsyncError, "Fatal", r"Fatal error \({ib_event:d}\) on MAD QP \({qpn:d}\)"),

    event(QpModifyFailed, "modify", r"{netdev:w}: [Ff]ailed to modify (tx )?(QP|qp)( to (state: )?{qp_state:w})?( state)?((:|, ret =) {errno:e})?").on_rdma_device(),
    event(QpModifyFailed, "unable", r"{netdev:w}: unable to move qp to error state(: {errno:d})?").with(Fact::QpState, "ERROR"),
    event(QpModifyFailed, "modify", r"modify QP {qpn:x} to {qp_state:w} failed"),
    event(QpModifyFailed, "modify", r"modify QP %d->%d returned (status {fw_status:x}|{errno:d})"),
    event(QpModifyFailed, "modify", r"Failed to modify HW QP"),
    event(QpModifyFailed, "modify", r"modify_qp timed out waiting for suspend\. qp_id = {qpn:d}"),
    echo(QpModifyFailed, "Couldn't", r"Couldn't change QP{qpn:d} state to {qp_state:w}: {errno:d}"),
    event(QpModifyFailed, "op_mod", r"{command=\w*2[A-Z]+_QP}\({opcode:x}\) op_mod\(%x\) failed, status {fw_status_text:t}\({fw_status:x}\), syndrome \({syndrome:x}\)(, err\({errno:d}\))?"),
    detail(QpModifyFailed, "ipoib_init_qp", r"{netdev:w}: ipoib_init_qp returned {errno:d}"),
    aside(QpModifyFailed, "ib_query_ ib_detach_mcast", r"(ib_query_(gid\(\)|port( %d)?)|ib_detach_mcast) failed"),
];

pub fn post_send(reading: &mut Reading) {
    if was_full(&reading.facts) {
        reading.say("the send queue of {consumer} was full[: posting failed with {error}]");
        full_queue(reading);
        reading.note("A slot is freed when a later signaled request completes. Either the consumer posts or signals wrongly for this queue's size, or completions stopped; the log alone cannot tell which.");
        reading.suggest("While it is stuck, tell the two apart (unsignaled-full or no-completions): qptrace scan");
        if !reading.is_programs() {
            reading.suggest_disruptive(
                "Reconnect with a deeper queue, or move to a kernel with the consumer's fix.",
            );
        }
    } else {
        reading.say("{consumer}: posting a send failed[ with {error}][: {error_text}]");
        refused_post(reading);
    }
    suggest_catching_the_next(reading);
}

pub fn post_recv(reading: &mut Reading) {
    if was_full(&reading.facts) {
        reading.say("the receive queue of {consumer} was full[: posting failed with {error}]");
        full_queue(reading);
    } else {
        reading.say("{consumer}: posting a receive failed[ with {error}][: {error_text}]");
        refused_post(reading);
    }
    suggest_catching_the_next(reading);
}

fn was_full(facts: &Facts) -> bool {
    facts.errno() == Some(codes::ENOMEM) || facts.is(Fact::Queue, "full")
}

fn full_queue(reading: &mut Reading) {
    reading.derive(Fact::QueueFull, true);
    reading.blame(Victim, Possible);
    reading.note("Here {errno|ENOMEM} means that the queue had no free slot. It does not mean that memory ran out.");
}

fn refused_post(reading: &mut Reading) {
    reading.note(match reading.facts.errno() {
        Some(codes::EIO) => "The drivers return -5 once the adapter is in its error state. Look for what put it there.",
        Some(codes::EINVAL) => "The driver found the request invalid, or the queue pair was not ready for it.",
        _ => "The message does not say why. A full queue is the usual reason.",
    });
}

fn suggest_catching_the_next(reading: &mut Reading) {
    reading.suggest("Catch the next one with its queue and history: qptrace watch --exact-errors -o posts.jsonl");
}

pub fn cq_overrun(reading: &mut Reading) {
    reading.say("{adapter|an adapter}: completion queue {cqn*} overflowed");
    reading.blame(Victim, Likely);
    reading.note("Its owner made it too small for the work that it posts, or stopped polling it. Every queue pair on it then fails.");
    reading.suggest("Find which program or module was running, and compare its CQ size with the depth of its queues.");
}

pub fn qp_async(reading: &mut Reading) {
    reading.decode(Fact::Event, Fact::IbEvent, codes::ib_event);
    reading.decode(Fact::Event, Fact::HwEvent, codes::mlx_event);
    reading
        .say("[{adapter}: ][{ulp}: ]asynchronous event[ on QP {qpn*}][ on CQ {cqn*}][: {event}]");
    reading.note("The adapter reported this outside any completion. A bad request from the peer or from the queue's owner is the usual reason.");
    reading.suggest(
        "Read the peer's log at that time, and look for error completions around this line.",
    );
}

pub fn qp_modify(reading: &mut Reading) {
    reading.say("{device|an adapter}: a queue pair could not change state[ to {qp_state*}][ in {command*}][: {error}]");
    let errno = reading.facts.errno();
    if errno.is_some_and(codes::is_unanswered_command) {
        reading.blame(Cause, Likely);
        reading.note("A change of state is a firmware command, and {error} means that the firmware did not carry it out.");
        advice::failed_firmware(reading);
    } else if errno == Some(codes::EINVAL) || reading.facts.is(Fact::FwStatusText, "bad parameter")
    {
        reading.blame(Victim, Possible);
        reading.note("The driver or the firmware refused a parameter, such as a stale address, an empty GID index or a missing P_Key. That is no sign of a sick adapter.");
        reading.suggest(
            "See the port's GIDs, and whether its address or partition has changed: qptrace check",
        );
    } else {
        reading.note("A change of state is a firmware command. It fails on bad parameters, such as a stale address, and on a sick adapter.");
        reading.suggest(
            "Look for firmware errors before this line, and for a change of address or partition.",
        );
    }
}
