//! Plays a saved run through the detector, and shows each step to one of `report`'s formats.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::detect::{Detector, Finding};
use crate::explain::{Explainer, Explanation};
use crate::fleet::Fleet;
use crate::redact::Redactor;
use crate::render::json;
use crate::trace::reader::{Ending, Piece, Reader, Run};
use crate::trace::{Header, Record};

/// A format. Runs come one after another, and none may keep more than a bounded part of one.
pub trait View {
    fn begin(&mut self, _header: &Header) -> io::Result<()> {
        Ok(())
    }

    /// The detector has already taken the record.
    fn record(&mut self, _record: &Record, _detector: &Detector) -> io::Result<()> {
        Ok(())
    }

    /// After each pass, with the findings that it made or changed.
    fn news(&mut self, _news: &[Finding], _detector: &Detector) -> io::Result<()> {
        Ok(())
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()>;

    /// After the last run. There is a fleet if there were several.
    fn finish(&mut self, fleet: Option<&Fleet>) -> io::Result<()>;
}

pub struct Replayed {
    pub detector: Detector,
    pub kernel_log: Option<Explanation>,
    /// What was wrong with the files.
    pub warnings: Vec<String>,
    /// No part of the trace was unreadable.
    pub is_whole: bool,
    pub ending: Ending,
    /// A crash log was read, and it shows an RDMA incident.
    pub has_crashed: bool,
    pub is_crash_log_unread: bool,
}

pub struct Player<'a> {
    pub view: &'a mut dyn View,
    pub redactor: Option<Redactor>,
    /// Each file is read through what this makes of it.
    pub track: &'a dyn Fn(File) -> Box<dyn Read>,
}

impl Player<'_> {
    pub fn play(&mut self, run: Run, crash_log: Option<&Path>) -> Result<Replayed> {
        let header = match &mut self.redactor {
            Some(redactor) => redactor.header(run.header)?,
            None => run.header,
        };
        self.view.begin(&header)?;
        let (mut detector, mut explainer) = (Detector::new(header), None);
        let (mut ending, mut warnings) = (Ending::Unclean, Vec::new());
        for piece in run.pieces {
            let path = piece.path().display().to_string();
            let mut records = match self.open(piece) {
                Ok(records) => records,
                Err(error) => {
                    warnings.push(format!("cannot read {path}: {error:#}"));
                    continue;
                }
            };
            for record in records.by_ref() {
                // Its rules need the message as the kernel printed it.
                if let Record::KernelMessage { t, text, .. } = &record {
                    explainer
                        .get_or_insert_with(Explainer::new)
                        .push_message(Duration::from_nanos(t.0), text);
                }
                self.take(record, &mut detector)?;
            }
            warnings.extend(records.damaged.map(|(count, first)| {
                format!(
                    "{path} is damaged: {count} lines hold no record, the first being line {first}"
                )
            }));
            warnings.extend(
                (records.broke_off)
                    .map(|cause| format!("{path} is damaged, and cannot be read on {cause}")),
            );
            ending = records.ending;
        }
        self.view.news(&detector.take_news(), &detector)?;
        if let dropped @ 1.. = detector.summary().dropped_records {
            warnings.push(format!(
                "the trace lacks up to {dropped} records, which its output did not take"
            ));
        }
        let is_whole = warnings.is_empty();
        if let missing @ 1.. = run.missing_pieces {
            warnings.push(format!(
                "{missing} of the trace's pieces were rotated away, or not named"
            ));
        }
        warnings.extend(why_unfinished(&ending, &detector));
        let crash = crash_log
            .map(|path| self.read_crash_log(path, explainer.get_or_insert_with(Explainer::new)));
        let mut kernel_log = explainer.map(Explainer::finish);
        warnings.extend(kernel_log.iter().flat_map(|log| log.warnings.clone()));
        if let Some(Err(error)) = &crash {
            warnings.push(format!("{error:#}"));
        }
        if let Some(redactor) = &mut self.redactor {
            kernel_log
                .iter_mut()
                .for_each(|log| redactor.explanation(log));
            warnings
                .iter_mut()
                .for_each(|warning| redactor.scrub_paths(warning));
        }
        let replayed = Replayed {
            has_crashed: matches!(crash, Some(Ok(())))
                && kernel_log
                    .as_ref()
                    .is_some_and(|log| log.rdma_related == Some(true)),
            is_crash_log_unread: matches!(crash, Some(Err(_))),
            detector,
            kernel_log,
            warnings,
            is_whole,
            ending,
        };
        self.view.end(&replayed)?;
        Ok(replayed)
    }

    fn open(&self, piece: Piece) -> Result<Reader> {
        match piece {
            Piece::Closed(path) => Reader::new((self.track)(File::open(path)?)),
            Piece::Open(_, reader) => Ok(*reader),
        }
    }

    fn take(&mut self, mut record: Record, detector: &mut Detector) -> Result<()> {
        if let Some(redactor) = &mut self.redactor {
            record = redactor.record(record)?;
        }
        detector.push(&record);
        self.view.record(&record, detector)?;
        if let Record::Tick { .. } = record {
            self.view.news(&detector.take_news(), detector)?;
        }
        Ok(())
    }

    fn read_crash_log(&self, path: &Path, explainer: &mut Explainer) -> Result<()> {
        let name = path.display().to_string();
        let log = File::open(path).with_context(|| format!("cannot open {name}"))?;
        explainer.read_crash_log(&name, (self.track)(log))
    }
}

fn why_unfinished(ending: &Ending, detector: &Detector) -> Option<String> {
    let (host, last) = (
        &detector.header().host,
        json::time(detector.header(), detector.now()),
    );
    match ending {
        Ending::Clean => None,
        Ending::Continued => Some(format!(
            "{host}: the trace goes on after {last}, in a piece that was not named"
        )),
        Ending::Unclean => Some(format!(
            "{host}: the trace ended uncleanly after {last}: the node or qptrace went down, or it is still being written"
        )),
    }
}
