//! Shows how far reading has got, on one line of a terminal.

use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

/// Work that is over sooner than this shows no progress.
const FIRST_DRAW: Duration = Duration::from_millis(500);

/// The line of progress. All clones share one line.
#[derive(Clone)]
pub struct Progress {
    bar: ProgressBar,
}

/// Returns `None` for a pipe, or anything else whose size is not known ahead.
fn file_size(path: &Path) -> Option<u64> {
    let metadata = path.metadata().ok()?;
    metadata.is_file().then_some(metadata.len())
}

impl Progress {
    pub fn of_files<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let total: Option<u64> = paths.into_iter().map(file_size).sum();
        let template = match total {
            Some(_) => "qptrace: read {percent}% of {total_bytes}",
            None => "qptrace: read {bytes}",
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = ProgressBar::with_draw_target(total, ProgressDrawTarget::hidden());
        Self {
            bar: bar.with_style(style),
        }
    }

    /// Wraps a stream. A read from the wrapper counts as progress, and a write to it erases the
    /// line first.
    pub fn around<T>(&self, stream: T) -> Tracked<T> {
        Tracked {
            stream,
            progress: self.clone(),
        }
    }

    /// Takes the line off the terminal. The line comes back if reading goes on for long.
    pub fn erase(&self) {
        if !self.bar.is_hidden() {
            let position = self.bar.position();
            self.bar.finish_and_clear();
            self.bar.set_draw_target(ProgressDrawTarget::hidden());
            self.bar.reset();
            self.bar.set_position(position);
        }
    }

    fn advance(&self, bytes: usize) {
        if self.bar.is_hidden() && self.bar.elapsed() >= FIRST_DRAW {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(bytes as u64);
    }
}

/// A stream that [`Progress::around`] has wrapped.
pub struct Tracked<T> {
    stream: T,
    progress: Progress,
}

impl<R: Read> Read for Tracked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.stream.read(buffer)?;
        self.progress.advance(count);
        Ok(count)
    }
}

impl<W: Write> Write for Tracked<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.erase();
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
