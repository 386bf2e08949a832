//! The two ends of each request that failed, with addresses turned into hosts' names.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::names::Names;
use super::reading::{Concern, Reading};
use crate::events::{Boot, FoldedEvent};
use crate::terms::{Fact, Facts};

/// A request from one host to another that failed.
pub struct Failure {
    /// `None` if nothing names the host that printed the message.
    pub from: Option<String>,
    pub device: Option<String>,
    /// `None` if the message names no peer.
    pub to: Option<FarEnd>,
}

pub struct FarEnd {
    pub host: String,
    /// The peer's adapter, as its host may have several.
    pub gid: Option<String>,
}

/// One spelling for a host's name or address.
pub fn canonical(name: &str) -> String {
    let name = name.split('@').next().unwrap_or(name);
    if let Ok(address) = name.parse::<IpAddr>() {
        return address.to_canonical().to_string();
    }
    // A file stands in for a host with no name, and keeps its whole path.
    let is_host_name = name.contains(char::is_alphabetic) && !name.contains('/');
    if is_host_name {
        name.split('.').next().unwrap_or(name).to_owned()
    } else {
        name.to_owned()
    }
}

/// The host of each address that a host has given as its own.
#[derive(Default)]
pub struct Addresses {
    host_by_address: BTreeMap<String, String>,
    hosts: BTreeSet<String>,
}

impl Addresses {
    pub fn new(boots: &[Boot], events: &[FoldedEvent], names: &Names) -> Self {
        let mut addresses = Self::default();
        for boot in boots {
            for address in boot.general.texts(Fact::Address) {
                addresses.learn(address, names.host(boot));
            }
        }
        for event in events {
            if let Some(gid) = event.facts.text(Fact::LocalGid) {
                addresses.learn(gid, names.host(&boots[event.first.boot]));
            }
        }
        addresses
    }

    fn learn(&mut self, address: &str, host: Option<String>) {
        let Some(host) = host.as_deref().map(canonical) else {
            return;
        };
        self.hosts.insert(host.clone());
        let known = self
            .host_by_address
            .entry(canonical(address))
            .or_insert(host.clone());
        // Containers' addresses repeat from host to host. Such an address stands only for itself.
        if *known != host {
            *known = canonical(address);
        }
    }

    fn host(&self, address: &str) -> Option<String> {
        self.host_by_address.get(&canonical(address)).cloned()
    }

    fn host_or_address(&self, address: &str) -> String {
        self.host(address).unwrap_or_else(|| canonical(address))
    }

    /// Whether this is a host that has given its address, as against an address of an unknown host.
    pub fn is_known_host(&self, name: &str) -> bool {
        self.hosts.contains(name)
    }

    /// The hosts, or else the addresses, that an event's requests went to.
    pub fn peers(&self, facts: &Facts) -> Vec<String> {
        self.far_ends(facts)
            .into_iter()
            .map(|end| end.host)
            .collect()
    }

    /// The failed requests that an event of `host` reports: one for each peer.
    pub fn failures(&self, host: Option<&str>, reading: &Reading) -> Vec<Failure> {
        if !reading.waits_on_peer || reading.concern == Concern::Other {
            return Vec::new();
        }
        let facts = &reading.facts;
        let from = host
            .map(canonical)
            .or_else(|| Some(self.host_or_address(facts.text(Fact::LocalGid)?)));
        let failure = |to| Failure {
            from: from.clone(),
            device: facts.text(Fact::Ibdev).map(str::to_owned),
            to,
        };
        let ends = self.far_ends(facts);
        if ends.is_empty() {
            return vec![failure(None)];
        }
        ends.into_iter().map(Some).map(failure).collect()
    }

    fn far_ends(&self, facts: &Facts) -> Vec<FarEnd> {
        let peers: Vec<_> = facts.texts(Fact::Peer).collect();
        let mut gids: Vec<_> = facts.texts(Fact::RemoteGid).collect();
        if peers.is_empty() {
            let by_gid = gids.iter().map(|gid| FarEnd {
                host: self.host_or_address(gid),
                gid: Some(canonical(gid)),
            });
            let by_lid = facts.all(Fact::RemoteLid).map(|lid| FarEnd {
                host: format!("LID {lid}"),
                gid: None,
            });
            return by_gid.chain(by_lid).collect();
        }
        // Only lists of the same length show which GID is which peer's.
        if gids.len() != peers.len() {
            gids.clear();
        }
        let far_end = |(index, peer): (usize, &str)| {
            let gid = gids.get(index).copied();
            let host = self.host(peer).or_else(|| self.host(gid?));
            FarEnd {
                host: host.unwrap_or_else(|| canonical(peer)),
                gid: gid.map(canonical),
            }
        };
        peers.iter().copied().enumerate().map(far_end).collect()
    }
}
