//! Gathers what is known of each run. The report's account and its exit status come from this
//! evidence.

use anyhow::{Context, Result};
use qptrace_detect::fleet::{Account, Evidence, History, Question};

use super::chosen::ChosenRun;
use super::inputs::Inputs;
use super::{Report, survey};
use crate::cli::Status;
use crate::render::history::account;
use crate::session::replay::Player;

impl<'a> Report<'a> {
    /// Returns how far the evidence so far answers the user's question.
    pub(super) fn account(&self) -> Account {
        Account::of(&self.question, &self.evidence)
    }

    fn status_of(&self, account: &Account) -> Status {
        let results = &self.args.results;
        results.status_by(
            |scope| account.has_found(scope),
            |scope| account.covers(scope),
        )
    }

    pub(super) fn status(&self) -> Status {
        let others = self.other_statuses.iter().copied();
        Status::gravest(others.chain([self.status_of(&self.account())]))
    }

    /// Returns a player that neither warns nor redacts.
    fn silent_player(&self) -> Player<'a> {
        Player {
            redactor: None,
            warn: &|_| {},
            ..self.player
        }
    }

    /// Makes an entry of evidence for each run, and for each index that has no trace. With
    /// `needs_survey`, each run's entry gets a digest of the whole run.
    pub(super) fn gather_evidence(
        &mut self,
        inputs: &mut Inputs,
        needs_survey: bool,
    ) -> Result<()> {
        let hosts: Vec<_> = inputs.hosts().cloned().collect();
        let indexes = std::mem::take(&mut inputs.indexes);
        let mut player = self.silent_player();
        let mut digests = Vec::new();
        for (run, index) in inputs.found.runs.iter_mut().zip(indexes.of_runs) {
            if needs_survey {
                digests.push(survey::survey(run, index, &mut player)?);
            } else {
                digests.push(None);
            }
        }
        digests.extend(indexes.orphans.into_iter().map(Some));
        for (mut host, mut whole) in hosts.into_iter().zip(digests) {
            if let Some(redactor) = &mut self.player.redactor {
                host = redactor.host(&host);
            }
            if let Some(digest) = &mut whole {
                self.player.redact(digest);
            }
            self.evidence.push(Evidence {
                host,
                whole,
                replay: None,
            });
        }
        Ok(())
    }

    /// Returns the numbered incidents of all runs. The runs must have been surveyed.
    pub(super) fn history(&self) -> Result<History> {
        let digests: Option<_> = self.evidence.iter().map(|run| run.whole.clone()).collect();
        let digests =
            digests.context("a pipe has no list of incidents; save the trace in a file")?;
        Ok(History::new(digests))
    }

    /// Returns the account as it will stand once `runs` have been replayed. The list is written
    /// before the replays, and only a replay can show that all of a selection was seen.
    pub(super) fn foresee_account(&mut self, runs: &[ChosenRun]) -> Result<Account> {
        let account = self.account();
        if self.question.selection.is_all() || self.status_of(&account) == Status::Findings {
            return Ok(account);
        }
        let mut player = self.silent_player();
        for chosen in runs {
            let Some(run) = chosen.run.again() else {
                continue;
            };
            let mut digest = survey::digest_of_replay(run, &mut player)?;
            self.player.redact(&mut digest);
            self.evidence[chosen.position].replay = Some(digest);
        }
        Ok(self.account())
    }
}

/// Returns, in words, what is missing from the report and is told by no replay: the findings of the
/// runs that were not replayed, and the gaps in the account.
pub(super) fn gaps_outside_replays(question: &Question, evidence: &[Evidence]) -> Vec<String> {
    let mut reasons: Vec<_> = evidence
        .iter()
        .filter(|run| run.replay.is_none())
        .flat_map(|run| unshown_findings(question, run))
        .collect();
    let whole_account = Account::of(question, evidence);
    reasons.extend(account::gaps_outside_replays(&whole_account));
    reasons
}

/// Returns, in words, the findings of `run` that lie in the selection and that its replay lacks.
pub(super) fn unshown_findings(question: &Question, run: &Evidence) -> Vec<String> {
    run.unshown(&question.selection)
        .iter()
        .map(|finding| account::unshown(&run.host, finding))
        .collect()
}
