//! The evidence for a finding about a card or a port, and what to do next.

use qptrace_detect::{Evidence, Finding, Reason};
use qptrace_trace::{DeviceFault, PortState, SATURATED, codes};

use super::{Story, reason, said, see_parent, story};
use crate::render::names::{self, counted};

pub const TO_VENDOR: &str = "send a trace (-o) to the adapter's vendor.";

/// With what a switch knows it by.
pub fn port_name(finding: &Finding) -> String {
    let (device, port) = finding.subject.port().unwrap_or_default();
    let link = finding.evidence.link.as_ref();
    let guid = link
        .and_then(|link| link.guid.as_ref())
        .map(|guid| format!(" (GUID {guid})"));
    names::with_port(device, port) + &guid.unwrap_or_default()
}

pub fn switch_side(finding: &Finding) -> String {
    format!(
        "(read-only): check the cable and the switch's side of {}.",
        port_name(finding)
    )
}

/// Why sends that need no peer's answer do not complete, and what to do next.
pub fn silence_of_port(finding: &Finding) -> (String, String) {
    if let Some(next) = see_parent(finding) {
        return (reason(finding), next);
    }
    let port = port_name(finding);
    let next = match finding.reason {
        Reason::SilentWithCredits => return silence_with_credits(finding),
        Reason::MayBePaused => format!(
            "see whether the pause counters of \"ethtool -S\" grow on {port}, and on other nodes."
        ),
        Reason::ProcessRing => {
            "run \"qptrace scan\" while the kernel sends too, as for a ping over IPoIB.".to_owned()
        }
        _ => format!("check the switch's side of {port}, and whether other nodes stopped too."),
    };
    (reason(finding), format!("(read-only): {next}"))
}

/// The node is at fault. What else works on the port tells how far the fault reaches.
fn silence_with_credits(finding: &Finding) -> (String, String) {
    let link = finding.evidence.link.as_ref();
    let check_link = format!(
        "check the switch's side of {}, and {TO_VENDOR}",
        port_name(finding)
    );
    let (extent, next) = if link.is_some_and(|link| link.sends) {
        ("Only this queue is stuck; the port works.", TO_VENDOR)
    } else if link.is_some_and(|link| link.works_locally) && finding.queue().is_some() {
        (
            "Only this queue is stuck. The adapter works for others, though none of those tries the link.",
            check_link.as_str(),
        )
    } else {
        (
            "The adapter or its link stopped sending.",
            check_link.as_str(),
        )
    };
    (
        format!("{} {extent}", reason(finding)),
        format!("(read-only): {next}"),
    )
}

pub fn device_stalled(finding: &Finding) -> Story {
    let queues = finding.evidence.stalled_queues.as_ref();
    let stopped = queues.map(|stalled| {
        let when = match stalled.within_ms {
            _ if finding.age_is_lower_bound => "had stopped before we came".to_owned(),
            0 => "stopped between the same two samples".to_owned(),
            within => format!("stopped within {}", names::millis(within)),
        };
        format!(
            "{} queues {when}, and no other sends. Their CQs hold nothing for them.",
            stalled.queues
        )
    });
    let why = queues.map(|stalled| match stalled.datagram_queues {
        0 => format!(
            "They lead to {} addresses, and the port has not even retried for --rc-stall-after.",
            stalled.peers
        ),
        count => format!(
            "They include {}, which no peer can hold up.",
            counted(count, "datagram queue")
        ),
    });
    let (cause, next) = silence_of_port(finding);
    story([stopped, why, Some(cause)], next)
}

pub fn port_down(finding: &Finding) -> Story {
    let link = finding.evidence.link.as_ref();
    let state = link.and_then(|link| link.state.as_ref());
    let state = state.unwrap_or(&PortState::Down);
    let dead_legs = link.map(|link| link.dead_legs.join(", "));
    let configured = link.and_then(|link| link.configured.as_ref());
    let shown = match (dead_legs, configured) {
        (Some(legs), _) if !legs.is_empty() => {
            let next = format!("(read-only): check the cable and the switch's side of {legs}.");
            let shown = format!("These interfaces of the bond have no carrier: {legs}.");
            return story([Some(shown), Some(reason(finding))], next);
        }
        (_, Some(netdevs)) => format!(
            "The port is {state}, which leaves {} up and with no carrier.",
            netdevs.join(", ")
        ),
        (_, None) => format!("The port is {state}."),
    };
    let next = if finding.reason == Reason::NoSubnetManager {
        "(read-only): see whether a subnet manager runs, with \"sminfo\" on a node that works."
            .to_owned()
    } else {
        switch_side(finding)
    };
    story([Some(shown), Some(reason(finding))], next)
}

