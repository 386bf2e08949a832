//! A live run: the thread that samples, detects and records, and that waits for nothing else.

pub mod on_finding;
pub mod outlet;
pub mod replay;
pub mod textfile;

use std::ops::ControlFlow;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tokio::sync::oneshot;

pub use crate::collect::Options;
use crate::collect::{Collector, preflight};
use crate::detect::{Detector, Finding};
use crate::target::live::clock;
use crate::trace::writer::{Destination, Writer};
use crate::trace::{Record, millis};

/// How long the end of a run waits for a port's readings.
const PORT_GRACE: Duration = Duration::from_millis(250);

/// What one pass brought.
pub struct Update<'a> {
    pub detector: &'a Detector,
    pub news: &'a [Finding],
    pub warnings: Vec<String>,
}

pub enum StartError {
    /// The node cannot be observed.
    Blind(anyhow::Error),
    /// The trace cannot be made where the user asked.
    Output(anyhow::Error),
}

pub struct Ended {
    pub detector: Detector,
    /// Still to be finished, which may take a while.
    pub trace: Option<Writer>,
}

pub struct Session {
    /// Carries the wrapped command's status.
    stop: mpsc::Sender<Option<i32>>,
    wish_to_end: Option<oneshot::Receiver<()>>,
    ended: oneshot::Receiver<Ended>,
}

impl Session {
    /// Returns once attaching is over and the first sample is taken. `observe` runs on the
    /// sampling thread after each pass, so it must not block; it breaks to ask for the end.
    pub async fn start(
        options: Options,
        destination: Option<Destination>,
        observe: impl FnMut(Update) -> ControlFlow<()> + Send + 'static,
    ) -> Result<Self, StartError> {
        let (stop, stopped) = mpsc::channel();
        let (tell_ready, ready) = oneshot::channel();
        let (tell_wish, wish_to_end) = oneshot::channel();
        let (tell_ended, ended) = oneshot::channel();
        preflight::lock_memory();
        let sample = move || match Run::start(options, destination, Box::new(observe), tell_wish) {
            Ok(mut run) => {
                let began = run.pass(false);
                let _ = tell_ready.send(Ok(()));
                let (ended, collector) = run.until(&stopped, began);
                let _ = tell_ended.send(ended);
                // Taking probes off is slow, and nobody need wait for it.
                drop(collector);
            }
            Err(error) => drop(tell_ready.send(Err(error))),
        };
        let spawned = thread::Builder::new().name("sampler".into()).spawn(sample);
        spawned
            .context("cannot start the sampler")
            .map_err(StartError::Blind)?;
        ready
            .await
            .map_err(|_| StartError::Blind(anyhow!("the sampler failed")))??;
        Ok(Self {
            stop,
            wish_to_end: Some(wish_to_end),
            ended,
        })
    }

    /// Completes when the observer has asked for the end, or the sampler has failed.
    pub async fn wishes_to_end(&mut self) {
        if let Some(wish) = &mut self.wish_to_end {
            let _ = wish.await;
        }
        self.wish_to_end = None;
    }

    /// Takes one last sample.
    pub async fn finish(self, command_status: Option<i32>) -> Result<Ended> {
        let _ = self.stop.send(command_status);
        self.ended.await.context("the sampler failed")
    }
}

type Observer = Box<dyn FnMut(Update) -> ControlFlow<()>>;

struct Run {
    collector: Collector,
    detector: Detector,
    trace: Option<Writer>,
    /// Records that go out with the first pass.
    opening: Vec<Record>,
    observe: Observer,
    tell_wish: Option<oneshot::Sender<()>>,
}

impl Run {
    fn start(
        options: Options,
        destination: Option<Destination>,
        observe: Observer,
        tell_wish: oneshot::Sender<()>,
    ) -> Result<Self, StartError> {
        let mut collector = Collector::start(options).map_err(StartError::Blind)?;
        let header = collector.header();
        let trace = destination.map(|destination| Writer::start(destination, header.clone()));
        Ok(Self {
            trace: trace.transpose().map_err(StartError::Output)?,
            detector: Detector::new(header),
            opening: collector.opening_records(),
            collector,
            observe,
            tell_wish: Some(tell_wish),
        })
    }

    /// Returns when it began. Passes are never less than an interval apart, so that a whole
    /// number of them spans `--stall-after`.
    fn pass(&mut self, is_last: bool) -> Instant {
        let dropped = self.trace.as_mut().and_then(Writer::wants_frame);
        let frame = dropped
            .map(|dropped| self.collector.frame(dropped))
            .unwrap_or_default();
        let mut records = std::mem::take(&mut self.opening);
        self.collector.pass(is_last, &mut records);
        records.iter().for_each(|record| self.detector.push(record));
        let began = Instant::now() - clock::now().since(self.detector.now());
        let news = self.detector.take_news();
        let mut warnings = self.collector.take_warnings();
        if let Some(trace) = &mut self.trace {
            trace.send(frame, records, !news.is_empty());
            warnings.extend(trace.take_warnings());
        }
        for (device, port) in self
            .detector
            .ports_of_interest()
            .into_iter()
            .filter(|_| !is_last)
        {
            self.collector.ask_about_port(device, port);
        }
        let update = Update {
            detector: &self.detector,
            news: &news,
            warnings,
        };
        if (self.observe)(update).is_break()
            && let Some(tell) = self.tell_wish.take()
        {
            let _ = tell.send(());
        }
        began
    }

    fn until(mut self, stopped: &Receiver<Option<i32>>, mut began: Instant) -> (Ended, Collector) {
        let interval = self.detector.header().settings.interval();
        let command_status = loop {
            // Even when passes are slow, the sampler leaves the CPU alone for a while.
            let pause = interval.saturating_sub(began.elapsed()).max(interval / 4);
            match stopped.recv_timeout(pause) {
                Err(RecvTimeoutError::Timeout) => began = self.pass(false),
                stop => break stop.ok().flatten(),
            }
        };
        let stopped_at = Instant::now();
        while self.collector.awaits_ports() && stopped_at.elapsed() < PORT_GRACE {
            thread::sleep(PORT_GRACE / 25);
        }
        self.pass(true);
        let end = Record::End {
            t: clock::now(),
            command_status,
            cpu_ms: Some(millis(clock::cpu_time())),
        };
        self.detector.push(&end);
        if let Some(trace) = &mut self.trace {
            trace.send(Vec::new(), vec![end], false);
        }
        let Self {
            collector,
            detector,
            trace,
            ..
        } = self;
        (Ended { detector, trace }, collector)
    }
}
