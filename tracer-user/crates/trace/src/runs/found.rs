//! Finds the traces among the files and directories that the user names, and sorts them into runs.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use walkdir::WalkDir;

use super::{Piece, Run, may_hold_trace};
use crate::Header;
use crate::reader::{NoTrace, Reader, run_of};

const TRACE_SUFFIXES: [&str; 4] = [".jsonl", ".jsonl.zst", ".jsonl.gz", ".jsonl.xz"];

#[derive(Default)]
pub struct Found {
    pub runs: Vec<Run>,
    /// The files that the user named, or that look like traces, and that cannot be read as traces.
    pub unreadable: Vec<(PathBuf, anyhow::Error)>,
    /// The files in the directories that are not named like a trace, and yet may hold one.
    pub doubtful: Vec<(PathBuf, anyhow::Error)>,
    pub indexes: Vec<PathBuf>,
    /// The files in the directories that hold no trace.
    pub strays: Vec<PathBuf>,
}

/// How a file came to be opened.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    NamedByUser,
    InDirectory,
}

struct OpenedPiece {
    header: Header,
    piece: Piece,
}

impl Found {
    /// A directory stands for the traces anywhere below it, and `-` for standard input.
    pub fn at(paths: &[PathBuf]) -> Self {
        let mut found = Self::default();
        let mut opened = Vec::new();
        for path in paths {
            if path.as_os_str() == "-" {
                opened.extend(found.open("/dev/stdin".into(), Origin::NamedByUser));
            } else if path.is_dir() {
                opened.extend(found.walk(path));
            } else {
                opened.extend(found.open(path.clone(), Origin::NamedByUser));
            }
        }
        opened.sort_by(|left, right| {
            let by_run = run_of(&left.header).cmp(&run_of(&right.header));
            by_run.then(left.piece.number.cmp(&right.piece.number))
        });
        for OpenedPiece { header, piece } in opened {
            match found.runs.last_mut() {
                Some(run) if run_of(&run.header) == run_of(&header) => run.add(piece),
                _ => found.runs.push(Run::new(header, piece)),
            }
        }
        found
    }

    fn walk(&mut self, directory: &Path) -> Vec<OpenedPiece> {
        let reported_before = self.reported_files();
        let mut opened = Vec::new();
        for entry in WalkDir::new(directory)
            .follow_links(true)
            .sort_by_file_name()
        {
            match entry {
                // Opening a FIFO that nobody named would wait for ever.
                Ok(entry) if !entry.file_type().is_file() => {}
                // A running service renames this file over its index.
                Ok(entry) if file_name(entry.path()).ends_with(".index.tmp") => {}
                Ok(entry) => opened.extend(self.open(entry.into_path(), Origin::InDirectory)),
                Err(error) => self.note_walk_error(directory, error),
            }
        }
        if opened.is_empty() && self.reported_files() == reported_before {
            self.unreadable
                .push((directory.to_owned(), anyhow!("it holds no trace")));
        }
        opened
    }

    fn note_walk_error(&mut self, directory: &Path, error: walkdir::Error) {
        let path = error.path().unwrap_or(directory).to_owned();
        // A link that leads nowhere stands for a lost trace only if it is named like a trace.
        if !path.exists() && !file_name(&path).contains(".jsonl") {
            return;
        }
        // A link that loops gives no I/O error, and hides nothing.
        if let Some(cause) = error.into_io_error() {
            self.unreadable.push((path, cause.into()));
        }
    }

    /// The number of files so far that are neither pieces nor strays.
    fn reported_files(&self) -> usize {
        self.unreadable.len() + self.doubtful.len() + self.indexes.len()
    }

    /// Opens a file as a piece, or else puts it in the list where it belongs.
    fn open(&mut self, path: PathBuf, origin: Origin) -> Option<OpenedPiece> {
        let error = match Reader::open(&path) {
            Ok(reader) => {
                return Some(OpenedPiece {
                    header: reader.header.clone(),
                    piece: Piece::new(path, reader),
                });
            }
            Err(error) => error,
        };
        if error.downcast_ref() == Some(&NoTrace::Index) {
            self.indexes.push(path);
        } else if origin == Origin::NamedByUser || is_named_like_a_trace(&path, &error) {
            self.unreadable.push((path, error));
        } else if let Some(doubt) = doubt_about(&path, error) {
            self.doubtful.push((path, doubt));
        } else {
            self.strays.push(path);
        }
        None
    }
}

fn file_name(path: &Path) -> Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// Whether a file that does not open was meant to be a trace. `clush --rcopy` names a trace
/// `t.jsonl.node7`, but `t.jsonl.sha256` is something else, so the file's content counts too.
fn is_named_like_a_trace(path: &Path, error: &anyhow::Error) -> bool {
    let name = file_name(path);
    match error.downcast_ref() {
        Some(NoTrace::Findings) => false,
        Some(NoTrace::Empty) | None => name.contains(".jsonl"),
        Some(_) => TRACE_SUFFIXES.iter().any(|suffix| name.ends_with(suffix)),
    }
}

/// Why the file may hold a trace. `None` only for a file that was read, and shown to hold no trace.
fn doubt_about(path: &Path, error: anyhow::Error) -> Option<anyhow::Error> {
    match error.downcast_ref() {
        None => Some(error),
        Some(NoTrace::Findings | NoTrace::Empty) => None,
        Some(_) => may_hold_trace(path).map(Into::into),
    }
}
