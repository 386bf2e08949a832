//! Fills in the sentences with which families describe an event.
//!
//! | In a template | Gives |
//! |---|---|
//! | `{name}` | the first value of a [`Fact`], printed or derived, or a [`Phrase`] |
//! | `{name*}` | the first few values of a printed fact |
//! | `{name\|text}` | `text`, if the fact has no value |
//! | `[...]` | nothing, if a fact inside has no value |
//!
//! A note or a step that lacks a value outside brackets is left out whole. A test checks that every
//! name in the families' templates exists, so a sentence is never lost to a misspelling.

use super::reading::Reading;
use crate::terms::{Fact, Value};

const SHOWN_VALUES: usize = 3;

/// Words that are put together from whichever of several facts an event has.
#[derive(Clone, Copy, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub enum Phrase {
    /// The interface, the RDMA device or the PCI address.
    Device,
    /// The driver and its PCI address.
    Adapter,
    /// The user of a queue, and the device that it is on.
    Consumer,
    /// The peer, by name, GID or LID.
    FarEnd,
    /// The errno and its name, or else the fact `error`.
    Error,
    /// The words of `strerror` and the errno, as far as the message has them.
    Why,
    /// The rank and the host of a job's process.
    Who,
}

/// `None` if the template needs a value that the reading lacks.
pub fn fill(template: &str, reading: &Reading) -> Option<String> {
    let mut text = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('[') {
        let (optional, after) = after.split_once(']')?;
        text += &substitute(before, reading)?;
        text += &substitute(optional, reading).unwrap_or_default();
        rest = after;
    }
    Some(text + &substitute(rest, reading)?)
}

fn substitute(template: &str, reading: &Reading) -> Option<String> {
    let mut text = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('{') {
        let (field, after) = after.split_once('}')?;
        text += before;
        text += &match field.split_once('|') {
            Some((name, fallback)) => named_value(name, reading).unwrap_or(fallback.to_owned()),
            None => named_value(field, reading)?,
        };
        rest = after;
    }
    Some(text + rest)
}

fn named_value(name: &str, reading: &Reading) -> Option<String> {
    if let Some(name) = name.strip_suffix('*') {
        all_values(name.parse().ok()?, reading)
    } else if let Ok(phrase) = name.parse() {
        words(phrase, reading)
    } else {
        first_value(name.parse().ok()?, reading)
    }
}

fn all_values(fact: Fact, reading: &Reading) -> Option<String> {
    let values: Vec<_> = reading.facts.all(fact).map(Value::to_string).collect();
    match values.len() {
        0 => None,
        1..=SHOWN_VALUES => Some(values.join(", ")),
        _ => Some(values[..SHOWN_VALUES].join(", ") + " and more"),
    }
}

fn first_value(fact: Fact, reading: &Reading) -> Option<String> {
    if let Some(printed) = reading.facts.get(fact) {
        return Some(printed.to_string());
    }
    match reading.derived(fact)? {
        serde_json::Value::String(text) => Some(text.clone()),
        serde_json::Value::Null => None,
        other => Some(other.to_string()),
    }
}

fn words(phrase: Phrase, reading: &Reading) -> Option<String> {
    let choices: &[&str] = match phrase {
        Phrase::Device => &["{netdev}", "{ibdev}", "{pci}"],
        Phrase::Adapter => &["{driver} {pci}", "{ibdev}", "{pci}", "{driver}"],
        Phrase::Consumer => &[
            "{controller}[ on {ibdev}]",
            "{netdev}[ on {ibdev}]",
            "{ulp}[ on {ibdev}]",
            "{device|a consumer}",
        ],
        Phrase::FarEnd => &["{peer*}", "{remote_gid*}", "LID {remote_lid*}"],
        Phrase::Why => &["{error_text}[ (errno {errno})]", "error {error}"],
        Phrase::Who if reading.facts.all(Fact::Rank).count() > 1 => match reading.boot.host {
            Some(_) => &["ranks {rank*} on {host}"],
            None => &["ranks {rank*}[ (the first on {host})]"],
        },
        Phrase::Who => &["rank {rank}[ on {host}]", "a process on {host}", "the job"],
        Phrase::Error if reading.facts.has(Fact::Errno) => &["{errno}[ ({errno_name})]"],
        Phrase::Error => return first_value(Fact::Error, reading),
    };
    choices.iter().find_map(|choice| fill(choice, reading))
}
