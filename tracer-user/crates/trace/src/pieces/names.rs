//! The names of a trace's pieces: `trace.jsonl.zst`, then `trace.0001.jsonl.zst`, and so on.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::reader::Reader;

pub struct PieceNames {
    pub first: PathBuf,
}

impl PieceNames {
    pub fn path(&self, number: u32) -> PathBuf {
        if number == 0 {
            return self.first.clone();
        }
        let name = self.first.file_name().unwrap_or_default().to_string_lossy();
        let dot = name
            .find(".jsonl")
            .or(name.rfind('.'))
            .unwrap_or(name.len());
        let (stem, suffix) = name.split_at(dot);
        self.first
            .with_file_name(format!("{stem}.{number:04}{suffix}"))
    }

    /// The file that has the first name, and the later pieces of an earlier trace of that name.
    /// Those pieces count even if the first piece was rotated away.
    pub fn earlier_trace(&self) -> Vec<PathBuf> {
        let directory = self.first.with_file_name(".");
        let entries = directory.read_dir().into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries
            .filter_map(|entry| self.later_piece(&entry.file_name()))
            .collect();
        paths.sort();
        if is_regular_file(&self.first) {
            paths.insert(0, self.first.clone());
        }
        paths
    }

    /// The path of the file called `name`, if its name and its header are both a later piece's.
    fn later_piece(&self, name: &OsStr) -> Option<PathBuf> {
        let text = name.to_string_lossy();
        let mut numbers = text.split('.').filter_map(|part| part.parse().ok());
        let number = numbers.find(|&number| self.path(number).file_name() == Some(name))?;
        let path = self.path(number);
        if !is_regular_file(&path) {
            return None;
        }
        // The number in a name runs ahead of the piece's number where names were taken.
        let piece = Reader::open(&path).ok()?.header.piece;
        (1..=number).contains(&piece).then_some(path)
    }
}

fn is_regular_file(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.is_file())
}
