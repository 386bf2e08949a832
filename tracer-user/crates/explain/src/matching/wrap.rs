//! Puts together again the messages that a mail program or a terminal wrapped.
//!
//! Often only a rule can tell that two lines are one message, so this is part of matching.

use std::collections::VecDeque;
use std::rc::Rc;

use super::{Found, Matcher};
use crate::framing::{Line, MAX_WRAPPED_LINES, Message, Source, word};
use crate::terms::cqe;

/// Nothing wraps a line that would have been shorter than this.
const NARROWEST_PAGE: usize = 50;

/// Holds lines until it is known whether the next line continues them.
#[derive(Default)]
pub struct Unwrapper {
    lines: VecDeque<Line>,
}

impl Unwrapper {
    pub fn push(&mut self, line: Line) {
        self.lines.push_back(line);
    }

    /// Whether the next line may continue a line that some rule may fit.
    pub fn awaits_continuation(&self) -> bool {
        self.lines.iter().any(|line| line.has_anchor)
    }

    /// Takes the first message, if all the lines that could belong to it have come.
    pub fn take_complete(&mut self, matcher: &mut Matcher) -> Option<Message> {
        let waiting = self.lines.len();
        if waiting > MAX_WRAPPED_LINES || waiting > self.possible_continuations() + 1 {
            self.take(matcher)
        } else {
            None
        }
    }

    /// Takes the first message, with those of the waiting lines that continue it.
    pub fn take(&mut self, matcher: &mut Matcher) -> Option<Message> {
        let possible = self.possible_continuations();
        let first = self.lines.pop_front()?;
        let followers = &self.lines.make_contiguous()[..possible];
        let may_fit_a_rule = first.has_anchor
            || first.message.framed
            || followers.iter().any(|line| line.has_anchor);
        if followers.is_empty() || !may_fit_a_rule {
            return Some(first.message);
        }
        let (text, joined_lines) = join(&first, followers, matcher);
        self.lines.drain(..joined_lines);
        Some(Message {
            text,
            lines: first.message.lines + joined_lines as u64,
            ..first.message
        })
    }

    /// How many of the lines after the first have nothing that sets them apart from it.
    fn possible_continuations(&self) -> usize {
        let pairs = self.lines.iter().zip(self.lines.iter().skip(1));
        pairs
            .take(MAX_WRAPPED_LINES)
            .take_while(|(before, line)| may_continue(&before.message, &line.message))
            .count()
    }
}

fn may_continue(before: &Message, line: &Message) -> bool {
    !line.framed
        && line.label.is_none()
        && !line.text.is_empty()
        && line.line == before.line + 1
        && (line.host.is_none() || line.host == before.host)
}

fn find_specific(matcher: &mut Matcher, text: &str) -> Option<Rc<Found>> {
    matcher.find(text).filter(|found| found.is_specific())
}

/// Returns the text of the message that begins with `first`, and how many `followers` it takes in.
fn join(first: &Line, followers: &[Line], matcher: &mut Matcher) -> (String, usize) {
    let message = &first.message;
    let mut accepted_text = message.text.clone();
    let mut accepted_lines = 0;
    let mut accepted_rule = find_specific(matcher, &accepted_text);
    let mut text = accepted_text.clone();
    let mut all_lines_are_full = true;
    let mut previous = first;
    for (count, line) in (1..).zip(followers) {
        let next = &line.message.text;
        let stands_alone = find_specific(matcher, next).is_some() || cqe::row(next).is_some();
        let follows_bare_prefix = !stands_alone && text.ends_with(':');
        let (next_word, _) = word(next);
        all_lines_are_full &= previous.width + 1 + next_word.len() > NARROWEST_PAGE;
        let joint = Joint::new(&text, next, previous.is_cut, matcher);
        let helps = joint.helps(
            accepted_rule.as_deref(),
            &accepted_text,
            follows_bare_prefix,
        );
        let is_loggers = message.framed && message.source != Source::Job;
        let may_take_in_a_message =
            accepted_rule.is_none() && joint.found.is_some() && (helps || is_loggers);
        if stands_alone && !may_take_in_a_message {
            break;
        }
        // Below a line with a time, a line with none is its rest. Elsewhere only a rule can tell.
        let looks_wrapped = is_loggers && (all_lines_are_full || text.is_empty());
        text = joint.text;
        if helps || looks_wrapped {
            accepted_text.clone_from(&text);
            accepted_lines = count;
            accepted_rule = joint.found;
        }
        previous = line;
    }
    (accepted_text, accepted_lines)
}

/// Two pieces of text, put together.
struct Joint {
    text: String,
    /// Where the first piece ends.
    seam: usize,
    found: Option<Rc<Found>>,
    /// The pieces were cut inside a word, and are joined with no space.
    mends_a_word: bool,
}

impl Joint {
    fn new(start: &str, rest: &str, may_be_cut: bool, matcher: &mut Matcher) -> Self {
        let seam = start.len();
        let spaced = format!("{start} {rest}").trim_start().to_owned();
        let spaced_rule = find_specific(matcher, &spaced);
        if may_be_cut {
            let glued = format!("{start}{rest}");
            let spaced_end = spaced_rule.as_ref().map_or(0, |found| found.span.end);
            if let Some(found) = find_specific(matcher, &glued)
                && found.span.end > seam
                && found.span.end + 1 >= spaced_end
            {
                return Self {
                    text: glued,
                    seam,
                    found: Some(found),
                    mends_a_word: true,
                };
            }
        }
        Self {
            text: spaced,
            seam,
            found: spaced_rule,
            mends_a_word: false,
        }
    }

    /// Whether a rule reads more from the joined text than `before`, the rule that fitted `text_before`.
    fn helps(&self, before: Option<&Found>, text_before: &str, follows_bare_prefix: bool) -> bool {
        let Some(found) = &self.found else {
            return false;
        };
        let Some(before) = before else {
            return found.span.start < self.seam || follows_bare_prefix;
        };
        // A format that ends in free text would take in any line, so the join has to add a fact,
        // or make a more exact rule fit.
        let adds_facts = found.facts.iter().count() > before.facts.iter().count();
        let fits_another_rule =
            !std::ptr::eq(found.rule, before.rule) && found.span.start < text_before.len();
        self.mends_a_word || found.span.end > self.seam && (adds_facts || fits_another_rule)
    }
}
