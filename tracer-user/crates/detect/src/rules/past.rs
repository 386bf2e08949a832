//! Findings about cards that have no driver or are gone, and about the faults within a scan's
//! `--recent` from which a driver has since recovered. Mostly the kernel's log tells of these.

use std::collections::BTreeMap;

use qptrace_trace::{BootTime, Logged, LoggedError, NoDriver, UnboundCard};

use super::timeout;
use crate::adapter::AdapterState;
use crate::finding::*;
use crate::findings::Findings;
use crate::{Detector, Topic, Unobserved};

/// The open finding about each card that has no device, by its PCI address.
#[derive(Default)]
pub struct FailedCards(BTreeMap<String, FindingId>);

impl FailedCards {
    fn open(&mut self, pci_address: &str, finding: Finding, findings: &mut Findings) {
        self.0.insert(pci_address.to_owned(), findings.add(finding));
    }

    /// The card has a device now.
    pub fn note_recovery(&mut self, pci_address: &str, t: BootTime, findings: &mut Findings) {
        if let Some(id) = self.0.remove(pci_address) {
            findings.end(id, Outcome::Recovered, t);
        }
    }

    /// A driver has just failed to take the card.
    pub fn take_failed_probe(
        &mut self,
        pci_address: &str,
        attempt: ProbeAttempt,
        t: BootTime,
        findings: &mut Findings,
    ) {
        self.open(
            pci_address,
            failed_probe(pci_address, Some(attempt), t),
            findings,
        );
    }
}

fn failed_probe(pci_address: &str, attempt: Option<ProbeAttempt>, t: BootTime) -> Finding {
    let pci_address = pci_address.to_owned();
    Finding::new(
        Subject::Card,
        FailedProbe {
            pci_address,
            attempt,
        },
        t,
    )
}

/// Judges the cards that had no driver at the first look.
pub fn judge_unbound_cards(detector: &mut Detector, t: BootTime) {
    // Under `--lqpn` and `--pid` no other card was asked about.
    if detector.header.settings.filtered {
        return;
    }
    let is_scan = detector.is_scan();
    let has_device = detector.adapters.described().next().is_some();
    for UnboundCard {
        pci_address,
        reason,
        ..
    } in &detector.unbound_cards
    {
        let finding = match reason {
            Some(NoDriver::ProbeFailed {
                t: when,
                driver,
                errno,
            }) => {
                let attempt = ProbeAttempt::new(driver, *errno, None);
                failed_probe(pci_address, Some(attempt), t).logged_at(*when)
            }
            // A watch may be started before the drivers are. A node with no device is blind anyway.
            Some(NoDriver::NeverProbed) if is_scan && has_device => {
                failed_probe(pci_address, None, t)
            }
            Some(NoDriver::Unknown) if is_scan => {
                let reason = format!(
                    "the card at {pci_address} has no driver, and the kernel's log no longer tells why"
                );
                detector
                    .blindness
                    .note(Unobserved::new(Topic::Devices, reason));
                continue;
            }
            _ => continue,
        };
        detector
            .failed_cards
            .open(pci_address, finding, &mut detector.findings);
    }
}

pub fn judge_logged(detector: &mut Detector, logged: &Logged, t: BootTime) {
    // Only the first pass looks back. What happens after it is seen as it happens.
    let is_first_look = detector.is_first_look();
    let looks_back = detector
        .header
        .settings
        .mode()
        .looks_back()
        .unwrap_or_default();
    let is_recent =
        |when: BootTime| is_first_look && !looks_back.is_zero() && t.since(when) <= looks_back;
    if is_first_look {
        detector.log_begins_within_recent = logged.begins.filter(|begins| is_recent(*begins));
    }
    for (pci_address, error) in &logged.fatal_errors {
        if error.is_gone || is_recent(error.t) {
            judge_fatal_error(detector, pci_address, error, t);
        }
    }
    for (netdev, &when) in &logged.timeouts {
        if is_recent(when) {
            judge_timeout(detector, netdev, when, t);
        }
    }
}

fn judge_fatal_error(detector: &mut Detector, pci_address: &str, error: &LoggedError, t: BootTime) {
    // A card that has no RDMA device goes by its PCI address.
    let is_the_card = |state: &&AdapterState| {
        let adapter = &state.adapter;
        adapter.pci_address.as_deref() == Some(pci_address) || adapter.device == pci_address
    };
    let adapter = detector.adapters.by_name.values().find(is_the_card);
    let has_finding = adapter.is_some_and(|adapter| adapter.health.finding.is_open())
        || detector.failed_cards.0.contains_key(pci_address);
    if has_finding {
        return;
    }
    let subject = match adapter {
        Some(state) => Subject::Device(state.adapter.device.clone(), None),
        None => Subject::Card,
    };
    let failure = AdapterFailure {
        logged_card: Some(LoggedCard {
            driver: error.driver.clone(),
            pci_address: pci_address.to_owned(),
        }),
        ..AdapterFailure::default()
    };
    let finding = Finding::new(subject, failure, t).logged_at(error.t);
    if error.is_gone {
        detector
            .failed_cards
            .open(pci_address, finding, &mut detector.findings);
    } else {
        let id = detector.findings.add(finding);
        detector.findings.end(id, Outcome::Reset, t);
    }
}

/// The queues' counters say which of them timed out. The log says when, by the interface's name.
fn judge_timeout(detector: &mut Detector, netdev: &str, when: BootTime, t: BootTime) {
    let timed_out: Vec<_> = detector
        .queues()
        .filter(|queue| queue.earlier_timeouts > 0 && queue.info.netdev.as_deref() == Some(netdev))
        .collect();
    // Each network namespace may have an interface of the same name, as every pod has a net1.
    let is_one_interface = timed_out
        .windows(2)
        .all(|pair| pair[0].info.device == pair[1].info.device);
    let ids: Vec<_> = timed_out.iter().map(|queue| queue.id).collect();
    if !is_one_interface {
        let reason = format!(
            "an interface called {netdev} timed out within --recent; several of that name have timed out, and the kernel's log does not say which one it was"
        );
        detector
            .blindness
            .note(Unobserved::new(Topic::Queues, reason));
        return;
    }
    for id in ids {
        detector.with_queue(id, t, |queue, at, findings| {
            timeout::take_logged(queue, when, at, findings);
        });
    }
}
