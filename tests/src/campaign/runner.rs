//! Plays trials in guests. The trials of one kernel and one shape take turns in a boot.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::events::Culprit;
use super::score::{Answer, Grade};
use super::trial::{Asking, Trial};
use crate::kdump::Doomed;
use crate::{Clock, Ending, Guest, Machine};

/// On the host's clock, so it must allow for a busy host.
const TIMEOUT: Duration = Duration::from_mins(15);
/// Undoes what a trial's event did, and waits until the links are back.
const BETWEEN_TRIALS: &str = "tidy_up; nap 5";

pub struct Played {
    pub trial: Trial,
    pub grade: Grade,
    /// The time from the event to the first finding, if qptrace was already running at the event.
    pub named_after: Option<Duration>,
    /// The trial's files: qptrace's answer, its trace and the kernel's log.
    pub dir: PathBuf,
}

impl Played {
    pub fn is_fault(&self) -> bool {
        self.trial.event.culprit != Culprit::Nobody
    }
}

/// Plays the trials with `jobs` guests at once, below `dir`. `report` is called as each trial ends,
/// with an error if the rig could not play that trial.
pub fn play_all(
    trials: Vec<Trial>,
    qptrace: &Path,
    dir: &Path,
    jobs: usize,
    report: impl Fn(&Trial, Result<Played>) + Sync,
) {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for trial in trials {
        by_node
            .entry((trial.kernel.to_string(), trial.shape))
            .or_default()
            .push(trial);
    }
    let batches = Mutex::new(by_node.into_values());
    let next_batch = || batches.lock().expect("no holder panics").next();
    thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                while let Some(mut batch) = next_batch() {
                    // The trials that spoil their boot come last, so that fewer boots are needed.
                    batch.sort_by_key(|trial| trial.event.spoils_boot);
                    let mut player = Player {
                        qptrace,
                        dir,
                        guest: None,
                    };
                    for trial in &batch {
                        report(trial, player.play(trial));
                    }
                }
            });
        }
    });
}

struct Player<'a> {
    qptrace: &'a Path,
    dir: &'a Path,
    /// The guest that the last trial left fit for another.
    guest: Option<Guest>,
}

impl Player<'_> {
    fn play(&mut self, trial: &Trial) -> Result<Played> {
        let (answer, dir) = match trial.asking {
            Asking::Dump => self.play_until_crash(trial)?,
            _ => self.play_live(trial)?,
        };
        let mut named_after = None;
        if matches!(trial.asking, Asking::Watch | Asking::Service) {
            let seconds = fs::read_to_string(dir.join("event.time"))?.trim().parse()?;
            let event = Timestamp::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds)?)?;
            named_after = answer.named_after(event);
        }
        Ok(Played {
            trial: trial.clone(),
            grade: answer.grade(trial.event.culprit, &trial.rail.device),
            named_after,
            dir,
        })
    }

    fn machine(&self, trial: &Trial) -> Machine {
        let mut machine = Machine::new(trial.kernel);
        machine.clock = Clock::Instructions;
        machine.programs.push(self.qptrace.to_owned());
        machine
    }

    fn boot_dir(&self, trial: &Trial) -> PathBuf {
        self.dir.join(format!("boot-for-{}", trial.number))
    }

    fn play_live(&mut self, trial: &Trial) -> Result<(Answer, PathBuf)> {
        let mut guest = match self.guest.take() {
            Some(mut guest) => {
                run(&mut guest, BETWEEN_TRIALS)?;
                guest
            }
            None => {
                let mut guest = self.machine(trial).boot(&self.boot_dir(trial))?;
                run(&mut guest, trial.shape.script())?;
                guest
            }
        };
        run(&mut guest, &trial.script())?;
        let dir = guest.out_dir();
        if !trial.event.spoils_boot {
            self.guest = Some(guest);
        }
        let printed = fs::read_to_string(dir.join("answer.out"))?;
        let status = fs::read_to_string(dir.join("answer.status"))?
            .trim()
            .parse()?;
        let answer =
            Answer::parse(&printed, status).with_context(|| format!("see {}", dir.display()))?;
        Ok((answer, dir))
    }

    fn play_until_crash(&self, trial: &Trial) -> Result<(Answer, PathBuf)> {
        let mut machine = self.machine(trial);
        machine.memory_gib = 1;
        let mut node = Doomed::boot(machine, "", &self.boot_dir(trial))?;
        node.run(trial.shape.script())?;
        node.crash(&trial.script())?;
        let dir = node.guest.disk_dir();
        let mut scan = Command::new(self.qptrace);
        let output = scan
            .args(["scan", "--json", "--vmcore", "vmcore"])
            .current_dir(&dir)
            .output()?;
        fs::write(dir.join("answer.out"), &output.stdout)?;
        fs::write(dir.join("answer.err"), &output.stderr)?;
        let status = output.status.code().context("a signal ended qptrace")?;
        let answer = Answer::parse(&String::from_utf8_lossy(&output.stdout), status.try_into()?);
        Ok((
            answer.with_context(|| format!("see {}", dir.display()))?,
            dir,
        ))
    }
}

fn run(guest: &mut Guest, script: &str) -> Result<()> {
    let mut output = Vec::new();
    let ending = guest.run(&format!("set -e\n{script}"), TIMEOUT, &mut output)?;
    ensure!(
        ending == Ending::Exited(0),
        "this script ended as {ending:?}:\n{script}\n{}",
        String::from_utf8_lossy(&output)
    );
    Ok(())
}
