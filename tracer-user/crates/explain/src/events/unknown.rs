//! The lines that no rule knows, and that keep a log from being cleared.
//!
//! The kernel and syslog say who speaks on each line, so an unknown line of theirs matters only if
//! it names RDMA or a fatal error. A program's output does not say that: any of its lines may be
//! the program's own words for a failure of the network.

use super::fold::Occurrence;
use crate::framing::{Message, Source};
use crate::matching::{Found, is_chatter};
use crate::terms::{Fact, Kind};

const MAX_EXAMPLES: usize = 8;

/// How many lines there were of one sort, and the first few that differ.
#[derive(Default)]
pub struct Examples {
    pub count: u64,
    pub lines: Vec<Occurrence>,
}

impl Examples {
    pub fn add(&mut self, message: &Message, mut seen: Occurrence) {
        self.count += 1;
        let is_repeat = |known: &Occurrence| message.text.starts_with(&known.text);
        if self.lines.len() < MAX_EXAMPLES && !self.lines.iter().any(is_repeat) {
            seen.keep_text(message);
            self.lines.push(seen);
        }
    }
}

/// What the input that is being read has shown of itself.
#[derive(Default)]
struct Input {
    has_system_lines: bool,
    /// Some line has a launcher's or a communication library's prefix.
    has_job_lines: bool,
    has_job_failure: bool,
    last_unknown_line: Option<Occurrence>,
}

impl Input {
    fn may_be_a_programs(&self) -> bool {
        self.has_job_lines || !self.has_system_lines
    }
}

#[derive(Default)]
pub struct UnknownLines {
    /// Lines that speak of RDMA and of trouble.
    pub rdma_errors: Examples,
    /// Lines that report a fatal error that no known failure accounts for.
    pub fatal_errors: Examples,
    /// The last unknown line of each input that is a program's output.
    pub program_lines: Vec<Occurrence>,
    /// Some input shows why its job failed, which accounts for what else the job printed.
    pub has_job_failure: bool,
    input: Input,
}

impl UnknownLines {
    pub fn note_system_line(&mut self) {
        self.input.has_system_lines = true;
    }

    /// Learns from any message what sort of input this is.
    pub fn learn(&mut self, message: &Message, found: Option<&Found>) {
        self.input.has_job_lines |= message.source == Source::Job;
        let Some(found) = found else { return };
        // With no prefix, as from `dmesg -t`, only its words show that a line is the kernel's.
        self.input.has_system_lines |= found.is_kernels || found.facts.has(Fact::Pci);
        if !found.is_kernels && found.rule.action.kind().is_some_and(Kind::is_job_level) {
            self.has_job_failure = true;
            self.input.has_job_failure = true;
        }
    }

    /// True while no line may be passed over: the first unknown line would change the answer.
    pub fn awaits_a_programs_line(&self) -> bool {
        self.input.may_be_a_programs() && self.input.last_unknown_line.is_none()
    }

    /// Takes a message that was not understood.
    pub fn add(&mut self, message: &Message, input: usize) {
        let is_programs = !message.source.is_system_log() && self.input.may_be_a_programs();
        if is_programs && !message.text.is_empty() && !is_chatter(&message.text) {
            let mut seen = Occurrence {
                input,
                line: message.line,
                ..Occurrence::default()
            };
            seen.keep_text(message);
            self.input.last_unknown_line = Some(seen);
        }
    }

    pub fn add_fatal_error(&mut self, message: &Message, seen: Occurrence) {
        // Once one rank has failed, the others die too. A system's log goes on to other matters.
        let is_effect = self.input.has_job_failure && !message.source.is_system_log();
        if !is_effect {
            self.fatal_errors.add(message, seen);
        }
    }

    pub fn end_input(&mut self) {
        let input = std::mem::take(&mut self.input);
        if input.may_be_a_programs() && self.program_lines.len() < MAX_EXAMPLES {
            self.program_lines.extend(input.last_unknown_line);
        }
    }

    pub fn has_unexplained_program_output(&self) -> bool {
        !self.program_lines.is_empty() && !self.has_job_failure
    }

    /// Every line that is kept, for the mask.
    pub fn all_lines(&mut self) -> impl Iterator<Item = &mut Occurrence> {
        let errors = [&mut self.rdma_errors, &mut self.fatal_errors];
        let errors = errors.into_iter().flat_map(|errors| &mut errors.lines);
        errors.chain(&mut self.program_lines)
    }
}
