//! The kernel's clocks.

use std::time::Duration;

use nix::time::ClockId;

use crate::trace::BootTime;

fn read(clock: ClockId) -> Duration {
    // These clocks exist on every Linux, so the call cannot fail.
    clock.now().map(Duration::from).unwrap_or_default()
}

pub fn now() -> BootTime {
    BootTime(0) + read(ClockId::CLOCK_MONOTONIC)
}

/// Nanoseconds from 1970 to the boot.
pub fn wall_offset_ns() -> i64 {
    read(ClockId::CLOCK_REALTIME).as_nanos() as i64 - now().0 as i64
}

/// The CPU time that this process has used.
pub fn cpu_time() -> Duration {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID)
}

/// Ties jiffies, in which the flight recorder keeps time, to boot time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Jiffies {
    pub jiffies: u32,
    pub at: BootTime,
    pub length: Duration,
}

impl Jiffies {
    /// The coarse clock moves once a jiffy.
    pub fn length() -> Duration {
        let resolution = ClockId::CLOCK_MONOTONIC_COARSE.res();
        resolution.map(Duration::from).unwrap_or_default()
    }

    pub fn boot_time(&self, jiffies: u32) -> BootTime {
        let ahead = i64::from(jiffies.wrapping_sub(self.jiffies).cast_signed());
        let nanos = ahead * self.length.as_nanos() as i64;
        BootTime(self.at.0.saturating_add_signed(nanos))
    }
}
