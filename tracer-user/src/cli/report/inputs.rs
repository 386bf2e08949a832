//! Sorts the files that a report is made of into runs, indexes, a crash's log and the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use qptrace_detect::fleet::namesakes::{Sighting, node_numbers};
use qptrace_trace::reader::NoTrace;
use qptrace_trace::runs::{Found, MayHoldTrace, may_hold_trace};

use super::indexes::Indexes;
use crate::redact::Redactor;

pub struct Inputs {
    pub found: Found,
    pub indexes: Indexes,
    /// For each host name that several nodes have, the number of those nodes.
    pub shared_names: BTreeMap<String, usize>,
    pub crash_log: Option<PathBuf>,
    /// True if the crash's log was named among the traces, and not with `--crash-log`.
    pub is_crash_log_guessed: bool,
    has_directory: bool,
}

/// Whether a file that could not be read as a trace, with this error, may be a kernel's log.
fn may_be_log(path: &Path, error: &anyhow::Error) -> bool {
    let Some(name) = path.file_name() else {
        return false;
    };
    error.downcast_ref() == Some(&NoTrace::NotJson)
        && path.is_file()
        // A file that is named like a trace is a damaged trace.
        && !name.to_string_lossy().contains(".jsonl")
        // A console's log may have any byte in it.
        && matches!(may_hold_trace(path), None | Some(MayHoldTrace::UnknownFormat))
}

/// If the files are one run and one possible log, takes that log out of the unreadable files.
fn take_crash_log(found: &mut Found) -> Option<PathBuf> {
    let mut positions = Vec::new();
    for (position, (path, error)) in found.unreadable.iter().enumerate() {
        if may_be_log(path, error) {
            positions.push(position);
        }
    }
    if positions.len() != 1 || found.runs.len() != 1 {
        return None;
    }
    let (path, _) = found.unreadable.remove(positions[0]);
    Some(path)
}

/// Returns the error for inputs of which none can be read.
fn nothing_readable(found: &Found) -> anyhow::Error {
    let reasons: Vec<_> = found
        .unreadable
        .iter()
        .chain(&found.doubtful)
        .map(|(path, error)| format!("cannot read {}: {error:#}", path.display()))
        .collect();
    anyhow!("{}", reasons.join("; "))
}

impl Inputs {
    /// Finds the runs, the indexes and the crash's log among the files and directories given.
    pub fn find(files: &[PathBuf], named_crash_log: Option<PathBuf>) -> Result<Self> {
        let mut found = Found::at(files);
        let is_crash_log_named = named_crash_log.is_some();
        let crash_log = named_crash_log.or_else(|| take_crash_log(&mut found));
        let has_directory = files.iter().any(|path| path.is_dir());
        // A user who names only an index has mistaken it for the trace.
        if found.runs.is_empty() && !has_directory {
            for path in found.indexes.drain(..) {
                found.unreadable.push((path, NoTrace::Index.into()));
            }
        }
        let indexes = Indexes::read_all(&mut found);
        if found.runs.is_empty() && indexes.orphans.is_empty() {
            return Err(nothing_readable(&found));
        }
        ensure!(
            crash_log.is_none() || found.runs.len() == 1,
            "--crash-log belongs to one trace, and these are {}",
            found.runs.len()
        );
        let mut inputs = Self {
            has_directory,
            found,
            indexes,
            shared_names: BTreeMap::new(),
            is_crash_log_guessed: crash_log.is_some() && !is_crash_log_named,
            crash_log,
        };
        inputs.number_namesakes();
        Ok(inputs)
    }

    /// Returns the host of each run, and then of each index that has no trace.
    pub fn hosts(&self) -> impl Iterator<Item = &String> {
        let of_runs = self.found.runs.iter().map(|run| &run.header.host);
        of_runs.chain(self.indexes.orphans.iter().map(|index| &index.host))
    }

