//! Keeps the digest of a run beside its trace. The digest outlasts the pieces that are rotated away.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use qptrace_detect::fleet::{Chronicle, Digest};
use qptrace_detect::{Detector, Finding};
use qptrace_trace::{BootTime, Destination, Header, OutputPath};

use super::Background;
use crate::render::prose;

const PERIOD: Duration = Duration::from_secs(30);
/// News is written at once, unless it follows other news within this.
const LEAST_PERIOD: Duration = Duration::from_secs(1);
const DISK_PATIENCE: Duration = Duration::from_secs(2);

pub struct Index {
    chronicle: Chronicle,
    digests: Background<Digest>,
    written: Option<BootTime>,
    has_news: bool,
}

impl Index {
    /// Only a trace in a directory gets an index. Whoever names one file expects no other.
    pub fn start(destination: Destination, header: &Header) -> io::Result<Self> {
        let chronicle = Chronicle::new(header, prose::headline);
        let header = header.clone();
        let digests = Background::spawn("index", move |digests: &Background<Digest>| {
            let Some(trace) = destination.name_in_directory(&header) else {
                return;
            };
            let path = trace.with_extension("").with_extension("index");
            for digest in digests.messages() {
                save(&path, &digest);
            }
        })?;
        Ok(Self {
            chronicle,
            digests,
            written: None,
            has_news: false,
        })
    }

    pub fn update(&mut self, detector: &Detector, news: &[Finding]) {
        self.chronicle.take(news, detector);
        self.has_news |= !news.is_empty();
        let period = if self.has_news { LEAST_PERIOD } else { PERIOD };
        let now = detector.now();
        if self
            .written
            .is_none_or(|written| now.since(written) >= period)
        {
            self.written = Some(now);
            self.has_news = false;
            self.digests.replace(self.chronicle.digest(detector));
        }
    }

    pub fn finish(self, detector: &Detector) {
        self.digests.replace(self.chronicle.digest(detector));
        self.digests.finish(DISK_PATIENCE);
    }
}

/// An index that cannot be replaced stays: `report` checks it against the trace, and it may be all
/// that is left of an incident whose pieces were rotated away.
fn save(path: &Path, digest: &Digest) {
    let Ok(place) = OutputPath::resolve(path) else {
        return;
    };
    let saved = place.replace(|file| {
        file.write_all(&[serde_json::to_vec(digest)?, vec![b'\n']].concat())?;
        file.sync_data()
    });
    if saved.is_ok() {
        let _ = place.sync_name();
    }
}
