//! What the explanation calls each input, host and rank.

use std::collections::BTreeSet;

use super::reading::Reading;
use crate::events::Boot;
use crate::terms::Fact;

/// A longer list ends in a count.
const SHOWN_NAMES: usize = 6;

pub struct Names<'a> {
    inputs: &'a [String],
    /// Some line of some input names its host.
    pub log_names_hosts: bool,
}

impl<'a> Names<'a> {
    pub fn new(inputs: &'a [String], boots: &[Boot]) -> Self {
        Self {
            inputs,
            log_names_hosts: boots.iter().any(|boot| boot.host.is_some()),
        }
    }

    /// The name of an input. A single input needs none.
    pub fn file(&self, input: usize) -> Option<String> {
        if self.inputs.len() < 2 {
            return None;
        }
        self.inputs.get(input).cloned()
    }

    /// The host of an event, which may be known only through the event's rank.
    pub fn host_of(&self, reading: &Reading) -> Option<String> {
        let named = reading.facts.text(Fact::Host).map(str::to_owned);
        named.or_else(|| self.host(reading.boot))
    }

    /// A node's own log often lacks the node's name. Then the path of its file stands in.
    pub fn host(&self, boot: &Boot) -> Option<String> {
        if self.log_names_hosts {
            return boot.host.clone();
        }
        let path = self.file(boot.input?)?;
        // The slash tells a path from a host's name.
        if path.contains('/') {
            Some(path)
        } else {
            Some(format!("./{path}"))
        }
    }
}

pub fn listed(names: &BTreeSet<String>) -> String {
    shortened(&Vec::from_iter(names.iter().cloned()))
}

/// `rank 3`, or `ranks 0-2, 5`. The ranks are in order.
pub fn ranks_named(ranks: &[i64]) -> String {
    if let [rank] = ranks {
        return format!("rank {rank}");
    }
    let runs = ranks.chunk_by(|one, next| one.checked_add(1) == Some(*next));
    let runs: Vec<_> = runs
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        })
        .collect();
    format!("ranks {}", shortened(&runs))
}

fn shortened(names: &[String]) -> String {
    if names.len() <= SHOWN_NAMES {
        return names.join(", ");
    }
    let more = names.len() - SHOWN_NAMES;
    format!("{} and {more} more", names[..SHOWN_NAMES].join(", "))
}
