//! mlx5's netdev send queues, for enhanced IPoIB and for Ethernet.

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, PageSize, ReadError, ReadResult,
};
use qptrace_trace::{Request, Ring, RingUnit};
use tracer_common::RingOffsets;

use super::buffer::{BufferFields, Buffers};
use super::cq::{CoreCqFields, CoreCqs, EqFields, KernelCq};
use super::discovery;
use super::request::{self, Blocks};
use crate::drivers::mellanox::owner_bit_cq::OwnerBitCq;
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::netdev::{Netdev, TxQueue};
use crate::rdma::ring_buffer::{OVERFULL, RingBuffer};
use crate::rdma::{
    AdapterSpec, CompletionQueue, DriverKind, DriverSpec, InterfaceSpec, NetdevDriver, Outstanding,
    RingReading, SendQueue, SendQueueSpec, SendRing, Visibility,
};

const MODULE: &str = "mlx5_core";
const ACTIVATE: &str = "mlx5e_activate_txqsq";

offsets! {
    struct SqFields in "mlx5_core" {
        /// This is an array of pointers in old kernels, and a pointer to such an array in new ones.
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
        /// This is absent from a build without IPoIB.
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
        // MLNX_OFED splits that function in two, which the compiler inlines where an interface is
        // opened. The first is still called when a ring is recovered in place.
        HookSpec::new(MODULE, "mlx5e_enable_txqsq", Role::TxReset).in_place_of(ACTIVATE),
        HookSpec::new(MODULE, "mlx5e_close_txqsq", Role::TxReset).in_place_of(ACTIVATE),
    ],
    discovery: &[discovery::netdev::STEPS],
    kind: DriverKind::Netdev(
        InterfaceSpec {
            // The driver's interfaces are Ethernet ports and their representors.
            check: discovery::netdev::check,
            open: |layout, _, page| Ok(Box::new(Mlx5Netdevs::new(layout, page)?)),
        },
        SendQueueSpec {
            verbs_module: super::MODULE,
            offloaded_send: "mlx5i_xmit",
            indexes: discovery::netdev::INDEXES,
            representor_ops: "mlx5e_netdev_ops_rep",
        },
    ),
    adapter: AdapterSpec::NONE,
};

/// The bit of a send queue's state that is set while the driver uses the queue.
pub const ENABLED: u64 = 1;

/// The layout that the readers of all send queues share.
struct Queues {
    fields: SqFields,
    buffers: Buffers,
}

pub struct Mlx5Netdevs {
    queues: Rc<Queues>,
    cqs: Rc<CoreCqs>,
}

impl Mlx5Netdevs {
    pub fn new(layout: &Layout, page: PageSize) -> Result<Self, MissingField> {
        Ok(Self {
            queues: Rc::new(Queues {
                fields: SqFields::resolve(layout)?,
                buffers: Buffers::new(layout, page)?,
            }),
            cqs: Rc::new(CoreCqs::new(layout, page)?),
        })
    }
}

impl NetdevDriver for Mlx5Netdevs {
    fn ring_offsets(&self) -> RingOffsets {
        RingOffsets {
            head: self.queues.fields.head.offset,
            tail: self.queues.fields.tail.offset,
            width: 2,
            ..RingOffsets::NONE
        }
    }

    fn visibility(&self) -> Visibility {
        let arming = self.queues.fields.core_cq.is_some() && self.cqs.shows_arming();
        Visibility {
            arming,
            interrupts: arming,
            ..Visibility::FULL
        }
    }

    fn cq_member(&self) -> Field {
        self.queues.fields.cq
    }

    /// A closed interface's table still points at its freed queues, so each queue is checked.
    fn send_queues(
        &self,
        memory: &dyn KernelMemory,
        netdev: &Netdev,
        is_ipoib: bool,
    ) -> ReadResult<Vec<SendQueue>> {
        let fields = &self.queues.fields;
        let mut private = netdev.private;
        if is_ipoib {
            let unknown =
                ReadError::Implausible("the offset of mlx5i_priv.mlx5e_priv is not known");
            private = private + fields.under_ipoib.ok_or(unknown)?;
        }
        let mut table = private + fields.table;
        if fields.table.size == 8 {
            table = memory.pointer(table)?;
        }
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
        let fields = &self.queues.fields;
        let ring = NetdevRing {
            shared: self.queues.clone(),
            queue,
            in_use: Blocks::default(),
            completions: 0,
        };
        let cq = OwnerBitCq(KernelCq {
            layout: self.cqs.clone(),
            core: fields.core_cq.map(|member| queue.address + member),
            consumer_index: queue.address + fields.cq_index,
            buffer: queue.address + fields.cq_buffer,
            mask: None,
            names_qps: false,
        });
        (Box::new(ring), Box::new(cq))
    }
}

impl SqFields {
    /// The number of the send queue at `address`, if that is open and serves `tx_queue`.
    fn number_if_open(
        &self,
        memory: &dyn KernelMemory,
        address: KernelAddress,
        tx_queue: &TxQueue,
    ) -> Option<u32> {
        let [served, number, state] = memory
            .fields(address, [self.tx_queue, self.number, self.state])
            .ok()?;
        // When the driver fails to reopen its rings after a timeout, it disables the stuck one and
        // leaves it in place.
        let is_open = served == tx_queue.address.0
            && (state & ENABLED != 0 || tx_queue.is_stuck_after_timeout(memory));
        is_open.then_some(number as u32)
    }
}

struct NetdevRing {
    shared: Rc<Queues>,
    queue: SendQueue,
    /// The blocks that the last read found in use.
    in_use: Blocks,
    /// The CQ's consumer index at the last read.
    completions: u32,
}

impl NetdevRing {
    fn blocks(&self, memory: &dyn KernelMemory) -> ReadResult<RingBuffer> {
        self.shared
            .buffers
            .open(memory, self.queue.address + self.shared.fields.buffer)
    }
}

impl SendRing for NetdevRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let fields = &self.shared.fields;
        let address = self.queue.address;
        let [head, tail, completions] =
            memory.fields(address, [fields.head, fields.tail, fields.cq_index])?;
        let capacity = self.blocks(memory)?.entries;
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
        // The ring's 16-bit indexes can wrap within one interval, so only the CQ's index shows that
        // the ring is a new one.
        let completions = completions as u32;
        let restarted =
            self.completions != 0 && completions.wrapping_sub(self.completions).cast_signed() < 0;
        self.completions = completions;
        self.in_use = Blocks {
            tail: tail as u16,
            head: head as u16,
        };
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
            restarted,
            ..RingReading::new(ring)
        })
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let requests = request::list(memory, &self.blocks(memory)?, self.in_use, None)?;
        Ok(requests.as_deref().map(request::count))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let ring = self.blocks(memory).ok()?;
        let requests = request::list(memory, &ring, self.in_use, None).ok()??;
        let oldest = request::oldest(&requests)?.decode(memory, &ring, None)?;
        Some((oldest, None))
    }
}
