//! The completion queues. Each is read once a pass, however many queues share it.

use super::ByAddress;
use super::by_queue::ByQueue;
use crate::rdma::ib_core::{IbCore, Polling, Qp};
use crate::rdma::{Completion, CompletionQueue, Driver, Notification};
use crate::target::prefetch::{self, Script, Scripted};
use crate::target::{KernelAddress, KernelMemory};
use crate::trace::{CqState, CqTotal, Failure, Qpn, QueueInfo, Side, WcStatus};

/// A failed QP's last entries are all errors, so this many show whether to look further back.
const GLANCE: u32 = 16;
/// A pass reads the whole past of at most this many new CQs, and glances at the rest.
const WHOLE_READS: usize = 4096;

/// The consumers with handlers of their own whose sources show that they empty a CQ before they
/// wait for its next event. BeeGFS does not, and nothing is assumed of any other.
fn polls_at_each_event(queue: &QueueInfo) -> bool {
    let owner = queue.owner.as_deref();
    queue.netdev.is_some() || matches!(owner, Some("ib_ipoib" | "ko2iblnd" | "rds_rdma" | "smc"))
}

/// A queue's send CQ and receive CQ.
pub type CqKeys = [Option<KernelAddress>; 2];

/// What the entries that were taken since the last pass say of one side of a queue.
#[derive(Clone, Copy, PartialEq)]
pub enum Latest {
    Succeeded,
    Failed(Failure),
}

#[derive(Default)]
pub struct Cqs {
    all: ByAddress<Cq>,
    /// Whether any shows completions in this pass.
    show_any: bool,
}

struct Cq {
    script: Script,
    reader: Box<dyn CompletionQueue>,
    polling: Polling,
    /// No probe sees what its process takes, and that may take nothing for long.
    is_users: bool,
    has_waiting_error: bool,
    users: u32,
    /// Those of them that came since it was last read.
    newcomers: u32,
    /// `None` if it could not be read in this pass.
    consumer_index: Option<u32>,
    stood_still: bool,
    waiting: u32,
    waiting_by_queue: Option<Box<ByQueue<[u32; 2]>>>,
    notification: Option<Box<Notification>>,
    looked_back_from: Option<u32>,
    /// The entries taken since the first look.
    total: u64,
    has_moved_ring: bool,
    /// One of its queues has failed, now or before. Until then a success is no news.
    has_had_failure: bool,
    latest: Option<Box<ByQueue<[Option<Latest>; 2]>>>,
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
        let cq = Cq {
            script: Script::default(),
            reader,
            polling,
            is_users: false,
            has_waiting_error: false,
            users: 1,
            newcomers: 1,
            consumer_index: None,
            stood_still: false,
            waiting: 0,
            waiting_by_queue: None,
            notification: None,
            looked_back_from: None,
            total: 0,
            has_moved_ring: false,
            has_had_failure: false,
            latest: None,
        };
        self.all.insert(key, cq);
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
                    (cq.consumer_index, cq.looked_back_from, cq.total) = (None, None, 0);
                }
            }
        }
    }

    fn get(&mut self, key: Option<KernelAddress>) -> Option<&mut Cq> {
        self.all.find(&key?)
    }

    pub fn read_waiting(&mut self, memory: &dyn KernelMemory) {
        let cqs = self.all.values_mut();
        prefetch::for_each(memory, cqs, |memory, cq| cq.read_waiting(memory));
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
        let (mut whole_reads, mut has_latest) = (WHOLE_READS, false);
        self.show_any = false;
        let cqs = self.all.values_mut().filter_map(|cq| {
            cq.latest = None;
            self.show_any |= cq.waiting > 0;
            cq.may_have_moved().then_some(cq)
        });
        prefetch::revisit(memory, cqs, |memory, cq| {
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

impl Scripted for Cq {
    fn script(&mut self) -> &mut Script {
        &mut self.script
    }

    fn rests(&self) -> bool {
        let is_empty = self.consumer_index.is_some() && self.waiting == 0;
        is_empty && self.stood_still && self.newcomers == 0 && self.notification.is_none()
    }
}

impl Cq {
    fn read_waiting(&mut self, memory: &dyn KernelMemory) {
        let index = self.reader.consumer_index(memory).ok();
        let waiting = index.and_then(|index| self.reader.waiting(memory, index).ok());
        let index = index.filter(|_| waiting.is_some());
        self.stood_still = index == self.consumer_index || self.consumer_index.is_none();
        (self.consumer_index, self.notification, self.waiting) = (index, None, 0);
        self.newcomers = 0;
        self.waiting_by_queue = None;
        self.has_waiting_error = waiting.iter().flatten().any(|entry| entry.error.is_some());
        for completion in waiting.into_iter().flatten() {
            self.waiting += 1;
            self.waiting_by_queue
                .get_or_insert_default()
                .entry(completion.qpn)[completion.side as usize] += 1;
        }
    }

    fn may_have_moved(&self) -> bool {
        self.has_moved_ring
            || self.has_waiting_error
            || self.consumer_index != self.looked_back_from
    }

    fn read_taken(&mut self, memory: &dyn KernelMemory, whole_reads: &mut usize) {
        let has_moved_ring = std::mem::take(&mut self.has_moved_ring);
        // Read in any case, as the script begins with it.
        let now = self.reader.consumer_index(memory).ok();
        let Some(index) = (if has_moved_ring {
            now
        } else {
            self.consumer_index
        }) else {
            return;
        };
        if Some(index) != self.looked_back_from {
            self.look_back(memory, index, whole_reads);
        }
        if self.is_users && (has_moved_ring || self.has_waiting_error) {
            let waiting = self.reader.waiting(memory, index).unwrap_or_default();
            self.note(waiting.into_iter().filter(|entry| entry.error.is_some()));
        }
    }

    fn look_back(&mut self, memory: &dyn KernelMemory, index: u32, whole_reads: &mut usize) {
        let previous = self.looked_back_from.replace(index);
        let unseen = previous.map_or(u32::MAX, |previous| index.wrapping_sub(previous));
        // Two reads of an index may come in either order.
        let moved = previous.map_or(0, |_| unseen.cast_signed());
        self.total = self.total.saturating_add_signed(moved.into());
        let taken = |count| self.reader.taken(memory, index, count).unwrap_or_default();
        let mut completions = taken(unseen.min(GLANCE));
        let is_new = previous.is_none() && *whole_reads > 0;
        if unseen > GLANCE && (is_new || completions.iter().any(|entry| entry.error.is_some())) {
            *whole_reads = whole_reads.saturating_sub(1);
            completions = taken(unseen);
        }
        self.note(completions.into_iter());
    }

    fn note(&mut self, completions: impl Iterator<Item = Completion>) {
        for completion in completions {
            self.has_had_failure |= completion.error.is_some();
            if !self.has_had_failure {
                continue;
            }
            let all = self.latest.get_or_insert_default();
            let latest = &mut all.entry(completion.qpn)[completion.side as usize];
            *latest = Some(follow(*latest, &completion));
        }
    }
}

/// The cause of a failure outlasts the flushes behind it, and only a success ends it.
fn follow(before: Option<Latest>, completion: &Completion) -> Latest {
    match (before, completion.error) {
        (_, None) => Latest::Succeeded,
        (Some(Latest::Failed(cause)), _) if cause.status != WcStatus::FLUSHED => {
            Latest::Failed(cause)
        }
        (_, Some((status, vendor_syndrome))) => Latest::Failed(Failure {
            status,
            vendor_syndrome,
            side: (!completion.side_is_a_guess).then_some(completion.side),
        }),
    }
}
