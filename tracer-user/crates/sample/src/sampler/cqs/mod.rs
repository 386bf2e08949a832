//! The completion queues. Each is read once a pass, however many queues share it.

mod by_queue;
mod cq;
mod glances;
#[cfg(test)]
mod tests;

use qptrace_target::{KernelAddress, KernelMemory, prefetch};
use qptrace_trace::{CqState, CqTotal, Qpn, QueueInfo, Side};

use self::cq::Cq;
pub use self::cq::Latest;
use self::glances::Glances;
use super::ByAddress;
use crate::consumers::polls_at_each_event;
use crate::rdma::ib_core::{IbCore, Polling, Qp};
use crate::rdma::{CompletionQueue, Driver};

/// The glances at so many CQs are taken together, soon after their indexes were read.
const NEIGHBOURS: usize = 512;
/// A pass reads the whole past of at most this many new CQs, and glances at the rest.
const WHOLE_READS: usize = 4096;

/// A queue's send CQ and receive CQ.
pub type CqKeys = [Option<KernelAddress>; 2];

#[derive(Default)]
pub struct Cqs {
    all: ByAddress<Cq>,
    /// Whether any shows completions in this pass.
    show_any: bool,
}

impl Cqs {
    /// The newest reader wins: the address may have been another CQ's a moment ago.
    pub fn join(
        &mut self,
        key: KernelAddress,
        reader: Box<dyn CompletionQueue>,
        polling: Polling,
    ) -> KernelAddress {
        if let Some(cq) = self.all.get_mut(&key) {
            (cq.reader, cq.polling, cq.is_users) = (reader, polling, false);
            (cq.users, cq.newcomers) = (cq.users + 1, cq.newcomers + 1);
            return key;
        }
        self.all.insert(key, Cq::new(reader, polling));
        key
    }

    /// A process's, that the RDMA core does not know of.
    pub fn join_users(
        &mut self,
        key: KernelAddress,
        reader: Box<dyn CompletionQueue>,
    ) -> KernelAddress {
        self.join(key, reader, Polling::Direct);
        if let Some(cq) = self.get(Some(key)) {
            cq.is_users = true;
        }
        key
    }

    /// Both of a QP's.
    pub fn join_verbs(
        &mut self,
        memory: &dyn KernelMemory,
        core: &IbCore,
        driver: &dyn Driver,
        qp: &Qp,
    ) -> CqKeys {
        [qp.send_cq, qp.recv_cq].map(|cq| self.join_one(memory, core, driver, cq.non_null()?, qp))
    }

    fn join_one(
        &mut self,
        memory: &dyn KernelMemory,
        core: &IbCore,
        driver: &dyn Driver,
        cq: KernelAddress,
        qp: &Qp,
    ) -> Option<KernelAddress> {
        let polling = core.polling(memory, cq, qp).ok()?;
        self.join(cq, driver.open_cq(memory, cq, qp).ok()??, polling);
        self.get(Some(cq))?.is_users = qp.user;
        Some(cq)
    }

    /// Whether the adapter knows one of a queue's CQs by `number`.
    pub fn has_number(&self, memory: &dyn KernelMemory, keys: &CqKeys, number: u32) -> bool {
        let cqs = keys.iter().flatten().filter_map(|key| self.all.get(key));
        let mut notifications = cqs.filter_map(|cq| cq.reader.notification(memory).ok());
        notifications.any(|notification| notification.cqn == Some(number))
    }

    pub fn leave(&mut self, keys: &CqKeys) {
        for key in keys.iter().flatten() {
            if let Some(cq) = self.get(Some(*key)) {
                cq.users -= 1;
                if cq.users == 0 {
                    self.all.swap_remove(key);
                } else if cq.users == cq.newcomers {
                    // Their CQ has only the address in common with the one that was read.
                    cq.forget_past();
                }
            }
        }
    }

    fn get(&mut self, key: Option<KernelAddress>) -> Option<&mut Cq> {
        self.all.find(&key?)
    }

