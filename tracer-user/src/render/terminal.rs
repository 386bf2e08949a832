//! Makes text from outside (logs, traces, process names) safe to print.

use std::borrow::Cow;

/// Returns `text` on one line, with every character that a terminal would act on, or that
/// hides or reorders its neighbours, spelled out as an escape such as `\x1b`.
pub(crate) fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(is_unsafe) {
        return Cow::Borrowed(text);
    }
    let mut safe = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if !is_unsafe(c) {
            safe.push(c);
            continue;
        }
        match u32::from(c) {
            0x09 => safe.push(' '),
            code @ ..=0xff => safe.push_str(&format!("\\x{code:02x}")),
            code => safe.push_str(&format!("\\u{{{code:x}}}")),
        }
    }
    Cow::Owned(safe)
}

fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c,
            // These are zero-width characters, direction marks, line separators, embeddings and isolates.
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_text_is_not_copied() {
        assert!(matches!(printable("ib0: größe — 5"), Cow::Borrowed(_)));
    }

    #[test]
    fn control_codes_and_direction_changes_are_spelled_out() {
        assert_eq!(
            printable("a\x1b[2J\r\n\tb\x7f\u{9b}c\u{202e}d"),
            r"a\x1b[2J\x0d\x0a b\x7f\x9bc\u{202e}d"
        );
    }
}
