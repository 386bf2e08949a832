//! One pass after another over a target: sample, detect, record. Every command that reads a target
//! goes through [`Run::pass`], and so does the benchmark.

mod start;

use std::time::Duration;

use qptrace_detect::{Detector, Finding};
use qptrace_sample::consumers::Consumers;
use qptrace_sample::drivers::{self, Readers};
use qptrace_sample::probes::Probes;
use qptrace_sample::rdma::ib_core;
use qptrace_sample::sampler::closer::Closer;
use qptrace_sample::sampler::{Pass, Sampler};
use qptrace_target::Target;
use qptrace_target::live::clock;
use qptrace_trace::{BootTime, Coverage, Event, Question, Record, millis};

pub use self::start::{Options, wanted};
use super::helper::{Answer, Helpers};
use super::outputs::{Companions, TraceWriter};
use super::qp_helper::QpHelpers;
use crate::render::prose;

/// Hit counts change all the time, and are not worth a record on every pass.
const COVERAGE_PERIOD: Duration = Duration::from_secs(5);
const MESSAGES_PER_PASS: usize = 2_000;
/// A smaller change of the wall clock's offset is an error of reading it.
const LEAST_CLOCK_STEP: Duration = Duration::from_millis(5);
const LEAST_LOG_LAG_NS: i64 = 1_000_000;

/// What a pass found.
pub struct Passed {
    pub t: BootTime,
    pub news: Vec<Finding>,
    /// What the user should hear of once, and that no record states.
    pub warnings: Vec<String>,
    /// Empty if a trace took them.
    #[cfg_attr(not(any(test, feature = "synthetic")), expect(dead_code))]
    pub records: Vec<Record>,
}

pub struct Run {
    pub detector: Detector,
    pub trace: Option<TraceWriter>,
    pub readers: Readers,
    /// Only a live adapter can be asked.
    pub helpers: Option<Helpers>,
    companions: Companions,
    qp_helpers: QpHelpers,
    options: Options,
    target: Box<dyn Target>,
    probes: Option<Probes>,
    sampler: Sampler,
    closer: Closer,
    pub consumers: Consumers,
    /// As they were last recorded.
    coverage: (BootTime, Coverage),
    wall_offset_ns: i64,
    /// These go out with the next pass.
    records: Vec<Record>,
    /// How many of them the detector has taken.
    detected: usize,
    warnings: Vec<String>,
}

impl Run {
    /// Looks at everything once.
    pub fn pass(&mut self, is_last: bool) -> Passed {
        let dropped = self.trace.as_mut().and_then(TraceWriter::wants_frame);
        let frame = dropped.map_or_else(Vec::new, |dropped| self.frame(dropped));
        let t = self.sample(is_last);
        // Growing it step by step would leave holes in the heap as large as itself.
        let next = Vec::with_capacity(self.records.len());
        let mut records = std::mem::replace(&mut self.records, next);
        let unseen = &records[std::mem::take(&mut self.detected)..];
        unseen.iter().for_each(|record| self.detector.push(record));
        let (news, mut warnings) = (
            self.detector.take_news(),
            std::mem::take(&mut self.warnings),
        );
        warnings.extend(self.readers.layouts.resolver.take_warnings());
        let standstills = self.detector.take_standstill_news();
        // A scan's summary follows at once, and says the same.
        if !self.detector.is_scan() {
            warnings.extend(prose::job::standstills(&standstills));
        }
        self.companions.update(&self.detector, &news);
        if let Some(trace) = &mut self.trace {
            let gravest = news.iter().map(Finding::gravity).max();
            trace.save(frame, std::mem::take(&mut records), gravest);
            warnings.extend(trace.take_warnings());
        }
        if !is_last {
            let questions = self.detector.take_questions();
            self.closer.take(&questions);
            self.ask_adapters(questions);
        }
        Passed {
            t,
            news,
            warnings,
            records,
        }
    }

    pub fn log_lag_ns(&self) -> Option<i64> {
        log_lag_ns(&*self.target)
    }

