//! Which consumers can be trusted to poll a CQ when its event comes.

use qptrace_trace::QueueInfo;

/// True for the consumers with completion handlers of their own whose sources show that they empty
/// a CQ before they wait for its next event. BeeGFS does not, and nothing is assumed of any other.
#[inline]
pub fn polls_at_each_event(queue: &QueueInfo) -> bool {
    let owner = queue.owner.as_deref();
    queue.netdev.is_some() || matches!(owner, Some("ib_ipoib" | "ko2iblnd" | "rds_rdma" | "smc"))
}
