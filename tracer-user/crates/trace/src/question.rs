//! What the detector asks of whoever samples for it. Each answer comes back as a [`Record`].
//!
//! Questions are not part of the file format. A trace holds their answers, so a replay needs nobody
//! to ask.
//!
//! [`Record`]: super::Record

use super::{Qpn, QueueId};

#[derive(Clone, Debug, PartialEq)]
pub enum Question {
    /// Which request is the oldest in this queue, and since when has it waited? Host memory has the
    /// answer. The detector asks once each time that the queue stops.
    OldestRequest(QueueId),
    /// What does the adapter know of this QP? The detector repeats the question in every pass until
    /// a `Context` record answers it.
    QpContext(QpQuestion),
    /// What do all of this port's counters read?
    PortCounters(PortName),
    /// How often has this port refused a sender for lack of a buffer? That is one counter, so it
    /// costs the firmware much less than [`Question::PortCounters`].
    PortRefusals(PortName),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    pub device: String,
    pub port: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct QpQuestion {
    pub id: QueueId,
    pub device: String,
    pub port: u32,
    pub lqpn: Qpn,
    /// The size of the QP's send ring.
    pub blocks: u32,
    /// True if the QP's peer is not known yet, and the answer should name it.
    pub lacks_far_end: bool,
}
