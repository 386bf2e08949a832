//! A finding's JSON, which is part of the contract. docs/json.md lists the fields.

use serde::{Serialize, Serializer};

use super::{
    Evidence, Finding, FindingId, Outcome, Repeats, Scope, Severity, Subject, Verdict, Witness,
};
use crate::blame::Reason;

/// The renderer adds the times, since only it knows the wall clock.
#[derive(Serialize)]
struct FindingJson<'a> {
    id: FindingId,
    parent: Option<FindingId>,
    verdict: Verdict,
    severity: Severity,
    scope: Scope,
    reason: Reason,
    count: u32,
    #[serde(flatten)]
    subject: &'a Subject,
    stalled_ms: Option<u64>,
    age_is_lower_bound: bool,
    outcome: Outcome,
    evidence: EvidenceJson<'a>,
}

#[derive(Serialize)]
struct EvidenceJson<'a> {
    #[serde(flatten)]
    of_verdict: &'a Evidence,
    #[serde(skip_serializing_if = "Option::is_none")]
    repeats: Option<Repeats>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    from_log: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    from_watch: bool,
}

impl Serialize for Finding {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let json = FindingJson {
            id: self.id,
            parent: self.parent,
            verdict: self.verdict,
            severity: self.severity,
            scope: self.scope,
            reason: self.reason,
            count: self.count,
            subject: &self.subject,
            stalled_ms: self.stalled_ms,
            age_is_lower_bound: self.age_is_lower_bound,
            outcome: self.outcome,
            evidence: EvidenceJson {
                of_verdict: &self.evidence,
                repeats: self.repeats,
                from_log: self.seen_by == Witness::KernelLog,
                from_watch: self.seen_by == Witness::Watch,
            },
        };
        json.serialize(serializer)
    }
}

/// Every finding has the members of a queue. They are null where they do not apply.
impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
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
