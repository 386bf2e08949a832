//! Lets plain sequential code read many objects with few trips to the kernel.
//!
//! An object is mostly read the same way from one pass to the next. So the reads that it needed
//! last time are fetched ahead in one batch, together with its neighbours', and handed out for as
//! long as it asks for the same ones.

use std::cell::{Cell, RefCell};

use super::{KernelAddress, KernelMemory, ReadResult, Span};

/// A ring's contents move with every pass, and are not worth fetching ahead.
const LARGEST_SPAN: usize = 512;
const LONGEST_SCRIPT: usize = 16;
const OBJECTS_PER_BATCH: usize = 256;

/// The reads that one object needed last time.
#[derive(Default)]
pub struct Script(Vec<Span>);

struct Replay<'a> {
    memory: &'a dyn KernelMemory,
    script: RefCell<Vec<Span>>,
    fetched: Cell<(&'a [u8], &'a [ReadResult<()>])>,
    position: Cell<usize>,
}

impl KernelMemory for Replay<'_> {
    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let len = into.len();
        let (span, position) = (Span { address, len }, self.position.get());
        self.position.set(position + 1);
        let mut script = self.script.borrow_mut();
        if let (bytes, [result, results @ ..]) = self.fetched.get()
            && script.get(position) == Some(&span)
        {
            into.copy_from_slice(&bytes[..len]);
            self.fetched.set((&bytes[len..], results));
            return *result;
        }
        // Nothing older is used from here on, so reads still happen in the order asked for.
        self.fetched.set((&[], &[]));
        script.truncate(position);
        if script.len() == position && position < LONGEST_SCRIPT && len <= LARGEST_SPAN {
            script.push(span);
        }
        self.memory.read(address, into)
    }
}

/// Calls `visit` on each object, with memory that has its usual reads at hand.
pub fn for_each<'a, T: 'a>(
    memory: &dyn KernelMemory,
    objects: impl Iterator<Item = &'a mut T>,
    script: impl Fn(&mut T) -> &mut Script,
    mut visit: impl FnMut(&dyn KernelMemory, &mut T),
) {
    let mut objects = objects.peekable();
    let (mut batch, mut spans, mut bytes, mut results) = (vec![], vec![], vec![], vec![]);
    while objects.peek().is_some() {
        batch.extend(objects.by_ref().take(OBJECTS_PER_BATCH));
        spans.clear();
        spans.extend(batch.iter_mut().flat_map(|object| &script(object).0));
        let size = |spans: &[Span]| spans.iter().map(|span| span.len).sum();
        bytes.resize(size(&spans), 0);
        results.clear();
        memory.read_batch(&spans, &mut bytes, &mut results);
        let (mut bytes, mut results) = (&bytes[..], &results[..]);
        for object in batch.drain(..) {
            let own = std::mem::take(&mut script(object).0);
            let (own_bytes, own_results);
            (own_bytes, bytes) = bytes.split_at(size(&own));
            (own_results, results) = results.split_at(own.len());
            let replay = Replay {
                memory,
                script: RefCell::new(own),
                fetched: Cell::new((own_bytes, own_results)),
                position: Cell::new(0),
            };
            visit(&replay, object);
            let mut used = replay.script.into_inner();
            used.truncate(replay.position.get());
            script(object).0 = used;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::fake::FakeMemory;

    fn chase(memory: &FakeMemory, script: &mut Script, start: KernelAddress) -> u64 {
        let mut value = 0;
        for_each(
            memory,
            [script].into_iter(),
            |own| own,
            |memory, _| {
                value = memory.pointer(memory.pointer(start).unwrap()).unwrap().0;
            },
        );
        value
    }

    #[test]
    fn a_pointer_that_moved_is_followed_to_its_new_place() {
        let (memory, mut script) = (FakeMemory::default(), Script::default());
        let [start, old, new] = [8; 3].map(|size| memory.allocate(size));
        memory.write(old, &[1]);
        memory.write(new, &[2]);
        memory.set_pointer(start, old);
        assert_eq!(chase(&memory, &mut script, start), 1);
        memory.write(old, &[3]);
        memory.reads.set(0);
        assert_eq!(chase(&memory, &mut script, start), 3);
        assert_eq!(memory.reads.get(), 2, "both reads were in the batch");
        memory.set_pointer(start, new);
        assert_eq!(chase(&memory, &mut script, start), 2);
    }
}
