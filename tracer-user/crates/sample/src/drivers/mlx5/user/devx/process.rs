//! One process's DEVX QPs, and the CQs and doorbell records that they may use.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use qptrace_target::{KernelAddress, KernelMemory, ReadError, ReadResult};
use rustc_hash::{FxHashMap, FxHashSet};

use super::buffers;
use super::objects::{Kind, Node, Object, ObjectList};
use super::ring::DevxQp;
use crate::drivers::mlx5::user::Reader;
use crate::drivers::mlx5::user::overrun_cq::OverrunCq;
use crate::rdma::UntrackedQp;

/// A ring is registered just before its QP or CQ is made. Other threads' buffers may come between,
/// so this many are tried.
const NEIGHBOURS: usize = 8;
/// With more new objects than this, the whole list is walked again.
const MOST_NEW: usize = 4096;

/// One of the process's CQs.
#[derive(Clone)]
pub struct KnownCq {
    pub object: Object,
    pub reader: Rc<OverrunCq>,
}

/// What the readers of one process's QPs share.
pub struct Shared {
    pub list: ObjectList,
    pub reader: Option<Rc<Reader>>,
    pub cqs: RefCell<Vec<KnownCq>>,
    /// No CQ of the process is missing from `cqs`.
    pub has_all_cqs: Cell<bool>,
    /// The send counters in each of the process's buffers. Most buffers have none.
    pub send_counters: RefCell<FxHashMap<Object, Vec<KernelAddress>>>,
    /// The list must be walked again, because a QP has gone or the last walk was disturbed.
    pub is_stale: Cell<bool>,
}

pub struct Process {
    shared: Rc<Shared>,
    qps: Vec<Rc<DevxQp>>,
    /// The head of the list of objects, if the last walk came round.
    head: Option<KernelAddress>,
    /// The list's entries that have been looked at.
    known: FxHashSet<Node>,
}

impl Process {
    pub(super) fn new(list: ObjectList, reader: Option<Rc<Reader>>) -> Self {
        let shared = Shared {
            list,
            reader,
            cqs: RefCell::default(),
            has_all_cqs: Cell::new(false),
            send_counters: RefCell::default(),
            is_stale: Cell::new(true),
        };
        Self {
            shared: Rc::new(shared),
            qps: Vec::new(),
            head: None,
            known: FxHashSet::default(),
        }
    }

    /// `owner` is the table entry of one of the process's protection domains.
    pub fn qps(&self, owner: KernelAddress) -> impl Iterator<Item = UntrackedQp> {
        self.qps.iter().map(move |qp| UntrackedQp {
            address: qp.object.address,
            number: qp.number,
            owner,
            rings: qp.clone(),
        })
    }

    /// Brings the list of QPs up to date. `start` is any of the process's objects. Unless something
    /// is new, this takes two reads.
    pub fn follow(&mut self, memory: &dyn KernelMemory, start: KernelAddress, is_thorough: bool) {
        let must_walk =
            is_thorough || self.shared.is_stale.get() || self.look_for_news(memory).unwrap_or(true);
        if must_walk {
            self.walk(memory, start);
        }
    }

    /// Returns whether any new object matters. New objects are at the front of the list. Most are
    /// memory regions, which are only noted as known.
    fn look_for_news(&mut self, memory: &dyn KernelMemory) -> ReadResult<bool> {
        let Some(head) = self.head else {
            return Ok(false);
        };
        let list = &self.shared.list;
        let (head, _) = list.node(memory, head)?;
        let mut next = head.older;
        for _ in 0..MOST_NEW {
            let (node, is_object) = list.node(memory, next)?;
            if !is_object {
                return Ok(true);
            }
            let is_new = self.known.insert(node);
            if !is_new {
                return Ok(false);
            }
            if list.object(memory, &node).kind != Kind::Other {
                return Ok(true);
            }
            next = node.older;
        }
        Ok(true)
    }

