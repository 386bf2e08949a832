//! Dates the kernel's messages. NTP slews the run's clock and not the log's, so after months of
//! uptime the two lie minutes apart.

use std::collections::BTreeMap;
use std::time::Duration;

use qptrace_explain::Explanation;
use qptrace_trace::{BootTime, Header};

use crate::render::json;

/// A smaller change of the lag is not worth keeping.
const LEAST_CHANGE_NS: u64 = 10_000_000;
/// Beyond this many readings of the lag, the oldest is dropped.
const KEPT: usize = 4096;

#[derive(Default)]
pub struct LogClock {
    /// How far the log's clock was behind, by the log's time.
    lags_ns: BTreeMap<BootTime, i64>,
}

impl LogClock {
    /// Notes that the log's clock was `lag_ns` behind when ours showed `t`.
    pub fn take(&mut self, t: BootTime, lag_ns: i64) {
        let last = self.lags_ns.last_key_value();
        if last.is_some_and(|(_, last)| last.abs_diff(lag_ns) < LEAST_CHANGE_NS) {
            self.lags_ns.pop_last();
        } else if self.lags_ns.len() == KEPT {
            self.lags_ns.pop_first();
        }
        let logged = BootTime(t.0.saturating_add_signed(lag_ns.saturating_neg()));
        self.lags_ns.insert(logged, lag_ns);
    }

    /// Turns a time of the log into ours. The lag was none at the boot, and is taken to have grown
    /// evenly between two readings.
    pub fn boot_time(&self, logged: BootTime) -> BootTime {
        let point = |(t, lag): (&BootTime, &i64)| (t.0 as f64, *lag as f64);
        let before = self.lags_ns.range(..logged).next_back();
        let (from, earlier_lag) = before.map_or((0.0, 0.0), point);
        let mut lag = earlier_lag;
        if let Some((to, later_lag)) = self.lags_ns.range(logged..).next().map(point) {
            lag += (later_lag - earlier_lag) * (logged.0 as f64 - from) / (to - from).max(1.0);
        }
        BootTime(logged.0.saturating_add_signed(lag as i64))
    }

    /// Gives a wall time to each event of the header's boot for which the log has only an uptime.
    pub fn give_wall_times(&self, log: &mut Explanation, header: &Header) {
        for event in &mut log.events {
            if event.boot == 0
                && event.time.is_none()
                && let Some(seconds) = event.uptime_s
                && let Ok(uptime) = Duration::try_from_secs_f64(seconds)
            {
                event.time = Some(json::time(header, self.boot_time(BootTime(0) + uptime)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_moved_by_the_lag_of_its_own_time() {
        let (mut clock, at) = (LogClock::default(), |second: u64| {
            BootTime(second * 1_000_000_000)
        });
        assert_eq!(clock.boot_time(at(7)), at(7));
        clock.take(at(1_010), 10_000_000_000);
        clock.take(at(1_990), -10_000_000_000);
        let moved = [0, 500, 1_000, 1_500, 3_000].map(|second| clock.boot_time(at(second)));
        assert_eq!(moved, [0, 505, 1_010, 1_500, 2_990].map(at));
    }
}
