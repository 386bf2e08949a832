//! A copy of one kernel object, whose size is not known, and the ways to search it.

use std::ops::Range;

use qptrace_target::{KernelAddress, KernelMemory, Platform};

use super::Miss;

/// This many bytes are read past a window, so that a shape which starts in the window is seen
/// whole.
const OVERHANG: u32 = 192;
/// How many times a window is doubled before the search is given up.
const DOUBLINGS: u32 = 3;

/// A copy of a kernel object. Any byte that could not be read, or that lies past the copy's end,
/// counts as zero.
pub struct Object {
    pub address: KernelAddress,
    bytes: Vec<u8>,
    platform: Platform,
}

impl Object {
    pub fn read(memory: &dyn KernelMemory, address: KernelAddress, len: u32) -> Self {
        let mut object = Self {
            address,
            bytes: vec![0; len as usize],
            platform: memory.platform(),
        };
        if memory.read(address, &mut object.bytes).is_err() {
            object.read_page_by_page(memory);
        }
        object
    }

    fn read_page_by_page(&mut self, memory: &dyn KernelMemory) {
        let mut done = 0;
        while done < self.bytes.len() {
            let from = self.address + done as u64;
            let end = self
                .bytes
                .len()
                .min(done + self.platform.page.rest(from.0) as usize);
            let piece = &mut self.bytes[done..end];
            if memory.read(from, piece).is_err() {
                piece.fill(0);
            }
            done = end;
        }
    }

    /// The architecture and the page size of the kernel that the object is from.
    pub fn platform(&self) -> Platform {
        self.platform
    }

    fn array<const N: usize>(&self, at: u32) -> [u8; N] {
        let bytes = self.bytes.get(at as usize..).and_then(<[u8]>::first_chunk);
        bytes.copied().unwrap_or([0; N])
    }

    pub fn u8(&self, at: u32) -> u8 {
        self.array::<1>(at)[0]
    }

    pub fn u16(&self, at: u32) -> u16 {
        u16::from_le_bytes(self.array(at))
    }

    pub fn u32(&self, at: u32) -> u32 {
        u32::from_le_bytes(self.array(at))
    }

    pub fn word(&self, at: u32) -> KernelAddress {
        KernelAddress(u64::from_le_bytes(self.array(at)))
    }

    /// The word, if it could point at an allocated object.
    pub fn pointer(&self, at: u32) -> Option<KernelAddress> {
        let word = self.word(at);
        self.platform.is_heap_pointer(word).then_some(word)
    }

    pub fn is_pointer(&self, at: u32) -> bool {
        self.pointer(at).is_some()
    }

    pub fn is_null_or_pointer(&self, at: u32) -> bool {
        self.word(at).is_null() || self.is_pointer(at)
    }

    /// Whether the word points into the kernel's image or a module's.
    pub fn is_in_image(&self, at: u32) -> bool {
        self.platform.is_in_image(self.word(at))
    }

    /// Whether a `list_head` that points at itself lies at this offset.
    pub fn is_empty_list(&self, at: u32) -> bool {
        let head = self.address + u64::from(at);
        self.word(at) == head && self.word(at + 8) == head
    }

    pub fn holds_string(&self, at: u32, text: &str) -> bool {
        let rest = self.bytes.get(at as usize..).unwrap_or_default();
        rest.starts_with(text.as_bytes()) && rest.get(text.len()) == Some(&0)
    }

    /// The offsets of the words that equal `value`.
    pub fn places_of(&self, value: KernelAddress) -> impl Iterator<Item = u32> {
        words(0..self.bytes.len() as u32).filter(move |&at| self.word(at) == value)
    }
}

/// The offsets in `range` at which a pointer can lie.
pub fn words(range: Range<u32>) -> impl Iterator<Item = u32> + Clone {
    (range.start.next_multiple_of(8)..range.end).step_by(8)
}

/// Collects the objects, and fails if there is no object of this `kind`.
pub fn some<T>(kind: &'static str, objects: impl IntoIterator<Item = T>) -> Result<Vec<T>, Miss> {
    let objects = Vec::from_iter(objects);
    if objects.is_empty() {
        return Err(Miss::NoObjects(kind));
    }
    Ok(objects)
}

/// Returns the one candidate, however often it comes. Fails if there is none, or if they differ.
pub fn only<T: PartialEq>(
    what: &'static str,
    candidates: impl IntoIterator<Item = T>,
) -> Result<T, Miss> {
    let mut distinct = Vec::new();
    for candidate in candidates {
        if !distinct.contains(&candidate) {
            distinct.push(candidate);
        }
    }
    if distinct.len() > 1 {
        return Err(Miss::Ambiguous(what, distinct.len()));
    }
    distinct.pop().ok_or(Miss::NoFit(what))
}

