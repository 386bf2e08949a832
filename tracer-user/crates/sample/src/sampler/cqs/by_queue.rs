//! What a CQ holds for each of its queues. Most CQs serve one queue, and then need no hash table.
//! The key is `None` where a CQ's entries name no QP.

use qptrace_trace::Qpn;
use rustc_hash::FxHashMap;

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
}
