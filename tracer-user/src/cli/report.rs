//! `qptrace report`: list, replay, cut or export saved traces.

mod choice;
mod inputs;
mod output;
mod ticket;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use self::choice::Choice;
use self::inputs::Inputs;
use self::output::{Format, Style, Vacancy};
pub use self::ticket::Ticket;
use super::progress::Progress;
use super::results::Results;
use super::{Blind, Quiet, Status, say, warn};
use crate::fleet::{Digest, Fleet, History, Unreadable};
use crate::render::history;
use crate::render::names::counted;
use crate::render::report::Silent;
use crate::render::view::Replayed;
use crate::session::replay::Player;
use crate::trace::reader::Extent;
use crate::trace::runs::{Run, Selection};

/// A larger run is told after the list only if that is asked for, as it takes seconds to replay.
const TOLD_UNASKED: u64 = 2 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Traces of one node or many, pieces of one, or directories that hold them; with one trace,
    /// also the log of its crash
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print only the dated list of incidents
    #[arg(long, conflicts_with_all = ["format", "crash_log"])]
    list: bool,
    /// What to write [default: what the name after -o ends in, or else text]
    #[arg(long, conflicts_with = "json")]
    format: Option<Format>,
    /// Write to this file, which only its owner can read; a name in .jsonl.zst cuts the selection out as a trace
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite that file if it exists, unless it is a trace or an input
    #[arg(long, requires = "output")]
    force: bool,
    /// Replace names and addresses with aliases, and keep of a log line only the values read from it
    #[arg(long)]
    redact: bool,
    /// The kernel's log of the crash that ended the trace, such as vmcore-dmesg.txt
    #[arg(long, value_name = "FILE")]
    crash_log: Option<PathBuf>,
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    results: Results,
}

impl Args {
    fn file(&self) -> Option<&Path> {
        (self.output.as_deref()).filter(|path| *path != Path::new("-"))
    }

    fn format(&self) -> Result<Format> {
        let format = match (self.format, self.file()) {
            _ if self.results.json => Format::Json,
            (Some(format), _) => format,
            (None, Some(path)) => Format::of_name(path)?.unwrap_or(Format::Text),
            (None, None) => Format::Text,
        };
        ensure!(
            !self.list || matches!(format, Format::Text | Format::Json),
            "--list writes text or --json, and the name after -o asks for something else"
        );
        ensure!(
            !(format == Format::Perfetto && self.file().is_none() && io::stdout().is_terminal()),
            "a Perfetto trace is binary; name a file for it, as in -o stall.pftrace"
        );
        Ok(format)
    }

    fn status(&self, run: &Replayed) -> Status {
        match self.results.status(&run.detector.summary()) {
            _ if run.has_crashed => Status::Findings,
            Status::Findings => Status::Findings,
            _ if run.is_crash_log_unread => Status::BadInput,
            status => status,
        }
    }
}

pub fn run(args: Args) -> Result<Status> {
    let format = args.format()?;
    let inputs = Inputs::sort(&args.files, args.crash_log.clone())?;
    ensure!(
        format != Format::Trace || inputs.crash_log.is_none(),
        "a trace cannot hold the log of a crash; give that file beside it, or write a page with -o ticket.html"
    );
    let progress = Progress::of_files(inputs.paths());
    let mut report = Report {
        player: Player {
            redactor: args.redact.then(|| inputs.redactor()),
            track: &|file| Box::new(progress.around(file)),
            warn: &|warning| {
                progress.erase();
                warn(warning);
            },
        },
        input_paths: inputs.all_paths().map(Path::to_owned).collect(),
        args: &args,
        format,
        progress: &progress,
        unreadable: Vec::new(),
        statuses: Vec::new(),
    };
    report.tell_of_inputs(&inputs);
    let made = report.make(inputs);
    progress.erase();
    made.map(|()| Status::gravest(report.statuses))
}

struct Report<'a> {
    args: &'a Args,
    format: Format,
    player: Player<'a>,
    progress: &'a Progress,
    input_paths: Vec<PathBuf>,
    unreadable: Vec<Unreadable>,
    statuses: Vec<Status>,
}

