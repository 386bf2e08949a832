//! Gathers what the plots need: each affected queue's ring, from a little before its trouble to a
//! little after. The trace is read once, and memory is bounded.

mod lead_in;
mod plot;

use std::collections::VecDeque;
use std::time::Duration;

use qptrace_detect::{Detector, Finding, Outcome, Verdict};
use qptrace_trace::{BootTime, QueueId, Record, Ring, Sample};
use rustc_hash::FxHashMap;

use self::lead_in::LeadIn;
pub use self::plot::Plot;
use crate::render::moments::{Moment, Moments};

/// All queues' lead-ins share this many points.
const ALL_LEAD_IN_POINTS: usize = 1 << 18;
const MOST_LEAD_IN_POINTS: usize = 400;
const MOST_PLOTS: usize = 12;
/// A queue that the watchdog names may have one of this many further plots.
const EXTRA_WATCHDOG_PLOTS: usize = 4;
/// This many of the latest moments are kept for plots that are yet to begin.
const RECENT_MOMENTS: usize = 200;
/// A plot shows this much time on either side of the trouble.
const MARGIN: Duration = Duration::from_secs(10);
/// A second, coarser plot reaches this far back.
const LEAD_IN: Duration = Duration::from_secs(600);

/// A reading of a ring. The ring holds these values until the next point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub t: BootTime,
    /// How far the tail has moved since the first sample, with its wraps undone.
    pub travel: u64,
    /// The ring, or `None` if it could not be read.
    pub ring: Option<Ring>,
    /// The number of sends since the run began.
    pub posted: Option<u64>,
}

/// Returns the time that lies `duration` before `t`.
pub fn before(t: BootTime, duration: Duration) -> BootTime {
    BootTime(t.0.saturating_sub(duration.as_nanos() as u64))
}

/// Follows one run, and makes a plot for each queue that gets a finding.
#[derive(Default)]
pub struct Timeline {
    lead_ins: FxHashMap<QueueId, LeadIn>,
    moments: Moments,
    recent_moments: VecDeque<Moment>,
    /// The queues that closed in this pass, and when. The pass may yet bring a finding about them.
    closing: FxHashMap<QueueId, BootTime>,
    pub plots: Vec<Plot>,
}

impl Timeline {
    pub fn record(&mut self, record: &Record) {
        match record {
            Record::Sample { t, id, sample } => self.add_sample(*id, *t, sample),
            Record::Closed { t, id } => {
                self.closing.insert(*id, *t);
            }
            _ => {
                if let Some(moment) = self.moments.of(record) {
                    self.add_moment(moment);
                }
            }
        }
    }

    fn add_moment(&mut self, moment: Moment) {
        for plot in &mut self.plots {
            plot.add_moment(&moment);
        }
        if self.recent_moments.len() == RECENT_MOMENTS {
            self.recent_moments.pop_front();
        }
        self.recent_moments.push_back(moment);
    }

    fn add_sample(&mut self, id: QueueId, t: BootTime, sample: &Sample) {
        let fair_share = ALL_LEAD_IN_POINTS / (self.lead_ins.len() + 1);
        let room = fair_share.clamp(2, MOST_LEAD_IN_POINTS);
        let lead_in = self.lead_ins.entry(id).or_default();
        let Some(point) = lead_in.add_sample(t, sample, room) else {
            return;
        };
        for plot in &mut self.plots {
            if plot.queue == id && plot.reaches(t) {
                plot.push(point);
            }
        }
    }

    /// Takes the findings that a pass made or changed, and ends that pass.
    pub fn news(&mut self, news: &[Finding], detector: &Detector) {
        for finding in news {
            let Some(plot) = self.plot_for(finding, detector.first_pass()) else {
                continue;
            };
            plot.add_finding(finding);
            let mut findings = plot.findings.iter().filter_map(|id| detector.finding(*id));
            let is_over = findings.all(|finding| finding.outcome != Outcome::Ongoing);
            plot.until = is_over.then(|| detector.now() + MARGIN);
        }
        for (id, t) in std::mem::take(&mut self.closing) {
            self.lead_ins.remove(&id);
            for plot in self.plots.iter_mut().filter(|plot| plot.queue == id) {
                plot.closed = Some(t);
            }
        }
    }

