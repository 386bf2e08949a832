//! mlx5's netdev send queues, for enhanced IPoIB and for Ethernet.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadError, ReadResult,
};
use qptrace_trace::{Request, Ring, RingUnit};
use tracer_common::RingOffsets;

use super::buffer::{self, BufferFields};
use super::cq::{self, CoreCqFields, Cq, EqFields};
use super::discovery;
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::netdev::{Netdev, TxQueue};
use crate::rdma::ring_buffer::OVERFULL;
use crate::rdma::{
    AdapterSpec, CompletionQueue, DriverKind, DriverSpec, InterfaceSpec, NetdevDriver, Outstanding,
    RingReading, SendQueue, SendQueueSpec, SendRing, Visibility,
};

const MODULE: &str = "mlx5_core";
const ACTIVATE: &str = "mlx5e_activate_txqsq";

offsets! {
    struct SqFields in "mlx5_core" {
        /// An array of pointers in old kernels, and a pointer to one in new ones.
        table: "mlx5e_priv.txq2sq",
        head: "mlx5e_txqsq.pc",
        tail: "mlx5e_txqsq.cc",
        buffer: "mlx5e_txqsq.wq.fbc",
        tx_queue: "mlx5e_txqsq.txq",
        number: "mlx5e_txqsq.sqn",
        state: "mlx5e_txqsq.state",
        cq: "mlx5e_txqsq.cq",
        cq_buffer: "mlx5e_txqsq.cq.wq.fbc",
        cq_index: "mlx5e_txqsq.cq.wq.cc",
    }
    optional {
        core_cq: "mlx5e_txqsq.cq.mcq",
        /// Absent from a build without IPoIB.
        under_ipoib: "mlx5i_priv.mlx5e_priv",
    }
}

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[
        SqFields::FIELDS,
        BufferFields::FIELDS,
        CoreCqFields::FIELDS,
        EqFields::FIELDS,
    ],
    hooks: &[
        HookSpec::new(MODULE, "mlx5i_sq_xmit", Role::Transmit),
        HookSpec::new(MODULE, "mlx5e_poll_tx_cq", Role::TxPoll),
        HookSpec::new(MODULE, ACTIVATE, Role::TxReset),
        // MLNX_OFED splits that in two, which the compiler inlines where an interface is opened.
        // The first is still called when a ring is recovered in place.
        HookSpec::new(MODULE, "mlx5e_enable_txqsq", Role::TxReset).in_place_of(ACTIVATE),
        HookSpec::new(MODULE, "mlx5e_close_txqsq", Role::TxReset).in_place_of(ACTIVATE),
    ],
    discovery: &[discovery::netdev::STEPS],
    kind: DriverKind::Netdev(
        InterfaceSpec {
            // Ethernet ports, and their representors.
            check: discovery::netdev::check,
            open: |layout, _| Ok(Box::new(Mlx5Netdevs::new(layout)?)),
        },
        SendQueueSpec {
            verbs_module: super::MODULE,
            offloaded_send: "mlx5i_xmit",
            indexes: discovery::netdev::INDEXES,
        },
    ),
    adapter: AdapterSpec::NONE,
};

const ENABLED: u64 = 1;

#[derive(Clone)]
pub struct Mlx5Netdevs {
    fields: Rc<(SqFields, BufferFields)>,
    cq: Rc<cq::Fields>,
}

impl Mlx5Netdevs {
    pub fn new(layout: &Layout) -> Result<Self, MissingField> {
        Ok(Self {
            fields: Rc::new((SqFields::resolve(layout)?, BufferFields::resolve(layout)?)),
            cq: cq::Fields::resolve(layout)?,
        })
    }
}

impl NetdevDriver for Mlx5Netdevs {
    fn ring_offsets(&self) -> RingOffsets {
        RingOffsets {
            head: self.fields.0.head.offset,
            tail: self.fields.0.tail.offset,
            width: 2,
            ..RingOffsets::NONE
        }
    }

    fn visibility(&self) -> Visibility {
        let arming = self.fields.0.core_cq.is_some() && self.cq.shows_arming();
        Visibility {
            arming,
            interrupts: arming,
            ..Visibility::FULL
        }
    }

    fn cq_member(&self) -> Field {
        self.fields.0.cq
    }

