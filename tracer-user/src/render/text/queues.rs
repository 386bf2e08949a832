//! Writes the table of queues.

use std::collections::BTreeMap;
use std::io::{self, Write};

use qptrace_detect::{Queue, QueueStatus, Summary};
use qptrace_trace::{Counts, QueueInfo};

use crate::render::names;
use crate::render::table::{fit, table};

/// With more queues than this, the table keeps the queues that matter most.
const MOST_ROWS: usize = 40;
/// The column at which the numbers begin.
const FIRST_NUMBER: &str = "RING";
const HEADING: [&str; 13] = [
    "QUEUE",
    "TYPE",
    "OWNER",
    "SERVES",
    "PEER",
    "STATE",
    FIRST_NUMBER,
    "POSTED",
    "SIGNALED",
    "REFUSED",
    "COMPLETED",
    "RECEIVED",
    "ERRORS",
];
/// A narrow terminal loses these columns, in this order.
const SPARE_COLUMNS: [&str; 8] = [
    "SIGNALED",
    "REFUSED",
    "TYPE",
    "RECEIVED",
    "COMPLETED",
    "PEER",
    "SERVES",
    "POSTED",
];

/// Writes the table. With `show_all`, no row and no column is left out, whatever the `width`.
pub fn queues(
    out: &mut impl Write,
    summary: &Summary,
    show_all: bool,
    width: Option<usize>,
) -> io::Result<()> {
    let mut queues = summary.queues.clone();
    queues.sort_by_key(|(queue, status)| importance(queue, *status));
    let most_rows = if show_all { usize::MAX } else { MOST_ROWS };
    let (shown, hidden) = queues.split_at(queues.len().min(most_rows));

    let mut rows = vec![HEADING.map(str::to_owned).to_vec()];
    rows.extend(shown.iter().map(|(queue, status)| row(queue, *status)));
    if !show_all && let Some(width) = width {
        fit(&mut rows, width, &SPARE_COLUMNS);
    }
    let first_number = rows[0].iter().position(|title| title == FIRST_NUMBER);
    table(out, &rows, first_number.unwrap_or_default())?;
    if !hidden.is_empty() {
        let statuses = count_statuses(hidden.iter().map(|(_, status)| *status));
        let count = hidden.len();
        writeln!(out, "and {count} more ({statuses}); --all shows them")?;
    }
    Ok(())
}

/// Returns a key that sorts first the queues with a finding, then those in trouble, and then those
/// that have sent something.
fn importance(queue: &Queue, status: QueueStatus) -> impl Ord + use<> {
    let trouble = status.min(QueueStatus::Active);
    let is_unused = queue.sample.counts.posted().unwrap_or(0) == 0;
    (!queue.has_had_finding, trouble, is_unused)
}

/// Returns a text such as `2 active, 30 idle`.
fn count_statuses(statuses: impl Iterator<Item = QueueStatus>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for status in statuses {
        *counts.entry(status).or_default() += 1;
    }
    let parts: Vec<_> = counts
        .iter()
        .map(|(status, count)| format!("{count} {}", status.name()))
        .collect();
    parts.join(", ")
}

/// Returns a queue's cells, in the order of [`HEADING`]. A dash stands for what is unknown.
fn row(queue: &Queue, status: QueueStatus) -> Vec<String> {
    let info = &queue.info;
    let counts = queue.sample.counts.unpack();
    let ring = queue.sample.ring;
    let cells = [
        Some(name_with_generation(info)),
        names::text(&info.qp_type),
        names::owner(info),
        served(info),
        names::text(&info.peer),
        Some(status.name().to_owned()),
        ring.map(|ring| format!("{}/{}", ring.outstanding, ring.capacity)),
        names::text(&counts.send.posted),
        names::text(&counts.send.signaled),
        names::text(&counts.send.post_errors),
        names::text(&counts.send.completions.completed),
        names::text(&counts.recv.completed),
        names::text(&completion_errors(&counts)),
    ];
    cells.map(|cell| cell.unwrap_or("-".to_owned())).into()
}

fn name_with_generation(info: &QueueInfo) -> String {
    match info.generation {
        0 => names::queue(info),
        generation => format!("{} gen {generation}", names::queue(info)),
    }
}

/// Returns what the queue serves, unless that is an interface, which the queue's name shows.
fn served(info: &QueueInfo) -> Option<String> {
    if info.netdev.is_some() {
        return None;
    }
    Some(info.serves.as_ref()?.name().to_owned())
}

/// Returns the failed completions of both sides, if both sides were counted.
fn completion_errors(counts: &Counts) -> Option<u64> {
    let of_sends = counts.send.completions.completion_errors?;
    let of_receives = counts.recv.completion_errors?;
    Some(of_sends + of_receives + counts.errors_of_unknown_side)
}
