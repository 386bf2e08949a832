//! Picks the runs that a report replays.

use qptrace_detect::fleet::{History, Listed};
use qptrace_trace::runs::Run;

use super::Report;
use super::output::Format;

/// Larger traces, in bytes, take seconds to replay. They follow the list only if the user asks.
const LARGEST_UNASKED_REPLAY: u64 = 2 << 20;

/// A run to replay.
pub struct ChosenRun {
    pub run: Run,
    /// The run's position among the inputs, and so in [`Report::evidence`] and in a [`History`].
    pub position: usize,
}

impl ChosenRun {
    fn is_in(&self, incident: &Listed) -> bool {
        incident.runs().any(|position| position == self.position)
    }
}

impl Report<'_> {
    /// Returns the runs to replay, each cut down to the selection.
    pub(super) fn choose_runs(&self, runs: Vec<Run>, history: Option<&History>) -> Vec<ChosenRun> {
        let mut chosen: Vec<_> = runs
            .into_iter()
            .enumerate()
            .map(|(position, run)| ChosenRun { run, position })
            .collect();
        if let Some(history) = history {
            self.narrow_by_history(&mut chosen, history);
        }
        let select = |ChosenRun { run, position }| {
            let run = run.select(&self.question.selection)?;
            Some(ChosenRun { run, position })
        };
        chosen.into_iter().filter_map(select).collect()
    }

    fn narrow_by_history(&self, runs: &mut Vec<ChosenRun>, history: &History) {
        let selects_all = self.question.selection.is_all();
        if self.args.list && selects_all {
            runs.clear();
        } else if self.args.choice.incident.is_some() {
            // All runs of a fleet stay, since the other nodes show who was well.
            if let Some(incident) = history.incidents.first()
                && history.hosts().len() == 1
            {
                runs.retain(|run| run.is_in(incident));
            }
        } else if self.format == Format::Text && selects_all && !self.args.results.all {
            keep_gravest_or_latest(runs, history);
            if size_on_disk(runs) > LARGEST_UNASKED_REPLAY {
                runs.clear();
            }
        }
    }
}

/// Keeps the runs of the gravest incident or, if there was no incident, the latest run.
fn keep_gravest_or_latest(runs: &mut Vec<ChosenRun>, history: &History) {
    let latest = runs.len().saturating_sub(1);
    match history.gravest() {
        Some(incident) => runs.retain(|run| run.is_in(incident)),
        None => runs.retain(|run| run.position == latest),
    }
}

fn size_on_disk(runs: &[ChosenRun]) -> u64 {
    runs.iter()
        .flat_map(|chosen| &chosen.run.pieces)
        .filter_map(|piece| piece.path.metadata().ok())
        .map(|file| file.len())
        .sum()
}
