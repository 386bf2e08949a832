//! Lets plain sequential code read many objects with few trips to the kernel, and not at all while
//! they rest.
//!
//! An object is mostly read the same way from one pass to the next. So the words that it needed
//! last time are fetched ahead in one batch, together with its neighbours', and handed out for as
//! long as it asks for the same ones. If none of them has changed, it need not be visited.

use std::cell::{Cell, RefCell};
use std::hash::Hasher;
use std::num::NonZeroU64;

use rustc_hash::FxHasher;
use tracer_common::GATHERED_WORDS;

use super::{Field, KernelAddress, KernelMemory, Platform, ReadResult};

const WORD: u64 = 8;
/// A longer read is of a ring's contents, which move with every pass.
const LONGEST_READ: usize = 18;
const LONGEST_SCRIPT: usize = 96;
/// For a member of each size, as [`Field::width`] has it.
const MASKS: [u64; 9] = {
    let (mut masks, mut size) = ([0xff; 9], 2);
    while size <= 8 {
        masks[size] = masks[size - 1] << 8 | 0xff;
        size += 1;
    }
    masks
};

/// What one object read last time.
#[derive(Default)]
pub struct Script {
    /// The addresses of aligned words.
    words: Box<[u64]>,
    /// Of their values, if the visit saw those and nothing else.
    digest: Option<NonZeroU64>,
}

pub trait Scripted {
    fn script(&mut self) -> &mut Script;
    /// Whether a visit that read the same as the last would change nothing.
    fn rests(&self) -> bool;
}

fn digest(values: &[u64]) -> Option<NonZeroU64> {
    let mut hasher = FxHasher::default();
    hasher.write(bytemuck::cast_slice(values));
    NonZeroU64::new(hasher.finish())
}

fn word_of(address: KernelAddress) -> u64 {
    address.0 & !(WORD - 1)
}

struct Replay<'a> {
    memory: &'a dyn KernelMemory,
    /// What is left of the script: each address with its word. Emptied at the first read that it
    /// does not hold, so that reads happen in the order asked for.
    ahead: Cell<(&'a [u64], &'a [u64])>,
    fetched: usize,
    /// How much of the script was followed before that read.
    departed_at: Cell<Option<usize>>,
    /// What was read from there on, for as long as it is worth fetching ahead.
    departures: &'a RefCell<Vec<u64>>,
    is_too_long: Cell<bool>,
}

impl Replay<'_> {
    fn followed(&self) -> usize {
        (self.departed_at.get()).unwrap_or(self.fetched - self.ahead.get().0.len())
    }

    #[inline(never)]
    fn depart(&self, count: usize, words: impl Iterator<Item = u64>) {
        self.departed_at.set(Some(self.followed()));
        self.ahead.set((&[], &[]));
        let mut departures = self.departures.borrow_mut();
        let len = self.followed() + departures.len() + count;
        if self.is_too_long.get() || count > LONGEST_READ || len > LONGEST_SCRIPT {
            return self.is_too_long.set(true);
        }
        departures.extend(words);
    }

    #[cold]
    fn read_other_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> ReadResult<()> {
        let mut last = u64::MAX;
        let words = fields.iter().map(|field| word_of(base + *field));
        let distinct = words.filter(|word| std::mem::replace(&mut last, *word) != *word);
        self.depart(fields.len(), distinct);
        self.memory.read_fields(base, fields, into)
    }

    /// Neighbours in one word take one place in the script.
    fn fetched_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> Option<()> {
        let (script, fetched) = self.ahead.get();
        let (mut used, mut last, mut bits) = (0, u64::MAX, 0);
        for (field, value) in fields.iter().zip(into) {
            let address = base + *field;
            if word_of(address) != last {
                (last, bits) = (word_of(address), *fetched.get(used)?);
                script.get(used).filter(|own| **own == last)?;
                used += 1;
            }
            let within = address.0 % WORD;
            if within + u64::from(field.size) > WORD {
                return None;
            }
            *value = bits >> (8 * within) & MASKS[field.size as usize];
        }
        self.ahead.set((&script[used..], &fetched[used..]));
        Some(())
    }
}

