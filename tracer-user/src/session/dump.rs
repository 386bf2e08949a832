//! A scan of a crash dump: one pass, since a dump is one instant, and the diagnosis of its log.

use std::time::Duration;

use super::replay::LogClock;
use super::{Ended, Options, Run, StartError};
use crate::detect::Finding;
use crate::explain::{Explainer, Explanation};
use crate::target::dump::{Dump, DumpTarget};
use crate::trace::Destination;

pub struct Scanned {
    pub ended: Ended,
    pub news: Vec<Finding>,
    pub warnings: Vec<String>,
    pub log_clock: LogClock,
}

/// `None` if no message can be read. The scan then says why.
pub fn explain_log(dump: &Dump) -> Option<Explanation> {
    let ((messages, _), mut explainer) = (dump.log(), Explainer::new());
    for message in &messages {
        explainer.push_message(Duration::from_nanos(message.t.0), &message.text);
    }
    (!messages.is_empty()).then(|| explainer.finish())
}

pub fn open(dump: Dump) -> anyhow::Result<DumpTarget> {
    DumpTarget::open(dump, super::run::wanted())
}

pub fn scan(
    target: DumpTarget,
    mut options: Options,
    destination: Option<Destination>,
) -> Result<Scanned, StartError> {
    options.settings.instant = true;
    let mut run = Run::saved(Box::new(target), options, destination)?;
    let passed = run.pass(true);
    run.end(None);
    let mut log_clock = LogClock::default();
    if let Some(lag_ns) = run.log_lag_ns() {
        log_clock.take(passed.t, lag_ns);
    }
    let (detector, trace) = (run.detector, run.trace);
    Ok(Scanned {
        ended: Ended { detector, trace },
        news: passed.news,
        log_clock,
        warnings: passed.warnings,
    })
}
