//! `qptrace report`: replay or export saved traces.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::progress::Progress;
use super::results::Results;
use super::{Quiet, Status, say, warn};
use crate::fleet::{Fleet, Node};
use crate::redact::Redactor;
use crate::render::csv::Csv;
use crate::render::html::Html;
use crate::render::perfetto::Perfetto;
use crate::render::report::{Json, Text};
use crate::session::replay::{Player, Replayed, View};
use crate::trace::reader::{self, NotJson, Piece, Reader, Run};

#[derive(clap::Args)]
pub struct Args {
    /// Traces of one node or many, pieces of one, or directories that hold them; with one trace,
    /// also the log of its crash
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// What to write [default: what the name after -o ends in, or else text]
    #[arg(long, conflicts_with = "json")]
    format: Option<Format>,
    /// Write to this file, and not to standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace hosts, addresses, GUIDs and memory keys with aliases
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
            .and_then(|path| path.extension()?.to_str());
        self.format.unwrap_or(match suffix {
            Some("html" | "htm") => Format::Html,
            Some("csv") => Format::Csv,
            Some("pftrace" | "perfetto-trace") => Format::Perfetto,
            _ => Format::Text,
        })
    }

    fn view<'a>(&self, out: &'a mut dyn Write) -> Box<dyn View + 'a> {
        match self.format() {
            _ if self.results.json => Box::new(Json(out)),
            Format::Text => Box::new(Text::new(out, self.results.all)),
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
            // What could not be read may be where the stall is.
            _ if !run.is_whole => Status::Unobserved,
            status => status,
        }
    }
}

struct Inputs {
    runs: Vec<Run>,
    crash_log: Option<PathBuf>,
    has_unreadable: bool,
}

impl Inputs {
    fn sort(args: &Args) -> Result<Self> {
        let (runs, mut errors) = reader::runs(&args.files);
        let mut crash_log = args.crash_log.clone();
        let logs: Vec<_> = args.files.iter().filter(|path| may_be_log(path)).collect();
        if let ([log], [_], None) = (&logs[..], &runs[..], &crash_log) {
            let name = log.display().to_string();
            errors.retain(|error| !(error.is::<NotJson>() && error.to_string().ends_with(&name)));
            say(&format!(
                "{name} is no trace; reading it as the kernel's log of the same boot"
            ));
            crash_log = Some(log.to_path_buf());
        }
        let errors: Vec<_> = errors.iter().map(|error| format!("{error:#}")).collect();
        if runs.is_empty() {
            bail!("{}", errors.join("; "));
        }
        errors.iter().for_each(|error| warn(error));
        ensure!(
            crash_log.is_none() || runs.len() == 1,
            "--crash-log belongs to one trace, and these are {}",
            runs.len()
        );
        Ok(Self {
            runs,
            crash_log,
            has_unreadable: !errors.is_empty(),
        })
    }

    fn paths(&self) -> impl Iterator<Item = &Path> {
        let pieces = self.runs.iter().flat_map(|run| &run.pieces);
        pieces.map(Piece::path).chain(self.crash_log.as_deref())
    }

    /// One node's messages may name another node.
    fn redactor(&self) -> Redactor {
        let mut redactor = Redactor::default();
        self.runs
            .iter()
            .for_each(|run| redactor.learn_host(&run.header.host));
        self.paths().for_each(|path| redactor.learn_file(path));
        redactor
    }
}

/// A file that is named like a trace and is none is damaged.
fn may_be_log(path: &Path) -> bool {
    path.is_file()
        && path
            .file_name()
            .is_some_and(|name| !name.to_string_lossy().contains(".jsonl"))
        && Reader::open(path).is_err_and(|error| error.is::<NotJson>())
}

fn output(args: &Args, inputs: &Inputs, progress: &Progress) -> Result<Box<dyn Write>> {
    let Some(path) = &args.output else {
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
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    let mut given = inputs
        .paths()
        .chain(args.files.iter().map(PathBuf::as_path));
    ensure!(
        !path.is_file()
            || (Reader::open(path).is_err()
                && given.all(|input| identity(input) != identity(path))),
        "-o would overwrite {}, which is a trace or an input; name another file",
        path.display()
    );
    let file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    Ok(Box::new(Quiet(file)))
}

pub fn run(args: Args) -> Result<Status> {
    let inputs = Inputs::sort(&args)?;
    let progress = Progress::of_files(inputs.paths());
    let mut out = BufWriter::new(output(&args, &inputs, &progress)?);
    let statuses = write(&args, inputs, &progress, args.view(&mut out).as_mut());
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
    };
    let mut statuses = Vec::from_iter(inputs.has_unreadable.then_some(Status::BadInput));
    let mut nodes = Vec::new();
    for run in inputs.runs {
        let replayed = player.play(run, inputs.crash_log.as_deref())?;
        progress.erase();
        replayed.warnings.iter().for_each(|warning| warn(warning));
        statuses.push(args.status(&replayed));
        nodes.push(Node::of(&replayed));
    }
    let fleet = (nodes.len() > 1).then(|| Fleet::new(nodes));
    player.view.finish(fleet.as_ref())?;
    Ok(statuses)
}
