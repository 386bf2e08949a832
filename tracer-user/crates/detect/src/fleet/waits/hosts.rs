//! The graph of waits by host, in a fleet's leading incident: where the stopped queues lead, and
//! whose own fault the other hosts wait on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use qptrace_trace::Peer;

use crate::Finding;
use crate::fleet::{Fleet, Node, only};

/// An address that stopped queues lead to.
pub struct AwaitedPeer<'a> {
    pub address: &'a Peer,
    /// The host that has this address, if its trace is here.
    pub host: Option<&'a str>,
    /// The hosts of the stopped queues.
    pub waiting: BTreeSet<&'a str>,
    pub queues: usize,
}

/// A node that has an error of scope `node`.
pub struct Culprit<'a> {
    pub node: &'a Node,
    pub fault: &'a Finding,
    /// The other hosts whose stopped queues lead to this node.
    pub waiting: BTreeSet<&'a str>,
}

impl Fleet {
    /// The host that had this address during the leading incident. `None` if no host had it, or
    /// several did, as they may on two subnets.
    pub fn host_of(&self, address: &Peer) -> Option<&str> {
        let runs = self.waits.runs_with(address).into_iter();
        let mut nodes: Vec<&Node> = runs.map(|run| &self.nodes[run]).collect();
        let is_of_that_time =
            |node: &&Node| self.covers_start(node) || self.episodes(node).next().is_some();
        // A LID is given anew when the subnet manager restarts, so no run of another time can claim one.
        if matches!(address, Peer::Lid(_)) || nodes.iter().any(is_of_that_time) {
            nodes.retain(is_of_that_time);
        }
        let hosts: BTreeSet<_> = nodes.iter().map(|node| node.host.as_str()).collect();
        only(hosts.into_iter())
    }

    /// Where the stopped queues lead. The peer of the most hosts comes first.
    pub fn peers(&self) -> Vec<AwaitedPeer<'_>> {
        let mut peers = BTreeMap::new();
        for node in &self.nodes {
            for (address, queues) in self
                .episodes(node)
                .flat_map(|episode| &episode.stopped_queues)
            {
                let Some(address) = address else {
                    continue;
                };
                let peer = peers.entry(address).or_insert_with(|| AwaitedPeer {
                    address,
                    host: self.host_of(address),
                    waiting: BTreeSet::new(),
                    queues: 0,
                });
                peer.waiting.insert(&node.host);
                peer.queues += queues;
            }
        }
        let mut peers: Vec<_> = peers.into_values().collect();
        peers.sort_by_cached_key(|peer| {
            (
                Reverse((peer.waiting.len(), peer.queues)),
                peer.address.to_string(),
            )
        });
        peers
    }

    pub fn queues_with_no_peer(&self) -> usize {
        let episodes = self.nodes.iter().flat_map(|node| self.episodes(node));
        episodes
            .filter_map(|episode| episode.stopped_queues.get(&None))
            .sum()
    }

    /// One for each host that is at fault. First comes the one that most others wait on, then the
    /// one with the most severe fault, then the earliest.
    pub fn culprits(&self) -> Vec<Culprit<'_>> {
        let mut waiting_on = BTreeMap::<_, BTreeSet<_>>::new();
        for peer in self.peers() {
            if let Some(host) = peer.host {
                let others = peer.waiting.into_iter().filter(|waiting| *waiting != host);
                waiting_on.entry(host).or_default().extend(others);
            }
        }
        let mut culprits = Vec::new();
        for node in &self.nodes {
            let faults = self
                .episodes(node)
                .filter_map(|episode| episode.own_fault.as_ref());
            if let Some(fault) = faults.min_by_key(|fault| Reverse(fault.gravity())) {
                let waiting = waiting_on
                    .get(node.host.as_str())
                    .cloned()
                    .unwrap_or_default();
                culprits.push(Culprit {
                    node,
                    fault,
                    waiting,
                });
            }
        }
        culprits.sort_by_key(|culprit| Reverse((culprit.waiting.len(), culprit.fault.gravity())));
        let mut named_hosts = BTreeSet::new();
        culprits.retain(|culprit| named_hosts.insert(&culprit.node.host));
        culprits
    }
}
