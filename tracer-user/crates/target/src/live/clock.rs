//! The kernel's clocks.

use std::time::Duration;

use nix::time::ClockId;
use qptrace_trace::BootTime;

fn read(clock: ClockId) -> Duration {
    // These clocks exist on every Linux, so the call cannot fail.
    clock.now().map(Duration::from).unwrap_or_default()
}

pub fn now() -> BootTime {
    BootTime(0) + read(ClockId::CLOCK_MONOTONIC)
}

/// Nanoseconds from 1970 to the boot. Being preempted between two clocks would look like a step,
/// so the quickest of a few readings counts.
pub fn wall_offset_ns() -> i64 {
    let measure = |_| {
        let before = now();
        let wall = read(ClockId::CLOCK_REALTIME);
        let took = now().since(before);
        (took, wall.as_nanos() as i64 - before.0 as i64)
    };
    (0..3).map(measure).min().map_or(0, |(_, offset)| offset)
}

/// What NTP has added to the time since boot. The clock of the kernel's log lacks that amount.
pub fn slew_ns() -> i64 {
    now().0 as i64 - read(ClockId::CLOCK_MONOTONIC_RAW).as_nanos() as i64
}

/// The CPU time that this process has used.
pub fn cpu_time() -> Duration {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID)
}

/// The length of a jiffy, which is the resolution of the coarse clock.
pub fn jiffy() -> Duration {
    let resolution = ClockId::CLOCK_MONOTONIC_COARSE.res();
    resolution.map(Duration::from).unwrap_or_default()
}
