//! What is known of one adapter, and whether its driver takes it for dead.

use std::collections::{BTreeMap, BTreeSet};

use qptrace_trace::{Adapter, AsyncEvent, BootTime, DeviceFault, Module, QueueId, QueueInfo};

use super::finding::*;
use super::findings::Findings;
use super::port::Port;

#[derive(Default)]
pub struct AdapterState {
    pub adapter: Adapter,
    /// A record has described it. An Ethernet card with no RDMA device has only queues.
    pub is_described: bool,
    pub ports: BTreeMap<u32, Port>,
    pub has_shown_queue: bool,
    /// Its management QPs that are open. They close only when the device goes away.
    management_queues: BTreeSet<QueueId>,
    /// The device has lost those QPs or its driver, and has not come back.
    pub has_gone: bool,
    pub fatal: Option<FindingId>,
    fault: Option<DeviceFault>,
    syndrome: Option<u8>,
    has_raised_fatal: bool,
}

impl AdapterState {
    /// The port that a queue sends through. A queue that states none is on port 1 only if the
    /// adapter is not known to have any other.
    pub fn port_of(&self, queue: &QueueInfo) -> Option<u32> {
        if queue.port.is_some() {
            return queue.port;
        }
        let has_one_port = self.ports.keys().all(|number| *number == 1);
        has_one_port.then_some(1)
    }

    pub fn describe(&mut self, adapter: &Adapter) {
        self.adapter = adapter.clone();
        self.is_described = true;
        // A device that shows no queue has no other way to show that it is back.
        if !self.has_shown_queue {
            self.has_gone = false;
        }
    }

    pub fn note_new_queue(&mut self, id: QueueId, queue: &QueueInfo) {
        self.has_shown_queue = true;
        self.has_gone = false;
        if queue.is_management() {
            self.management_queues.insert(id);
        }
    }

    pub fn note_closed_queue(&mut self, id: QueueId) {
        if self.management_queues.remove(&id) && self.management_queues.is_empty() {
            self.has_gone = true;
        }
    }

    pub fn follow_modules(&mut self, before: &[Module], now: &[Module]) {
        let is_driver = |module: &Module| Some(&module.name) == self.adapter.driver.as_ref();
        if before.iter().any(is_driver) && !now.iter().any(is_driver) {
            self.has_gone = true;
        }
    }

    /// Its driver completes what is outstanding by itself, as flushed.
    pub fn is_flushing(&self) -> bool {
        self.has_raised_fatal || self.fault == Some(DeviceFault::ErrorState)
    }

    fn state_fatal(
        &mut self,
        t: BootTime,
        findings: &mut Findings,
        add: impl FnOnce(&mut Finding),
    ) {
        let device = &self.adapter.device;
        let id = *self.fatal.get_or_insert_with(|| {
            findings.open(Finding::new(Verdict::DeviceFatal, t).on(device, None))
        });
        findings.revise(id, add);
        if self.is_flushing() {
            findings.revoke_recoveries(&self.adapter.device);
        }
    }

    pub fn take_fault(
        &mut self,
        fault: Option<DeviceFault>,
        t: BootTime,
        is_first_look: bool,
        findings: &mut Findings,
    ) {
        // A driver leaves its error state only by resetting the adapter.
        let outcome = if self.is_flushing() {
            Outcome::Reset
        } else {
            Outcome::Recovered
        };
        self.has_raised_fatal &= fault.is_some();
        self.fault = fault;
        self.judge(outcome, t, is_first_look, findings);
    }

    pub fn take_syndrome(
        &mut self,
        syndrome: Option<u8>,
        t: BootTime,
        is_first_look: bool,
        findings: &mut Findings,
    ) {
        self.syndrome = syndrome;
        self.judge(Outcome::Recovered, t, is_first_look, findings);
    }

    fn judge(
        &mut self,
        if_well: Outcome,
        t: BootTime,
        is_first_look: bool,
        findings: &mut Findings,
    ) {
        let (fault, syndrome) = (self.fault.clone(), self.syndrome);
        if fault.is_none() && syndrome.is_none() && !self.has_raised_fatal {
            return findings.end(&mut self.fatal, if_well, t);
        }
        self.state_fatal(t, findings, |finding| {
            let evidence = &mut finding.evidence;
            evidence.fault = fault.or(evidence.fault.take());
            evidence.firmware_syndrome = syndrome.or(evidence.firmware_syndrome);
            finding.age_is_lower_bound |= is_first_look;
        });
    }

    pub fn take_fatal_event(&mut self, event: &AsyncEvent, t: BootTime, findings: &mut Findings) {
        self.has_raised_fatal = true;
        self.state_fatal(t, findings, |finding| {
            finding.evidence.async_event = Some(event.to_owned())
        });
    }
}
