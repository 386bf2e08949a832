//! Columns of text.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use super::terminal::printable;

/// The first row is the heading. Columns from `first_number` on are aligned to the right, and one
/// that holds nothing but dashes is left out.
pub fn table(out: &mut impl Write, rows: &[Vec<String>], first_number: usize) -> io::Result<()> {
    let rows: Vec<Vec<_>> = rows
        .iter()
        .map(|row| row.iter().map(|cell| printable(cell)).collect())
        .collect();
    let width = |column: usize| {
        let cells = || rows.iter().filter_map(|row| row.get(column));
        let has_content = cells().skip(1).any(|cell| cell != "-");
        cells()
            .map(|cell| cell.width())
            .max()
            .filter(|_| has_content)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    for row in &rows {
        let cells = row
            .iter()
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
