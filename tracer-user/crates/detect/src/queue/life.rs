//! A queue's life cycle, from working to closed.

use qptrace_trace::{BootTime, QpState};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Life {
    #[default]
    Working,
    /// The adapter flushes the QP's requests, though nobody is known to have asked for that. If
    /// this lasts, the QP has failed, and the completion that said why was overwritten.
    FlushedUnasked {
        since: BootTime,
    },
    /// The consumer has asked for the error state, so what completes now is flushed.
    Flushing,
    /// The consumer also waits until everything is flushed. `since` is when the ring last moved.
    Draining {
        since: BootTime,
    },
    Closed,
}

impl Life {
    /// True if the consumer has asked for the error state.
    pub fn is_flushing(self) -> bool {
        matches!(self, Self::Flushing | Self::Draining { .. })
    }

    /// True if a finding may come of this state by time alone.
    pub fn is_timed(self) -> bool {
        matches!(self, Self::FlushedUnasked { .. } | Self::Draining { .. })
    }

    /// `shows_only_flushes` says that the sample has flushed requests, no other error, and a QP
    /// that its driver takes to be ready to send.
    pub(super) fn after_sample(self, shows_only_flushes: bool, t: BootTime) -> Self {
        match self {
            Self::Working if shows_only_flushes => Self::FlushedUnasked { since: t },
            Self::FlushedUnasked { .. } if !shows_only_flushes => Self::Working,
            unchanged => unchanged,
        }
    }

    pub(super) fn after_flushed_completion(self, t: BootTime) -> Self {
        match self {
            Self::Draining { .. } => Self::Draining { since: t },
            unchanged => unchanged,
        }
    }

    /// The consumer has asked for this state of the QP.
    pub(super) fn after_state_change(self, state: QpState) -> Self {
        match state {
            QpState::Err | QpState::Reset if self.is_flushing() => self,
            QpState::Err => Self::Flushing,
            _ => Self::Working,
        }
    }

    pub(super) fn after_drain_began(self, t: BootTime) -> Self {
        match self {
            Self::Draining { .. } => self,
            _ => Self::Draining { since: t },
        }
    }
}
