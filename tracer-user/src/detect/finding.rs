//! A verdict with its evidence. Its JSON is part of the contract.

use serde::Serialize;

use crate::trace::{
    BootTime, CqState, DeviceFault, PortReading, ProcessState, QpState, Qpn, QueueId, Ring, Side,
    Step,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FindingId(pub u64);

/// Declares an enum whose JSON is its name in the contract.
macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $($variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
        pub enum $name {
            $(#[serde(rename = $text)] $variant,)*
        }

        impl $name {
            #[allow(dead_code, reason = "only some of these enums are ever listed")]
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }
    };
}

named!(Verdict {
    MissedInterrupt = "missed-interrupt",
    NotPolled = "not-polled",
    UnsignaledFull = "unsignaled-full",
    NoCompletions = "no-completions",
    NoProgress = "no-progress",
    QpError = "qp-error",
    DeviceFatal = "device-fatal",
    DeviceStalled = "device-stalled",
    TxTimeout = "tx-timeout",
    DrainStuck = "drain-stuck",
    PciProbeFailed = "pci-probe-failed",
});

named!(Severity {
    Warning = "warning",
    Error = "error",
});

named!(
    /// Whose problem it is.
    #[derive(clap::ValueEnum)]
    Scope {
        Node = "node",
        Peer = "peer",
        Job = "job",
        Unknown = "unknown",
    }
);

named!(
    /// Only progress is recovery.
    Outcome {
        Ongoing = "ongoing",
        Recovered = "recovered",
        Flushed = "flushed",
        Reset = "reset",
        Destroyed = "destroyed",
    }
);

named!(QueueStatus {
    Stalled = "stalled",
    Error = "error",
    Unobserved = "unobserved",
    Active = "active",
    Idle = "idle",
    Closed = "closed",
});

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub id: FindingId,
    /// The finding that explains this one.
    pub parent: Option<FindingId>,
    pub verdict: Verdict,
    pub severity: Severity,
    pub scope: Scope,
    /// When it was made.
    #[serde(skip)]
    pub found: BootTime,
    /// When the stall began, or the event happened.
    #[serde(skip)]
    pub since: BootTime,
    #[serde(skip)]
    pub ended: Option<BootTime>,
    #[serde(skip)]
    pub queue: Option<QueueId>,
    pub device: Option<String>,
    pub port: Option<u32>,
    pub lqpn: Option<Qpn>,
    pub generation: Option<u32>,
    pub qp_type: Option<String>,
    pub owner: Option<String>,
    pub peer: Option<String>,
    pub pid: Option<u32>,
    pub netdev: Option<String>,
    pub txq: Option<u32>,
    pub stalled_ms: Option<u64>,
    /// It was already so when we first could look.
    pub age_is_lower_bound: bool,
    pub outcome: Outcome,
    pub evidence: Evidence,
}

impl Finding {
    /// Of two findings, the one with more of this matters more to the reader.
    pub fn gravity(&self) -> u8 {
        let facts = [
            self.verdict == Verdict::DeviceFatal,
            self.severity == Severity::Error,
            self.scope == Scope::Node,
            self.parent.is_none(),
            self.outcome == Outcome::Ongoing,
        ];
        facts.iter().fold(0, |sum, fact| sum << 1 | u8::from(*fact))
    }
}

/// Each verdict fills in what it rests on. The rest is left out of the JSON.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Evidence {
    pub ring: Option<Ring>,
    pub signaled_outstanding: Option<u32>,
    pub receives_outstanding: Option<u32>,
    pub qp_state: Option<QpState>,
    /// The CQ on which a completion waits, or else the send CQ.
    pub cq: Option<CqState>,
    pub cq_side: Option<Side>,
    pub process: Option<ProcessState>,
    pub post_errors: Option<u64>,
    pub post_errnos: Option<std::collections::BTreeMap<String, u64>>,
    pub post_errors_inferred: Option<bool>,
    pub error: Option<FirstError>,
    /// The adapter's own report, as `ib_event_type` names it.
    pub async_event: Option<String>,
    pub fault: Option<DeviceFault>,
    pub stalled_queues: Option<StalledQueues>,
    /// The watchdog's timeouts while we watched, and before.
    pub timeouts: Option<u32>,
    pub earlier_timeouts: Option<u32>,
    /// Whether a probe saw the drain begin. Without one it follows from the QP's state.
    pub drain_seen: Option<bool>,
    pub driver: Option<String>,
    pub pci_address: Option<String>,
    pub errno: Option<i32>,
    pub errno_name: Option<String>,
    pub took_ms: Option<u64>,
    pub port_readings: Option<Vec<PortReading>>,
    /// The flight recorder.
    pub history: Option<Vec<Step>>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FirstError {
    pub status: u32,
    pub name: String,
    pub meaning: &'static str,
    pub vendor_syndrome: Option<u32>,
    pub side: Option<Side>,
    /// Only flushes were left in the CQ.
    pub cause_overwritten: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StalledQueues {
    pub queues: usize,
    pub datagram_queues: usize,
    pub peers: usize,
    /// From the first one's stop to the last one's.
    pub within_ms: u64,
}
