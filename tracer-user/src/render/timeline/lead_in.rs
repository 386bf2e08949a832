//! Keeps the recent past of each queue's ring, since any queue may be the next to get a finding.

use std::collections::{BTreeMap, VecDeque};

use qptrace_trace::{BootTime, Ring, Sample};

use super::{LEAD_IN, MARGIN, Point, before};

/// The recent points of one queue. The older the points are, the sparser they are.
#[derive(Default)]
pub struct LeadIn {
    pub points: VecDeque<Point>,
    /// The ring at the last sample in which it could be read.
    last_ring: Option<Ring>,
    /// How often the ring had been reset by that sample.
    last_resets: u32,
}

impl LeadIn {
    /// Adds a point for the sample and returns that point, unless the ring has not changed.
    pub fn add_sample(&mut self, t: BootTime, sample: &Sample, room: usize) -> Option<Point> {
        let last = self.points.back();
        if last.is_some_and(|last| last.ring == sample.ring) {
            return None;
        }
        let mut travel = last.map_or(0, |last| last.travel);
        if let Some(ring) = sample.ring {
            if let Some(last_ring) = &self.last_ring
                && self.last_resets == sample.resets
            {
                travel += u64::from(ring.tail_moved_since(last_ring));
            }
            self.last_ring = Some(ring);
            self.last_resets = sample.resets;
        }
        let point = Point {
            t,
            travel,
            ring: sample.ring,
            posted: sample.counts.posted(),
        };
        self.push(point, room);
        Some(point)
    }

    /// Adds a point, and keeps no more than `room` points.
    pub fn push(&mut self, point: Point, room: usize) {
        self.points.push_back(point);
        if self.points.len() > room {
            self.thin_out(point.t, room);
        }
    }

    /// Keeps the newest quarter of the room whole. Of the older points, only the last in each slice
    /// of time stays.
    fn thin_out(&mut self, now: BootTime, room: usize) {
        let newest = self.points.split_off(self.points.len() - (room / 4).max(2));
        let reach = LEAD_IN + MARGIN;
        let oldest_shown = before(now, reach);
        let slice_count = (room as u64 / 2).max(2) - 1;
        let slice_ns = (reach.as_nanos() as u64).div_ceil(slice_count);
        let mut last_of_slice = BTreeMap::new();
        for point in self.points.drain(..) {
            // All points that are too old to be shown share one slice, whose last point gives the
            // value that a plot begins with.
            let slice = (point.t >= oldest_shown).then_some(point.t.0 / slice_ns);
            last_of_slice.insert(slice, point);
        }
        self.points.extend(last_of_slice.into_values());
        self.points.extend(newest);
        let excess = self.points.len().saturating_sub(room);
        self.points.drain(..excess);
    }

    /// Returns the point that holds at `from`, and all later points.
    pub fn points_from(&self, from: BootTime) -> impl Iterator<Item = Point> {
        let first_later = self.points.partition_point(|point| point.t <= from);
        self.points.range(first_later.saturating_sub(1)..).copied()
    }
}
