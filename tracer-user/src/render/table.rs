//! Columns of text.

use std::io::{self, IsTerminal, Write};

use unicode_width::UnicodeWidthStr;

use super::terminal::printable;

/// That of standard output, if it is a terminal.
pub fn terminal_width() -> Option<usize> {
    let size = io::stdout()
        .is_terminal()
        .then(ratatui::crossterm::terminal::window_size)?;
    Some(size.ok()?.columns.into()).filter(|width| *width > 0)
}

/// Leaves out columns until the table fits, in the order of `spare`, which has their titles.
pub fn fit(rows: &mut [Vec<String>], width: Option<usize>, spare: &[&str]) {
    for title in spare {
        let needed: usize = widths(rows).iter().flatten().map(|width| width + 2).sum();
        if width.is_none_or(|width| needed <= width + 2) {
            return;
        }
        if let Some(column) = rows
            .first()
            .and_then(|row| row.iter().position(|cell| cell == title))
        {
            rows.iter_mut()
                .filter(|row| column < row.len())
                .for_each(|row| drop(row.remove(column)));
        }
    }
}

/// `None` for a column that holds nothing but dashes.
fn widths(rows: &[Vec<String>]) -> Vec<Option<usize>> {
    let width = |column: usize| {
        let cells = || rows.iter().filter_map(|row| row.get(column));
        let has_content = cells().skip(1).any(|cell| cell != "-");
        (cells().map(|cell| printable(cell).width()).max()).filter(|_| has_content)
    };
    (0..rows.first().map_or(0, Vec::len)).map(width).collect()
}

/// The first row is the heading. Columns from `first_number` on are aligned to the right, and one
/// that holds nothing but dashes is left out.
pub fn table(out: &mut impl Write, rows: &[Vec<String>], first_number: usize) -> io::Result<()> {
    let widths = widths(rows);
    for row in rows {
        let cells = row
            .iter()
            .map(|cell| printable(cell))
            .zip(&widths)
            .enumerate()
            .filter_map(|(column, (cell, &width))| {
                let padding = " ".repeat(width? - cell.width());
                Some(match column < first_number {
                    true => format!("{cell}{padding}"),
                    false => format!("{padding}{cell}"),
                })
            });
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
    }
    Ok(())
}
