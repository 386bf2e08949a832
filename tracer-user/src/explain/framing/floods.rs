//! Counts the lines of a flood without parsing each.
//!
//! Lines that differ only in their digits have one shape. Once a shape is common, each of its numbers
//! is changed in turn and the line is parsed again, which shows what that number is: a part of the
//! time, a fact, or nothing. A line that equals a counted one in all that matters then has its effect.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Message;
use super::stamp::{DAY, Stamp};
use crate::explain::events::{Effect, EventLog};
use crate::explain::matcher::Found;

/// How many lines of a shape are parsed in full before it is worth studying.
const COMMON: u32 = 24;
const MAX_SHAPES: usize = 1 << 13;
const MAX_EFFECTS: usize = 1 << 16;
const STEP: usize = 16;
const LINE_BYTES: Range<usize> = STEP..512;
/// A short number may be a code, of which some other value means something.
const SHORTEST_SERIAL: usize = 4;
/// Months differ in length, so a digit that weighs more does not add up.
const HEAVIEST_DIGIT_S: f64 = 10.0 * DAY;

pub type Parsed = (Message, Option<Rc<Found>>);
/// Uptime and wall time.
type Times = [f64; 2];

#[derive(Default)]
struct Shape {
    seen: u32,
    /// Zero where lines may differ. The second is for events with no room for more of `full`.
    masks: [Vec<u8>; 2],
    full: Vec<&'static str>,
    facts: Vec<(Range<usize>, &'static str)>,
    /// What one more in each digit of the time adds.
    weights: Vec<(usize, Times)>,
}

#[derive(Default)]
pub struct Floods {
    shapes: FxHashMap<u64, Shape>,
    /// Each with its times less its digits' share, and NaN for a clock that the line lacks.
    effects: FxHashMap<u64, (Effect, Times)>,
}

/// Hashes `line & mask(line)` a word at a time; the last may overlap the one before. Lines are not
/// kept, so this also stands for their equality, which is why each step folds all 128 bits.
fn hash(line: &[u8], mask: impl Fn(usize, u64) -> u64) -> u64 {
    const SEEDS: [u64; 2] = [0x243f_6a88_85a3_08d3, 0x9e37_79b9_7f4a_7c15];
    let kept = |at| word(line, at) & mask(at, word(line, at));
    let step = |hash: u64, at| {
        let product = u128::from(kept(at) ^ SEEDS[0]) * u128::from(kept(at + 8) ^ hash ^ SEEDS[1]);
        product as u64 ^ (product >> 64) as u64
    };
    let last = line.len().saturating_sub(STEP);
    step((0..last).step_by(STEP).fold(line.len() as u64, step), last)
}

fn word(bytes: &[u8], at: usize) -> u64 {
    let bytes = bytes
        .get(at..at + 8)
        .and_then(|bytes| bytes.try_into().ok());
    bytes.map_or(0, u64::from_le_bytes)
}

/// Masks hexadecimal digits, in all eight bytes of a word at once.
fn shape_key(line: &[u8]) -> u64 {
    const ONES: u64 = u64::MAX / 0xff;
    const TOPS: u64 = ONES << 7;
    let within = |word: u64, low: u8, high: u8| {
        let from = |first: u8| (word | TOPS) - ONES * u64::from(first);
        from(low) & !from(high + 1)
    };
    hash(line, |_, word| {
        let digits =
            (within(word, b'0', b'9') | within(word | (ONES << 5), b'a', b'f')) & TOPS & !word;
        !(digits - (digits >> 7))
    })
}

fn line_key(line: &[u8], mask: &[u8]) -> u64 {
    hash(line, |at, _| word(mask, at))
}

fn times(stamp: &Stamp) -> Times {
    [stamp.uptime, stamp.wall].map(|time| time.unwrap_or(f64::NAN))
}

impl Floods {
    pub fn forget(&mut self) {
        *self = Self::default();
    }

    /// The effect that an equal line had, and this one's time.
    pub fn recall(&self, line: &[u8]) -> Option<(Effect, Stamp)> {
        let shape = self
            .shapes
            .get(&shape_key(line))
            .filter(|shape| shape.seen > COMMON)?;
        let find = |mask: &Vec<u8>| self.effects.get(&line_key(line, mask));
        let when_full = (!shape.full.is_empty()).then(|| find(&shape.masks[1]));
        let (effect, base) = when_full.flatten().or_else(|| find(&shape.masks[0]))?;
        let [uptime, wall] = shape
            .add_digits(*base, line, 1.0)
            .map(|time| (!time.is_nan()).then_some(time));
        Some((
            *effect,
            Stamp {
                uptime,
                wall,
                ..Stamp::default()
            },
        ))
    }

