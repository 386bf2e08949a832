//! `device-fatal`: the driver or the firmware says that the adapter has failed.

use qptrace_trace::{AsyncEvent, BootTime, DeviceFault};

use crate::adapter::AdapterState;
use crate::clocks::Since;
use crate::finding::*;
use crate::findings::{Findings, Slot};

/// What an adapter's driver and firmware have last reported.
#[derive(Default)]
pub struct Health {
    pub finding: Slot<AdapterFailure>,
    fault: Option<DeviceFault>,
    syndrome: Option<u8>,
    has_raised_fatal_event: bool,
}

impl Health {
    /// True if the driver completes what is outstanding by itself, as flushed.
    pub fn is_flushing(&self) -> bool {
        self.has_raised_fatal_event || self.fault == Some(DeviceFault::ErrorState)
    }

    fn is_well(&self) -> bool {
        self.fault.is_none() && self.syndrome.is_none() && !self.has_raised_fatal_event
    }
}

pub fn take_fault(
    adapter: &mut AdapterState,
    fault: Option<DeviceFault>,
    now: Since,
    findings: &mut Findings,
) {
    let health = &mut adapter.health;
    // A driver leaves its error state only by resetting the adapter.
    let outcome_if_well = if health.is_flushing() {
        Outcome::Reset
    } else {
        Outcome::Recovered
    };
    if fault.is_none() {
        health.has_raised_fatal_event = false;
    }
    health.fault = fault;
    judge(adapter, outcome_if_well, now, findings);
}

pub fn take_syndrome(
    adapter: &mut AdapterState,
    syndrome: Option<u8>,
    now: Since,
    findings: &mut Findings,
) {
    adapter.health.syndrome = syndrome;
    judge(adapter, Outcome::Recovered, now, findings);
}

pub fn take_fatal_event(
    adapter: &mut AdapterState,
    event: &AsyncEvent,
    t: BootTime,
    findings: &mut Findings,
) {
    adapter.health.has_raised_fatal_event = true;
    open_if_new(adapter, t, findings);
    let finding = adapter.health.finding;
    finding.revise(findings, |failure| {
        failure.async_event = Some(event.clone())
    });
}

fn judge(
    adapter: &mut AdapterState,
    outcome_if_well: Outcome,
    now: Since,
    findings: &mut Findings,
) {
    if adapter.health.is_well() {
        adapter.health.finding.end(findings, outcome_if_well, now.t);
        return;
    }
    open_if_new(adapter, now.t, findings);
    let health = &adapter.health;
    // The finding keeps a sign that has since gone away.
    health.finding.revise(findings, |failure| {
        failure.fault = health.fault.clone().or(failure.fault.take());
        failure.firmware_syndrome = health.syndrome.or(failure.firmware_syndrome);
    });
    if now.is_lower_bound {
        health
            .finding
            .revise_finding(findings, |finding| finding.age_is_lower_bound = true);
    }
}

fn open_if_new(adapter: &mut AdapterState, t: BootTime, findings: &mut Findings) {
    let device = &adapter.adapter.device;
    let health = &mut adapter.health;
    if !health.finding.is_open() {
        let subject = Subject::Device(device.clone(), None);
        health.finding.open(
            findings,
            Finding::new(subject, AdapterFailure::default(), t),
        );
    }
    if health.is_flushing() {
        findings.revoke_recoveries(device);
    }
}
