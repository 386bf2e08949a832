//! Chooses the piece to delete when a trace has reached its size limit.

/// What the choice needs to know of a piece.
#[derive(Clone, Copy)]
pub struct Contents {
    pub number: u32,
    /// The gravity of the gravest finding that was made or changed in the piece.
    pub gravity: Option<u8>,
}

impl Contents {
    fn is_at_or_beside(&self, other: &Self) -> bool {
        self.number.abs_diff(other.number) <= 1
    }
}

/// A piece is worth the gravest finding in it or beside it. A finding beside it counts a little less.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Worth {
    gravity: Option<u8>,
    holds_the_finding: bool,
}

/// The index in `closed` of the oldest piece among those of the least worth. The three pieces around
/// the first of the gravest findings are never chosen, and neither is the newest closed piece.
pub fn most_expendable(closed: &[Contents], open: Contents) -> Option<usize> {
    let all = closed.iter().chain([&open]);
    let with_findings: Vec<_> = all.filter(|piece| piece.gravity.is_some()).collect();
    // Of equals, `max_by_key` gives the last, so the list is reversed to get the first.
    let gravest = with_findings.iter().rev().max_by_key(|piece| piece.gravity);
    let worth = |piece: &Contents| {
        let near = with_findings
            .iter()
            .filter(|other| other.is_at_or_beside(piece));
        near.map(|other| Worth {
            gravity: other.gravity,
            holds_the_finding: other.number == piece.number,
        })
        .max()
    };

    // The newest piece may turn out to be the one before a finding.
    let (_newest, older) = closed.split_last()?;
    let (index, _) = older
        .iter()
        .enumerate()
        .filter(|(_, piece)| gravest.is_none_or(|gravest| !gravest.is_at_or_beside(piece)))
        .min_by_key(|(_, piece)| worth(piece))?;
    Some(index)
}
