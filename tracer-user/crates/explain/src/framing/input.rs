//! Unpacks and decodes an input, and cuts it into lines.

use std::io::{self, BufReader, Read};

use anyhow::{Context, bail};
use encoding_rs_io::DecodeReaderBytes;
use qptrace_trace::{self as trace, Source};

/// A longer line is skipped and counted. Ansible puts a whole log on one line.
pub const MAX_LINE_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 128 << 10;
const HEAD_BYTES: usize = 8192;
const DAMAGED: &str = "it cannot be read, or its compressed data is damaged";

/// One physical line.
pub enum Raw<'a> {
    Line {
        text: &'a [u8],
        /// False for text after a carriage return, as after a progress bar, which keeps the line's number.
        is_new: bool,
    },
    TooLong,
}

pub struct Input<'a>(Source<'a>);

impl<'a> Input<'a> {
    pub fn open(source: impl Read + 'a) -> anyhow::Result<Self> {
        let unpacked = trace::decompress(source).context(DAMAGED)?;
        let text = Box::new(BufReader::new(DecodeReaderBytes::new(unpacked)));
        let (head, text) = trace::peek(text, HEAD_BYTES).context(DAMAGED)?;
        if trace::reader::starts_with_header(&head) {
            bail!("it is a qptrace trace, not a log; give it to \"qptrace report\"");
        }
        if let Some(way_out) = advice_if_binary(&head) {
            bail!("it is not text; {way_out}");
        }
        Ok(Self(text))
    }

    /// Hands over every line. On an error, all that could be read has been handed over.
    pub fn for_each_line(mut self, mut take: impl FnMut(Raw)) -> io::Result<()> {
        let mut buffer = vec![0; MAX_LINE_BYTES + READ_BYTES];
        let mut filled = 0;
        let mut splitter = Splitter::default();
        loop {
            let searched = filled;
            match self.0.read(&mut buffer[filled..filled + READ_BYTES]) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(read) if read > 0 => filled += read,
                end => {
                    if filled > 0 || splitter.has_overflowed {
                        take(splitter.line(&buffer[..filled], b'\n'));
                    }
                    return end.map(drop);
                }
            }
            let mut start = 0;
            for offset in memchr::memchr2_iter(b'\n', b'\r', &buffer[searched..filled]) {
                let end = searched + offset;
                take(splitter.line(&buffer[start..end], buffer[end]));
                start = end + 1;
            }
            // A crash leaves a hole of zeros in a log file, and the next boot's first line follows it.
            start += buffer[start..filled]
                .iter()
                .take_while(|byte| **byte == 0)
                .count();
            if filled - start > MAX_LINE_BYTES {
                splitter.has_overflowed = true;
                start = filled;
            }
            buffer.copy_within(start..filled, 0);
            filled -= start;
        }
    }
}

/// Remembers how the lines so far have ended.
#[derive(Default)]
struct Splitter {
    follows_carriage_return: bool,
    /// In a file with no line feed, a carriage return ends a line.
    has_line_feeds: bool,
    /// The start of the current line was thrown away, as the line is too long.
    has_overflowed: bool,
}

impl Splitter {
    /// `end` is the byte that ended the text.
    fn line<'a>(&mut self, text: &'a [u8], end: u8) -> Raw<'a> {
        let is_new = !self.follows_carriage_return || !self.has_line_feeds && !text.is_empty();
        self.follows_carriage_return = end == b'\r';
        self.has_line_feeds |= end == b'\n';
        let is_too_long = self.has_overflowed || text.len() > MAX_LINE_BYTES;
        self.has_overflowed = false;
        if is_too_long {
            Raw::TooLong
        } else {
            Raw::Line { text, is_new }
        }
    }
}

/// What the user can do instead, if an input that starts with `head` is not text.
fn advice_if_binary(head: &[u8]) -> Option<&'static str> {
    let starts = |magic: &[u8]| head.starts_with(magic);
    if starts(b"LPKSHHRH") {
        return Some(
            "this is a systemd journal: run \"journalctl --file FILE _TRANSPORT=kernel | qptrace explain\"",
        );
    }
    if starts(b"\x7fELF") || starts(b"KDUMP   ") || starts(b"makedumpfile\0") {
        return Some(
            "if it is a vmcore, give the vmcore-dmesg.txt beside it, or make one with \"makedumpfile --dump-dmesg\"",
        );
    }
    if starts(b"PK\x03\x04") || starts(b"BZh9") || head.get(257..262) == Some(b"ustar") {
        return Some("unpack the archive, and give the kernel log inside it");
    }
    // Zeros do not count, and a little noise is allowed: serial consoles produce both.
    let content = head.iter().filter(|byte| **byte != 0).count();
    let noise = head
        .iter()
        .filter(|byte| matches!(byte, 1..=6 | 14..=26 | 28..=31))
        .count();
    (noise > 8 && noise * 20 > content)
        .then_some("give the output of dmesg or \"journalctl -k\", plain or as gzip, xz or zstd")
}
