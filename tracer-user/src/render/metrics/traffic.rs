//! Adds up the queues' counts and latencies by device. A queue's counts start over when the queue is
//! made anew, and vanish when it closes, so only their growth is added.

use std::collections::BTreeMap;

use qptrace_detect::{Queue, Summary};
use qptrace_trace::{Latency, QueueId, Sample};
use rustc_hash::FxHashMap;

use super::page::{DeviceLabels, Page, labels};

/// The histogram's bounds are these powers of two, in nanoseconds: from 1 us to 17 s, by fours.
/// A bucket of the probes ends at each bound, so no count is split.
const BOUNDS: [u32; 13] = [10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30, 32, 34];

#[derive(Default)]
pub struct Traffic {
    /// The totals, by the device's label.
    devices: BTreeMap<String, Total>,
    /// What has already been added of each queue.
    added_of_queues: FxHashMap<QueueId, Total>,
    /// The completions that have already been added of each CQ that processes' queues send through.
    added_of_cqs: BTreeMap<CqKey<String>, u64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct CqKey<Name> {
    device: Name,
    cqn: u32,
}

/// A CQ's count of completions now.
struct CqReading<'a> {
    device_label: &'a str,
    completed: u64,
}

/// The counts of a device or of a queue. A count is `None` while no queue has that count.
#[derive(Default)]
struct Total {
    posted: Option<u64>,
    completed: Option<u64>,
    received: Option<u64>,
    latency: Option<Box<Histogram>>,
}

#[derive(Default)]
struct Histogram {
    /// How many sends took up to each of the [`BOUNDS`].
    within: [u64; BOUNDS.len()],
    count: u64,
    sum_ns: u64,
}

/// Adds to `sum` how far a count has grown from `added` to `now`, and moves `added` up to `now`.
fn grow(sum: &mut u64, added: &mut u64, now: u64) {
    *sum = sum.saturating_add(now.saturating_sub(*added));
    *added = now;
}

fn grow_if_counted(sum: &mut Option<u64>, added: &mut Option<u64>, now: Option<u64>) {
    if let Some(now) = now {
        grow(sum.get_or_insert(0), added.get_or_insert(0), now);
    }
}

impl Total {
    /// Adds the growth of a queue's counts. `added` is what was added of that queue before.
    fn add_growth(&mut self, added: &mut Self, sample: &Sample) {
        let counts = sample.counts.unpack();
        let completed = counts.send.completions.completed;
        let received = counts.recv.completed;
        grow_if_counted(&mut self.posted, &mut added.posted, counts.send.posted);
        grow_if_counted(&mut self.completed, &mut added.completed, completed);
        grow_if_counted(&mut self.received, &mut added.received, received);
        if let Some(latency) = &sample.latency {
            let histogram = self.latency.get_or_insert_default();
            histogram.add_growth(added.latency.get_or_insert_default(), latency);
        }
    }
}

impl Histogram {
    fn add_growth(&mut self, added: &mut Self, latency: &Latency) {
        for (index, power) in BOUNDS.into_iter().enumerate() {
            let within = latency
                .buckets
                .iter()
                .filter(|(bound, _)| *bound <= 1 << power)
                .map(|(_, count)| count)
                .sum();
            grow(&mut self.within[index], &mut added.within[index], within);
        }
        grow(&mut self.count, &mut added.count, latency.samples);
        grow(&mut self.sum_ns, &mut added.sum_ns, latency.sum_ns);
    }

    fn write(&self, page: &mut Page, device: &str) {
        let mut write_bucket = |bound: &str, count: u64| {
            let labels = labels([("device", device), ("le", bound)]);
            page.series_with_suffix("_bucket", &labels, count);
        };
        for (power, count) in BOUNDS.into_iter().zip(self.within) {
            let seconds = (1u64 << power) as f64 / 1e9;
            write_bucket(&seconds.to_string(), count);
        }
        write_bucket("+Inf", self.count);
        let labels = labels([("device", device)]);
        page.series_with_suffix("_sum", &labels, self.sum_ns as f64 / 1e9);
        page.series_with_suffix("_count", &labels, self.count);
    }
}

impl Traffic {
    /// Adds how far all counts have grown since the last page.
    pub fn update(&mut self, summary: &Summary, device_labels: &mut DeviceLabels) {
        let queues = summary.queues.iter().map(|(queue, _)| *queue);
        self.add(queues, device_labels);
    }

