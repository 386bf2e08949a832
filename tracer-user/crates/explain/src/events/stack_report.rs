//! Follows an oops, a warning or a stall report to its end, and tells whose code it is in.

use super::fold::Occurrence;
use super::frame::{Frame, StackFormats};
use crate::matching::rule::Heading;
use crate::terms::{Fact, Facts, Kind};

const MAX_FRAMES: usize = 64;
/// How many foreign lines end a report, before its first frame and after it.
const PATIENCE_BEFORE_FRAMES: u32 = 48;
const PATIENCE_AMONG_FRAMES: u32 = 8;
const RDMA_SOURCE_FOLDERS: [&str; 3] = ["infiniband/", "mellanox/mlx4", "mellanox/mlx5"];

/// What a line is to a report.
#[derive(PartialEq, Eq)]
pub enum LineRole {
    Part,
    /// Something else printed the line in the middle of the report.
    Foreign,
    End,
}

pub struct StackReport {
    heading: Heading,
    /// Where and when the report's first line was printed.
    pub start: Occurrence,
    pub facts: Facts,
    /// The instruction pointer, when the report gives one.
    pointer: Option<Frame>,
    frames: Vec<Frame>,
    /// The latest frame was marked as a guess, and is not among `frames`.
    has_skipped_frame: bool,
    /// The line "Call Trace:" has come.
    has_stack_begun: bool,
    is_in_interrupt: bool,
    /// How many lines in a row were not part of the report.
    foreign_lines: u32,
}

impl StackReport {
    pub fn new(heading: Heading, mut facts: Facts, start: Occurrence) -> Self {
        let pointer = Frame::from_facts(&facts);
        facts.remove(Fact::Function);
        facts.remove(Fact::Module);
        Self {
            heading,
            start,
            facts,
            pointer,
            frames: Vec::new(),
            has_skipped_frame: false,
            has_stack_begun: false,
            is_in_interrupt: false,
            foreign_lines: 0,
        }
    }

    /// One oops has several headings, all before its registers.
    pub fn continues_with(&self, heading: Heading) -> bool {
        heading == Heading::Oops
            && self.heading == Heading::Oops
            && !self.has_stack_begun
            && self.frames.is_empty()
            && !self.facts.has(Fact::Cpu)
    }

    /// A stack with no heading that leads to a panic is an oops.
    pub fn note_panic(&mut self) {
        if self.heading == Heading::Missing {
            self.heading = Heading::Oops;
        }
    }

    /// An oops prints its stack before the panic, and a lockup prints its stack after the panic.
    pub fn ends_at_panic(&self) -> bool {
        !self.frames.is_empty() || self.heading == Heading::Oops
    }

    pub fn take(&mut self, text: &str, formats: &mut StackFormats) -> LineRole {
        let begins_stack = text.contains("Call Trace") || text.contains("Call trace");
        let is_end =
            text.contains("---[ end") || text.contains("</TASK>") || text.contains("[ cut here ]");
        if is_end || begins_stack && self.has_stack_begun {
            return LineRole::End;
        }
        let role = if begins_stack {
            self.has_stack_begun = true;
            LineRole::Part
        } else {
            self.take_content(text, formats)
        };
        if role == LineRole::Part {
            self.foreign_lines = 0;
            return role;
        }
        self.foreign_lines += 1;
        let patience = if self.frames.is_empty() {
            PATIENCE_BEFORE_FRAMES
        } else {
            PATIENCE_AMONG_FRAMES
        };
        if self.foreign_lines > patience {
            LineRole::End
        } else {
            LineRole::Foreign
        }
    }

    fn take_content(&mut self, text: &str, formats: &mut StackFormats) -> LineRole {
        self.is_in_interrupt |= text.contains("<IRQ>");
        if let Some(facts) = formats.pointer.facts_in(text) {
            // Among a warning's frames, a pointer shows the code that an interrupt happened to stop.
            let is_chance = self.heading == Heading::Warning && !self.frames.is_empty();
            if self.pointer.is_none() && !is_chance {
                self.pointer = Frame::from_facts(&facts);
            }
        } else if let Some(facts) = formats.frame_in(text) {
            self.has_skipped_frame = facts.has(Fact::Unreliable);
            if !self.has_skipped_frame && self.frames.len() < MAX_FRAMES {
                self.frames.extend(Frame::from_facts(&facts));
            }
        } else if let Some(module) = wrapped_module(text)
            && !self.has_skipped_frame
            && let Some(frame) = self.frames.last_mut().or(self.pointer.as_mut())
        {
            frame.module.get_or_insert(module.to_owned());
        } else if let Some(facts) = formats.details.facts_in(text) {
            self.facts.adopt_all(&facts);
        } else if !formats.filler.is_in(text.as_bytes()) {
            return LineRole::Foreign;
        }
        LineRole::Part
    }

