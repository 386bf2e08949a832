//! The times from post to completion of one queue's requests, of which one at a time is followed.

use bytemuck::{Pod, Zeroable};

/// Times are counted in units of `1 << UNIT_BITS` nanoseconds, in `1 << STEP_BITS` buckets for each
/// doubling. The last bucket takes all times from 32 seconds on.
const UNIT_BITS: u64 = 7;
const STEP_BITS: u64 = 3;
pub const LATENCY_BUCKETS: usize = 208;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Timing {
    /// The next request is timed once the posts' history has this many steps.
    pub due_at: u64,
    /// When the timed request was posted, or 0 if no request is being timed.
    pub posted_ns: u64,
    /// The timed request's place in the ring.
    pub place: u64,
    pub sum_ns: u64,
    pub max_ns: u64,
    pub padding: [u64; 3],
    pub buckets: [u32; LATENCY_BUCKETS],
}

/// The index of the bucket for a time. For a very long time, the index lies past the last bucket.
#[inline(always)]
pub const fn latency_bucket(ns: u64) -> u64 {
    let units = ns >> UNIT_BITS;
    let doublings = (63 - (units | 1 << STEP_BITS).leading_zeros()) as u64 - STEP_BITS;
    (doublings << STEP_BITS) + (units >> doublings)
}

/// The upper bound of a bucket. Every time in the bucket is less than the bound.
pub const fn latency_bound_ns(bucket: usize) -> u64 {
    let doublings = (bucket as u64 >> STEP_BITS).saturating_sub(1);
    (bucket as u64 - (doublings << STEP_BITS) + 1) << doublings << UNIT_BITS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_meet_and_are_no_wider_than_an_eighth() {
        for bucket in 0..LATENCY_BUCKETS {
            let bound = latency_bound_ns(bucket);
            assert_eq!(
                [bound - 1, bound].map(latency_bucket),
                [0, 1].map(|next| bucket as u64 + next)
            );
            assert!(bound < 1024 || latency_bound_ns(bucket + 1) <= bound + bound / 8);
        }
    }
}
