//! Finds any of a few hundred words in a line. Nearly all the time on a large log is spent here.

use aho_corasick::automaton::Automaton;
use aho_corasick::dfa::DFA;
use aho_corasick::{Anchored, Input};

/// More of a word than this tells little more, and the parts of a line overlap by as much.
pub const LONGEST: usize = 12;
const PARTS: usize = 4;

pub struct Anchors(DFA);

impl Anchors {
    pub fn new(words: &[String]) -> Self {
        let automaton = DFA::builder().prefilter(false).build(words);
        Self(automaton.expect("a few hundred words fit an automaton"))
    }

    /// Each step of an automaton waits for the one before, so it walks several parts side by side.
    pub fn any_in(&self, line: &[u8]) -> bool {
        let Ok(start) = self.0.start_state(Anchored::No) else {
            return true;
        };
        let length = line
            .len()
            .min(line.len().saturating_sub(LONGEST).div_ceil(PARTS) + LONGEST);
        let parts: [_; PARTS] = std::array::from_fn(|part| {
            let at = (part * length.saturating_sub(LONGEST)).min(line.len() - length);
            &line[at..at + length]
        });
        let mut states = [start; PARTS];
        (0..length).any(|at| {
            for (state, part) in states.iter_mut().zip(parts) {
                *state = self.0.next_state(Anchored::No, *state, part[at]);
            }
            states
                .iter()
                .any(|state| self.0.is_special(*state) && self.0.is_match(*state))
        })
    }

    /// Each word found, as its index and its place.
    pub fn all_in<'a>(&'a self, line: &'a [u8]) -> impl Iterator<Item = (usize, usize)> + 'a {
        let found = self
            .0
            .try_find_overlapping_iter(Input::new(line))
            .into_iter()
            .flatten();
        found.map(|found| (found.pattern().as_usize(), found.start()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_found_at_every_place_in_a_line_of_any_length() {
        let word = "w".repeat(LONGEST);
        let anchors = Anchors::new(&[word.clone(), "other".into()]);
        for (before, after) in (0..70).flat_map(|before| (0..70).map(move |after| (before, after)))
        {
            let line = |word: &str| format!("{}{word}{}", ".".repeat(before), ".".repeat(after));
            assert!(anchors.any_in(line(&word).as_bytes()), "{before} {after}");
            assert!(!anchors.any_in(line(&word[1..]).as_bytes()));
        }
    }
}
