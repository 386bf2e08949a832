//! Keeps the hosts of a log apart, and each host's boots.

use rustc_hash::FxHashMap;

use super::boot::Boot;
use super::clock::Clock;
use super::fold::Recent;
use super::stack_report::StackReport;
use crate::framing::Message;

/// Hosts past this many share one entry.
const MAX_HOSTS: usize = 4096;
const OTHER_HOSTS: &str = "(other hosts)";
/// The kdump kernel prints its command line this soon after its banner.
const BANNER_LINES: u64 = 64;

/// Where one host's messages have got to, in its current boot.
#[derive(Default)]
pub struct Host {
    /// Indexes [`Hosts::boots`].
    pub boot: usize,
    pub boot_id: Option<u128>,
    pub clock: Clock,
    pub recent: Recent,
    /// The last line of the previous message, if that went into an event.
    pub last_event_line: Option<u64>,
    /// The oops, warning or stall report that is going on.
    pub report: Option<Box<StackReport>>,
    /// A report has been seen, so a stack with no heading is more of the same.
    pub has_had_report: bool,
    /// How many more lines may be rows of an error CQE.
    pub dump_lines: u8,
}

impl Host {
    fn in_boot(boot: usize) -> Self {
        Self {
            boot,
            ..Self::default()
        }
    }
}

#[derive(Default)]
pub struct Hosts {
    pub all: Vec<Host>,
    pub boots: Vec<Boot>,
    by_name: FxHashMap<Option<String>, usize>,
    /// The host of the previous message, which is nearly always the host of the next.
    current: Option<usize>,
}

impl Hosts {
    /// How many hosts' lines may lie between two lines of one host.
    pub fn interleaved(&self) -> u64 {
        self.by_name.len() as u64
    }

    /// Hosts with a name carry on in the next input, as in rotated logs. The nameless host ends.
    pub fn start_input(&mut self) {
        self.by_name.remove(&None);
        self.current = None;
    }

    pub fn find(&self, message: &Message) -> Option<usize> {
        // A line with no prefix at all belongs to the lines around it.
        let is_bare = message.host.is_none() && !message.framed && message.label.is_none();
        if let Some(current) = self.current
            && (is_bare || self.boots[self.all[current].boot].host == message.host)
        {
            return Some(current);
        }
        self.by_name.get(&message.host).copied()
    }

    pub fn find_or_add(&mut self, message: &Message) -> usize {
        let index = self.find(message).unwrap_or_else(|| self.add(message));
        self.current = Some(index);
        index
    }

    fn add(&mut self, message: &Message) -> usize {
        let name = if self.all.len() < MAX_HOSTS {
            message.host.clone()
        } else {
            Some(OTHER_HOSTS.to_owned())
        };
        if let Some(index) = self.by_name.get(&name) {
            return *index;
        }
        let index = self.all.len();
        self.by_name.insert(name.clone(), index);
        self.all.push(Host::in_boot(self.boots.len()));
        self.boots.push(Boot::new(name, 0));
        index
    }

    /// Starts a host's next boot. A boot that had no events leaves nothing behind.
    pub fn reboot(&mut self, index: usize, line: u64) {
        let old_index = self.all[index].boot;
        let old = &mut self.boots[old_index];
        let mut next = Boot::new(old.host.clone(), old.number);
        if self.all[index].recent.is_empty() {
            next.previous = old.previous;
            *old = next;
            self.all[index] = Host::in_boot(old_index);
        } else {
            old.ended_at_line = Some(line);
            next.number += 1;
            next.previous = Some(old_index);
            self.all[index] = Host::in_boot(self.boots.len());
            self.boots.push(next);
        }
    }

    /// Notes that the host's current boot is a kdump kernel's.
    pub fn mark_kdump(&mut self, index: usize, line: u64) {
        let boot = &mut self.boots[self.all[index].boot];
        boot.is_kdump = true;
        if let Some(crashed) = boot.previous.map(|previous| &mut self.boots[previous]) {
            // If the earlier boot ended further back, a boot with no events lies between the two.
            crashed.ended_in_kdump |= crashed
                .ended_at_line
                .is_some_and(|end| line.abs_diff(end) <= BANNER_LINES);
        }
    }
}
