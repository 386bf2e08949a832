//! A cxgb4 CQ. It has two rings: one that the adapter writes, and one that the driver writes.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{KernelAddress, KernelMemory, ReadResult};
use qptrace_trace::{Qpn, Side, WcStatus};

use crate::rdma::ring_buffer::{BAD_GEOMETRY, Odometer, Pages, RingBuffer, be32};
use crate::rdma::{Completion, CompletionQueue, Notification};

offsets! {
    pub struct CqFields in "iw_cxgb4" {
        entry: "t4_cqe",
        cqn: "c4iw_cq.cq.cqid",
        entries: "c4iw_cq.cq.size",
        buffer: "c4iw_cq.cq.queue",
        consumer_index: "c4iw_cq.cq.cidx",
        generation: "c4iw_cq.cq.gen",
        /// Flushes, and completions that came out of order, wait in the driver's ring.
        software_buffer: "c4iw_cq.cq.sw_queue",
        software_index: "c4iw_cq.cq.sw_cidx",
        software_waiting: "c4iw_cq.cq.sw_in_use",
        flags: "c4iw_cq.cq.flags",
    }
}

const CQ_ARMED: u64 = 1 << 1;
const IS_SEND: u32 = 1 << 4;
const READ_RESPONSE: u32 = 2;
const TERMINATE: u32 = 7;

/// The adapter's ring, and the consumer's place in it.
struct HardwareRing {
    ring: RingBuffer,
    index: u32,
    /// The bit that the adapter writes into each entry during the consumer's present lap.
    generation: bool,
}

impl HardwareRing {
    /// Whether `entry` was written on the lap that the consumer is on.
    fn is_current(&self, entry: &[u8]) -> bool {
        (entry[entry.len() - 8] & 0x80 != 0) == self.generation
    }
}

/// The status that the driver gives its consumers for one of the adapter's error codes.
fn status(code: u32) -> WcStatus {
    const LOCAL_LENGTH: WcStatus = WcStatus(1);
    const LOCAL_PROTECTION: WcStatus = WcStatus(4);
    const WINDOW_BIND: WcStatus = WcStatus(6);
    const LOCAL_ACCESS: WcStatus = WcStatus(8);
    const FATAL: WcStatus = WcStatus(19);
    match code {
        0x01 | 0x03 | 0x04 => LOCAL_ACCESS,
        0x02 => LOCAL_PROTECTION,
        0x05 => WcStatus::GENERAL_ERROR,
        0x06 => LOCAL_LENGTH,
        0x07 | 0x08 => WINDOW_BIND,
        0x0c => WcStatus::FLUSHED,
        _ => FATAL,
    }
}

/// `None` for an entry that was never written, and for one that the driver will drop.
fn decode(entry: &[u8]) -> Option<Completion> {
    let header = be32(entry, 0);
    let qpn = header >> 12;
    let code = header >> 5 & 0x1f;
    let opcode = header & 0xf;
    if qpn == 0 || opcode == TERMINATE {
        return None;
    }
    Some(Completion {
        qpn: Some(Qpn(qpn)),
        // The answer to a read comes marked as a receive, and completes a send request.
        side: Side::send_if(header & IS_SEND != 0 || opcode == READ_RESPONSE),
        side_is_a_guess: false,
        error: (code != 0).then(|| (status(code), Some(code))),
    })
}

pub struct Cq {
    fields: Rc<CqFields>,
    address: KernelAddress,
    taken_from_hardware: Odometer,
    taken_from_software: Odometer,
}

impl Cq {
    pub fn new(fields: Rc<CqFields>, address: KernelAddress) -> Self {
        Self {
            fields,
            address,
            taken_from_hardware: Odometer::default(),
            taken_from_software: Odometer::default(),
        }
    }

    fn ring(&self, buffer: u64, entries: u64) -> ReadResult<RingBuffer> {
        let pages = Pages::Contiguous(KernelAddress(buffer));
        RingBuffer::new(pages, 0, entries, self.fields.entry.size.into())
    }

    fn hardware_ring(&self, memory: &dyn KernelMemory) -> ReadResult<HardwareRing> {
        let fields = &*self.fields;
        let members = [
            fields.buffer,
            fields.entries,
            fields.consumer_index,
            fields.generation,
        ];
        let [buffer, entries, index, generation] = memory.fields(self.address, members)?;
        if index >= entries || generation > 1 {
            return Err(BAD_GEOMETRY);
        }
        Ok(HardwareRing {
            ring: self.ring(buffer, entries)?,
            index: index as u32,
            generation: generation == 1,
        })
    }
}

impl CompletionQueue for Cq {
    /// Counts what was taken from both rings.
    fn consumer_index(&self, memory: &dyn KernelMemory) -> ReadResult<u32> {
        let fields = &*self.fields;
        let members = [
            fields.entries,
            fields.consumer_index,
            fields.generation,
            fields.software_index,
        ];
        let [entries, index, generation, software_index] = memory
            .fields(self.address, members)?
            .map(|value| u32::from(value as u16));
        // With its generation, the index in the adapter's ring tells two laps apart.
        let in_two_laps = if generation & 1 == 0 {
            index
        } else {
            index + entries
        };
        let hardware = self.taken_from_hardware.advance(in_two_laps, 2 * entries);
        let software = self.taken_from_software.advance(software_index, entries);
        Ok(hardware.wrapping_add(software))
    }

    fn waiting(&self, memory: &dyn KernelMemory, _: u32) -> ReadResult<Vec<Completion>> {
        let fields = &*self.fields;
        let hardware = self.hardware_ring(memory)?;
        let lap = hardware.ring.entries;
        let members = [
            fields.software_buffer,
            fields.software_index,
            fields.software_waiting,
        ];
        let [buffer, first, count] = memory.fields(self.address, members)?;
        let software = self.ring(buffer, lap.into())?;
        let mut waiting =
            software.decode(memory, first as u32, count as u32, |_, entry| decode(entry))?;
        let is_written = |index, entry: &[u8]| hardware.is_current(entry) == (index < lap);
        waiting.extend(
            hardware
                .ring
                .decode_written(memory, hardware.index, is_written, decode)?,
        );
        Ok(waiting)
    }

    fn taken(&self, memory: &dyn KernelMemory, _: u32, count: u32) -> ReadResult<Vec<Completion>> {
        let hardware = self.hardware_ring(memory)?;
        let lap = hardware.ring.entries;
        hardware
            .ring
            .decode_before(memory, lap + hardware.index, count, |index, entry| {
                let is_overwritten = hardware.is_current(entry) != (index >= lap);
                if is_overwritten { None } else { decode(entry) }
            })
    }

    fn notification(&self, memory: &dyn KernelMemory) -> ReadResult<Notification> {
        let [cqn, flags] = memory.fields(self.address, [self.fields.cqn, self.fields.flags])?;
        Ok(Notification {
            cqn: Some(cqn as u32),
            armed: Some(flags & CQ_ARMED != 0),
            ..Notification::default()
        })
    }
}
