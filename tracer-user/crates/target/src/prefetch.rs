//! Lets plain sequential code read many objects with few trips to the kernel, and skip the objects
//! whose memory has not changed.
//!
//! An object is mostly read the same way from one pass to the next. So the words that it read last
//! time, its [`ReadSet`], are fetched ahead in one batch together with its neighbours' words. They
//! are handed out for as long as the object asks for the same words in the same order. From the
//! first miss on, its reads go to the kernel.

use std::cell::{Cell, RefCell};
use std::hash::Hasher;
use std::num::NonZeroU64;

use rustc_hash::FxHasher;
use tracer_common::GATHERED_WORDS;

use super::{Field, KernelAddress, KernelMemory, Platform, ReadResult};

const WORD: u64 = 8;
/// A read of more words than this is of a ring's contents, which move with every pass.
const LONGEST_READ: usize = 18;
const LARGEST_READ_SET: usize = 96;
/// The bits of a member, by its size in bytes. A size of 0 reads one byte, as in [`Field::width`].
const MASKS: [u64; 9] = {
    let mut masks = [0xff; 9];
    let mut size = 2;
    while size <= 8 {
        masks[size] = masks[size - 1] << 8 | 0xff;
        size += 1;
    }
    masks
};

/// What one object read at its last visit.
#[derive(Default)]
pub struct ReadSet {
    /// The addresses of aligned words, in the order of reading.
    words: Box<[u64]>,
    /// The digest of their values. It is set only if the visit read these words and nothing else.
    digest: Option<NonZeroU64>,
}

pub trait Prefetched {
    fn read_set(&mut self) -> &mut ReadSet;
    /// True if a visit that read the same values as the last would change nothing.
    fn is_at_rest(&self) -> bool;
}

/// Which savings [`for_each`] makes. Neither changes what a visit comes to know.
#[derive(Clone, Copy)]
pub struct Savings {
    pub fetch_ahead: bool,
    /// Skips an object that is at rest while its words are unchanged. This needs `fetch_ahead`.
    pub skip_unchanged: bool,
}

/// Calls `visit` on each object that is not skipped, with memory that has its usual reads at hand.
pub fn for_each<'a, T: Prefetched + 'a>(
    memory: &dyn KernelMemory,
    objects: impl Iterator<Item = &'a mut T>,
    savings: Savings,
    mut visit: impl FnMut(&dyn KernelMemory, &mut T),
) {
    let missed_words = RefCell::default();
    in_batches(
        memory,
        objects,
        LARGEST_READ_SET,
        |object, addresses, values| {
            let digest = if savings.skip_unchanged {
                values.and_then(digest_of)
            } else {
                None
            };
            if digest.is_some() && digest == object.read_set().digest && object.is_at_rest() {
                return;
            }
            let fetched = FetchedMemory::new(
                memory,
                addresses,
                values,
                &missed_words,
                savings.fetch_ahead,
            );
            visit(&fetched, object);
            fetched.update(object.read_set(), addresses, digest);
        },
    );
}

/// Makes a further visit that begins with the same reads as the last. It fetches at most
/// `most_words` ahead for each object, and leaves the read sets as they are.
pub fn revisit<'a, T: Prefetched + 'a>(
    memory: &dyn KernelMemory,
    objects: impl Iterator<Item = &'a mut T>,
    most_words: usize,
    mut visit: impl FnMut(&dyn KernelMemory, &mut T),
) {
    let missed_words = RefCell::default();
    in_batches(memory, objects, most_words, |object, addresses, values| {
        let fetched = FetchedMemory::new(memory, addresses, values, &missed_words, false);
        visit(&fetched, object);
    });
}

/// Shows `act` each object with the addresses of its read set, and with their values unless one
/// could not be fetched. No read set is split between two trips, so its words are of nearly one
/// instant.
fn in_batches<'a, T: Prefetched + 'a>(
    memory: &dyn KernelMemory,
    mut objects: impl Iterator<Item = &'a mut T>,
    most_words: usize,
    mut act: impl FnMut(&mut T, &[u64], Option<&[u64]>),
) {
    // This holds each object of a trip, with the end of its words in `addresses`.
    let mut batch = Vec::new();
    let mut addresses = Vec::with_capacity(GATHERED_WORDS);
    let mut values = vec![0; GATHERED_WORDS];
    let mut next = objects.next();
    while next.is_some() {
        addresses.clear();
        while let Some(object) = next.take() {
            let words = &object.read_set().words;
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
            act(
                object,
                &addresses[start..end],
                is_whole.then(|| &values[start..end]),
            );
            start = end;
        }
    }
}

fn digest_of(values: &[u64]) -> Option<NonZeroU64> {
    let mut hasher = FxHasher::default();
    hasher.write(bytemuck::cast_slice(values));
    NonZeroU64::new(hasher.finish())
}

fn word_of(address: KernelAddress) -> u64 {
    address.0 & !(WORD - 1)
}

/// Words that were fetched ahead.
#[derive(Clone, Copy, Default)]
struct Words<'a> {
    addresses: &'a [u64],
    values: &'a [u64],
}

impl Words<'_> {
    fn skip(self, count: usize) -> Self {
        Self {
            addresses: &self.addresses[count..],
            values: &self.values[count..],
        }
    }
}

