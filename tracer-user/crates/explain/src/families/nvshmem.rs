//! NVSHMEM, and DeepEP, which runs on it.

use crate::matching::rule::{Rule, detail, event};
use crate::terms::Fact;
use crate::terms::Kind::*;

/// A format for NVSHMEM's report of a failed step. The status of a verbs call is its errno.
macro_rules! failed {
    ($status:literal, $step:literal) => {
        concat!(
            r"\.(cpp|cu):%d: (non-zero status: ",
            $status,
            r"|NULL value) ",
            $step,
            strerror!()
        )
    };
}
const FAILED: &str = "non-zero~status NULL~value";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "ibv_poll_cq", failed!("%d", r"ibv_poll_cq failed, status: {wc_status=[1-9]\d?}\b")).by("NVSHMEM"),
    event(QpModifyFailed, FAILED, failed!("{errno:d}", "ibv_modify_qp failed")).by("NVSHMEM"),
    event(QpModifyFailed, FAILED, failed!("%d", r"Error in mlx5dv_devx_obj_modify for \w+2{qp_state=INIT|RTR|RTS}_QP with syndrome {syndrome:x}")).by("NVSHMEM"),
    event(VerbsCallFailed, FAILED, failed!("%d", r"({call=mem registration} failed|Unable to {call=register memory})")).by("NVSHMEM"),
    event(VerbsCallFailed, FAILED, failed!("%d", r"({call=(cq|qp|srq) creation|ibv_alloc_pd|ibv_open_device|get_device_list} failed|Unable to {call=create (ah|CQ|QP)|allocate SRQ})")).by("NVSHMEM"),
    event(VerbsCallFailed, "nv_peer_mem,", r"neither nv_peer_mem, or nvidia_peermem detected\. {outcome=Skipping transport}").by("NVSHMEM").with(Fact::Call, "register memory").with(Fact::Problem, "no peer-memory module is loaded"),
    event(VerbsCallFailed, "transport:~IB", r"init failed for (remote )?transport: {transport=IBGDA|ibrc|ibdevx}").by("NVSHMEM").with(Fact::Call, "open device").with(Fact::Outcome, "Skipping transport"),
    detail(JobCommError, "Peer~GPU", r"\[GPU %d\] Peer GPU %d is not accessible").by("NVSHMEM").with(Fact::Problem, "no transport reaches another GPU"),
    detail(JobCommError, FAILED, failed!("%d", r"{problem=(building transport map|ep_connect|ep_create|transport create (connect|ep)|connect EPS|progress_(send|recv)|check_poll|nvshmem (setup connections|initialization|detect topo|topo init)) failed}")).by("NVSHMEM"),

    event(JobCommError, "DeepEP", r"DeepEP \w+ (\w+ )?(forwarder timeout \(RDMA \w+\)|RDMA receiver timeout), channel: %d, RDMA: {waiting_node:d},.{0,40}? (src|source) RDMA( lane| rank)?: {source_node:d}\b").by("DeepEP"),
    // A sender waits for the other node to write back that it has room.
    event(JobCommError, "DeepEP", r"DeepEP \w+ (\w+ )?(forwarder \(RDMA check\)|RDMA sender) timeout, channel: %d, RDMA: {waiting_node:d},.{0,20}? dst RDMA( lane)?: {source_node:d}\b").by("DeepEP"),
    event(JobCommError, "DeepEP", r"DeepEP {problem=timeout for (dispatch|combine) receive}, rank {rank:d},.{0,40} src_rank {source_rank:d}").by("DeepEP"),
    event(JobCommError, "DeepEP", r"DeepEP error: {problem=timeout \(dispatch CPU\)|CPU recv timeout}").by("DeepEP"),
    event(JobCommError, "DeepEP", r"(^|[\]:] )DeepEP [\w ()-]{0,60}timeout\b").by("DeepEP").with(Fact::Problem, "a GPU kernel timed out"),
];
