//! Whether a Lustre client is trying to get a server back.
//!
//! Its connection to each target is an import, which keeps a ring of its last states and their
//! times. Lustre has no BTF, so the ring is found by its shape, and checked again at each read.

use std::cell::Cell;

use qptrace_target::{KernelAddress, ReadError, ReadResult};

use crate::consumers::reader::{MAX_LIST, Node};
use crate::rdma::discovery::object::{Object, only, words};

pub const MODULE: &str = "ptlrpc";
pub const IMPORTS: &str = "pinger_imports";

/// How far the ring may lie beyond an import's link.
const WINDOW: u32 = 1024;
const ENTRIES: u32 = 16;
const ENTRY: u32 = 16;
/// The ring's size, which takes in the index of the next entry to be written.
const RING: u32 = ENTRIES * ENTRY + 4;

// These are values of `lustre_imp_state`. The others are steps on the way back to a connection.
const CLOSED: u64 = 1;
const NEW: u64 = 2;
const DISCONNECTED: u64 = 3;
const FULL: u64 = 9;
const IDLE: u64 = 11;

/// An idle import connects again for each use. That takes less than this, on a clock of whole
/// seconds.
const LEAST_OUTAGE_SECONDS: u64 = 3;
/// An import that has not tried again for this long was deactivated by an administrator.
const LONGEST_PAUSE_SECONDS: u64 = 600;

const UNKNOWN: ReadError = ReadError::Implausible("a Lustre import's states cannot be found");

#[derive(Clone, Copy)]
struct Change {
    state: u64,
    unix_seconds: u64,
}

/// The changes of state, the newest first, if there is a ring of them at this place.
fn history(import: &Object, at: u32) -> Option<Vec<Change>> {
    let next = import.u32(at + ENTRIES * ENTRY);
    if next >= ENTRIES {
        return None;
    }
    let mut changes = Vec::new();
    for age in 1..=ENTRIES {
        let entry = at + (next + ENTRIES - age) % ENTRIES * ENTRY;
        match (import.word(entry).0, import.word(entry + 8).0) {
            (0, 0) if age > next => {}
            (state @ CLOSED..=IDLE, unix_seconds @ 1..=0xffff_ffff) => changes.push(Change {
                state,
                unix_seconds,
            }),
            _ => return None,
        }
    }
    (!changes.is_empty()).then_some(changes)
}

/// Whether an import has been without its server for a while, and still tries to get it back.
fn is_reconnecting(history: &[Change], unix_seconds: u64) -> bool {
    let age = |change: &Change| unix_seconds.saturating_sub(change.unix_seconds);
    let is_settled = |change: &Change| matches!(change.state, CLOSED | NEW | FULL | IDLE);
    let has_stopped_trying =
        |newest: &Change| newest.state == DISCONNECTED && age(newest) > LONGEST_PAUSE_SECONDS;
    let outage = history.iter().take_while(|change| !is_settled(change));
    let has_lasted = outage.map(age).max() >= Some(LEAST_OUTAGE_SECONDS);
    has_lasted && !history.first().is_some_and(has_stopped_trying)
}

pub struct Imports {
    head: KernelAddress,
    /// The distance from an import's link to its ring, once that is found.
    distance: Cell<Option<u32>>,
}

impl Imports {
    pub fn new(head: KernelAddress) -> Self {
        Self {
            head,
            distance: Cell::new(None),
        }
    }

    pub fn is_any_reconnecting(&self, node: &Node) -> ReadResult<bool> {
        for link in node.memory.list(self.head, MAX_LIST)? {
            let ring = link + u64::from(self.distance(node, link)?);
            let history = history(&Object::read(node.memory, ring, RING), 0).ok_or(UNKNOWN)?;
            if is_reconnecting(&history, node.unix_seconds) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Finds the ring in an import. The import's present state is the ring's newest, and lies two
    /// or three numbers before the ring.
    fn distance(&self, node: &Node, link: KernelAddress) -> ReadResult<u32> {
        if let Some(distance) = self.distance.get() {
            return Ok(distance);
        }
        let import = Object::read(node.memory, link, WINDOW + RING);
        let fits = |at: &u32| {
            let states = [at - 8, at - 12].map(|at| u64::from(import.u32(at)));
            history(&import, *at).is_some_and(|history| states.contains(&history[0].state))
        };
        let distance = only("the ring", words(16..WINDOW).filter(fits)).map_err(|_| UNKNOWN)?;
        self.distance.set(Some(distance));
        Ok(distance)
    }
}

#[cfg(test)]
mod tests {
    use qptrace_target::Field;
    use qptrace_target::fake::FakeMemory;

    use super::*;
    use crate::consumers::anchors::Anchors;

    const NOW: u64 = 1_800_000_000;
    const CONNECTING: u64 = 4;
    const WAITING_FOR_REPLAY: u64 = 7;

    /// Looks at one import that went through these states, each so many seconds ago.
    fn look(changes: &[(u64, u64)]) -> ReadResult<bool> {
        let (memory, anchors) = (FakeMemory::default(), Anchors::default());
        let [head, link] = [16, 2048].map(|size| memory.allocate(size));
        memory.set_pointer(head, link);
        memory.set_pointer(link, head);
        let ring = link + 264;
        for (count, (state, age)) in (0..).zip(changes) {
            let entry = count % ENTRIES * ENTRY;
            memory.set(link, Field::new(256, 4), *state);
            memory.set(ring, Field::new(entry, 4), *state);
            memory.set(ring, Field::new(entry + 8, 8), NOW - age);
            let next = (count + 1) % ENTRIES;
            memory.set(ring, Field::new(ENTRIES * ENTRY, 4), next.into());
        }
        let mut node = Node::on(&memory, &anchors);
        node.unix_seconds = NOW;
        Imports::new(head).is_any_reconnecting(&node)
    }

    #[test]
    fn an_import_that_is_connected_idle_or_deactivated_is_well() {
        assert_eq!(look(&[(CONNECTING, 90), (FULL, 90)]), Ok(false));
        assert_eq!(look(&[(FULL, 90), (CONNECTING, 9), (IDLE, 9)]), Ok(false));
        assert_eq!(look(&[(IDLE, 90), (CONNECTING, 1)]), Ok(false));
        assert_eq!(look(&[(FULL, 9000), (DISCONNECTED, 8000)]), Ok(false));
    }

    #[test]
    fn an_import_that_keeps_trying_or_waits_for_recovery_is_reconnecting() {
        let attempts = (0..20).rev();
        let attempts = attempts.flat_map(|n| [(CONNECTING, 25 * n), (DISCONNECTED, 25 * n)]);
        assert_eq!(look(&Vec::from_iter(attempts)), Ok(true));
        assert_eq!(look(&[(FULL, 9000), (WAITING_FOR_REPLAY, 700)]), Ok(true));
    }

    #[test]
    fn an_import_with_no_ring_of_states_is_not_called_well() {
        assert_eq!(look(&[]), Err(UNKNOWN));
        assert_eq!(look(&[(IDLE + 1, 5)]), Err(UNKNOWN));
    }
}