/// Fails, saying that nothing fits `what`, unless the condition holds.
pub fn demand(holds: bool, what: &'static str) -> Result<(), Miss> {
    if holds {
        Ok(())
    } else {
        Err(Miss::NoFit(what))
    }
}

/// Whether `test` holds for more than half of `samples`. It need not hold for all, because a few
/// objects are always being made or freed.
pub fn most<T>(samples: impl IntoIterator<Item = T>, test: impl Fn(T) -> bool) -> bool {
    let vote = |sample| if test(sample) { 1 } else { -1 };
    samples.into_iter().map(vote).sum::<i32>() > 0
}

/// Several objects of one type, which are searched together.
pub struct Samples<'a> {
    memory: &'a dyn KernelMemory,
    addresses: Vec<KernelAddress>,
    least_size: u32,
}

impl<'a> Samples<'a> {
    /// `least_size` is the allocation that the type needs in the smallest known tree.
    pub fn new(
        memory: &'a dyn KernelMemory,
        kind: &'static str,
        least_size: u32,
        addresses: impl IntoIterator<Item = KernelAddress>,
    ) -> Result<Self, Miss> {
        let mut addresses = some(kind, addresses)?;
        addresses.sort_unstable();
        addresses.dedup();

        Ok(Self {
            memory,
            addresses,
            least_size,
        })
    }

    /// Returns the one candidate that `find` sees within a window of the objects, and the objects.
    ///
    /// An allocation's neighbours are often of its own type, and would fit too. An allocation's
    /// size is a power of two, so a window that is doubled only while nothing fits stays within it.
    pub fn search<T: PartialEq>(
        &self,
        what: &'static str,
        find: impl Fn(&[Object], Range<u32>) -> Vec<T>,
    ) -> Result<(T, Vec<Object>), Miss> {
        for size in (0..=DOUBLINGS).map(|doublings| self.least_size << doublings) {
            let read = |address: &_| Object::read(self.memory, *address, size + OVERHANG);
            let objects: Vec<_> = self.addresses.iter().map(read).collect();
            let candidates = find(&objects, 0..size);
            if !candidates.is_empty() {
                return Ok((only(what, candidates)?, objects));
            }
        }
        Err(Miss::NoFit(what))
    }

    /// Returns the one offset at which any of the objects `fits`, and the objects. One object is
    /// enough, so `fits` must look for a shape that cannot come about by chance.
    pub fn locate(
        &self,
        what: &'static str,
        fits: impl Fn(&Object, u32) -> bool,
    ) -> Result<(u32, Vec<Object>), Miss> {
        self.search(what, |objects, window| {
            let in_any = |at: &u32| objects.iter().any(|object| fits(object, *at));
            words(window).filter(in_any).collect()
        })
    }
}

#[cfg(test)]
mod tests {
    use qptrace_target::fake::FakeMemory;

    use super::*;

    const MARK: KernelAddress = KernelAddress(0x5eed);

    /// Searches an object of at least 256 bytes, in memory that has marks at these offsets.
    fn locate(marks: &[u64]) -> Result<u32, Miss> {
        let memory = FakeMemory::default();
        let object = memory.allocate(4096);
        for at in marks {
            memory.set_pointer(object + *at, MARK);
        }
        let samples = Samples::new(&memory, "object", 256, [object])?;
        let found = samples.locate("the mark", |object, at| object.word(at) == MARK);
        found.map(|(at, _)| at)
    }

    #[test]
    fn two_places_that_fit_yield_neither() {
        assert_eq!(locate(&[40, 200]), Err(Miss::Ambiguous("the mark", 2)));
        assert_eq!(locate(&[]), Err(Miss::NoFit("the mark")));
    }

    #[test]
    fn a_grown_struct_is_searched_to_its_end_and_its_neighbour_is_not() {
        assert_eq!(locate(&[40, 256 + 40]), Ok(40));
        assert_eq!(locate(&[600, 1024 + 600]), Ok(600));
    }

    #[test]
    fn an_object_that_ends_before_unmapped_memory_is_still_read() {
        let memory = FakeMemory::default();
        let last = memory.allocate(4096) + 4088;
        memory.set_pointer(last, MARK);
        let object = Object::read(&memory, last, 64);
        assert_eq!([object.word(0), object.word(8)], [MARK, KernelAddress(0)]);
    }
}
