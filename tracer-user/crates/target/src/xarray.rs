//! Walks a kernel `xarray` without its lock.

use super::layout::offsets;
use super::{KernelAddress, KernelMemory, ReadError, ReadResult};

offsets! {
    pub struct Xarrays in "vmlinux" {
        pub size: "xarray",
        head: "xarray.xa_head",
        shift: "xa_node.shift",
        slots: "xa_node.slots",
    }
}

const SLOTS: usize = 64;
const SLOT_BITS: u64 = 6;
/// Indexes have 32 bits in every xarray that we read.
const TOP_SHIFT: u64 = 30;
/// The two low bits of an entry that is the xarray's own, such as a link to a node.
const INTERNAL: u64 = 2;
/// An internal entry up to this value is a mark, and not a link to a node.
const LAST_MARK: u64 = 4096;
/// The kernel leaves this mark in a node that it has replaced while we were on our way to the node.
const RETRY: u64 = 256 << 2 | INTERNAL;
const CHANGED: ReadError = ReadError::Implausible("a table kept changing while it was read");
const MAX_NODES: usize = 1 << 18;

impl Xarrays {
    /// Each index that holds a pointer, with that pointer, in order.
    pub fn entries(
        &self,
        memory: &dyn KernelMemory,
        xarray: KernelAddress,
    ) -> ReadResult<Vec<(u64, KernelAddress)>> {
        let walk_once = || {
            let mut walk = Walk {
                fields: self,
                memory,
                nodes_left: MAX_NODES,
                entries: Vec::new(),
            };
            let head = memory.pointer(xarray + self.head)?;
            walk.visit(head, 0, TOP_SHIFT + SLOT_BITS)?;
            Ok(walk.entries)
        };
        // A walk can fail because the kernel changed the tree under it, so it gets a second try.
        walk_once().or_else(|_: ReadError| walk_once())
    }
}

struct Walk<'a> {
    fields: &'a Xarrays,
    memory: &'a dyn KernelMemory,
    nodes_left: usize,
    entries: Vec<(u64, KernelAddress)>,
}

impl Walk<'_> {
    /// Visits the entry at `index`, which lies in a node with the shift `parent_shift`.
    fn visit(&mut self, entry: KernelAddress, index: u64, parent_shift: u64) -> ReadResult<()> {
        if entry.0 == RETRY {
            return Err(CHANGED);
        }
        // An entry that is neither a pointer nor a link is empty, a value, or a reserved index.
        let tag = entry.0 & 3;
        if tag == 0 && !entry.is_null() {
            self.entries.push((index, entry));
        } else if tag == INTERNAL && entry.0 > LAST_MARK {
            self.visit_node(KernelAddress(entry.0 - INTERNAL), index, parent_shift)?;
        }
        Ok(())
    }

    fn visit_node(&mut self, node: KernelAddress, index: u64, parent_shift: u64) -> ReadResult<()> {
        let shift = self.memory.field(node, self.fields.shift)?;
        self.nodes_left = self.nodes_left.checked_sub(1).ok_or(CHANGED)?;
        if shift + SLOT_BITS > parent_shift || !shift.is_multiple_of(SLOT_BITS) {
            return Err(CHANGED);
        }
        let children = self.memory.pointers(node + self.fields.slots, SLOTS)?;
        for (slot, child) in (0..).zip(children) {
            // Most slots are empty, and this test spares each of them a call.
            if !child.is_null() {
                self.visit(child, index | slot << shift, shift)?;
            }
        }
        Ok(())
    }
}

#[cfg(any(test, feature = "fake"))]
impl Xarrays {
    /// Builds the tree for `entries`, which are in order, into the xarray at `xarray`.
    pub fn build(
        &self,
        memory: &super::fake::FakeMemory,
        xarray: KernelAddress,
        entries: &[(u64, KernelAddress)],
    ) {
        let mut level = entries.to_vec();
        for shift in (0..=TOP_SHIFT).step_by(SLOT_BITS as usize) {
            let nodes = level.chunk_by(|a, b| a.0 >> SLOT_BITS == b.0 >> SLOT_BITS);
            level = nodes
                .map(|children| {
                    let node = memory.allocate(self.slots.offset as usize + SLOTS * 8);
                    memory.set(node, self.shift, shift);
                    for (index, child) in children {
                        memory.set_pointer(node + self.slots + index % 64 * 8, *child);
                    }
                    (children[0].0 >> SLOT_BITS, node + INTERNAL)
                })
                .collect();
        }
        let head = level.first().map(|(_, node)| *node).unwrap_or_default();
        memory.set_pointer(xarray + self.head, head);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Field;
    use crate::fake::FakeMemory;

    const XARRAYS: Xarrays = Xarrays {
        size: Field::new(0, 16),
        head: Field::new(8, 8),
        shift: Field::new(0, 1),
        slots: Field::new(40, 512),
    };

    #[test]
    fn a_node_that_holds_itself_ends_the_walk() {
        let memory = FakeMemory::default();
        let [xarray, node] = [16, 576].map(|size| memory.allocate(size));
        memory.set_pointer(xarray + XARRAYS.head, node + INTERNAL);
        memory.set_pointer(node + XARRAYS.slots, node + INTERNAL);
        assert_eq!(XARRAYS.entries(&memory, xarray), Err(CHANGED));
    }

    proptest! {
        #![proptest_config(qptrace_testing::seeded())]

        #[test]
        fn every_entry_is_found_at_its_index(indexes in prop::collection::btree_set(0..1u64 << 32, 0..40)) {
            let memory = FakeMemory::default();
            let xarray = memory.allocate(16);
            let entries: Vec<_> = indexes.into_iter().map(|i| (i, memory.allocate(8))).collect();
            XARRAYS.build(&memory, xarray, &entries);
            prop_assert_eq!(XARRAYS.entries(&memory, xarray), Ok(entries));
        }
    }
}
