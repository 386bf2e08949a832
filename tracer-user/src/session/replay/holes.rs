//! Collects the times in which a trace lacks records.

use qptrace_trace::{BootTime, Record};

/// Holes beyond this many are merged into the last.
const KEPT: usize = 256;

#[derive(Default)]
pub struct Holes {
    spans: Vec<(BootTime, BootTime)>,
    /// The time of the pass before the latest hole, until another pass has followed that hole.
    open_since: Option<BootTime>,
}

impl Holes {
    pub fn follow(&mut self, record: &Record, last_pass: BootTime) {
        match record {
            Record::Missing { .. } | Record::Frame { dropped: 1.., .. } => {
                self.open_since = Some(last_pass);
            }
            Record::Tick { t, .. } => self.close(*t),
            _ => {}
        }
    }

    fn close(&mut self, until: BootTime) {
        let Some(since) = self.open_since.take() else {
            return;
        };
        match self.spans.get_mut(KEPT - 1) {
            Some((_, end)) => *end = until.max(*end),
            None => self.spans.push((since, until.max(since))),
        }
    }

    pub fn finish(mut self) -> Vec<(BootTime, BootTime)> {
        if let Some(since) = self.open_since {
            self.close(since);
        }
        self.spans
    }
}
