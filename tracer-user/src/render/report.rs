//! A replay as text or as JSON Lines, told as the live run told it.

use std::io::{self, Write};

use super::explain::{self, Detail};
use super::story::Story;
use super::terminal::printable;
use super::{fleet, json, text};
use crate::detect::{Detector, Finding};
use crate::fleet::Fleet;
use crate::session::replay::{Replayed, View};
use crate::trace::Header;

pub struct Text<W> {
    out: W,
    all_rows: bool,
    /// `None` before the first run.
    story: Option<Story>,
}

impl<W> Text<W> {
    pub fn new(out: W, all_rows: bool) -> Self {
        Self {
            out,
            all_rows,
            story: None,
        }
    }
}

impl<W: Write> View for Text<W> {
    fn begin(&mut self, header: &Header) -> io::Result<()> {
        if self.story.replace(Story::default()).is_some() {
            writeln!(self.out)?;
        }
        let started = json::time(header, header.started);
        let heading = format!("{} (kernel {}), from {started}", header.host, header.kernel);
        writeln!(self.out, "{}\n", printable(&heading))
    }

    fn news(&mut self, news: &[Finding], detector: &Detector) -> io::Result<()> {
        let story = self.story.get_or_insert_default();
        story.tell(&mut self.out, detector.header(), detector.now(), news)
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        let out = &mut self.out;
        text::summary(out, &run.detector.summary(), self.all_rows)?;
        match &run.kernel_log {
            Some(log) if log.events.is_empty() => {
                writeln!(out, "The kernel's log shows nothing of note.")?
            }
            Some(log) => {
                writeln!(out, "\nFrom the kernel's log, since boot:\n")?;
                explain::text(out, log, Detail::Brief)?;
            }
            None => {}
        }
        out.flush()
    }

    fn finish(&mut self, fleet: Option<&Fleet>) -> io::Result<()> {
        fleet.map_or(Ok(()), |nodes| {
            fleet::text(&mut self.out, nodes, self.all_rows)
        })
    }
}

pub struct Json<W>(pub W);

impl<W: Write> View for Json<W> {
    fn news(&mut self, news: &[Finding], detector: &Detector) -> io::Result<()> {
        news.iter()
            .try_for_each(|finding| json::finding(&mut self.0, detector.header(), finding))
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        json::summary(
            &mut self.0,
            &run.detector.summary(),
            run.kernel_log.as_ref(),
        )
    }

    fn finish(&mut self, fleet: Option<&Fleet>) -> io::Result<()> {
        fleet.map_or(Ok(()), |nodes| fleet::json(&mut self.0, nodes))
    }
}
