//! Finds what came first in an incident, and what followed from it.

use super::explanation::Relation;
use super::reading::{Concern, JobRole, Reading};
use crate::terms::Layer;

/// A failed connection or a platform error further back than this did not start the rest.
const CAUSAL_WINDOW_S: f64 = 120.0;
/// CPUs and interrupts print a little out of order.
pub const SLACK_S: f64 = 1.0;
const SLACK_LINES: u64 = 4;
/// One queue's error leads to the whole adapter's within this time, if it does at all.
const ESCALATION_S: f64 = 30.0;

/// How the events of one incident hang together. Every index is into those events.
pub struct Chain {
    pub concern: Concern,
    /// The event that the incident is named after.
    pub main: usize,
    /// An event outside RDMA that accounts for the main one.
    pub outside_cause: Option<usize>,
    /// A later event that is graver than the main one, or that shows the peer's answer.
    pub sequel: Option<usize>,
    pub relations: Vec<Relation>,
}

impl Chain {
    /// # Panics
    /// If there is no event.
    pub fn of(events: &[Reading]) -> Self {
        let concern = concern_of(events);
        let main = main_event(events, concern);
        let mut outside_cause = None;
        if concern == Concern::Rdma {
            outside_cause = events
                .iter()
                .position(|cause| accounts_for(cause, &events[main]));
        }
        let first = outside_cause.unwrap_or(main);
        let mut relations: Vec<_> = events
            .iter()
            .map(|reading| relation(reading, &events[first], concern))
            .collect();
        relations[first] = Relation::First;
        Self {
            concern,
            main,
            outside_cause,
            sequel: sequel(events, &relations, &events[main]),
            relations,
        }
    }

    /// The event that the others follow from.
    pub fn first(&self) -> usize {
        self.outside_cause.unwrap_or(self.main)
    }

    /// The events that stand in this relation to the first.
    pub fn related<'a, 'log>(
        &'a self,
        events: &'a [Reading<'log>],
        wanted: Relation,
    ) -> impl Iterator<Item = &'a Reading<'log>> {
        let pairs = events.iter().zip(&self.relations);
        pairs.filter_map(move |(reading, relation)| (*relation == wanted).then_some(reading))
    }
}

/// How bad an event is. More is worse.
pub fn weight(reading: &Reading) -> u8 {
    match reading.layer {
        _ if reading.job_role == JobRole::Effect => 0,
        _ if reading.job_role == JobRole::Origin => 5,
        Layer::Crash => 6,
        Layer::Adapter => 5,
        Layer::Platform | Layer::Environment | Layer::Link | Layer::Transmit => 4,
        Layer::Queue | Layer::CpuStall => 3,
        Layer::Connection | Layer::Consumer | Layer::Aftermath => 2,
        Layer::Minor => 1,
    }
}

/// Whether the event is about the adapter and its queues, and not about what uses them.
fn is_below_consumers(reading: &Reading) -> bool {
    reading.layer.hits_whole_adapter() || reading.layer == Layer::Queue
}

fn printed_before(earlier: &Reading, later: &Reading) -> bool {
    let earlier_line = &earlier.event.first;
    let later_line = &later.event.first;
    if earlier_line.moment.is_measured {
        earlier_line.moment.at <= later_line.moment.at + SLACK_S
    } else if earlier.layer == Layer::Platform {
        // The read that fails is what makes the platform look, so the driver may speak first.
        earlier_line.line < later_line.line + SLACK_LINES
    } else {
        earlier_line.line < later_line.line
    }
}

/// The time from the last line of one event to the onset of another.
fn gap_s(earlier: &Reading, later: &Reading) -> f64 {
    later.event.onset - earlier.event.last_at
}

/// Whether the incident concerns RDMA. What is unclear stays so, unless another failure explains it.
fn concern_of(events: &[Reading]) -> Concern {
    if events
        .iter()
        .any(|reading| reading.concern == Concern::Rdma)
    {
        return Concern::Rdma;
    }
    let is_unclear =
        |reading: &Reading| reading.concern == Concern::Unknown && reading.layer != Layer::Minor;
    let Some(unclear) = events.iter().position(is_unclear) else {
        return Concern::Other;
    };
    let explains = |(index, reading): (usize, &Reading)| {
        let can_explain = match reading.layer {
            Layer::Aftermath | Layer::Minor => false,
            // A consumer or a link that fails later may be failing for the same unseen reason.
            Layer::Consumer | Layer::Link => index < unclear,
            _ => true,
        };
        reading.concern == Concern::Other && can_explain
    };
    if events.iter().enumerate().any(explains) {
        Concern::Other
    } else {
        Concern::Unknown
    }
}

