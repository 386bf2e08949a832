//! The files that a report is made of.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::fleet::Digest;
use crate::redact::Redactor;
use crate::trace::decompress;
use crate::trace::reader::NoTrace;
use crate::trace::runs::{Found, Run};

const LARGEST_INDEX: u64 = 16 << 20;

pub struct Inputs {
    pub found: Found,
    pub crash_log: Option<PathBuf>,
    pub is_crash_log_guessed: bool,
    has_directory: bool,
}

impl Inputs {
    pub fn sort(files: &[PathBuf], crash_log: Option<PathBuf>) -> Result<Self> {
        let mut found = Found::at(files);
        // A file that is named like a trace and is none is damaged.
        let may_be_log = |(path, error): &(PathBuf, anyhow::Error)| {
            error.downcast_ref() == Some(&NoTrace::NotJson)
                && path.is_file()
                && (path.file_name()).is_some_and(|name| !name.to_string_lossy().contains(".jsonl"))
        };
        let logs = found
            .unreadable
            .iter()
            .filter(|file| may_be_log(file))
            .count();
        let is_crash_log_guessed = (logs, found.runs.len(), &crash_log) == (1, 1, &None);
        let guessed = (found.unreadable)
            .extract_if(.., |file| is_crash_log_guessed && may_be_log(file))
            .next();
        let crash_log = crash_log.or(guessed.map(|(path, _)| path));
        if found.runs.is_empty() {
            let indexes = found.indexes.drain(..);
            (found.unreadable).extend(indexes.map(|path| (path, NoTrace::Index.into())));
            let say =
                |(path, error): &(PathBuf, _)| format!("cannot read {}: {error:#}", path.display());
            bail!(
                "{}",
                Vec::from_iter(found.unreadable.iter().map(say)).join("; ")
            );
        }
        ensure!(
            crash_log.is_none() || found.runs.len() == 1,
            "--crash-log belongs to one trace, and these are {}",
            found.runs.len()
        );
        Ok(Self {
            has_directory: files.iter().any(|path| path.is_dir()),
            found,
            crash_log,
            is_crash_log_guessed,
        })
    }

    /// One node's runs, or the directory that they go to.
    pub fn is_history(&self) -> bool {
        let runs = &self.found.runs;
        (self.has_directory || runs.len() > 1)
            && self.crash_log.is_none()
            && self.found.unreadable.is_empty()
            && (runs.iter())
                .all(|run| run.header.host == runs[0].header.host && run.again().is_some())
    }

    /// Each run's index, if it has one that can be read.
    pub fn indexes(&self) -> Vec<Option<Digest>> {
        let read = |path| {
            serde_json::from_reader(decompress(File::open(path).ok()?).ok()?.take(LARGEST_INDEX))
                .ok()
        };
        let all: Vec<Digest> = self.found.indexes.iter().filter_map(read).collect();
        let of = |run: &Run| {
            let copies = all.iter().filter(|index| index.is_of(&run.header));
            let mut latest = copies
                .max_by_key(|index| (index.last_pass, index.ended_cleanly))?
                .clone();
            latest.is_growing = !latest.ended_cleanly && run.is_growing();
            Some(latest)
        };
        self.found.runs.iter().map(of).collect()
    }

    /// The files that will be read.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let pieces = self.found.runs.iter().flat_map(|run| &run.pieces);
        (pieces.map(|piece| piece.path.as_path())).chain(self.crash_log.as_deref())
    }

    pub fn all_paths(&self) -> impl Iterator<Item = &Path> {
        let unreadable = self.found.unreadable.iter().map(|(path, _)| path.as_path());
        let indexes = self.found.indexes.iter().map(PathBuf::as_path);
        self.paths().chain(unreadable).chain(indexes)
    }

    /// One node's messages may name another node.
    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        (self.found.runs.iter()).for_each(|run| redactor.learn_host(&run.header.host));
        self.all_paths().for_each(|path| redactor.learn_file(path));
        redactor
    }
}
