//! Each module's layout: where it came from, what it lacks, and what it can show.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Readers;
use crate::rdma::Visibility;

#[derive(Serialize)]
pub struct LayoutReport {
    pub module: String,
    /// As in [`Module::layout`](qptrace_trace::Module::layout).
    pub layout: Option<String>,
    /// The layout has met live objects, and fitted them.
    pub checked: bool,
    /// Why the search found no more.
    pub gaps: Vec<String>,
    /// What can be read of the module's queues. `None` for a module that has no queues.
    #[serde(skip)]
    pub queues: Option<Queues>,
    /// The offset of each member, and the size of each whole struct.
    pub offsets: BTreeMap<&'static str, u32>,
    /// The offsets that no traffic has confirmed yet.
    pub provisional: BTreeSet<&'static str>,
}

#[derive(Clone, Copy)]
pub enum Queues {
    Unreadable,
    Verbs(Visibility),
    Netdev(Visibility),
}

fn queues_of(readers: &Readers, module: &str) -> Option<Queues> {
    match readers.verbs.get(module) {
        Some(Ok(driver)) if readers.core.is_some() => Some(Queues::Verbs(driver.visibility())),
        Some(_) => Some(Queues::Unreadable),
        None => match readers.netdev_driver(module)? {
            Ok(driver) => Some(Queues::Netdev(driver.visibility())),
            Err(_) => Some(Queues::Unreadable),
        },
    }
}

/// A report for each module that is loaded.
pub fn of(readers: &Readers) -> Vec<LayoutReport> {
    let layouts = &readers.layouts;
    let report = |module: &qptrace_trace::Module| {
        let misses = layouts.misses.get(&module.name).into_iter().flatten();
        let paths = super::paths_of(&module.name);
        LayoutReport {
            module: module.name.clone(),
            layout: module.layout.clone(),
            checked: layouts.resolver.is_tested(&module.name),
            gaps: misses.map(ToString::to_string).collect(),
            queues: queues_of(readers, &module.name),
            provisional: super::paths_of(&module.name)
                .filter(|path| layouts.resolver.is_provisional(path))
                .collect(),
            offsets: paths
                .filter_map(|path| Some((path, layouts.layout.get(path)?.measure(path))))
                .collect(),
        }
    };
    layouts.modules.iter().map(report).collect()
}
