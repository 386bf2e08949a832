//! Compares the ranks of a job that timed out in a collective: who disagrees, is behind or is missing.

use std::collections::BTreeMap;

use super::explanation::{Confidence, Step};
use super::names::ranks_named;
use super::reading::{Concern, JobRole, Reading};
use super::timing::{Link, link};
use crate::events::{DEFAULT_GROUP, Ranks, Timeout};
use crate::terms::{Fact, Kind};

/// Operations between two ranks, which are counted apart from the collectives and need not match.
const POINT_TO_POINT: [&str; 3] = ["SEND", "RECV", "COALESCED"];
/// Collectives to which every rank must give the same number of elements.
const EQUAL_SIZED: [&str; 7] = [
    "ALLREDUCE",
    "BROADCAST",
    "REDUCE",
    "ALLGATHER",
    "_ALLGATHER_BASE",
    "REDUCE_SCATTER",
    "_REDUCE_SCATTER_BASE",
];
const SHOWN_CALLS: usize = 3;

struct Finding {
    /// What is added to the headline.
    sentence: String,
    note: &'static str,
    step: &'static str,
    clears_network: bool,
}

/// Adds what the ranks' timeouts show, taken together, to the first of those timeouts.
pub fn compare_ranks(readings: &mut [&mut Reading], ranks: &Ranks) {
    let timeouts = (0..readings.len()).filter(|index| {
        readings[*index].facts.has(Fact::SeqNum) && readings[*index].job_role != JobRole::Effect
    });
    let position = |index: &usize| {
        let first = &readings[*index].event.first;
        (first.input, first.line)
    };
    let Some(lead) = timeouts.min_by_key(position) else {
        return;
    };
    readings[lead].job_role = JobRole::Origin;
    let Some(finding) = Group::of(readings[lead], ranks).and_then(|group| group.finding()) else {
        return;
    };
    let shows_rdma_trouble = readings
        .iter()
        .any(|reading| reading.concern == Concern::Rdma);
    if finding.clears_network && !shows_rdma_trouble {
        for index in 0..readings.len() {
            let other = &*readings[index];
            let is_same_timeout =
                other.facts.has(Fact::SeqNum) || link(readings[lead], other) == Link::Close;
            if index != lead && other.kind == Kind::JobCommError && is_same_timeout {
                readings[index]
                    .make_effect("This follows from what the ranks did in one collective.");
            }
        }
        readings[lead].rule_out_rdma(Confidence::Likely);
        readings[lead].notes.clear();
        readings[lead].steps.clear();
    }
    let lead = &mut *readings[lead];
    lead.headline += &format!(". {}", finding.sentence);
    lead.notes.insert(0, finding.note.to_owned());
    lead.steps.insert(0, Step::read_only(finding.step));
}

/// The ranks that timed out in one process group. Other groups count their collectives apart.
struct Group<'a> {
    number: i64,
    ranks: &'a Ranks,
    timeouts: Vec<(i64, &'a Timeout)>,
    /// The earliest collective in which any of them timed out.
    stuck_at: i64,
}

impl<'a> Group<'a> {
    fn of(lead: &Reading, ranks: &'a Ranks) -> Option<Self> {
        if ranks.are_ambiguous {
            return None;
        }
        let sequence = lead.facts.number(Fact::SeqNum)?;
        let first = ranks
            .timeouts
            .values()
            .find(|timeout| timeout.sequence == sequence)?;
        let number = first.group?;
        let is_collective = |timeout: &Timeout| {
            let operation = timeout.operation.as_deref();
            operation.is_some_and(|operation| !POINT_TO_POINT.contains(&operation))
        };
        let timeouts: Vec<_> = ranks
            .timeouts
            .iter()
            .filter(|(_, timeout)| timeout.group == Some(number) && is_collective(timeout))
            .map(|(rank, timeout)| (*rank, timeout))
            .collect();
        let stuck_at = timeouts.iter().map(|(_, timeout)| timeout.sequence).min()?;
        Some(Self {
            number,
            ranks,
            timeouts,
            stuck_at,
        })
    }

    fn finding(&self) -> Option<Finding> {
        self.disagreement()
            .or_else(|| self.never_entered())
            .or_else(|| self.behind())
            .or_else(|| self.missing())
    }

