//! Every limit on how often an adapter is asked. `docs/safety.md` promises them to the user.

use std::collections::BTreeMap;
use std::time::Duration;

use qptrace_trace::BootTime;

use super::{Subject, Topic};

/// A helper that is silent for longer than this has hung, and puts no further question.
pub const DEADLINE: Duration = Duration::from_secs(1);
/// An adapter describes itself, or reads a port, no more often than this, however many queues stop.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(5);
/// An adapter that has missed the deadline for a QP is asked about no other QP for this long.
const REST: Duration = Duration::from_secs(30);
const QPS_PER_HELPER: usize = 512;
/// An adapter may be asked about this many QPs at once, which a scan may need.
const QP_BURST: f64 = 4096.0;
/// After a burst, an adapter may be asked about this many QPs in each second.
const QPS_PER_SECOND: f64 = 50.0;

#[derive(Default)]
pub struct Limits {
    /// When each topic but QPs was last asked about.
    last_asked: BTreeMap<Topic, BootTime>,
    /// By device.
    qp_allowances: BTreeMap<String, QpAllowance>,
}

struct QpAllowance {
    questions_left: f64,
    as_of: BootTime,
    rests_until: BootTime,
}

impl Limits {
    /// Returns how many of the `wanted` questions may be put now, and counts those as put.
    pub fn grant(&mut self, now: BootTime, topic: &Topic, wanted: usize) -> usize {
        if topic.subject == Subject::Qps {
            return self.grant_qps(now, &topic.device, wanted);
        }
        let last_asked = self.last_asked.get(topic);
        if last_asked.is_some_and(|last| now.since(*last) < BETWEEN_QUESTIONS) {
            return 0;
        }
        self.last_asked.insert(topic.clone(), now);
        1
    }

    fn grant_qps(&mut self, now: BootTime, device: &str, wanted: usize) -> usize {
        let allowance = self
            .qp_allowances
            .entry(device.to_owned())
            .or_insert(QpAllowance {
                questions_left: QP_BURST,
                as_of: now,
                rests_until: now,
            });
        let earned = now.since(allowance.as_of).as_secs_f64() * QPS_PER_SECOND;
        let available = QP_BURST.min(allowance.questions_left + earned);
        let granted = wanted.min(QPS_PER_HELPER).min(available as usize);
        allowance.questions_left = available - granted as f64;
        allowance.as_of = now;
        granted
    }

    /// Notes that the question that was granted for this topic was never put.
    pub fn take_back(&mut self, topic: &Topic) {
        self.last_asked.remove(topic);
    }

    pub fn note_missed_deadline(&mut self, now: BootTime, topic: &Topic) {
        if topic.subject == Subject::Qps
            && let Some(allowance) = self.qp_allowances.get_mut(&topic.device)
        {
            allowance.rests_until = now + REST;
        }
    }

    /// True if the adapter is left alone about this topic, because it has missed the deadline.
    pub fn is_resting(&self, now: BootTime, topic: &Topic) -> bool {
        let allowance = self.qp_allowances.get(&topic.device);
        topic.subject == Subject::Qps
            && allowance.is_some_and(|allowance| now < allowance.rests_until)
    }
}
