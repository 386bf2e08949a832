//! Which kind of probe suits a hook's traffic.
//!
//! fentry costs a third of a kprobe, but the kernel will not unload a module that has fentry,
//! and an operator restarts a driver just when its queues have stopped. So a hook has fentry only
//! while it is busy.

use std::time::Duration;

use qptrace_trace::BootTime;

use super::attach::Probe;

const BUSY_CALLS_PER_SECOND: f64 = 500.0;
const QUIET_CALLS_PER_SECOND: f64 = 50.0;
/// How long a hook must be quiet to lose fentry. Each change patches the kernel's code, so this time
/// doubles whenever the hook goes back to a kprobe.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);
const MOST_DOUBLINGS: u32 = 4;

#[derive(Default)]
pub struct Pace {
    last: Option<Reading>,
    /// The last time at which the hook was not quiet.
    last_loud: BootTime,
    /// How often the hook has gone back from fentry to a kprobe.
    retreats: u32,
}

struct Reading {
    at: BootTime,
    hits: u64,
}

impl Pace {
    /// The probe to change to, if any. `hits` is the hook's total so far.
    pub fn advise(&mut self, now: BootTime, hits: u64, current: Probe) -> Option<Probe> {
        let last = self.last.replace(Reading { at: now, hits })?;
        let rate = hits.saturating_sub(last.hits) as f64 / now.since(last.at).as_secs_f64();
        if rate >= QUIET_CALLS_PER_SECOND {
            self.last_loud = now;
        }
        let patience = FIRST_PATIENCE * (1 << self.retreats.min(MOST_DOUBLINGS));
        match current {
            Probe::Kprobe if rate >= BUSY_CALLS_PER_SECOND => Some(Probe::Fentry),
            Probe::Fentry if now.since(self.last_loud) >= patience => {
                self.retreats += 1;
                Some(Probe::Kprobe)
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which the probe changes, given the calls in each.
    fn changes(calls_each_second: &[u64]) -> Vec<(u64, Probe)> {
        let (mut pace, mut probe, mut hits) = (Pace::default(), Probe::Kprobe, 0);
        let mut changes = Vec::new();
        for (second, calls) in (0..).zip(calls_each_second) {
            hits += calls;
            if let Some(next) = pace.advise(BootTime(second * 1_000_000_000), hits, probe) {
                probe = next;
                changes.push((second, next));
            }
        }
        changes
    }

    #[test]
    fn light_traffic_never_pins_the_module() {
        assert_eq!(changes(&[0, 400, 400, 400, 0, 0]), []);
    }

    #[test]
    fn the_module_is_let_go_soon_after_traffic_stops_and_later_each_time() {
        let expected = [
            (1, Probe::Fentry),
            (4, Probe::Kprobe),
            (5, Probe::Fentry),
            (9, Probe::Kprobe),
        ];
        assert_eq!(changes(&[0, 9000, 100, 0, 0, 9000, 0, 0, 0, 0]), expected);
    }
}
