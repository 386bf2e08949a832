//! Lustre and LNet. Their messages name the function that printed them, which outlasts their wording.

use crate::diagnosis::explanation::Confidence::*;
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Action, Rule, context, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, codes};

/// A format for a peer's NID, on the networks given.
macro_rules! nid {
    ($nets:literal) => {
        concat!(r"{peer=\d[\d.]*@{net=", $nets, r"}\d*}")
    };
    () => {
        nid!("o2ib|tcp|gni|kfi|lo")
    };
}

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    Rule::new(Action::Suppressed(LustreRpcFailure), "Skipped", r"{function=ptlrpc_expire_one_request}\(\)\) Skipped {repeats:d} previous similar messages?"),
    Rule::new(Action::Repeat, "Skipped", r"({function=\w+}\(\)\)|(Lustre|LNet)(Error)?:) Skipped {repeats:d} previous similar messages?"),

    event(LustreO2ibTimeout, "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) Timed out tx for ", nid!(), r"(: {overdue_s:d} seconds)?")).with(Fact::Stage, "waiting for a connection"),
    event(LustreO2ibTimeout, "kiblnd_", r"{function=kiblnd_\w+}\(\)\) Timed out tx: {tx_queue=\w+}(\([^\)]*\))?(, {overdue_s:d} seconds)?").with(Fact::Stage, "on a connection"),
    Rule::new(Action::Echo(LustreO2ibTimeout), "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) Timed out RDMA with ", nid!(), r"( \({idle_s:d}\))?(: c: {credits:d}, oc: {outstanding_credits:d}, rc: {reserved_credits:d})?")).with(Fact::Stage, "on a connection"),
    event(LustreO2ibError, "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) (Tx -> |Rx from )", nid!(), r".{0,70}failed:? {status:d}")),
    event(LustreO2ibError, "kiblnd_", r"{function=kiblnd_\w+}\(\)\) (RDMA \(tx: %s\)|FastReg) failed: {status:d}"),
    event(LustreO2ibError, "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) Error {errno:e} posting transmit to ", nid!())).with(Fact::Problem, "posting a send"),
    event(LustreO2ibError, "kiblnd_", r"{function=kiblnd_\w+}\(\)\) {problem=Can't create (CQ|QP)}.{0,30}?: {errno:e}"),
    event(LustreO2ibError, "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) ", nid!(), r":? {problem=(ADDR|ROUTE|CONNECT) ERROR|UNREACHABLE|REJECTED|rejected|DISCONNECTED}( {errno:e})?")),
    event(LustreO2ibError, "kiblnd_", concat!(r"{function=kiblnd_\w+}\(\)\) (?i:.{0,80}(can't|fail|error|reject|async|bad |unable|stale|incompatible|deleting))(.{0,80}?\b", nid!(), r")?(.{0,60}?{errno:e})?")),
    event(LustreO2ibError, "kiblnd_", concat!(r"Error: \S+:{function=kiblnd_\w+}\(\)\) (.{0,80}?\b", nid!(), ")?")),
    event(LustreO2ibError, "@o2ib", concat!(r"{function=lnet_\w+}\(\)\) (peer |local )?(NI|lpni|ni) \(?", nid!("o2ib"), r"\)? ({problem=recovery} failed with {errno:d}|added to recovery queue)")),
    event(LustreO2ibError, "LNetError", r"{problem=Error {errno:e} starting up LNI o2ib}"),

    event(LustreRpcFailure, "ptlrpc_expire_one_request", concat!(r"{function=ptlrpc_expire_one_request}\(\)\) @@@ Request (.{0,120}?", nid!(), r".{0,40})?(sent )?has {problem=timed out( for (slow reply|sent delay))?|failed due to network error}(.{0,200}?", nid!(), ")?")),
    event(LustreRpcFailure, "ptlrpc_expire_one_request", r"{function=ptlrpc_expire_one_request}\(\)\) @@@"),
    event(LustreRpcFailure, "Lustre", concat!(r"Connection to (service )?{target:w} (\(at |via nid )", nid!(), r"\)? was {problem=lost}")),
    event(LustreRpcFailure, "Lustre", concat!(r"operation {operation:w} to node ", nid!(), r" failed: rc = {errno=-(5|107|108|110|113)}\b")),
    event(LustreRpcFailure, "Lustre", concat!(r"{problem=[Ee]victing|was evicted|lock callback timer expired}\b(.{0,120}?", nid!(), ")?")),
    event(LustreRpcFailure, "LustreError", r"{function=(client|server)_bulk_callback|request_out_callback}\(\)\) event type %d, status {errno:e}"),
    event(LustreRpcFailure, "LustreError", r"{function=\w+}\(\)\) @@@ {problem=(network error|timeout) on bulk \w+}"),
    event(LustreRpcFailure, "LustreError", concat!(r"({function=\w+}\(\)\) )?(MGC", nid!(), r": )?({problem=failed processing log}.{0,20}?|{problem=Confi?guration from log} %s failed.{0,20}?|The configuration from log %s failed \(|(llite: )?{problem=Unable to mount}.{0,60}?){errno:e}")),
    event(LustreRpcFailure, "LNet", concat!(r"{function=lnet_\w+|ksocknal_\w+}\(\)\) .{0,80}?\b", nid!(), r"\)?.{0,40}?({problem=recovery} failed with {errno:d}|timed out)")),
    context("LNet", r"Added LNI {address=\d[\d.]*}@{lnet_network=[a-z2]*[a-z]}"),
];

