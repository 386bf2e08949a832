//! Plays saved runs through the detector, and shows each step to one of `report`'s formats.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::detect::Detector;
use crate::explain::Explainer;
use crate::fleet::Node;
use crate::redact::Redactor;
use crate::render::json;
use crate::render::view::{Replayed, View};
use crate::trace::Record;
use crate::trace::runs::{Ending, Run};

pub struct Player<'a> {
    pub view: &'a mut dyn View,
    pub redactor: Option<Redactor>,
    /// Each file is read through what this makes of it.
    pub track: &'a dyn Fn(File) -> Box<dyn Read>,
    /// Told of each hole in a trace, since the view may go to a file.
    pub warn: &'a dyn Fn(&str),
}

impl Player<'_> {
    /// `text`, with aliases for the files' names if the report is redacted.
    pub fn shown(&mut self, mut text: String) -> String {
        if let Some(redactor) = &mut self.redactor {
            redactor.scrub_paths(&mut text);
        }
        text
    }

    /// `index` is the run's place among those that are played.
    pub fn play(
        &mut self,
        index: usize,
        mut run: Run,
        crash_log: Option<&Path>,
    ) -> Result<Replayed> {
        for piece in &mut run.pieces {
            piece.name = self.shown(std::mem::take(&mut piece.name));
        }
        let (mut header, records) = run.open();
        if let Some(redactor) = &mut self.redactor {
            header = redactor.header(header)?;
        }
        self.view.begin(&header)?;
        let (mut detector, mut explainer) = (Detector::new(header), None);
        let mut last_hole = String::new();
        let ending = records.for_each(self.track, |record| {
            // Its rules need the message as the kernel printed it.
            if let Record::KernelMessage { t, text, .. } = &record {
                explainer
                    .get_or_insert_with(Explainer::new)
                    .push_message(Duration::from_nanos(t.0), text);
            }
            self.take(record, &mut detector, &mut last_hole)
        })?;
        if let Some(reason) = why_unfinished(ending, &detector) {
            self.take(Record::Missing { reason }, &mut detector, &mut last_hole)?;
        }
        self.view.news(&detector.take_news(), &detector)?;

        let crash = crash_log
            .map(|path| self.read_crash_log(path, explainer.get_or_insert_with(Explainer::new)));
        let kernel_log = explainer.map(|explainer| match &mut self.redactor {
            Some(redactor) => redactor.explain(explainer),
            None => explainer.finish(),
        });
        let mut warnings = Vec::from_iter(kernel_log.iter().flat_map(|log| log.warnings.clone()));
        if let Some(Err(error)) = &crash {
            warnings.push(self.shown(format!("{error:#}")));
        }
        warnings.iter().for_each(|warning| (self.warn)(warning));
        let is_related = (kernel_log.as_ref()).is_some_and(|log| log.rdma_related == Some(true));
        let replayed = Replayed {
            has_crashed: matches!(crash, Some(Ok(()))) && is_related,
            is_crash_log_unread: matches!(crash, Some(Err(_))),
            node: Node::of(index, &detector, ending == Ending::Unclean),
            detector,
            kernel_log,
            warnings,
        };
        self.view.end(&replayed)?;
        Ok(replayed)
    }

    fn take(
        &mut self,
        mut record: Record,
        detector: &mut Detector,
        last_hole: &mut String,
    ) -> Result<()> {
        if let Some(redactor) = &mut self.redactor {
            record = redactor.record(record)?;
        }
        detector.push(&record);
        self.view.record(&record, detector)?;
        let hole = match record {
            Record::Tick { .. } => return Ok(self.view.news(&detector.take_news(), detector)?),
            Record::Missing { reason } => reason,
            Record::Frame {
                dropped: dropped @ 1..,
                ..
            } => {
                format!("the trace lacks up to {dropped} records, which its output did not take")
            }
            _ => return Ok(()),
        };
        if hole != *last_hole {
            (self.warn)(&format!("{}: {hole}", detector.header().host));
            *last_hole = hole;
        }
        Ok(())
    }

    fn read_crash_log(&self, path: &Path, explainer: &mut Explainer) -> Result<()> {
        let name = path.display().to_string();
        let log = File::open(path).with_context(|| format!("cannot open {name}"))?;
        explainer.read_crash_log(&name, (self.track)(log))
    }
}

fn why_unfinished(ending: Ending, detector: &Detector) -> Option<String> {
    let last = json::time(detector.header(), detector.now());
    match ending {
        Ending::Clean => None,
        Ending::Continued => Some(format!(
            "the trace goes on after {last}, in a piece that was not named"
        )),
        Ending::Unclean => Some(format!(
            "the trace ended uncleanly after {last}: the node or qptrace went down, or it is still being written"
        )),
    }
}
