//! What a live run leaves for other runs of qptrace, and takes from them. It goes on without any
//! of this that cannot be started.

use std::time::Duration;

use qptrace_detect::{Detector, Finding};
use qptrace_sample::sampler::Selection;
use qptrace_trace::{BootTime, Destination, Header, Record};

use super::index::Index;
use super::recent::{self, Recaller};
use super::run_directory::{DIRECTORY, PATIENCE};
use super::stalls::{self, Asker};

#[derive(Default)]
pub struct Companions {
    asker: Option<Asker>,
    /// With how far the scan looks back.
    recaller: Option<(Recaller, Duration)>,
    stalls: Option<stalls::Publisher>,
    recent: Option<recent::Publisher>,
    index: Option<Index>,
}

impl Companions {
    pub fn start(header: &Header, destination: Option<Destination>) -> Self {
        match header.settings.mode().looks_back() {
            Some(recent) => Self::of_scan(recent),
            None => Self::of_watch(header, destination),
        }
    }

    fn of_scan(recent: Duration) -> Self {
        let mut companions = Self {
            asker: Asker::start(DIRECTORY.into()).ok(),
            ..Self::default()
        };
        if !recent.is_zero() {
            companions.recaller = Recaller::start(DIRECTORY.into()).ok().zip(Some(recent));
        }
        companions
    }

    fn of_watch(header: &Header, destination: Option<Destination>) -> Self {
        let mut companions = Self {
            stalls: stalls::Publisher::start(DIRECTORY.into()).ok(),
            ..Self::default()
        };
        let Some(destination) = destination else {
            return companions;
        };
        // A watch that keeps a history is the node's service. One of a reproduction drains no node.
        if destination.name_in_directory(header).is_some() {
            companions.recent = recent::Publisher::start(DIRECTORY.into()).ok();
        }
        companions.index = Index::start(destination, header).ok();
        companions
    }

    /// Before the tick of the pass at `t`.
    pub fn date_stalls(&mut self, t: BootTime, records: &mut Vec<Record>) {
        if let Some(asker) = self.asker.take() {
            asker.date(t, PATIENCE, records);
        }
    }

    /// Before the last tick, when the scan has made its own findings.
    pub fn recall(&mut self, started: BootTime, selection: &Selection) -> Vec<Record> {
        match self.recaller.take() {
            Some((recaller, recent)) => recaller.recall(started, recent, PATIENCE, selection),
            None => Vec::new(),
        }
    }

    pub fn update(&mut self, detector: &Detector, news: &[Finding]) {
        if let Some(stalls) = &mut self.stalls {
            stalls.update(detector, news);
        }
        if let Some(recent) = &mut self.recent {
            recent.update(detector, news);
        }
        if let Some(index) = &mut self.index {
            index.update(detector, news);
        }
    }

    pub fn finish(self, detector: &Detector) {
        if let Some(stalls) = self.stalls {
            stalls.finish();
        }
        if let Some(recent) = self.recent {
            recent.finish();
        }
        if let Some(index) = self.index {
            index.finish(detector);
        }
    }
}
