//! A process's send ring. Its head is in the doorbell record. Its tail is recorded nowhere, and
//! follows from the last completion that the adapter wrote, whether or not that has been taken.

use std::rc::Rc;

use super::cq::UserCq;
use super::{Reader, SendPages, library};
use crate::drivers::mellanox::send_log::{LastSend, OVERWRITTEN, is_after};
use crate::drivers::mlx5::buffer::{self, WorkRequest};
use crate::rdma::ib_core::QpIdentity;
use crate::rdma::{Outstanding, RingReading, SendRing};
use crate::target::{KernelMemory, ReadError, ReadResult};
use crate::trace::{QpState, Ring, RingUnit};

/// The send counter follows the receive counter.
const SEND_COUNTER: u64 = 4;
const LARGEST_REQUEST: u32 = 16;
const CHECK_EVERY: u32 = 64;

pub struct UserRing {
    reader: Rc<Reader>,
    qp: QpIdentity,
    pages: SendPages,
    cq: Rc<UserCq>,
    /// Reads until its pages are next checked.
    reads_left: u32,
    last: Option<Look>,
    /// How often it was seen to get on.
    progress: u32,
    /// The library's limit, once known.
    max_requests: Option<u32>,
}

#[derive(Clone, Copy)]
struct Look {
    state: Option<QpState>,
    head: u16,
    tail: u16,
    /// `None` if the ring moved on while it was read.
    outstanding: Option<Outstanding>,
    full: bool,
    /// The CQ's entries before this index are accounted for.
    checked: u32,
    /// Requests before the tail may not have completed after all.
    is_in_doubt: bool,
}

impl Look {
    fn is_flushing(&self) -> bool {
        self.state == Some(QpState::Err)
    }

    /// The adapter owes it a completion.
    fn is_owed(&self) -> bool {
        let is_asked = self
            .outstanding
            .is_none_or(|requests| requests.signaled > 0);
        self.head != self.tail && (is_asked || self.is_flushing())
    }
}

impl UserRing {
    pub(super) fn new(
        reader: Rc<Reader>,
        qp: QpIdentity,
        pages: SendPages,
        cq: Rc<UserCq>,
    ) -> Self {
        Self {
            reader,
            qp,
            pages,
            cq,
            // Not all of a job's QPs in one pass.
            reads_left: 1 + qp.number.0 % CHECK_EVERY,
            last: None,
            progress: 0,
            max_requests: None,
        }
    }

    fn head(&self, memory: &dyn KernelMemory) -> ReadResult<u16> {
        Ok(memory.be32(self.pages.record + SEND_COUNTER)? as u16)
    }

    /// A new QP may have this one's address and number. Another process's is noticed at once, and
    /// the same process's at once while it is stuck, or else within a few reads.
    fn check_pages(&mut self, memory: &dyn KernelMemory, is_stuck: bool) -> ReadResult<()> {
        let (f, qp) = (&self.reader.fields, self.qp.address);
        let mut is_same = memory.field(qp, f.maker)? == self.pages.maker;
        self.reads_left = self.reads_left.saturating_sub(1);
        if is_same && (self.reads_left == 0 || is_stuck) {
            let cq = UserCq::open(memory, self.reader.clone(), memory.pointer(qp + f.send_cq)?)?;
            is_same = self.reader.send_pages(memory, qp)? == self.pages && cq.is_same_as(&self.cq);
            self.reads_left = CHECK_EVERY * u32::from(is_same);
        }
        is_same.then_some(()).ok_or(ReadError::Replaced)
    }

    /// Returns whether the QP has surely got on since the last look.
    fn search(&mut self, memory: &dyn KernelMemory, look: &mut Look) -> ReadResult<bool> {
        let (last, entries) = (self.last, self.pages.blocks.entries);
        let since = last.map(|last| last.checked);
        let (found, checked) = self.cq.last_send(memory, self.qp.number, since)?;
        // Read after the CQ, so that whatever is posted later completes after `checked`.
        (look.head, look.checked) = (self.head(memory)?, checked);
        let head = look.head;
        let behind = |block: u16| u32::from(head.wrapping_sub(block));
        let known_tail = last
            .map(|last| behind(last.tail))
            .filter(|blocks| *blocks <= entries);
        // How many blocks may be outstanding, and whether they surely are.
        let (blocks, is_sure) = match found {
            LastSend::Block(block) if (1..=entries + LARGEST_REQUEST).contains(&behind(block)) => {
                look.is_in_doubt = false;
                (entries.min(behind(block) - 1), true)
            }
            LastSend::None => (
                known_tail.unwrap_or(entries),
                last.is_none() || known_tail.is_some(),
            ),
            _ => (known_tail.unwrap_or(entries), false),
        };
        let span = (head.wrapping_sub(blocks as u16), head);
        let mut requests =
            buffer::work_requests(memory, &self.pages.blocks, span, Some(self.qp.number))?;
        match &mut requests {
            Some(requests) => self.settle(memory, look, requests, is_sure),
            None => (look.tail, look.is_in_doubt) = (span.0, look.is_in_doubt || !is_sure),
        }
        // What is not sure is never counted as outstanding.
        if requests.is_none() && !is_sure {
            (look.tail, requests) = (head, Some(Vec::new()));
        }
        look.outstanding = requests.as_deref().map(buffer::count_requests);
        let has_lapped = last.is_some_and(|last| behind(last.head) > entries);
        Ok(has_lapped || matches!(found, LastSend::Block(_)))
    }

