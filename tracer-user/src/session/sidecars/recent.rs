//! How a scan learns of the faults that the service saw, and that may be over by now. The service
//! keeps its latest findings in a file of `/run`, and leaves it there for when it is restarted.

use std::cmp::Reverse;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use qptrace_detect::{Detector, Finding, Outcome};
use qptrace_sample::sampler::Selection;
use qptrace_trace::{BootTime, Recalled, Record};

use super::run_directory::{self, FileKind, PATIENCE, Reading};
use crate::session::outputs::Background;

const FILES: FileKind = FileKind {
    prefix: "recent-",
    left_over_after: Duration::from_secs(7 * 24 * 3600),
};
/// Each scope has a limit of its own, so that a job's many findings cannot push out one of the node.
const KEPT_OF_EACH_SCOPE: usize = 16;
/// While a finding lasts, its age is written this often. News is written at once.
const PERIOD: Duration = Duration::from_secs(5);
/// If an ongoing finding was last written longer ago than this, its service has stopped.
const FRESH: Duration = Duration::from_secs(15);

/// Writes the service's file.
pub struct Publisher {
    findings: Background<Vec<Recalled>>,
    /// When to write the file again. `None` while no finding lasts.
    due: Option<BootTime>,
}

fn latest_findings(detector: &Detector) -> Vec<Recalled> {
    let mut findings: Vec<_> = detector.findings().collect();
    let now = detector.now();
    findings.sort_by_key(|finding| (finding.scope, Reverse(finding.ended.unwrap_or(now))));
    let mut latest = Vec::new();
    for of_scope in findings.chunk_by(|first, second| first.scope == second.scope) {
        let recalled = of_scope.iter().filter_map(|finding| finding.to_recall(now));
        latest.extend(recalled.take(KEPT_OF_EACH_SCOPE));
    }
    latest
}

impl Publisher {
    pub fn start(directory: PathBuf) -> io::Result<Self> {
        let findings = Background::spawn("recent", move |queue: &Background<Vec<Recalled>>| {
            FILES.remove_left_over(&directory);
            for findings in queue.messages() {
                let _ = FILES.publish(&directory, &findings);
            }
        })?;
        Ok(Self {
            findings,
            due: None,
        })
    }

    pub fn update(&mut self, detector: &Detector, news: &[Finding]) {
        let t = detector.now();
        if !news.is_empty() || self.due.is_some_and(|due| t >= due) {
            let findings = latest_findings(detector);
            let is_troubled = findings.iter().any(|finding| finding.ended.is_none());
            self.due = is_troubled.then_some(t + PERIOD);
            self.findings.replace(findings);
        }
    }

    pub fn finish(self) {
        self.findings.finish(PATIENCE);
    }
}

/// Reads the services' files for a scan.
pub struct RecentReader {
    files: Reading<Vec<Recalled>>,
    /// How far the scan looks back.
    recent: Duration,
}

impl RecentReader {
    pub fn start(directory: PathBuf, recent: Duration) -> io::Result<Self> {
        let files = run_directory::start_reading(FILES, directory)?;
        Ok(Self { files, recent })
    }

    /// Returns the selected findings that lasted into the recent time before `t`, the oldest first.
    pub fn recall(self, t: BootTime, patience: Duration, selection: &Selection) -> Vec<Record> {
        let mut findings: Vec<_> = self.files.finish(patience).into_iter().flatten().collect();
        for finding in &mut findings {
            // Nobody saw how the fault went on, and only progress that was seen is recovery.
            if finding.ended.is_none() && t.since(finding.t) > FRESH {
                finding.ended = Some(finding.t);
                finding.outcome = Outcome::Destroyed.name().to_owned();
            }
        }
        findings.retain(|finding| {
            let is_recent = finding
                .ended
                .is_none_or(|ended| t.since(ended) <= self.recent);
            is_recent && is_selected(finding, selection)
        });
        findings.sort_by_key(|finding| finding.since);
        let records = findings.into_iter().map(Box::new).map(Record::Recalled);
        records.collect()
    }
}

fn is_selected(finding: &Recalled, selection: &Selection) -> bool {
    match (&finding.queue, &finding.device) {
        (Some(queue), _) => selection.has(queue),
        (None, Some(device)) => {
            selection.has_device(device) && selection.has_port(device, finding.port)
        }
        (None, None) => selection.devices.is_empty(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn second(second: u64) -> BootTime {
        BootTime(second * 1_000_000_000)
    }

    /// The outcome that a scan at 1,000 s is told of, with a `--recent` of 600 s.
    fn recalled(written: u64, ended: Option<u64>, devices: &[&str]) -> Option<String> {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("qptrace");
        let finding = Recalled {
            t: second(written),
            outcome: ended.map_or("ongoing", |_| "recovered").to_owned(),
            ended: ended.map(second),
            device: Some("mlx5_0".to_owned()),
            ..Recalled::default()
        };
        FILES.publish(&directory, &vec![finding]).unwrap();
        let selection = Selection {
            devices: devices.iter().map(|name| name.to_string()).collect(),
            ..Selection::default()
        };
        let reader = RecentReader::start(directory, Duration::from_secs(600)).unwrap();
        match reader
            .recall(second(1000), Duration::MAX, &selection)
            .pop()?
        {
            Record::Recalled(finding) => Some(finding.outcome),
            _ => None,
        }
    }

    #[test]
    fn a_finding_is_recalled_if_it_is_selected_and_lasted_into_the_recent_time() {
        assert_eq!(recalled(500, Some(400), &[]).unwrap(), "recovered");
        assert_eq!(recalled(500, Some(399), &[]), None);
        assert_eq!(recalled(500, Some(400), &["mlx5_1"]), None);
    }

    #[test]
    fn what_a_stopped_service_left_ongoing_has_not_recovered_and_ages_out() {
        assert_eq!(recalled(995, None, &[]).unwrap(), "ongoing");
        assert_eq!(recalled(900, None, &[]).unwrap(), "destroyed");
        assert_eq!(recalled(300, None, &[]), None);
    }
}