    /// A closed interface's table still points at its freed ones.
    fn send_queues(
        &self,
        memory: &dyn KernelMemory,
        netdev: &Netdev,
        ipoib: bool,
    ) -> ReadResult<Vec<SendQueue>> {
        let (fields, _) = &*self.fields;
        let private = match fields.under_ipoib {
            _ if !ipoib => netdev.private,
            Some(member) => netdev.private + member,
            None => {
                return Err(ReadError::Implausible(
                    "the offset of mlx5i_priv.mlx5e_priv is not known",
                ));
            }
        };
        let table = match fields.table.size {
            8 => memory.pointer(private + fields.table)?,
            _ => private + fields.table,
        };
        let queues = memory.pointers(table, netdev.queue_count as usize)?;
        let open = (0..).zip(queues).filter_map(|(index, address)| {
            let tx_queue = netdev.tx_queue(index);
            let number = fields.number_if_open(memory, address.non_null()?, &tx_queue)?;
            Some(SendQueue {
                address,
                number,
                tx_queue,
            })
        });
        Ok(open.collect())
    }

    fn open(&self, queue: SendQueue) -> (Box<dyn SendRing>, Box<dyn CompletionQueue>) {
        let (fields, _) = &*self.fields;
        let ring = NetdevRing {
            fields: self.fields.clone(),
            queue,
            blocks: (0, 0),
            completions: 0,
        };
        let cq = Cq {
            fields: self.cq.clone(),
            core: fields.core_cq.map(|member| queue.address + member),
            consumer_index: queue.address + fields.cq_index,
            buffer: queue.address + fields.cq_buffer,
            mask: None,
            shared: false,
        };
        (Box::new(ring), Box::new(cq))
    }
}

impl SqFields {
    fn number_if_open(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
        tx_queue: &TxQueue,
    ) -> Option<u32> {
        let [own_queue, number, state] = memory
            .fields(address, [self.tx_queue, self.number, self.state])
            .ok()?;
        // When the driver fails to reopen its rings after a timeout, it disables the stuck one and
        // leaves it in place.
        let is_open = own_queue == tx_queue.address.0
            && (state & ENABLED != 0 || tx_queue.is_stuck_after_timeout(memory));
        is_open.then_some(number as u32)
    }
}

struct NetdevRing {
    fields: Rc<(SqFields, BufferFields)>,
    queue: SendQueue,
    blocks: (u16, u16),
    completions: u32,
}

impl SendRing for NetdevRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let ((fields, buffers), address) = (&*self.fields, self.queue.address);
        let [head, tail, completions] =
            memory.fields(address, [fields.head, fields.tail, fields.cq_index])?;
        let capacity = buffers.open(memory, address + fields.buffer)?.entries;
        // Closing moves the tail in software, which must not pass for progress.
        if fields.number_if_open(memory, address, &self.queue.tx_queue) != Some(self.queue.number) {
            return Err(ReadError::Implausible(
                "the queue was closed while it was read",
            ));
        }
        let outstanding = u32::from((head as u16).wrapping_sub(tail as u16));
        if outstanding > capacity {
            return Err(OVERFULL);
        }
        // The 16-bit indexes wrap within one interval, so only the CQ's shows a new ring.
        let previous = std::mem::replace(&mut self.completions, completions as u32);
        self.blocks = (tail as u16, head as u16);
        let ring = Ring {
            head: head as u32,
            tail: tail as u32,
            capacity,
            unit: RingUnit::Wqebb,
            outstanding,
            full: outstanding == capacity,
            hides_laps: false,
        };
        Ok(RingReading {
            restarted: previous != 0 && self.completions.wrapping_sub(previous).cast_signed() < 0,
            ..RingReading::new(ring)
        })
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let (fields, buffers) = &*self.fields;
        let buffer = buffers.open(memory, self.queue.address + fields.buffer)?;
        let requests = buffer::work_requests(memory, &buffer, self.blocks, None)?;
        Ok(requests.as_deref().map(buffer::count_requests))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let (fields, buffers) = &*self.fields;
        let ring = buffers
            .open(memory, self.queue.address + fields.buffer)
            .ok()?;
        let requests = buffer::work_requests(memory, &ring, self.blocks, None).ok()??;
        Some((
            super::request::oldest(memory, &ring, &requests, None)?.0,
            None,
        ))
    }
}
