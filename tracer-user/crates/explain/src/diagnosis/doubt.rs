//! The answer for a log that shows no RDMA incident.
//!
//! To clear RDMA, the log must be able to show an incident, and all of it must have been understood.

use super::explanation::{AdapterRole, Confidence, Diagnosis, Step};
use crate::events::EventLog;

/// Why the log cannot clear RDMA. `None` if it can.
pub fn reason(log: &EventLog, is_complete: bool) -> Option<&'static str> {
    let has_known_speaker = log.is_system_log
        || log.recognized_lines > 0
        || log.hosts.boots.iter().any(|boot| !boot.adapters.is_empty());
    if log.unknown.rdma_errors.count > 0 {
        Some("Some lines speak of RDMA and of trouble, in words that qptrace does not know.")
    } else if log.unknown.fatal_errors.count > 0 {
        Some("Some lines report a fatal error, in words that qptrace does not know.")
    } else if !is_complete {
        Some("A part of the input was not read, and the rest shows no RDMA incident.")
    } else if !has_known_speaker {
        Some("No line is known as the kernel's or as a communication library's.")
    } else if log.unknown.has_unexplained_program_output() {
        Some(
            "This is a program's output. It holds no failure that qptrace knows, but a program can report one in words of its own.",
        )
    } else {
        None
    }
}

pub fn without_incident(doubt: Option<&str>, is_system_log: bool) -> Diagnosis {
    // A job's output is mostly read once the job is gone, and a scan would find none of its queues.
    let step = if is_system_log {
        "If something is stuck now, look at the queues themselves: qptrace scan"
    } else {
        "On the job's nodes, see what the kernel says: dmesg | qptrace explain"
    };
    let cleared = Diagnosis {
        summary: "The log holds no failure that qptrace knows.".to_owned(),
        first_event: None,
        confidence: Confidence::Likely,
        adapter_role: AdapterRole::NotInvolved,
        rdma_related: Some(false),
        host: None,
        boot: 0,
        notes: vec!["A queue can stall without a word in the log.".to_owned()],
        next_steps: vec![Step::read_only(step)],
        events: Vec::new(),
    };
    match doubt {
        None => cleared,
        Some(reason) => Diagnosis {
            summary: reason.to_owned(),
            confidence: Confidence::Undecided,
            adapter_role: AdapterRole::Unknown,
            rdma_related: None,
            ..cleared
        },
    }
}
