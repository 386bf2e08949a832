//! How long a queue's requests take, from their post to the poll that finds them complete.

use serde::{Deserialize, Serialize};

/// The times of the requests that were timed since qptrace attached.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    pub samples: u64,
    /// Each percentile is the upper bound of its bucket, and so up to an eighth too high.
    pub p50_ns: u64,
    pub p99_ns: u64,
    pub max_ns: u64,
    pub sum_ns: u64,
    /// The buckets that are not empty, in order. Each is its upper bound in nanoseconds, and the
    /// number of requests whose time lies between the bound before and that one.
    pub buckets: Vec<(u64, u64)>,
}

impl Latency {
    /// `None` if nothing was timed.
    pub fn new(buckets: Vec<(u64, u64)>, sum_ns: u64, max_ns: u64) -> Option<Self> {
        let samples = buckets
            .iter()
            .map(|(_, count)| *count)
            .fold(0, u64::saturating_add);
        let percentile = |percent: u128| {
            let mut left = (u128::from(samples) * percent).div_ceil(100);
            for &(bound, count) in &buckets {
                left = left.saturating_sub(count.into());
                if left == 0 {
                    return Some(max_ns.min(bound));
                }
            }
            None
        };
        Some(Self {
            samples,
            p50_ns: percentile(50)?,
            p99_ns: percentile(99)?,
            max_ns,
            sum_ns,
            buckets,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_bound_of_its_bucket_and_never_over_the_longest_time() {
        let of = |buckets: &[(u64, u64)], max| {
            let latency = Latency::new(buckets.to_vec(), 0, max)?;
            Some([latency.samples, latency.p50_ns, latency.p99_ns])
        };
        assert_eq!(of(&[(10, 50), (20, 49), (40, 1)], 35), Some([100, 10, 20]));
        assert_eq!(of(&[(10, 49), (20, 49), (40, 2)], 35), Some([100, 20, 35]));
        assert_eq!(of(&[], 0), None);
    }
}