    /// Drops the `requests` that may have completed unseen, and sets the tail to the first of the rest.
    fn settle(
        &mut self,
        memory: &dyn KernelMemory,
        look: &mut Look,
        requests: &mut Vec<WorkRequest>,
        is_sure: bool,
    ) {
        let is_flushing = look.is_flushing();
        let would_complete = |request: &WorkRequest| request.signaled || is_flushing;
        let unseen = requests
            .iter()
            .rposition(would_complete)
            .filter(|_| !is_sure);
        let has_moved = self.last.is_none_or(|last| last.head != look.head);
        let lacks_limit = self.max_requests.is_none() && has_moved && !requests.is_empty();
        let counters = (unseen.is_some() || lacks_limit).then(|| {
            let (reader, blocks) = (&*self.reader, self.pages.blocks.entries);
            library::read(memory, reader, self.qp.address, blocks, look.head)
        });
        let counters = counters.flatten();
        self.max_requests = counters
            .map(|counters| counters.max_requests)
            .or(self.max_requests);
        if let Some(unseen) = unseen {
            // A completion that was not taken is not overwritten either.
            let untaken = counters.map(|counters| counters.outstanding as usize);
            look.is_in_doubt = untaken.is_none();
            requests
                .drain(..untaken.map_or(unseen + 1, |left| requests.len().saturating_sub(left)));
        }
        look.tail = requests
            .first()
            .map_or(look.head, |request| request.first_block);
        // The library leaves room for its largest request in every place.
        let largest = requests.iter().map(|request| request.blocks).max();
        let limit = largest.map(|blocks| {
            self.max_requests
                .unwrap_or(self.pages.blocks.entries / u32::from(blocks))
        });
        look.full = limit.is_some_and(|limit| requests.len() >= limit as usize);
    }
}

impl SendRing for UserRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let state = QpState::from_raw(memory.field(self.qp.address, self.reader.fields.state)?);
        // Read before the head, so that whatever is posted later completes after it.
        let taken = self.cq.taken(memory)?;
        let (head, last) = (self.head(memory)?, self.last);
        // A QP that was connected through DEVX keeps INIT as its state here, and sends all the same.
        let is_unstarted = state == Some(QpState::Reset)
            || (head == 0 && matches!(state, Some(QpState::Init | QpState::Rtr)));
        let mut look = Look {
            state,
            head,
            tail: head,
            outstanding: Some(Outstanding::default()),
            full: false,
            checked: taken,
            is_in_doubt: !is_unstarted && last.is_some_and(|last| last.is_in_doubt),
        };
        let mut got_on = false;
        match last.filter(|last| (last.head, last.state) == (head, state) && !last.is_owed()) {
            _ if is_unstarted => (look.head, look.tail) = (0, 0),
            Some(last) if is_after(taken, last.checked) => {
                look = Look {
                    checked: taken,
                    ..last
                }
            }
            Some(last) => look = last,
            None => got_on = self.search(memory, &mut look)?,
        }
        let stands = !got_on && last.is_some_and(|last| last.head == look.head);
        self.check_pages(memory, stands && (look.is_owed() || look.full))?;
        self.last = Some(look);
        self.progress = self.progress.wrapping_add(got_on.into());
        let ring = Ring {
            head: look.head.into(),
            tail: look.tail.into(),
            capacity: self.pages.blocks.entries,
            unit: RingUnit::Wqebb,
            outstanding: look.head.wrapping_sub(look.tail).into(),
            full: look.full,
            hides_laps: false,
        };
        let is_blind = look.is_in_doubt && !(got_on || look.is_owed() || look.full);
        Ok(RingReading {
            qp_state: state,
            restarted: is_unstarted && last.is_some_and(|last| last.head != 0),
            progress: Some(self.progress),
            doubt: is_blind.then_some(OVERWRITTEN),
            ..RingReading::new(ring)
        })
    }

    fn inspect(&mut self, _: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        Ok(self.last.and_then(|look| look.outstanding))
    }
}