pub fn port_count(finding: &Finding) -> String {
    let count = finding.evidence.ports.as_ref();
    let (active, expected) = count.map_or((0, 0), |count| (count.active, count.expected));
    format!("{} active, of {expected} expected", counted(active, "port"))
}

pub fn too_few_ports(finding: &Finding) -> Story {
    let mut lines = Vec::new();
    if let Some(count) = &finding.evidence.ports {
        if !count.inactive.is_empty() {
            lines.push(format!("Not active: {}.", count.inactive.join(", ")));
        }
        let present = count.active as usize + count.inactive.len();
        if present < count.expected as usize {
            lines.push(format!(
                "The node has only {}, so a card or its driver is missing.",
                counted(present, "RDMA port")
            ));
        }
    }
    lines.push(reason(finding));
    let next = "(read-only): compare \"rdma link\" and \"lspci\" with those of a node that works.";
    (lines, next.to_owned())
}

pub fn fatal_error(finding: &Finding) -> String {
    let evidence = &finding.evidence;
    match evidence
        .firmware_syndrome
        .filter(|_| evidence.fault.is_none())
    {
        Some(syndrome) => format!("its firmware reports {}", codes::mlx5_health(syndrome)),
        None if evidence.from_log.is_some() => "its driver logged a fatal error".to_owned(),
        None => "its driver takes the adapter for dead".to_owned(),
    }
}

pub fn device_fatal(evidence: &Evidence) -> Story {
    let fault = evidence.fault.as_ref().map(|fault| match fault {
        DeviceFault::ErrorState => {
            "The driver has put it into its error state, in which posts fail.".to_owned()
        }
        DeviceFault::MissedHealthChecks { missed } => {
            format!("Its firmware has missed {missed} health checks in a row.")
        }
    });
    let syndrome = evidence
        .firmware_syndrome
        .map(|syndrome| format!("The firmware's health syndrome is {syndrome:#x}."));
    let event = evidence
        .async_event
        .as_ref()
        .map(|event| format!("The driver raised {event}."));
    let caution = said("Tools that ask it, such as rdma, ibstat and ethtool, may hang.");
    story(
        [
            fault,
            syndrome,
            event,
            caution.filter(|_| evidence.from_log.is_none()),
        ],
        format!("(read-only): run \"dmesg | qptrace explain\", and {TO_VENDOR}"),
    )
}

pub fn failed_probe(evidence: &Evidence) -> String {
    let Some((driver, errno)) = evidence.driver.as_ref().zip(evidence.errno) else {
        return "no driver has taken this RDMA card".to_owned();
    };
    let name = evidence.errno_name.as_deref().unwrap_or_default();
    let took = evidence
        .took_ms
        .map(|took| format!(" after {}", names::millis(took)));
    format!(
        "{driver}'s probe failed with {errno} ({name}){}",
        took.unwrap_or_default()
    )
}

pub fn no_driver(finding: &Finding) -> Story {
    let address = names::subject(finding);
    match finding.evidence.driver {
        Some(_) => story(
            [Some(reason(finding))],
            format!("(read-only): run \"dmesg | qptrace explain\" and \"lspci -vv -s {address}\"."),
        ),
        None => story(
            [
                Some(reason(finding)),
                said(
                    "A card that is meant to stay unused is marked so by its driver_override in sysfs.",
                ),
            ],
            format!("(read-only): see which module it needs with \"lspci -k -s {address}\"."),
        ),
    }
}

/// Ethernet has neither credits nor a count of all that it sends among these counters.
pub fn port(evidence: &Evidence) -> Option<String> {
    let [first, second] = evidence.port_readings.as_deref()? else {
        return None;
    };
    let state = format!("The port is {}", second.state.as_ref()?);
    if evidence.link.as_ref().is_some_and(|link| link.ethernet) {
        return Some(format!("{state}."));
    }
    let growth = |name, before: Option<u64>, after: Option<u64>| match after {
        SATURATED => Some(format!(
            "{name} is saturated, and tells nothing until it is cleared"
        )),
        _ => Some(format!("{name} grew by {}", after?.checked_sub(before?)?)),
    };
    let wait = growth(
        "port_xmit_wait",
        first.port_xmit_wait,
        second.port_xmit_wait,
    );
    let data = growth(
        "port_xmit_data",
        first.port_xmit_data,
        second.port_xmit_data,
    );
    let span = names::duration(second.t.since(first.t));
    Some(match data.zip(wait) {
        Some((data, wait)) => format!("{state}. In {span}, {data}; {wait}."),
        None => format!("{state}; its counters could not be read."),
    })
}
