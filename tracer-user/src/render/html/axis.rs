//! Draws the axis of wall time that the SVG plots share. All lengths are in pixels.

use jiff::Timestamp;
use maud::{Markup, html};

/// The width of a whole picture.
pub const WIDTH: f64 = 940.0;
/// The axis runs from `LEFT` to `RIGHT`, which leaves room for labels on both sides.
pub const LEFT: f64 = 84.0;
pub const RIGHT: f64 = 820.0;
/// The height of one row of dots.
pub const LANE_HEIGHT: f64 = 18.0;
/// The height that the times below the axis take.
pub const LABELS_HEIGHT: f64 = 22.0;

/// The ticks divide the axis into at most this many steps.
const MOST_STEPS: u8 = 8;
/// The steps that ticks may have. A longer step is a whole number of days.
const STEP_SECONDS: [f64; 16] = [
    0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0, 1800.0, 3600.0, 10800.0,
    21600.0,
];
const DAY_SECONDS: f64 = 86_400.0;

/// Rounds to a tenth of a pixel, which keeps the page small.
pub fn rounded(pixels: f64) -> f64 {
    (pixels * 10.0).round() / 10.0
}

fn seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

pub struct Axis {
    /// The time at the left end, in seconds since the epoch.
    from: f64,
    /// The length of the axis, in seconds.
    span: f64,
}

impl Axis {
    pub fn new(from: Timestamp, until: Timestamp) -> Self {
        Self {
            from: seconds(from),
            span: (seconds(until) - seconds(from)).max(0.1),
        }
    }

    /// Returns an axis that has some room before `first` and after `last`.
    pub fn with_margins(first: Timestamp, last: Timestamp) -> Self {
        let between = seconds(last) - seconds(first);
        let margin = (between / 4.0).max(2.0);
        Self {
            from: seconds(first) - margin,
            span: between + 2.0 * margin,
        }
    }

    /// Returns the position of a time. A time beyond the axis is put at its end.
    pub fn x(&self, time: Timestamp) -> f64 {
        self.x_of_seconds(seconds(time))
    }

    fn x_of_seconds(&self, seconds: f64) -> f64 {
        let share = ((seconds - self.from) / self.span).clamp(0.0, 1.0);
        rounded(LEFT + share * (RIGHT - LEFT))
    }

    /// Returns the seconds between two ticks.
    fn step(&self) -> f64 {
        let shortest = self.span / f64::from(MOST_STEPS);
        let whole_days = (shortest / DAY_SECONDS).ceil() * DAY_SECONDS;
        let mut steps = STEP_SECONDS.into_iter();
        steps.find(|step| *step >= shortest).unwrap_or(whole_days)
    }

    /// Draws a line from `top` to `bottom` for each tick, with the tick's time below it.
    pub fn draw(&self, top: f64, bottom: f64) -> Markup {
        let step = self.step();
        let format = match step {
            ..1.0 => "%H:%M:%S%.1f",
            ..10_800.0 => "%H:%M:%S",
            _ => "%m-%d %H:%M",
        };
        let ticks = (0..=MOST_STEPS)
            .map(|index| ((self.from / step).ceil() + f64::from(index)) * step)
            .filter(|tick| *tick <= self.from + self.span);
        html! { @for tick in ticks {
            @let time = Timestamp::from_millisecond((tick * 1e3).round() as i64).unwrap_or_default();
            @let x = self.x_of_seconds(tick);
            line.grid x1=(x) x2=(x) y1=(top) y2=(bottom) {}
            text.middle x=(x) y=(bottom + 15.0) { (time.strftime(format)) }
        } }
    }
}
