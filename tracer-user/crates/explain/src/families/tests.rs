//! Formats and templates are text that the compiler does not read, so these tests do.

use std::fs;

use regex::Regex;

use crate::diagnosis::template::Phrase;
use crate::matching::Format;
use crate::terms::Fact;

#[test]
fn every_format_compiles_and_has_anchors_that_are_worth_a_search() {
    for rule in super::rules() {
        Format::new(rule.format);
        let mut anchors = rule.anchors.split(' ');
        assert!(anchors.all(|anchor| anchor.len() >= 3), "{}", rule.anchors);
    }
}

/// The names that templates in this source use, and that are neither a fact nor a phrase.
fn unknown_names(source: &str) -> Vec<String> {
    let field = Regex::new(r"\{([a-z]\w*)(\*?)[|}]").unwrap();
    let mut unknown = Vec::new();
    for found in field.captures_iter(source) {
        let (_, [name, all_values]) = found.extract();
        let is_phrase = all_values.is_empty() && name.parse::<Phrase>().is_ok();
        if !is_phrase && name.parse::<Fact>().is_err() {
            unknown.push(name.to_owned());
        }
    }
    unknown
}

#[test]
fn every_name_in_a_template_is_a_fact_or_a_phrase() {
    let misspelled = "{netdev}: failed[ on {qpnn*}][ of {device*}] for {consumer|somebody}";
    assert_eq!(unknown_names(misspelled), ["qpnn", "device"]);
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/families")).unwrap() {
        let path = entry.unwrap().path();
        if !path.ends_with("tests.rs") {
            let unknown = unknown_names(&fs::read_to_string(&path).unwrap());
            assert!(unknown.is_empty(), "{}: {unknown:?}", path.display());
        }
    }
}
