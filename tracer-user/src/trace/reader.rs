//! Reads a trace file, record by record, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{FORMAT, Header, Record, decompress};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// The longest record is a frame, at about ten bytes for each queue.
const MAX_LINE: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[error("it is not a qptrace trace; for a kernel log, use \"qptrace explain\"")]
pub struct NotJson;

/// How a file ends.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Ending {
    Clean,
    /// The trace goes on in the next piece.
    Continued,
    /// The writer never got to close it.
    #[default]
    Unclean,
}

pub struct Reader {
    pub header: Header,
    lines: Box<dyn BufRead>,
    line: Vec<u8>,
    line_number: u64,
    pub ending: Ending,
    /// The numbers of whole lines that held no record: how many, and the first.
    pub damaged: Option<(u64, u64)>,
    /// Why reading stopped before the file's end, if it did.
    pub broke_off: Option<String>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || Self::new(File::open(path)?);
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn new(input: impl Read + 'static) -> Result<Self> {
        let mut lines = decompress(input).context("its start is damaged")?;
        let start = lines.fill_buf().context("its start is damaged")?;
        ensure!(!start.is_empty(), "it is empty");
        let mut reader = Self {
            header: Header::default(),
            lines,
            line: Vec::new(),
            line_number: 0,
            ending: Ending::Unclean,
            damaged: None,
            broke_off: None,
        };
        reader.read_line().context("its start is damaged")?;
        reader.header = parse_header(&reader.line)?;
        Ok(reader)
    }

    fn read_line(&mut self) -> io::Result<usize> {
        self.line.clear();
        self.line_number += 1;
        self.lines
            .by_ref()
            .take(MAX_LINE)
            .read_until(b'\n', &mut self.line)
    }
}

/// Whether these first bytes of a file, unpacked, are a trace's. A few dozen are enough.
pub fn starts_with_header(start: &[u8]) -> bool {
    let start = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(start);
    let mut dense = start.iter().filter(|byte| !byte.is_ascii_whitespace());
    (br#"{"type":"header""#.iter()).all(|byte| dense.next() == Some(byte))
}

fn parse_header(line: &[u8]) -> Result<Header> {
    let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
    let value: serde_json::Value = match serde_json::from_slice(line) {
        Ok(value) => value,
        Err(_) if starts_with_header(line) => {
            bail!("its first record is damaged or cut short")
        }
        Err(_) => bail!(NotJson),
    };
    match (value["type"].as_str(), value["format"].as_u64()) {
        (Some("header"), Some(format)) if format > FORMAT.into() => bail!(
            "it has trace format {format}, and this qptrace reads up to {FORMAT}; install a newer one"
        ),
        (Some("header"), Some(_)) => {
            serde_json::from_value(value).context("its first record is damaged")
        }
        (Some("finding" | "summary"), _) => {
            bail!("it is the output of --json; a trace is what -o saves")
        }
        _ => bail!("it is not a qptrace trace: its first record is no header"),
    }
}

/// The records after the header. A damaged line is skipped and counted.
impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        loop {
            match self.read_line() {
                Ok(0) => return None,
                Ok(_) => {}
                // A compressed stream that was never closed ends like this.
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return None,
                Err(error) => {
                    self.broke_off = Some(format!("at line {}: {error}", self.line_number));
                    self.ending = Ending::Unclean;
                    return None;
                }
            }
            match serde_json::from_slice(&self.line) {
                // Pieces may be joined with `cat`, but another run's queues would pass for ours.
                Ok(Record::Header(header)) if run_of(&header) != run_of(&self.header) => {
                    self.broke_off = Some(format!(
                        "at line {}: another trace begins there; give each as a file of its own",
                        self.line_number
                    ));
                    self.lines = Box::new(io::empty());
                    return None;
                }
                Ok(Record::Unknown) => return Some(Record::Unknown),
                Ok(record) => {
                    self.ending = match record {
                        Record::End { .. } => Ending::Clean,
                        Record::Continued => Ending::Continued,
                        _ => Ending::Unclean,
                    };
                    return Some(record);
                }
                // A last line that was cut short is no damage: the crash did that.
                Err(_) if self.line.trim_ascii().is_empty() || !self.line.ends_with(b"\n") => {}
                Err(_) => self.damaged.get_or_insert((0, self.line_number)).0 += 1,
            }
        }
    }
}

/// The files of one run, in order.
pub struct Run {
    pub header: Header,
    pub pieces: Vec<Piece>,
    /// How many pieces before the last one are not there.
    pub missing_pieces: u64,
}

fn run_of(header: &Header) -> (String, jiff::Timestamp) {
    (header.host.clone(), header.wall_time(header.started))
}

pub enum Piece {
    Closed(PathBuf),
    /// A pipe, which cannot be opened twice.
    Open(PathBuf, Box<Reader>),
}

impl Piece {
    pub fn path(&self) -> &Path {
        let (Self::Closed(path) | Self::Open(path, _)) = self;
        path
    }
}

/// Sorts files into runs. A directory stands for the traces in it. Each file that cannot be read
/// gives an error of its own, and the others still count.
pub fn runs(paths: &[PathBuf]) -> (Vec<Run>, Vec<anyhow::Error>) {
    let (mut found, mut errors) = (Vec::new(), Vec::new());
    for path in paths {
        let files = files_at(path).map_err(|error| errors.push(error));
        for path in files.into_iter().flatten() {
            match Reader::open(&path) {
                Ok(reader) if path.is_file() => found.push((reader.header, Piece::Closed(path))),
                Ok(reader) => {
                    found.push((reader.header.clone(), Piece::Open(path, Box::new(reader))))
                }
                Err(error) => errors.push(error),
            }
        }
    }
    found.sort_by_key(|(header, _)| (run_of(header), header.piece));
    found.dedup_by_key(|(header, _)| (run_of(header), header.piece));
    let mut runs: Vec<Run> = Vec::new();
    for (header, piece) in found {
        match runs
            .last_mut()
            .filter(|run| run_of(&run.header) == run_of(&header))
        {
            Some(run) => {
                run.missing_pieces = u64::from(header.piece) - run.pieces.len() as u64;
                run.pieces.push(piece);
            }
            None => runs.push(Run {
                missing_pieces: header.piece.into(),
                header,
                pieces: vec![piece],
            }),
        }
    }
    (runs, errors)
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if path == Path::new("-") {
        return Ok(vec!["/dev/stdin".into()]);
    }
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries = path
        .read_dir()
        .with_context(|| format!("cannot read {}", path.display()))?;
    let traces = entries
        .flatten()
        .filter(|entry| entry.file_name().to_string_lossy().contains(".jsonl"));
    let mut files: Vec<_> = traces.map(|entry| entry.path()).collect();
    // Opening a FIFO that nobody named would wait for ever.
    files.retain(|path| path.is_file());
    files.sort();
    ensure!(
        !files.is_empty(),
        "{} holds no trace (*.jsonl or *.jsonl.zst)",
        path.display()
    );
    Ok(files)
}
