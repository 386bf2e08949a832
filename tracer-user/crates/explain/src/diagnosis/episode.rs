//! Groups events into episodes: one boot of one host, with no long quiet inside.

use std::collections::HashSet;

use crate::events::{FoldedEvent, QUIET_S};
use crate::terms::{Fact, Kind};

/// A driver answers the watchdog within this time.
const WATCHDOG_ANSWER_S: f64 = 10.0;

/// Sorts the events by boot, and by onset within each boot.
pub fn put_in_order(events: &mut Vec<FoldedEvent>) {
    drop_quotations_of_real_lines(events);
    events.sort_by_key(|event| event.first.boot);
    let position = |event: &FoldedEvent| (event.first.input, event.first.line);
    for boot in events.chunk_by_mut(|one, next| one.first.boot == next.first.boot) {
        share_onset_with_watchdogs(boot);
        boot.sort_by(|one, other| {
            let by_onset = one.onset.total_cmp(&other.onset);
            by_onset.then(position(one).cmp(&position(other)))
        });
    }
}

/// Cuts events that are in order into episodes.
pub fn split(events: &[FoldedEvent]) -> Vec<Vec<&FoldedEvent>> {
    let mut episodes: Vec<Vec<&FoldedEvent>> = Vec::new();
    let mut end = f64::MIN;
    for event in events {
        if let Some(episode) = episodes.last_mut()
            && episode[0].first.boot == event.first.boot
            && event.onset - end <= QUIET_S
        {
            episode.push(event);
            end = end.max(event.last_at);
        } else {
            episodes.push(vec![event]);
            end = event.last_at;
        }
    }
    episodes
}

/// People quote a message in their text, and then paste the log that has it.
fn drop_quotations_of_real_lines(events: &mut Vec<FoldedEvent>) {
    let real_kinds: HashSet<_> = events
        .iter()
        .filter(|event| !event.first.is_quoted)
        .map(|event| event.kind)
        .collect();
    events.retain(|event| !event.first.is_quoted || !real_kinds.contains(&event.kind));
}

/// The watchdog and the driver's answer are one timeout, and either may say how long it had lasted.
fn share_onset_with_watchdogs(events: &mut [FoldedEvent]) {
    for watchdog in 0..events.len() {
        if events[watchdog].kind != Kind::NetdevWatchdog {
            continue;
        }
        if let Some(answer) = events
            .iter()
            .position(|event| answers(event, &events[watchdog]))
        {
            let onset = events[watchdog].onset.min(events[answer].onset);
            events[watchdog].onset = onset;
            events[answer].onset = onset;
        }
    }
}

fn answers(event: &FoldedEvent, watchdog: &FoldedEvent) -> bool {
    let printed = &event.first.moment;
    let barked = &watchdog.first.moment;
    matches!(event.kind, Kind::IpoibTxTimeout | Kind::Mlx5TxTimeout)
        && !event.facts.contradicts(&watchdog.facts, &[Fact::Netdev])
        && (printed.at - barked.at).abs() <= WATCHDOG_ANSWER_S + printed.doubt(barked)
}
