//! How queues, times and amounts are put into words. The words are those of iproute2's `rdma`.

use std::time::Duration;

use qptrace_detect::{Finding, Subject};
use qptrace_trace::{BootTime, Header, Link, PortState, QueueInfo, Ring, RingUnit};

pub fn text(value: &Option<impl ToString>) -> Option<String> {
    value.as_ref().map(ToString::to_string)
}

pub fn with_port(device: &str, port: Option<u32>) -> String {
    port.map_or(device.to_owned(), |port| format!("{device}/{port}"))
}

/// `mlx5_0/1 lqpn 87`, or `ib0 tx queue 13 (mlx5_0/1)`.
pub fn queue(info: &QueueInfo) -> String {
    let device = with_port(&info.device, info.port);
    match (&info.netdev, info.txq, info.lqpn) {
        (Some(netdev), Some(txq), None) => format!("{netdev} tx queue {txq} ({device})"),
        (Some(netdev), _, Some(lqpn)) => format!("{netdev} lqpn {lqpn} ({device})"),
        (_, _, Some(lqpn)) => format!("{device} lqpn {lqpn}"),
        _ => device,
    }
}

/// With its generation, type, owner and peer.
pub fn queue_in_full(info: &QueueInfo) -> String {
    let parts = [
        Some(queue(info)),
        (info.generation > 0).then(|| format!("gen {}", info.generation)),
        text(&info.qp_type),
        owner(info).map(|owner| format!("of {owner}")),
        info.peer.as_ref().map(|peer| format!("to {peer}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// The time of day, in UTC.
pub fn clock(header: &Header, time: BootTime) -> String {
    header.wall_time(time).strftime("%H:%M:%S%.3fZ").to_string()
}

/// `nvme_rdma`, or `ib_write_bw[4242]`, or `solver[4242] rank 7`.
pub fn owner(info: &QueueInfo) -> Option<String> {
    let owner = info.owner.as_deref();
    let pid = info
        .pid
        .map(|pid| match info.job.as_ref().and_then(|job| job.rank) {
            Some(rank) => format!("[{pid}] rank {rank}"),
            None => format!("[{pid}]"),
        });
    (owner.is_some() || pid.is_some())
        .then(|| owner.unwrap_or_default().to_owned() + &pid.unwrap_or_default())
}

/// What a finding is about, with whose it is and where it leads.
pub fn subject(finding: &Finding) -> String {
    let info = match &finding.subject {
        Subject::Card => {
            let address = finding.evidence.pci_address.as_deref();
            return address.unwrap_or("this node").to_owned();
        }
        Subject::Device(device, port) => return with_port(device, *port),
        Subject::Queue(_, info) | Subject::RecalledQueue(info) => info,
        Subject::Consumer(info) => {
            let name = text(&info.serves).unwrap_or_default();
            let peer = text(&info.peer).filter(|peer| !name.ends_with(peer));
            return name + &peer.map(|peer| format!(" to {peer}")).unwrap_or_default();
        }
    };
    let owner = owner(info).filter(|_| info.netdev.is_none());
    let owner = owner.map(|owner| format!(" of {owner}"));
    let peer = info.peer.as_ref().map(|peer| format!(" to {peer}"));
    [Some(queue(info)), owner, peer]
        .into_iter()
        .flatten()
        .collect()
}

/// `ACTIVE, 100 Gb/s (4X EDR)`. A port that is down states a rate all the same, which means nothing.
pub fn link(link: &Link) -> String {
    let rate = link.rate_mbps.zip(link.width).zip(link.speed.as_ref());
    let rate = rate.filter(|_| link.state != PortState::Down);
    let rate = rate.map(|((rate, width), speed)| {
        format!(", {} Gb/s ({width}X {speed})", rate as f64 / 1000.0)
    });
    let mut words = link.state.to_string() + &rate.unwrap_or_default();
    if link.disabled {
        words += ", turned off by an administrator";
    }
    if !link.dead_legs.is_empty() {
        words += &format!(", with no carrier on {}", link.dead_legs.join(", "));
    }
    words
}

pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

pub fn millis(millis: u64) -> String {
    duration(Duration::from_millis(millis))
}

/// `1 queue`, `2 queues`.
pub fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or(u64::MAX) {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// `5 of 85 slots are in use (head 405, tail 400)`
pub fn ring(ring: &Ring) -> String {
    let unit = match ring.unit {
        RingUnit::Request => "slots",
        RingUnit::Wqebb => "ring blocks",
    };
    let verb = if ring.outstanding == 1 { "is" } else { "are" };
    format!(
        "{} of {} {unit} {verb} in use (head {}, tail {})",
        ring.outstanding, ring.capacity, ring.head, ring.tail
    )
}
