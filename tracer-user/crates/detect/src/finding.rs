//! A verdict with its evidence. Its JSON is part of the contract.

use std::collections::BTreeMap;

use qptrace_trace::{
    AsyncEvent, Blocked, BootTime, CqState, Dating, DeviceFault, PortReading, PortState,
    ProcessState, QpContext, QpState, Qpn, QueueId, QueueInfo, Request, Ring, Side, Step,
};
use serde::Serialize;

use super::blame::{Circumstances, Reason};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct FindingId(pub u32);

/// Declares an enum whose words in text, in JSON and on the command line are the same.
macro_rules! named {
    ($(#[$meta:meta])* $name:ident $variants:tt) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
        #[derive(strum::EnumString, strum::IntoStaticStr, strum::VariantArray)]
        #[serde(rename_all = "kebab-case")]
        #[strum(serialize_all = "kebab-case")]
        pub enum $name $variants

        impl $name {
            pub fn name(self) -> &'static str {
                self.into()
            }
        }
    };
}
pub(super) use named;

named!(Verdict {
    MissedInterrupt,
    NotPolled,
    UnsignaledFull,
    NoCompletions,
    NoProgress,
    QpError,
    DeviceFatal,
    DeviceStalled,
    TxTimeout,
    DrainStuck,
    PciProbeFailed,
    PortDown,
    PeerNotReady,
    ReceiveStarved,
    CqOverrun,
    ConsumerDown,
    RankStopped,
    TooFewPorts,
});

named!(Severity { Warning, Error });

named!(
    /// What to do with the node.
    Decision { Drain, Keep, Unknown }
);

named!(
    /// Where a port's counters place a fault. `Link` is the port's own cable.
    Party { Peer, PeerOrPath, Path, Link, Adapter }
);

named!(
    /// Whose problem it is.
    Scope {
        Node,
        Peer,
        Job,
        Unknown,
    }
);

named!(
    /// Only progress is recovery.
    Outcome {
        Ongoing,
        Recovered,
        Flushed,
        Reset,
        Destroyed,
    }
);

named!(
    /// What makes a queue of a dump stalled.
    DumpEvidence {
        LastSend,
        Watchdog,
        BlockRequest,
        CannotMend,
    }
);

named!(
    /// What `port_xmit_wait` showed during a stall: whether the port was waiting for its switch.
    Credits { Unread, Saturated, Waiting, NotWaiting }
);

named!(QueueStatus {
    Stalled,
    Error,
    Unobserved,
    Outstanding,
    Unconfirmed,
    Active,
    Idle,
    Closed,
});

/// What a finding is about.
#[derive(Clone, Debug, PartialEq)]
pub enum Subject {
    /// A card that has no device, whose PCI address is in the evidence; or the node as a whole.
    Card,
    /// With one of its ports, or all of it.
    Device(String, Option<u32>),
    Queue(QueueId, Box<QueueInfo>),
    /// A connection that has no queue left. Its device is empty if it is not known.
    Consumer(Box<QueueInfo>),
    /// A queue as another run of qptrace saw it. This run may not have it.
    RecalledQueue(Box<QueueInfo>),
}

impl Subject {
    pub fn port(&self) -> Option<(&str, Option<u32>)> {
        match self {
            Self::Card => None,
            Self::Device(device, port) => Some((device, *port)),
            Self::Consumer(info) if info.device.is_empty() => None,
            Self::Queue(_, info) | Self::Consumer(info) | Self::RecalledQueue(info) => {
                Some((&info.device, info.port))
            }
        }
    }
}

