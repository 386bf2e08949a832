//! Saves records from a thread of its own, behind a bounded queue. The disk may be full, or lie
//! behind the very fabric that has stalled; whoever sends records never waits for it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::statfs::statfs;

pub use super::Destination;
use super::pieces::Pieces;
use super::{Header, Record};

/// The queue takes this many records besides its largest batch, which is bounded by the queue limit.
const QUEUE_RECORDS: usize = 100_000;
const SYNC_PERIOD: Duration = Duration::from_millis(500);
const RETRY_PERIOD: Duration = Duration::from_secs(5);
/// How long opening and closing are waited for.
const PATIENCE: Duration = Duration::from_secs(3);
/// By the type that `statfs` gives.
const REMOTE_FILE_SYSTEMS: [(u32, &str); 5] = [
    (0x6969, "NFS"),
    (0x0bd0_0bd0, "Lustre"),
    (0x4750_4653, "GPFS"),
    (0x1983_0326, "BeeGFS"),
    (0x00c3_6400, "CephFS"),
];

struct Batch {
    /// All that held before `records`, when the writer asked for it.
    frame: Vec<Record>,
    records: Vec<Record>,
    has_finding: bool,
}

#[derive(Default)]
struct Shared {
    queued: AtomicUsize,
    wants_frame: AtomicBool,
    dropped: AtomicU64,
    warnings: Mutex<Vec<String>>,
}

impl Shared {
    fn warn(&self, warning: String) {
        self.warnings
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(warning);
    }

    fn drop_records(&self, count: usize) {
        self.dropped.fetch_add(count as u64, Relaxed);
    }
}

pub struct Writer {
    batches: Sender<Batch>,
    shared: Arc<Shared>,
    done: Receiver<Vec<PathBuf>>,
    /// What was dropped for want of room in the queue, since the last frame.
    unstated_drops: u64,
    /// The first finding is to be kept near even if its own batch was dropped.
    has_unsent_finding: bool,
    largest_batch: usize,
    is_behind: bool,
}

