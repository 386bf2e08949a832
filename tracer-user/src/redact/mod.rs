//! Replaces what identifies a site with aliases, before any output sees it. One value gets one
//! alias in all that one command prints.
//!
//! No pattern finds every name in free text. So text stays only in the fields that [`fields`]
//! lists, and a log line only as the values that were parsed from it.

mod aliases;
mod fields;
mod records;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;

use self::aliases::{Aliases, Kind};
use self::fields::Treatment;
use self::records::OpenPlaces;
use crate::explain::{self, Explainer, Explanation, LineMasker, WITHHELD};
use crate::trace::{Header, Record};

#[derive(Default)]
pub struct Redactor {
    names: Names,
    open_places: OpenPlaces,
    lines: Option<LineMasker>,
}

impl Redactor {
    /// Numbers hosts in the caller's order, and not as they turn up.
    pub fn learn_host(&mut self, host: &str) {
        self.names.show(Treatment::Host, host);
    }

    pub fn host(&mut self, host: &str) -> String {
        self.names.show(Treatment::Host, host)
    }

    pub fn device(&mut self, device: &str) -> String {
        self.names.show(Treatment::Device, device)
    }

    /// Files are often named after hosts.
    pub fn learn_file(&mut self, path: &Path) {
        self.names.learn_file(path.display().to_string());
    }

    /// For qptrace's own messages about the files that it has learned.
    pub fn scrub_paths(&mut self, text: &mut String) {
        *text = self.names.show(Treatment::Sentence, text);
    }

    /// Paths and commands can hold anything, so only flags and plain amounts stay.
    pub fn header(&mut self, mut header: Header) -> Result<Header> {
        static PLAIN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^(--[a-z-]*|-[a-z]|watch|scan|top|(--[a-z-]+=)?\d+(\.\d+)?[a-zA-Z]{0,3})$")
                .expect("the pattern is valid")
        });
        let words = std::mem::take(&mut header.command_line);
        let mut header = records::redact(header, &mut self.names, &mut self.open_places)?;
        let own = words.split(|word| word == "--").next().unwrap_or_default();
        let kept = own
            .iter()
            .skip(1)
            .map(|word| if PLAIN.is_match(word) { word } else { WITHHELD });
        let wrapped = (own.len() < words.len()).then_some(["--", WITHHELD]);
        let line = ["qptrace"]
            .into_iter()
            .chain(kept)
            .chain(wrapped.into_iter().flatten());
        header.command_line = line.map(str::to_owned).collect();
        header.redacted = true;
        Ok(header)
    }

    pub fn record(&mut self, mut record: Record) -> Result<Record> {
        let line = match &mut record {
            Record::KernelMessage { text, .. } => std::mem::take(text),
            _ => String::new(),
        };
        let mut record = records::redact(record, &mut self.names, &mut self.open_places)?;
        if let Record::KernelMessage { text, .. } = &mut record {
            let mask = &mut |name: &str, value: &str| self.names.show_fact(name, value);
            *text = self.lines.get_or_insert_default().fields(&line, mask);
        }
        Ok(record)
    }

    /// Takes the place of [`Explainer::finish`].
    pub fn explain(&mut self, explainer: Explainer) -> Explanation {
        explainer.finish_masked(&mut |name, value| self.names.show_fact(name, value))
    }
}

/// The aliases given so far.
#[derive(Default)]
struct Names {
    aliases: Aliases,
    /// Each with its alias, the longest first, as one may begin another.
    files: Vec<(String, String)>,
}

impl Names {
    fn learn_file(&mut self, path: String) {
        if path != "-" {
            let alias = self.aliases.of(Kind::File, &path);
            let order = |file: &str| Reverse(file.len());
            let place = self
                .files
                .partition_point(|(file, _)| order(file) < order(&path));
            self.files.insert(place, (path, alias));
        }
    }

    fn show_fact(&mut self, name: &str, value: &str) -> String {
        let treatment = match (name, fields::of_fact(name)) {
            ("file", _) => return self.aliases.of(Kind::File, value),
            ("warning", _) => Treatment::Sentence,
            (_, Treatment::Keep) if !value.contains(' ') => Treatment::Keep,
            (_, Treatment::Keep | Treatment::Unlisted) => match explain::is_known_phrase(value) {
                true => Treatment::Keep,
                false => Treatment::Unlisted,
            },
            (_, treatment) => treatment,
        };
        self.show(treatment, value)
    }

    fn show(&mut self, treatment: Treatment, text: &str) -> String {
        match treatment {
            _ if text.is_empty() => String::new(),
            Treatment::Keep => text.to_owned(),
            Treatment::Host => self.host(text),
            Treatment::Device if fields::is_kernels_device_name(text) => text.to_owned(),
            Treatment::Device => self.aliases.address_or(Kind::Device, text),
            Treatment::Sentence => self.sentence(text),
            Treatment::Unlisted => self.aliases.address_or(Kind::Text, text),
        }
    }

    /// A LID and the network of a Lustre NID identify nobody.
    fn host(&mut self, text: &str) -> String {
        let is_lid = text
            .strip_prefix("lid ")
            .is_some_and(|lid| lid.parse::<u16>().is_ok());
        let is_network =
            |net: &str| explain::is_known_phrase(net.trim_end_matches(char::is_numeric));
        match text.rsplit_once('@') {
            _ if is_lid => text.to_owned(),
            Some((address, net)) if is_network(net) => {
                format!("{}@{net}", self.aliases.address_or(Kind::Address, address))
            }
            _ => self.aliases.address_or(Kind::Host, text),
        }
    }

    /// Ends at the first word that is more than a word: it may begin a path with spaces in it.
    fn sentence(&mut self, mut rest: &str) -> String {
        const PUNCTUATION: [char; 7] = ['.', ',', ':', ';', '(', ')', '"'];
        let mut said = String::new();
        while !rest.is_empty() {
            let ends_word =
                |after: &str| after.is_empty() || after.starts_with([' ', ':', ';', ',']);
            let file = self.files.iter().find_map(|(file, alias)| {
                Some((
                    alias,
                    rest.strip_prefix(file.as_str())
                        .filter(|after| ends_word(after))?,
                ))
            });
            if let Some((alias, after)) = file {
                (said, rest) = (said + alias, after);
                continue;
            }
            let (spaced, after) = rest.split_at(rest.find(' ').map_or(rest.len(), |at| at + 1));
            let word = spaced.trim_end().trim_matches(PUNCTUATION);
            let device = word
                .split_once('/')
                .filter(|(_, port)| port.parse::<u8>().is_ok());
            let name = device.map_or(word, |(device, _)| device);
            let name = name.strip_suffix("'s").unwrap_or(name);
            let is_plain = name
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-'".contains(c))
                || word.parse::<jiff::Timestamp>().is_ok();
            match self.aliases.known(name) {
                Some(alias) => said += &spaced.replacen(name, &alias, 1),
                None if is_plain => said += spaced,
                None => return said + WITHHELD,
            }
            rest = after;
        }
        said
    }
}
