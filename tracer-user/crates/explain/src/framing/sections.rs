//! Headings that say which host the lines below them come from.

use std::sync::LazyLock;

use regex::Regex;

use super::stamp::word;
use super::{Message, pattern};

/// What `clush -b` and `dshbak` put above and below a host's name.
const RULE: &str = "---------------";
/// Every heading holds one of these.
pub const ANCHORS: [&str; 6] = [
    RULE,
    " | CHANGED",
    " | SUCCESS",
    " | FAILED",
    "] => {",
    "]: FAILED!",
];

/// Whether a line ends a heading, so that a new section begins.
#[derive(PartialEq, Eq)]
pub enum Heading {
    Complete,
    None,
}

#[derive(Default)]
pub struct Sections {
    /// The host of the section that is being read.
    pub host: Option<String>,
    /// The number of the line that holds the last rule of dashes.
    rule_line: Option<u64>,
    /// The name below that rule. It becomes the host if a second rule follows.
    heading: Option<String>,
}

impl Sections {
    pub fn is_in_heading(&self, line: u64) -> bool {
        self.rule_line.is_some_and(|rule| line <= rule + 2)
    }

    pub fn read_ansible(&mut self, line: &str) {
        static HEADING: LazyLock<Regex> = LazyLock::new(|| {
            pattern(
                r"^(?:([\w.-]{1,253}) \| (?:CHANGED|SUCCESS|FAILED)|(?:ok|changed|fatal): \[([\w.-]{1,253})\])",
            )
        });
        if HEADING.is_match(line)
            && let Some(found) = HEADING.captures(line)
        {
            let (_, [host]) = found.extract();
            self.host = Some(host.to_owned());
        }
    }

    /// Reads a line that may be part of a heading of `clush -b` or `dshbak`.
    pub fn read_clush(&mut self, message: &Message) -> Heading {
        let below_rule = self.rule_line.map(|rule| message.line - rule);
        if message.text.starts_with(RULE) && message.text.len() <= RULE.len() + 1 {
            match self.heading.take() {
                Some(host) if below_rule == Some(2) => {
                    self.host = Some(host);
                    self.rule_line = None;
                    return Heading::Complete;
                }
                _ => self.rule_line = Some(message.line),
            }
        } else if below_rule == Some(1) && !message.framed {
            // clush adds the number of hosts: "node[1-4] (4)".
            let (name, rest) = word(&message.text);
            self.heading = (name.len() < 256 && (rest.is_empty() || rest.starts_with('(')))
                .then(|| name.to_owned());
        }
        Heading::None
    }
}
