//! A map for things that are visited in the same order again and again, as queues are in each pass.
//!
//! The entries lie side by side in the order of their arrival, and a lookup first tries the entry
//! that was found last, and its neighbour. A pass then runs through memory from one end to the other, and
//! does not wait on a cache miss for each queue.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;

pub struct SequentialMap<K, V> {
    entries: IndexMap<K, V, FxBuildHasher>,
    last_found: usize,
}

impl<K, V> Default for SequentialMap<K, V> {
    fn default() -> Self {
        Self {
            entries: IndexMap::default(),
            last_found: 0,
        }
    }
}

impl<K: Hash + Eq, V> SequentialMap<K, V> {
    pub fn find(&mut self, key: &K) -> Option<&mut V> {
        let holds_key = |index: &usize| {
            self.entries
                .get_index(*index)
                .is_some_and(|(stored, _)| stored == key)
        };
        let near = [self.last_found, self.last_found + 1]
            .into_iter()
            .find(holds_key);
        self.last_found = near.or_else(|| self.entries.get_index_of(key))?;
        Some(&mut self.entries[self.last_found])
    }
}

impl<K, V> Deref for SequentialMap<K, V> {
    type Target = IndexMap<K, V, FxBuildHasher>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<K, V> DerefMut for SequentialMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn it_finds_what_a_plain_map_does(steps in prop::collection::vec((0..3u8, 0..8u8), 0..60)) {
            let (mut map, mut plain) = (SequentialMap::default(), BTreeMap::new());
            for (value, (action, key)) in steps.into_iter().enumerate() {
                match action {
                    0 => prop_assert_eq!(map.insert(key, value), plain.insert(key, value)),
                    1 => prop_assert_eq!(map.swap_remove(&key), plain.remove(&key)),
                    _ => prop_assert_eq!(map.find(&key), plain.get_mut(&key)),
                }
            }
        }
    }
}
