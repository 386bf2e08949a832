//! Judges a file in a directory that does not open as a trace. The file is passed over only if its
//! content shows that it cannot hold a trace.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::LazyLock;

use regex::bytes::Regex;

use crate::decompress;

const BYTES_LOOKED_AT: u64 = 64 << 10;
/// Each archive's name, the offset of its magic bytes, and the bytes.
const ARCHIVES: [(&str, usize, &[u8]); 5] = [
    ("bzip2", 0, b"BZh"),
    ("tar", 257, b"ustar"),
    ("zip", 0, b"PK\x03\x04"),
    ("lz4", 0, b"\x04\x22\x4d\x18"),
    ("7z", 0, b"7z\xbc\xaf"),
];
/// The first bytes of programs, crash dumps, pictures and documents.
const OTHER_FORMATS: [&[u8]; 6] = [
    b"\x7fELF",
    b"KDUMP   ",
    b"makedumpfile",
    b"\x89PNG",
    b"\xff\xd8\xff",
    b"%PDF",
];
const PERFETTO_SUFFIXES: [&str; 2] = ["pftrace", "perfetto-trace"];

/// Why a file may hold a trace.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum MayHoldTrace {
    #[error("it is packed with {0} and may hold a trace; unpack it first")]
    Archive(&'static str),
    #[error("it has records of a trace, but does not begin with a header")]
    Records,
    #[error("it is in an unknown format and may hold a trace; unpack it, or move it away")]
    UnknownFormat,
}

pub fn may_hold_trace(path: &Path) -> Option<MayHoldTrace> {
    static RECORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""type"\s*:\s*"(header|tick|queue|sample|kernel-message|end)""#)
            .expect("the pattern is valid")
    });
    let Ok(content) = File::open(path).and_then(decompress) else {
        return Some(MayHoldTrace::UnknownFormat);
    };
    let mut start = Vec::new();
    // What precedes any damage is enough to go by.
    let _ = content.take(BYTES_LOOKED_AT).read_to_end(&mut start);
    for (name, place, magic) in ARCHIVES {
        if start.get(place..place + magic.len()) == Some(magic) {
            return Some(MayHoldTrace::Archive(name));
        }
    }
    let suffix = path.extension().unwrap_or_default();
    if OTHER_FORMATS.iter().any(|magic| start.starts_with(magic))
        || PERFETTO_SUFFIXES.iter().any(|known| suffix == *known)
    {
        return None;
    }
    if RECORD.is_match(&start) {
        return Some(MayHoldTrace::Records);
    }
    let is_binary = start.iter().any(|byte| *byte < b'\x07');
    is_binary.then_some(MayHoldTrace::UnknownFormat)
}
