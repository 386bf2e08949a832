//! Writes a replay as a trace again. The copy holds the selected part of one run, redacted if the
//! user asked for that.

use std::io::{self, Write};

use qptrace_detect::Detector;
use qptrace_detect::fleet::Fleet;
use qptrace_trace::line::Lines;
use qptrace_trace::{Header, Record};

use super::view::{Replayed, View};

/// The copy is written once and sent far, so it is compressed harder than a live run can afford.
const ZSTD_LEVEL: i32 = 9;

pub struct Trace<W: Write> {
    out: Out<W>,
    lines: Lines,
}

enum Out<W: Write> {
    Plain(W),
    Compressed(zstd::Encoder<'static, W>),
}

impl<W: Write> Trace<W> {
    pub fn new(out: W, is_compressed: bool) -> io::Result<Self> {
        let out = if is_compressed {
            let mut encoder = zstd::Encoder::new(out, ZSTD_LEVEL)?;
            encoder.include_checksum(true)?;
            Out::Compressed(encoder)
        } else {
            Out::Plain(out)
        };
        let lines = Lines::default();
        Ok(Self { out, lines })
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        let mut text = Vec::new();
        self.lines.append(&mut text, record)?;
        match &mut self.out {
            Out::Plain(out) => out.write_all(&text),
            Out::Compressed(out) => out.write_all(&text),
        }
    }
}

impl<W: Write> View for Trace<W> {
    fn begin(&mut self, header: &Header) -> io::Result<()> {
        let header = Header {
            piece: 0,
            ..header.clone()
        };
        self.write(&Record::Header(Box::new(header)))
    }

    fn record(&mut self, record: &Record, _: &Detector) -> io::Result<()> {
        match record {
            Record::Continued | Record::Unknown => Ok(()),
            record => self.write(record),
        }
    }

    /// Ends the copy of a run that is still being recorded, so that the copy does not look cut off.
    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        if run.digest.is_growing {
            self.write(&Record::End {
                t: run.detector.now(),
                command_status: None,
                cpu_ms: None,
            })?;
        }
        Ok(())
    }

    fn finish(&mut self, _: Option<&Fleet>) -> io::Result<()> {
        match &mut self.out {
            Out::Plain(_) => Ok(()),
            Out::Compressed(out) => out.do_finish(),
        }
    }
}
