//! The evidence for a finding about one queue, and what to do next.

use super::adapter::{silence_of_port, switch_side};
use super::{Story, said, story, waits};
use crate::detect::{DumpEvidence, Evidence, Finding, Scope};
use crate::render::names::{self, counted};
use crate::trace::{CqState, ProcessState, QueueInfo, Side};

pub fn ring(evidence: &Evidence) -> Option<String> {
    let ring = names::ring(&evidence.ring?);
    Some(match evidence.signaled_outstanding {
        Some(signaled) => format!("{ring}, with {}.", counted(signaled, "signaled request")),
        None => format!("{ring}."),
    })
}

fn cq_name(cq: &CqState, side: Option<Side>) -> String {
    let side = if side == Some(Side::Recv) {
        "receive"
    } else {
        "send"
    };
    cq.cqn.map_or(format!("its {side} CQ"), |cqn| {
        format!("its {side} CQ {cqn}")
    })
}

fn waiting(evidence: &Evidence) -> Option<String> {
    let cq = evidence.cq.as_ref()?;
    Some(format!(
        "The adapter wrote {} to {} ({} for this queue), and nobody took them.",
        counted(cq.waiting, "completion"),
        cq_name(cq, evidence.cq_side),
        cq.waiting_for_queue
    ))
}

pub fn owner(finding: &Finding) -> String {
    let owner = finding.info().and_then(names::owner);
    owner.unwrap_or("its consumer".to_owned())
}

pub fn peer(finding: &Finding) -> String {
    let peer = finding.info().and_then(|info| names::text(&info.peer));
    peer.unwrap_or("the peer".to_owned())
}

pub fn no_completions(finding: &Finding) -> Story {
    let cq = match finding
        .evidence
        .cq
        .as_ref()
        .is_some_and(|cq| cq.waiting_for_queue > 0)
    {
        true => "Its CQ holds completions for earlier requests only.",
        false => "Its CQ holds no completion for it, so no interrupt was lost.",
    };
    let (cause, next) = match finding.parent {
        Some(parent) => (
            format!("It follows from finding {}.", parent.0),
            format!("(read-only): see finding {}.", parent.0),
        ),
        None if finding.info().is_some_and(QueueInfo::may_retry) => {
            waits::party(finding).unwrap_or_else(|| retrying(finding))
        }
        None => silence_of_port(finding),
    };
    let shown = super::job::unsignaled_stall(finding).or(said(cq));
    story([ring(&finding.evidence), shown, Some(cause)], next)
}

fn retrying(finding: &Finding) -> (String, String) {
    let cause = match &finding.evidence.link {
        Some(link) if link.sends && link.bonded => {
            "The bond sends for other queues, so it may be retrying: the peer, the path and one leg of the bond can each cause this."
        }
        Some(link) if link.sends => {
            "The port sends, so it may be retrying: the peer and the path to it can each cause this."
        }
        _ => "It may be retrying: the peer, the path and the adapter can each cause this.",
    };
    let peer = peer(finding);
    let next = format!(
        "(read-only): run \"qptrace scan\" on {peer}, and see whether other nodes reach it."
    );
    (cause.to_owned(), next)
}

pub fn missed_interrupt(evidence: &Evidence) -> Story {
    let eq = evidence.cq.as_ref().and_then(|cq| cq.eq);
    let event = match eq {
        Some(eq) if eq.event_waiting => format!(
            "Its event waits in EQ {}: IRQ {} was not delivered, or not served.",
            eq.eqn, eq.irq
        ),
        Some(eq) => format!(
            "The CQ is armed, and EQ {} (IRQ {}) holds no event for it: none was raised.",
            eq.eqn, eq.irq
        ),
        None => "The CQ is armed, and the driver has handled no event for it.".to_owned(),
    };
    let irq = eq.map_or("the adapter's IRQs".to_owned(), |eq| {
        format!("IRQ {}", eq.irq)
    });
    let next = format!(
        "(read-only): watch {irq} in /proc/interrupts, and look for IOMMU and APIC errors in dmesg."
    );
    story(
        [
            waiting(evidence),
            Some(event),
            ring(evidence).filter(|_| evidence.cq_side != Some(Side::Recv)),
        ],
        next,
    )
}

pub fn not_polled(finding: &Finding) -> Story {
    let owner = owner(finding);
    let cause = match finding.evidence.process {
        Some(ProcessState::Stopped) => format!("The adapter did its part, and {owner} is stopped."),
        Some(ProcessState::Running) => {
            format!("The adapter did its part: {owner} is hung, or is computing for this long.")
        }
        None if finding.scope == Scope::Unknown => format!(
            "The adapter did its part. {owner} is not polling, and is not known to poll at each event."
        ),
        None => format!(
            "No event is pending, so the adapter did its part: {owner} is not polling, or its CPU is stuck."
        ),
    };
    let next = match finding.info().and_then(|info| info.pid) {
        Some(pid) => format!(
            "(read-only): see what it is doing, in /proc/{pid}/status and /proc/{pid}/stack."
        ),
        None => {
            "(read-only): look for blocked workers with \"echo w >/proc/sysrq-trigger; dmesg\"."
                .to_owned()
        }
    };
    story([waiting(&finding.evidence), Some(cause)], next)
}

pub fn unsignaled_full(finding: &Finding) -> Story {
    let owner = owner(finding);
    let cause = format!(
        "Only a signaled request's completion frees slots, so the fault is in {owner}, not in the adapter."
    );
    let has_blocks_left = finding
        .evidence
        .ring
        .is_some_and(|ring| ring.outstanding < ring.capacity);
    let limit = said("Its library takes no more requests than that.").filter(|_| has_blocks_left);
    story(
        [ring(&finding.evidence), limit, Some(cause)],
        format!("(read-only): report this to the maintainers of {owner}, with a trace (-o)."),
    )
}