/// Reads a failure in which a peer did not answer.
fn unanswered_peer(reading: &mut Reading) {
    reading.waits_on_peer = true;
    if reading.facts.all(Fact::Peer).count() > 2 {
        reading.note("Several peers failed together. That points at this node or its link, or at what those peers share.");
    } else {
        reading.note("Lustre reports that a peer did not answer, not why. The peer, the fabric and this node's adapter are all possible.");
    }
    reading.suggest(
        "See whether the peer answers now, from here and from another node: lctl ping {peer|NID}",
    );
    reading.suggest("While the node is stuck, see whether its queues complete: qptrace scan");
}

pub fn timeout(reading: &mut Reading) {
    reading.say("Lustre timed out sending[ to {peer*}]");
    if reading.facts.is(Fact::Stage, "waiting for a connection")
        && reading.facts.all(Fact::Stage).count() == 1
    {
        reading
            .note("These messages were never posted: they expired while waiting for a connection.");
    }
    unanswered_peer(reading);
}

pub fn error(reading: &mut Reading) {
    reading.decode(Fact::WcStatusText, Fact::Status, codes::wc_status);
    reading.say("Lustre's RDMA layer failed[ ({problem})][ with {error}][ with {wc_status_text}][, towards {peer*}]");
    if reading.facts.is(Fact::Problem, "posting a send")
        && reading.facts.number(Fact::Errno) == Some(codes::ENOMEM)
    {
        reading.note(
            "Here -12 means that the send queue was full. It does not mean that memory ran out.",
        );
    }
    if reading.facts.has(Fact::Peer) {
        unanswered_peer(reading);
    } else {
        reading.suggest("Look for the adapter's own errors before this line, and at Lustre's view: lnetctl net show -v");
    }
}

pub fn rpc(reading: &mut Reading) {
    reading.say("Lustre requests[ to {peer*}] failed[: {problem}][, {error}]");
    let nets: Vec<_> = if reading.facts.has(Fact::Net) {
        reading.facts.texts(Fact::Net).collect()
    } else {
        reading.boot.general.texts(Fact::LnetNetwork).collect()
    };
    let transport_failed = reading
        .near(LustreO2ibTimeout)
        .or_else(|| reading.near(LustreO2ibError))
        .is_some();
    if nets == ["o2ib"] || nets.is_empty() && transport_failed {
        reading.is_secondary = transport_failed;
        reading.note(
            "The requests go over RDMA, but a slow or restarting server gives the same messages.",
        );
        unanswered_peer(reading);
    } else if nets.is_empty() || nets.contains(&"o2ib") {
        reading.concern = Concern::Unknown;
        reading.note("These lines do not show which network Lustre uses.");
        reading.suggest("See which network it is: lctl list_nids");
    } else {
        reading.rule_out_rdma(Certain);
        reading.note("Lustre reaches this peer over {net|another network}, not over RDMA.");
        reading.suggest("See whether the peer answers: lctl ping {peer|NID}");
    }
}
