//! Prometheus metrics. No label names a queue, a process or a peer, so their number is bounded.
//! docs/fleets.md lists them.

mod stalls;
mod traffic;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use qptrace_detect::{
    Detector, Finding, FindingId, Outcome, PortSummary, QueueStatus, StandstillCounts, Summary,
    Verdict,
};
use qptrace_trace::HookStatus;
use strum::VariantArray;

use self::stalls::Stalls;
use self::traffic::Traffic;
use super::terminal::printable;

/// Further devices share the label `other`.
const DEVICES: usize = 64;

/// What must be added up as the run goes, since the detector forgets old findings.
#[derive(Default)]
pub struct Metrics {
    made: BTreeMap<Verdict, u64>,
    newest: Option<FindingId>,
    /// How often each finding that has come back was counted.
    repeated: BTreeMap<FindingId, u32>,
    devices: Vec<String>,
    stalls: Stalls,
    traffic: Traffic,
    /// The stalls that have ended since the last page.
    ended: Vec<Finding>,
}

#[derive(Default)]
struct Device {
    queues: BTreeMap<QueueStatus, u64>,
    fullest: f64,
    longest_stall_ms: u64,
    longest_wait: Duration,
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (String, V)>,
    ) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.typed(name, kind, help, series);
    }

    fn typed<V: Display>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        series: impl IntoIterator<Item = (String, V)>,
    ) {
        self.0 += &format!("# HELP qptrace_{name} {help}\n# TYPE qptrace_{name} {kind}\n");
        for (labels, value) in series {
            self.0 += &format!("qptrace_{name}{labels} {value}\n");
        }
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, help, [(String::new(), value)]);
    }
}

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escaped = |value| printable(value).replace('\\', r"\\").replace('"', "\\\"");
    format!(
        "{{{}}}",
        pairs
            .map(|(name, value)| format!("{name}=\"{}\"", escaped(value)))
            .join(",")
    )
}

fn standstills(page: &mut Page, counts: StandstillCounts) {
    page.single(
        "still_processes",
        "Processes that have sent nothing for unusually long, with requests that nothing confirms.",
        counts.ongoing,
    );
    page.single(
        "longest_standstill_seconds",
        "For how long the stillest of those has sent nothing.",
        counts.longest_ongoing.as_secs_f64(),
    );
    page.single(
        "standstills_total",
        "Times that a process stood still in that way.",
        counts.total,
    );
}

impl Metrics {
    pub fn count(&mut self, news: &[Finding]) {
        for finding in news {
            let before =
                (finding.count > 1).then(|| self.repeated.insert(finding.id, finding.count));
            let before = before
                .flatten()
                .unwrap_or((Some(finding.id) <= self.newest).into());
            *self.made.entry(finding.verdict).or_default() +=
                u64::from(finding.count.saturating_sub(before));
        }
        let ended = news.iter().filter(|finding| finding.ended.is_some());
        self.ended.extend(ended.cloned());
        self.newest = news.iter().map(|finding| finding.id).max().max(self.newest);
    }

