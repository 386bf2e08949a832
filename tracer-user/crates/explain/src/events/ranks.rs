//! What a job's output shows of each rank: its host, and how far its collectives had got.

use std::collections::BTreeMap;

use super::fold::Occurrence;
use crate::terms::{Fact, Facts, Mask};

const MAX_RANKS: usize = 16_384;
/// PyTorch's number for the process group that holds every rank.
pub const DEFAULT_GROUP: i64 = 0;

/// The collective in which a rank timed out.
pub struct Timeout {
    /// The collective's place among those of its process group.
    pub sequence: i64,
    pub operation: Option<String>,
    pub elements: Option<i64>,
    /// `None` for a subgroup that no line names.
    pub group: Option<i64>,
    input: usize,
}

/// How far a rank had got in one process group when the job timed out.
#[derive(Clone, Copy)]
pub struct Progress {
    pub last_enqueued: i64,
    pub last_completed: i64,
}

#[derive(Default)]
pub struct Ranks {
    /// How many ranks the job has, as far as NCCL's lines show.
    pub count: i64,
    /// The first timeout of each rank.
    pub timeouts: BTreeMap<i64, Timeout>,
    /// By process group and rank.
    pub progress: BTreeMap<(i64, i64), Progress>,
    /// One rank number stands for several processes, as in the output of several jobs.
    pub are_ambiguous: bool,
    /// For each rank, the index of a boot of its host.
    boots: BTreeMap<i64, usize>,
    /// The first task that srun reports as ended, and its boot. Under torchrun a task holds many ranks.
    first_ended_task: Option<(i64, usize)>,
}

impl Ranks {
    /// The index of a boot of the rank's host.
    pub fn boot_of(&self, rank: i64) -> Option<usize> {
        match (self.boots.get(&rank), self.first_ended_task) {
            (Some(boot), _) => Some(*boot),
            (None, Some((task, boot))) if task == rank => Some(boot),
            _ => None,
        }
    }

    /// Learns from a program's message that some rule knows.
    pub fn learn(&mut self, facts: &Facts, seen: &Occurrence, has_named_host: bool) {
        if has_named_host {
            self.learn_host(facts, seen);
        }
        let group_rank = facts.number(Fact::GroupRank);
        let Some(rank) = seen.rank.or(group_rank) else {
            return;
        };
        if facts.has(Fact::SeqNum) {
            let is_in_default_group = group_rank.is_none_or(|in_group| in_group == rank);
            self.learn_timeout(rank, is_in_default_group, facts, seen);
        }
        self.learn_progress(rank, facts);
    }

    fn learn_host(&mut self, facts: &Facts, seen: &Occurrence) {
        if let Some(task) = facts.number(Fact::SrunTask) {
            self.first_ended_task.get_or_insert((task, seen.boot));
        }
        let mut rank = seen.rank;
        // NCCL numbers the ranks of each communicator anew. Only the largest has the job's numbers.
        if let Some(size) = facts.number(Fact::GroupSize) {
            if size > self.count {
                self.count = size;
                self.boots.clear();
            }
            if size == self.count {
                rank = facts.number(Fact::GroupRank);
            }
        }
        if let Some(rank) = rank
            && self.boots.len() < MAX_RANKS
        {
            self.boots.entry(rank).or_insert(seen.boot);
        }
    }

    fn learn_timeout(
        &mut self,
        rank: i64,
        is_in_default_group: bool,
        facts: &Facts,
        seen: &Occurrence,
    ) {
        let Some(sequence) = facts.number(Fact::SeqNum) else {
            return;
        };
        let timeout = Timeout {
            sequence,
            operation: facts.text(Fact::Collective).map(str::to_owned),
            elements: facts.number(Fact::NumelIn),
            group: is_in_default_group.then_some(DEFAULT_GROUP),
            input: seen.input,
        };
        if let Some(known) = self.timeouts.get(&rank) {
            let has_other_size = known
                .elements
                .zip(timeout.elements)
                .is_some_and(|(one, other)| one != other);
            self.are_ambiguous |=
                known.input != timeout.input || known.sequence == sequence && has_other_size;
        } else if self.timeouts.len() < MAX_RANKS {
            self.timeouts.insert(rank, timeout);
        } else {
            self.are_ambiguous = true;
        }
    }

    fn learn_progress(&mut self, rank: i64, facts: &Facts) {
        let (Some(group), Some(last_enqueued), Some(last_completed)) = (
            facts.number(Fact::ProcessGroup),
            facts.number(Fact::LastEnqueued),
            facts.number(Fact::LastCompleted),
        ) else {
            return;
        };
        // The line of the timeout itself names no group. This line, which follows it, does.
        if let Some(timeout) = self.timeouts.get_mut(&rank)
            && facts.number(Fact::FailedSeqNum) == Some(timeout.sequence)
        {
            timeout.group = Some(group);
        }
        if self.progress.len() < MAX_RANKS {
            self.progress.entry((group, rank)).or_insert(Progress {
                last_enqueued,
                last_completed,
            });
        }
    }

    pub fn mask(&mut self, mask: Mask) {
        for timeout in self.timeouts.values_mut() {
            if let Some(operation) = &mut timeout.operation {
                *operation = mask(Fact::Collective.name(), operation);
            }
        }
    }
}
