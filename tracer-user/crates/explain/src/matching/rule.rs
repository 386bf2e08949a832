//! A rule: one format of message, and what a message of that format does.

use crate::terms::{Ending, Fact, Kind};

/// The first line of a report that goes on with a call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heading {
    Oops,
    Warning,
    HungTask,
    SoftLockup,
    RcuStall,
    /// The stack is in the log, and its heading is not.
    Missing,
}

/// What a message does.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    /// The message counts as one occurrence.
    Event(Kind),
    /// The same occurrence prints this second message too, on some kernels or all.
    Echo(Kind),
    /// The message adds facts, and is enough to show that the event happened.
    Detail(Kind),
    /// The message adds facts to an event that is there, and means nothing alone.
    Aside(Kind),
    /// The message adds facts to the latest event on the same device, whatever its kind.
    AsideToLatest,
    /// The message stands for `repeats` occurrences that a rate limit kept out of the log.
    Suppressed(Kind),
    /// The message stands for `repeats` more of an earlier message.
    Repeat,
    /// The message begins a report with a call stack.
    StackReport(Heading),
    /// The message tells something about a device or the node, and is no failure.
    Context,
    /// The message tells where a rank ran. It leaves the log in doubt, as it does not tell why the rank ended.
    Hint,
    Boot,
    KdumpBoot,
    /// The message is a complaint about RDMA that no other rule knows.
    Unknown,
    /// The message is anybody's report of a fatal error that no other rule knows.
    UnknownFatal,
}

impl Action {
    pub fn kind(self) -> Option<Kind> {
        match self {
            Self::Event(kind)
            | Self::Echo(kind)
            | Self::Detail(kind)
            | Self::Aside(kind)
            | Self::Suppressed(kind) => Some(kind),
            _ => None,
        }
    }
}

/// What a message tells the sampler, which reads only the rules that have a sign.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    TxTimeout,
    CqOverrun,
    ProbeFailed,
    /// The card has lost its queues, and no administrator asked for that. This can drain a node.
    Fatal,
    Started,
}

/// What a message needs besides fitting the format. This keeps prose and other drivers out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Needs {
    Nothing,
    /// The message or its prefix names a device.
    Device,
    /// The message or its prefix names an RDMA device.
    RdmaDevice,
    /// A word of complaint stands anywhere in the message.
    Complaint,
    /// The message is not at a library's `INFO` or `DEBUG` level.
    NoChatter,
}

#[derive(Clone, Copy)]
pub struct Rule {
    pub action: Action,
    /// Every message of this format holds one of these words. `~` stands for a space. Wrapping can
    /// break a line at a space, so `~` is only for words that are too common alone.
    pub anchors: &'static str,
    /// See [`Format`](super::Format) for the syntax.
    pub format: &'static str,
    pub needs: Needs,
    /// Facts that are true of every message of this format.
    pub implies: [Option<(Fact, &'static str)>; 3],
    /// The rule does not apply to a line that syslog marks as a program's. A daemon is no job.
    pub is_only_for_jobs: bool,
    /// How long the kernel waits before it prints the message, where the message does not say.
    pub wait_s: f64,
    pub sign: Option<Sign>,
}

impl Rule {
    pub const fn new(action: Action, anchors: &'static str, format: &'static str) -> Self {
        Self {
            action,
            anchors,
            format,
            needs: Needs::Nothing,
            implies: [None; 3],
            is_only_for_jobs: false,
            wait_s: 0.0,
            sign: None,
        }
    }

    pub const fn on_device(mut self) -> Self {
        self.needs = Needs::Device;
        self
    }

    pub const fn on_rdma_device(mut self) -> Self {
        self.needs = Needs::RdmaDevice;
        self
    }

    pub const fn if_it_complains(mut self) -> Self {
        self.needs = Needs::Complaint;
        self
    }

    pub const fn unless_chatter(mut self) -> Self {
        self.needs = Needs::NoChatter;
        self
    }

    /// Adds a fact that the format implies. A rule can have three.
    pub const fn with(mut self, fact: Fact, value: &'static str) -> Self {
        self.implies = [Some((fact, value)), self.implies[0], self.implies[1]];
        self
    }

    /// Says which library or consumer prints the message.
    pub const fn by(self, ulp: &'static str) -> Self {
        self.with(Fact::Ulp, ulp)
    }

    pub const fn ending(self, ending: Ending) -> Self {
        self.with(Fact::Ending, ending.into_str())
    }

    pub const fn only_for_jobs(mut self) -> Self {
        self.is_only_for_jobs = true;
        self
    }

    pub const fn sign_of(mut self, sign: Sign) -> Self {
        self.sign = Some(sign);
        self
    }

    pub const fn after_waiting(mut self, seconds: f64) -> Self {
        self.wait_s = seconds;
        self
    }
}

pub const fn event(kind: Kind, anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Event(kind), anchors, format)
}

pub const fn echo(kind: Kind, anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Echo(kind), anchors, format)
}

pub const fn detail(kind: Kind, anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Detail(kind), anchors, format)
}

pub const fn aside(kind: Kind, anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Aside(kind), anchors, format)
}

pub const fn context(anchors: &'static str, format: &'static str) -> Rule {
    Rule::new(Action::Context, anchors, format)
}
