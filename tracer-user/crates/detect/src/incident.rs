//! The one way to group findings into incidents: findings belong together while each begins within
//! a gap of the one before.

use std::time::Duration;

use jiff::Timestamp;
use qptrace_trace::BootTime;

/// The gap in one node's history.
pub const GAP_ON_ONE_NODE: Duration = Duration::from_secs(600);
/// The gap in a fleet, where one node's fault may take long to reach the others.
pub const GAP_IN_FLEET: Duration = Duration::from_secs(3600);

/// A time on one node's boot clock, or on the wall clock that nodes share.
pub trait Time: Copy + Ord {
    /// How long after `earlier` this time is. Zero if it is not after it.
    fn after(self, earlier: Self) -> Duration;
}

impl Time for BootTime {
    fn after(self, earlier: Self) -> Duration {
        self.since(earlier)
    }
}

impl Time for Timestamp {
    fn after(self, earlier: Self) -> Duration {
        Duration::try_from(self.duration_since(earlier)).unwrap_or_default()
    }
}

/// When the first finding of an incident began, and when its last one did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Onsets<T> {
    pub first: T,
    pub last: T,
}

impl<T: Time> Onsets<T> {
    pub fn at(onset: T) -> Self {
        Self {
            first: onset,
            last: onset,
        }
    }

    /// True if a finding that begins at `onset` belongs to this incident.
    pub fn admit(&self, onset: T, gap: Duration) -> bool {
        self.first.after(onset) <= gap && onset.after(self.last) <= gap
    }

    pub fn contain(&self, onset: T) -> bool {
        self.first <= onset && onset <= self.last
    }

    pub fn joined_with(self, other: Self) -> Self {
        Self {
            first: self.first.min(other.first),
            last: self.last.max(other.last),
        }
    }
}

/// The findings of one incident, or the parts that several runs have in it.
pub struct Group<T, M> {
    pub onsets: Onsets<T>,
    /// In the order of their onsets. There is at least one.
    pub members: Vec<M>,
}

/// Groups members into incidents, the oldest first. Members that begin together keep their order.
pub fn group<T: Time, M>(
    mut members: Vec<M>,
    gap: Duration,
    onsets_of: impl Fn(&M) -> Onsets<T>,
) -> Vec<Group<T, M>> {
    members.sort_by_key(|member| onsets_of(member).first);
    let mut groups: Vec<Group<T, M>> = Vec::new();
    for member in members {
        let onsets = onsets_of(&member);
        match groups.last_mut() {
            Some(group) if group.onsets.admit(onsets.first, gap) => {
                group.onsets = group.onsets.joined_with(onsets);
                group.members.push(member);
            }
            _ => groups.push(Group {
                onsets,
                members: vec![member],
            }),
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_incident_goes_on_while_each_onset_is_within_the_gap_of_the_latest() {
        let at = |second: u64| BootTime(second * 1_000_000_000);
        // The part that begins at 0 has a finding at 50, which keeps the incident open for the one at 60.
        let parts = vec![(71, 71), (0, 50), (5, 6), (60, 60)];
        let groups = group(parts, Duration::from_secs(10), |&(first, last)| Onsets {
            first: at(first),
            last: at(last),
        });
        let members: Vec<_> = groups.iter().map(|group| &group.members[..]).collect();
        assert_eq!(members, [&[(0, 50), (5, 6), (60, 60)][..], &[(71, 71)]]);
        assert_eq!(groups[0].onsets.last, at(60));
    }
}
