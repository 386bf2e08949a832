//! Storage above RDMA, other than Lustre and NVMe: SRP, iSCSI, NFS, BeeGFS, RTRS, SMC and the block layer.

use crate::diagnosis::explanation::Confidence::*;
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Action, Rule, aside, context, detail, echo, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(SrpErrorRecovery, "SRP", r"SRP {action=abort|reset_device|reset_host} called").by("ib_srp"),
    detail(SrpErrorRecovery, "ib_srp", r"{ulp=ib_srp}: reconnect {outcome=failed|succeeded}( \({errno:d}\))?"),
    detail(SrpErrorRecovery, "ib_srp", r"{ulp=ib_srp}: (connection closed|DREQ received|received DREQ)"),
    detail(SrpErrorRecovery, "_tmo", r"(fast_io_fail_tmo|dev_loss_tmo) expired for SRP").by("ib_srp"),
    aside(SrpErrorRecovery, "offlined", r"{scsi_device=\d+:\d+:\d+:\d+}: (scsi: )?Device offlined"),

    event(IscsiConnError, "(100 (101 (102", r"connection{connection=\d+:\d+}: detected conn error \({iscsi_error:d}\)"),
    echo(IscsiConnError, "expired,", r"connection{connection=\d+:\d+}: ping timeout of {ping_timeout_s:d} secs expired"),
    detail(IscsiConnError, "recovery", r"session%d: session recovery timed out after {recovery_timeout_s:d} secs"),
    context("iSCSI", r"iSCSI Initiator over {iscsi_transport=iSER|TCP}"),
    context("iser", r"^{iscsi_transport=iser}: "),

    event(NfsNotResponding, "responding", r"nfs: server {peer=[\w.:-]{1,253}} not responding"),
    aside(NfsNotResponding, "nfs:", r"nfs: server %s {outcome=OK}"),
    context("rpcrdma", r"{nfs_transport=rpcrdma}: (removing device {ibdev:w} for|connection to) {peer=[\w.:-]{1,60}}( on {ibdev:w})?"),
    context("xs_tcp_", r"^(RPC: )?xs_{nfs_over=tcp}_\w+: "),

    event(BeegfsCommError, "beegfs", r"beegfs.{0,120}?Communication error( in \w+ stage)?[.:] Node: (beegfs-\w+ )?{peer=[\w.-]*\w}"),
    echo(BeegfsCommError, "beegfs", r"beegfs.{0,120}?(Failed to send message to|Receive failed from:?|Unable to connect to( server)?:|Connect failed on all available routes:) (beegfs-\w+ )?{peer=[\w.-]*\w}"),
    detail(BeegfsCommError, "beegfs", r"beegfs.{0,120}?(SocketError|Send error)\. ErrCode: {errno:d}"),
    context("(protocol:", r"Connected: .{0,120}\(protocol: {beegfs_transport=RDMA|TCP}"),
    event(RtrsPathError, "rtrs_", r"{ulp=rtrs}_\w+\b.{0,120}?({problem=HB missed max reached|HB err handler|HB send failed}|{problem=(IO \w+|Write|Read) request failed}: error={errno:d})"),
    event(SmcLinkDown, "SMC-R", r"smc: SMC-R lg .{0,40}{problem=LLC protocol violation}"),
    event(SmcLinkDown, "SMC-R", r"smc: SMC-R lg .{0,40}{problem=link removed}: .{0,60}ibdev {ibdev:w}, ibport {port:d}"),
    context("ibdev", r"smc: .{0,80}ibdev {ibdev:w}"),

    event(BlockIoError, "sector", r"{block_error=(I/O|(recoverable|critical) \w+( \w+)?|timeout)} error, dev {block_device:w}, sector {sector:d}"),
    echo(BlockIoError, "Buffer", r"Buffer I/O error on dev(ice)? {block_device:w}"),
    event(BlockIoError, "failing", r"block {block_device:w}: no (available|usable) path - failing I/O|no path available - failing I/O"),
    aside(BlockIoError, "writeback", r"{filesystem=XFS} \(%s\): writeback error"),
    Rule::new(Action::Suppressed(BlockIoError), "suppressed", r"(blk_update_request|(blk_)?print_req_error): {suppressed_callbacks:d} callbacks suppressed"),
];

