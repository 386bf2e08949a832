//! ConnectX-4 and later: `mlx5_ib`'s kernel QPs here, its user QPs in [`user`], and
//! `mlx5_core`'s netdev queues in [`netdev`].

mod buffer;
mod cq;
mod discovery;
mod health;
mod incarnation;
pub mod netdev;
mod request;
mod srq;
mod user;

use std::rc::Rc;

use qptrace_target::layout::offsets;
use qptrace_target::process::PageFields;
use qptrace_target::{
    Field, KernelAddress, KernelMemory, Layout, MissingField, ReadResult, Symbols,
};
use qptrace_trace::Request;
use qptrace_trace::codes::IbEvent;
use qptrace_trace::counters::Sign;
use tracer_common::{ABSENT, RingOffsets};

use self::buffer::{BufferFields, WorkRequest};
use self::cq::{CoreCqFields, Cq, EqFields};
use self::health::{HealthFields, HealthReader, TimerFields};
use self::incarnation::{DebugFields, Incarnations, InodeFields};
use self::srq::{SrqFields, Srqs};
use self::user::devx::{Devx, DevxFields};
use self::user::{UserFields, UserQueues};
use super::mellanox;
use crate::rdma::hooks::{HookSpec, Role};
use crate::rdma::ib_core::{Qp, QpType};
use crate::rdma::ring_buffer::RingBuffer;
use crate::rdma::{
    AdapterSpec, Card, CompletionQueue, Driver, DriverKind, DriverSpec, Health, NumberedCounters,
    OpenedQp, Outstanding, Receives, RingReading, SendRing, UntrackedQp, Visibility,
};

const MODULE: &str = "mlx5_ib";

pub const SPEC: DriverSpec = DriverSpec {
    module: MODULE,
    fields: &[
        QpFields::FIELDS,
        CqFields::FIELDS,
        SrqFields::FIELDS,
        HealthFields::FIELDS,
        TimerFields::FIELDS,
        DebugFields::FIELDS,
        InodeFields::FIELDS,
        BufferFields::FIELDS,
        CoreCqFields::FIELDS,
        EqFields::FIELDS,
        UserFields::FIELDS,
        mellanox::umem::fields_in(MODULE),
        DevxFields::FIELDS,
        PageFields::FIELDS,
    ],
    hooks: &[
        // The ops table holds a wrapper with no hook site, and drains do not go through it.
        HookSpec::new(MODULE, "mlx5_ib_post_send", Role::Post),
        HookSpec::new(MODULE, "mlx5_ib_poll_cq", Role::Poll),
        HookSpec::new(
            MODULE,
            "mlx5_ib_qp_event",
            Role::QpAsync(IbEvent::from_mellanox),
        ),
        HookSpec::new(
            MODULE,
            "mlx5_ib_cq_event",
            Role::CqAsync(IbEvent::from_mellanox),
        ),
    ],
    discovery: discovery::VERBS_STEPS,
    kind: DriverKind::Verbs(|layout, symbols| Ok(Box::new(Mlx5::new(layout, symbols)?))),
    adapter: ADAPTER,
};

const ADAPTER: AdapterSpec = AdapterSpec {
    pci_drivers: &["mlx5_core"],
    counters: &[
        ("rnr_nak_retry_err", Sign::PeerNotReady),
        ("out_of_buffer", Sign::Refusal),
        ("local_ack_timeout_err", Sign::Timeout),
        ("packet_seq_err", Sign::Loss),
        ("implied_nak_seq_err", Sign::Loss),
        ("out_of_sequence", Sign::Loss),
        ("roce_adp_retrans", Sign::Timeout),
        ("roce_adp_retrans_to", Sign::Timeout),
        ("rp_cnp_handled", Sign::CongestionNotice),
        ("rx_pause_ctrl_phy", Sign::Pause),
    ],
    // Each priority's flow control has a counter, such as `rx_prio3_pause`.
    numbered_counters: &[NumberedCounters {
        prefix: "rx_prio",
        suffix: "_pause",
        sign: Sign::Pause,
    }],
    read_qp_dump: Some(user::context::read_qp_dump),
};

