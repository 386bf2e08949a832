//! Reads the indexes among the inputs, and gives each index to its run.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow};
use qptrace_detect::fleet::{Digest, key_of_run};
use qptrace_trace::decompress;
use qptrace_trace::runs::{Found, Run};

/// No more than this many bytes of an index are read.
const LARGEST_INDEX: u64 = 16 << 20;

#[derive(Default)]
pub struct Indexes {
    /// The index of each run, if it has an index, in the order of the runs.
    pub of_runs: Vec<Option<Digest>>,
    /// The indexes of runs that have no piece of their trace left.
    pub orphans: Vec<Digest>,
}

struct IndexFile<'a> {
    path: &'a Path,
    index: Digest,
}

fn read(path: &Path) -> Result<Digest> {
    let mut bytes = Vec::new();
    let content = decompress(File::open(path)?)?;
    content.take(LARGEST_INDEX).read_to_end(&mut bytes)?;
    Ok(Digest::parse(&bytes)?)
}

/// Whether `index` was written later than `other`, which is a copy of the same run's index.
fn is_later(index: &Digest, other: &Digest) -> bool {
    (index.last_pass, index.ended_cleanly) > (other.last_pass, other.ended_cleanly)
}

/// Whether a piece of a trace is named like the index at this path.
fn has_trace(index_path: &Path, runs: &[Run]) -> bool {
    runs.iter()
        .flat_map(|run| &run.pieces)
        .any(|piece| piece.path.file_prefix() == index_path.file_prefix())
}

impl Indexes {
    /// Reads the indexes in `found`. An index that cannot be read joins the doubtful files, unless
    /// its trace is there.
    pub fn read_all(found: &mut Found) -> Self {
        let mut by_run = BTreeMap::<_, IndexFile>::new();
        for path in &found.indexes {
            let Ok(index) = read(path) else {
                if !has_trace(path, &found.runs) {
                    // The parser's error may quote the file, which a redacted report must not do.
                    let error = anyhow!("it is a damaged index");
                    found.doubtful.push((path.clone(), error));
                }
                continue;
            };
            let copy = by_run.get(&index.key());
            if copy.is_none_or(|copy| is_later(&index, &copy.index)) {
                by_run.insert(index.key(), IndexFile { path, index });
            }
        }
        let mut indexes = Self::default();
        for run in &found.runs {
            let file = by_run.remove(&key_of_run(&run.header));
            indexes.of_runs.push(file.map(|file| file.index));
        }
        for IndexFile { path, mut index } in by_run.into_values() {
            let reason = format!("the trace that belongs to {} is missing", path.display());
            index.note_hole(reason, None);
            indexes.orphans.push(index);
        }
        indexes
    }
}
