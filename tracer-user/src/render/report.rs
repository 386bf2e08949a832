//! Writes a replay as text or as JSON Lines, in the words that the live run used.

use std::io::{self, Write};

use qptrace_detect::fleet::Fleet;
use qptrace_detect::{Detector, Finding};
use qptrace_trace::Header;

use super::story::Story;
use super::terminal::printable;
use super::view::{Replayed, View};
use super::{fleet, json, text};

/// A fleet's texts are compressed only to be kept in memory, so speed matters more than size.
const ZSTD_LEVEL: i32 = 1;

pub struct Text<W> {
    out: W,
    all_rows: bool,
    /// The width of the terminal, if the text goes to a terminal.
    width: Option<usize>,
    is_fleet: bool,
    story: Story,
    has_begun_a_run: bool,
    /// A fleet's answer comes first, so the text of each of its runs waits here. The texts are
    /// repetitive, and are kept compressed.
    held_runs: Vec<Vec<u8>>,
    /// The compressor that takes the text of a fleet's current run.
    compressor: Option<zstd::Encoder<'static, Vec<u8>>>,
}

impl<W: Write> Text<W> {
    pub fn new(out: W, all_rows: bool, width: Option<usize>, is_fleet: bool) -> Self {
        Self {
            out,
            all_rows,
            width,
            is_fleet,
            story: Story::default(),
            has_begun_a_run: false,
            held_runs: Vec::new(),
            compressor: None,
        }
    }
}

/// Returns where the current run's text goes: to the compressor in a fleet, and otherwise to `out`.
fn run_output<'a>(
    compressor: &'a mut Option<impl Write>,
    out: &'a mut impl Write,
) -> &'a mut dyn Write {
    match compressor {
        Some(compressor) => compressor,
        None => out,
    }
}

impl<W: Write> View for Text<W> {
    fn begin(&mut self, header: &Header) -> io::Result<()> {
        self.story = Story::default();
        if self.is_fleet {
            self.compressor = Some(zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?);
        } else if self.has_begun_a_run {
            writeln!(self.out)?;
        }
        self.has_begun_a_run = true;
        let started = json::time(header, header.started);
        let heading = format!("{} (kernel {}), from {started}", header.host, header.kernel);
        let out = run_output(&mut self.compressor, &mut self.out);
        writeln!(out, "{}\n", printable(&heading))
    }

    fn news(&mut self, news: &[Finding], detector: &Detector) -> io::Result<()> {
        let mut out = run_output(&mut self.compressor, &mut self.out);
        self.story
            .tell(&mut out, detector.header(), detector.now(), news)
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        let mut out = run_output(&mut self.compressor, &mut self.out);
        text::summary(&mut out, &run.detector.summary(), self.all_rows, self.width)?;
        text::kernel_log(&mut out, run.kernel_log.as_ref())?;
        if let Some(compressor) = self.compressor.take() {
            self.held_runs.push(compressor.finish()?);
        }
        Ok(())
    }

    fn finish(&mut self, fleet: Option<&Fleet>) -> io::Result<()> {
        let Some(fleet) = fleet else {
            return Ok(());
        };
        fleet::text(&mut self.out, fleet, self.all_rows)?;
        for index in fleet.reading_order() {
            writeln!(self.out)?;
            zstd::stream::copy_decode(&*self.held_runs[index], &mut self.out)?;
        }
        // The answer is repeated, since a terminal shows only the end.
        writeln!(self.out, "\n{}.", printable(&fleet::headline(fleet)))
    }
}

/// The view that writes nothing, for a replay of which only the results are wanted.
pub struct Silent;

impl View for Silent {
    fn end(&mut self, _: &Replayed) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, _: Option<&Fleet>) -> io::Result<()> {
        Ok(())
    }
}

pub struct Json<W> {
    pub out: W,
}

impl<W: Write> View for Json<W> {
    fn news(&mut self, news: &[Finding], detector: &Detector) -> io::Result<()> {
        json::findings(&mut self.out, detector.header(), news)
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        let summary = run.detector.summary();
        json::summary(&mut self.out, &summary, run.kernel_log.as_ref())
    }

    fn finish(&mut self, fleet: Option<&Fleet>) -> io::Result<()> {
        match fleet {
            Some(fleet) => fleet::json(&mut self.out, fleet),
            None => Ok(()),
        }
    }
}