    fn stuck(&self) -> impl Iterator<Item = &(i64, &'a Timeout)> {
        self.timeouts
            .iter()
            .filter(|(_, timeout)| timeout.sequence == self.stuck_at)
    }

    fn disagreement(&self) -> Option<Finding> {
        // A line that is cut short has no size, and then no sizes are compared.
        let has_all_sizes = self.stuck().all(|(_, timeout)| timeout.elements.is_some());
        let mut ranks_by_call = BTreeMap::<String, Vec<i64>>::new();
        for (rank, timeout) in self.stuck() {
            let mut call = timeout.operation.clone()?;
            if has_all_sizes && EQUAL_SIZED.contains(&call.as_str()) {
                call += &format!(" of size {}", timeout.elements?);
            }
            ranks_by_call.entry(call).or_default().push(*rank);
        }
        if ranks_by_call.len() < 2 {
            return None;
        }
        let mut calls = Vec::from_iter(ranks_by_call);
        calls.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let calls: Vec<_> = calls
            .iter()
            .take(SHOWN_CALLS)
            .map(|(call, ranks)| format!("{} called {call}", ranks_named(ranks)))
            .collect();
        Some(Finding {
            sentence: format!("The ranks disagree: {}", calls.join("; ")),
            note: "All ranks must make the same call with the same size. These took different paths through the program, so the network is not the cause.",
            step: "To stop at the first call that differs, run the job again with: TORCH_DISTRIBUTED_DEBUG=DETAIL",
            clears_network: true,
        })
    }

    /// Finds the ranks that say that they had nothing under way, and had not reached the collective.
    fn never_entered(&self) -> Option<Finding> {
        let mut idle = Vec::new();
        for ((group, rank), progress) in &self.ranks.progress {
            if *group == self.number
                && progress.last_enqueued < self.stuck_at
                && progress.last_enqueued == progress.last_completed
                && !self.ranks.timeouts.contains_key(rank)
            {
                idle.push(*rank);
            }
        }
        if idle.is_empty() {
            return None;
        }
        Some(Finding {
            sentence: format!(
                "The others waited for {}, which never entered it",
                ranks_named(&idle)
            ),
            note: "A rank that has not entered a collective is busy or stuck elsewhere, as in loading data or saving a checkpoint.",
            step: "While the job hangs, see where that rank is: py-spy dump --pid PID",
            // Before its first collective, a rank may be stuck in connecting to the others.
            clears_network: self.stuck_at > 1,
        })
    }

    fn behind(&self) -> Option<Finding> {
        let furthest = self
            .timeouts
            .iter()
            .map(|(_, timeout)| timeout.sequence)
            .max()?;
        if furthest == self.stuck_at {
            return None;
        }
        let behind: Vec<_> = self.stuck().map(|(rank, _)| *rank).collect();
        Some(Finding {
            sentence: format!(
                "Furthest behind: {}, in collective {}, while others had reached {furthest}",
                ranks_named(&behind),
                self.stuck_at
            ),
            note: "The ranks that are ahead only wait for those behind. A lost message does this, and so does a rank that skipped a call.",
            step: "Read what the ranks that are behind did last, such as saving a checkpoint. On their hosts, see what the kernel says: dmesg | qptrace explain",
            clears_network: false,
        })
    }

    /// Finds the ranks that report no timeout, if most ranks do report one.
    fn missing(&self) -> Option<Finding> {
        let timeouts = &self.ranks.timeouts;
        let highest = *timeouts.keys().next_back()?;
        let count = self.ranks.count.max(highest.saturating_add(1));
        if self.number != DEFAULT_GROUP || count > 2 * timeouts.len() as i64 {
            return None;
        }
        let silent: Vec<_> = (0..count)
            .filter(|rank| !timeouts.contains_key(rank))
            .collect();
        if silent.is_empty() {
            return None;
        }
        Some(Finding {
            sentence: format!("No timeout came from {}", ranks_named(&silent)),
            note: "A rank that reports no timeout had died or never entered the collective, unless its lines are missing from this log.",
            step: "Read the last lines of the ranks that report no timeout, and on their hosts run: dmesg | qptrace explain",
            clears_network: false,
        })
    }
}
