//! `qptrace report`: replay or export saved traces.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::progress::Progress;
use super::results::Results;
use super::{Quiet, Status, say, warn};
use crate::fleet::{Fleet, Unreadable};
use crate::redact::Redactor;
use crate::render::csv::Csv;
use crate::render::html::Html;
use crate::render::names::counted;
use crate::render::perfetto::Perfetto;
use crate::render::report::{Json, Text};
use crate::render::view::{Replayed, View};
use crate::session::replay::Player;
use crate::trace::OutputPath;
use crate::trace::reader::{NoTrace, Reader};
use crate::trace::runs::Found;

#[derive(clap::Args)]
pub struct Args {
    /// Traces of one node or many, pieces of one, or directories that hold them; with one trace,
    /// also the log of its crash
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What to write [default: what the name after -o ends in, or else text]
    #[arg(long, conflicts_with = "json")]
    format: Option<Format>,
    /// Write to this file, which only its owner can read, and not to standard output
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
    results: Results,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Html,
    Csv,
    Perfetto,
}

impl Args {
    fn format(&self) -> Format {
        let suffix = self
            .output
            .as_ref()
            .and_then(|path| Some(path.extension()?.to_str()?.to_lowercase()));
        self.format.unwrap_or(match suffix.as_deref() {
            Some("html" | "htm") => Format::Html,
            Some("csv") => Format::Csv,
            Some("pftrace" | "perfetto-trace") => Format::Perfetto,
            _ => Format::Text,
        })
    }

    fn view<'a>(&self, out: &'a mut dyn Write, is_fleet: bool) -> Box<dyn View + 'a> {
        match self.format() {
            _ if self.results.json => Box::new(Json(out)),
            Format::Text => Box::new(Text::new(out, self.results.all, is_fleet)),
            Format::Html => Box::new(Html::new(out, self.redact)),
            Format::Csv => Box::new(Csv::new(out)),
            Format::Perfetto => Box::new(Perfetto::new(out)),
        }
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

struct Inputs {
    found: Found,
    crash_log: Option<PathBuf>,
    is_crash_log_guessed: bool,
}

impl Inputs {
    fn sort(args: &Args) -> Result<Self> {
        let mut found = Found::at(&args.files);
        // A file that is named like a trace and is none is damaged.
        let may_be_log = |(path, error): &(PathBuf, anyhow::Error)| {
            error.downcast_ref() == Some(&NoTrace::NotJson)
                && path.is_file()
                && (path.file_name()).is_some_and(|name| !name.to_string_lossy().contains(".jsonl"))
        };
        let logs = found
            .unreadable
            .iter()
            .filter(|file| may_be_log(file))
            .count();
        let is_crash_log_guessed = (logs, found.runs.len(), &args.crash_log) == (1, 1, &None);
        let guessed = (found.unreadable)
            .extract_if(.., |file| is_crash_log_guessed && may_be_log(file))
            .next();
        let crash_log = args.crash_log.clone().or(guessed.map(|(path, _)| path));
        if found.runs.is_empty() {
            let say =
                |(path, error): &(PathBuf, _)| format!("cannot read {}: {error:#}", path.display());
            bail!(
                "{}",
                Vec::from_iter(found.unreadable.iter().map(say)).join("; ")
            );
        }
        ensure!(
            crash_log.is_none() || found.runs.len() == 1,
            "--crash-log belongs to one trace, and these are {}",
            found.runs.len()
        );
        Ok(Self {
            found,
            crash_log,
            is_crash_log_guessed,
        })
    }

    fn is_fleet(&self) -> bool {
        self.found.runs.len() + self.found.unreadable.len() > 1
    }

    /// The files that will be read.
    fn paths(&self) -> impl Iterator<Item = &Path> {
        let pieces = self.found.runs.iter().flat_map(|run| &run.pieces);
        (pieces.map(|piece| piece.path.as_path())).chain(self.crash_log.as_deref())
    }

    fn all_paths(&self) -> impl Iterator<Item = &Path> {
        let unreadable = self.found.unreadable.iter().map(|(path, _)| path.as_path());
        self.paths().chain(unreadable)
    }

