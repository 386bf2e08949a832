//! mthca's completion and event queues.
//!
//! Their owner bits do not tell the lap, as later adapters' do. The adapter clears an entry's bit
//! when it writes the entry, and the driver sets the bit again when it has read it.

use std::rc::Rc;

use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{EqState, Side};

use super::{CqFields, Fields, LOG_ENTRY};
use crate::drivers::mellanox;
use crate::drivers::mellanox::completion::{ManagementQps, failure};
use crate::drivers::mellanox::events::{self, ArmRequest, EventQueue};
use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{Completion, CompletionQueue, Notification};

/// The one EQ for completions comes after those for commands and for other events.
const COMPLETION_EQ: u64 = 2;
const CQN_IN_EVENT: usize = 4;
/// A failed completion's opcode has all of these bits. The remaining bit tells its side.
const ERROR: u8 = 0xfe;
const IS_SEND: u8 = 0x80;
const OWNER: u8 = 0x80;

fn is_unread(entry: &[u8]) -> bool {
    entry[31] & OWNER == 0
}

pub(super) struct Cq {
    pub driver: Rc<Fields>,
    pub fields: CqFields,
    pub address: KernelAddress,
    pub device: KernelAddress,
    pub management: ManagementQps,
}

impl Cq {
    fn entries(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        let members = [self.fields.mask, self.fields.is_direct, self.fields.buffer];
        let [mask, is_direct, buffer] = memory.fields(self.address, members)?;
        let pages = self.driver.pages(is_direct != 0, KernelAddress(buffer));
        RingBuffer::masked(pages, 0, mask, LOG_ENTRY)
    }

    fn decode(&self, entry: &[u8]) -> Completion {
        let opcode = entry[28];
        let has_failed = opcode & ERROR == ERROR;
        let is_send = if has_failed {
            opcode & 1 != 0
        } else {
            entry[29] & IS_SEND != 0
        };
        Completion {
            qpn: Some(self.management.qpn(mellanox::number(entry, 0))),
            side: Side::send_if(is_send),
            side_is_a_guess: false,
            error: has_failed.then(|| failure(entry[16], entry[17])),
        }
    }

    fn event_queue(&self, memory: &dyn KernelMemory, cqn: u32) -> Option<EqState> {
        let fields = self.driver.device?;
        let pci_fields = self.driver.pci?;
        let eq = self.device + fields.eqs + COMPLETION_EQ * u64::from(fields.eq.size);
        let members = [
            fields.eqn,
            fields.has_own_irq,
            fields.irq,
            fields.consumer_index,
            fields.entries,
            fields.list,
        ];
        let [eqn, has_own_irq, mut irq, index, entries, list] = memory.fields(eq, members).ok()?;
        if has_own_irq == 0 {
            let pci = memory.pointer(self.device + fields.pci).ok()?;
            irq = memory.field(pci, pci_fields.irq).ok()?;
        }
        let pages = self.driver.pages(false, KernelAddress(list));
        let eq = EventQueue {
            eqn: eqn as u32,
            irq: irq as u32,
            entries: RingBuffer::masked(pages, 0, entries.wrapping_sub(1), LOG_ENTRY).ok()?,
            consumer_index: index as u32,
            cqn_offset: CQN_IN_EVENT,
        };
        eq.state(memory, cqn, |_, entry| is_unread(entry).then_some(entry))
    }
}

impl CompletionQueue for Cq {
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        Ok(memory.field(self.address, self.fields.consumer_index)? as u32)
    }

    fn waiting(&self, memory: &dyn KernelMemory, first: u32) -> ReadResult<Vec<Completion>> {
        let ring = self.entries(memory)?;
        ring.decode_written(
            memory,
            first,
            |_, entry| is_unread(entry),
            |entry| Some(self.decode(entry)),
        )
    }

    fn taken(
        &self,
        memory: &dyn KernelMemory,
        end: u32,
        count: u32,
    ) -> ReadResult<Vec<Completion>> {
        let ring = self.entries(memory)?;
        ring.decode_before(memory, end, count, |_, entry| {
            (!is_unread(entry)).then(|| self.decode(entry))
        })
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let members = [
            self.fields.cqn,
            self.fields.arm_record,
            self.fields.arm_sequence,
        ];
        let [cqn, record, sequence] = memory.fields(self.address, members)?;
        let cqn = cqn as u32;
        let eq = self.event_queue(memory, cqn);
        // Tavor has no record, so nothing shows whether its CQs are armed.
        let Some(record) = KernelAddress(record).non_null() else {
            return Ok(Notification {
                cqn: Some(cqn),
                eq,
                ..Notification::default()
            });
        };
        let record = memory.be32(record + 4)?;
        let request = ArmRequest::from_command(record & 7, record >> 3);
        Ok(events::notification(cqn, request, sequence as u32, eq))
    }
}