/// What became of a trace.
pub struct Saved {
    pub paths: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

impl Writer {
    pub fn start(destination: Destination, header: Header) -> Result<Self> {
        let (batches, queue) = mpsc::channel();
        let ((tell_opened, opened), (tell_done, done)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::<Shared>::default();
        let (own, name) = (shared.clone(), destination.path.display().to_string());
        thread::Builder::new()
            .name("trace-writer".into())
            .spawn(move || match Pieces::create(destination, header) {
                Ok(pieces) => {
                    let _ = tell_opened.send(Ok(()));
                    for path in pieces.paths() {
                        let kind = statfs(&path).map(|info| info.filesystem_type().0 as u32);
                        if let Some(warning) =
                            kind.ok().and_then(|kind| remote_warning(&path, kind))
                        {
                            own.warn(warning);
                        }
                    }
                    let _ = tell_done.send(Saver::new(pieces, &own).save_all(&queue));
                }
                Err(error) => {
                    if let Err(mpsc::SendError(Err(error))) = tell_opened.send(Err(error)) {
                        own.warn(format!("{error:#}; no trace is saved"));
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
            done,
            unstated_drops: 0,
            has_unsent_finding: false,
            largest_batch: 0,
            is_behind: false,
        })
    }

    /// If the next batch should come with a frame: how many records were dropped since the last.
    pub fn wants_frame(&mut self) -> Option<u64> {
        let has_caught_up = self.is_behind && self.shared.queued.load(Relaxed) == 0;
        if !(has_caught_up || (!self.is_behind && self.shared.wants_frame.swap(false, Relaxed))) {
            return None;
        }
        self.is_behind = false;
        Some(std::mem::take(&mut self.unstated_drops))
    }

    pub fn send(&mut self, frame: Vec<Record>, records: Vec<Record>, has_finding: bool) {
        self.save(frame, records, has_finding.then_some(0));
    }

    /// `gravity` is that of the gravest finding that these records made or changed.
    pub fn save(&mut self, frame: Vec<Record>, records: Vec<Record>, gravity: Option<u8>) {
        let is_full = self.shared.queued.load(Relaxed) > QUEUE_RECORDS + self.largest_batch;
        self.has_unsent_finding |= gravity.is_some();
        if !self.is_behind && frame.is_empty() && is_full {
            self.is_behind = true;
            self.shared.warn(
                "the trace's output cannot keep up; records are dropped until it does".into(),
            );
        }
        // Samples are differences, so after one drop nothing but a frame can follow.
        if self.is_behind {
            self.unstated_drops += records.len() as u64;
            return self.shared.drop_records(records.len());
        }
        let len = frame.len() + records.len();
        self.largest_batch = self.largest_batch.max(len);
        self.shared.queued.fetch_add(len, Relaxed);
        let _ = self.batches.send(Batch {
            frame,
            records,
            has_finding: std::mem::take(&mut self.has_unsent_finding),
        });
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(
            &mut self
                .shared
                .warnings
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        )
    }

    /// Waits for as long as the output makes progress.
    pub fn finish(mut self) -> Saved {
        self.batches = mpsc::channel().0;
        let mut queued = self.shared.queued.load(Relaxed);
        let paths = loop {
            let result = self.done.recv_timeout(PATIENCE);
            let before = std::mem::replace(&mut queued, self.shared.queued.load(Relaxed));
            match result {
                Ok(paths) => break paths,
                Err(RecvTimeoutError::Timeout) if queued < before => {}
                Err(RecvTimeoutError::Timeout) => {
                    self.shared.warn(format!(
                        "the trace's output is blocked; {queued} records were not written"
                    ));
                    break Vec::new();
                }
                Err(RecvTimeoutError::Disconnected) => break Vec::new(),
            }
        };
        if let dropped @ 1.. = self.shared.dropped.load(Relaxed) {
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

pub(super) fn remote_warning(path: &Path, file_system: u32) -> Option<String> {
    let (_, name) = REMOTE_FILE_SYSTEMS
        .iter()
        .find(|(known, _)| *known == file_system)?;
    Some(format!(
        "{} is on {name}, which may stall together with the fabric; a local disk is safer",
        path.display()
    ))
}

/// The side that waits for the output.
struct Saver<'a> {
    pieces: Pieces,
    shared: &'a Shared,
    synced_at: Instant,
    failed_at: Option<Instant>,
    /// The records that a failure now may take with it.
    unsynced: usize,
    /// The drops that no frame on the disk has stated yet.
    unstated_drops: u64,
    has_outgrown_limit: bool,
}

impl<'a> Saver<'a> {
    fn new(pieces: Pieces, shared: &'a Shared) -> Self {
        Self {
            pieces,
            shared,
            synced_at: Instant::now(),
            failed_at: None,
            unsynced: 0,
            unstated_drops: 0,
            has_outgrown_limit: false,
        }
    }

    fn save_all(mut self, queue: &Receiver<Batch>) -> Vec<PathBuf> {
        loop {
            let due_in = match self.unsynced {
                0 => SYNC_PERIOD,
                _ => SYNC_PERIOD.saturating_sub(self.synced_at.elapsed()),
            };
            let (len, saved) = match queue.recv_timeout(due_in) {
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
                .store(may_retry || self.pieces.is_full(), Relaxed);
            self.shared.queued.fetch_sub(len, Relaxed);
        }
        if let Err(error) = self.pieces.close() {
            self.fail(&error.into());
        }
        self.pieces.paths()
    }

    fn save(&mut self, mut batch: Batch) -> Result<()> {
        self.unsynced += batch.records.len();
        let has_frame = !batch.frame.is_empty();
        if let Some(Record::Frame { dropped, .. }) = batch.frame.first_mut() {
            self.unstated_drops += *dropped;
            *dropped = self.unstated_drops;
        }
        let started = match has_frame && (self.pieces.is_full() || !self.pieces.is_open()) {
            true => self.pieces.start_next(),
            false => Ok(()),
        };
        if batch.has_finding {
            self.pieces.note_finding();
        }
        started?;
        if !self.pieces.is_open() {
            self.drop_unsynced();
            return Ok(());
        }
        self.pieces.write(&batch.frame)?;
        self.pieces.write(&batch.records)?;
        if has_frame || batch.has_finding || self.synced_at.elapsed() >= SYNC_PERIOD {
            self.sync()?;
        }
        if has_frame {
            self.unstated_drops = 0;
            if self.failed_at.take().is_some() {
                self.shared
                    .warn("the trace can be written again, and goes on in a new piece".into());
            }
        }
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        self.pieces.sync()?;
        (self.synced_at, self.unsynced) = (Instant::now(), 0);
        if !self.pieces.trim() && !std::mem::replace(&mut self.has_outgrown_limit, true) {
            self.shared.warn(
                "the pieces that must be kept are larger than --max-size; raise it, or end the trace's name in .zst".into(),
            );
        }
        Ok(())
    }

    fn fail(&mut self, error: &anyhow::Error) {
        if self.failed_at.replace(Instant::now()).is_none() {
            self.shared.warn(format!(
                "cannot write the trace: {error:#}; what was written is kept, and detection goes on"
            ));
        }
        self.drop_unsynced();
        let _ = self.pieces.close();
    }

    fn drop_unsynced(&mut self) {
        let count = std::mem::take(&mut self.unsynced);
        self.unstated_drops += count as u64;
        self.shared.drop_records(count);
    }
}