/// Whether a consumer's own RDMA transport has complained in this episode.
fn shows_transport(reading: &Reading, ulp: &str) -> bool {
    reading
        .episode()
        .any(|other| other.facts.is(Fact::Ulp, ulp))
}

pub fn srp(reading: &mut Reading) {
    reading
        .say("SRP[ {scsi_host}] went into error recovery[: {action*}][; reconnecting {outcome}]");
    reading.note("SCSI commands got no answer. The target, the path and this node's adapter are all possible.");
    reading.suggest("Check this node's port, then read the target's log at that time: rdma link");
}

pub fn iscsi(reading: &mut Reading) {
    reading.say("iSCSI connection[ {connection*}] failed[ with error {iscsi_error*}]");
    let general = &reading.boot.general;
    let shows_iser = shows_transport(reading, "iser");
    if shows_iser
        || general.is(Fact::IscsiTransport, "iSER")
        || general.is(Fact::IscsiTransport, "iser")
    {
        reading.note("The connection runs over iSER. The target, the path and this node's adapter are all possible.");
    } else if general.is(Fact::IscsiTransport, "TCP") {
        reading.rule_out_rdma(Likely);
        reading.note("The only iSCSI initiator in the log runs over TCP.");
    } else {
        reading.concern = Concern::Unknown;
        reading.note("No line shows whether iSCSI runs over TCP or over iSER.");
        reading.suggest("See which it is: iscsiadm -m session");
    }
    reading.suggest("Read the target's log at that time.");
}

pub fn nfs(reading: &mut Reading) {
    reading.say("NFS server {peer*} did not respond[, and later was {outcome}]");
    reading.waits_on_peer = true;
    if reading.boot.general.has(Fact::NfsTransport) || shows_transport(reading, "rpcrdma") {
        reading.note("This node uses NFS over RDMA. The server, the path and this node's adapter are all possible.");
    } else if reading.boot.general.has(Fact::NfsOver) {
        reading.rule_out_rdma(Likely);
        reading.note("The only NFS transport in the log is TCP.");
    } else {
        reading.concern = Concern::Unknown;
        reading.note("No line shows whether this mount uses RDMA.");
        reading.suggest("Look for proto=rdma: grep nfs /proc/mounts");
    }
    reading.suggest("Read the server's log at that time.");
}

pub fn beegfs(reading: &mut Reading) {
    reading.say("BeeGFS could not talk to {peer*|a server}[: {error}]");
    reading.waits_on_peer = true;
    let transports = &reading.boot.general;
    if transports.is(Fact::BeegfsTransport, "RDMA") || shows_transport(reading, "beegfs") {
        reading.note(
            "BeeGFS uses RDMA here. The server, the path and this node's adapter are all possible.",
        );
    } else if transports.has(Fact::BeegfsTransport) {
        reading.rule_out_rdma(Likely);
        reading.note("The only BeeGFS connections in the log run over TCP.");
    } else {
        reading.concern = Concern::Unknown;
        reading.note("No line shows whether BeeGFS runs over TCP or over RDMA.");
        reading.suggest("See which it is: beegfs-net");
    }
    reading.suggest("Read the server's log at that time.");
}

pub fn rtrs(reading: &mut Reading) {
    reading.say("an RTRS path failed: {problem*}[, {error}]");
    reading.note("The server, the path and this node's adapter are all possible.");
    reading.suggest("Read the server's log at that time.");
}

pub fn smc(reading: &mut Reading) {
    reading.say("an SMC-R link[ on {ibdev}] ended: {problem*}");
    if !reading.facts.is(Fact::Problem, "LLC protocol violation") {
        reading.concern = Concern::Unknown;
        reading.note("A link is removed when it fails, and also when its peer closes it.");
    }
    reading.suggest("Read the peer's log at that time.");
}

pub fn block(reading: &mut Reading) {
    reading.say("I/O errors[ on {block_device*}]");
    reading.rule_out_rdma(Possible);
    reading.note("The block layer does not say what carries this device, and nothing else in the log points at RDMA.");
    reading.suggest("See what carries it: lsblk -o NAME,TRAN");
}
