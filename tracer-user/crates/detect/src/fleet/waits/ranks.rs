//! What the join keeps of one node: its processes, their connections' ends, and those that wait.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use qptrace_trace::{BootTime, Link, Peer, Qpn, QueueInfo, TaskState, WcStatus};
use serde::Serialize;

use crate::{Finding, Outcome, ProcessSummary, Summary, Verdict};

const RECENT: Duration = Duration::from_secs(600);

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum PortTrouble {
    AdapterFailed,
    Down,
    SendsNothing,
}

#[derive(Debug)]
pub(super) struct Port {
    pub device: String,
    pub names: Vec<Peer>,
    pub trouble: Option<PortTrouble>,
}

/// One end of a connection. `process` and `port` are places in its node's lists.
#[derive(Clone, Copy, Debug)]
pub(super) struct End {
    pub process: u32,
    pub port: u32,
    pub lqpn: Qpn,
    pub rqpn: Option<Qpn>,
}

#[derive(Debug, Default)]
pub struct Ranks {
    pub(super) host: String,
    pub(super) ended: Timestamp,
    pub(super) processes: Vec<ProcessSummary>,
    pub(super) ports: Vec<Port>,
    pub(super) ends: Vec<End>,
    /// The ends whose requests got no answer, each with its peer.
    pub(super) waits: Vec<(End, Option<Peer>)>,
}

/// A job that was killed in its hang has waited all the same, unless that was long before the end.
fn is_wait(finding: &Finding, now: BootTime) -> bool {
    let error = finding.evidence.error.as_ref();
    let is_unanswered = matches!(
        finding.verdict,
        Verdict::NoCompletions | Verdict::NoProgress | Verdict::PeerNotReady
    ) || error
        .is_some_and(|error| error.status == WcStatus::RETRIES_EXCEEDED.0);
    is_unanswered && is_current(finding, now)
}

fn is_current(finding: &Finding, now: BootTime) -> bool {
    finding.outcome != Outcome::Recovered
        && finding.ended.is_none_or(|end| now.since(end) <= RECENT)
}

fn trouble_of(finding: &Finding) -> Option<PortTrouble> {
    let evidence = &finding.evidence;
    let readings = evidence.port_readings.as_deref().unwrap_or_default();
    let is_silent = matches!(readings, [first, .., last]
        if first.counts_data() && first.port_xmit_data == last.port_xmit_data);
    let sends = evidence.link.as_ref().is_some_and(|link| link.sends);
    match finding.verdict {
        Verdict::DeviceFatal => Some(PortTrouble::AdapterFailed),
        Verdict::PortDown => Some(PortTrouble::Down),
        Verdict::DeviceStalled => Some(PortTrouble::SendsNothing),
        _ => (is_silent && !sends).then_some(PortTrouble::SendsNothing),
    }
}

struct Builder<'a> {
    ranks: Ranks,
    summary: &'a Summary<'a>,
    processes: BTreeMap<u32, u32>,
    ports: BTreeMap<(&'a str, Option<u32>), u32>,
}

impl<'a> Builder<'a> {
    /// A port whose number is not known has no names, and only the troubles of its whole adapter.
    fn port(&mut self, device: &'a str, number: Option<u32>, link: Option<&Link>) -> u32 {
        *self.ports.entry((device, number)).or_insert_with(|| {
            let is_of_port = |finding: &&&Finding| {
                let subject = finding.subject.port();
                subject
                    .is_some_and(|(own, port)| own == device && (port.is_none() || port == number))
            };
            let findings = self.summary.findings.iter().filter(is_of_port);
            let is_down = link.is_some_and(|link| !link.state.is_active());
            let current = findings.filter(|finding| is_current(finding, self.summary.now));
            let troubles = current.filter_map(|finding| trouble_of(finding));
            let names = link.into_iter().flat_map(|link| {
                link.addresses
                    .iter()
                    .cloned()
                    .chain(link.lid.map(Peer::Lid))
            });
            self.ranks.ports.push(Port {
                device: device.to_owned(),
                names: names.collect(),
                trouble: troubles.chain(is_down.then_some(PortTrouble::Down)).min(),
            });
            self.ranks.ports.len() as u32 - 1
        })
    }

    fn end(&mut self, info: &'a QueueInfo) -> Option<End> {
        let (pid, lqpn) = info.pid.zip(info.lqpn)?;
        // One that has exited is known only by its queues.
        let process = *self.processes.entry(pid).or_insert_with(|| {
            self.ranks.processes.push(ProcessSummary {
                pid,
                owner: info.owner.clone(),
                job: info.job.clone(),
                task: TaskState::Running,
                still_ms: None,
                unconfirmed: 0,
                queues_in_doubt: 0,
            });
            self.ranks.processes.len() as u32 - 1
        });
        Some(End {
            process,
            port: self.port(&info.device, info.port, None),
            lqpn,
            rqpn: info.rqpn,
        })
    }
}

impl Ranks {
    pub fn of(summary: &Summary) -> Self {
        let ranks = Self {
            host: summary.header.host.clone(),
            ended: summary.header.wall_time(summary.now),
            processes: summary.processes.clone(),
            ..Self::default()
        };
        let mut builder = Builder {
            processes: ranks.processes.iter().map(|own| own.pid).zip(0..).collect(),
            ports: BTreeMap::new(),
            ranks,
            summary,
        };
        for link in summary.links.iter().map(|port| port.link) {
            builder.port(&link.device, Some(link.port), Some(link));
        }
        let waits = summary
            .findings
            .iter()
            .filter(|finding| is_wait(finding, summary.now));
        let mut waits: BTreeMap<_, _> = waits
            .filter_map(|own| own.queue().zip(own.info()))
            .collect();
        for (queue, _) in &summary.queues {
            let end = builder.end(&queue.info);
            builder.ranks.ends.extend(end);
            // The peer may have been learnt after the finding was made.
            if let Some(info) = waits.get_mut(&queue.id).filter(|info| info.rqpn.is_none()) {
                *info = &queue.info;
            }
        }
        for info in waits.into_values() {
            let wait = builder.end(info).map(|end| (end, info.peer.clone()));
            builder.ranks.waits.extend(wait);
        }
        builder.ranks
    }
}
