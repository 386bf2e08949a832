//! Draws a queue's ring over time, as SVG. From the top, the picture has the head and the tail, the
//! ring's fill, and a lane of dots for each source of moments. All lengths are in pixels.

use maud::{Markup, html};
use qptrace_detect::Finding;
use qptrace_trace::{BootTime, Header, Ring, RingUnit};

use super::axis::{Axis, LABELS_HEIGHT, LANE_HEIGHT, LEFT, RIGHT, WIDTH, rounded};
use crate::render::moments::Source;
use crate::render::names;
use crate::render::terminal::printable;
use crate::render::timeline::{Plot, before};

/// A horizontal band of the picture.
struct Panel {
    top: f64,
    bottom: f64,
}

impl Panel {
    /// Returns the position of a value, from 0 at the panel's bottom to 1 at its top.
    fn y(&self, share: f64) -> f64 {
        rounded(self.bottom - share * (self.bottom - self.top))
    }
}

/// The panel of the ring's head and tail.
const INDEXES: Panel = Panel {
    top: 26.0,
    bottom: 166.0,
};
/// The panel of the ring's fill.
const FILL: Panel = Panel {
    top: 184.0,
    bottom: 220.0,
};

/// One corner of the lines.
struct Corner {
    x: f64,
    /// How far the tail has moved since the first sample, with its wraps undone.
    tail: u64,
    ring: Ring,
}

impl Corner {
    fn head(&self) -> u64 {
        self.tail + u64::from(self.ring.outstanding)
    }
}

/// The corners of a line over a time in which the ring could always be read. It is never empty.
type Stretch = Vec<Corner>;

/// The values that the panel of indexes shows.
struct Scale {
    lowest: u64,
    /// The range is even, so that the middle line of the grid has a whole number.
    range: u64,
}

impl Scale {
    fn of(stretches: &[Stretch]) -> Self {
        let corners = || stretches.iter().flatten();
        let lowest = corners().map(|corner| corner.tail).min().unwrap_or(0);
        let highest = corners().map(Corner::head).max().unwrap_or(0);
        Self {
            lowest,
            range: (highest - lowest).max(2).next_multiple_of(2),
        }
    }

    fn y(&self, index: u64) -> f64 {
        INDEXES.y((index - self.lowest) as f64 / self.range as f64)
    }
}

/// A plot, with the axis of time that it is drawn on.
struct Picture<'a> {
    header: &'a Header,
    plot: &'a Plot,
    axis: Axis,
    /// The end of the run.
    now: BootTime,
    /// The end of the axis.
    until: BootTime,
}

/// Draws a plot. `now` is the end of the run, and `findings` are the findings of the plot.
pub fn draw(header: &Header, now: BootTime, plot: &Plot, findings: &[&Finding]) -> Markup {
    let picture = Picture::new(header, now, plot);
    let stretches = picture.stretches();
    let Some(last) = stretches.iter().flatten().last() else {
        return html! { p { "Its ring could not be read." } };
    };
    let mut sources = Source::ALL.to_vec();
    sources.retain(|source| plot.has_moment_from(*source));
    let bottom = FILL.bottom + 6.0 + LANE_HEIGHT * sources.len() as f64;
    let view_box = html! { "0 0 " (WIDTH) " " (bottom + LABELS_HEIGHT) };
    let has_closed = plot.closed.is_some_and(|closed| closed <= picture.until);
    html! {
        svg viewBox=(view_box) role="img" aria-label="The ring's head and tail over time" {
            (picture.axis.draw(INDEXES.top, bottom))
            (picture.draw_stalls(findings))
            (draw_indexes(&stretches, last))
            (draw_fill(&stretches, last, has_closed))
            @for (index, source) in sources.iter().enumerate() {
                (picture.draw_lane(*source, FILL.bottom + LANE_HEIGHT * (index + 1) as f64 - 4.0))
            }
        }
    }
}

impl<'a> Picture<'a> {
    fn new(header: &'a Header, now: BootTime, plot: &'a Plot) -> Self {
        let last_moment = plot.moments.iter().map(|moment| moment.t).max();
        let end_of_plot = plot.until.unwrap_or(now).min(now);
        let until = end_of_plot.max(last_moment.unwrap_or_default());
        Self {
            header,
            plot,
            axis: Axis::new(header.wall_time(plot.from), header.wall_time(until)),
            now,
            until,
        }
    }

    fn x(&self, t: BootTime) -> f64 {
        self.axis.x(self.header.wall_time(t))
    }

