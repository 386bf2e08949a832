//! What is known of one port: whether it is up, whether it sends, and whether it is answered.

mod counters;
mod down;
mod expected;
mod legs;
mod stalled;
mod starved;

use std::collections::BTreeMap;

use qptrace_trace::codes::IbEvent;
use qptrace_trace::counters::Sign;
use qptrace_trace::{AsyncEvent, BootTime, Link, PortReading, PortState, QueueInfo, Settings};

use self::counters::Counters;
pub use self::down::PortUse;
pub use self::expected::ExpectedPorts;
use super::finding::*;
use super::findings::Findings;
use super::progress::Since;

#[derive(Default)]
pub struct Port {
    /// As it was last stated. An event tells of its state sooner.
    link: Option<Link>,
    state: Option<PortState>,
    state_at: BootTime,
    ethernet: bool,
    bonded: bool,
    counters: Counters,
    /// Every reading, and those that have only the counter of refused senders too.
    refusals: Counters,
    /// True once the port was seen active, or a consumer's send was seen to leave it.
    was_seen_working: bool,
    /// When a send last left it, and when another host last answered one.
    last_sent: Option<BootTime>,
    last_answered: Option<BootTime>,
    /// When a request last completed without leaving the adapter.
    last_local: Option<BootTime>,
    down: down::Down,
    legs: legs::DeadLegs,
    stalled: stalled::Stalled,
    starved: starved::Starved,
}

/// Where and when a port is judged.
pub struct PortMoment<'a> {
    pub t: BootTime,
    pub settings: &'a Settings,
    pub device: &'a str,
    pub number: u32,
    /// The adapter's `device-fatal`.
    pub fatal: Option<FindingId>,
}

impl Port {
    pub fn take_link(&mut self, link: &Link, t: BootTime, is_first_look: bool) {
        (self.ethernet, self.bonded) = (link.ethernet, link.bonded);
        // More may become known of it before the core has heard what an event has told us.
        if self
            .link
            .as_ref()
            .is_none_or(|known| known.state != link.state || self.state_at < t)
        {
            self.take_state(&link.state, t, is_first_look);
        }
        if link.disabled {
            self.down.note_disabled(t);
        }
        self.legs.follow(link, t, is_first_look);
        self.link = Some(link.clone());
    }

    /// An event says at once what the core's cache says a moment later.
    pub fn take_event(&mut self, event: &AsyncEvent, t: BootTime) {
        match event {
            AsyncEvent::Ib(IbEvent::PortErr) => self.take_state(&PortState::Down, t, false),
            AsyncEvent::Ib(IbEvent::PortActive) => self.take_state(&PortState::Active, t, false),
            _ => {}
        }
    }

    fn take_state(&mut self, state: &PortState, t: BootTime, is_first_look: bool) {
        let now = Since {
            t,
            is_lower_bound: is_first_look,
        };
        self.down.follow(state, now, self.was_seen_working);
        self.was_seen_working |= state.is_active();
        (self.state, self.state_at) = (Some(state.to_owned()), t);
    }

    pub fn take_reading(&mut self, reading: PortReading) {
        if !has_only_refusals(&reading) {
            self.counters.take(reading.clone());
        }
        self.refusals.take(reading);
    }

    /// A send of this queue has completed, and well.
    pub fn note_completion(&mut self, queue: &QueueInfo, t: BootTime) {
        if queue.is_local() {
            self.last_local = Some(t);
            return;
        }
        self.last_sent = Some(t);
        // An adapter may complete datagrams that a port with no link has thrown away.
        if !queue.is_management() && !self.is_down() {
            self.was_seen_working = true;
        }
        // NCCL connects a QP to itself, and only the connection manager would tell us so.
        if queue.may_retry() && (!queue.user || queue.loopback.is_some()) {
            self.last_answered = Some(t);
        }
    }

    /// Whether another host has lately answered over the one cable that all its queues use.
    pub fn is_answered(&self, after: Option<BootTime>, now: BootTime, settings: &Settings) -> bool {
        !self.bonded
            && !self.is_down()
            && self.last_answered > after
            && self
                .last_answered
                .is_some_and(|at| now.since(at) < settings.stall_after())
    }

    fn sends(&self, stalled_since: BootTime, now: BootTime, settings: &Settings) -> bool {
        let stall_after = settings.stall_after();
        self.last_sent.is_some_and(|at| now.since(at) < stall_after)
            || self.counters.show_sending(stalled_since, stall_after)
    }

    /// What it says of a queue that has stood since then.
    pub fn evidence(
        &self,
        stalled_since: BootTime,
        now: BootTime,
        settings: &Settings,
    ) -> LinkEvidence {
        LinkEvidence {
            state: self.state.clone(),
            ethernet: self.ethernet,
            bonded: self.bonded,
            sends: self.sends(stalled_since, now, settings),
            works_locally: self
                .last_local
                .is_some_and(|at| now.since(at) < settings.stall_after()),
            lacks_credits: !self.ethernet && self.counters.show_no_credits(stalled_since),
            credits: self.counters.credits(stalled_since),
            disabled: self.is_disabled(),
            dead_legs: Vec::new(),
            flap: self.down.flap_before(stalled_since),
            configured: None,
            guid: self.link.as_ref().and_then(|link| link.guid.clone()),
        }
    }

    /// Whether to ask the adapter about it, for a queue that has waited since then. A connected one
    /// passes the time `now`, since for it the counters go on telling.
    pub fn wants_readings(&self, since: BootTime, now: Option<BootTime>) -> bool {
        self.counters.pair_since(since).is_none()
            || self.stalled.has_several
            || now.is_some_and(|now| self.counters.are_due(since, now))
    }

    /// Whether to read the counter of refused senders, for a QP that has had no buffer since then.
    pub fn wants_refusals(&self, since: BootTime, now: BootTime) -> bool {
        self.refusals.are_due(since, now)
    }

    pub fn moved_counters(&self, since: BootTime, settings: &Settings) -> Option<MovedCounters> {
        self.counters
            .moved(since, self.ethernet, settings.rc_stall_after())
    }

    /// Whether peers go on answering with RNR NAKs, and those explain every timeout.
    pub fn hears_only_refusals(&self, since: BootTime) -> bool {
        let shows = |sign| self.counters.still_show(sign, since) == Some(true);
        shows(Sign::PeerNotReady) && !shows(Sign::Timeout) && !self.is_down()
    }

    pub fn attach_readings(&self, held: Option<FindingId>, findings: &mut Findings) {
        findings.revise_if(held, |finding| {
            if finding.evidence.port_readings.is_none() {
                let pair = self.counters.pair_since(finding.latest_onset());
                finding.evidence.port_readings = pair.map(|pair| {
                    // Of the other counters, only those that moved are shown.
                    let bare = |own: &PortReading| PortReading {
                        counters: BTreeMap::new(),
                        signs: BTreeMap::new(),
                        ..own.clone()
                    };
                    pair.map(bare).to_vec()
                });
            }
        });
    }
}

fn has_only_refusals(reading: &PortReading) -> bool {
    let mut names = reading.counters.keys();
    reading.state.is_none()
        && !reading.counters.is_empty()
        && names.all(|name| reading.sign_of(name) == Some(Sign::Refusal))
}