impl KernelMemory for Replay<'_> {
    fn platform(&self) -> Platform {
        self.memory.platform()
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let (first, skipped) = (word_of(address), (address.0 % WORD) as usize);
        let count = (skipped + into.len()).div_ceil(WORD as usize);
        let words = || (0..count as u64).map(|index| first.wrapping_add(index * WORD));
        let (script, fetched) = self.ahead.get();
        if count <= script.len() && words().zip(script).all(|(word, own)| word == *own) {
            into.copy_from_slice(&bytemuck::cast_slice(fetched)[skipped..][..into.len()]);
            self.ahead.set((&script[count..], &fetched[count..]));
            return Ok(());
        }
        self.depart(count, words());
        self.memory.read(address, into)
    }

    fn read_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> ReadResult<()> {
        match self.fetched_fields(base, fields, into) {
            Some(()) => Ok(()),
            None => self.read_other_fields(base, fields, into),
        }
    }

    fn expect_word(&self, address: KernelAddress) {
        self.depart(1, [address.0].into_iter());
    }
}

/// Calls `visit` on each object, with memory that has its usual reads at hand. One that rests is
/// passed over while all of those give what they did.
pub fn for_each<'a, T: Scripted + 'a>(
    memory: &dyn KernelMemory,
    objects: impl Iterator<Item = &'a mut T>,
    mut visit: impl FnMut(&dyn KernelMemory, &mut T),
) {
    let departures = RefCell::default();
    in_batches(
        memory,
        objects,
        LONGEST_SCRIPT,
        |object, script, fetched| {
            let seen = fetched.and_then(digest);
            if seen.is_some() && seen == object.script().digest && object.rests() {
                return;
            }
            let replay = replay(memory, script, fetched, &departures);
            visit(&replay, object);
            let (own, followed) = (object.script(), &script[..replay.followed()]);
            let is_same = replay.departed_at.get().is_none() && followed.len() == script.len();
            own.digest = seen.filter(|_| is_same);
            let departures = departures.borrow();
            if followed.len() + departures.len() == script.len() {
                own.words[followed.len()..].copy_from_slice(&departures);
            } else {
                own.words = [followed, &departures].concat().into();
            }
        },
    );
}

/// For another visit that begins with the same reads, up to so many `words`. It leaves the scripts
/// as they are.
pub fn revisit<'a, T: Scripted + 'a>(
    memory: &dyn KernelMemory,
    objects: impl Iterator<Item = &'a mut T>,
    words: usize,
    mut visit: impl FnMut(&dyn KernelMemory, &mut T),
) {
    let departures = RefCell::default();
    in_batches(memory, objects, words, |object, script, fetched| {
        let replay = replay(memory, script, fetched, &departures);
        replay.is_too_long.set(true);
        visit(&replay, object);
    });
}

fn replay<'a>(
    memory: &'a dyn KernelMemory,
    script: &'a [u64],
    fetched: Option<&'a [u64]>,
    departures: &'a RefCell<Vec<u64>>,
) -> Replay<'a> {
    departures.borrow_mut().clear();
    Replay {
        memory,
        ahead: Cell::new(fetched.map(|fetched| (script, fetched)).unwrap_or_default()),
        fetched: fetched.map_or(0, <[u64]>::len),
        departed_at: Cell::new(None),
        departures,
        is_too_long: Cell::new(false),
    }
}

/// Shows `act` each object with its script, and with the values unless one could not be fetched.
/// No script is split between two trips, so its words are of nearly one instant.
fn in_batches<'a, T: Scripted + 'a>(
    memory: &dyn KernelMemory,
    mut objects: impl Iterator<Item = &'a mut T>,
    most_words: usize,
    mut act: impl FnMut(&mut T, &[u64], Option<&[u64]>),
) {
    let (mut batch, mut addresses) = (Vec::new(), Vec::with_capacity(GATHERED_WORDS));
    let (mut values, mut next) = (vec![0; GATHERED_WORDS], objects.next());
    while next.is_some() {
        addresses.clear();
        while let Some(object) = next.take() {
            let words = &object.script().words;
            let words = &words[..words.len().min(most_words)];
            if addresses.len() + words.len() > GATHERED_WORDS || batch.len() == GATHERED_WORDS {
                next = Some(object);
                break;
            }
            addresses.extend_from_slice(words);
            batch.push((object, addresses.len()));
            next = objects.next();
        }
        let failed = memory.gather(&addresses, &mut values[..addresses.len()]);
        let mut start = 0;
        for (object, end) in batch.drain(..) {
            let is_whole = !failed.iter().any(|index| (start..end).contains(index));
            let fetched = is_whole.then(|| &values[start..end]);
            act(object, &addresses[start..end], fetched);
            start = end;
        }
    }
}

#[cfg(test)]
#[path = "prefetch_tests.rs"]
mod tests;
