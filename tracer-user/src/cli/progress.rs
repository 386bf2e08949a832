//! How far reading has got, on one line of a terminal.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Work that is over sooner shows nothing.
const FIRST_DRAW: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn of_files<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let size = |path: &Path| Some(path.metadata().ok().filter(|file| file.is_file())?.len());
        let total: Option<u64> = paths.into_iter().map(size).sum();
        let style = ProgressStyle::with_template(match total {
            Some(_) => "qptrace: read {percent}% of {total_bytes}",
            None => "qptrace: read {bytes}",
        });
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        Self(bar.with_style(style.expect("the templates are valid")))
    }

    /// What is read through this counts, and what is written through it erases the line first.
    pub fn around<T>(&self, stream: T) -> Tracked<T> {
        Tracked(stream, self.clone())
    }

    /// It comes back if reading goes on for long.
    pub fn erase(&self) {
        if !self.0.is_hidden() {
            let position = self.0.position();
            self.0.finish_and_clear();
            self.0.set_draw_target(ProgressDrawTarget::hidden());
            self.0.reset();
            self.0.set_position(position);
        }
    }
}

pub struct Tracked<T>(T, Progress);

impl<R: Read> Read for Tracked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (read, bar) = (self.0.read(buffer)?, &self.1.0);
        if bar.is_hidden() && bar.elapsed() >= FIRST_DRAW {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.inc(read as u64);
        Ok(read)
    }
}

impl<W: Write> Write for Tracked<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.erase();
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
