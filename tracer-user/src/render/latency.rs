//! Writes times that are too short for [`names::duration`](super::names::duration).

/// Returns a time to about two digits: `850ns`, `12us`, `3.4ms`, `2.0s`.
pub fn time(nanos: u64) -> String {
    let (amount, unit) = match nanos {
        ..1_000 => return format!("{nanos}ns"),
        1_000..1_000_000 => (nanos as f64 / 1e3, "us"),
        1_000_000..1_000_000_000 => (nanos as f64 / 1e6, "ms"),
        _ => (nanos as f64 / 1e9, "s"),
    };
    if amount < 9.95 {
        format!("{amount:.1}{unit}")
    } else {
        format!("{amount:.0}{unit}")
    }
}