/// The earliest event that has the incident's concern, unless it depends on a later event.
fn main_event(events: &[Reading], concern: Concern) -> usize {
    let candidates: Vec<_> = (0..events.len())
        .filter(|index| events[*index].concern == concern && !events[*index].is_secondary)
        .collect();
    let first_that = |test: &dyn Fn(&Reading) -> bool| {
        candidates
            .iter()
            .copied()
            .find(|index| test(&events[*index]))
    };
    let Some(earliest) = first_that(&|reading| reading.layer != Layer::Minor) else {
        return candidates.first().copied().unwrap_or(0);
    };
    let Some(origin) = first_that(&is_below_consumers) else {
        return earliest;
    };
    let is_graver_for_adapter = |reading: &Reading| {
        reading.layer.hits_whole_adapter() && weight(reading) > weight(&events[origin])
    };
    if matches!(events[origin].layer, Layer::Queue | Layer::Link)
        && let Some(adapter) = first_that(&is_graver_for_adapter)
    {
        // A small error comes before the adapter's failure only if it was recent enough to lead to it.
        let leads_to_adapter = |reading: &Reading| {
            is_below_consumers(reading) && gap_s(reading, &events[adapter]) <= ESCALATION_S
        };
        let start = first_that(&leads_to_adapter).map_or(adapter, |start| start.min(adapter));
        if start != origin {
            return start;
        }
    }
    match events[earliest].layer {
        // Consumers have short timeouts and drivers long ones, so victims often speak first.
        Layer::Consumer | Layer::Aftermath => origin,
        Layer::Connection if gap_s(&events[earliest], &events[origin]) > CAUSAL_WINDOW_S => origin,
        _ => earliest,
    }
}

/// Whether `cause` lies outside RDMA, and would have brought `effect` about.
fn accounts_for(cause: &Reading, effect: &Reading) -> bool {
    if gap_s(cause, effect) > CAUSAL_WINDOW_S {
        return false;
    }
    let is_timeout = matches!(
        effect.layer,
        Layer::Transmit | Layer::Consumer | Layer::Aftermath
    );
    match cause.layer {
        Layer::Platform => {
            cause.concern != Concern::Other
                && is_below_consumers(effect)
                && effect.layer != Layer::Platform
                && printed_before(cause, effect)
        }
        // A stuck CPU serves no interrupts. The CPU has to have been stuck before the queue was.
        Layer::CpuStall => {
            let began_first = if cause.event.first.moment.is_measured {
                cause.event.onset <= effect.event.onset + SLACK_S
            } else {
                printed_before(cause, effect)
            };
            cause.concern != Concern::Rdma && is_timeout && began_first
        }
        Layer::Crash => {
            cause.concern == Concern::Other
                && (is_timeout || effect.layer == Layer::Crash)
                && printed_before(cause, effect)
        }
        _ => false,
    }
}

fn relation(reading: &Reading, first: &Reading, concern: Concern) -> Relation {
    let is_later = reading.event.onset >= first.event.onset
        || first.event.first.moment.is_measured && printed_before(first, reading);
    let first_is_outside = concern == Concern::Rdma && first.concern != Concern::Rdma;
    let may_be_victim =
        reading.concern != Concern::Other && (is_below_consumers(first) || first_is_outside);
    let shares_concern = reading.concern == concern || reading.concern == Concern::Unknown;
    match reading.layer {
        Layer::Minor => Relation::Nearby,
        _ if reading.job_role == JobRole::Effect => Relation::Followed,
        Layer::Consumer if may_be_victim => Relation::Victim,
        Layer::Aftermath | Layer::Crash if is_later => Relation::Followed,
        _ if is_later && shares_concern => Relation::Followed,
        _ => Relation::Nearby,
    }
}

fn sequel(events: &[Reading], relations: &[Relation], main: &Reading) -> Option<usize> {
    let mut followers = (0..events.len()).filter(|index| relations[*index] == Relation::Followed);
    let gravest = followers
        .clone()
        .filter(|index| weight(&events[*index]) > weight(main))
        .min_by_key(|index| std::cmp::Reverse(weight(&events[*index])));
    gravest.or_else(|| followers.find(|index| events[*index].peer_answered && !main.peer_answered))
}
