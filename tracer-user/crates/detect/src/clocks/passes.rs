//! The clock of the sampling itself: when its passes were, and whether one left a gap.

use std::time::Duration;

use qptrace_trace::{BootTime, Settings};

/// A pass leaves a gap when it is this late, or `--stall-after` if that is less. A pass may always
/// be an interval late.
const ALLOWED_LATENESS: Duration = Duration::from_secs(1);

/// The passes that have ended.
#[derive(Clone, Copy)]
pub struct Passes {
    pub first: BootTime,
    pub last: BootTime,
    /// When the first pass had read every queue. The clocks of the queues that stood then run from here.
    first_read_all: BootTime,
    pub last_followed_gap: bool,
}

impl Passes {
    pub fn first(t: BootTime, read_all: BootTime) -> Self {
        Self {
            first: t,
            last: t,
            first_read_all: read_all,
            last_followed_gap: false,
        }
    }

    pub fn add(&mut self, t: BootTime, followed_gap: bool) {
        self.last = t;
        self.last_followed_gap = followed_gap;
    }

    /// By how much the next pass is late if it begins at `t`. `None` if it leaves no gap.
    pub fn gap_before(&self, t: BootTime, settings: &Settings) -> Option<Duration> {
        let lateness = t.since(self.last + settings.interval());
        let allowed = ALLOWED_LATENESS
            .min(settings.stall_after())
            .max(settings.interval());
        (lateness > allowed).then_some(lateness)
    }

    /// Whether the pass at `t` follows a gap. That is the next pass, or the one that has just ended.
    pub fn follows_gap(&self, t: BootTime, settings: &Settings) -> bool {
        if t == self.last {
            self.last_followed_gap
        } else {
            self.gap_before(t, settings).is_some()
        }
    }

    /// For how long the queues that stood at the first look have been watched.
    pub fn looked_for(&self) -> Duration {
        self.last.since(self.first_read_all)
    }
}
