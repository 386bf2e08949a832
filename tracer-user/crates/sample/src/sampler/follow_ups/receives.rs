//! Finds the connected QPs that have used up their receive buffers.

use std::collections::BTreeMap;
use std::ops::Range;

use qptrace_trace::{BootTime, QpState, QueueId, ReceiveRing, Record, Settings};

use crate::rdma::Receives;
use crate::sampler::Pass;
use crate::sampler::queue::OpenQueue;
use crate::sampler::table::QueueTable;

/// A slow ring is one whose position the pass has not read anyway, so a look at it takes reads of
/// its own. A sweep looks at this many in turn. The first sweep looks at all, as it may be a scan's.
const SLOW_RINGS_PER_SWEEP: usize = 256;

struct EmptyRing {
    /// How many buffers had ever been posted to the ring when it was seen empty.
    posted: u32,
    ring: ReceiveRing,
    is_recorded: bool,
}

#[derive(Default)]
pub struct EmptyRings {
    known: BTreeMap<QueueId, EmptyRing>,
    next_sweep: Option<BootTime>,
    next_slow_ring: usize,
}

/// One look at the receive rings of all queues.
struct Sweep {
    is_first: bool,
    /// The rings that the last sweep found empty, and this one has not yet.
    empty_before: BTreeMap<QueueId, EmptyRing>,
    /// The slow rings whose turn it is, by their place among all slow rings.
    turn: Range<usize>,
    slow_rings_met: usize,
}

fn is_connected(queue: &OpenQueue) -> bool {
    queue.info.may_retry() && !matches!(queue.reading.qp_state, Some(QpState::Reset | QpState::Err))
}

impl Sweep {
    /// Returns `None` for a ring that is not worth a look in this sweep, or that cannot be read.
    fn look_at(&mut self, pass: &Pass, queue: &mut OpenQueue) -> Option<Receives> {
        if let Some((head, tail)) = queue.reading.recv {
            // A ring that never had a buffer belongs to a QP that only sends.
            if head != tail || head == 0 || !is_connected(queue) {
                return None;
            }
            let by_position = Receives {
                posted: head,
                empty: Some(ReceiveRing::Own),
            };
            return Some(queue.reader.receives(pass.memory).unwrap_or(by_position));
        }
        if !is_connected(queue) {
            return None;
        }
        let has_its_turn = self.turn.contains(&self.slow_rings_met);
        self.slow_rings_met += 1;
        if self.is_first || has_its_turn || self.empty_before.contains_key(&queue.id) {
            queue.reader.receives(pass.memory)
        } else {
            None
        }
    }
}

impl EmptyRings {
    pub fn pass(
        &mut self,
        pass: &Pass,
        settings: &Settings,
        table: &mut QueueTable,
        records: &mut Vec<Record>,
    ) {
        let t = pass.t;
        if self.next_sweep.is_some_and(|due| t < due) {
            return;
        }
        let mut sweep = Sweep {
            is_first: self.next_sweep.is_none(),
            empty_before: std::mem::take(&mut self.known),
            turn: self.next_slow_ring..self.next_slow_ring + SLOW_RINGS_PER_SWEEP,
            slow_rings_met: 0,
        };
        for mut queue in table.open_queues() {
            let Some(Receives {
                posted,
                empty: Some(ring),
            }) = sweep.look_at(pass, &mut queue)
            else {
                continue;
            };
            let id = queue.id;
            let before = sweep.empty_before.remove(&id);
            let was_recorded = before.as_ref().is_some_and(|before| before.is_recorded);
            // Some protocols post each buffer just before its message, and are empty at most looks.
            // So a ring counts only if it has had no new buffer between two sweeps.
            let is_recorded =
                sweep.is_first || before.is_some_and(|before| before.posted == posted);
            if is_recorded != was_recorded {
                let empty = is_recorded.then_some(ring);
                records.push(Record::Receives { t, id, empty });
            }
            self.known.insert(
                id,
                EmptyRing {
                    posted,
                    ring,
                    is_recorded,
                },
            );
        }
        for (id, before) in sweep.empty_before {
            if before.is_recorded {
                records.push(Record::Receives { t, id, empty: None });
            }
        }
        self.next_sweep = Some(t + settings.stall_after() / 2);
        self.next_slow_ring = if sweep.turn.end < sweep.slow_rings_met {
            sweep.turn.end
        } else {
            0
        };
    }

    pub fn frame(&self, t: BootTime, records: &mut Vec<Record>) {
        for (&id, known) in &self.known {
            if known.is_recorded {
                let empty = Some(known.ring);
                records.push(Record::Receives { t, id, empty });
            }
        }
    }
}
