//! Finds the host or the link that many hosts' errors have in common.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::explanation::{AdapterRole, Confidence, InCommon, Shared, Step};
use super::failures::{Failure, canonical};
use super::incident::Incident;
use super::names::listed;
use crate::events::QUIET_S;

/// `incidents` begins with the gravest. Those far from it in time have no say.
pub fn find(incidents: &[Incident]) -> Option<InCommon> {
    let gravest = incidents.first()?;
    let near = incidents
        .iter()
        .filter(|incident| is_near(incident, gravest));
    let graph = Graph::new(near);
    let mut found = if graph.partners.is_empty() {
        graph.without_peers()?
    } else {
        graph.with_peers()
    };
    graph.name_the_adapter(&mut found);
    Some(found)
}

/// For one host's log: finds the peer toward which several of the host's adapters all fail.
pub fn find_peer(incidents: &[Incident]) -> Option<InCommon> {
    let gravest = incidents.first()?;
    let failures = &gravest.failures;
    let peers = failures
        .iter()
        .map(|failure| Some(failure.to.as_ref()?.host.clone()));
    let peer = the_only(peers)?;
    let devices: BTreeSet<_> = failures
        .iter()
        .filter_map(|failure| failure.device.clone())
        .collect();
    if devices.len() < 2 || gravest.has_local_fault {
        return None;
    }
    Some(InCommon {
        shared: Shared::Host,
        summary: format!(
            "The errors on {} adapters ({}) have {peer} in common: all were sending to it.",
            devices.len(),
            listed(&devices)
        ),
        ends: vec![peer],
        device: None,
        hosts: 1,
        confidence: Confidence::Possible,
    })
}

/// Whether two incidents may have happened together. Without wall times, they may.
fn is_near(one: &Incident, other: &Incident) -> bool {
    match (one.wall_span, other.wall_span) {
        (Some(one), Some(other)) => {
            one.start <= other.end + QUIET_S && one.end >= other.start - QUIET_S
        }
        _ => true,
    }
}

/// Which hosts have errors between them.
#[derive(Default)]
struct Graph<'a> {
    failures: Vec<&'a Failure>,
    /// The hosts whose own adapter or link is at fault.
    faulty: BTreeSet<String>,
    /// The hosts that report an error, as against those that are only named in one.
    reporters: BTreeSet<String>,
    /// For each end of a failed request, the other ends.
    partners: BTreeMap<&'a str, BTreeSet<&'a str>>,
}

/// An end of failed requests, and how many others it has errors with.
#[derive(Clone, Copy, Default)]
struct End<'a> {
    name: &'a str,
    partners: usize,
}

impl<'a> Graph<'a> {
    fn new(incidents: impl Iterator<Item = &'a Incident>) -> Self {
        let mut graph = Self::default();
        for incident in incidents {
            if incident.has_local_fault
                && let Some(host) = &incident.host
            {
                graph.faulty.insert(canonical(host));
                graph.reporters.insert(canonical(host));
            }
            for failure in &incident.failures {
                let Some(from) = &failure.from else {
                    continue;
                };
                graph.failures.push(failure);
                graph.reporters.insert(from.clone());
                if let Some(to) = &failure.to {
                    graph.partners.entry(from).or_default().insert(&to.host);
                    graph.partners.entry(&to.host).or_default().insert(from);
                }
            }
        }
        graph
    }

    fn count_pairs(&self) -> usize {
        let each_pair_once = self
            .partners
            .iter()
            .flat_map(|(end, others)| others.range(..=*end));
        each_pair_once.count()
    }

