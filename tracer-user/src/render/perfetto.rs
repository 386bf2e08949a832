//! A Perfetto trace: under each host a counter for each queue, a slice for each stall, and an
//! instant for each event. Times are wall time, so that hosts line up.

use std::io::{self, Write};

use prost::Message;
use rustc_hash::FxHashMap;

use self::proto::*;
use super::moments::{Moment, Source};
use super::terminal::printable;
use super::{names, prose, text};
use crate::detect::{Detector, Finding};
use crate::fleet::Fleet;
use crate::session::replay::{Replayed, View};
use crate::trace::{BootTime, Header, QueueId, Record};

/// The few fields of Perfetto's `trace.proto` that are used, under their numbers there.
mod proto {
    use prost::Message;

    pub const SLICE_BEGIN: i32 = 1;
    pub const SLICE_END: i32 = 2;
    pub const INSTANT: i32 = 3;
    pub const COUNTER: i32 = 4;
    pub const CLOCK_REALTIME: u32 = 1;
    pub const CLOCK_BOOTTIME: u32 = 6;

    #[derive(Message)]
    pub struct Trace {
        #[prost(message, repeated, tag = "1")]
        pub packet: Vec<TracePacket>,
    }

    #[derive(Message)]
    pub struct TracePacket {
        #[prost(message, optional, tag = "6")]
        pub clock_snapshot: Option<ClockSnapshot>,
        #[prost(uint64, optional, tag = "8")]
        pub timestamp: Option<u64>,
        #[prost(uint32, tag = "10")]
        pub trusted_packet_sequence_id: u32,
        #[prost(message, optional, tag = "11")]
        pub track_event: Option<TrackEvent>,
        #[prost(message, optional, tag = "60")]
        pub track_descriptor: Option<TrackDescriptor>,
    }

    #[derive(Message)]
    pub struct ClockSnapshot {
        #[prost(message, repeated, tag = "1")]
        pub clocks: Vec<Clock>,
    }

    #[derive(Message)]
    pub struct Clock {
        #[prost(uint32, tag = "1")]
        pub clock_id: u32,
        #[prost(uint64, required, tag = "2")]
        pub timestamp: u64,
    }

    #[derive(Message)]
    pub struct TrackDescriptor {
        #[prost(uint64, tag = "1")]
        pub uuid: u64,
        #[prost(string, tag = "2")]
        pub name: String,
        #[prost(uint64, optional, tag = "5")]
        pub parent_uuid: Option<u64>,
        #[prost(message, optional, tag = "8")]
        pub counter: Option<CounterDescriptor>,
    }

    #[derive(Message)]
    pub struct CounterDescriptor {}

    #[derive(Message)]
    pub struct TrackEvent {
        #[prost(message, repeated, tag = "4")]
        pub debug_annotations: Vec<DebugAnnotation>,
        #[prost(int32, tag = "9")]
        pub kind: i32,
        #[prost(uint64, tag = "11")]
        pub track_uuid: u64,
        #[prost(string, optional, tag = "23")]
        pub name: Option<String>,
        #[prost(int64, optional, tag = "30")]
        pub counter_value: Option<i64>,
    }

    #[derive(Message)]
    pub struct DebugAnnotation {
        #[prost(string, tag = "6")]
        pub string_value: String,
        #[prost(string, tag = "10")]
        pub name: String,
    }
}

#[derive(Clone, Copy)]
struct QueueTracks {
    group: u64,
    outstanding: u64,
    value: Option<i64>,
}

pub struct Perfetto<W> {
    out: W,
    tracks_made: u64,
    host: u64,
    sources: [Option<u64>; Source::ALL.len()],
    /// Of the queues that are open or have a finding.
    queues: FxHashMap<QueueId, QueueTracks>,
}

fn wall_ns(header: &Header, t: BootTime) -> u64 {
    t.0.saturating_add_signed(header.wall_offset_ns)
}

fn named(kind: i32, track_uuid: u64, name: &str) -> TrackEvent {
    TrackEvent {
        kind,
        track_uuid,
        name: Some(printable(name).into_owned()),
        ..TrackEvent::default()
    }
}

