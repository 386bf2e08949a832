//! Keeps a file of metrics fresh for node_exporter.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use qptrace_detect::{Detector, Finding};
use qptrace_trace::{BootTime, OutputPath};

use super::{Background, Console};
use crate::render::metrics::Metrics;

/// The file is written this often, and at once when there is news.
const PERIOD: Duration = Duration::from_secs(5);
const DISK_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Textfile {
    pages: Background<String>,
    /// The clone that writes the last page shares these.
    metrics: Arc<Mutex<Metrics>>,
    due: BootTime,
    stderr: Console,
}

impl Textfile {
    pub fn start(path: PathBuf, stderr: Console) -> Result<Self> {
        let name = path.display().to_string();
        let cannot_write = format!("cannot write the metrics to {name}");
        let place = OutputPath::resolve(&path).context(cannot_write.clone())?;
        ensure!(
            !place.is_special(),
            "--textfile replaces its file, and {name} is no regular file; name one such as DIR/qptrace.prom"
        );
        place.check_publishable().context(cannot_write.clone())?;
        if path.extension().is_none_or(|suffix| suffix != "prom") {
            stderr.warn(&format!(
                "node_exporter will not read {name}, as it does not end in .prom"
            ));
        }
        let warnings = stderr.clone();
        let pages = Background::spawn("textfile", move |pages: &Background<String>| {
            let mut was_failing = false;
            for page in pages.messages() {
                let result =
                    OutputPath::resolve(&path).and_then(|place| place.publish(page.as_bytes()));
                if !was_failing && let Err(error) = &result {
                    warnings.warn(&format!("{cannot_write}: {error}; still trying"));
                }
                was_failing = result.is_err();
            }
        })?;
        Ok(Self {
            pages,
            metrics: Arc::default(),
            due: BootTime(0),
            stderr,
        })
    }

    pub fn update(&mut self, detector: &Detector, news: &[Finding]) {
        if detector.now() >= self.due || !news.is_empty() {
            self.due = detector.now() + PERIOD;
            self.write(detector, news);
        }
    }

    fn write(&self, detector: &Detector, news: &[Finding]) {
        let mut metrics = self.metrics.lock().unwrap_or_else(PoisonError::into_inner);
        metrics.count(news);
        self.pages.replace(metrics.page(detector));
    }

    /// Leaves the last state in the file, marked as no longer running.
    pub fn finish(self, detector: &Detector) {
        self.write(detector, &[]);
        if self.pages.finish(DISK_PATIENCE).is_none() {
            self.stderr
                .warn("the last metrics were not written, as their file system is blocked");
        }
    }
}