offsets! {
    struct QpFields in "mlx5_ib" {
        buffer: "mlx5_ib_qp.sq.fbc",
        head: "mlx5_ib_qp.sq.head",
        tail: "mlx5_ib_qp.sq.tail",
        max_post: "mlx5_ib_qp.sq.max_post",
        max_sge: "mlx5_ib_qp.sq.max_gs",
        cur_post: "mlx5_ib_qp.sq.cur_post",
        last_poll: "mlx5_ib_qp.sq.last_poll",
        recv_head: "mlx5_ib_qp.rq.head",
        recv_tail: "mlx5_ib_qp.rq.tail",
        signal_bits: "mlx5_ib_qp.sq_signal_bits",
    }
    optional {
        state: "mlx5_ib_qp.state",
        handles: "mlx5_ib_qp.sq.wrid",
        hardware_gsi: "mlx5_ib_qp.gsi.rx_qp",
        core_qp: "mlx5_ib_qp.trans_qp.base.mqp",
    }
}

offsets! {
    struct CqFields in "mlx5_ib" {
        core_cq: "mlx5_ib_cq.mcq",
        consumer_index: "mlx5_ib_cq.mcq.cons_index",
        buffer: "mlx5_ib_cq.buf.fbc",
        /// The driver fills the size in `buf.fbc` from that of one entry, and never uses it.
        mask: "mlx5_ib_cq.ibcq.cqe",
    }
}

const NO_USER_LAYOUT: &str =
    "the layout of mlx5_ib's user queues is not known; run \"qptrace layout --help\"";

struct Mlx5 {
    qp: Rc<(QpFields, BufferFields, Option<Srqs>)>,
    cq: Option<(CqFields, Rc<cq::Fields>)>,
    health: Option<HealthReader>,
    incarnations: Option<Incarnations>,
    user: Option<UserQueues>,
    devx: Option<Devx>,
}

impl Mlx5 {
    fn new(layout: &Layout, symbols: &Symbols) -> Result<Self, MissingField> {
        let user = UserQueues::new(layout, symbols).ok();
        Ok(Self {
            qp: Rc::new((
                QpFields::resolve(layout)?,
                BufferFields::resolve(layout)?,
                Srqs::new(layout),
            )),
            cq: CqFields::resolve(layout)
                .ok()
                .zip(cq::Fields::resolve(layout).ok()),
            health: HealthReader::new(layout, symbols).ok(),
            incarnations: DebugFields::resolve(layout)
                .and_then(|debug| Ok(Incarnations(debug, InodeFields::resolve(layout)?)))
                .ok(),
            devx: Devx::new(layout, user.as_ref()).ok(),
            user,
        })
    }
}

impl Driver for Mlx5 {
    fn ring_offsets(&self) -> RingOffsets {
        let (fields, ..) = &*self.qp;
        RingOffsets {
            hops: [ABSENT; 2],
            head: fields.head.offset,
            tail: fields.tail.offset,
            width: 4,
            capacity: fields.max_post.offset,
            max_sge: fields.max_sge.offset,
            signal_all: fields.signal_bits.offset,
            signal_all_mask: mellanox::WANTS_COMPLETION.into(),
            signal_on_request: 0,
            recv_tail: fields.recv_tail.offset,
        }
    }

    fn open_qp(&self, memory: &dyn KernelMemory, qp: &Qp) -> ReadResult<OpenedQp> {
        let address = qp.identity.address;
        if qp.user {
            return match &self.user {
                Some(user) => user.open_qp(memory, qp),
                None => Ok(OpenedQp::Unobserved(NO_USER_LAYOUT)),
            };
        }
        // QP1 is made in software, over a hardware QP that the core's table leaves out.
        if qp.qp_type == QpType::GSI {
            return Ok(match memory.optional(address, self.qp.0.hardware_gsi)? {
                Some(hardware) => OpenedQp::FrontFor(KernelAddress(hardware)),
                None => OpenedQp::Unobserved("the hardware QP behind it was not found"),
            });
        }
        Ok(OpenedQp::Ring(Box::new(KernelRing {
            fields: self.qp.clone(),
            qp: address,
            qp_type: qp.qp_type,
            has_srq: qp.has_srq,
            blocks: (0, 0),
            outstanding: 0,
        })))
    }

    fn open_cq(
        &self,
        memory: &dyn KernelMemory,
        cq: KernelAddress,
        qp: &Qp,
    ) -> ReadResult<Option<Box<dyn CompletionQueue>>> {
        if let Some(user) = self.user.as_ref().filter(|_| qp.user) {
            return user.open_cq(memory, cq);
        }
        Ok(self.cq.as_ref().map(|(own, shared)| {
            Box::new(Cq {
                fields: shared.clone(),
                core: Some(cq + own.core_cq),
                consumer_index: cq + own.consumer_index,
                buffer: cq + own.buffer,
                mask: Some(cq + own.mask),
                shared: true,
            }) as _
        }))
    }

