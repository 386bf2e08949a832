//! `qptrace report` lists, replays, cuts or exports saved traces.
//!
//! A report sorts its [`inputs`], gathers [`evidence`] about each run, picks the runs to replay in
//! [`chosen`], and then [`write`]s. The exit status comes from the evidence.

mod args;
mod choice;
mod chosen;
mod evidence;
mod indexes;
mod inputs;
mod memory;
mod output;
mod survey;
#[cfg(test)]
mod tests;
mod ticket;
mod write;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use qptrace_detect::fleet::{Evidence, Question, Unreadable};

pub use self::args::Args;
use self::inputs::Inputs;
use self::output::Format;
pub use self::ticket::Ticket;
use super::progress::Progress;
use super::{Status, say};
use crate::render::names::counted;
use crate::session::replay::Player;

pub fn run(args: Args) -> Result<Status> {
    memory::set_limit();
    report(&args, &say)
}

/// Makes the report. `say` takes the lines for standard error.
fn report(args: &Args, say: &dyn Fn(&str)) -> Result<Status> {
    let asked_at = Timestamp::now();
    let format = args.checked_format()?;
    let inputs = Inputs::find(&args.files, args.crash_log.clone())?;
    ensure!(
        format != Format::Trace || inputs.crash_log.is_none(),
        "a trace cannot hold the log of a crash; give that file beside it, or write a page with -o ticket.html"
    );
    let progress = Progress::of_files(inputs.paths_to_read());
    let mut report = Report {
        player: Player {
            redactor: args.redact.then(|| inputs.redactor()),
            track: &|file| Box::new(progress.around(file)),
            warn: &|warning| {
                progress.erase();
                say(&format!("warning: {warning}"));
            },
            asked_at,
        },
        input_paths: inputs.all_paths().map(Path::to_owned).collect(),
        crash_log: inputs.crash_log.clone(),
        args,
        say,
        format,
        progress: &progress,
        question: Question::default(),
        evidence: Vec::new(),
        other_statuses: Vec::new(),
    };
    let made = report.make(inputs);
    progress.erase();
    made?;
    Ok(report.status())
}

/// A report while it is being made.
struct Report<'a> {
    args: &'a Args,
    say: &'a dyn Fn(&str),
    format: Format,
    player: Player<'a>,
    progress: &'a Progress,
    input_paths: Vec<PathBuf>,
    crash_log: Option<PathBuf>,
    /// What the user asked about: which files, which time and which devices.
    question: Question,
    /// What is known of each run, and then of each index that has no trace.
    evidence: Vec<Evidence>,
    /// The statuses that bad input and a crash's log give. None of them is `Clean`.
    other_statuses: Vec<Status>,
}

impl Report<'_> {
    fn make(&mut self, mut inputs: Inputs) -> Result<()> {
        let args = self.args;
        self.tell_of_inputs(&inputs);
        let unreadable = self.warn_of_unreadable(&inputs);
        let leads_with_list = args.list
            || (inputs.is_history() && matches!(self.format, Format::Text | Format::Html));
        // Without a survey the replay shows all that is known, and the traces are read only once.
        let needs_survey =
            leads_with_list || !args.choice.is_all() || !inputs.found.indexes.is_empty();
        self.gather_evidence(&mut inputs, needs_survey)?;
        let runs = inputs.found.runs;

        let needs_history = leads_with_list || args.choice.incident.is_some();
        let mut history = needs_history.then(|| self.history()).transpose()?;
        let now = self.player.asked_at;
        self.question = Question {
            files: self.input_paths.len(),
            unreadable,
            ..args.choice.question(history.as_ref(), now)?
        };
        if let Some(history) = &mut history {
            if args.list {
                choice::check_devices(&self.question.selection, history, &runs)?;
            }
            history.narrow(args.choice.incident, &self.question.selection);
        }

        let runs = self.choose_runs(runs, history.as_ref());
        let list = if leads_with_list { history } else { None };
        if runs.is_empty() && list.is_none() {
            self.say("these traces hold nothing of that time; --list shows what they cover");
            self.warn_of_gaps_outside_replays();
            Ok(())
        } else if self.format == Format::Trace {
            self.write_traces(runs)
        } else {
            self.write_report(runs, list.as_ref())
        }
    }

    fn say(&self, message: &str) {
        (self.say)(message);
    }

    fn warn(&self, warning: &str) {
        (self.player.warn)(warning);
    }

    /// Tells the user of each decision about the files that may come as a surprise.
    fn tell_of_inputs(&mut self, inputs: &Inputs) {
        if inputs.is_crash_log_guessed
            && let Some(log) = &inputs.crash_log
        {
            let name = self.player.shown(log.display().to_string());
            self.say(&format!(
                "{name} is no trace; reading it as the kernel's log of the same boot"
            ));
        }
        if let Some(first) = inputs.found.strays.first() {
            let count = counted(inputs.found.strays.len(), "other file");
            let mut message = format!("passing over {count} beside the traces");
            if !self.args.redact {
                message += &format!(", such as {}", first.display());
            }
            self.say(&message);
        }
        if !self.args.redact {
            for (name, count) in &inputs.shared_names {
                self.say(&format!(
                    "{count} nodes are called {name}; here they are {name}#1 to {name}#{count}, in the order in which their traces begin"
                ));
            }
        }
    }

    /// Warns of each file that cannot be read, and returns those files.
    fn warn_of_unreadable(&mut self, inputs: &Inputs) -> Vec<Unreadable> {
        let found = &inputs.found;
        if !found.unreadable.is_empty() {
            self.other_statuses.push(Status::BadInput);
        }
        let mut unreadable = Vec::new();
        for (path, error) in found.unreadable.iter().chain(&found.doubtful) {
            let file = self.player.shown(path.display().to_string());
            let reason = format!("{error:#}");
            self.warn(&format!("cannot read {file}: {reason}"));
            unreadable.push(Unreadable { file, reason });
        }
        unreadable
    }

    fn warn_of_gaps_outside_replays(&self) {
        for reason in evidence::gaps_outside_replays(&self.question, &self.evidence) {
            self.warn(&reason);
        }
    }
}
