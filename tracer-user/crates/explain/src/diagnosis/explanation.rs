//! The result, which is also the JSON that `explain --json` prints.

use serde::Serialize;

use crate::terms::{Fact, Facts, Kind};

#[derive(Debug, Serialize)]
pub struct Explanation {
    /// `None` where the log cannot tell.
    pub rdma_related: Option<bool>,
    /// The gravest episode.
    pub diagnosis: Diagnosis,
    /// What the errors of several hosts, or of one host's several adapters, share.
    pub in_common: Option<InCommon>,
    /// Other hosts, other boots, and trouble at other times.
    pub other_diagnoses: Vec<Diagnosis>,
    /// Episode by episode, the gravest first, and in order of onset within each.
    pub events: Vec<Event>,
    /// The RDMA adapters that the log shows, healthy or not.
    pub adapters: Vec<Adapter>,
    /// How many lines are not blank.
    pub lines: u64,
    /// How many of those lines no rule knows.
    pub unrecognized_lines: u64,
    /// How many unrecognized lines speak of RDMA and complain.
    pub unrecognized_rdma_errors: u64,
    pub unrecognized_examples: Vec<Quotation>,
    /// How many unrecognized lines report a fatal error, and do not speak of RDMA.
    pub unrecognized_fatal_errors: u64,
    pub unrecognized_fatal_examples: Vec<Quotation>,
    /// The last unknown line of each program's output, unless a known failure accounts for it.
    pub unrecognized_program_lines: Vec<Quotation>,
    pub overlong_lines: u64,
    /// Every input was read to its end, and no message was left out.
    pub complete: bool,
    /// An input could not be opened, or broke off.
    #[serde(skip)]
    pub has_unread_input: bool,
    /// What kept any part of the input from being read.
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct InCommon {
    pub shared: Shared,
    /// The host, by each name that may stand for it, or the two ends of the link.
    pub ends: Vec<String>,
    /// The one adapter on which the first of `ends` reports errors. With no ends, the one name of all the
    /// adapters with errors.
    pub device: Option<String>,
    /// How many hosts report errors.
    pub hosts: usize,
    pub confidence: Confidence,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Shared {
    Host,
    Link,
    None,
}

#[derive(Debug, Serialize)]
pub struct Diagnosis {
    pub summary: String,
    /// Indexes [`Explanation::events`]: the event that the others follow from.
    pub first_event: Option<usize>,
    pub confidence: Confidence,
    pub adapter_role: AdapterRole,
    pub rdma_related: Option<bool>,
    pub host: Option<String>,
    /// Counts the host's boots that have events, from 0.
    pub boot: u32,
    pub notes: Vec<String>,
    pub next_steps: Vec<Step>,
    /// Indexes of all the episode's events.
    pub events: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Confidence {
    #[serde(rename = "unknown")]
    #[strum(serialize = "unknown")]
    Undecided,
    Possible,
    Likely,
    Certain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum AdapterRole {
    /// The adapter, with its firmware and its link.
    Cause,
    Victim,
    NotInvolved,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Step {
    pub impact: Impact,
    /// A sentence, or a purpose and then a colon and a command.
    pub text: String,
}

impl Step {
    pub(crate) fn read_only(text: impl Into<String>) -> Self {
        Self {
            impact: Impact::ReadOnly,
            text: text.into(),
        }
    }

    /// The text without its command.
    pub(crate) fn purpose(&self) -> &str {
        self.text.split(':').next().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Impact {
    ReadOnly,
    Disruptive,
}

/// How an event stands to the first event of its episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Relation {
    First,
    Followed,
    /// The event is a consumer's, which failed because what carries it did.
    Victim,
    /// The event is close in time, with nothing to tie it to the rest.
    Nearby,
}

#[derive(Debug, Serialize)]
pub struct Event {
    pub kind: Kind,
    pub line: u64,
    pub last_line: u64,
    /// How often the event occurred.
    pub count: u64,
    /// How many of those occurrences a rate limit kept out of the log.
    pub suppressed: u64,
    /// Set when there are several inputs.
    pub file: Option<String>,
    pub host: Option<String>,
    pub boot: u32,
    /// The wall time of the event's first line, as the log has it.
    pub time: Option<String>,
    /// When the first line was printed, in seconds since boot.
    pub uptime_s: Option<f64>,
    /// When the trouble began, in seconds since boot.
    pub onset_uptime_s: Option<f64>,
    /// How long before the first line the trouble began, as far as the messages show.
    pub lead_s: f64,
    /// The event's onset, counted from the onset of the episode's first event.
    pub onset_offset_s: Option<f64>,
    pub relation: Relation,
    pub rdma_related: Option<bool>,
    pub summary: String,
    pub notes: Vec<String>,
    /// The start of the first line.
    pub message: String,
    /// The values in the log.
    pub facts: Facts,
    /// The values that were decoded from the facts.
    pub derived: serde_json::Map<String, serde_json::Value>,
}

impl Event {
    /// The facts that say where the event happened and how, and that `text` does not mention.
    pub fn facts_missing_from(&self, text: &str) -> Vec<String> {
        const LABELS: [(Fact, &str); 9] = [
            (Fact::Rank, "rank"),
            (Fact::Ibdev, "device"),
            (Fact::LocalGid, "local GID"),
            (Fact::Peer, "peer"),
            (Fact::RemoteIbdev, "peer's device"),
            (Fact::RemoteGid, "remote GID"),
            (Fact::RemoteLid, "remote LID"),
            (Fact::Errno, "errno"),
            (Fact::ErrorText, "error"),
        ];
        let mut missing = Vec::new();
        for (fact, label) in LABELS {
            let Some(value) = self.facts.get(fact) else {
                continue;
            };
            let labelled = format!("{label} {value}");
            let is_mentioned = match fact {
                // A small number or a device's name may be in the text for another reason.
                Fact::Rank => text.contains(&labelled) || text.contains(&format!("ranks {value}")),
                Fact::RemoteIbdev => text.contains(&labelled),
                _ => text.contains(&value.to_string()),
            };
            if !is_mentioned {
                missing.push(labelled);
            }
        }
        missing
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Adapter {
    pub host: Option<String>,
    #[serde(flatten)]
    pub facts: Facts,
}

#[derive(Debug, Serialize)]
pub struct Quotation {
    pub file: Option<String>,
    pub line: u64,
    pub message: String,
}