    fn health(&self, memory: &dyn KernelMemory, device: KernelAddress) -> ReadResult<Health> {
        let reader = self.health.as_ref().ok_or(Health::UNKNOWN)?;
        reader.of_device(memory, device)
    }

    fn cards(&self, memory: &dyn KernelMemory) -> Vec<Card> {
        let reader = self.health.as_ref();
        reader.map_or_else(Vec::new, |reader| reader.of_cards(memory))
    }

    fn incarnation(&self, memory: &dyn KernelMemory, qp: KernelAddress) -> Option<u64> {
        self.incarnations?.of(memory, qp)
    }

    fn untracked_qps(
        &self,
        memory: &dyn KernelMemory,
        device: KernelAddress,
        domains: &[KernelAddress],
        is_thorough: bool,
    ) -> Vec<UntrackedQp> {
        let qps = (self.devx.as_ref()).map(|devx| devx.qps(memory, device, domains, is_thorough));
        qps.unwrap_or_default()
    }

    fn visibility(&self) -> Visibility {
        let arming = self
            .cq
            .as_ref()
            .is_some_and(|(_, shared)| shared.shows_arming());
        Visibility {
            completions: self.cq.is_some(),
            arming,
            interrupts: arming,
            qp_state: self.qp.0.state.is_some(),
            health: self.health.is_some(),
        }
    }

    fn async_argument(&self, role: Role) -> Option<Field> {
        match role {
            Role::QpAsync(_) => self.qp.0.core_qp,
            _ => self.cq.as_ref().map(|(fields, _)| fields.core_cq),
        }
    }
}

struct KernelRing {
    fields: Rc<(QpFields, BufferFields, Option<Srqs>)>,
    qp: KernelAddress,
    qp_type: QpType,
    has_srq: bool,
    /// The blocks that the last read found in use. Head and tail count requests instead.
    blocks: (u16, u16),
    outstanding: u32,
}

impl SendRing for KernelRing {
    fn read(&mut self, memory: &dyn KernelMemory) -> ReadResult<RingReading> {
        let (f, ..) = &*self.fields;
        let [
            head,
            tail,
            capacity,
            cur_post,
            last_poll,
            recv_head,
            recv_tail,
            state,
        ] = memory.fields(
            self.qp,
            [
                f.head,
                f.tail,
                f.max_post,
                f.cur_post,
                f.last_poll,
                f.recv_head,
                f.recv_tail,
                f.state.unwrap_or(f.head),
            ],
        )?;
        let recv = (!self.has_srq).then_some((recv_head, recv_tail));
        let reading = mellanox::reading([head, tail, capacity], f.state.map(|_| state), recv)?;
        self.blocks = (last_poll as u16, cur_post as u16);
        self.outstanding = reading.ring.outstanding;
        Ok(reading)
    }

    fn inspect(&mut self, memory: &dyn KernelMemory) -> ReadResult<Option<Outstanding>> {
        let requests = self.requests(memory)?;
        Ok(requests.map(|(_, requests)| buffer::count_requests(&requests)))
    }

    fn oldest_request(
        &mut self,
        memory: &dyn KernelMemory,
    ) -> Option<(Request, Option<KernelAddress>)> {
        let (ring, requests) = self.requests(memory).ok()??;
        let (request, block) = request::oldest(memory, &ring, &requests, Some(self.qp_type))?;
        let handles = (self.fields.0.handles).and_then(|handles| memory.follow(self.qp, handles));
        let place = 8 * u64::from(u32::from(block) % ring.entries);
        Some((
            request,
            handles.and_then(|first| memory.pointer(first + place).ok()),
        ))
    }

    fn receives(&mut self, memory: &dyn KernelMemory) -> Option<Receives> {
        self.fields
            .2
            .as_ref()
            .filter(|_| self.has_srq)?
            .receives(memory, self.qp)
    }
}

impl KernelRing {
    fn requests(
        &self,
        memory: &dyn KernelMemory,
    ) -> ReadResult<Option<(RingBuffer, Vec<WorkRequest>)>> {
        let (fields, buffers, _) = &*self.fields;
        let buffer = buffers.open(memory, self.qp + fields.buffer)?;
        let Some(mut entries) = buffer::work_requests(memory, &buffer, self.blocks, None)? else {
            return Ok(None);
        };
        // A failed completion moves the tail but not `last_poll`, so the first entries may be
        // done. That cannot be told where a signature request takes several.
        if entries.iter().all(|entry| entry.opcode != buffer::SET_PSV) {
            entries.drain(..entries.len().saturating_sub(self.outstanding as usize));
        }
        Ok(Some((buffer, entries)))
    }
}
