//! Compares the times of events on different hosts, which share only the wall clock and the file.

use super::reading::Reading;
use crate::events::QUIET_S;
use crate::terms::{Ending, Fact};

/// Hosts' clocks differ, and a launcher reports late, by up to this much.
const SKEW_S: f64 = 60.0;
/// With no times, lines of one file that lie further apart than this belong to different runs. Each
/// rank of a failing job can print a stack.
const MAX_LINES_APART: u64 = 5000;
/// A program may log an exception and go on. Only a rank's prefix shows that nobody caught it.
const MAX_LINES_FROM_A_LOGGED_EXCEPTION: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Close,
    Apart,
    /// The events are in different files, and one has no wall time.
    Unknown,
}

/// Whether `effect` came at a time at which it can follow from `cause`.
pub fn link(cause: &Reading, effect: &Reading) -> Link {
    let is_close = if let (Some(causes), Some(effects)) =
        (cause.event.wall_span(), effect.event.wall_span())
    {
        let waited_s = effect.event.first.moment.at - effect.event.onset;
        effects.start >= causes.start - SKEW_S && effects.start - waited_s <= causes.end + QUIET_S
    } else if cause.event.first.input == effect.event.first.input {
        let may_have_been_caught =
            Ending::of(&cause.facts) == Some(Ending::Exception) && !cause.facts.has(Fact::Rank);
        let limit = if may_have_been_caught {
            MAX_LINES_FROM_A_LOGGED_EXCEPTION
        } else {
            MAX_LINES_APART
        };
        effect.event.first.line <= cause.event.last_line + limit
            && cause.event.first.line <= effect.event.first.line + limit
    } else {
        return Link::Unknown;
    };
    if is_close { Link::Close } else { Link::Apart }
}

/// False if nothing shows the order.
pub fn is_printed_before(one: &Reading, other: &Reading) -> bool {
    let one = &one.event.first;
    let other = &other.event.first;
    match (one.moment.wall, other.moment.wall) {
        // PyTorch's fractions of a second do not belong to its seconds.
        (Some(one), Some(other)) if (one - other).abs() >= 1.0 => one < other,
        _ => one.input == other.input && one.line < other.line,
    }
}
