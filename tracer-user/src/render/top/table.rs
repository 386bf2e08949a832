//! Draws the table of queues. A narrow screen loses the columns that say least.

use qptrace_detect::QueueStatus;
use ratatui::prelude::*;
use ratatui::widgets::{Cell, Row, Table, TableState};

use super::columns::{COLUMNS, Column, QueueRow};
use super::look::{Look, line};
use super::state::State;

const SHORTEST_SPARKLINE: u16 = 8;

/// Draws the table. `first_row` is the row at the top, which moves only to keep the cursor in sight.
pub fn draw(frame: &mut Frame, area: Rect, state: &State, look: Look, first_row: &mut usize) {
    let height = usize::from(area.height).saturating_sub(1).max(1);
    *first_row = scrolled_to_cursor(*first_row, height, state);
    let rows = visible_rows(state, *first_row, height);
    let columns = visible_columns(state, area.width);
    let cells: Vec<_> = rows.iter().map(|row| cells_of(row, &columns)).collect();
    let mut widths = column_widths(&columns, &cells, area.width);
    let sparkline_width = width_left(&widths, area.width);
    widths.push(sparkline_width);

    let styled_rows = rows
        .iter()
        .zip(cells)
        .map(|(row, cells)| with_sparkline(row, cells, look, sparkline_width));
    let titles = columns
        .iter()
        .map(|column| align(column, column.title.into()))
        .chain([Line::from("HISTORY").right_aligned()]);
    let table = Table::new(styled_rows, widths)
        .header(Row::new(titles).reversed())
        .highlight_symbol(">")
        .row_highlight_style(Style::new().underlined());
    let mut selection = TableState::new().with_selected(state.cursor - *first_row);
    frame.render_stateful_widget(table, area, &mut selection);
}

/// Returns the first row nearest to `first_row` that fills the screen and shows the cursor.
fn scrolled_to_cursor(first_row: usize, height: usize, state: &State) -> usize {
    let with_last_row_at_bottom = state.rows.len().saturating_sub(height);
    let with_cursor_at_bottom = (state.cursor + 1).saturating_sub(height);
    first_row
        .min(with_last_row_at_bottom)
        .clamp(with_cursor_at_bottom, state.cursor)
}

fn visible_rows(state: &State, first_row: usize, height: usize) -> Vec<QueueRow<'_>> {
    let mut rows = Vec::new();
    for index in state.rows.iter().skip(first_row).take(height) {
        let queue = &state.snapshot.queues[*index];
        rows.push(QueueRow {
            queue,
            trend: &state.trends[&queue.id],
            now: state.snapshot.now,
        });
    }
    rows
}

fn visible_columns(state: &State, screen_width: u16) -> Vec<&'static Column> {
    let is_needed = |column: &&Column| match column.needed_by {
        Some(test) => state.snapshot.queues.iter().any(test),
        None => true,
    };
    COLUMNS
        .iter()
        .filter(|column| column.least_screen_width <= screen_width)
        .filter(is_needed)
        .collect()
}

fn cells_of(row: &QueueRow, columns: &[&Column]) -> Vec<Line<'static>> {
    let cell = |column: &&Column| {
        let text = (column.cell)(row);
        align(column, line(text.as_deref().unwrap_or("-"), Style::new()))
    };
    columns.iter().map(cell).collect()
}

/// Makes each column as wide as its cells, and then narrows some to leave room for the sparkline.
fn column_widths(columns: &[&Column], cells: &[Vec<Line>], screen_width: u16) -> Vec<u16> {
    let mut widths = Vec::new();
    for (index, column) in columns.iter().enumerate() {
        let widest = cells.iter().map(|row| row[index].width()).max();
        let width = widest.unwrap_or(0);
        widths.push(width.clamp(column.title.len(), column.most_width) as u16);
    }
    for (index, column) in columns.iter().enumerate() {
        if column.can_shrink {
            let lacking = SHORTEST_SPARKLINE.saturating_sub(width_left(&widths, screen_width));
            let narrowed = widths[index].saturating_sub(lacking);
            widths[index] = narrowed.max(column.title.len() as u16);
        }
    }
    widths
}

/// Returns the width that is left after the cursor's mark, the columns, and a space after each.
fn width_left(widths: &[u16], screen_width: u16) -> u16 {
    let of_columns: u16 = widths.iter().map(|width| width + 1).sum();
    screen_width.saturating_sub(of_columns + 1)
}

fn with_sparkline<'a>(row: &QueueRow, cells: Vec<Line<'a>>, look: Look, width: u16) -> Row<'a> {
    let completions = row.trend.history.iter().map(|entry| entry.completions);
    let bars = look.sparkline(completions, None, width.into());
    let bars = Cell::new(bars).style(look.style(QueueStatus::Active));
    // An active queue's text stays plain, so that the queues in trouble stand out.
    let style = match row.queue.status {
        QueueStatus::Active => Style::new(),
        status => look.style(status),
    };
    Row::new(cells.into_iter().map(Cell::new).chain([bars])).style(style)
}

fn align<'a>(column: &Column, line: Line<'a>) -> Line<'a> {
    if column.is_number {
        line.right_aligned()
    } else {
        line
    }
}
