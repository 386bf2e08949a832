//! What a live run leaves for other runs of qptrace, and takes from them. It goes on without any
//! of this that cannot be started.

use super::index::Index;
use super::stalls::{self, Asker, Publisher};
use crate::detect::{Detector, Finding};
use crate::trace::{BootTime, Destination, Header, Record};

#[derive(Default)]
pub struct Companions {
    asker: Option<Asker>,
    publisher: Option<Publisher>,
    index: Option<Index>,
}

impl Companions {
    pub fn start(header: &Header, destination: Option<Destination>) -> Self {
        let (is_scan, directory) = (
            header.settings.recent_ms.is_some(),
            stalls::DIRECTORY.into(),
        );
        match is_scan {
            true => Self {
                asker: Asker::start(directory).ok(),
                ..Self::default()
            },
            false => Self {
                asker: None,
                publisher: Publisher::start(directory).ok(),
                index: destination.and_then(|destination| Index::start(destination, header).ok()),
            },
        }
    }

    /// Before the tick of the pass at `t`.
    pub fn date_stalls(&mut self, t: BootTime, records: &mut Vec<Record>) {
        if let Some(asker) = self.asker.take() {
            asker.date(t, stalls::PATIENCE, records);
        }
    }

    pub fn update(&mut self, detector: &Detector, news: &[Finding]) {
        if let Some(publisher) = &mut self.publisher {
            publisher.update(detector, news);
        }
        if let Some(index) = &mut self.index {
            index.update(detector, news);
        }
    }

    pub fn finish(self, detector: &Detector) {
        if let Some(publisher) = self.publisher {
            publisher.finish();
        }
        if let Some(index) = self.index {
            index.finish(detector);
        }
    }
}
