//! Adapts colours, bars and lines of text to the terminal. Nothing is told by colour alone.

use std::env;

use qptrace_detect::QueueStatus;
use ratatui::style::{Color, Style};
use ratatui::text::Line;

use crate::render::terminal::printable;

/// The bars of a sparkline, from zero to full.
const UNICODE_BARS: [char; 8] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇'];
const ASCII_BARS: [char; 8] = [' ', '_', '.', '-', '=', '+', '*', '#'];

/// What the terminal can show.
#[derive(Clone, Copy)]
pub struct Look {
    pub has_colour: bool,
    pub has_unicode: bool,
}

impl Look {
    pub fn of_environment() -> Self {
        let non_empty = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let locale = ["LC_ALL", "LC_CTYPE", "LANG"]
            .into_iter()
            .find_map(non_empty)
            .unwrap_or_default();
        Self {
            has_colour: non_empty("NO_COLOR").is_none(),
            has_unicode: locale.to_lowercase().replace('-', "").contains("utf8"),
        }
    }

    /// Returns the style of anything that tells of a queue with this status.
    pub fn style(self, status: QueueStatus) -> Style {
        match status {
            QueueStatus::Stalled | QueueStatus::Error => self.coloured(Color::LightRed).bold(),
            QueueStatus::Unobserved | QueueStatus::Outstanding => self.coloured(Color::Yellow),
            QueueStatus::Active => self.coloured(Color::Green),
            QueueStatus::Unconfirmed | QueueStatus::Idle | QueueStatus::Closed => Style::new(),
        }
    }

    fn coloured(self, colour: Color) -> Style {
        if self.has_colour {
            Style::new().fg(colour)
        } else {
            Style::new()
        }
    }

    /// Draws the last `width` values as bars, the latest at the right. Only zero is blank. `full` is
    /// the value of the tallest bar, and without it the largest value is.
    pub fn sparkline(
        self,
        values: impl ExactSizeIterator<Item = f32> + Clone,
        full: Option<f32>,
        width: usize,
    ) -> String {
        let bars = if self.has_unicode {
            UNICODE_BARS
        } else {
            ASCII_BARS
        };
        let tallest = bars.len() - 1;
        let too_old = values.len().saturating_sub(width);
        let values = values.skip(too_old);
        let full = full.unwrap_or_else(|| values.clone().fold(f32::MIN_POSITIVE, f32::max));
        let bar = |value: f32| {
            let height = (value / full * tallest as f32).ceil() as usize;
            bars[height.min(tallest)]
        };
        let sparkline: String = values.map(bar).collect();
        format!("{sparkline:>width$}")
    }
}

/// Returns a line that is safe to draw. All text from outside passes through this function, or
/// through [`printable`].
pub fn line(text: &str, style: Style) -> Line<'static> {
    Line::styled(printable(text).into_owned(), style)
}

/// Breaks a text into lines of `width`. The later lines are indented further than the first.
pub fn wrapped(text: &str, style: Style, width: usize) -> Vec<Line<'static>> {
    let indent = " ".repeat(text.len() - text.trim_start_matches(' ').len() + 2);
    let options = textwrap::Options::new(width)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .subsequent_indent(&indent);
    let text = printable(text);
    let rows = textwrap::wrap(&text, options);
    rows.iter().map(|row| line(row, style)).collect()
}

/// Returns a rate in at most five characters, or a dash if the rate is unknown.
pub fn rate(rate: Option<f64>) -> String {
    match rate {
        None => "-".to_owned(),
        Some(rate @ 0.05..0.95) => format!("{rate:.1}"),
        Some(rate @ ..9_999.5) => format!("{rate:.0}"),
        Some(rate @ ..999_500.0) => format!("{:.0}k", rate / 1e3),
        Some(rate @ ..99_950_000.0) => format!("{:.1}M", rate / 1e6),
        Some(rate) => format!("{:.0}M", rate / 1e6),
    }
}
