//! The evidence for a finding about a card or a port, and what to do next.

use super::{Story, said, story};
use crate::detect::{Evidence, Finding};
use crate::render::names::{self, counted};
use crate::trace::{DeviceFault, SATURATED, codes};

pub const TO_VENDOR: &str = "send a trace (-o) to the adapter's vendor.";

/// With what a switch knows it by.
pub fn port_name(finding: &Finding) -> String {
    let (device, port) = finding.subject.port().unwrap_or_default();
    let link = finding.evidence.link.as_ref();
    let guid = link
        .and_then(|link| link.guid.as_ref())
        .map(|guid| format!(" (GUID {guid})"));
    names::with_port(device, port.or(Some(1))) + &guid.unwrap_or_default()
}

pub fn switch_side(finding: &Finding) -> String {
    format!(
        "(read-only): check the cable and the switch's side of {}.",
        port_name(finding)
    )
}

/// Why sends that need no peer's answer do not complete, and what to do next.
pub fn silence_of_port(finding: &Finding) -> (String, String) {
    let (link, port) = (
        finding.evidence.link.clone().unwrap_or_default(),
        port_name(finding),
    );
    let (cause, next) = match () {
        () if link.ethernet => (
            "Pause frames from the switch can cause this, as can the adapter.",
            format!(
                "see whether the pause counters of \"ethtool -S\" grow on {port}, and on other nodes."
            ),
        ),
        () if link.lacks_credits => (
            "The switch gives the port no credits: its link, or a jam elsewhere in the fabric.",
            format!("check the switch's side of {port}, and whether other nodes stopped too."),
        ),
        () if finding.info().is_some_and(|info| info.user) => (
            "A process's own ring does not tell the adapter's fault from the process's.",
            "run \"qptrace scan\" while the kernel sends too, as for a ping over IPoIB.".to_owned(),
        ),
        () if link.sends => (
            "Only this queue is stuck; the port works.",
            TO_VENDOR.to_owned(),
        ),
        () if link.works_locally && finding.queue().is_some() => (
            "Only this queue is stuck. The adapter works for others, though none of those tries the link.",
            format!("check the switch's side of {port}, and {TO_VENDOR}"),
        ),
        () => (
            "The adapter or its link stopped sending.",
            format!("check the switch's side of {port}, and {TO_VENDOR}"),
        ),
    };
    (cause.to_owned(), format!("(read-only): {next}"))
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
    let state = link
        .and_then(|link| link.state.as_deref())
        .unwrap_or("DOWN");
    let cause = match link.and_then(|link| link.configured.as_ref()) {
        Some(netdevs) => format!(
            "The port is {state}, which leaves {} up and with no carrier.",
            netdevs.join(", ")
        ),
        None => format!(
            "The port is {state}, and queues were using it, so their peers are not to blame."
        ),
    };
    match state {
        "DOWN" => story([Some(cause)], switch_side(finding)),
        _ => story(
            [
                Some(cause),
                said("Its link is up, and no subnet manager has activated it."),
            ],
            "(read-only): see whether a subnet manager runs, with \"sminfo\" on a node that works.",
        ),
    }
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
            [said(
                "No driver is bound, so the node has no RDMA device for this card.",
            )],
            format!("(read-only): run \"dmesg | qptrace explain\" and \"lspci -vv -s {address}\"."),
        ),
        None => story(
            [
                said("The kernel's log shows no attempt since the boot."),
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
