//! Connections that could not be made.

use super::calls;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, codes};

/// The reason that the connection manager gives for rejecting a connection that it thinks it still has.
const STALE_CONNECTION: i64 = 10;

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(RdmaConnectFailed, "establishment", r"rdma connection establishment failed \({errno:d}\)").with(Fact::Transport, "rdma"),
    event(RdmaConnectFailed, "rdma_", r"{step=rdma_(resolve_addr|resolve_route|connect(_locked)?|accept)}( wait)? failed( \((error code = )?|: | ){errno:d}").with(Fact::Transport, "rdma"),
    echo(RdmaConnectFailed, "rejected:", r"Connect rejected: status {reject_status:d}( \({reject_text:t}\))?").with(Fact::Transport, "rdma"),
    echo(RdmaConnectFailed, "rejected,", r"Connect rejected, (status {nvme_status:d}|no private data)").with(Fact::Transport, "rdma"),
    event(RdmaConnectFailed, "ib_srp", r"{ulp=ib_srp}: Got failed path rec status {errno:d}"),
    echo(RdmaConnectFailed, "ib_srp", r"{ulp=ib_srp}: {step=Path record query|Path resolution|Sending CM REQ|Connection( %d/%d)?}( to \S+)? failed"),
    event(RdmaConnectFailed, "ib_srp", r"{ulp=ib_srp}: (REJ received|SRP LOGIN .{0,100}REJECTED, reason {reject_reason:x}|Resolving address {peer=\S+} failed \({errno:d}\))"),
    aside(RdmaConnectFailed, "REJ", r"REJ reason:? {reject_reason=[\w ]{1,40}}"),
    event(RdmaConnectFailed, "ib_srpt", r"{ulp=ib_srpt}:? (Rejected login|Received CM REJ)"),
    event(RdmaConnectFailed, "SRP_LOGIN_REQ", r"rejected SRP_LOGIN_REQ because {reject_text:t}").by("ib_srpt"),
    event(RdmaConnectFailed, "isert", r"{ulp=isert}: \w+: failed handle connect request {errno:d}"),
    detail(RdmaConnectFailed, "pool~sized", r"(?i:failed to {step=initialize (PI )?MR pool} sized)").with(Fact::Transport, "rdma"),
    aside(RdmaConnectFailed, "nvme", r"failed to connect queue: %d ret=|Connect command failed"),
    event(RdmaConnectFailed, "iser", r"{ulp=isert?}: .{0,40}(Connection rejected: {reject_text:t}|(addr|route|connect) (error|failed)|failure (connecting|resolving))"),
    event(RdmaConnectFailed, "rpcrdma", r"{ulp=rpcrdma}: connection to {peer=\S+} (rejected: {reject_text:t}|closed \(-(111|113|101|110)\))"),
    event(RdmaConnectFailed, "RDS/", r"{ulp=RDS}/(IB|RDMA): .{0,80}(rejected|[Cc]onnect failed)"),
    event(RdmaConnectFailed, "rtrs_", r"{ulp=rtrs}_client\b.{0,120}(CM (event: |error \(CM event: ){cm_event=(address|route|connect) error|unreachable}, (status|err): {errno:d}|init_conns\(\) failed: err={errno:d})"),
    event(RdmaConnectFailed, "smb_direct:", r"{ulp=ksmbd}: smb_direct: (error at rdma_accept|Can't (accept RDMA client|negotiate|create RDMA QP)): {errno:d}"),
    event(RdmaConnectFailed, "rdma_", r"{step=rdma_(resolve_addr|resolve_route|connect)}\(\) failed (with )?{errno:d}"),
    event(RdmaConnectFailed, "beegfs", r"{ulp=beegfs}.{0,100}Connect failed: (\S+@)?{peer=\d+\.[\d.]+}\S* \(protocol: RDMA"),
    event(RdmaConnectFailed, "multicast", r"{netdev:w}: (sendonly )?{step=multicast join} failed for {group=\S+}, status {errno:d}"),

    event(IbCmError, "ib_cm:", r"ib_cm: Couldn't retrieve pkey for incoming request( \(port {port:d}, pkey index {pkey_index:d}\)\.? {errno:d})?"),
    event(IbCmError, "cm_id=", r"cm_destroy_id_wait_timeout: cm_id=%s timed out\. state {cm_state:d} -> %d").after_waiting(10.0),
    event(IbCmError, "ib_cm", r"ib_cm(/\w+)?: {problem=[\w ,'=-]{0,60}(?i:fail|error|couldn't|timed out|invalid|unable)[\w ,'=-]{0,60}}"),
    detail(IbCmError, "sgid", r"{problem=Error updating sgid in CM request}"),
];