    fn add<'a>(
        &mut self,
        queues: impl Iterator<Item = &'a Queue>,
        device_labels: &mut DeviceLabels,
    ) {
        // Only the queues that are still there are put back.
        let mut added_before = std::mem::take(&mut self.added_of_queues);
        let mut cqs = BTreeMap::new();
        for queue in queues {
            let device_label = device_labels.of(&queue.info.device);
            let mut added = added_before.remove(&queue.id).unwrap_or_default();
            self.total_of(device_label)
                .add_growth(&mut added, &queue.sample);
            self.added_of_queues.insert(queue.id, added);

            // Where a queue's completions are not counted, those of its CQ are added, once for all
            // the queues that share that CQ.
            if let Some(cq) = &queue.sample.send_cq_total
                && !queue.is_closed()
                && queue
                    .sample
                    .counts
                    .unpack()
                    .send
                    .completions
                    .completed
                    .is_none()
            {
                let key = CqKey {
                    device: queue.info.device.as_str(),
                    cqn: cq.cqn,
                };
                let reading = cqs.entry(key).or_insert(CqReading {
                    device_label,
                    completed: 0,
                });
                reading.completed = reading.completed.max(cq.completed);
            }
        }
        self.add_cqs(cqs);
    }

    fn add_cqs(&mut self, cqs: BTreeMap<CqKey<&str>, CqReading>) {
        let added_before = std::mem::take(&mut self.added_of_cqs);
        for (CqKey { device, cqn }, reading) in cqs {
            let key = CqKey {
                device: device.to_owned(),
                cqn,
            };
            let mut added = added_before.get(&key).copied().unwrap_or(0);
            let total = self.total_of(reading.device_label);
            let sum = total.completed.get_or_insert(0);
            grow(sum, &mut added, reading.completed);
            self.added_of_cqs.insert(key, added);
        }
    }

    /// This runs for each queue, so the label is copied only for a device that is new.
    fn total_of(&mut self, device_label: &str) -> &mut Total {
        if !self.devices.contains_key(device_label) {
            self.devices
                .insert(device_label.to_owned(), Total::default());
        }
        let total = self.devices.get_mut(device_label);
        total.expect("the total is there")
    }

    pub fn write(&self, page: &mut Page) {
        page.counter(
            "sends_posted_total",
            "Sends posted, on the queues that have that count.",
        );
        self.write_each_device(page, |total| total.posted);

        page.counter(
            "sends_completed_total",
            "Send completions, on the queues that have that count.",
        );
        self.write_each_device(page, |total| total.completed);

        page.counter(
            "receives_completed_total",
            "Receive completions, on the queues that have that count.",
        );
        self.write_each_device(page, |total| total.received);

        page.histogram(
            "send_latency_seconds",
            "From post to completion, of the sends that were timed.",
        );
        for (device, total) in &self.devices {
            if let Some(histogram) = &total.latency {
                histogram.write(page, device);
            }
        }
    }

    fn write_each_device(&self, page: &mut Page, count_of: fn(&Total) -> Option<u64>) {
        for (device, total) in &self.devices {
            if let Some(count) = count_of(total) {
                page.series(&labels([("device", device)]), count);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use qptrace_trace::CqTotal;

    use super::*;

    fn queue(id: u64, posted: u64) -> Queue {
        let mut sample = Sample {
            latency: Latency::new(vec![(1024, posted), (5000, 1)], 0, 5000).map(Box::new),
            send_cq_total: Some(
                CqTotal {
                    cqn: 1,
                    completed: 7,
                }
                .into(),
            ),
            ..Sample::default()
        };
        let (posted, received) = (Some(posted), None);
        sample.counts = qptrace_trace::PackedCounts::OfRings { posted, received };
        let mut queue = Queue::default();
        (queue.id, queue.sample) = (QueueId(id), sample.into());
        queue
    }

    #[test]
    fn totals_outlast_their_queues_and_count_a_shared_cq_once() {
        let mut traffic = Traffic::default();
        for queues in [[queue(1, 5), queue(2, 1)], [queue(1, 8), queue(3, 2)]] {
            traffic.add(queues.iter(), &mut DeviceLabels::default());
        }
        let total = traffic.devices.values().next().unwrap();
        let counts = [total.posted, total.completed, total.received];
        assert_eq!(counts, [Some(11), Some(7), None]);
        assert_eq!(total.latency.as_ref().unwrap().within[..3], [11, 11, 14]);
    }
}
