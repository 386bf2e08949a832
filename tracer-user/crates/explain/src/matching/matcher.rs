//! Finds the first rule that a message fits. Only the rules whose anchors it holds are tried.

use std::hash::BuildHasher;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxBuildHasher;

use super::anchors::{self, Anchors};
use super::rule::{Action, Heading, Needs, Rule};
use super::{COMPLAINT, Format, is_chatter};
use crate::framing::{self, Source};
use crate::terms::{Facts, device};

/// What identifies a message is near its start.
const MAX_MESSAGE_BYTES: usize = 2048;
const REMEMBERED_MESSAGES: usize = 512;

/// A rule that fits a message.
pub struct Found {
    pub rule: &'static Rule,
    pub span: Range<usize>,
    pub facts: Facts,
    /// The message stands inside a sentence or a subject line.
    pub is_quoted: bool,
    /// The rule is for a message of the kernel's.
    pub is_kernels: bool,
}

impl Found {
    /// Whether the rule knows this very message. Other rules take whatever is left.
    pub fn is_specific(&self) -> bool {
        let takes_what_is_left = matches!(
            self.rule.action,
            Action::Unknown | Action::UnknownFatal | Action::StackReport(Heading::Missing)
        );
        !takes_what_is_left && !self.span.is_empty()
    }
}

/// A rule, and its format once a message has needed that. Compiling them all would take long.
struct LazyRule {
    rule: &'static Rule,
    format: Option<Format>,
}

/// The rules that look for one anchor.
#[derive(Clone, Default)]
struct AnchorUse {
    rules: Vec<usize>,
    /// The anchor only shows that a line speaks of RDMA, which matters if the line also complains.
    is_weak: bool,
}

#[derive(Clone, Default)]
struct Remembered {
    text: String,
    found: Option<Rc<Found>>,
}

pub struct Matcher {
    rules: Vec<LazyRule>,
    /// The kernel's rules come before this index, and the programs' from it on.
    first_program_rule: usize,
    anchors: Anchors,
    anchor_uses: Vec<AnchorUse>,
    complaint: Option<Format>,
    /// Logs repeat themselves, and joining wrapped lines asks about one text several times. So each
    /// result is kept, in the place that the hash of its text gives.
    remembered: Vec<Remembered>,
}

fn anchors_of(rule: &Rule) -> impl Iterator<Item = String> {
    rule.anchors.split(' ').map(|word| {
        let mut anchor = word.replace('~', " ");
        // A word of three letters is part of too many others, so it counts only before a space.
        if word.len() == 3 && !word.ends_with('_') {
            anchor.push(' ');
        }
        anchor
    })
}

fn shortened(mut anchor: String) -> String {
    anchor.truncate(anchors::LONGEST);
    anchor
}

/// Every word that makes a line worth parsing, for these rules or for framing. The list is sorted.
pub fn anchor_words(rules: impl Iterator<Item = &'static Rule>) -> Vec<String> {
    let of_framing = framing::anchors().map(str::to_owned);
    let all = rules.flat_map(anchors_of).chain(of_framing);
    let mut words: Vec<_> = all.map(shortened).collect();
    words.sort_unstable();
    words.dedup();
    words
}

impl Matcher {
    /// The rules are tried in the order given. A program's line is tried only against `programs`.
    pub fn new(
        kernel: impl IntoIterator<Item = &'static Rule>,
        programs: impl IntoIterator<Item = &'static Rule>,
    ) -> Self {
        let mut rules = Vec::from_iter(kernel);
        let first_program_rule = rules.len();
        rules.extend(programs);
        let words = anchor_words(rules.iter().copied());
        let mut anchor_uses = vec![AnchorUse::default(); words.len()];
        for (index, rule) in rules.iter().enumerate() {
            for anchor in anchors_of(rule).map(shortened) {
                if let Ok(place) = words.binary_search(&anchor) {
                    anchor_uses[place].rules.push(index);
                }
            }
        }
        for anchor in &mut anchor_uses {
            let needs_complaint = |index: &usize| rules[*index].needs == Needs::Complaint;
            anchor.is_weak = !anchor.rules.is_empty() && anchor.rules.iter().all(needs_complaint);
        }
        let lazy = |rule| LazyRule { rule, format: None };
        Self {
            rules: rules.into_iter().map(lazy).collect(),
            first_program_rule,
            anchors: Anchors::new(&words),
            anchor_uses,
            complaint: None,
            remembered: vec![Remembered::default(); REMEMBERED_MESSAGES],
        }
    }