pub fn no_progress(evidence: &Evidence) -> Story {
    story(
        [
            ring(evidence),
            waiting(evidence).filter(|_| evidence.cq.as_ref().is_some_and(|cq| cq.waiting > 0)),
            said("The cause is unknown: what can be read of this queue shows no more."),
        ],
        "(read-only): run \"qptrace check\" to see what can be read here, and \"dmesg | qptrace explain\".",
    )
}

pub fn qp_error(finding: &Finding) -> Story {
    let evidence = &finding.evidence;
    let error = evidence.error.as_ref().map(|error| {
        let side = match error.side {
            Some(Side::Send) => "send",
            Some(Side::Recv) => "receive",
            None => "completion",
        };
        let syndrome = error
            .vendor_syndrome
            .map(|syndrome| format!(", vendor syndrome {syndrome:#x}"));
        match error.cause_overwritten {
            true => "Its requests were flushed, though the driver never set it to the error state."
                .to_owned(),
            false => format!(
                "The first failed {side} had status {} ({}){}.",
                error.status,
                error.name,
                syndrome.unwrap_or_default()
            ),
        }
    });
    let event = evidence
        .async_event
        .as_ref()
        .map(|event| format!("The adapter raised the asynchronous event {event}."));
    let peer = peer(finding);
    let link = evidence
        .link
        .as_ref()
        .map(|link| match (finding.parent, finding.scope) {
            (Some(parent), _) => format!("Our own port was down: see finding {}.", parent.0),
            (_, Scope::Peer) => {
                "Another connection over the same port was answered meanwhile.".to_owned()
            }
            _ if link.bonded => {
                "The port is a bond, and a leg that drops traffic looks the same as a dead peer."
                    .to_owned()
            }
            _ => {
                "No other host is known to have answered meanwhile, so our own link is not cleared."
                    .to_owned()
            }
        });
    let next = match finding.scope {
        _ if finding.parent.is_some() => switch_side(finding),
        Scope::Node | Scope::Job => format!(
            "(read-only): report this to the maintainers of {}, with a trace (-o).",
            owner(finding)
        ),
        _ => format!("(read-only): run \"dmesg | qptrace explain\" here and on {peer}."),
    };
    story([error, event, link], next)
}

pub fn drain_stuck(finding: &Finding) -> Story {
    let evidence = &finding.evidence;
    let start = match evidence.drain_seen {
        Some(true) => "Its consumer began to drain it, and waits for that with no timeout.",
        _ if finding.scope != Scope::Node => {
            "It was set to the error state. What it holds may have been done before that."
        }
        _ => "It was set to the error state, which should flush it at once.",
    };
    let receives = evidence.receives_outstanding.filter(|count| *count > 0);
    story(
        [
            said(start),
            ring(evidence),
            receives.map(|count| format!("It still holds {}.", counted(count, "receive"))),
        ],
        "(read-only): find who waits with \"echo w >/proc/sysrq-trigger; dmesg\", and send a trace (-o) to the vendor.",
    )
}

pub fn tx_timeout(finding: &Finding) -> Story {
    let evidence = &finding.evidence;
    let ring = evidence.ring.map(|ring| {
        let when = match evidence.ring_is_earlier {
            Some(true) => "At the last look before the timeout",
            _ => "At the timeout",
        };
        format!(
            "{when} {}.",
            names::ring(&ring)
                .replacen(" are ", " were ", 1)
                .replacen(" is ", " was ", 1)
        )
    });
    let repeats = evidence
        .timeouts
        .filter(|count| *count > 1)
        .map(|count| format!("It has timed out {count} times."));
    match finding.parent {
        Some(parent) => story(
            [
                Some(format!("It follows from finding {}.", parent.0)),
                ring,
                repeats,
            ],
            format!("(read-only): see finding {}.", parent.0),
        ),
        None if evidence.from_log.is_some() || evidence.unobserved_ms.is_some() => story(
            [
                said("Its ring was not seen then, so the cause is unknown."),
                repeats,
            ],
            "(read-only): run \"dmesg | qptrace explain\", and leave \"qptrace watch -o\" running for the next time.",
        ),
        None => story(
            [ring, repeats],
            "(read-only): keep watching; the cause is told once the queue has stood for --stall-after.",
        ),
    }
}

pub fn in_dump(evidence: &Evidence) -> Option<String> {
    said(match evidence.in_dump? {
        DumpEvidence::LastSend => "The dump dates this by the queue's last send (trans_start).",
        DumpEvidence::Watchdog => {
            "The dump dates this by the queue's last send (trans_start), and the watchdog fired after it."
        }
        DumpEvidence::BlockRequest => {
            "The dump dates this by the deadline of a block request that it has not sent."
        }
        DumpEvidence::CannotMend => "The dump does not show since when, but this cannot mend.",
    })
}

pub fn failed_posts(evidence: &Evidence) -> Option<String> {
    let errnos = evidence
        .post_errnos
        .iter()
        .flatten()
        .map(|(name, count)| format!("{count} with -{name}"));
    let errnos: Vec<_> = errnos.collect();
    let inferred = if evidence.post_errors_inferred == Some(true) {
        ", as inferred from the ring"
    } else {
        ""
    };
    Some(format!(
        "{} failed{inferred}: {}.",
        counted(evidence.post_errors?, "post"),
        errnos.join(", ")
    ))
}