    /// Follows the last pass.
    pub fn end(&mut self, command_status: Option<i32>) {
        let (t, cpu_ms) = (self.target.now(), Some(millis(clock::cpu_time())));
        let end = Record::End {
            t,
            command_status,
            cpu_ms,
        };
        self.detector.push(&end);
        if let Some(trace) = &mut self.trace {
            trace.save(Vec::new(), vec![end], None);
        }
        std::mem::take(&mut self.companions).finish(&self.detector);
    }

    /// Makes the pass's records, which end with its tick.
    fn sample(&mut self, is_last: bool) -> BootTime {
        self.target.begin_pass();
        self.follow_modules_and_layouts();
        let (mut pass, records) = (Pass::begin(&*self.target, &self.readers), &mut self.records);
        let t = pass.t;
        pass.consumers = Some(&self.consumers);
        let wall_offset_ns = self.target.wall_offset_ns();
        if Duration::from_nanos(wall_offset_ns.abs_diff(self.wall_offset_ns)) > LEAST_CLOCK_STEP {
            self.wall_offset_ns = wall_offset_ns;
            records.push(Record::Clock { t, wall_offset_ns });
        }
        let mut detect = |records: &[Record]| {
            let unseen = &records[std::mem::replace(&mut self.detected, records.len())..];
            unseen.iter().for_each(|record| self.detector.push(record));
        };
        let mut coverage = (self.sampler).pass(&pass, self.probes.as_mut(), records, &mut detect);
        coverage
            .blind_spots
            .splice(..0, self.readers.blind_spots.clone());
        self.closer
            .pass(&mut self.sampler, &pass, &mut coverage, records);
        if let Some(probes) = self.probes.as_mut().filter(|_| !is_last) {
            probes.keep_pace(t);
        }
        let adapters = &mut self.sampler.adapters;
        for answer in self.helpers.iter().flat_map(Helpers::answers) {
            records.extend(match answer {
                Answer::Port(reading) => Some(Record::Port(Box::new(reading))),
                Answer::Adapter(adapter) => adapters.take_adapter(adapter),
                Answer::Link(link) => adapters.take_link(t, link),
            });
        }
        let far_ends = self.qp_helpers.answers(t, records);
        self.sampler.note_far_ends(t, far_ends, records);
        let mut messages = Vec::new();
        if let Err(error) = self.target.read_log(&mut messages, MESSAGES_PER_PASS) {
            let reason = format!("cannot read the kernel's log, where some faults show: {error}");
            coverage.blind_spots.push(drivers::blind_spot(None, reason));
        }
        if !messages.is_empty() {
            take_log(
                &*self.target,
                &mut self.sampler,
                messages,
                self.options.recording,
                records,
            );
        }
        let lacks = self.target.blind_spots().into_iter();
        (coverage.blind_spots).extend(lacks.map(|reason| drivers::blind_spot(None, reason)));
        self.record_coverage(t, is_last, coverage);
        self.companions.date_stalls(t, &mut self.records);
        if is_last {
            let started = self.detector.header().started;
            let recalled = self.companions.recall(started, &self.options.selection);
            self.records.extend(recalled);
        }
        let took_us = self.target.now().since(t).as_micros() as u64;
        self.records.push(Record::Tick { t, took_us });
        t
    }

    /// An adapter that its driver has given up on is left alone.
    fn ask_adapters(&mut self, questions: Vec<Question>) {
        let (Some(helpers), adapters) = (&mut self.helpers, &mut self.sampler.adapters) else {
            return;
        };
        adapters.ask(|device, down_ports| helpers.describe(device, down_ports));
        let mut about_qps = Vec::new();
        for question in questions {
            match question {
                Question::QpContext(question) => about_qps.push(question),
                Question::PortCounters(name) if adapters.is_sound(&name.device) => {
                    helpers.ask_counters(&name.device, name.port);
                }
                Question::PortRefusals(name) if adapters.is_sound(&name.device) => {
                    helpers.ask_refusals(&name.device, name.port);
                }
                _ => {}
            }
        }
        let now = self.detector.now();
        self.qp_helpers
            .ask(now, &about_qps, |device| adapters.is_sound(device));
    }

