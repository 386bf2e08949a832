//! Finds the head and the tail of a netdev send queue. Both are plain 16-bit numbers, so they are
//! known by agreeing with what the adapter has been told and has answered.

use qptrace_target::{Field, KernelAddress, ReadResult};

use super::buffer::{self, geometry};
use super::netdev::{AFTER_RECORD, CACHE_LINE, HEAD, RECORD, TAIL, open_queues};
use crate::rdma::discovery::object::{Object, demand, most, only};
use crate::rdma::discovery::{Found, Member, Miss, Proof, Search, pinned};

/// The most blocks that one request takes.
const REQUEST_BLOCKS: u16 = 16;
/// The most blocks that are posted before the doorbell is rung.
const BURST_BLOCKS: u16 = 256;
/// A completion has the index of its request four bytes before its end.
const BACK_TO_REQUEST: Field = Field::new(4, 2);

/// The values that an index can have had while its queue was read. They may wrap.
#[derive(Clone, Copy)]
struct Bounds {
    least: u16,
    spread: u16,
}

impl Bounds {
    fn new(before: u16, after: u16, slack: u16) -> Self {
        Self {
            least: before,
            spread: after.wrapping_sub(before).saturating_add(slack),
        }
    }

    /// Unused memory is zero, so zero is no evidence.
    fn admit(self, value: u16) -> bool {
        value != 0 && value.wrapping_sub(self.least) <= self.spread
    }
}

/// A queue's head and tail, as the adapter's side shows them.
#[derive(Clone, Copy)]
struct AdapterView {
    /// What the doorbell record says.
    head: u16,
    /// The block after the one that the last completion taken names. `None` if none was taken.
    tail: Option<u16>,
}

/// A copy of a queue, and the bounds of its head and its tail if they have ever moved.
struct Witness {
    queue: Object,
    head: Option<Bounds>,
    tail: Option<Bounds>,
}

/// Copies a queue between two looks at the adapter's side. `ring` and `cq` are offsets in the
/// queue.
fn witness(search: &Search, address: KernelAddress, ring: u32, cq: u32) -> Result<Witness, Miss> {
    let fragment = search.layout.require(buffer::FRAGMENT)?;
    let look = || -> ReadResult<AdapterView> {
        let queue = search.object(address, ring + AFTER_RECORD);
        let head = search.memory.be32(queue.word(ring + RECORD))? as u16;
        let last_taken = queue.u32(cq + AFTER_RECORD).checked_sub(1);
        let (Some(last_taken), Some(entries)) = (last_taken, geometry(&queue, cq)) else {
            return Ok(AdapterView { head, tail: None });
        };
        let request = entries.end_of(search.memory, fragment, last_taken)? - BACK_TO_REQUEST;
        let request = search.memory.array(request).map(u16::from_be_bytes)?;
        Ok(AdapterView {
            head,
            tail: Some(request.wrapping_add(1)),
        })
    };
    let before = look()?;
    let queue = search.object(address, cq);
    if before.head == 0 {
        return Ok(Witness {
            queue,
            head: None,
            tail: None,
        });
    }
    let after = look()?;
    let tails = before.tail.zip(after.tail);
    Ok(Witness {
        queue,
        head: Some(Bounds::new(before.head, after.head, BURST_BLOCKS)),
        tail: tails.map(|(before, after)| Bounds::new(before, after, REQUEST_BLOCKS - 1)),
    })
}

/// Finds the head or the tail. It is at its `usual` offset if the witnesses agree with that, or
/// else at the one of the `others` that they agree with. Until any queue has moved it, all that can
/// be asked of it is to be zero.
fn find_index(
    path: &'static str,
    witnesses: &[Witness],
    bounds: fn(&Witness) -> Option<Bounds>,
    usual: u32,
    others: impl Iterator<Item = u32>,
) -> Result<Member, Miss> {
    let moved = witnesses
        .iter()
        .filter_map(|witness| Some((&witness.queue, bounds(witness)?)));
    if moved.clone().next().is_none() {
        demand(
            witnesses
                .iter()
                .all(|witness| witness.queue.u16(usual) == 0),
            path,
        )?;
        return Ok(Member {
            proof: Proof::Provisional,
            ..pinned(path, usual, 2)
        });
    }
    let fits = |at: u32| most(moved.clone(), |(queue, bounds)| bounds.admit(queue.u16(at)));
    if fits(usual) {
        return Ok(pinned(path, usual, 2));
    }
    // Counts of packets and of buffers follow each index, and often equal it.
    let leads = |at: &u32| fits(*at) && !(at.saturating_sub(6)..*at).step_by(2).any(fits);
    Ok(pinned(path, only(path, others.filter(leads))?, 2))
}

/// The tail usually starts the queue, and the head usually starts the cache line before the CQ.
pub fn indexes(search: &Search) -> Found {
    let queues = open_queues(search)?.into_iter();
    let ring = search.offset("mlx5e_txqsq.wq.fbc")?;
    let cq = search.offset("mlx5e_txqsq.cq")?;
    let witnesses = queues.map(|queue| witness(search, queue, ring, cq));
    let witnesses = witnesses.collect::<Result<Vec<_>, _>>()?;

    let lines = (CACHE_LINE..cq).step_by(CACHE_LINE as usize);
    let usual = cq.saturating_sub(CACHE_LINE);
    let head = find_index(HEAD, &witnesses, |witness| witness.head, usual, lines)?;

    let completed = witnesses.iter().filter(|witness| witness.tail.is_some());
    let tails = (0..head.field.offset).step_by(4).filter(|&tail| {
        most(completed.clone(), |witness| {
            trails(&witness.queue, tail, head.field.offset)
        })
    });
    let tail = find_index(TAIL, &witnesses, |witness| witness.tail, 0, tails)?;
    Ok(vec![head, tail])
}

/// Whether the counts of packets and of buffers that follow a tail are behind those that follow
/// the head, and by no more than the blocks between the two can hold.
fn trails(queue: &Object, tail: u32, head: u32) -> bool {
    const BUFFERS_PER_BLOCK: u32 = 4;
    let behind = |member| {
        u32::from(
            queue
                .u16(head + member)
                .wrapping_sub(queue.u16(tail + member)),
        )
    };
    let room = behind(0) * BUFFERS_PER_BLOCK;
    behind(2) <= room && queue.u32(head + 4).wrapping_sub(queue.u32(tail + 4)) <= room
}