    /// Turns the points into lines. A point's value holds until the pass before the next point.
    fn stretches(&self) -> Vec<Stretch> {
        let points = &self.plot.points;
        let end = self.plot.closed.unwrap_or(self.now).min(self.until);
        let mut stretches = Vec::new();
        let mut stretch = Vec::new();
        for (index, point) in points.iter().enumerate() {
            let next = points.get(index + 1);
            let reaches_picture = next.is_none_or(|next| self.x(next.t) > LEFT);
            if reaches_picture && let Some(ring) = point.ring {
                let interval = self.header.settings.interval();
                let held_until = next.map_or(end, |next| before(next.t, interval));
                for t in [point.t, held_until.max(point.t)] {
                    stretch.push(Corner {
                        x: self.x(t),
                        tail: point.travel,
                        ring,
                    });
                }
            } else {
                stretches.push(std::mem::take(&mut stretch));
            }
        }
        stretches.push(stretch);
        stretches.retain(|stretch| !stretch.is_empty());
        stretches
    }

    /// Shades each stall, and labels the longest with its length.
    fn draw_stalls(&self, findings: &[&Finding]) -> Markup {
        let stalls = self.plot.stalls.iter();
        let stalls = stalls.map(|(from, to)| (*from, to.unwrap_or(self.until)));
        let longest = stalls.clone().max_by_key(|(from, to)| to.since(*from));
        let may_be_older = |from| {
            findings
                .iter()
                .any(|finding| finding.age_is_lower_bound && finding.since == from)
        };
        let top = INDEXES.top - 20.0;
        html! {
            @for (from, to) in stalls {
                @let width = rounded(self.x(to) - self.x(from)).max(1.0);
                rect.stall x=(self.x(from)) y=(top) width=(width) height=(FILL.bottom - top) {}
            }
            @if let Some((from, to)) = longest {
                text.label x=((self.x(from) + 6.0).min(RIGHT - 60.0)) y=(INDEXES.top - 6.0) {
                    "stalled for "
                    @if may_be_older(from) { "at least " }
                    (names::duration(to.min(self.now).since(from)))
                }
            }
        }
    }

    /// Draws a dot for each moment of a source. A watchdog's timeout also gets a line upwards.
    fn draw_lane(&self, source: Source, y: f64) -> Markup {
        html! {
            text.end x=(LEFT - 8.0) y=(y + 4.0) { (source.name()) }
            @for moment in self.plot.moments.iter().filter(|moment| moment.source == source) {
                @let x = self.x(moment.t);
                @if source == Source::Watchdog { line.guide x1=(x) x2=(x) y1=(INDEXES.top) y2=(y) {} }
                circle.(source.name()) cx=(x) cy=(y) r="4" {
                    title { (names::clock(self.header, moment.t)) " " (printable(&moment.text)) }
                }
            }
        }
    }
}

/// Draws the head and the tail, and labels them with their values at the `last` corner.
fn draw_indexes(stretches: &[Stretch], last: &Corner) -> Markup {
    let scale = Scale::of(stretches);
    let unit = match last.ring.unit {
        RingUnit::Request => "requests",
        RingUnit::Wqebb => "ring blocks",
    };
    let tail_y = scale.y(last.tail);
    // The head's label moves up if it would cover the tail's label.
    let head_y = scale.y(last.head()).min(tail_y - 15.0);
    html! {
        text.end x=(LEFT - 8.0) y=(INDEXES.top - 12.0) { (unit) }
        @for step in [0, scale.range / 2, scale.range] {
            @let y = scale.y(scale.lowest + step);
            line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
            text.end x=(LEFT - 8.0) y=(y + 4.0) { "+" (step) }
        }
        path.head d=(path(stretches, None, |corner| scale.y(corner.head()))) {}
        path.tail d=(path(stretches, None, |corner| scale.y(corner.tail))) {}
        text.head x=(last.x + 8.0) y=(head_y + 4.0) { "head " (last.ring.head) }
        text.tail x=(last.x + 8.0) y=(tail_y + 4.0) { "tail " (last.ring.tail) }
    }
}

/// Draws how full the ring was, and labels that with its value at the `last` corner.
fn draw_fill(stretches: &[Stretch], last: &Corner, has_closed: bool) -> Markup {
    let area = path(stretches, Some(FILL.bottom), |corner| {
        FILL.y(corner.ring.fill())
    });
    let label_y = FILL.bottom - 14.0;
    html! {
        @for y in [FILL.top, FILL.bottom] { line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {} }
        path.fill d=(area) {}
        text.end x=(LEFT - 8.0) y=(label_y) { "ring fill" }
        text x=(last.x + 8.0) y=(label_y) {
            (last.ring.outstanding) " of " (last.ring.capacity)
            @if has_closed { ", closed" }
        }
    }
}

/// Returns the SVG path of a line through the corners. With a `floor`, the path is the outline of
/// the area between that floor and the line.
fn path(stretches: &[Stretch], floor: Option<f64>, y_of: impl Fn(&Corner) -> f64) -> String {
    let mut path = String::new();
    for stretch in stretches {
        let first = &stretch[0];
        path += &format!("M{} {}", first.x, floor.unwrap_or(y_of(first)));
        for corner in stretch {
            path += &format!("L{} {}", corner.x, y_of(corner));
        }
        if let Some(floor) = floor {
            path += &format!("V{floor}Z");
        }
    }
    path
}
