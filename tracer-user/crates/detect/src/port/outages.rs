//! The times in which a port was not active.

use std::time::Duration;

use qptrace_trace::{BootTime, PortState, QueueInfo, millis};

use crate::clocks::Since;
use crate::finding::Flap;

/// An outage is shown beside a stall if it ended no longer than this before the stall.
const FLAP_BEARS_FOR: Duration = Duration::from_secs(300);
/// A port that has been turned on again gets this long to bring its link up.
const LINK_TRAINING: Duration = Duration::from_secs(60);

/// Who has connections on a port. A later variant says more about the port.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PortUse {
    Unused,
    /// A process can set up a connection on a port that has no cable.
    ByProcess,
    /// The kernel connects through the connection manager, which needs a port that works.
    ByKernel,
}

impl PortUse {
    pub fn by(connection: &QueueInfo) -> Self {
        if connection.user {
            Self::ByProcess
        } else {
            Self::ByKernel
        }
    }
}

/// One stretch of time in which the port was not active.
pub struct Outage {
    since: Since,
    pub until: Option<BootTime>,
    /// True if the port had no link at some time. Otherwise it only waited for a subnet manager.
    pub lost_link: bool,
    /// True if the port gave its physical state as Disabled at some time.
    pub showed_disabled: bool,
    /// True if the port is known to have been active before this outage.
    pub was_active_before: bool,
    /// `None` until the queues have been searched. That is slow, so it is done once.
    pub connections: Option<PortUse>,
    /// When the port was last seen to be turned off by an administrator.
    last_disabled: Option<BootTime>,
    is_counted: bool,
}

impl Outage {
    pub fn is_on_purpose(&self, now: BootTime) -> bool {
        let end = self.until.unwrap_or(now);
        self.last_disabled
            .is_some_and(|disabled| end.since(disabled) < LINK_TRAINING)
    }

    /// The time in which the port was turned off is no part of the fault.
    pub fn fault_since(&self) -> Since {
        match self.last_disabled {
            Some(t) => Since::exactly(t),
            None => self.since,
        }
    }
}

#[derive(Default)]
pub struct Outages {
    /// The present outage, or the one that ended last.
    pub last: Option<Outage>,
    /// How often the port was seen to go down, other than on purpose.
    pub count: u32,
}

impl Outages {
    pub fn is_ongoing(&self) -> bool {
        self.last
            .as_ref()
            .is_some_and(|outage| outage.until.is_none())
    }

    fn ongoing(&mut self) -> Option<&mut Outage> {
        self.last.as_mut().filter(|outage| outage.until.is_none())
    }

    pub(super) fn follow(&mut self, state: &PortState, now: Since, was_active_before: bool) {
        let lost_link = *state == PortState::Down;
        match self.ongoing() {
            Some(outage) if state.is_active() => {
                outage.until = Some(now.t);
                self.count_last(now.t);
            }
            Some(outage) => outage.lost_link |= lost_link,
            None if state.is_active() => {}
            None => {
                self.last = Some(Outage {
                    since: now,
                    until: None,
                    lost_link,
                    showed_disabled: false,
                    was_active_before,
                    connections: None,
                    last_disabled: None,
                    is_counted: false,
                });
            }
        }
    }

    pub fn note_disabled(&mut self, t: BootTime) {
        if let Some(outage) = self.ongoing() {
            outage.last_disabled = Some(t);
        }
    }

    /// Counts the last outage once, if it was seen to begin and is not on purpose.
    pub fn count_last(&mut self, now: BootTime) {
        if let Some(outage) = &mut self.last
            && !outage.is_counted
            && !outage.since.is_lower_bound
            && !outage.is_on_purpose(now)
        {
            outage.is_counted = true;
            self.count += 1;
        }
    }

    pub(super) fn flap_before(&self, onset: BootTime) -> Option<Flap> {
        let outage = self.last.as_ref()?;
        let until = outage.until?;
        if onset < outage.since.t || onset.since(until) > FLAP_BEARS_FOR {
            return None;
        }
        Some(Flap {
            lasted_ms: millis(until.since(outage.since.t)),
            ended_before_ms: millis(onset.since(until)),
        })
    }
}
