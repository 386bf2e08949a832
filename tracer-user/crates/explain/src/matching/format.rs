//! Compiles the format of a message, and extracts the facts of a message that fits it.

use std::ops::Range;

use regex::bytes::{CaptureLocations, Regex, RegexBuilder};

use crate::terms::{Fact, Facts, Value};

const DECIMAL: &str = r"-?\d{1,20}";
const ERRNO: &str = r"-\d{1,4}\b";
const HEXADECIMAL: &str = r"(?:0x)?[0-9a-fA-F]{1,32}";
/// Words end up in suggested commands, so they hold nothing that a shell would act on.
const WORD: &str = r"\w[\w.@/-]{0,79}";
const PCI_ADDRESS: &str = r"(?:[0-9a-f]{4,5}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]";
/// A host's name, or an address of either family.
const ADDRESS: &str = r"[\w:][\w.:-]{0,100}\b";
const FEW_WORDS: &str = r"[\w/ -]{1,60}";
/// A fact whose form begins in one of these ways is a decimal number.
const DECIMAL_FORMS: [&str; 4] = [":d", ":e", "=-", "=[1-9]"];

/// A regular expression with placeholders, in which `name` is a [`Fact`].
///
/// | Placeholder | Takes |
/// |---|---|
/// | `{name:d}`, `{name:e}`, `{name:x}` | a decimal number, a negative errno, a hexadecimal number |
/// | `{name:w}`, `{name:t}` | a word, a few words |
/// | `{name:p}`, `{name:a}` | a PCI address, a host or its address |
/// | `{name=a\|b}` | whatever the expression after `=` matches |
/// | `%d`, `%x`, `%s` | a value that is of no interest |
///
/// Runs of spaces in a message have become one space.
pub struct Format {
    regex: Regex,
    locations: CaptureLocations,
    groups: Vec<Group>,
}

/// What one capture group of the regular expression holds.
struct Group {
    fact: Fact,
    is_decimal: bool,
}

impl Group {
    fn value(&self, text: &str) -> Value {
        if self.is_decimal
            && let Ok(number) = text.parse()
        {
            return Value::Number(number);
        }
        text.trim().into()
    }
}

impl Format {
    /// # Panics
    /// If the format is malformed or names no fact. Formats are constants, and a test compiles them all.
    pub fn new(format: &str) -> Self {
        let (pattern, groups) = expand(format);
        let regex = RegexBuilder::new(&pattern)
            .unicode(false)
            .build()
            .expect("the format is valid");
        Self {
            locations: regex.capture_locations(),
            regex,
            groups,
        }
    }

    pub fn is_in(&self, text: &[u8]) -> bool {
        self.regex.is_match(text)
    }

    /// Where the format is in `text`, and the facts there.
    pub fn find(&mut self, text: &str) -> Option<(Range<usize>, Facts)> {
        // Most formats that are tried do not fit, which is quicker to learn without the groups.
        if !self.is_in(text.as_bytes()) {
            return None;
        }
        let whole = self
            .regex
            .captures_read(&mut self.locations, text.as_bytes())?;
        let mut facts = Facts::default();
        for (number, group) in (1..).zip(&self.groups) {
            if let Some((start, end)) = self.locations.get(number)
                && let Some(captured) = text.get(start..end)
            {
                facts.add(group.fact, group.value(captured));
            }
        }
        Some((whole.range(), facts))
    }

    pub fn facts_in(&mut self, text: &str) -> Option<Facts> {
        self.find(text).map(|(_, facts)| facts)
    }
}

/// What an open brace in a format began.
enum Brace {
    Fact,
    Repetition,
}

/// Turns a format into a regular expression, in which only the facts are captured.
fn expand(format: &str) -> (String, Vec<Group>) {
    let mut pattern = String::new();
    let mut groups = Vec::new();
    let mut open_braces = Vec::new();
    let mut rest = format;
    while let Some(character) = rest.chars().next() {
        rest = &rest[character.len_utf8()..];
        match character {
            '\\' => {
                pattern.push(character);
                pattern.push_str(take_letter(&mut rest));
            }
            '(' if !rest.starts_with('?') => pattern.push_str("(?:"),
            '%' => pattern.push_str(placeholder(take_letter(&mut rest))),
            '{' if rest.starts_with(char::is_alphabetic) => {
                let (name, form) = rest.split_at(rest.find([':', '=']).unwrap_or_default());
                groups.push(Group {
                    fact: name
                        .parse()
                        .unwrap_or_else(|_| panic!("no fact is called {name}")),
                    is_decimal: DECIMAL_FORMS.iter().any(|start| form.starts_with(start)),
                });
                open_braces.push(Brace::Fact);
                pattern.push('(');
                rest = &form[1..];
                if form.starts_with(':') {
                    pattern.push_str(placeholder(take_letter(&mut rest)));
                }
            }
            '{' => {
                open_braces.push(Brace::Repetition);
                pattern.push(character);
            }
            '}' => match open_braces.pop() {
                Some(Brace::Fact) => pattern.push(')'),
                _ => pattern.push(character),
            },
            _ => pattern.push(character),
        }
    }
    (pattern, groups)
}

fn take_letter<'a>(text: &mut &'a str) -> &'a str {
    let (letter, rest) = text.split_at(1);
    *text = rest;
    letter
}

fn placeholder(letter: &str) -> &'static str {
    match letter {
        "d" => DECIMAL,
        "e" => ERRNO,
        "x" => HEXADECIMAL,
        "w" => WORD,
        "p" => PCI_ADDRESS,
        "t" => FEW_WORDS,
        "a" => ADDRESS,
        "s" => r"\S+",
        _ => panic!("no placeholder is called {letter}"),
    }
}