    fn label_of<'a>(&mut self, device: &'a str) -> &'a str {
        if !self.devices.iter().any(|known| known == device) {
            if self.devices.len() == DEVICES {
                return "other";
            }
            self.devices.push(device.to_owned());
        }
        device
    }

    pub fn page(&mut self, detector: &Detector) -> String {
        let (summary, mut page) = (detector.summary(), Page::default());
        self.repeated
            .retain(|id, _| detector.finding(*id).is_some());
        let sampled = summary.header.wall_time(detector.now());
        page.family(
            "build_info",
            "The version of qptrace.",
            [(labels([("version", &summary.header.tool_version)]), 1)],
        );
        page.single(
            "running",
            "1 while the watch runs, 0 once it has ended.",
            u8::from(!summary.ended_cleanly),
        );
        page.single(
            "last_sample_timestamp_seconds",
            "When the rings were last read.",
            sampled.as_second(),
        );
        page.single(
            "fully_observed",
            "1 if nothing hides the node's own health now.",
            u8::from(summary.sees_node_now()),
        );
        self.queues_and_findings(&mut page, &summary);
        self.stalls(&mut page, &summary);
        standstills(&mut page, summary.standstills);
        self.ports(&mut page, &summary);
        self.traffic(&mut page, &summary);
        let made = |verdict: &Verdict| {
            (
                labels([("verdict", verdict.name())]),
                self.made.get(verdict).unwrap_or(&0),
            )
        };
        page.family(
            "findings_total",
            "Findings made, and their repeats, by the verdict at the time.",
            Verdict::VARIANTS.iter().map(made),
        );
        let hooks = &summary.coverage.hooks;
        let attached = hooks
            .iter()
            .filter(|hook| hook.status == HookStatus::Attached)
            .count();
        page.single("hooks_attached", "Hooks that are attached.", attached);
        page.single(
            "hooks_unattached",
            "Hooks that are missing, failed or detached.",
            hooks.len() - attached,
        );
        page.single(
            "lost_events_total",
            "Events that the probes lost.",
            summary.coverage.lost_events,
        );
        page.single(
            "sampling_gaps_total",
            "Gaps in sampling.",
            summary.sampling_gaps,
        );
        page.0
    }

    fn ports(&mut self, page: &mut Page, summary: &Summary) {
        let mut ports = summary.links.clone();
        ports.retain(|port| self.label_of(&port.link.device) == port.link.device);
        let mut family = |name, help, value: fn(&PortSummary) -> Option<u64>| {
            let series = ports.iter().filter_map(|port| {
                let number = port.link.port.to_string();
                Some((
                    labels([("device", &port.link.device), ("port", &number)]),
                    value(port)?,
                ))
            });
            page.family(name, help, series);
        };
        family("port_active", "1 if the port's state is ACTIVE.", |port| {
            Some(port.link.state.is_active().into())
        });
        family(
            "port_configured",
            "1 if an interface on the port is up and in use.",
            |port| Some((!port.link.configured.is_empty()).into()),
        );
        family(
            "port_rate_bytes_per_second",
            "The rate of the port's link.",
            |port| port.link.rate_mbps?.checked_mul(125_000),
        );
        family("port_lanes", "The width of the port's link.", |port| {
            port.link.width.map(u64::from)
        });
        family(
            "port_outages_total",
            "Times that the port left the state ACTIVE, other than on purpose.",
            |port| Some(port.outages.into()),
        );
    }

    fn queues_and_findings(&mut self, page: &mut Page, summary: &Summary) {
        let mut devices = BTreeMap::<_, Device>::new();
        for adapter in &summary.adapters {
            devices.entry(self.label_of(&adapter.device)).or_default();
        }
        for (queue, status) in summary.queues.iter().filter(|(queue, _)| !queue.is_closed) {
            let device = devices
                .entry(self.label_of(&queue.info.device))
                .or_default();
            *device.queues.entry(*status).or_default() += 1;
            device.longest_wait = device
                .longest_wait
                .max(queue.longest_wait(summary.now).unwrap_or_default());
            device.fullest = device
                .fullest
                .max(queue.sample.ring.map_or(0.0, |ring| ring.fill()));
        }
        let mut ongoing = BTreeMap::<_, (u64, Duration)>::new();
        for finding in summary
            .findings
            .iter()
            .filter(|finding| finding.outcome == Outcome::Ongoing)
        {
            let label = finding
                .device()
                .map_or("none", |device| self.label_of(device));
            if let Some(device) = devices.get_mut(label) {
                device.longest_stall_ms =
                    device.longest_stall_ms.max(finding.stalled_ms.unwrap_or(0));
            }
            if finding.parent.is_none() {
                let kind = [
                    ("device", label),
                    ("verdict", finding.verdict.name()),
                    ("severity", finding.severity.name()),
                    ("scope", finding.scope.name()),
                ];
                let (count, oldest) = ongoing.entry(labels(kind)).or_default();
                (*count, *oldest) = (
                    *count + 1,
                    summary.now.since(finding.latest_onset()).max(*oldest),
                );
            }
        }
        let states = QueueStatus::VARIANTS
            .iter()
            .filter(|state| !matches!(state, QueueStatus::Closed | QueueStatus::Outstanding));
        let queues = devices.iter().flat_map(|(name, device)| {
            states.clone().map(|state| {
                (
                    labels([("device", name), ("state", state.name())]),
                    device.queues.get(state).unwrap_or(&0),
                )
            })
        });
        page.family("queues", "Open queues, by state.", queues);
        let each = |value: fn(&Device) -> f64| {
            devices
                .iter()
                .map(move |(name, device)| (labels([("device", name)]), value(device)))
        };
        page.family(
            "fullest_ring_ratio",
            "How full the fullest send ring is.",
            each(|device| device.fullest),
        );
        page.family(
            "longest_stall_seconds",
            "The age of the oldest stall that goes on.",
            each(|device| device.longest_stall_ms as f64 / 1e3),
        );
        page.family(
            "ongoing_findings",
            "Findings that go on, and that no other explains.",
            (ongoing.iter()).map(|(labels, (count, _))| (labels.clone(), count)),
        );
        page.family(
            "ongoing_finding_age_seconds",
            "The age of the oldest of those.",
            (ongoing.iter()).map(|(labels, (_, oldest))| (labels.clone(), oldest.as_secs_f64())),
        );
        page.family(
            "longest_wait_seconds",
            "The longest that an open queue has waited for a completion.",
            each(|device| device.longest_wait.as_secs_f64()),
        );
    }
}

#[cfg(test)]
mod tests {
    use qptrace_trace::{Adapter, Header};

    use super::*;

    fn page_of(devices: impl Iterator<Item = String>) -> String {
        let adapters = devices
            .map(|device| Adapter {
                device,
                ..Adapter::default()
            })
            .collect();
        Metrics::default().page(&Detector::new(Header {
            adapters,
            ..Header::default()
        }))
    }

    #[test]
    fn a_device_name_cannot_leave_its_label() {
        let page = page_of(["a\"} 1\nx\\".to_owned()].into_iter());
        assert!(
            page.contains(r#"qptrace_fullest_ring_ratio{device="a\"} 1\\x0ax\\"} 0"#),
            "{page}"
        );
    }

    #[test]
    fn a_finding_counts_once_for_each_time_that_it_happens() {
        let (mut metrics, mut finding) = (Metrics::default(), crate::render::view::any_finding());
        for count in [1, 1, 2, 2, 3] {
            finding.count = count;
            metrics.count(std::slice::from_ref(&finding));
        }
        assert_eq!(metrics.made, [(finding.verdict, 3)].into());
    }

    #[test]
    fn more_devices_make_no_more_series() {
        let lines = |count| {
            page_of((0..count).map(|index| format!("mlx5_{index}")))
                .lines()
                .count()
        };
        assert_eq!(lines(DEVICES + 1), lines(1000));
    }
}
