//! The clock of a queue in a crash dump.

use qptrace_trace::{BootTime, Dating};

/// A dump is one instant, so a queue's age can come only from a date that the kernel kept.
#[derive(Clone, Copy)]
pub struct DumpClock {
    /// The queue's requests have been outstanding since this time, at the latest.
    pub since: BootTime,
    pub dated_by: Dating,
}
