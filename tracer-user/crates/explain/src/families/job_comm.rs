//! What it means when a library says that its communication failed, and names no RDMA error.

use super::library::{self, Library};
use crate::diagnosis::explanation::Confidence::*;
use crate::diagnosis::reading::{Concern, Reading};
use crate::terms::{Fact, Value};

pub fn comm_error(reading: &mut Reading) {
    reading.may_have_lost_peer();
    reading.concern = Concern::Unknown;
    if reading.facts.has(Fact::SeqNum) {
        reading.say("collective {seq_num}[ ({collective})] timed out on {who}");
    } else {
        reading.say("the job's communication failed[ in {ulp}][: {problem*}][ ({collective})][, towards {peer*}][, waiting for rank {source_rank*}]");
    }
    let library = Library::of(reading);
    if library == Some(Library::DeepEp) {
        deep_ep(reading);
    } else if library == Some(Library::Ucx) && reading.facts.has(Fact::Call) {
        no_ucx_transport(reading);
    } else if library == Some(Library::Gloo) {
        reading.note("Gloo runs over TCP. It says this when another rank has ended, whatever the reason, or cannot be reached.");
        reading.suggest("Find the rank that ended first, in the output of all ranks.");
    } else if uses_only_sockets(reading) {
        reading.rule_out_rdma(Likely);
        reading.note("NCCL says that it uses TCP sockets, not RDMA.");
        reading.suggest("Find the rank that ended first, in the output of all ranks.");
        reading.suggest(
            "See that NCCL_SOCKET_IFNAME names an interface that joins all nodes: ip -br address",
        );
    } else if reading.facts.has_any(&[Fact::SeqNum, Fact::RanMs]) {
        collective_timeout(reading);
    } else {
        reading.note(
            "A rank says this once another has failed or fallen behind, whatever the reason.",
        );
        reading.suggest("Find the rank that ended first. On its host, see what the kernel says: dmesg | qptrace explain");
        library::suggest_verbose_run(reading);
    }
}

fn no_ucx_transport(reading: &mut Reading) {
    reading.note("The line lists each transport that UCX tried. If it lists no adapter, UCX found none, or UCX_TLS or UCX_NET_DEVICES leaves them out. If it does, the two nodes' ports are on different networks.");
    reading.suggest("In the job's own environment on both nodes, see which transports and devices UCX finds: ucx_info -d");
    reading.suggest("See which of them the job allows: env | grep UCX_");
    library::suggest_comparing_gids(reading);
}

fn uses_only_sockets(reading: &Reading) -> bool {
    matches!(Library::of(reading), None | Some(Library::Nccl))
        && reading.boot.general.is(Fact::JobNetwork, "Socket")
}

fn collective_timeout(reading: &mut Reading) {
    if reading
        .facts
        .number(Fact::SeqNum)
        .is_some_and(|sequence| sequence <= 1)
    {
        reading.say_more(". It was the very first collective of its group");
        reading.note("No data had passed between these ranks yet. That points at the set-up (interfaces, GIDs, a firewall, PCIe ACS) or at a rank that came late, and not at a fault that began later.");
        reading.suggest("On each node, see the GIDs, the MTUs and ACS: qptrace check");
        reading.suggest("To find the path that fails, run the job with one of these at a time: NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1");
    } else {
        reading.note("A collective waits for every rank. It times out when one is late, has died or made another call, and also when the network loses a message.");
        reading.suggest(
            "If the job hangs again, see on each node which queues stand still: qptrace scan",
        );
    }
    library::suggest_verbose_run(reading);
}

fn deep_ep(reading: &mut Reading) {
    let facts = &reading.event.facts;
    let is_other_node = |source: &Value| {
        facts
            .all(Fact::WaitingNode)
            .any(|waiting| waiting != source)
    };
    if facts.all(Fact::SourceNode).any(is_other_node) {
        reading.concern = Concern::Rdma;
        reading.say("DeepEP timed out: node {waiting_node*} waited for RDMA writes from node {source_node*}");
        reading.note("Nodes are counted from 0. The writes were never sent or never arrived: a rank on the sending node may have died or come late, or its send queues stood still.");
        reading.suggest("Read the last lines of the ranks on node {source_node}, and there see what the kernel says: dmesg | qptrace explain");
    } else {
        reading.note("A rank waits like this when another has died, came late or made another call, and also when its RDMA writes do not arrive.");
        reading.suggest("Find the rank that ended first, in the output of all ranks.");
    }
    reading.note("DeepEP's queues are in GPU memory, where qptrace cannot read them. After this timeout, CUDA reports a launch failure.");
    library::suggest_comparing_gids(reading);
    reading.suggest("Update DeepEP. Older versions had a bug that stalls a send queue when several GPU threads post to it at once.");
}