    /// The event that the report amounts to. A warning outside RDMA code amounts to none.
    pub fn conclude(&self) -> Option<(Kind, Facts)> {
        let path = self.path();
        let rdma_frame = self.rdma_frame(&path);
        let kind = self.kind(&path, rdma_frame.is_some())?;
        let mut facts = self.facts.clone();
        add_location(&mut facts, kind, &path);
        if let Some(frame) = rdma_frame {
            facts.add(Fact::RdmaFunction, frame.function.as_str());
            if let Some(consumer) = path.iter().find_map(|frame| frame.consumer()) {
                facts.add(Fact::Ulp, consumer);
            }
        }
        if self.is_in_interrupt && !self.is_stall() {
            facts.add(Fact::Context, "interrupt");
        }
        Some((kind, facts))
    }

    fn is_stall(&self) -> bool {
        matches!(self.heading, Heading::SoftLockup | Heading::RcuStall)
    }

    /// The frames that tell where the trouble is, the innermost first.
    fn path(&self) -> Vec<&Frame> {
        let mut path = Vec::new();
        // A blocked task's pointer is in user space.
        if self.heading != Heading::HungTask {
            path.extend(&self.pointer);
        }
        path.extend(self.frames.iter().filter(|frame| !frame.is_plumbing()));
        path
    }

    /// The innermost frame of RDMA code, unless that code only delivered a packet or an interrupt.
    fn rdma_frame<'a>(&self, path: &[&'a Frame]) -> Option<&'a Frame> {
        // A stall is reported from a timer interrupt, on top of the code that is stuck.
        let looks_past_handover = self.is_stall() && !self.is_in_interrupt;
        path.iter()
            .copied()
            .take_while(|frame| looks_past_handover || !frame.is_handover())
            .find(|frame| frame.is_rdma())
    }

    fn kind(&self, path: &[&Frame], has_rdma_frame: bool) -> Option<Kind> {
        let file = self.facts.text(Fact::Source).unwrap_or_default();
        let is_in_rdma_code = has_rdma_frame
            || RDMA_SOURCE_FOLDERS
                .iter()
                .any(|folder| file.contains(folder));
        let top = path.first();
        match self.heading {
            Heading::Oops if is_in_rdma_code => Some(Kind::RdmaOops),
            Heading::Oops => Some(Kind::NonRdmaOops),
            // The watchdog's message is the event, and the stack below it is chance.
            Heading::Warning if top.is_some_and(|top| top.function.starts_with("dev_watchdog")) => {
                None
            }
            Heading::Warning if is_in_rdma_code => Some(Kind::RdmaWarning),
            // With no heading, RDMA code further down is too little to go on.
            Heading::Missing if top.is_some_and(|top| top.is_rdma()) => Some(Kind::RdmaWarning),
            Heading::Warning | Heading::Missing => None,
            Heading::HungTask if path.iter().any(|frame| frame.is_drain()) => {
                Some(Kind::HungTaskIbDrain)
            }
            Heading::HungTask => Some(Kind::HungTask),
            Heading::SoftLockup => Some(Kind::SoftLockup),
            Heading::RcuStall => Some(Kind::RcuStall),
        }
    }
}

/// Adds the function at the top of the path, its caller, and the module that answers for it.
fn add_location(facts: &mut Facts, kind: Kind, path: &[&Frame]) {
    let Some((top, below)) = path.split_first() else {
        return;
    };
    let top_fact = match kind {
        Kind::RdmaOops | Kind::NonRdmaOops => Fact::FaultingFunction,
        Kind::HungTask | Kind::HungTaskIbDrain => Fact::BlockedIn,
        Kind::SoftLockup | Kind::RcuStall => Fact::StalledFunction,
        _ => Fact::WarnFunction,
    };
    facts.add(top_fact, top.function.as_str());
    let mut callers = below
        .iter()
        .filter(|frame| frame.function != top.function && !frame.is_drain());
    let in_another_module = callers
        .clone()
        .find(|frame| frame.module.is_some() && frame.module != top.module);
    let caller = in_another_module.or_else(|| callers.next());
    if let Some(caller) = caller {
        facts.add(Fact::Caller, caller.function.as_str());
    }
    // A drain belongs to whoever asked for it; a fault belongs to the code in which it happened.
    let owner = if kind == Kind::HungTaskIbDrain {
        caller.unwrap_or(top)
    } else {
        top
    };
    if let Some(module) = &owner.module {
        facts.add(Fact::Module, module.as_str());
    }
}

/// Reads a `[module]` that wrapping has parted from its frame.
fn wrapped_module(text: &str) -> Option<&str> {
    let (module, rest) = text.strip_prefix('[')?.split_once(']')?;
    let is_name = module.len() <= 60
        && module
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    (is_name && ["", " (unreliable)"].contains(&rest)).then_some(module)
}