impl<W: Write> Perfetto<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            tracks_made: 0,
            host: 0,
            sources: Default::default(),
            queues: FxHashMap::default(),
        }
    }

    /// Traces of one packet each, end to end, are a trace of all the packets.
    fn write(&mut self, packet: TracePacket) -> io::Result<()> {
        let packet = vec![TracePacket {
            trusted_packet_sequence_id: 1,
            ..packet
        }];
        self.out.write_all(&Trace { packet }.encode_to_vec())
    }

    fn track(
        &mut self,
        parent_uuid: Option<u64>,
        name: &str,
        counter: Option<CounterDescriptor>,
    ) -> io::Result<u64> {
        self.tracks_made += 1;
        let (uuid, name) = (self.tracks_made, printable(name).into_owned());
        let track_descriptor = Some(TrackDescriptor {
            uuid,
            name,
            parent_uuid,
            counter,
        });
        self.write(TracePacket {
            track_descriptor,
            ..TracePacket::default()
        })?;
        Ok(uuid)
    }

    fn event(&mut self, header: &Header, t: BootTime, event: TrackEvent) -> io::Result<()> {
        self.write(TracePacket {
            timestamp: Some(wall_ns(header, t)),
            track_event: Some(event),
            ..TracePacket::default()
        })
    }

    fn queue(&mut self, id: QueueId, detector: &Detector) -> io::Result<Option<QueueTracks>> {
        let is_new = !self.queues.contains_key(&id);
        if let Some(queue) = detector
            .queue(id)
            .filter(|queue| is_new && !queue.is_closed)
        {
            let name = names::queue_in_full(&queue.info);
            let group = self.track(Some(self.host), &name, None)?;
            let outstanding = self.track(Some(group), "outstanding", Some(CounterDescriptor {}))?;
            self.queues.insert(
                id,
                QueueTracks {
                    group,
                    outstanding,
                    value: None,
                },
            );
        }
        Ok(self.queues.get(&id).copied())
    }

    fn count(
        &mut self,
        id: QueueId,
        t: BootTime,
        value: i64,
        detector: &Detector,
    ) -> io::Result<()> {
        let Some(tracks) = self.queue(id, detector)? else {
            return Ok(());
        };
        self.queues.insert(
            id,
            QueueTracks {
                value: Some(value),
                ..tracks
            },
        );
        let event = TrackEvent {
            kind: COUNTER,
            track_uuid: tracks.outstanding,
            counter_value: Some(value),
            ..TrackEvent::default()
        };
        self.event(detector.header(), t, event)
    }

    fn moment(&mut self, moment: &Moment, detector: &Detector) -> io::Result<()> {
        let queue = moment.queue.and_then(|id| self.queues.get(&id));
        let track = match queue
            .map(|tracks| tracks.group)
            .or(self.sources[moment.source as usize])
        {
            Some(track) => track,
            None => {
                let track = self.track(Some(self.host), moment.source.name(), None)?;
                *self.sources[moment.source as usize].insert(track)
            }
        };
        self.event(
            detector.header(),
            moment.t,
            named(INSTANT, track, &moment.text),
        )
    }

    /// Each has a track of its own, as findings overlap without nesting.
    fn finding(&mut self, finding: &Finding, detector: &Detector) -> io::Result<()> {
        let queue = finding.queue.and_then(|id| self.queues.get(&id));
        let parent = queue.map_or(self.host, |tracks| tracks.group);
        let track = self.track(Some(parent), finding.verdict.name(), None)?;
        let prose = prose::prose(finding);
        let facts = [
            ("finding", prose.headline),
            ("evidence", prose.evidence.join(" ")),
            ("next", prose.next),
            ("severity", finding.severity.name().to_owned()),
            ("scope", finding.scope.name().to_owned()),
            ("outcome", finding.outcome.name().to_owned()),
        ];
        let annotate = |(name, value): (&str, String)| DebugAnnotation {
            name: name.to_owned(),
            string_value: printable(&value).into_owned(),
        };
        let kind = finding.stalled_ms.map_or(INSTANT, |_| SLICE_BEGIN);
        let event = TrackEvent {
            debug_annotations: facts.map(annotate).into(),
            ..named(kind, track, finding.verdict.name())
        };
        self.event(detector.header(), finding.since, event)?;
        if kind == INSTANT {
            return Ok(());
        }
        let end = TrackEvent {
            kind: SLICE_END,
            track_uuid: track,
            ..TrackEvent::default()
        };
        self.event(
            detector.header(),
            finding.ended.unwrap_or(detector.now()),
            end,
        )
    }
}

impl<W: Write> View for Perfetto<W> {
    fn begin(&mut self, header: &Header) -> io::Result<()> {
        if self.tracks_made == 0 {
            // Viewers take a timestamp for boot time, so the two clocks are declared to be one.
            let timestamp = wall_ns(header, header.started);
            let clocks = [CLOCK_BOOTTIME, CLOCK_REALTIME]
                .map(|clock_id| Clock {
                    clock_id,
                    timestamp,
                })
                .into();
            self.write(TracePacket {
                clock_snapshot: Some(ClockSnapshot { clocks }),
                ..TracePacket::default()
            })?;
        }
        self.host = self.track(None, &header.host, None)?;
        (self.sources, self.queues) = Default::default();
        Ok(())
    }

    fn record(&mut self, record: &Record, detector: &Detector) -> io::Result<()> {
        match record {
            Record::Sample { t, id, sample } => {
                let shown = self.queue(*id, detector)?.and_then(|tracks| tracks.value);
                match sample.ring.map(|ring| i64::from(ring.outstanding)) {
                    Some(value) if shown != Some(value) => self.count(*id, *t, value, detector),
                    _ => Ok(()),
                }
            }
            Record::Closed { t, id } => {
                self.count(*id, *t, 0, detector)?;
                if detector
                    .queue(*id)
                    .is_none_or(|queue| !queue.has_had_finding)
                {
                    self.queues.remove(id);
                }
                Ok(())
            }
            // The log since boot would stretch the axis until the run is a sliver.
            _ => match Moment::of(record) {
                Some(moment) if moment.t >= detector.header().started => {
                    self.moment(&moment, detector)
                }
                _ => Ok(()),
            },
        }
    }

    fn end(&mut self, run: &Replayed) -> io::Result<()> {
        let detector = &run.detector;
        detector
            .findings()
            .try_for_each(|finding| self.finding(finding, detector))?;
        let track = self.track(Some(self.host), "coverage", None)?;
        for line in text::coverage(&detector.summary())
            .iter()
            .chain(&run.warnings)
        {
            self.event(
                detector.header(),
                detector.now(),
                named(INSTANT, track, line),
            )?;
        }
        Ok(())
    }

    fn finish(&mut self, _: Option<&Fleet>) -> io::Result<()> {
        Ok(())
    }
}