    /// All that still holds, so that a trace can be read from here on.
    pub fn frame(&self, dropped: u64) -> Vec<Record> {
        let (t, wall_offset_ns) = (self.target.now(), self.wall_offset_ns);
        let mut records = self.sampler.frame(t, dropped);
        self.closer.frame(t, &mut records);
        let modules = self.readers.layouts.modules.clone();
        records.push(Record::Clock { t, wall_offset_ns });
        records.push(Record::Modules { modules });
        records.push(Record::Coverage(Box::new(self.coverage.1.clone())));
        records
    }

    fn follow_modules_and_layouts(&mut self) {
        let (t, sources) = (self.target.now(), &self.options.layouts);
        let loaded = self.target.loaded_modules();
        self.consumers.follow_modules(&*self.target, &loaded);
        if let Some(changed) = self.readers.follow_modules(&*self.target, loaded, sources) {
            self.reattach(t, &changed);
        }
        // Objects that have appeared may have shown more of a layout, or shown it to be wrong.
        let t = self.target.now();
        if let Some(revision) = self.readers.revise(&*self.target) {
            let pass = Pass::begin(&*self.target, &self.readers);
            self.sampler.follow_layouts(&pass, &revision);
            // Every driver's probes read the core's structs.
            match revision.corrected.contains(&ib_core::MODULE) {
                true => self.reattach(t, &drivers::modules()),
                false => self.reattach(t, &revision.corrected),
            }
        }
    }

    /// Makes the probes on the `changed` modules anew, and those that could not be made before.
    fn reattach(&mut self, t: BootTime, changed: &[&str]) {
        if let Some(probes) = &mut self.probes {
            probes.follow(&self.readers, changed);
        }
        if !changed.is_empty() {
            let event = Box::new(Event::Reattached {
                modules: changed.iter().copied().map(str::to_owned).collect(),
                took_ms: millis(self.target.now().since(t)),
            });
            self.records.push(Record::Event { t, event });
        }
        let modules = self.readers.layouts.modules.clone();
        self.records.push(Record::Modules { modules });
    }

    fn record_coverage(&mut self, t: BootTime, is_last: bool, mut coverage: Coverage) {
        let ((recorded_at, recorded), records) = (&self.coverage, &mut self.records);
        let is_news = (records.iter()).any(|record| matches!(record, Record::Modules { .. }))
            || recorded.blind_spots != coverage.blind_spots
            || recorded.absent_devices != coverage.absent_devices
            || recorded.unread_consumers != coverage.unread_consumers
            || recorded.queues_left_out != coverage.queues_left_out;
        if !(is_last || is_news || t.since(*recorded_at) >= COVERAGE_PERIOD) {
            return;
        }
        let hooks = self.probes.as_ref().map(Probes::hooks).unwrap_or_default();
        let missed: u64 = hooks.iter().filter_map(|hook| hook.missed).sum();
        coverage.lost_events = missed + self.probes.as_ref().map_or(0, Probes::lost);
        coverage.hooks = hooks;
        if coverage != *recorded {
            records.push(Record::Coverage(Box::new(coverage.clone())));
        }
        self.coverage = (t, coverage);
    }
}

/// If it is worth a record.
fn log_lag_ns(target: &dyn Target) -> Option<i64> {
    Some(target.log_lag_ns()).filter(|lag_ns| lag_ns.abs() >= LEAST_LOG_LAG_NS)
}

/// The sampler learns from every message. A trace gets them too, after the lag of their clock.
/// The detector is always told of those that were lost.
fn take_log(
    target: &dyn Target,
    sampler: &mut Sampler,
    mut messages: Vec<Record>,
    is_recording: bool,
    records: &mut Vec<Record>,
) {
    sampler.past.read(&messages, target.log_lag_ns());
    if is_recording {
        let t = target.now();
        records.extend(log_lag_ns(target).map(|lag_ns| Record::LogClock { t, lag_ns }));
    } else {
        messages.retain(|record| matches!(record, Record::KernelMessagesLost { .. }));
    }
    records.append(&mut messages);
}
