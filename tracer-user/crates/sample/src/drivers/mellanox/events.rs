//! How a CQ's consumer hears of completions: it arms the CQ, and the adapter writes an event to an
//! EQ.

use qptrace_target::KernelMemory;
use qptrace_trace::EqState;

use super::number;
use crate::rdma::Notification;
use crate::rdma::ring_buffer::RingBuffer;

const COMPLETION_EVENT: u8 = 0;
/// The command by which mthca and mlx4 arm a CQ for solicited completions only.
const ARM_SOLICITED: u32 = 1;
/// A doorbell record holds two bits of the sequence number.
const SEQUENCE_MASK: u32 = 3;

/// The last request for an event, as a CQ's doorbell record holds it.
#[derive(Clone, Copy)]
pub struct ArmRequest {
    /// Only the lowest two bits count.
    pub sequence: u32,
    pub is_solicited_only: bool,
}

impl ArmRequest {
    /// For mthca's and mlx4's records, whose command is 0 until the CQ is first armed.
    pub fn from_command(command: u32, sequence: u32) -> Option<Self> {
        (command != 0).then_some(Self {
            sequence,
            is_solicited_only: command == ARM_SOLICITED,
        })
    }
}

/// Tells whether a CQ is armed. Arming copies the driver's sequence number into the doorbell
/// record, and handling an event advances the driver's number.
pub fn notification(
    cqn: u32,
    request: Option<ArmRequest>,
    driver_sequence: u32,
    eq: Option<EqState>,
) -> Notification {
    let pending = request
        .filter(|request| request.sequence & SEQUENCE_MASK == driver_sequence & SEQUENCE_MASK);
    Notification {
        cqn: Some(cqn),
        armed: Some(pending.is_some()),
        polled_directly: pending.is_some_and(|request| request.is_solicited_only),
        eq,
    }
}

pub struct EventQueue {
    pub eqn: u32,
    pub irq: u32,
    pub entries: RingBuffer,
    pub consumer_index: u32,
    /// Where a completion event holds its CQ's number.
    pub cqn_offset: usize,
}

impl EventQueue {
    /// Describes the EQ, and tells whether an unread event in it is for the CQ `cqn`. `unread`
    /// takes an entry's index and bytes, and gives the event in it if the driver has yet to read
    /// that.
    pub fn state(
        &self,
        memory: &dyn KernelMemory,
        cqn: u32,
        unread: impl Fn(u32, &[u8]) -> Option<&[u8]>,
    ) -> Option<EqState> {
        let mut event_waiting = false;
        let ring = &self.entries;
        let scanned = ring.scan(memory, self.consumer_index, ring.entries, |index, entry| {
            let Some(event) = unread(index, entry) else {
                return false;
            };
            event_waiting = event[1] == COMPLETION_EVENT && number(event, self.cqn_offset) == cqn;
            !event_waiting
        });
        scanned.ok()?;
        Some(EqState {
            eqn: self.eqn,
            irq: self.irq,
            event_waiting,
        })
    }
}
