//! What a port's counters say while queues stand still on it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use qptrace_trace::counters::Sign;
use qptrace_trace::{BootTime, PortReading, SATURATED, millis};

use crate::finding::{Credits, MovedCounters, Party};

/// A reading from before a stall began still tells of the port, if not by much more than this.
const READING_KEEPS: Duration = Duration::from_secs(5);
/// Longer than the longest pause that a receiver may ask for with an RNR NAK, which is 655 ms.
const RNR_ROUND: Duration = Duration::from_millis(700);
const KEPT_READINGS: usize = 16;
/// A port is read again once the wait has grown by this part, and at least this often.
const BACKOFF: u32 = 4;
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Counters {
    /// The helper reads them several times for each question.
    readings: VecDeque<PortReading>,
    /// The first reading that gave the present `port_xmit_data`, and the one before it.
    flat_since: Option<BootTime>,
    grew_after: Option<BootTime>,
}

fn growth<'a>(from: &PortReading, to: &'a PortReading) -> impl Iterator<Item = (&'a str, u64)> {
    let grown = |(name, count): (&'a String, &u64)| {
        let growth = count.checked_sub(*from.counters.get(name)?)?;
        (growth > 0).then_some((name.as_str(), growth))
    };
    to.counters.iter().filter_map(grown)
}

/// By how much the counters of one sign have grown.
fn count(sign: Sign, from: &PortReading, to: &PortReading) -> u64 {
    let own = growth(from, to).filter(|(name, _)| to.sign_of(name) == Some(sign));
    own.fold(0, |sum, (_, count)| sum.saturating_add(count))
}

fn shows(sign: Sign, from: &PortReading, to: &PortReading) -> bool {
    // Soft-RoCE's timer runs on while it sits out an RNR NAK, and a reading may fall between the two.
    let explained = match (sign, count(Sign::PeerNotReady, from, to)) {
        (Sign::Timeout, naks @ 1..) => naks.saturating_add(1),
        _ => 0,
    };
    count(sign, from, to) > explained
}

impl Counters {
    pub fn take(&mut self, reading: PortReading) {
        let last = self.readings.back();
        if last.is_none_or(|last| last.port_xmit_data != reading.port_xmit_data) {
            let last =
                last.filter(|last| last.port_xmit_data.and(reading.port_xmit_data).is_some());
            self.grew_after = last.map(|last| last.t);
            self.flat_since = Some(reading.t).filter(|_| reading.counts_data());
        }
        if self.readings.len() == KEPT_READINGS {
            self.readings.pop_front();
        }
        self.readings.push_back(reading);
    }

    /// The last two readings, if they are of one question.
    fn pair(&self, stalled_since: BootTime) -> Option<[&PortReading; 2]> {
        let mut newest = self
            .readings
            .iter()
            .rev()
            .zip(self.readings.iter().rev().skip(1));
        let (second, first) =
            newest.find(|(second, first)| second.t.since(first.t) < READING_KEEPS / 2)?;
        (stalled_since.since(first.t) <= READING_KEEPS).then_some([first, second])
    }

    /// The same, if both are from within the stall.
    pub fn pair_since(&self, stalled_since: BootTime) -> Option<[&PortReading; 2]> {
        self.pair(stalled_since)
            .filter(|[first, _]| first.t >= stalled_since)
    }

    /// Whether to read them again for something that has lasted since then.
    pub fn are_due(&self, since: BootTime, now: BootTime) -> bool {
        let pause = (now.since(since) / BACKOFF).min(LONGEST_PAUSE);
        let last = self.readings.back();
        last.is_none_or(|last| last.t < since || now.since(last.t) >= pause)
    }

    /// For how long, by the last reading, it has sent nothing.
    pub fn flat_for(&self) -> Option<Duration> {
        Some(self.readings.back()?.t.since(self.flat_since?))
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

    /// Whether the port has waited for its switch, by two readings from within the stall.
    pub fn credits(&self, stalled_since: BootTime) -> Credits {
        let Some([first, second]) = self.pair_since(stalled_since) else {
            return Credits::Unread;
        };
        match (first.port_xmit_wait, second.port_xmit_wait) {
            (None, _) | (_, None) => Credits::Unread,
            (SATURATED, SATURATED) => Credits::Saturated,
            (before, after) if before == after => Credits::NotWaiting,
            // It may have wrapped, or been cleared, so a lower value is a change too.
            _ => Credits::Waiting,
        }
    }

    /// Whether the sign has shown in the last round of retries that was read, since then.
    /// `None` until a whole round has been read.
    pub fn still_show(&self, sign: Sign, since: BootTime) -> Option<bool> {
        let last = self.readings.back()?;
        let mut earlier = self.readings.iter().rev().take_while(|own| own.t >= since);
        let before = earlier.find(|own| last.t.since(own.t) >= RNR_ROUND)?;
        Some(shows(sign, before, last))
    }

    /// Those that have grown between the readings since then.
    pub fn moved(
        &self,
        since: BootTime,
        is_ethernet: bool,
        rc_stall_after: Duration,
    ) -> Option<MovedCounters> {
        let first = self.readings.iter().find(|own| own.t >= since)?;
        let last = self.readings.back().filter(|last| last.t > first.t)?;
        let grew = growth(first, last).map(|(name, count)| (name.to_owned(), count));
        let mut moved = MovedCounters {
            over_ms: millis(last.t.since(first.t)),
            grew: BTreeMap::from_iter(grew),
            point_to: None,
        };
        let mut names = last.counters.keys();
        let counts_retries = names.any(|name| last.sign_of(name) == Some(Sign::Timeout));
        let is_silent = counts_retries && self.flat_for() >= Some(rc_stall_after);
        let show = |sign| shows(sign, first, last);
        // On Ethernet the switch holds a port back by pause frames, which come first below.
        let is_free_to_send = is_ethernet || self.credits(since) == Credits::NotWaiting;
        moved.point_to = match () {
            () if show(Sign::BadLink) => Some(Party::Link),
            () if show(Sign::Loss) => Some(Party::Path),
            // A busy port is paused all the time, so that says less than a missing answer does.
            () if show(Sign::Timeout) => Some(Party::PeerOrPath),
            () if show(Sign::PeerNotReady) => Some(Party::Peer),
            () if show(Sign::Pause) => Some(Party::Path),
            () if is_silent && is_free_to_send => Some(Party::Adapter),
            () => None,
        };
        (!moved.grew.is_empty() || moved.point_to.is_some()).then_some(moved)
    }
}
