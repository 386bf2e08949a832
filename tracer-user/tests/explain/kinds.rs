//! Each kind of event, in each of its formats.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::{explain, first};

pub struct Case {
    pub kind: &'static str,
    related: Value,
    pub values: Map<String, Value>,
    pub lines: Vec<&'static str>,
}

pub fn cases() -> Vec<Case> {
    let parse = |case: &'static str| {
        let mut lines = case.lines().filter(|line| !line.is_empty());
        let (kind, rest) = lines.next()?.split_once(' ')?;
        let (related, values) = rest.split_once(' ')?;
        let (related, values) = (related.parse().ok()?, values.parse().ok()?);
        Some(Case {
            kind,
            related,
            values,
            lines: lines.collect(),
        })
    };
    let cases = include_str!("kinds.txt").split("\n= ").skip(1);
    cases
        .map(|case| parse(case).unwrap_or_else(|| panic!("malformed case: {case}")))
        .collect()
}

#[test]
fn each_format_gives_its_kind_and_values() {
    let mut wrong = Vec::new();
    for case in cases() {
        let explanation = explain(case.lines.join("\n"));
        if explanation["diagnosis"]["first_event"].is_null() {
            wrong.push(format!("{}: no event", case.lines[0]));
            continue;
        }
        let event = first(&explanation);
        let has = |(name, value): (&String, &Value)| {
            [&event["facts"], &event["derived"]]
                .iter()
                .any(|part| part.get(name) == Some(value))
        };
        if event["kind"] != case.kind
            || explanation["rdma_related"] != case.related
            || !case.values.iter().all(has)
        {
            wrong.push(format!("{}: {event}", case.lines[0]));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n\n"));
}

#[test]
fn the_manual_lists_exactly_the_kinds_that_have_cases() {
    let manual = include_str!("../../../docs/explain.md");
    let table = manual
        .split("\n## ")
        .find(|section| section.starts_with("Kinds"))
        .expect("the manual lists the kinds");
    let rows = table.lines().filter(|line| line.starts_with('|'));
    let listed: BTreeSet<_> = rows
        .flat_map(|row| row.split('`').skip(1).step_by(2))
        .collect();
    assert_eq!(listed, cases().iter().map(|case| case.kind).collect());
}