    pub fn read_waiting(&mut self, memory: &dyn KernelMemory) {
        let mut glances = Glances::default();
        for first in (0..self.all.len()).step_by(NEIGHBOURS) {
            let end = self.all.len().min(first + NEIGHBOURS);
            let cqs = &mut self.all.as_mut_slice()[first..end];
            prefetch::for_each(memory, cqs.values_mut(), |memory, cq| {
                cq.visit(memory, &mut glances)
            });
            let mut asking = cqs.values_mut().filter(|cq| cq.is_glanced_at);
            glances.take(memory, |is_plain| {
                if let Some(cq) = asking.next() {
                    cq.end_glance(memory, is_plain);
                }
            });
        }
    }

    pub fn note_failure(&mut self, keys: &CqKeys) {
        for key in keys {
            if let Some(cq) = self.get(*key) {
                cq.has_had_failure = true;
            }
        }
    }

    /// A ring moved, perhaps after its CQ was read.
    pub fn note_moved_ring(&mut self, key: Option<KernelAddress>) {
        if let Some(cq) = self.get(key) {
            cq.has_moved_ring = true;
        }
    }

    pub fn read_taken(&mut self, memory: &dyn KernelMemory) {
        let glanced_at = self
            .all
            .values_mut()
            .filter(|cq| cq.awaits_only_its_index());
        prefetch::revisit(memory, glanced_at, 1, |memory, cq| {
            cq.read_index_again(memory)
        });
        let (mut whole_reads, mut has_latest) = (WHOLE_READS, false);
        self.show_any = false;
        let cqs = self.all.values_mut().filter_map(|cq| {
            cq.latest = None;
            self.show_any |= cq.waiting > 0;
            cq.may_have_moved().then_some(cq)
        });
        prefetch::revisit(memory, cqs, usize::MAX, |memory, cq| {
            cq.read_taken(memory, &mut whole_reads);
            has_latest |= cq.latest.is_some();
        });
        self.show_any |= has_latest;
    }

    /// Whether this pass found in one of them a completion that may be news, for any queue.
    pub fn show_completions(&mut self, keys: &CqKeys) -> bool {
        self.show_any
            && keys.iter().any(|key| {
                self.get(*key)
                    .is_some_and(|cq| cq.waiting > 0 || cq.latest.is_some())
            })
    }

    pub fn total(
        &mut self,
        memory: &dyn KernelMemory,
        key: Option<KernelAddress>,
    ) -> Option<CqTotal> {
        let cq = self.get(key)?;
        let cqn = cq.reader.notification(memory).ok()?.cqn?;
        Some(CqTotal {
            cqn,
            completed: cq.total,
        })
    }

    pub fn latest(
        &mut self,
        key: Option<KernelAddress>,
        qpn: Option<Qpn>,
        side: Side,
    ) -> Option<Latest> {
        let cq = self.show_any.then(|| self.get(key))??;
        cq.latest.as_ref()?.get(qpn)?[side as usize]
    }

    /// The CQ as it bears on one side of a queue: `None` unless that side `is_due` a completion,
    /// or one for it lies unread.
    pub fn state(
        &mut self,
        memory: &dyn KernelMemory,
        key: Option<KernelAddress>,
        (queue, side): (&QueueInfo, Side),
        is_due: bool,
    ) -> Option<CqState> {
        let qpn = queue.lqpn;
        let cq = (is_due || self.show_any).then(|| self.get(key))??;
        let waiting_for_queue = cq
            .waiting_by_queue
            .as_ref()
            .and_then(|all| all.get(qpn))
            .map_or(0, |sides| sides[side as usize]);
        let consumer_index = cq
            .consumer_index
            .filter(|_| is_due || waiting_for_queue > 0)?;
        if cq.notification.is_none() && cq.stood_still {
            cq.notification = cq.reader.notification(memory).ok().map(Box::new);
        }
        let notification = cq.notification.as_deref().copied().unwrap_or_default();
        Some(CqState {
            cqn: notification.cqn,
            consumer_index,
            waiting: cq.waiting,
            waiting_for_queue,
            polled_directly: !cq.is_users
                && (cq.polling == Polling::Direct || notification.polled_directly),
            may_poll_late: !cq.is_users
                && cq.polling == Polling::ByOwnHandler
                && !polls_at_each_event(queue),
            armed: notification.armed,
            eq: notification.eq,
        })
    }
}
