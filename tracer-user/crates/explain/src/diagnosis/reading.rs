//! What one event means, given the events around it.

use serde::Serialize;

use super::explanation::{AdapterRole, Confidence, Impact, Step};
use super::template;
use crate::events::{Boot, FoldedEvent};
use crate::terms::{Fact, Facts, Kind, Layer, codes};

/// Two events that differ in one of these facts are on different devices.
const DEVICE_NAMES: [Fact; 5] = [
    Fact::Netdev,
    Fact::Pci,
    Fact::Ibdev,
    Fact::Controller,
    Fact::ScsiHost,
];

/// Whether an event concerns RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Concern {
    Other,
    Unknown,
    Rdma,
}

impl Concern {
    /// The value of `rdma_related`.
    pub fn as_answer(self) -> Option<bool> {
        match self {
            Self::Other => Some(false),
            Self::Unknown => None,
            Self::Rdma => Some(true),
        }
    }
}

/// An event's place in the failure of a whole job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JobRole {
    None,
    /// A program says that it has lost another, as it would if that one had simply ended.
    LostPeer,
    /// The event tells why the job failed.
    Origin,
    /// The event only follows from the origin.
    Effect,
}

/// Fills in a reading, with what the event's family knows of its kind.
pub type Interpreter = fn(&mut Reading);

/// The meaning of one event. Every text that its methods take is a [template](super::template).
pub struct Reading<'a> {
    pub event: &'a FoldedEvent,
    pub boot: &'a Boot,
    episode: &'a [&'a FoldedEvent],
    interpret: Interpreter,
    /// The values in the log: the event's, and those that its boot shows of the same adapter.
    pub facts: Facts,
    /// The values that were decoded from the facts, by the names of [`Fact`]s.
    pub derived: serde_json::Map<String, serde_json::Value>,
    /// What the values show the event to be, whichever message carried them.
    pub kind: Kind,
    pub layer: Layer,
    pub concern: Concern,
    /// Another event of the episode shows the same failure nearer to its source.
    pub is_secondary: bool,
    /// A request to another host failed.
    pub waits_on_peer: bool,
    /// The peer refused something, so the adapter and the path worked.
    pub peer_answered: bool,
    /// The trouble is over: had it lasted, the driver would have gone on complaining.
    pub has_passed: bool,
    pub job_role: JobRole,
    pub role: AdapterRole,
    pub confidence: Confidence,
    pub headline: String,
    pub notes: Vec<String>,
    pub steps: Vec<Step>,
}

impl<'a> Reading<'a> {
    pub fn new(
        event: &'a FoldedEvent,
        boot: &'a Boot,
        episode: &'a [&'a FoldedEvent],
        interpret: Interpreter,
    ) -> Self {
        let mut reading = Self {
            event,
            boot,
            episode,
            interpret,
            facts: event.facts.clone(),
            derived: serde_json::Map::new(),
            kind: event.kind,
            layer: event.kind.layer(),
            concern: Concern::Rdma,
            is_secondary: false,
            waits_on_peer: false,
            peer_answered: false,
            has_passed: false,
            job_role: JobRole::None,
            role: AdapterRole::Unknown,
            confidence: Confidence::Possible,
            headline: String::new(),
            notes: Vec::new(),
            steps: Vec::new(),
        };
        reading.facts.remove(Fact::Repeats);
        if let Some(adapter) = boot.adapter(&event.facts) {
            for fact in [Fact::Driver, Fact::Ibdev, Fact::FwVersion] {
                reading.facts.adopt(fact, adapter);
            }
        }
        if let Some(host) = &boot.host {
            reading.facts.add(Fact::Host, host.as_str());
        }
        if let Some(name) = reading.facts.number(Fact::Errno).and_then(codes::errno) {
            reading.derive(Fact::ErrnoName, name);
        }
        interpret(&mut reading);
        reading
    }

    /// An event of this kind, in the same episode and not on another device.
    pub fn near(&self, kind: Kind) -> Option<&'a FoldedEvent> {
        self.episode().find(|other| {
            other.kind == kind && !other.facts.contradicts(&self.facts, &DEVICE_NAMES)
        })
    }

    /// Whether a program printed the event, and not the kernel.
    pub fn is_programs(&self) -> bool {
        !self.event.first.is_kernels
    }

    pub fn episode(&self) -> impl Iterator<Item = &'a FoldedEvent> + use<'a> {
        self.episode.iter().copied()
    }

    /// Takes over the conclusions of an event that says more about the same failure.
    pub fn conclude_as(&mut self, other: &'a FoldedEvent) {
        let other = Self::new(other, self.boot, self.episode, self.interpret);
        self.blame(other.role, other.confidence);
        self.has_passed = other.has_passed;
        self.notes.extend(other.notes);
        self.steps.extend(other.steps);
        self.derived.extend(other.derived);
    }

    pub fn derive(&mut self, fact: Fact, value: impl Serialize) {
        let value = serde_json::to_value(value).unwrap_or_default();
        self.derived.insert(fact.name().to_owned(), value);
    }

    pub fn derived(&self, fact: Fact) -> Option<&serde_json::Value> {
        self.derived.get(fact.name())
    }

    /// Derives `fact` from the number in `code`, if the table knows that number.
    pub fn decode(&mut self, fact: Fact, code: Fact, table: fn(i64) -> Option<&'static str>) {
        if let Some(text) = self.facts.number(code).and_then(table) {
            self.derive(fact, text);
        }
    }

    /// Sets the headline. If the template lacks a value, the message itself is the headline.
    pub fn say(&mut self, template: &str) {
        self.headline =
            template::fill(template, self).unwrap_or_else(|| self.event.first.text.clone());
    }

    /// Adds to the end of the headline.
    pub fn say_more(&mut self, template: &str) {
        let more = template::fill(template, self).unwrap_or_default();
        self.headline += &more;
    }

    pub fn note(&mut self, template: &str) {
        self.notes.extend(template::fill(template, self));
    }

    /// Suggests a step that changes nothing.
    pub fn suggest(&mut self, template: &str) {
        self.add_step(Impact::ReadOnly, template);
    }

    /// Suggests a step that interrupts work or destroys evidence.
    pub fn suggest_disruptive(&mut self, template: &str) {
        self.add_step(Impact::Disruptive, template);
    }

    fn add_step(&mut self, impact: Impact, template: &str) {
        if let Some(text) = template::fill(template, self) {
            self.steps.push(Step { impact, text });
        }
    }

    /// States the adapter's role in the event.
    pub fn blame(&mut self, role: AdapterRole, confidence: Confidence) {
        self.role = role;
        self.confidence = confidence;
    }

    /// Marks the event as a failure in which RDMA has no part.
    pub fn rule_out_rdma(&mut self, confidence: Confidence) {
        self.concern = Concern::Other;
        self.blame(AdapterRole::NotInvolved, confidence);
    }

    /// Notes that a program would print the same if its peer had simply ended.
    pub fn may_have_lost_peer(&mut self) {
        if self.is_programs() {
            self.job_role = JobRole::LostPeer;
        }
    }

    /// Marks the event as the effect of a job's failure outside RDMA. Its own advice no longer holds.
    pub(super) fn make_effect(&mut self, note: &str) {
        self.job_role = JobRole::Effect;
        self.is_secondary = true;
        self.rule_out_rdma(Confidence::Likely);
        self.notes = vec![note.to_owned()];
        self.steps.clear();
    }

    /// Marks the event as routine, or as another device's small trouble.
    pub fn dismiss(&mut self) {
        self.layer = Layer::Minor;
        self.rule_out_rdma(Confidence::Likely);
    }
}
