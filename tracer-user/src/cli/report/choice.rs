//! The flags that choose a part of the traces.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use qptrace_detect::fleet::{Digest, History, Question};
use qptrace_trace::runs::{Run, Selection};
use qptrace_trace::{Adapter, Qpn};

use crate::cli::arguments;
use crate::render::names::counted;

#[derive(clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Choice {
    /// Only the incident with this number in the list, from ten minutes before it
    #[arg(long, value_name = "N")]
    pub incident: Option<usize>,
    /// Only from then on: "2027-01-15 03:10", in UTC unless it has an offset, or 12h for that long ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Time>,
    /// Only until then
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Time>,
    /// Only this device, port or interface, such as mlx5_0, mlx5_0/1 or ib0; may be repeated
    #[arg(long = "device", value_name = "NAME")]
    devices: Vec<String>,
    /// Only the QP with this local number, in decimal or after 0x; may be repeated
    #[arg(long = "lqpn", value_name = "N", value_parser = arguments::qpn)]
    lqpns: Vec<Qpn>,
}

/// A time that the user gave to `--since` or `--until`.
#[derive(Clone, Copy)]
struct Time {
    at: Timestamp,
    /// True if the user said how long ago, as in `12h`, and gave no date.
    is_relative: bool,
}

fn time(text: &str) -> Result<Time, &'static str> {
    let absolute = absolute_time(text);
    let at = absolute.or_else(|| time_ago(text)).ok_or(
        "write a time as in \"2027-01-15 03:10\" or 2027-01-15T03:10:00Z, or how long ago, as in 12h",
    )?;
    Ok(Time {
        at,
        is_relative: absolute.is_none(),
    })
}

/// Parses a date with or without a time of day. Without an offset, it is in UTC.
fn absolute_time(text: &str) -> Option<Timestamp> {
    if let Ok(with_offset) = text.parse() {
        return Some(with_offset);
    }
    let without_offset: DateTime = text.parse().ok()?;
    TimeZone::UTC.to_timestamp(without_offset).ok()
}

/// Parses `12h` or `12h ago`.
fn time_ago(text: &str) -> Option<Timestamp> {
    let ago = arguments::duration(text.trim_end_matches("ago").trim()).ok()?;
    Timestamp::now().checked_sub(ago).ok()
}

impl Choice {
    /// Whether the user narrowed nothing down.
    pub fn is_all(&self) -> bool {
        let names_time = self.incident.is_some() || self.since.is_some() || self.until.is_some();
        !names_time && self.devices.is_empty() && self.lqpns.is_empty()
    }

    /// Returns what the flags ask about. `--since 12h` asks about the last twelve hours, and so
    /// about all of the time until `now`.
    pub fn question(&self, history: Option<&History>, now: Timestamp) -> Result<Question> {
        let reaches_present = self.since.is_some_and(|since| since.is_relative);
        let until = self.until.map(|until| until.at);
        Ok(Question {
            selection: self.selection(history)?,
            since: self.since.map(|since| since.at),
            until: until.or(reaches_present.then_some(now)),
            ..Question::default()
        })
    }

    /// Returns the part of the traces to replay. With `--incident`, `--since` and `--until` move
    /// the ends of that incident.
    fn selection(&self, history: Option<&History>) -> Result<Selection> {
        let mut since = self.since.map(|since| since.at);
        let mut until = self.until.map(|until| until.at);
        if let Some(number) = self.incident
            && let Some(history) = history
        {
            let (from, to) = history.around(number).with_context(|| {
                let count = counted(history.count, "incident");
                format!(
                    "there is no incident {number}: these traces have {count}, which --list shows"
                )
            })?;
            since = since.or(Some(from));
            until = until.or(Some(to));
        }
        if let Some((since, until)) = since.zip(until) {
            ensure!(
                since <= until,
                "the selection would begin at {since:.0}, after its end at {until:.0}"
            );
        }
        Ok(Selection {
            since,
            until,
            devices: self.devices.clone(),
            lqpns: self.lqpns.clone(),
        })
    }
}

/// Fails if no run knows a selected device. A list replays nothing, so only this check can tell a
/// mistyped device from a device that had no incident.
pub fn check_devices(selection: &Selection, history: &History, runs: &[Run]) -> Result<()> {
    let adapters = || runs.iter().flat_map(|run| &run.header.adapters);
    for name in &selection.devices {
        let only_device = Selection {
            devices: vec![name.clone()],
            ..Selection::default()
        };
        let has_name = |adapter: &Adapter| {
            only_device.has_place(&adapter.device, None, None) || adapter.ipoib.contains_key(name)
        };
        let has_incident = |run: &Digest| {
            run.parts
                .iter()
                .any(|part| run.selected_spells(part, &only_device).next().is_some())
        };
        if !adapters().any(has_name) && !history.runs.iter().any(has_incident) {
            let known: BTreeSet<_> = adapters().map(|adapter| adapter.device.as_str()).collect();
            bail!(
                "no run began with a device {name}, and no incident is about one; they have {}",
                Vec::from_iter(known).join(", ")
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_utc_unless_it_says_otherwise_and_a_duration_lies_back() {
        let time = |text| time(text).map(|time| time.at);
        let expected = "2027-01-15T03:10:00Z".parse().ok();
        for text in [
            "2027-01-15 03:10",
            "2027-01-15T03:10Z",
            "2027-01-15T04:10:00+01:00",
        ] {
            assert_eq!(time(text).ok(), expected, "{text}");
        }
        assert_eq!(time("2027-01-15").ok(), "2027-01-15T00:00:00Z".parse().ok());
        assert!(time("12h ago").unwrap() < time("11h").unwrap());
        assert!(time("03:10").is_err() && time("12").is_err());
    }
}
