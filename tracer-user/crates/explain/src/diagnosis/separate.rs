//! Parts an episode in which the adapter's trouble and a consumer's are separate incidents.

use super::reading::{Concern, Reading};
use crate::events::FoldedEvent;

/// What the adapter's trouble broke has begun to fail this soon after that trouble.
const MARGIN_S: f64 = 5.0;
/// Consumers notice within this time, and their onsets do not all show their waits.
const SLOWEST_CONSUMER_S: f64 = 300.0;

/// Returns what came before the adapter's trouble, with it, and after it. No part is empty.
pub fn into_incidents<'a>(episode: &[Reading<'a>]) -> Vec<Vec<&'a FoldedEvent>> {
    let events: Vec<_> = episode.iter().map(|reading| reading.event).collect();
    let trouble: Vec<_> = episode
        .iter()
        .filter(|reading| reading.concern != Concern::Other && reading.layer.hits_whole_adapter())
        .collect();
    if trouble.is_empty() || events.iter().any(|event| !event.first.moment.is_measured) {
        return vec![events];
    }
    let onsets = trouble.iter().map(|reading| reading.event.onset);
    let began = onsets.fold(f64::MAX, f64::min) - MARGIN_S;
    let ends = trouble.iter().map(|reading| reading.event.last_at);
    let ended = ends.fold(f64::MIN, f64::max) + MARGIN_S;

    // A peer's refusal shows that the adapter and the path worked at that time.
    let mut refusals = episode
        .iter()
        .filter(|reading| reading.peer_answered)
        .map(|reading| reading.event.onset);
    let worked_until = refusals
        .clone()
        .filter(|at| *at < began)
        .fold(f64::MIN, f64::max);
    let passed_quietly =
        trouble.iter().all(|reading| reading.has_passed) && is_quiet_after(&events, ended);
    let worked_again = passed_quietly || refusals.any(|at| at > ended);

    let [mut before, mut during, mut after] = Default::default();
    for event in events {
        let part: &mut Vec<_> = if event.onset <= worked_until {
            &mut before
        } else if event.onset > ended && worked_again {
            &mut after
        } else {
            &mut during
        };
        part.push(event);
    }
    let mut parts = vec![before, during, after];
    parts.retain(|part| !part.is_empty());
    parts
}

/// Whether, for as long as a consumer may take to notice, no event began or went on.
fn is_quiet_after(events: &[&FoldedEvent], ended: f64) -> bool {
    let quiet_until = ended + SLOWEST_CONSUMER_S;
    events.iter().all(|event| {
        if event.onset > ended {
            event.onset > quiet_until
        } else {
            event.last_at <= quiet_until
        }
    })
}
