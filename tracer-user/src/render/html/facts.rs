//! Shows what a run could observe, and which queues were slowest.

use std::cmp::Reverse;
use std::io;
use std::time::Duration;

use maud::{Markup, html};
use qptrace_detect::{Queue, Summary};
use qptrace_trace::{BootTime, Hook, Latency};

use super::{list, or_dash, table};
use crate::render::names::{self, counted};
use crate::render::{latency, prose, text};

const MOST_SLOW_QUEUES: usize = 10;

/// Returns the notes on coverage, with the tables of queues and hooks folded away below them.
pub fn coverage(summary: &Summary) -> io::Result<Markup> {
    let mut queues = Vec::new();
    text::queues(&mut queues, summary, false, None)?;
    let hooks = &summary.coverage.hooks;
    Ok(html! {
        (list(&[text::coverage(summary), text::notes(summary)].concat()))
        @if !summary.queues.is_empty() {
            details {
                summary { (counted(summary.queues.len(), "queue")) }
                pre { (String::from_utf8_lossy(&queues)) }
            }
        }
        @if !hooks.is_empty() {
            details {
                summary { (counted(hooks.len(), "hook")) }
                (table(&["Hook", "Status", "Probe", "Hits", "Missed"], hooks.iter().map(hook_row)))
            }
        }
    })
}

fn hook_row(hook: &Hook) -> [String; 5] {
    [
        hook.name.clone(),
        format!("{:?}", hook.status).to_lowercase(),
        or_dash(hook.probe.as_ref()),
        or_dash(hook.hits),
        or_dash(hook.missed),
    ]
}

/// Returns the longest time that the queue waited for a completion, as sampled or as timed.
fn slowness(queue: &Queue, now: BootTime) -> Duration {
    let latency = queue.sample.latency.as_ref();
    let timed = latency.map(|latency| Duration::from_nanos(latency.max_ns));
    timed.max(queue.longest_wait(now)).unwrap_or_default()
}

/// Returns the table of the queues that waited longest for a completion, stalled or not.
pub fn slowest_queues(summary: &Summary) -> Markup {
    let mut queues: Vec<_> = summary.queues.iter().map(|(queue, _)| *queue).collect();
    queues.retain(|queue| !slowness(queue, summary.now).is_zero());
    queues.sort_by_key(|queue| Reverse(slowness(queue, summary.now)));
    queues.truncate(MOST_SLOW_QUEUES);
    let has_latencies = queues.iter().any(|queue| queue.sample.latency.is_some());
    let mut columns = vec!["Queue", "Serves", "Longest wait"];
    if has_latencies {
        columns.extend(["Timed", "p50", "p99", "Longest timed"]);
    }
    let rows = queues.iter().map(|queue| {
        let mut cells = vec![
            names::queue_in_full(&queue.info),
            or_dash(queue.info.serves.as_deref().map(prose::serves)),
            or_dash(queue.longest_wait(summary.now).map(names::duration)),
        ];
        if has_latencies {
            cells.extend(latency_cells(queue.sample.latency.as_deref()));
        }
        cells
    });
    html! {
        @if !queues.is_empty() {
            h2 { "The slowest queues" }
            (table(&columns, rows))
        }
    }
}

fn latency_cells(timed: Option<&Latency>) -> [String; 4] {
    [
        or_dash(timed.map(|timed| timed.samples)),
        or_dash(timed.map(|timed| latency::time(timed.p50_ns))),
        or_dash(timed.map(|timed| latency::time(timed.p99_ns))),
        or_dash(timed.map(|timed| latency::time(timed.max_ns))),
    ]
}