pub fn connect(reading: &mut Reading) {
    reading.decode(Fact::RejectText, Fact::RejectStatus, codes::cm_reject);
    if reading.facts.is(Fact::Step, "multicast join") {
        reading.say("{consumer}: joining a multicast group");
    } else {
        reading.say("{consumer}: an RDMA connection");
    }
    reading.say_more("[ to {far_end}] failed[ with {error}][: {error_text}][: {cm_event}][, rejected: {reject_text}]");
    let is_rejected =
        reading
            .facts
            .has_any(&[Fact::RejectStatus, Fact::RejectText, Fact::RejectReason])
            || reading.facts.is(Fact::CmEvent, "REJECTED");
    if reading.facts.is(Fact::Step, "ibv_create_ah") {
        calls::unreachable_gid(reading);
        return;
    }
    if !is_rejected && is_refused_here(reading) {
        refused_here(reading);
        return;
    }
    reading.waits_on_peer = !reading.facts.has(Fact::Group);
    reading.may_have_lost_peer();
    if is_rejected {
        // A stale connection is one that this node lost without a word, as in a reset.
        reading.peer_answered = reading.facts.number(Fact::RejectStatus) != Some(STALE_CONNECTION);
        reading.blame(Victim, Likely);
        reading.note("The peer answered and refused, so the adapter and the path work.");
        reading.suggest("On the peer, check that the service listens on that address and port, and read its log.");
    } else {
        reading.note(
            "The peer, the subnet manager, the path or this node's port can each be the reason.",
        );
        reading
            .suggest("Check that this node's port is active and that the peer answers: rdma link");
        reading.suggest("On InfiniBand, check that a subnet manager runs: sminfo");
    }
}

/// Whether this node gave the error before anything was sent.
fn is_refused_here(reading: &Reading) -> bool {
    use codes::{EACCES, EADDRNOTAVAIL, EINVAL, ENODEV, ENOMEM, EOPNOTSUPP, EPERM};
    // The subnet manager's refusal of a multicast group or a path is also given as EINVAL.
    let may_be_subnet_managers =
        reading.facts.has(Fact::Group) || reading.facts.is(Fact::Ulp, "ib_srp");
    let is_local_errno = matches!(
        reading.facts.errno(),
        Some(EINVAL | ENOMEM | EPERM | EACCES | ENODEV | EOPNOTSUPP | EADDRNOTAVAIL)
    );
    is_local_errno && !may_be_subnet_managers || reading.facts.has(Fact::Problem)
}

fn refused_here(reading: &mut Reading) {
    reading.blame(Victim, Possible);
    reading.derive(Fact::LookAt, "this node");
    if reading.facts.has(Fact::Problem) {
        reading.say_more(": {problem}[, such as {remote_ibdev}]");
        reading.note("One port is InfiniBand and the other RoCE.");
        reading.suggest("See each port's link layer, and name only those of one kind in NCCL_IB_HCA: ibv_devinfo");
    } else if matches!(
        reading.facts.errno(),
        Some(codes::ENODEV | codes::EADDRNOTAVAIL)
    ) {
        reading.note("This node found no RDMA device for the address. The peer took no part.");
        reading.suggest("See which addresses have a GID, and whether the route to the peer uses one of them: qptrace check");
    } else {
        reading.note("This node refused to set the connection up[, at \"{step}\"]. That is no sign of a fault of the peer or the path.");
        reading.suggest("Look for the driver's own error just before this line, and compare the queues' sizes with the device's limits: ibv_devinfo -v");
    }
}

pub fn cm(reading: &mut Reading) {
    if reading.facts.has(Fact::CmState) {
        reading.say(
            "the connection manager waited 10 s to destroy a connection that was still in use",
        );
        reading.note(
            "It waits for its own messages to complete, so a stuck management queue does this.",
        );
        reading.suggest("While the node is stuck, see which queues stand still: qptrace scan");
        return;
    }
    reading.say("{device|ib_cm}: the connection manager failed[ to find P_Key index {pkey_index}][ with {error}][: {problem}]");
    reading.suggest("Compare the partitions and addresses of the two ends.");
}
