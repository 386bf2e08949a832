//! What a CQ holds for each of its queues. Most have one, which then costs no trip to the heap.

use rustc_hash::FxHashMap;

use crate::trace::Qpn;

#[derive(Default)]
pub struct ByQueue<T> {
    first: Option<(Option<Qpn>, T)>,
    others: FxHashMap<Option<Qpn>, T>,
}

impl<T: Default> ByQueue<T> {
    pub fn get(&self, queue: Option<Qpn>) -> Option<&T> {
        match self.first.as_ref()? {
            (first, value) if *first == queue => Some(value),
            _ => self.others.get(&queue),
        }
    }

    pub fn entry(&mut self, queue: Option<Qpn>) -> &mut T {
        match self.first.get_or_insert_with(|| (queue, T::default())) {
            (first, value) if *first == queue => value,
            _ => self.others.entry(queue).or_default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }

    pub fn clear(&mut self) {
        if self.first.take().is_some() {
            self.others.clear();
        }
    }
}