impl Report<'_> {
    fn tell_of_inputs(&mut self, inputs: &Inputs) {
        if let Some(log) = (inputs.crash_log.as_ref()).filter(|_| inputs.is_crash_log_guessed) {
            let name = self.player.shown(log.display().to_string());
            say(&format!(
                "{name} is no trace; reading it as the kernel's log of the same boot"
            ));
        }
        if let [first, ..] = &inputs.found.strays[..] {
            let count = counted(inputs.found.strays.len(), "other file");
            let example = (!self.args.redact).then(|| format!(", such as {}", first.display()));
            say(&format!(
                "passing over {count} beside the traces{}",
                example.unwrap_or_default()
            ));
        }
        for (path, error) in &inputs.found.unreadable {
            let file = self.player.shown(path.display().to_string());
            let reason = format!("{error:#}");
            warn(&format!("cannot read {file}: {reason}"));
            self.statuses.push(Status::BadInput);
            self.unreadable.push(Unreadable { file, reason });
        }
    }

    fn make(&mut self, inputs: Inputs) -> Result<()> {
        let (args, indexes) = (self.args, inputs.indexes());
        let leads_with_list = args.list
            || (inputs.is_history() && matches!(self.format, Format::Text | Format::Html));
        let mut runs = inputs.found.runs;
        let survey = || self.survey(&runs, &indexes);
        let mut history = (leads_with_list || args.choice.incident.is_some())
            .then(survey)
            .transpose()?;
        let selection = args.choice.selection(history.as_ref())?;
        if let Some(history) = &mut history {
            if args.list {
                choice::check_devices(&selection, history, &runs)?;
            }
            history.narrow(args.choice.incident, &selection);
        }
        for (run, index) in runs.iter_mut().zip(&indexes) {
            run.extent = index.as_ref().and_then(|index| extent(index, &selection));
        }
        let runs = self.choose(runs, &selection, history.as_ref());
        let mut history = history.filter(|_| leads_with_list);
        for digest in history.iter_mut().flat_map(|history| &mut history.runs) {
            self.player.redact(digest);
        }
        if runs.is_empty() && (history.is_none() || self.format == Format::Html) {
            let nothing =
                anyhow!("these traces hold nothing of that time; --list shows what they cover");
            return Err(Blind(nothing).into());
        }
        if self.format == Format::Trace {
            return self.cut(runs);
        }
        let mut out = self.output(args.file())?;
        let written = match &history {
            Some(history) if self.format != Format::Html => {
                self.list(&mut out, history, runs, &selection)
            }
            history => self.play(
                &mut out,
                runs,
                history.as_ref(),
                inputs.crash_log.as_deref(),
            ),
        };
        written
            .and_then(|()| Ok(out.flush()?))
            .context("cannot write the report")
    }

    /// A run with no index is replayed for its digest.
    fn survey(&self, runs: &[Run], indexes: &[Option<Digest>]) -> Result<History> {
        let mut player = Player {
            redactor: None,
            warn: &|_| {},
            ..self.player
        };
        let digests = runs.iter().zip(indexes).map(|(run, index)| {
            if let Some(index) = index {
                return Ok(index.clone());
            }
            let run = run
                .again()
                .context("a pipe has no list of incidents; save the trace in a file")?;
            Ok(player.play(&mut Silent, 0, run, None)?.digest)
        });
        Ok(History::new(digests.collect::<Result<_>>()?))
    }

    /// The runs to replay, cut down to the selection.
    fn choose(&self, runs: Vec<Run>, selection: &Selection, history: Option<&History>) -> Vec<Run> {
        let is_listed = self.format == Format::Text && history.is_some();
        let only: Option<Vec<_>> = match history {
            _ if self.args.list => Some(Vec::new()),
            // The other nodes of a fleet show who was well.
            Some(history) if self.args.choice.incident.is_some() => (history.incidents.first())
                .filter(|_| history.hosts().len() == 1)
                .map(|incident| incident.runs().collect()),
            Some(history) if is_listed && selection.is_all() && !self.args.results.all => {
                let gravest = history.gravest().map(|incident| incident.runs().collect());
                let told: Vec<_> = gravest.unwrap_or(vec![runs.len() - 1]);
                let pieces = told.iter().flat_map(|run| &runs[*run].pieces);
                let size: u64 = pieces
                    .flat_map(|piece| piece.path.metadata())
                    .map(|file| file.len())
                    .sum();
                Some(if size <= TOLD_UNASKED {
                    told
                } else {
                    Vec::new()
                })
            }
            _ => None,
        };
        let is_chosen =
            |(index, _): &(usize, Run)| only.as_ref().is_none_or(|only| only.contains(index));
        let chosen = runs.into_iter().enumerate().filter(is_chosen);
        chosen
            .filter_map(|(_, run)| run.select(selection))
            .collect()
    }

    fn vacancy(&self, path: &Path) -> Result<Vacancy> {
        let inputs = self.input_paths.iter().map(PathBuf::as_path);
        Vacancy::at(path, self.args.force, inputs)
    }

    fn output(&self, path: Option<&Path>) -> Result<BufWriter<Box<dyn Write>>> {
        let stdout = || Quiet(io::stdout().lock());
        Ok(BufWriter::new(match path {
            Some(path) => Box::new(Quiet(self.vacancy(path)?.create()?)),
            None if io::stdout().is_terminal() => Box::new(self.progress.around(stdout())),
            None => Box::new(stdout()),
        }))
    }

    fn list(
        &mut self,
        mut out: &mut dyn Write,
        history: &History,
        runs: Vec<Run>,
        selection: &Selection,
    ) -> Result<()> {
        // Where a selection is replayed, that tells more exactly what it holds.
        if selection.is_all() || runs.is_empty() {
            let (has_found, covers) = (
                |scope| history.has_found(scope),
                |scope| history.covers(scope),
            );
            (self.statuses).push(self.args.results.status_by(has_found, covers));
        }
        if self.format == Format::Json {
            return Ok(history::json(&mut out, history)?);
        }
        history::text(&mut out, history)?;
        let is_told = !runs.is_empty();
        if is_told {
            writeln!(out)?;
            out.flush()?;
            self.play(out, runs, Some(history), None)?;
        }
        if self.args.choice.incident.is_none() && !(is_told && history.incidents.is_empty()) {
            writeln!(out, "\n{}", history::hint(history))?;
        }
        Ok(())
    }

    fn play(
        &mut self,
        out: &mut dyn Write,
        runs: Vec<Run>,
        history: Option<&History>,
        crash_log: Option<&Path>,
    ) -> Result<()> {
        let is_fleet = history.is_none() && runs.len() + self.unreadable.len() > 1;
        let style = Style {
            format: self.format,
            path: self.args.file(),
            all_rows: self.args.results.all,
            is_fleet,
            is_redacted: self.args.redact,
            history,
        };
        let (mut view, mut nodes) = (style.view(out)?, Vec::new());
        for (index, run) in runs.into_iter().enumerate() {
            let replayed = self.player.play(view.as_mut(), index, run, crash_log)?;
            self.statuses.push(self.args.status(&replayed));
            nodes.push(replayed.node);
        }
        self.progress.erase();
        let fleet = is_fleet.then(|| Fleet::new(nodes, std::mem::take(&mut self.unreadable)));
        Ok(view.finish(fleet.as_ref())?)
    }

    /// A trace is of one run, so each gets a file.
    fn cut(&mut self, runs: Vec<Run>) -> Result<()> {
        ensure!(
            self.args.file().is_some() || runs.len() == 1,
            "standard output takes one run, and the selection has {}; give -o a file",
            runs.len()
        );
        let name = |number| self.args.file().map(|path| output::numbered(path, number));
        let paths: Vec<_> = (1..=runs.len()).map(name).collect();
        for path in paths.iter().flatten() {
            self.vacancy(path)?;
        }
        for (run, path) in runs.into_iter().zip(paths) {
            let mut out = self.output(path.as_deref())?;
            let written = self.play(&mut out, vec![run], None, None);
            (written.and_then(|()| Ok(out.flush()?))).context("cannot write the trace")?;
            path.inspect(|path| say(&format!("saved the trace as {}", path.display())));
        }
        Ok(())
    }
}

/// The trace of a run that has not ended cleanly may reach further than its index.
fn extent(index: &Digest, selection: &Selection) -> Option<Extent> {
    let is_reached = selection.since.is_some_and(|since| since <= index.span().1);
    (index.ended_cleanly || is_reached).then_some(Extent {
        wall_offset_ns: Some(index.wall_offset_ns),
        last_pass: Some(index.last_pass),
    })
}
