//! Traces that are made up to order.

use serde_json::{Value, json};

use super::{Outcome, TRACE, report_among};

pub const WEEK: u64 = 7 * 86_400;
/// 2027-01-15T08:00:00Z
pub const BOOT: u64 = 1_800_000_000;

/// A trace that is sampled once a second.
#[derive(Clone)]
pub struct Trace {
    pub records: Vec<Value>,
    second: u64,
    queues: u64,
}

impl Trace {
    pub fn of(host: &str) -> Self {
        let first = TRACE.lines().next().expect("a header");
        let mut header: Value = serde_json::from_str(first).expect("JSON");
        (header["host"], header["started"], header["hooks"]) = (host.into(), 0.into(), json!([]));
        header["settings"]["interval_ms"] = 1000.into();
        header["settings"]["stall_after_ms"] = 2000.into();
        let mut trace = Self {
            records: vec![header],
            second: 0,
            queues: 0,
        };
        trace.add_queue("192.0.2.1");
        trace.booted(BOOT)
    }

    pub fn booted(mut self, second: u64) -> Self {
        self.records[0]["wall_offset_ns"] = (second * 1_000_000_000).into();
        self
    }

    pub fn add(&mut self, kind: &str, mut record: Value) {
        (record["type"], record["t"]) = (kind.into(), (self.second * 1_000_000_000).into());
        self.records.push(record);
    }

    pub fn add_queue(&mut self, peer: &str) {
        self.queues += 1;
        let queue = json!({"id": self.queues, "device": "mlx5_0", "port": 1, "lqpn": self.queues,
            "generation": 0, "qp_type": "RC", "peer": peer, "owner": "nvme_rdma", "user": false});
        self.add("queue", queue);
        self.sample(0, 0);
    }

    pub fn sample(&mut self, head: u32, tail: u32) {
        let ring = json!({"head": head, "tail": tail, "capacity": 85, "unit": "request",
            "outstanding": head - tail, "full": false});
        let cq = json!({"cqn": 1, "consumer_index": tail, "waiting": 0, "waiting_for_queue": 0,
            "polled_directly": false, "armed": true});
        let sample = json!({"id": self.queues, "ring": ring, "signaled": head - tail,
            "qp_state": "RTS", "send_cq": cq});
        self.add("sample", sample);
    }

    pub fn until(mut self, second: u64) -> Self {
        while self.second < second {
            self.add("tick", json!({"took_us": 0}));
            self.second += 1;
        }
        self
    }

    pub fn stall(self, second: u64, peer: &str) -> Self {
        let mut trace = self.until(second);
        trace.add_queue(peer);
        trace.sample(5, 0);
        trace.until(second + 3)
    }

    pub fn recover(mut self) -> Self {
        self.sample(5, 5);
        self
    }

    /// Another card than the queues', so that it explains none of their stalls.
    pub fn card_dies(mut self) -> Self {
        self.add(
            "health",
            json!({"device": "mlx5_1", "fault": {"cause": "error-state"}}),
        );
        self
    }

    /// Its port says that it has this address.
    pub fn known_as(mut self, address: &str) -> Self {
        let link =
            json!({"device": "mlx5_0", "port": 1, "state": "ACTIVE", "addresses": [address]});
        self.add("link", link);
        self
    }

    pub fn cut(&self) -> Vec<u8> {
        (self
            .records
            .iter()
            .flat_map(|record| format!("{record}\n").into_bytes()))
        .collect()
    }

    pub fn end(self) -> Vec<u8> {
        let last = self.second.max(20) + 1;
        let mut trace = self.until(last);
        trace.add("end", json!({}));
        trace.cut()
    }
}

pub fn stalled(host: &str, second: u64) -> Vec<u8> {
    Trace::of(host).stall(second, "192.0.2.7").end()
}

pub fn report(files: &[(&str, Vec<u8>)], flags: &[&str]) -> Outcome {
    let files: Vec<_> = files
        .iter()
        .map(|(name, bytes)| (*name, &**bytes))
        .collect();
    report_among(&files, &[&["."], flags].concat())
}

pub fn last_line(outcome: &Outcome) -> Value {
    serde_json::from_str(outcome.stdout.lines().last().expect("a line")).expect("JSON")
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