    fn walk(&mut self, memory: &dyn KernelMemory, start: KernelAddress) {
        let shared = &self.shared;
        let walk = shared.list.walk(memory, start);
        let objects = walk
            .nodes
            .iter()
            .map(|node| shared.list.object(memory, node));
        let objects: Vec<_> = objects
            .filter(|object| object.kind != Kind::Other)
            .collect();
        self.head = walk.head;
        self.known = walk.nodes.into_iter().collect();
        shared
            .is_stale
            .set(walk.head.is_none() && !walk.is_too_long);

        self.qps
            .retain(|qp| !qp.is_gone.get() && shared.list.has(memory, &qp.object));
        let is_qp = |object: &Object| matches!(object.kind, Kind::Qp(_) | Kind::DcTarget(_));
        if self.qps.is_empty() && !objects.iter().any(is_qp) {
            return;
        }
        shared.find_send_counters(memory, &objects);
        let has_read_all = shared.find_cqs(memory, &objects);
        shared.has_all_cqs.set(has_read_all && walk.head.is_some());
        self.add_new_qps(&objects);
    }

    /// `objects` has the newest first, and the QPs are added oldest first.
    fn add_new_qps(&mut self, objects: &[Object]) {
        let listed: FxHashSet<_> = self.qps.iter().map(|qp| qp.object).collect();
        for (position, object) in objects.iter().enumerate().rev() {
            if let Kind::Qp(number) | Kind::DcTarget(number) = object.kind
                && !listed.contains(object)
            {
                let buffers = self.shared.possible_rings(&objects[position..]);
                let qp = DevxQp::new(self.shared.clone(), *object, number, buffers);
                self.qps.push(Rc::new(qp));
            }
        }
    }
}

impl Shared {
    /// The first few of `objects` that are buffers, and no pools of doorbell records.
    fn possible_rings(&self, objects: &[Object]) -> Vec<Object> {
        let counters = self.send_counters.borrow();
        let may_be_ring = |object: &&Object| counters.get(object).is_some_and(Vec::is_empty);
        let buffers = objects.iter().filter(may_be_ring).take(NEIGHBOURS);
        buffers.copied().collect()
    }

    /// A pool's records are written after it is registered, so a buffer with none is read again.
    fn find_send_counters(&self, memory: &dyn KernelMemory, objects: &[Object]) {
        let Some(reader) = &self.reader else { return };
        let mut before = self.send_counters.take();
        let mut now = self.send_counters.borrow_mut();
        for buffer in objects {
            if !matches!(buffer.kind, Kind::Buffer { .. }) {
                continue;
            }
            let counters = match before.remove(buffer) {
                Some(known) if !known.is_empty() => known,
                _ => buffers::send_counters(memory, reader, buffer).unwrap_or_default(),
            };
            now.insert(*buffer, counters);
        }
    }

    /// Lists the process's CQs, and keeps the readers of those that are known. Returns whether each
    /// CQ could be read.
    fn find_cqs(&self, memory: &dyn KernelMemory, objects: &[Object]) -> bool {
        let Some(reader) = &self.reader else {
            return false;
        };
        let before = self.cqs.take();
        let mut has_read_all = true;
        for (position, object) in objects.iter().enumerate() {
            let entries = match object.kind {
                Kind::Cq(_) => {
                    let rings = self.possible_rings(&objects[position..]);
                    let nearest = rings.first();
                    nearest.and_then(|buffer| buffers::completions(memory, reader, buffer).ok())
                }
                Kind::VerbsCq => match reader.cq_buffer(memory, object.address) {
                    Ok(buffer) => Some(buffer.entries),
                    // Counters and work queues begin as a CQ does.
                    Err(ReadError::Implausible(_)) => continue,
                    Err(_) => None,
                },
                _ => continue,
            };
            let Some(entries) = entries else {
                has_read_all = false;
                continue;
            };
            let known = before
                .iter()
                .find(|cq| cq.object == *object && cq.reader.entries == entries);
            let cq = known.cloned().unwrap_or_else(|| KnownCq {
                object: *object,
                reader: Rc::new(OverrunCq::new(entries)),
            });
            self.cqs.borrow_mut().push(cq);
        }
        has_read_all
    }

    /// The send counter that reads `head`, if any does. `likely` is tried first.
    pub fn counter_at(
        &self,
        memory: &dyn KernelMemory,
        head: u16,
        likely: Option<KernelAddress>,
    ) -> Option<KernelAddress> {
        let pools = self.send_counters.borrow();
        let mut counters = likely.iter().chain(pools.values().flatten());
        let reads_head = |counter: &&KernelAddress| {
            memory
                .be32(**counter)
                .is_ok_and(|value| value as u16 == head)
        };
        counters.find(reads_head).copied()
    }
}