    /// Returns the plot that shows a queue's finding. A new plot is begun if there is room for it.
    fn plot_for(&mut self, finding: &Finding, run_began: BootTime) -> Option<&mut Plot> {
        let queue = finding.queue()?;
        let onset = finding.latest_onset();
        let fits = |plot: &Plot| plot.queue == queue && plot.reaches(finding.found.max(onset));
        if let Some(index) = self.plots.iter().position(fits) {
            return self.plots.get_mut(index);
        }
        if !self.has_room_for(finding) {
            let index = self.plot_that_gives_way_to(finding)?;
            self.plots.remove(index);
        }
        let plot = self.begin_plot(queue, onset, run_began)?;
        self.plots.push(plot);
        self.plots.last_mut()
    }

    fn has_room_for(&self, finding: &Finding) -> bool {
        if finding.verdict == Verdict::TxTimeout {
            self.plots.len() < MOST_PLOTS + EXTRA_WATCHDOG_PLOTS
        } else {
            self.plots.len() < MOST_PLOTS
        }
    }

    /// The first plot always stays. Another plot gives way to a graver finding or, once its trouble
    /// is over, to an equally grave finding.
    fn plot_that_gives_way_to(&self, finding: &Finding) -> Option<usize> {
        let later_plots = self.plots.iter().enumerate().skip(1);
        let (index, weakest) =
            later_plots.min_by_key(|(_, plot)| (plot.gravity, plot.until.is_none()))?;
        let is_over = weakest.until.is_some();
        let gives_way = weakest.gravity < finding.gravity()
            || (is_over && weakest.gravity == finding.gravity());
        gives_way.then_some(index)
    }

    /// Begins a plot from the queue's lead-in. Returns `None` if the queue was never sampled.
    fn begin_plot(&self, queue: QueueId, onset: BootTime, run_began: BootTime) -> Option<Plot> {
        let lead_in = self.lead_ins.get(&queue)?;
        let earliest = run_began.max(lead_in.points.front()?.t.min(onset));
        let plot_of = |reach: Duration, until: Option<BootTime>| {
            let mut plot = Plot {
                queue,
                from: before(onset, reach).max(earliest),
                until,
                ..Plot::default()
            };
            plot.points = lead_in
                .points_from(plot.from)
                .filter(|point| plot.reaches(point.t))
                .collect();
            for moment in &self.recent_moments {
                plot.add_moment(moment);
            }
            plot
        };
        let mut plot = plot_of(MARGIN, None);
        if onset.since(earliest) > 2 * MARGIN {
            plot.earlier = Some(Box::new(plot_of(LEAD_IN, Some(onset))));
        }
        Some(plot)
    }
}

#[cfg(test)]
mod tests {
    use super::plot::MOST_POINTS;
    use super::*;

    #[test]
    fn a_long_plot_stays_bounded_and_keeps_its_standstill() {
        let point = |second: u64, travel| Point {
            t: BootTime(second * 1_000_000_000),
            travel,
            ring: None,
            posted: None,
        };
        let mut plot = Plot::default();
        for second in (0..=5_000).chain(50_000..60_000) {
            plot.push(point(second, second));
        }
        assert!(plot.points.len() <= MOST_POINTS);
        assert!(plot.points.contains(&point(5_000, 5_000)));
    }

    #[test]
    fn a_lead_in_stays_bounded_and_reaches_back_ten_minutes() {
        let mut lead_in = LeadIn::default();
        for travel in 0..20_000 {
            let (t, ring) = (BootTime(travel * 250_000_000), None);
            lead_in.push(
                Point {
                    t,
                    travel,
                    ring,
                    posted: None,
                },
                200,
            );
            assert!(lead_in.points.len() <= 200);
        }
        let times = Vec::from_iter(lead_in.points.iter().map(|point| point.t));
        assert!(times[times.len() - 1].since(times[0]) >= LEAD_IN);
        assert!(times[1..].is_sorted_by(|a, b| a < b && b.since(*a) < MARGIN));
    }

    #[test]
    fn a_tail_that_wraps_still_moves_forward() {
        let at = |tail, capacity| Ring::free_running(tail, tail, capacity);
        assert_eq!(at(4, 85).tail_moved_since(&at(u32::MAX, 85)), 5);
        assert_eq!(at(4, 1024).tail_moved_since(&at(65_535, 1024)), 5);
        assert_eq!(at(4, 127).tail_moved_since(&at(127, 127)), 5);
    }
}
