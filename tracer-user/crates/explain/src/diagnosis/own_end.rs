//! A job's own end comes first.
//!
//! When a rank runs out of memory, crashes or is cancelled, its peers' requests to it fail. Their
//! errors look like a network's, and each rank prints when it likes, so the order of lines proves little.

use std::collections::BTreeSet;

use super::explanation::Confidence;
use super::failures::{Addresses, canonical};
use super::names::{Names, listed};
use super::reading::{Concern, JobRole, Reading};
use super::timing::{Link, is_printed_before, link};
use crate::terms::{Ending, Fact, Kind, Layer};

/// Each end is weighed against every event, so only the first few are.
const MAX_ENDS: usize = 64;

/// Marks the errors that follow from a rank's own end as effects, which do not concern RDMA.
pub fn explain_effects(readings: &mut [&mut Reading], names: &Names, addresses: &Addresses) {
    put_fallbacks_aside(readings);
    let mut ends: Vec<_> = (0..readings.len())
        .filter_map(|index| Some((index, Ending::of(&readings[index].facts)?)))
        .collect();
    ends.sort_by_key(|(index, ending)| {
        let end = &*readings[*index];
        let line = &end.event.first;
        // Ends that say why come first. A kernel's log may hold many that have nothing to do with the job.
        let is_unclear = end.concern == Concern::Unknown;
        (
            *ending == Ending::Tcp,
            is_unclear,
            line.is_kernels,
            line.input,
            line.line,
        )
    });
    for (index, ending) in ends.into_iter().take(MAX_ENDS) {
        if readings[index].job_role == JobRole::Effect {
            continue;
        }
        let case = Case::new(readings, index, ending, names, addresses);
        if let Some(conclusion) = case.conclude() {
            conclusion.apply(readings, index);
        }
    }
}

/// A fall-back to TCP makes a job slow. If the job has failed for another reason, that is told first.
fn put_fallbacks_aside(readings: &mut [&mut Reading]) {
    let mut failures = readings
        .iter()
        .filter(|reading| reading.kind.is_job_level() && reading.is_programs());
    let has_failed = failures.clone().next().is_some();
    let has_own_end = failures.any(|failure| {
        failure.concern == Concern::Other
            && Ending::of(&failure.facts).is_some_and(|ending| ending != Ending::Tcp)
    });
    for reading in readings {
        // A node that may have no adapter at all is of no interest beside any failure.
        let is_beside_the_point = has_own_end || has_failed && reading.concern == Concern::Unknown;
        if reading.kind == Kind::SocketFallback && is_beside_the_point {
            reading.dismiss();
        }
    }
}

/// One end, and the events that may follow from it.
struct Case<'a, 'log> {
    readings: &'a [&'a mut Reading<'log>],
    end: &'a Reading<'log>,
    ending: Ending,
    /// The host of the rank that ended.
    host: Option<String>,
    /// The indexes of the events in which a rank says that it lost another.
    losses: Vec<usize>,
    /// The hosts that those events' requests went to.
    lost_hosts: BTreeSet<String>,
    names: &'a Names<'a>,
    addresses: &'a Addresses,
}

struct Conclusion {
    effects: Vec<usize>,
    /// Some of the effects are RDMA errors, and not only a library's word for having lost a rank.
    has_rdma_errors: bool,
    /// The one host that all failed requests went to, if no line names the host of the rank that ended.
    likely_host: Option<String>,
    notes: Vec<String>,
    confidence: Confidence,
}

impl<'a, 'log> Case<'a, 'log> {
    fn new(
        readings: &'a [&'a mut Reading<'log>],
        index: usize,
        ending: Ending,
        names: &'a Names,
        addresses: &'a Addresses,
    ) -> Self {
        let end = &*readings[index];
        let host = names.host_of(end).as_deref().map(canonical);
        let mut losses = Vec::new();
        let mut lost_hosts = BTreeSet::new();
        for (other, reading) in readings.iter().enumerate() {
            let can_follow = match ending {
                // A failed TCP connection ends no transfer that is under way.
                Ending::Tcp => reading.concern != Concern::Rdma,
                Ending::GpuTrap => reading.kind != Kind::JobCommError,
                _ => true,
            };
            if other == index || reading.job_role != JobRole::LostPeer || !can_follow {
                continue;
            }
            let peers = addresses.peers(&reading.facts);
            let belongs = match link(end, reading) {
                Link::Close => true,
                Link::Unknown => {
                    !end.event.first.is_kernels
                        && peers.iter().any(|peer| Some(peer) == host.as_ref())
                }
                Link::Apart => false,
            };
            if belongs {
                losses.push(other);
                lost_hosts.extend(peers);
            }
        }
        Self {
            readings,
            end,
            ending,
            host,
            losses,
            lost_hosts,
            names,
            addresses,
        }
    }

