//! Checks that all formats of a report agree.

use super::Outcome;
use super::made_up::assert_says;

pub const FORMATS: [&[&str]; 7] = [
    &[],
    &["--list"],
    &["--list", "--json"],
    &["--json"],
    &["--format", "html"],
    &["--format", "csv"],
    &["--format", "perfetto"],
];

/// Runs `report` on `input` with these flags, once for each format.
#[track_caller]
pub fn assert_in_every_format<T: ?Sized>(
    report: fn(&T, &[&str]) -> Outcome,
    input: &T,
    flags: &[&str],
    status: i32,
    words: &[&str],
) {
    for format in FORMATS {
        let outcome = report(input, &[flags, format].concat());
        assert_eq!(
            outcome.status,
            Some(status),
            "{format:?}: {}",
            outcome.stdout
        );
        assert_says(&outcome.stdout, words);
    }
}