    /// Whether a line holds an anchor, so that some rule may fit it.
    pub fn may_fit(&mut self, line: &[u8]) -> bool {
        if !self.anchors.any_in(line) {
            return false;
        }
        let has_strong_anchor = self
            .anchors
            .all_in(line)
            .any(|hit| !self.anchor_uses[hit.word].is_weak);
        has_strong_anchor || self.complains(line)
    }

    fn complains(&mut self, line: &[u8]) -> bool {
        self.complaint
            .get_or_insert_with(|| Format::new(COMPLAINT))
            .is_in(line)
    }

    /// Like [`Self::find`], but a program that quotes the kernel is not taken for the kernel.
    pub fn find_from(&mut self, source: Source, text: &str) -> Option<Rc<Found>> {
        if source == Source::Program {
            self.search(text, source)
        } else {
            self.find(text)
        }
    }

    /// The first rule that fits.
    pub fn find(&mut self, text: &str) -> Option<Rc<Found>> {
        let place = FxBuildHasher.hash_one(text) as usize % REMEMBERED_MESSAGES;
        if self.remembered[place].text == text {
            return self.remembered[place].found.clone();
        }
        let found = self.find_once(text);
        if text.len() <= MAX_MESSAGE_BYTES {
            let remembered = &mut self.remembered[place];
            text.clone_into(&mut remembered.text);
            remembered.found.clone_from(&found);
        }
        found
    }

    /// Like [`Self::find`], with nothing remembered.
    pub fn find_once(&mut self, text: &str) -> Option<Rc<Found>> {
        self.search(text, Source::Unknown)
    }

    fn search(&mut self, text: &str, source: Source) -> Option<Rc<Found>> {
        let mut hits = self.anchors.all_in(text.as_bytes()).peekable();
        // A progress bar, or a prefix of no known form, may run on for long before the message.
        let start = hits.peek()?.start.saturating_sub(MAX_MESSAGE_BYTES / 2);
        let mut candidates: Vec<usize> = hits
            .flat_map(|hit| &self.anchor_uses[hit.word].rules)
            .copied()
            .filter(|index| source != Source::Program || self.is_for_syslog_programs(*index))
            .collect();
        candidates.sort_unstable();
        candidates.dedup();
        let end = text.floor_char_boundary(start + MAX_MESSAGE_BYTES);
        let text = &text[text.floor_char_boundary(start)..end];
        candidates
            .into_iter()
            .find_map(|index| self.try_rule(index, text))
            .map(Rc::new)
    }

    fn is_for_syslog_programs(&self, index: usize) -> bool {
        index >= self.first_program_rule && !self.rules[index].rule.is_only_for_jobs
    }

    #[cfg(test)]
    pub fn compiled_formats(&self) -> usize {
        let compiled = self.rules.iter().filter(|lazy| lazy.format.is_some());
        compiled.count()
    }

    fn try_rule(&mut self, index: usize, text: &str) -> Option<Found> {
        let rule = self.rules[index].rule;
        if rule.needs == Needs::Complaint && !self.complains(text.as_bytes()) {
            return None;
        }
        let (span, captured) = self.rules[index]
            .format
            .get_or_insert_with(|| Format::new(rule.format))
            .find(text)?;
        let before = text.get(..span.start)?;
        let mut facts = device::from_prefix(before);
        facts.append(captured);
        let has_what_it_needs = match rule.needs {
            Needs::Nothing | Needs::Complaint => true,
            Needs::NoChatter => !is_chatter(text.get(..span.end)?),
            Needs::Device => device::names_device(&facts),
            Needs::RdmaDevice => device::names_rdma_device(&facts),
        };
        if !has_what_it_needs {
            return None;
        }
        for (fact, value) in rule.implies.into_iter().flatten() {
            facts.add(fact, value);
        }
        Some(Found {
            rule,
            span,
            facts,
            is_quoted: opens_quotation(before),
            is_kernels: index < self.first_program_rule,
        })
    }
}

/// Whether what follows this text stands in quotation marks, or in a mail's subject.
fn opens_quotation(text: &str) -> bool {
    text.matches('"').count() % 2 == 1 || text.starts_with("Subject:") || text.starts_with("Re:")
}
