//! Removes what terminals, editors and log daemons add to a line.

use std::sync::LazyLock;

use regex::Regex;

/// Colour and cursor codes: raw, as rsyslog writes them, and as `cat -v` shows them.
static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"(?:\x1b|#033|\^\[)(?:\[[0-9;?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-9A-B])",
    )
    .expect("the pattern is valid")
});

/// Whether no colour code or invisible character (U+00AD, U+20xx) can stand inside a word.
pub fn is_plain(line: &[u8]) -> bool {
    !has_byte(line, |byte| matches!(byte, 0 | 0x1b | 0x80 | 0xad))
}

/// Unlike `any`, this has no early exit, so that the compiler can vectorize it.
fn has_byte(line: &[u8], is_wanted: impl Fn(u8) -> bool) -> bool {
    line.iter()
        .fold(false, |found, byte| found | is_wanted(*byte))
}

/// Returns the line's words with one space between them.
pub fn clean(line: &[u8]) -> String {
    let line = line.trim_ascii();
    let may_need_cleaning = has_byte(
        line,
        |byte| matches!(byte, ..0x20 | 0x7f.. | b'#' | b'^' | b'\\'),
    );
    if !may_need_cleaning && let Ok(text) = str::from_utf8(line) {
        return squeeze(text);
    }
    let mut text = ESCAPE
        .replace_all(&String::from_utf8_lossy(line), "")
        .into_owned();
    for escaped_space in ["#011", "#012", "#015", r"\x09", r"\x0a", "^M"] {
        if text.contains(escaped_space) {
            text = text.replace(escaped_space, " ");
        }
    }
    let visible: String = text.chars().filter_map(plain_form).collect();
    squeeze(visible.trim())
}

/// The character that an editor or a web page replaced by this one. `None` for an invisible one.
fn plain_form(character: char) -> Option<char> {
    if character.is_whitespace() || character == char::REPLACEMENT_CHARACTER {
        return Some(' ');
    }
    match character {
        '\u{feff}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{ad}' => None,
        '\u{2018}' | '\u{2019}' => Some('\''),
        '\u{201c}' | '\u{201d}' => Some('"'),
        '\u{2010}'..='\u{2013}' | '\u{2212}' => Some('-'),
        _ if character.is_control() => None,
        _ => Some(character),
    }
}

/// Turns each run of spaces into one.
fn squeeze(mut text: &str) -> String {
    if !text.contains("  ") {
        return text.to_owned();
    }
    let mut squeezed = String::with_capacity(text.len());
    while let Some(at) = text
        .as_bytes()
        .array_windows()
        .position(|pair| pair == b"  ")
    {
        squeezed.push_str(&text[..=at]);
        text = text[at..].trim_start_matches(' ');
    }
    squeezed.push_str(text);
    squeezed
}
