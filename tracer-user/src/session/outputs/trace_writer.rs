//! Saves records from a thread of its own, behind a bounded queue. The disk may be full, or lie
//! behind the very fabric that has stalled; whoever sends records never waits for it.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use qptrace_trace::pieces::Pieces;
use qptrace_trace::{Destination, Header, Record, is_disk_trouble};

use super::Background;

/// The queue takes this many records besides its largest batch, which is bounded by the queue limit.
const QUEUE_RECORDS: usize = 100_000;
const SYNC_PERIOD: Duration = Duration::from_millis(500);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// How long opening and closing are waited for.
const PATIENCE: Duration = Duration::from_secs(3);

struct Batch {
    /// All that held before `records`. This is empty unless the writer asked for a frame.
    frame: Vec<Record>,
    records: Vec<Record>,
    gravity: Option<u8>,
}

/// What the sender and the writer's thread tell each other.
#[derive(Default)]
struct Shared {
    /// How many records wait in the queue.
    queued: AtomicUsize,
    wants_frame: AtomicBool,
    dropped: AtomicU64,
    warnings: Mutex<Vec<String>>,
}

impl Shared {
    fn warnings(&self) -> MutexGuard<'_, Vec<String>> {
        self.warnings.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn warn(&self, warning: String) {
        self.warnings().push(warning);
    }

    fn drop_records(&self, count: usize) {
        self.dropped.fetch_add(count as u64, Relaxed);
    }
}

pub struct TraceWriter {
    batches: Background<Batch, Vec<PathBuf>>,
    shared: Arc<Shared>,
    /// How many records were dropped since the last frame, because the queue had no room.
    unstated_drops: u64,
    /// The gravity of findings whose batches were dropped. The pieces around them are still kept.
    unsent_gravity: Option<u8>,
    largest_batch: usize,
    /// True from a drop until the next frame.
    is_behind: bool,
}

/// What became of a trace.
pub struct Saved {
    pub paths: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl TraceWriter {
    pub fn start(destination: Destination, header: Header) -> Result<Self> {
        let (tell_opened, opened) = mpsc::sync_channel(0);
        let shared = Arc::<Shared>::default();
        let of_thread = shared.clone();
        let name = destination.path.display().to_string();
        let batches = Background::spawn("trace-writer", move |batches| {
            match Saver::open(destination, header, &of_thread) {
                Ok(saver) => {
                    let _ = tell_opened.send(Ok(()));
                    saver.save_all(batches)
                }
                Err(error) => {
                    // If the start has stopped waiting, the error can only be a warning.
                    if let Err(mpsc::SendError(Err(error))) = tell_opened.send(Err(error)) {
                        of_thread.warn(format!("{error:#}; no trace is saved"));
                    }
                    Vec::new()
                }
            }
        })?;
        match opened.recv_timeout(PATIENCE) {
            Ok(opened) => opened?,
            Err(_) => shared.warn(format!(
                "{name} does not answer; going on while it is opened"
            )),
        }
        Ok(Self {
            batches,
            shared,
            unstated_drops: 0,
            unsent_gravity: None,
            largest_batch: 0,
            is_behind: false,
        })
    }

    /// Returns `Some` if the next batch should come with a frame. It holds how many records were dropped
    /// since the last frame.
    pub fn take_frame_request(&mut self) -> Option<u64> {
        let wants_frame = if self.is_behind {
            self.shared.queued.load(Relaxed) == 0
        } else {
            self.shared.wants_frame.swap(false, Relaxed)
        };
        if !wants_frame {
            return None;
        }
        self.is_behind = false;
        Some(std::mem::take(&mut self.unstated_drops))
    }

    /// `gravity` is that of the gravest finding that these records made or changed.
    pub fn save(&mut self, frame: Vec<Record>, records: Vec<Record>, gravity: Option<u8>) {
        let is_full = self.shared.queued.load(Relaxed) > QUEUE_RECORDS + self.largest_batch;
        self.unsent_gravity = self.unsent_gravity.max(gravity);
        if !self.is_behind && frame.is_empty() && is_full {
            self.is_behind = true;
            self.shared.warn(
                "the trace's output cannot keep up; records are dropped until it does".into(),
            );
        }
        // Samples are differences, so after one drop nothing but a frame can follow.
        if self.is_behind {
            self.unstated_drops += records.len() as u64;
            self.shared.drop_records(records.len());
            return;
        }
        let len = frame.len() + records.len();
        self.largest_batch = self.largest_batch.max(len);
        self.shared.queued.fetch_add(len, Relaxed);
        let batch = Batch {
            frame,
            records,
            gravity: self.unsent_gravity.take(),
        };
        self.batches.send(|batches| batches.push_back(batch));
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.warnings())
    }