/// Every finding has a queue's members, null where they do not apply.
impl Serialize for Subject {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Self::Queue(_, info) | Self::RecalledQueue(info) = self {
            return info.serialize(serializer);
        }
        let (device, port) = self.port().unzip();
        let (peer, serves) = match self {
            Self::Consumer(info) => (info.peer.as_ref(), info.serves.as_ref()),
            _ => (None, None),
        };
        let members = serde_json::json!({
            "device": device, "port": port, "lqpn": null, "generation": null, "qp_type": null,
            "peer": peer, "owner": null, "pid": null, "netdev": null, "txq": null, "user": null,
            "serves": serves,
        });
        members.serialize(serializer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub id: FindingId,
    /// The finding that explains this one.
    pub parent: Option<FindingId>,
    pub verdict: Verdict,
    pub severity: Severity,
    pub scope: Scope,
    pub reason: Reason,
    /// When it was made.
    #[serde(skip)]
    pub found: BootTime,
    /// When the stall first began, or the event happened.
    #[serde(skip)]
    pub since: BootTime,
    /// How often it has happened, each time soon after recovering from the last.
    pub count: u32,
    #[serde(skip)]
    pub ended: Option<BootTime>,
    #[serde(flatten)]
    pub subject: Subject,
    /// Of the last time that it happened.
    pub stalled_ms: Option<u64>,
    /// It was already so when we first could look.
    pub age_is_lower_bound: bool,
    pub outcome: Outcome,
    pub evidence: Evidence,
    #[serde(skip)]
    pub circumstances: Circumstances,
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

    pub fn queue(&self) -> Option<QueueId> {
        match self.subject {
            Subject::Queue(id, _) => Some(id),
            _ => None,
        }
    }

    pub fn info(&self) -> Option<&QueueInfo> {
        match &self.subject {
            Subject::Queue(_, info) | Subject::Consumer(info) | Subject::RecalledQueue(info) => {
                Some(info)
            }
            _ => None,
        }
    }

    pub fn device(&self) -> Option<&str> {
        Some(self.subject.port()?.0)
    }

    /// When it last began.
    pub fn latest_onset(&self) -> BootTime {
        self.evidence
            .repeats
            .map_or(self.since, |repeats| repeats.latest_onset)
    }
}

/// Each verdict fills in what it rests on. The rest is left out of the JSON.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Evidence {
    pub ring: Option<Ring>,
    pub signaled_outstanding: Option<u32>,
    pub unsignaled_outstanding: Option<u32>,
    /// What the adapter said of those.
    pub qp_context: Option<QpContext>,
    pub receives_outstanding: Option<u32>,
    pub qp_state: Option<QpState>,
    /// The oldest that is outstanding.
    pub request: Option<Box<Request>>,
    pub without_receives: Option<WithoutReceives>,
    pub counters: Option<MovedCounters>,
    pub reconnect_attempts: Option<u32>,
    pub blocked: Option<Blocked>,
    /// It began before we came, and this tells when.
    pub dated_by: Option<Dating>,
    /// The CQ on which a completion waits, or else the send CQ.
    pub cq: Option<CqState>,
    pub cq_side: Option<Side>,
    pub process: Option<ProcessState>,
    pub post_errors: Option<u64>,
    pub post_errnos: Option<BTreeMap<String, u64>>,
    pub post_errors_inferred: Option<bool>,
    pub error: Option<FirstError>,
    /// The adapter's own report, as `ib_event_type` names it.
    pub async_event: Option<AsyncEvent>,
    pub fault: Option<DeviceFault>,
    pub firmware_syndrome: Option<u8>,
    pub stalled_queues: Option<StalledQueues>,
    pub repeats: Option<Repeats>,
    /// It happened at some time within this long after `since`, while we could not look.
    pub unobserved_ms: Option<u64>,
    /// `ring` is from the last sample before the timeout.
    pub ring_is_earlier: Option<bool>,
    /// It happened before the run, and the kernel's log tells when.
    pub from_log: Option<bool>,
    /// The watch that runs on the node saw it, before this scan or during it.
    pub from_watch: Option<bool>,
    pub ports: Option<PortCount>,
    pub in_dump: Option<DumpEvidence>,
    pub link: Option<LinkEvidence>,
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

/// How many ports the site expects to be active, and how many are.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PortCount {
    pub expected: u32,
    pub active: u32,
    /// The ports that are there and are not active, as in `mlx5_3/1`.
    pub inactive: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StalledQueues {
    pub queues: usize,
    pub datagram_queues: usize,
    pub peers: usize,
    /// From the first one's stop to the last one's.
    pub within_ms: u64,
}

/// The earlier times of a finding that has happened more than once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Repeats {
    pub earlier_total_ms: u64,
    pub earlier_longest_ms: u64,
    /// This time is graver than those, of another verdict, or over twice as long.
    pub is_worse: bool,
    #[serde(skip)]
    pub latest_onset: BootTime,
}

/// What the port says of a queue that gets no answer.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LinkEvidence {
    pub state: Option<PortState>,
    pub ethernet: bool,
    pub bonded: bool,
    /// Another queue's sends have left the port since, or its counter has grown.
    pub sends: bool,
    /// Requests that do not leave the adapter complete.
    pub works_locally: bool,
    /// It has data, and the switch gives it no credits.
    pub lacks_credits: bool,
    pub credits: Credits,
    /// An administrator has turned the port off.
    pub disabled: bool,
    pub guid: Option<String>,
    pub flap: Option<Flap>,
    /// For `port-down`: the interfaces that it leaves with no carrier.
    pub configured: Option<Vec<String>>,
    /// For `port-down` on a bond that still works: the interfaces that have no carrier.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dead_legs: Vec<String>,
}

impl LinkEvidence {
    /// True if the port is known not to be active.
    pub fn is_inactive(&self) -> bool {
        let state = self.state.as_ref();
        self.disabled || state.is_some_and(|state| !state.is_active())
    }
}

/// The port was down, and had come back not long before the queue stopped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Flap {
    pub lasted_ms: u64,
    pub ended_before_ms: u64,
}

/// The counters that grew while something lasted. They are the port's, and not one QP's.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct MovedCounters {
    pub over_ms: u64,
    pub grew: BTreeMap<String, u64>,
    pub point_to: Option<Party>,
}

/// The connected QPs of a port that have no buffer posted.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WithoutReceives {
    pub queues: usize,
    /// The first few.
    pub lqpns: Vec<Qpn>,
    pub shared_queue: bool,
}
