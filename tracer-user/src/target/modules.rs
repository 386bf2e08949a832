//! Loaded modules, from the parts of sysfs that take no driver's lock.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::trace::Module;

fn directory(module: &str) -> PathBuf {
    Path::new("/sys/module").join(module)
}

/// A small file's text, trimmed; `None` if there is none.
pub fn read_text(path: impl AsRef<Path>) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Differs from one load of the module to the next. `None` until its init has finished.
pub fn incarnation(module: &str) -> Option<u64> {
    let directory = directory(module);
    let inode = fs::metadata(&directory).ok()?.ino();
    (read_text(directory.join("initstate"))? == "live").then_some(inode)
}

pub fn describe(module: &str) -> Module {
    let directory = directory(module);
    let note = fs::read(directory.join("notes/.note.gnu.build-id")).unwrap_or_default();
    // The id follows three words and the name "GNU".
    let build_id = note.get(16..).filter(|id| !id.is_empty());
    Module {
        name: module.to_owned(),
        version: read_text(directory.join("version")),
        build_id: build_id.map(|id| id.iter().map(|byte| format!("{byte:02x}")).collect()),
        out_of_tree: read_text(directory.join("taint")).is_some_and(|taint| taint.contains('O')),
        ..Module::default()
    }
}