    /// Renames nodes that share a name to `NAME#1`, `NAME#2` and so on, so that all later steps can
    /// go by the name.
    fn number_namesakes(&mut self) {
        let mut by_name = BTreeMap::<String, Vec<usize>>::new();
        for (position, host) in self.hosts().enumerate() {
            by_name.entry(host.clone()).or_default().push(position);
        }
        by_name.retain(|_, positions| positions.len() > 1);
        for (name, positions) in by_name {
            let sightings: Vec<_> = positions
                .iter()
                .map(|position| self.sighting(*position))
                .collect();
            let numbers = node_numbers(&sightings);
            let count = numbers.iter().max().map_or(0, |last| last + 1);
            if count == 1 {
                continue;
            }
            for (position, number) in positions.into_iter().zip(numbers) {
                self.rename(position, format!("{name}#{}", number + 1));
            }
            self.shared_names.insert(name, count);
        }
    }

    /// Returns what tells one node from another, for the run at this position in [`Self::hosts`].
    fn sighting(&mut self, position: usize) -> Sighting {
        let runs = &mut self.found.runs;
        let (links, index) = match runs.get(position) {
            Some(run) => (run.first_links(), self.indexes.of_runs[position].as_ref()),
            None => (Vec::new(), self.indexes.orphans.get(position - runs.len())),
        };
        if let Some(index) = index {
            let booted_ns = [index.started_offset_ns, index.wall_offset_ns];
            return Sighting::new(booted_ns, index.span(), links);
        }
        let run = &mut runs[position];
        let offset_at_start = run.header.wall_offset_ns;
        let last_pass = run.find_extent().last_pass;
        let header = &run.header;
        let span = (
            header.wall_time(header.started),
            header.wall_time(last_pass.unwrap_or(header.started)),
        );
        Sighting::new([offset_at_start, header.wall_offset_ns], span, links)
    }

    /// Renames the host of the run at this position in [`Self::hosts`], and that of its index.
    fn rename(&mut self, position: usize, name: String) {
        let runs = &mut self.found.runs;
        let index = match runs.get_mut(position) {
            Some(run) => {
                run.header.host.clone_from(&name);
                self.indexes.of_runs[position].as_mut()
            }
            None => self.indexes.orphans.get_mut(position - runs.len()),
        };
        if let Some(index) = index {
            index.host = name;
        }
    }

    /// Whether the inputs are several runs of one node, or a directory of them, and so are best
    /// shown as a list of incidents.
    pub fn is_history(&self) -> bool {
        let found = &self.found;
        // A file that cannot be read may be another node's, unless the directory is a service's,
        // which its indexes show.
        let is_one_node = BTreeSet::from_iter(self.hosts()).len() == 1
            && found.unreadable.is_empty()
            && (found.doubtful.is_empty() || !found.indexes.is_empty());
        let may_be_several_runs = self.has_directory || self.hosts().count() > 1;
        let has_pipe = || found.runs.iter().any(|run| run.again().is_none());
        may_be_several_runs && is_one_node && self.crash_log.is_none() && !has_pipe()
    }

    /// Returns the pieces of the traces, and the crash's log.
    pub fn paths_to_read(&self) -> impl Iterator<Item = &Path> {
        let pieces = self.found.runs.iter().flat_map(|run| &run.pieces);
        pieces
            .map(|piece| piece.path.as_path())
            .chain(self.crash_log.as_deref())
    }

    /// Returns the paths to read, the files that cannot be read, and the indexes.
    pub fn all_paths(&self) -> impl Iterator<Item = &Path> {
        let unreadable = self.found.unreadable.iter().chain(&self.found.doubtful);
        let unreadable = unreadable.map(|(path, _)| path.as_path());
        let indexes = self.found.indexes.iter().map(PathBuf::as_path);
        self.paths_to_read().chain(unreadable).chain(indexes)
    }

    /// Returns a redactor that already knows every host, device and file, since one node's messages
    /// may name another node.
    pub fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        for host in self.hosts().chain(self.shared_names.keys()) {
            redactor.learn_host(host);
        }
        // The reasons in an index name devices.
        for adapter in self.found.runs.iter().flat_map(|run| &run.header.adapters) {
            redactor.device(&adapter.device);
        }
        for path in self.all_paths() {
            redactor.learn_file(path);
        }
        redactor
    }
}