    fn losses(&self) -> impl Iterator<Item = &Reading<'log>> {
        self.losses.iter().map(|index| &*self.readings[*index])
    }

    fn earlier_losses(&self) -> impl Iterator<Item = &Reading<'log>> {
        self.losses()
            .filter(|loss| is_printed_before(loss, self.end))
    }

    fn losses_lead_to_its_host(&self) -> bool {
        self.host
            .as_ref()
            .is_some_and(|host| self.lost_hosts.contains(host))
    }

    /// `None` if the end accounts for nothing.
    fn conclude(&self) -> Option<Conclusion> {
        let effects = [self.losses.clone(), self.other_ends()].concat();
        if effects.is_empty()
            || self.may_be_the_effect()
            || self.losses_lead_elsewhere()
            || self.has_rdma_fault_beside_it()
        {
            return None;
        }
        let is_out_of_order = self
            .earlier_losses()
            .any(|loss| loss.concern == Concern::Rdma);
        let is_in_doubt = self.end.concern == Concern::Unknown && !self.ending.is_schedulers()
            || is_out_of_order && !self.losses_lead_to_its_host();
        Some(Conclusion {
            effects,
            has_rdma_errors: self.losses().any(|loss| loss.concern == Concern::Rdma),
            likely_host: self.likely_host(),
            notes: self.notes(is_out_of_order),
            confidence: if is_in_doubt {
                Confidence::Possible
            } else {
                Confidence::Likely
            },
        })
    }

    /// The launcher kills the other ranks, and some crash on their way out.
    fn other_ends(&self) -> Vec<usize> {
        let follows = |other: &Reading| match Ending::of(&other.facts) {
            // A launcher may report that a process was killed before it reports why.
            Some(Ending::Killed) if !self.ending.may_be_an_effect() => true,
            Some(ending) if ending.may_be_an_effect() || ending == Ending::TimeLimit => {
                is_printed_before(self.end, other)
            }
            _ => false,
        };
        let is_effect = |index: &usize| {
            let other = &*self.readings[*index];
            other.job_role == JobRole::None
                && follows(other)
                && link(self.end, other) == Link::Close
        };
        (0..self.readings.len()).filter(is_effect).collect()
    }

    fn likely_host(&self) -> Option<String> {
        if self.host.is_some()
            || self.ending.is_schedulers()
            || self.ending == Ending::Tcp
            || self.lost_hosts.len() > 1
        {
            return None;
        }
        self.lost_hosts.first().cloned()
    }

    /// Whether the log shows that communication had failed before the rank ended.
    fn may_be_the_effect(&self) -> bool {
        let mut earlier = self.earlier_losses();
        match self.ending {
            Ending::Killed => earlier.next().is_some(),
            Ending::UnknownException if !self.losses_lead_to_its_host() => earlier.next().is_some(),
            // A job that has timed out in a collective was hung before the scheduler came.
            Ending::TimeLimit | Ending::Preemption => {
                earlier.any(|loss| loss.facts.has(Fact::RanMs))
            }
            // A library first says that it failed, and then how. Only a lost peer is an earlier failure.
            Ending::Tcp => earlier.any(|loss| {
                loss.facts.has_any(&[Fact::Peer, Fact::RanMs]) && self.may_be_same_rank(loss)
            }),
            ending if ending.may_be_an_effect() => earlier.any(|loss| self.may_be_same_rank(loss)),
            _ => false,
        }
    }

    fn may_be_same_rank(&self, loss: &Reading) -> bool {
        match self.end.facts.get(Fact::Rank) {
            Some(rank) if loss.facts.has(Fact::Rank) => {
                loss.facts.all(Fact::Rank).any(|other| other == rank)
            }
            None if self.host.is_none() => true,
            _ => self.names.host_of(loss) == self.names.host_of(self.end),
        }
    }

    /// Whether every failed request went to a host that is known to be another than the rank's.
    fn losses_lead_elsewhere(&self) -> bool {
        !self.ending.is_schedulers()
            && self.host.is_some()
            && !self.lost_hosts.is_empty()
            && !self.losses_lead_to_its_host()
            && self
                .lost_hosts
                .iter()
                .all(|host| self.addresses.is_known_host(host))
    }

    /// Whether RDMA failed at the same time in a way that no peer's end brings about.
    fn has_rdma_fault_beside_it(&self) -> bool {
        self.readings.iter().any(|reading| {
            reading.concern == Concern::Rdma
                && reading.job_role != JobRole::LostPeer
                && reading.layer != Layer::Minor
                && link(self.end, reading) == Link::Close
        })
    }

    fn notes(&self, is_out_of_order: bool) -> Vec<String> {
        if self.losses.is_empty() || self.ending == Ending::Tcp {
            return Vec::new();
        }
        let hosts: BTreeSet<_> = self
            .losses()
            .filter_map(|loss| self.names.host_of(loss))
            .collect();
        let mut note =
            "When a rank ends, its peers' requests to it fail. That is what the other errors are"
                .to_owned();
        if !hosts.is_empty() {
            note += &format!(", on {}", listed(&hosts));
        }
        note.push('.');
        if !self.lost_hosts.is_empty() {
            note += &format!(" Their requests went to {}.", listed(&self.lost_hosts));
        }
        let mut notes = vec![note];
        if is_out_of_order {
            notes.push("Some RDMA errors were printed before this line, as ranks print in any order. If they came minutes earlier, they are the cause instead.".to_owned());
        }
        notes
    }
}

impl Conclusion {
    fn apply(self, readings: &mut [&mut Reading], end: usize) {
        for index in self.effects {
            readings[index].make_effect("This follows from the job's own end.");
        }
        let end = &mut *readings[end];
        end.job_role = JobRole::Origin;
        end.layer = end.kind.layer();
        // An end with no reason may be that of a hung job, unless the peers were still sending to it.
        if end.concern == Concern::Other || self.has_rdma_errors {
            end.rule_out_rdma(self.confidence);
        }
        if let Some(host) = self.likely_host {
            end.headline += &format!(". It probably ran on {host}");
        }
        if self.has_rdma_errors {
            end.say_more(". The RDMA errors are its effect");
        }
        end.notes.splice(..0, self.notes);
    }
}