    pub fn learn(
        &mut self,
        (line, stamp): (&[u8], &Stamp),
        (effect, log): (Effect, &EventLog),
        parse: impl FnMut(&[u8]) -> Parsed,
    ) {
        if !LINE_BYTES.contains(&line.len()) {
            return;
        } else if self.shapes.len() == MAX_SHAPES || self.effects.len() == MAX_EFFECTS {
            self.forget();
        }
        let shape = self.shapes.entry(shape_key(line)).or_default();
        shape.seen = shape.seen.saturating_add(1);
        if shape.seen <= COMMON {
            return;
        } else if shape.masks[0].is_empty() {
            shape.study(line, parse);
        }
        for (span, name) in &shape.facts {
            if log.is_full(effect, name) {
                shape.masks[1][span.clone()].fill(0);
                shape
                    .full
                    .extend((!shape.full.contains(name)).then_some(name));
            }
        }
        let is_full = shape.full.iter().all(|name| log.is_full(effect, name));
        let key = line_key(line, &shape.masks[usize::from(is_full)]);
        self.effects
            .insert(key, (effect, shape.add_digits(times(stamp), line, -1.0)));
    }
}

impl Shape {
    fn add_digits(&self, mut times: Times, line: &[u8], sign: f64) -> Times {
        for (at, weight) in &self.weights {
            let digit = sign * f64::from(line.get(*at).map_or(0, |digit| digit & 0xf));
            times = [times[0] + digit * weight[0], times[1] + digit * weight[1]];
        }
        times
    }

    fn study(&mut self, line: &[u8], mut parse: impl FnMut(&[u8]) -> Parsed) {
        let original = parse(line);
        // One way may give an hour or a day that does not exist.
        let mut change = |at: usize| {
            let mut tries = [-1, 1].into_iter().filter_map(|step: i8| {
                let mut changed = line.to_vec();
                changed[at] =
                    Some(line[at].wrapping_add_signed(step)).filter(u8::is_ascii_digit)?;
                difference(&original, &parse(&changed), step.into())
            });
            tries.next()
        };
        let mut mask = vec![0xff; line.len()];
        let mut end = 0;
        for run in line.chunk_by(|a, b| a.is_ascii_hexdigit() == b.is_ascii_hexdigit()) {
            let span = end..end + run.len();
            end = span.end;
            let digits = span.clone().filter(|at| line[*at].is_ascii_digit());
            match digits.clone().next_back().and_then(&mut change) {
                Some(Difference::Nothing) if run.len() >= SHORTEST_SERIAL => mask[span].fill(0),
                Some(Difference::Fact(name)) => self.facts.push((span, name)),
                Some(Difference::Time(_)) => {
                    for at in digits {
                        if let Some(Difference::Time(weight)) = change(at) {
                            self.weights.push((at, weight));
                            mask[at] = 0;
                        }
                    }
                }
                _ => {}
            }
        }
        self.masks = [mask.clone(), mask];
    }
}

enum Difference {
    Nothing,
    Time(Times),
    Fact(&'static str),
}

/// `None` if the change made it another message, or one from elsewhere.
fn difference(
    (old, old_found): &Parsed,
    (new, new_found): &Parsed,
    step: f64,
) -> Option<Difference> {
    let rule =
        |found: &Option<Rc<Found>>| found.as_ref().map(|found| std::ptr::from_ref(found.rule));
    let is_same = (&old.host, old.rank, old.source) == (&new.host, new.rank, new.source)
        && rule(old_found) == rule(new_found)
        && times(&old.stamp).map(f64::is_nan) == times(&new.stamp).map(f64::is_nan);
    is_same.then_some(())?;
    let (before, after) = (times(&old.stamp), times(&new.stamp));
    let weight = [0, 1].map(|clock| (after[clock] - before[clock]) / step);
    let weight = weight.map(|weight| if weight.is_nan() { 0.0 } else { weight });
    if weight != [0.0; 2] {
        let adds_up = weight
            .iter()
            .all(|weight| (0.0..=HEAVIEST_DIGIT_S).contains(weight));
        return adds_up.then_some(Difference::Time(weight));
    }
    let Some((old, new)) = old_found.as_ref().zip(new_found.as_ref()) else {
        return Some(Difference::Nothing);
    };
    (old.facts.iter().count() == new.facts.iter().count()).then_some(())?;
    let mut changed = old
        .facts
        .iter()
        .zip(new.facts.iter())
        .filter(|(old, new)| old != new);
    match (changed.next(), changed.next()) {
        (None, _) => Some(Difference::Nothing),
        (Some(((name, _), _)), None) => Some(Difference::Fact(name)),
        _ => None,
    }
}
