//! What the sampler hands to the screen.

use crate::detect::{Detector, Finding, QueueStatus};
use crate::render::text;
use crate::trace::{BootTime, Counts, Header, QueueId, QueueInfo, Ring};

/// Beyond this many, the least grave findings are not shown.
const FINDINGS: usize = 4096;

pub struct Snapshot {
    pub header: Header,
    pub now: BootTime,
    /// By device, then by number.
    pub queues: Vec<QueueView>,
    /// Those that go on, then those that have ended; each the gravest first, then the latest.
    pub findings: Vec<Finding>,
    pub finding_count: u64,
    /// What cannot be seen, in words.
    pub unobserved: Vec<String>,
}

pub struct QueueView {
    pub id: QueueId,
    pub info: QueueInfo,
    pub status: QueueStatus,
    pub ring: Option<Ring>,
    pub resets: u32,
    pub counts: Counts,
    pub last_completion: Option<BootTime>,
    pub why_unobserved: Option<String>,
}

impl Snapshot {
    pub fn of(detector: &Detector) -> Self {
        let (summary, now) = (detector.summary(), detector.now());
        let shown = summary
            .queues
            .iter()
            .filter(|(queue, _)| !queue.is_closed || queue.has_had_finding);
        let queues = shown.map(|&(queue, status)| QueueView {
            id: queue.id,
            info: QueueInfo::clone(&queue.info),
            status,
            ring: queue.sample.ring,
            resets: queue.sample.resets,
            counts: queue.sample.counts.clone(),
            last_completion: queue.last_completion,
            why_unobserved: queue.why_unobserved(now).map(str::to_owned),
        });
        let mut findings = summary.findings.clone();
        findings.sort_by_key(|finding| {
            std::cmp::Reverse((finding.ended.is_none(), finding.gravity(), finding.ended))
        });
        Self {
            header: summary.header.clone(),
            now,
            queues: queues.collect(),
            findings: findings.into_iter().take(FINDINGS).cloned().collect(),
            finding_count: summary.finding_count(),
            unobserved: text::unobserved(&summary),
        }
    }
}