    /// Waits for as long as the output makes progress.
    pub fn finish(self) -> Saved {
        let mut queued = self.shared.queued.load(Relaxed);
        let paths = loop {
            if let Some(paths) = self.batches.finish(PATIENCE) {
                break paths;
            }
            let before = queued;
            queued = self.shared.queued.load(Relaxed);
            if queued >= before {
                self.shared.warn(format!(
                    "the trace's output is blocked; {queued} records were not written"
                ));
                break Vec::new();
            }
        };
        let dropped = self.shared.dropped.load(Relaxed);
        if dropped > 0 {
            self.shared.warn(format!(
                "up to {dropped} records are missing from the trace"
            ));
        }
        Saved {
            paths,
            warnings: self.take_warnings(),
        }
    }
}

/// Writes the batches. This runs in the thread that may wait for the output.
struct Saver<'a> {
    pieces: Pieces,
    shared: &'a Shared,
    synced_at: Instant,
    failed_at: Option<Instant>,
    /// How many records a failure now might take with it.
    unsynced: usize,
    /// How many dropped records no frame on the disk has stated yet.
    unstated_drops: u64,
}

impl<'a> Saver<'a> {
    fn open(destination: Destination, header: Header, shared: &'a Shared) -> Result<Self> {
        let mut saver = Self {
            pieces: Pieces::new(destination, header)?,
            shared,
            synced_at: Instant::now(),
            failed_at: None,
            unsynced: 0,
            unstated_drops: 0,
        };
        match saver.pieces.start_next() {
            Err(error) if error.downcast_ref().is_some_and(is_disk_trouble) => saver.fail(&error),
            started => started?,
        }
        Ok(saver)
    }

    fn save_all(mut self, batches: &Background<Batch, Vec<PathBuf>>) -> Vec<PathBuf> {
        loop {
            let due_in = if self.unsynced == 0 {
                SYNC_PERIOD
            } else {
                SYNC_PERIOD.saturating_sub(self.synced_at.elapsed())
            };
            let (len, saved) = match batches.receive(due_in) {
                Ok(batch) => (batch.frame.len() + batch.records.len(), self.save(batch)),
                Err(RecvTimeoutError::Timeout) => (0, self.sync()),
                Err(RecvTimeoutError::Disconnected) => break,
            };
            if let Err(error) = saved {
                self.fail(&error);
            }
            let may_retry = self
                .failed_at
                .is_some_and(|at| at.elapsed() >= RETRY_PERIOD);
            self.shared
                .wants_frame
                .store(may_retry || self.pieces.should_end(), Relaxed);
            self.shared.warnings().append(&mut self.pieces.warnings);
            self.shared.queued.fetch_sub(len, Relaxed);
        }
        if let Err(error) = self.pieces.close() {
            self.fail(&error.into());
        }
        self.shared.warnings().append(&mut self.pieces.warnings);
        self.pieces.paths()
    }

    fn save(&mut self, mut batch: Batch) -> Result<()> {
        self.unsynced += batch.records.len();
        let has_frame = !batch.frame.is_empty();
        if let Some(Record::Frame { dropped, .. }) = batch.frame.first_mut() {
            self.unstated_drops += *dropped;
            *dropped = self.unstated_drops;
        }
        let begins_piece = has_frame && (self.pieces.should_end() || !self.pieces.is_open());
        let started = if begins_piece {
            self.pieces.start_next()
        } else {
            Ok(())
        };
        // The finding is noted even if its piece could not be started.
        self.pieces.note_finding(batch.gravity);
        started?;
        if !self.pieces.is_open() {
            self.drop_unsynced();
            return Ok(());
        }
        self.pieces.write(&batch.frame)?;
        self.pieces.write(&batch.records)?;
        if has_frame || batch.gravity.is_some() || self.synced_at.elapsed() >= SYNC_PERIOD {
            self.sync()?;
        }
        if has_frame {
            self.unstated_drops = 0;
            if self.failed_at.is_some() {
                self.failed_at = None;
                self.shared
                    .warn("the trace can be written again, and goes on in a new piece".into());
            }
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        self.pieces.sync()?;
        self.synced_at = Instant::now();
        self.unsynced = 0;
        self.pieces.trim();
        Ok(())
    }

    fn fail(&mut self, error: &anyhow::Error) {
        if self.failed_at.is_none() {
            self.shared.warn(format!(
                "cannot write the trace: {error:#}; what was written is kept, and detection goes on"
            ));
        }
        self.failed_at = Some(Instant::now());
        self.drop_unsynced();
        let _ = self.pieces.close();
    }

    fn drop_unsynced(&mut self) {
        let count = std::mem::take(&mut self.unsynced);
        self.unstated_drops += count as u64;
        self.shared.drop_records(count);
    }
}