    /// One node's messages may name another node.
    fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        (self.found.runs.iter()).for_each(|run| redactor.learn_host(&run.header.host));
        self.all_paths().for_each(|path| redactor.learn_file(path));
        redactor
    }
}

fn output(args: &Args, inputs: &Inputs, progress: &Progress) -> Result<Box<dyn Write>> {
    let Some(path) = args.output.as_ref().filter(|path| *path != Path::new("-")) else {
        let is_terminal = io::stdout().is_terminal();
        ensure!(
            !(is_terminal && args.format() == Format::Perfetto),
            "a Perfetto trace is binary; name a file for it, as in -o stall.pftrace"
        );
        let out = Quiet(io::stdout().lock());
        return Ok(match is_terminal {
            true => Box::new(progress.around(out)),
            false => Box::new(out),
        });
    };
    let cannot_create = || format!("cannot create {}", path.display());
    let place = OutputPath::resolve(path).with_context(cannot_create)?;
    if let Some(old) = place.file() {
        let is_old = |input: &Path| {
            (input.metadata())
                .is_ok_and(|input| (input.dev(), input.ino()) == (old.dev(), old.ino()))
        };
        ensure!(
            Reader::open(path).is_err() && !inputs.all_paths().any(is_old),
            "-o would overwrite {}, which is a trace or an input; name another file",
            path.display()
        );
    }
    // `mktemp` leaves an empty file, in which there is nothing to lose.
    let overwrite = args.force || place.file().is_some_and(|old| old.len() == 0);
    let file = place.create(overwrite).with_context(cannot_create)?;
    Ok(Box::new(Quiet(file)))
}

pub fn run(args: Args) -> Result<Status> {
    let inputs = Inputs::sort(&args)?;
    let progress = Progress::of_files(inputs.paths());
    let mut out = BufWriter::new(output(&args, &inputs, &progress)?);
    let mut view = args.view(&mut out, inputs.is_fleet());
    let statuses = write(&args, inputs, &progress, view.as_mut());
    drop(view);
    let flushed = statuses.and_then(|statuses| Ok(out.flush().map(|()| statuses)?));
    Ok(Status::gravest(flushed.context("cannot write the report")?))
}

fn write(
    args: &Args,
    inputs: Inputs,
    progress: &Progress,
    view: &mut dyn View,
) -> Result<Vec<Status>> {
    let mut player = Player {
        view,
        redactor: args.redact.then(|| inputs.redactor()),
        track: &|file| Box::new(progress.around(file)),
        warn: &|warning| {
            progress.erase();
            warn(warning);
        },
    };
    if let Some(log) = (inputs.crash_log.as_ref()).filter(|_| inputs.is_crash_log_guessed) {
        let name = player.shown(log.display().to_string());
        say(&format!(
            "{name} is no trace; reading it as the kernel's log of the same boot"
        ));
    }
    if let [first, ..] = &inputs.found.strays[..] {
        let count = counted(inputs.found.strays.len(), "other file");
        let example = (!args.redact).then(|| format!(", such as {}", first.display()));
        say(&format!(
            "passing over {count} beside the traces{}",
            example.unwrap_or_default()
        ));
    }
    let is_fleet = inputs.is_fleet();
    let (mut statuses, mut nodes, mut unreadable) = (Vec::new(), Vec::new(), Vec::new());
    for (path, error) in &inputs.found.unreadable {
        let (file, reason) = (
            player.shown(path.display().to_string()),
            format!("{error:#}"),
        );
        warn(&format!("cannot read {file}: {reason}"));
        statuses.push(Status::BadInput);
        unreadable.push(Unreadable { file, reason });
    }
    for (index, run) in inputs.found.runs.into_iter().enumerate() {
        let replayed = player.play(index, run, inputs.crash_log.as_deref())?;
        statuses.push(args.status(&replayed));
        nodes.push(replayed.node);
    }
    progress.erase();
    let fleet = is_fleet.then(|| Fleet::new(nodes, unreadable));
    player.view.finish(fleet.as_ref())?;
    Ok(statuses)
}