/// The memory that one visit sees.
struct FetchedMemory<'a> {
    memory: &'a dyn KernelMemory,
    /// The words that the visit has not asked for yet. The first miss discards them all, so that no
    /// later read gives an older value than an earlier read did.
    unused: Cell<Words<'a>>,
    fetched_count: usize,
    /// How many words the visit had used at its first miss.
    used_at_miss: Cell<Option<usize>>,
    /// The words that the visit has read from its first miss on, to be fetched ahead next time.
    missed_words: &'a RefCell<Vec<u64>>,
    /// False once further misses are not worth fetching ahead.
    keeps_misses: Cell<bool>,
}

impl<'a> FetchedMemory<'a> {
    fn new(
        memory: &'a dyn KernelMemory,
        addresses: &'a [u64],
        values: Option<&'a [u64]>,
        missed_words: &'a RefCell<Vec<u64>>,
        keeps_misses: bool,
    ) -> Self {
        missed_words.borrow_mut().clear();
        let words = values
            .map(|values| Words { addresses, values })
            .unwrap_or_default();
        Self {
            memory,
            unused: Cell::new(words),
            fetched_count: words.values.len(),
            used_at_miss: Cell::new(None),
            missed_words,
            keeps_misses: Cell::new(keeps_misses),
        }
    }

    fn used_count(&self) -> usize {
        match self.used_at_miss.get() {
            Some(used) => used,
            None => self.fetched_count - self.unused.get().addresses.len(),
        }
    }

    /// Makes `read_set` hold what the visit has read. It held `addresses`, and their values had
    /// this `digest`.
    #[inline]
    fn update(&self, read_set: &mut ReadSet, addresses: &[u64], digest: Option<NonZeroU64>) {
        let used = &addresses[..self.used_count()];
        let is_same = self.used_at_miss.get().is_none() && used.len() == addresses.len();
        read_set.digest = if is_same { digest } else { None };
        let missed = self.missed_words.borrow();
        if used.len() + missed.len() == addresses.len() {
            read_set.words[used.len()..].copy_from_slice(&missed);
        } else {
            read_set.words = [used, &missed].concat().into();
        }
    }

    /// Notes a read of at most `count` words that were not fetched.
    #[inline(never)]
    fn miss(&self, count: usize, words: impl Iterator<Item = u64>) {
        let used = self.used_count();
        self.used_at_miss.set(Some(used));
        self.unused.set(Words::default());
        let mut missed = self.missed_words.borrow_mut();
        if count > LONGEST_READ || used + missed.len() + count > LARGEST_READ_SET {
            self.keeps_misses.set(false);
        }
        if self.keeps_misses.get() {
            missed.extend(words);
        }
    }

    #[cold]
    fn read_missed_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> ReadResult<()> {
        let mut last = u64::MAX;
        let words = fields.iter().map(|field| word_of(base + *field));
        let distinct = words.filter(|&word| {
            let is_new = word != last;
            last = word;
            is_new
        });
        self.miss(fields.len(), distinct);
        self.memory.read_fields(base, fields, into)
    }

    /// Returns false if a member is not among the next unused words. Neighbours in one word take
    /// one place in the read set.
    fn take_fetched_fields(&self, base: KernelAddress, fields: &[Field], into: &mut [u64]) -> bool {
        let unused = self.unused.get();
        let mut used = 0;
        let mut word = u64::MAX;
        let mut bits = 0;
        for (field, value) in fields.iter().zip(into) {
            let address = base + *field;
            if word_of(address) != word {
                word = word_of(address);
                match unused.values.get(used) {
                    Some(fetched) if unused.addresses.get(used) == Some(&word) => bits = *fetched,
                    _ => return false,
                }
                used += 1;
            }
            let within = address.0 % WORD;
            if within + u64::from(field.size) > WORD {
                return false;
            }
            *value = bits >> (8 * within) & MASKS[field.size as usize];
        }
        self.unused.set(unused.skip(used));
        true
    }
}

impl KernelMemory for FetchedMemory<'_> {
    fn platform(&self) -> Platform {
        self.memory.platform()
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let first = word_of(address);
        let skipped_bytes = (address.0 % WORD) as usize;
        let count = (skipped_bytes + into.len()).div_ceil(WORD as usize);
        let words = || (0..count as u64).map(|index| first.wrapping_add(index * WORD));
        let unused = self.unused.get();
        if count <= unused.addresses.len()
            && words()
                .zip(unused.addresses)
                .all(|(word, fetched)| word == *fetched)
        {
            into.copy_from_slice(
                &bytemuck::cast_slice(unused.values)[skipped_bytes..][..into.len()],
            );
            self.unused.set(unused.skip(count));
            return Ok(());
        }
        self.miss(count, words());
        self.memory.read(address, into)
    }

    fn read_fields(
        &self,
        base: KernelAddress,
        fields: &[Field],
        into: &mut [u64],
    ) -> ReadResult<()> {
        let was_fetched = self.take_fetched_fields(base, fields, into);
        if was_fetched {
            return Ok(());
        }
        self.read_missed_fields(base, fields, into)
    }

    fn announce_next_read(&self, address: KernelAddress) {
        self.miss(1, [address.0].into_iter());
    }
}

#[cfg(test)]
#[path = "prefetch_tests.rs"]
mod tests;
