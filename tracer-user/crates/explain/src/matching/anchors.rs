//! Finds any of a few hundred words in a line. Nearly all the time on a large log is spent here.
//!
//! The automaton is stepped by hand: on a syslog, aho-corasick's own `is_match` took 2.2 times as long.

use aho_corasick::Anchored;
use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::dfa::DFA;

/// A word has at most this many bytes: more would tell little more. The parts of a line overlap by as much.
pub const LONGEST: usize = 12;
/// How many parts of a line are searched side by side.
const PARTS: usize = 4;

/// One place where a word stands.
pub struct Hit {
    /// The word's index.
    pub word: usize,
    pub start: usize,
}

/// A line is taken to follow a space, so that a word that begins with a space is found at its start.
pub struct Anchors {
    words: DFA,
    start: StateID,
    line_start: StateID,
}

impl Anchors {
    pub fn new(words: &[String]) -> Self {
        let words = DFA::builder().prefilter(false).build(words);
        let words = words.expect("a few hundred words fit an automaton");
        let start = words.start_state(Anchored::No);
        let start = start.expect("the automaton is built to search anywhere");
        Self {
            line_start: words.next_state(Anchored::No, start, b' '),
            start,
            words,
        }
    }

    /// Each step of an automaton waits for the step before, so several parts are walked side by side.
    pub fn any_in(&self, line: &[u8]) -> bool {
        let stride = line.len().saturating_sub(LONGEST).div_ceil(PARTS);
        let length = line.len().min(stride + LONGEST);
        let parts: [_; PARTS] = std::array::from_fn(|part| {
            let start = (part * stride).min(line.len() - length);
            &line[start..start + length]
        });
        let mut states = [self.start; PARTS];
        states[0] = self.line_start;
        for at in 0..length {
            for (state, part) in states.iter_mut().zip(parts) {
                *state = self.words.next_state(Anchored::No, *state, part[at]);
            }
            if states.iter().any(|state| self.ends_word(*state)) {
                return true;
            }
        }
        false
    }

    /// Every word in the line, in the order in which they end.
    pub fn all_in<'a>(&'a self, line: &'a [u8]) -> impl Iterator<Item = Hit> + 'a {
        let states = line.iter().scan(self.line_start, |state, byte| {
            *state = self.words.next_state(Anchored::No, *state, *byte);
            Some(*state)
        });
        let ends = (1_usize..)
            .zip(states)
            .filter(|(_, state)| self.ends_word(*state));
        ends.flat_map(move |(end, state)| {
            (0..self.words.match_len(state)).map(move |index| {
                let word = self.words.match_pattern(state, index);
                Hit {
                    word: word.as_usize(),
                    start: end.saturating_sub(self.words.pattern_len(word)),
                }
            })
        })
    }

    fn ends_word(&self, state: StateID) -> bool {
        self.words.is_special(state) && self.words.is_match(state)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_s_start_stands_for_a_space() {
        let anchors = Anchors::new(&[" ibs".into(), "s1f0".into()]);
        assert!(anchors.any_in(b"ibs2") && !anchors.any_in(b"libs"));
        let found: Vec<_> = anchors
            .all_in(b"ibs1f0 libs ibs")
            .map(|hit| (hit.word, hit.start))
            .collect();
        assert_eq!(found, [(0, 0), (1, 2), (0, 11)]);
    }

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
