//! Writes Perfetto's packets: tracks, and the events on them. All times are nanoseconds of wall time.

use std::io::{self, Write};

use prost::Message;

use super::proto::{
    CLOCK_BOOTTIME, CLOCK_REALTIME, COUNTER, Clock, ClockSnapshot, CounterDescriptor,
    DebugAnnotation, INSTANT, SLICE_BEGIN, SLICE_END, Trace, TracePacket, TrackDescriptor,
    TrackEvent,
};
use crate::render::terminal::printable;

/// A row in the viewer.
#[derive(Clone, Copy, Default)]
pub struct Track {
    uuid: u64,
}

/// What a slice or an instant is called, and the details that the viewer shows for it.
pub struct Label {
    name: String,
    details: Vec<DebugAnnotation>,
}

impl Label {
    pub fn new(name: &str) -> Self {
        Self {
            name: printable(name).into_owned(),
            details: Vec::new(),
        }
    }

    pub fn with_detail(mut self, name: &str, value: &str) -> Self {
        self.details.push(DebugAnnotation {
            name: name.to_owned(),
            string_value: printable(value).into_owned(),
        });
        self
    }

    fn into_event(self, kind: i32, track: Track) -> TrackEvent {
        TrackEvent {
            name: Some(self.name),
            debug_annotations: self.details,
            ..event(kind, track)
        }
    }
}

fn event(kind: i32, track: Track) -> TrackEvent {
    TrackEvent {
        kind,
        track_uuid: track.uuid,
        ..TrackEvent::default()
    }
}

pub struct Writer<W> {
    out: W,
    track_count: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self {
            out,
            track_count: 0,
        }
    }

    pub fn has_tracks(&self) -> bool {
        self.track_count > 0
    }

    /// Declares that boot time and wall time are the same clock, since a viewer takes every
    /// timestamp for boot time.
    pub fn declare_wall_clock(&mut self, timestamp: u64) -> io::Result<()> {
        let clock = |clock_id| Clock {
            clock_id,
            timestamp,
        };
        let clocks = vec![clock(CLOCK_BOOTTIME), clock(CLOCK_REALTIME)];
        self.write(TracePacket {
            clock_snapshot: Some(ClockSnapshot { clocks }),
            ..TracePacket::default()
        })
    }

    /// Adds a track for slices, instants and further tracks.
    pub fn add_track(&mut self, parent: Option<Track>, name: &str) -> io::Result<Track> {
        self.describe_track(parent, name, None)
    }

    /// Adds a track that is drawn as a graph of its values.
    pub fn add_counter(&mut self, parent: Track, name: &str) -> io::Result<Track> {
        self.describe_track(Some(parent), name, Some(CounterDescriptor {}))
    }

    pub fn instant(&mut self, track: Track, at: u64, label: Label) -> io::Result<()> {
        self.write_event(at, label.into_event(INSTANT, track))
    }

    pub fn slice(&mut self, track: Track, from: u64, to: u64, label: Label) -> io::Result<()> {
        self.write_event(from, label.into_event(SLICE_BEGIN, track))?;
        self.write_event(to, event(SLICE_END, track))
    }

    pub fn counter_value(&mut self, track: Track, at: u64, value: i64) -> io::Result<()> {
        let event = TrackEvent {
            counter_value: Some(value),
            ..event(COUNTER, track)
        };
        self.write_event(at, event)
    }

    fn describe_track(
        &mut self,
        parent: Option<Track>,
        name: &str,
        counter: Option<CounterDescriptor>,
    ) -> io::Result<Track> {
        self.track_count += 1;
        let uuid = self.track_count;
        self.write(TracePacket {
            track_descriptor: Some(TrackDescriptor {
                uuid,
                name: printable(name).into_owned(),
                parent_uuid: parent.map(|parent| parent.uuid),
                counter,
            }),
            ..TracePacket::default()
        })?;
        Ok(Track { uuid })
    }

    fn write_event(&mut self, at: u64, event: TrackEvent) -> io::Result<()> {
        self.write(TracePacket {
            timestamp: Some(at),
            track_event: Some(event),
            ..TracePacket::default()
        })
    }

    /// Writes a trace of one packet. Such traces, end to end, are one trace of all the packets.
    fn write(&mut self, packet: TracePacket) -> io::Result<()> {
        let packet = vec![TracePacket {
            trusted_packet_sequence_id: 1,
            ..packet
        }];
        self.out.write_all(&Trace { packet }.encode_to_vec())
    }
}
