//! The caches that keep a pass cheap. None of them may change a record.
//!
//! The product always runs with all of them. They can be switched off so that a test can compare
//! the records, and so that `cargo xtask bench caches` can show what each is worth.

use qptrace_target::prefetch::Savings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Caches {
    /// The words that a ring or a CQ read in the last pass are fetched ahead, in batches.
    pub fetch_ahead: bool,
    /// An idle queue is not decoded, and no sample is made of it, while its words stay the same.
    pub resting_queues: bool,
    /// An empty CQ is not decoded while its words stay the same.
    pub resting_cqs: bool,
    /// A CQ that has moved is first checked by the last byte of each new entry, in batches.
    pub quick_checks: bool,
}

impl Caches {
    pub const ALL: Self = Self {
        fetch_ahead: true,
        resting_queues: true,
        resting_cqs: true,
        quick_checks: true,
    };

    pub(super) fn for_queues(self) -> Savings {
        Savings {
            fetch_ahead: self.fetch_ahead,
            skip_unchanged: self.resting_queues,
        }
    }

    pub(super) fn for_cqs(self) -> Savings {
        Savings {
            fetch_ahead: self.fetch_ahead,
            skip_unchanged: self.resting_cqs,
        }
    }
}
