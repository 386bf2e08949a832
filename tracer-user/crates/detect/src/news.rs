//! The one answer to "is this news?".
//!
//! A finding is news when it is made, comes back or ends, and when its [`Gist`] changes. It then
//! carries the gist that was last told of it, so no output needs a memory of its own to know what
//! has changed.

use qptrace_trace::WcStatus;

use crate::finding::*;

/// What a reader must be told again if it changes. A finding's age is not part of that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gist {
    pub verdict: Verdict,
    pub severity: Severity,
    pub scope: Scope,
    pub parent: Option<FindingId>,
    pub outcome: Outcome,
    count: u32,
    is_worse_repeat: bool,
    /// The rest is the evidence that can arrive after the finding is made.
    pub has_port_readings: bool,
    has_history: bool,
    has_async_event: bool,
    counters_point_to: Option<Party>,
    error_status: Option<WcStatus>,
}

impl Finding {
    pub(crate) fn gist(&self) -> Gist {
        let evidence = &self.evidence;
        let has_async_event = match evidence {
            Evidence::QpFailure(failure) => failure.async_event.is_some(),
            Evidence::AdapterFailure(failure) => failure.async_event.is_some(),
            _ => false,
        };
        let error = evidence
            .get::<QpFailure>()
            .and_then(|failure| failure.error.as_ref());
        Gist {
            verdict: self.verdict,
            severity: self.severity,
            scope: self.scope,
            parent: self.parent,
            outcome: self.outcome,
            count: self.count,
            is_worse_repeat: self.repeats.is_some_and(|repeats| repeats.is_worse),
            has_port_readings: evidence.port_readings().is_some(),
            has_history: evidence.history().is_some(),
            has_async_event,
            counters_point_to: evidence.counters().and_then(|counters| counters.point_to),
            error_status: error.map(|error| error.status),
        }
    }

    /// How many times the fault has begun since the finding was last in the news.
    pub fn new_times(&self) -> u32 {
        let told_times = self.last_told.map_or(0, |gist| gist.count);
        self.count.saturating_sub(told_times)
    }
}
