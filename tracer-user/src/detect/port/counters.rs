//! What a port's counters say while queues stand still on it.

use std::time::Duration;

use crate::trace::{BootTime, PortReading};

/// A reading from before a stall began still tells of the port, if not by much more than this.
const READING_KEEPS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Counters {
    /// The helper reads them twice for each question.
    pair: Vec<PortReading>,
    /// The first reading that gave the present `port_xmit_data`, and the one before it.
    flat_since: Option<BootTime>,
    grew_after: Option<BootTime>,
}

impl Counters {
    pub fn take(&mut self, reading: PortReading) {
        let last = self.pair.last();
        if last.is_none_or(|last| last.port_xmit_data != reading.port_xmit_data) {
            let last =
                last.filter(|last| last.port_xmit_data.and(reading.port_xmit_data).is_some());
            self.grew_after = last.map(|last| last.t);
            self.flat_since = Some(reading.t).filter(|_| reading.counts_data());
        }
        if self.pair.len() == 2 {
            self.pair.clear();
        }
        self.pair.push(reading);
    }

    pub fn pair(&self, stalled_since: BootTime) -> Option<&[PortReading; 2]> {
        let pair: &[_; 2] = self.pair.as_slice().try_into().ok()?;
        (stalled_since.since(pair[0].t) <= READING_KEEPS).then_some(pair)
    }

    /// For how long, by the last reading, it has sent nothing.
    pub fn flat_for(&self) -> Option<Duration> {
        Some(self.pair.last()?.t.since(self.flat_since?))
    }

    /// Whether it has sent since the stall began, and still did when it was last read.
    pub fn show_sending(&self, stalled_since: BootTime, stall_after: Duration) -> bool {
        self.grew_after >= Some(stalled_since)
            && self.flat_for().is_some_and(|flat| flat < stall_after)
    }

    pub fn show_no_credits(&self, stalled_since: BootTime) -> bool {
        self.pair(stalled_since).is_some_and(|[first, second]| {
            first.port_xmit_wait.is_some()
                && second.port_xmit_wait > first.port_xmit_wait
                && second.counts_data()
                && second.port_xmit_data == first.port_xmit_data
        })
    }
}