    /// The ends with most partners come first. Among equals, a faulty end and then a silent one does.
    fn ranked_ends(&self) -> Vec<End<'a>> {
        let mut ends = Vec::new();
        for (name, others) in &self.partners {
            let partners = others.len();
            ends.push(End { name, partners });
        }
        ends.sort_by_key(|end| {
            let is_faulty = self.faulty.contains(end.name);
            (
                Reverse(end.partners),
                !is_faulty,
                self.reporters.contains(end.name),
            )
        });
        ends
    }

    fn result(
        &self,
        shared: Shared,
        ends: &[&str],
        confidence: Confidence,
        summary: String,
    ) -> InCommon {
        InCommon {
            shared,
            ends: ends.iter().map(|end| (*end).to_owned()).collect(),
            device: None,
            hosts: self.reporters.len(),
            confidence,
            summary,
        }
    }

    fn nothing_shared(&self, summary: String) -> InCommon {
        self.result(Shared::None, &[], Confidence::Undecided, summary)
    }

    /// For errors of which none names its peer.
    fn without_peers(&self) -> Option<InCommon> {
        let hosts = self.reporters.len();
        if hosts < 2 {
            return None;
        }
        let faulty: Vec<_> = self.faulty.iter().map(String::as_str).collect();
        Some(match faulty[..] {
            [] => self.nothing_shared(format!(
                "{hosts} hosts have errors that name no peer, so the log shows nothing that they have in common."
            )),
            [host] => {
                let summary = format!(
                    "Of {hosts} hosts with errors, only {host} shows a fault of its own adapter or link; the others do not name their peers."
                );
                self.result(Shared::Host, &[host], Confidence::Possible, summary)
            }
            _ => self.nothing_shared(format!(
                "{} hosts each show a fault of their own adapter or link. No one host accounts for that.",
                faulty.len()
            )),
        })
    }

    fn with_peers(&self) -> InCommon {
        let pairs = self.count_pairs();
        let mut ranked = self.ranked_ends().into_iter();
        let top = ranked.next().unwrap_or_default();
        let second = ranked.next().unwrap_or_default();
        if pairs == 1 && second.partners > 0 && !self.faulty.contains(top.name) {
            self.one_link(second.name, top.name)
        } else if top.partners == pairs {
            self.host_in_every_pair(top)
        } else if self.may_be_one_host(top, second, pairs) {
            self.host_and_address(top.name, second.name)
        } else if top.partners > 2
            && top.partners >= 2 * second.partners
            && 2 * top.partners > pairs
        {
            let summary = format!(
                "Of {pairs} pairs of hosts with errors between them, {} have {} in common.",
                top.partners, top.name
            );
            self.result(Shared::Host, &[top.name], Confidence::Possible, summary)
        } else {
            self.nothing_shared(format!(
                "The errors lie between {pairs} pairs of hosts, with no host or link in common."
            ))
        }
    }

    fn one_link(&self, one: &str, other: &str) -> InCommon {
        let summary = format!(
            "The errors that name a peer are all between {one} and {other}; either end, or the path, may be at fault."
        );
        self.result(Shared::Link, &[one, other], Confidence::Possible, summary)
    }

    fn host_in_every_pair(&self, host: End) -> InCommon {
        let confidence = if host.partners > 2 || self.faulty.contains(host.name) {
            Confidence::Likely
        } else {
            Confidence::Possible
        };
        let others = if host.partners == 1 {
            "other"
        } else {
            "others"
        };
        let summary = format!(
            "The errors that name a peer have {} in common: all are between it and {} {others}.",
            host.name, host.partners
        );
        self.result(Shared::Host, &[host.name], confidence, summary)
    }

    /// A host that never gives its own address is at one end by name, and at the other by address.
    fn may_be_one_host(&self, top: End, second: End, pairs: usize) -> bool {
        top.partners + second.partners == pairs
            && second.partners > 1
            && !self.partners[top.name].contains(second.name)
            && self.reporters.contains(top.name) != self.reporters.contains(second.name)
    }

    fn host_and_address(&self, one: &str, other: &str) -> InCommon {
        let mut ends = [one, other];
        ends.sort_by_key(|end| !self.reporters.contains(*end));
        let [host, address] = ends;
        let summary = format!(
            "The errors that name a peer all come from {host} or lead to {address}. The log does not show whether those are one host."
        );
        self.result(Shared::Host, &ends, Confidence::Possible, summary)
    }

    /// Adds the adapter that the errors share, if they share one.
    fn name_the_adapter(&self, found: &mut InCommon) {
        let host = found.ends.first();
        let reported = self
            .failures
            .iter()
            .filter(|failure| host.is_none_or(|host| failure.from.as_ref() == Some(host)));
        found.device = the_only(reported.map(|failure| failure.device.clone()));
        let far_ends = self
            .failures
            .iter()
            .filter_map(|failure| failure.to.as_ref());
        let toward_host = far_ends.filter(|end| Some(&end.host) == host);
        let gid = the_only(toward_host.map(|end| end.gid.clone()));
        found.summary += &match (host, &found.device, gid) {
            (None, Some(device), _) => format!(" All are on adapters named {device}."),
            (Some(host), Some(device), _) => format!(" Those of {host} are all on its {device}."),
            (_, None, Some(gid)) if found.shared == Shared::Host && !found.ends.contains(&gid) => {
                format!(" All lead to its adapter at {gid}.")
            }
            _ => String::new(),
        };
    }
}

/// The value that all items have, if they all have the same.
fn the_only(mut values: impl Iterator<Item = Option<String>>) -> Option<String> {
    let first = values.next()?;
    if values.all(|value| value == first) {
        first
    } else {
        None
    }
}

/// Makes the first incident tell what the hosts share, and clears the hosts whose requests only led there.
pub fn lead_with(in_common: &InCommon, incidents: &mut [Incident]) {
    let is_on_shared_host = |incident: &Incident| {
        let host = incident.host.as_deref().map(canonical);
        in_common.shared == Shared::Host && host.is_some_and(|host| in_common.ends.contains(&host))
    };
    if let Some(shared) = incidents.iter().position(is_on_shared_host) {
        if incidents[shared].gravity == incidents[0].gravity {
            incidents[..=shared].rotate_right(1);
        } else {
            let summary = &incidents[shared].diagnosis.summary;
            let note = format!("The lines of {} itself: {summary}", in_common.ends[0]);
            incidents[0].diagnosis.notes.insert(0, note);
        }
    }
    if in_common.shared == Shared::Host && in_common.confidence == Confidence::Likely {
        for incident in incidents.iter_mut() {
            let only_lost_its_peer = !is_on_shared_host(incident)
                && !incident.has_local_fault
                && !incident.failures.is_empty();
            if only_lost_its_peer && incident.diagnosis.adapter_role == AdapterRole::Unknown {
                incident.diagnosis.adapter_role = AdapterRole::Victim;
            }
        }
    }
    let Incident {
        diagnosis, host, ..
    } = &mut incidents[0];
    let place = host
        .as_ref()
        .map(|host| format!("On {host}: "))
        .unwrap_or_default();
    diagnosis.summary = format!("{} {place}{}", in_common.summary, diagnosis.summary);
    diagnosis.next_steps.insert(0, first_step(in_common));
}

fn first_step(in_common: &InCommon) -> Step {
    let ends = in_common.ends.join(" and ");
    match in_common.shared {
        Shared::Host => Step::read_only(format!(
            "On {ends}, see whether the process died first, and what the kernel says: dmesg | qptrace explain"
        )),
        Shared::Link => Step::read_only(format!(
            "On {ends}, see what the kernel says: dmesg | qptrace explain"
        )),
        Shared::None => Step::read_only(
            "Look at what these hosts share: a switch, the subnet manager, flow control, a recent change.",
        ),
    }
}
