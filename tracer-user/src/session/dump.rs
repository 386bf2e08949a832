//! A scan of a crash dump: one pass, since a dump is one instant, and the diagnosis of its log.

use std::time::Duration;

use qptrace_detect::Finding;
use qptrace_explain::{Explainer, Explanation};
use qptrace_target::dump::{Dump, DumpTarget};
use qptrace_trace::Destination;

use super::replay::LogClock;
use super::{Ended, Options, Run, StartError};

pub struct Scanned {
    pub ended: Ended,
    pub news: Vec<Finding>,
    pub warnings: Vec<String>,
    pub log_clock: LogClock,
}

/// Diagnoses the dump's log. Returns `None` if no message can be read, and the scan then says why.
pub fn explain_log(dump: &Dump) -> Option<Explanation> {
    let (messages, _) = dump.log();
    let mut explainer = Explainer::new();
    for message in &messages {
        explainer.push_message(Duration::from_nanos(message.t.0), &message.text);
    }
    (!messages.is_empty()).then(|| explainer.finish())
}

/// Opens a dump for a scan. `log` is the diagnosis of the dump's log.
pub fn open(dump: Dump, log: Option<&Explanation>) -> anyhow::Result<DumpTarget> {
    let target = DumpTarget::open(dump, super::run::wanted())?;
    Ok(target.with_doubt(log.and_then(doubt_from).map(str::to_owned)))
}

/// Returns why clean queues do not clear this node. A driver that has given up on a queue, or has reset
/// its card, leaves nothing stuck behind, so the log may be the only sign of the fault.
fn doubt_from(log: &Explanation) -> Option<&'static str> {
    match log.rdma_related {
        Some(true) => {
            Some("the kernel's log shows an RDMA incident, and a dump cannot show that it was over")
        }
        None if log.unrecognized_rdma_errors > 0 => {
            Some("the kernel's log has RDMA errors that qptrace does not know")
        }
        _ => None,
    }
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
    let Run {
        detector, trace, ..
    } = run;
    Ok(Scanned {
        ended: Ended { detector, trace },
        news: passed.news,
        log_clock,
        warnings: passed.warnings,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn doubt(message: &str) -> Option<&'static str> {
        let mut explainer = Explainer::new();
        explainer.push_message(Duration::from_secs(90), message);
        doubt_from(&explainer.finish())
    }

    #[test]
    fn rdma_trouble_in_the_log_is_a_doubt_and_a_requested_crash_is_none() {
        let incident = doubt("ib0: transmit timeout: latency 1500 msecs");
        assert!(incident.is_some_and(|doubt| doubt.contains("incident")));
        assert!(doubt("mlx5_core 0000:3b:00.0: the flux capacitor failed").is_some());
        let requested = "Kernel panic - not syncing: sysrq triggered crash";
        assert_eq!(doubt(requested), None);
    }
}
