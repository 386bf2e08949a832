//! Many nodes' runs on one clock: which stopped first, and what their stalled queues share.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::detect::{Finding, Outcome, Verdict};
use crate::render::prose;
use crate::session::replay::Replayed;
use crate::trace::reader::Ending;

/// All that is kept of one run.
#[derive(Clone, Debug, Default)]
pub struct Node {
    pub host: String,
    /// Its first pass, and its last.
    pub started: Timestamp,
    pub ended: Timestamp,
    /// An onset is known no better than this.
    pub interval: Duration,
    pub broke_off: bool,
    pub is_complete: bool,
    pub findings: usize,
    pub first: Option<Onset>,
    /// How many queues stopped or failed, by peer.
    pub stopped_queues: BTreeMap<Option<String>, usize>,
}

#[derive(Clone, Debug)]
pub struct Onset {
    pub since: Timestamp,
    /// It was already so at the first look.
    pub is_lower_bound: bool,
    pub verdict: Verdict,
    pub outcome: Outcome,
    pub headline: String,
}

/// The finding that began first. Of those that began together, one that no other explains.
pub fn earliest<'a>(findings: impl Iterator<Item = &'a Finding>) -> Option<&'a Finding> {
    findings.min_by_key(|finding| (finding.since, finding.parent.is_some()))
}

impl Node {
    pub fn of(run: &Replayed) -> Self {
        let (detector, header) = (&run.detector, run.detector.header());
        let queues = detector
            .findings()
            .filter_map(|finding| Some((finding.queue?, &finding.peer)));
        let mut stopped_queues = BTreeMap::new();
        for peer in queues.collect::<BTreeMap<_, _>>().into_values() {
            *stopped_queues.entry(peer.clone()).or_default() += 1;
        }
        Self {
            host: header.host.clone(),
            started: header.wall_time(detector.first_pass()),
            ended: header.wall_time(detector.now()),
            interval: header.settings.interval(),
            broke_off: run.ending == Ending::Unclean,
            is_complete: run.is_whole && detector.summary().is_complete(),
            findings: detector.findings().count(),
            first: earliest(detector.findings()).map(|finding| Onset {
                since: header.wall_time(finding.since),
                is_lower_bound: finding.age_is_lower_bound,
                verdict: finding.verdict,
                outcome: finding.outcome,
                headline: prose::headline(finding),
            }),
            stopped_queues,
        }
    }

    /// Those that stopped come first, in order; then those that may have.
    pub fn rank(&self) -> (Timestamp, bool, bool, String, Timestamp) {
        let since = self
            .first
            .as_ref()
            .map_or(Timestamp::MAX, |onset| onset.since);
        (
            since,
            !self.broke_off,
            self.is_complete,
            self.host.clone(),
            self.started,
        )
    }
}

/// In order of [`Node::rank`].
pub struct Fleet(Vec<Node>);

/// Why another node may have stopped before the one that is seen to stop first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Doubt {
    TooClose,
    AlreadyStopped,
    BrokeOff,
    NotCovered,
    Unobserved,
}

pub struct Peer<'a> {
    pub address: &'a str,
    pub hosts: BTreeSet<&'a str>,
    pub queues: usize,
}

impl Fleet {
    pub fn new(mut nodes: Vec<Node>) -> Self {
        nodes.sort_by_cached_key(Node::rank);
        Self(nodes)
    }

    pub fn nodes(&self) -> &[Node] {
        &self.0
    }

    /// The runs with a finding, the earliest first.
    pub fn stopped(&self) -> impl Iterator<Item = (&Node, &Onset)> {
        self.0
            .iter()
            .filter_map(|node| Some((node, node.first.as_ref()?)))
    }

    pub fn doubts(&self) -> BTreeMap<Doubt, BTreeSet<&str>> {
        let mut doubts = BTreeMap::<_, BTreeSet<_>>::new();
        let Some((first, onset)) = self.stopped().next() else {
            return doubts;
        };
        let covers = |node: &&Node| (node.started..=node.ended).contains(&onset.since);
        let covered: BTreeSet<_> = self
            .0
            .iter()
            .filter(covers)
            .map(|node| &node.host)
            .collect();
        for node in self.0.iter().filter(|node| node.host != first.host) {
            let is_uncovered = !covered.contains(&node.host);
            let doubt = match &node.first {
                Some(other) if other.is_lower_bound => Doubt::AlreadyStopped,
                Some(other)
                    if gap(onset.since, other.since) <= node.interval.max(first.interval) =>
                {
                    Doubt::TooClose
                }
                _ if is_uncovered && node.broke_off && node.ended < onset.since => Doubt::BrokeOff,
                _ if is_uncovered => Doubt::NotCovered,
                _ if !node.is_complete => Doubt::Unobserved,
                _ => continue,
            };
            doubts.entry(doubt).or_default().insert(node.host.as_str());
        }
        doubts
    }

    /// Where the stopped queues lead, the peer of the most nodes first.
    pub fn peers(&self) -> Vec<Peer<'_>> {
        let mut peers = BTreeMap::new();
        for node in &self.0 {
            for (address, queues) in &node.stopped_queues {
                let Some(address) = address else { continue };
                let peer = peers.entry(address).or_insert_with(|| Peer {
                    address,
                    hosts: BTreeSet::new(),
                    queues: 0,
                });
                peer.hosts.insert(&node.host);
                peer.queues += queues;
            }
        }
        let mut peers: Vec<_> = peers.into_values().collect();
        peers.sort_by_key(|peer| std::cmp::Reverse((peer.hosts.len(), peer.queues)));
        peers
    }

    pub fn queues_with_no_peer(&self) -> usize {
        self.0
            .iter()
            .filter_map(|node| node.stopped_queues.get(&None))
            .sum()
    }
}

pub fn gap(earlier: Timestamp, later: Timestamp) -> Duration {
    later.duration_since(earlier).unsigned_abs()
}
