//! A consumer's layout: where it came from, and what it lacks.

use std::collections::BTreeMap;

use serde::Serialize;

use super::consumer::Consumer;
use crate::rdma::discovery::Miss;

#[derive(Serialize)]
pub struct StorageLayout {
    pub module: &'static str,
    /// As in [`Module::layout`](qptrace_trace::Module::layout).
    pub layout: Option<String>,
    /// Enough is known to tell whether a client has lost its connection.
    pub readable: bool,
    /// Why the search found no more.
    pub gaps: Vec<String>,
    /// The offset of each member, and the size of each whole struct.
    pub offsets: BTreeMap<&'static str, u32>,
}

impl StorageLayout {
    pub(super) fn of(consumer: &Consumer) -> Self {
        let mut origins = Vec::from_iter(consumer.origin);
        if consumer.discovery.has_found_any {
            origins.push("discovery");
        }
        // A step that failed only for want of an earlier one, or of objects, is left out.
        let misses = consumer.discovery.misses.values();
        let misses = misses.filter(|miss| !matches!(miss, Miss::Needs(_) | Miss::NoObjects(_)));
        let mut gaps: Vec<_> = misses.map(ToString::to_string).collect();
        gaps.dedup();
        let sets = consumer.spec.fields.iter();
        let paths = sets.flat_map(|set| set.paths());
        let offset = |path| Some((path, consumer.layout.get(path)?.measure(path)));
        Self {
            module: consumer.spec.module,
            layout: (!origins.is_empty()).then(|| origins.join("+")),
            readable: consumer.has_reader(),
            gaps,
            offsets: paths.filter_map(offset).collect(),
        }
    }
}
