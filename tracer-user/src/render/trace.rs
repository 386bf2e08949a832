//! A replay as a trace again: what was selected of one run, and redacted if that was asked for.

use std::io::{self, Write};

use super::view::{Replayed, View};
use crate::detect::Detector;
use crate::fleet::Fleet;
use crate::trace::{Header, Record, line};

/// It is written once and sent far, so this is more than a live run can afford.
const ZSTD_LEVEL: i32 = 9;

pub enum Trace<W: Write> {
    Plain(W),
    Packed(zstd::Encoder<'static, W>),
}

impl<W: Write> Trace<W> {
    pub fn new(out: W, is_packed: bool) -> io::Result<Self> {
        if !is_packed {
            return Ok(Self::Plain(out));
        }
        let mut encoder = zstd::Encoder::new(out, ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        Ok(Self::Packed(encoder))
    }

    fn write(&mut self, record: &Record) -> io::Result<()> {
        let mut text = Vec::new();
        line::append(&mut text, record)?;
        match self {
            Self::Plain(out) => out.write_all(&text),
            Self::Packed(out) => out.write_all(&text),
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

    /// The copy of a run that goes on has not broken off.
    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        match run.digest.is_growing {
            true => self.write(&Record::End {
                t: run.detector.now(),
                command_status: None,
                cpu_ms: None,
            }),
            false => Ok(()),
        }
    }

    fn finish(&mut self, _: Option<&Fleet>) -> io::Result<()> {
        match self {
            Self::Plain(_) => Ok(()),
            Self::Packed(out) => out.do_finish(),
        }
    }
}
