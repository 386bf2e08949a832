use proptest::prelude::*;
use qptrace_trace::EqState;

use super::*;
use crate::drivers::mlx5::netdev::Mlx5Netdevs;
use crate::rdma::SendQueue;
use crate::rdma::netdev::TxQueue;

pub const FIELDS: FieldSet = FieldSet {
    module: "mlx5_ib",
    names: &[
        "mlx5_ib_dev",
        "mlx5_ib_qp",
        "mlx5_ib_cq",
        "mlx5_core_dev",
        "mlx5_core_dev.priv.health.timer",
        "mlx5_core_dev.priv.health.fatal_error",
        "mlx5_wqe_ctrl_seg.opmod_idx_opcode",
        "mlx5_wqe_ctrl_seg.qpn_ds",
        "mlx5_wqe_ctrl_seg.fm_ce_se",
        "mlx5_cqe64.sop_drop_qpn",
        "mlx5_cqe64.wqe_counter",
        "mlx5_cqe64.op_own",
        "mlx5_err_cqe.syndrome",
        "mlx5_err_cqe.vendor_err_synd",
        "mlx5_eqe.data.comp.cqn",
        "mlx5_eqe.owner",
    ],
};

pub const BLOCKS: u32 = 256;
pub const ENTRIES: u32 = 128;
pub const QPN: u32 = 87;
pub const SEND: u64 = 0x0a;
/// The receive ring ends within the page in which the send ring starts.
pub const FIRST_BLOCK: u64 = 8;

/// Its opcode, how many blocks it takes, and whether it is signaled.
pub type Request = (u64, u16, bool);

/// The rings, which are the same whoever owns them.
pub struct Rings {
    pub requests: Buffer,
    pub completions: Buffer,
    stride: u64,
    pub written: Producer,
}

impl Rings {
    pub fn new(node: &Node, stride: u64) -> Self {
        let rings = Self {
            requests: node.buffer((FIRST_BLOCK + u64::from(BLOCKS)) * 64, false),
            completions: node.buffer(u64::from(ENTRIES) * stride, false),
            stride,
            written: Producer::default(),
        };
        for index in 0..ENTRIES {
            node.set(rings.entry(index), "mlx5_cqe64", &[("op_own", 0xf0)]);
        }
        rings
    }

    fn entry(&self, index: u32) -> KernelAddress {
        self.completions
            .at(u64::from(index % ENTRIES + 1) * self.stride - 64)
    }

    /// Returns the block after the last.
    pub fn post(&self, node: &Node, first: u16, requests: &[Request]) -> u16 {
        let block = |index: u16| {
            self.requests
                .at((FIRST_BLOCK + u64::from(index) % u64::from(BLOCKS)) * 64)
        };
        requests
            .iter()
            .fold(first, |index, &(opcode, blocks, signaled)| {
                for inner in 0..blocks {
                    node.memory
                        .write(block(index.wrapping_add(inner)), &[0xff; 64]);
                }
                node.set_big_endian(
                    block(index),
                    "mlx5_wqe_ctrl_seg",
                    &[
                        ("opmod_idx_opcode", u64::from(index) << 8 | opcode),
                        ("qpn_ds", u64::from(QPN << 8) | u64::from(blocks * 4 - 1)),
                        ("fm_ce_se", u64::from(signaled) << 3),
                    ],
                );
                index.wrapping_add(blocks)
            })
    }

    pub fn complete(&self, node: &Node, qpn: u32, opcode: u64, request: u16) -> KernelAddress {
        let index = self.written.next();
        node.set_big_endian(
            self.entry(index),
            "mlx5_cqe64",
            &[
                ("sop_drop_qpn", SEND << 24 | u64::from(qpn)),
                ("wqe_counter", request.into()),
                ("op_own", opcode << 4 | u64::from(index & ENTRIES != 0)),
            ],
        );
        self.entry(index)
    }

    fn describe(&self, node: &Node, requests: KernelAddress, completions: KernelAddress) {
        describe(node, requests, &self.requests, BLOCKS, 64);
        node.set(
            requests,
            "mlx5_frag_buf_ctrl",
            &[("strides_offset", FIRST_BLOCK)],
        );
        describe(node, completions, &self.completions, ENTRIES, self.stride);
    }
}

fn describe(node: &Node, control: KernelAddress, buffer: &Buffer, entries: u32, stride: u64) {
    let log_stride = u64::from(stride.ilog2());
    node.set(
        control,
        "mlx5_frag_buf_ctrl",
        &[
            ("frags", buffer.list.0),
            ("sz_m1", (entries - 1).into()),
            ("log_stride", log_stride),
            ("log_frag_strides", 12 - log_stride),
        ],
    );
}

pub struct Card {
    pub node: Node,
    pub qp: Qp,
    pub rings: Rings,
    events: Buffer,
    arm_record: KernelAddress,
    core: KernelAddress,
}

impl Card {
    pub fn new(stride: u64) -> Self {
        let node = Node::new("mlx5_ib", "mlx5_ib_dev");
        let [qp, cq, core] =
            ["mlx5_ib_qp", "mlx5_ib_cq", "mlx5_core_dev"].map(|name| node.allocate(name));
        let (rings, events) = (Rings::new(&node, stride), node.buffer(PAGE, false));
        rings.describe(
            &node,
            qp + field("mlx5_ib_qp.sq.fbc"),
            cq + field("mlx5_ib_cq.buf.fbc"),
        );
        // As the driver leaves it: the true size is in `cqe` alone.
        let buffer = cq + field("mlx5_ib_cq.buf.fbc");
        let mask = field("mlx5_frag_buf_ctrl.sz_m1");
        let memory: &dyn KernelMemory = &node.memory;
        node.set(
            cq,
            "mlx5_ib_cq",
            &[("ibcq.cqe", memory.field(buffer, mask).unwrap())],
        );
        node.memory.set(buffer, mask, stride - 1);
        node.set(qp, "mlx5_ib_qp", &[("state", 3), ("sq.max_post", 85)]);
        let [arm_record, eq] = [4, 512].map(|size| node.memory.allocate(size));
        let members = [("cqn", 20), ("arm_db", arm_record.0), ("eq", eq.0)];
        node.set(cq + field("mlx5_ib_cq.mcq"), "mlx5_core_cq", &members);
        node.set(
            eq,
            "mlx5_eq_comp.core",
            &[("eqn", 7), ("irqn", 25), ("cons_index", 63)],
        );
        describe(&node, eq + field("mlx5_eq_comp.core.fbc"), &events, 64, 64);
        node.set(node.device, "mlx5_ib_dev", &[("mdev", core.0)]);
        let qp = node.qp([qp, cq], QpType::RC, QPN);
        Self {
            node,
            qp,
            rings,
            events,
            arm_record,
            core,
        }
    }

    fn set_ring(&self, values: &[(&str, u64)]) {
        self.node
            .set(self.qp.identity.address, "mlx5_ib_qp.sq", values);
    }

    pub fn post(&self, tail: u32, block: u16, requests: &[Request]) {
        let end = self.rings.post(&self.node, block, requests);
        self.set_ring(&[
            ("head", tail.wrapping_add(requests.len() as u32).into()),
            ("tail", tail.into()),
            ("last_poll", block.into()),
            ("cur_post", end.into()),
        ]);
    }

    fn complete(&self, opcode: u64) -> KernelAddress {
        self.rings.complete(&self.node, QPN, opcode, 0)
    }

    fn take_all(&self) {
        let taken = self.rings.written.0.get().into();
        self.node
            .set(self.qp.send_cq, "mlx5_ib_cq", &[("mcq.cons_index", taken)]);
    }
}

pub fn requests() -> impl Strategy<Value = Vec<Request>> {
    prop::collection::vec((Just(SEND), 1..=3u16, any::<bool>()), 0..=85)
}

pub fn count_requests(requests: &[Request]) -> Option<Outstanding> {
    let signaled = requests.iter().filter(|(.., signaled)| *signaled).count();
    outstanding(requests.len() as u32, signaled as u32)
}

#[test]
fn a_request_that_failed_is_no_longer_outstanding() {
    let card = Card::new(64);
    card.post(21, 30, &[(SEND, 2, true), (SEND, 1, false)]);
    card.set_ring(&[("tail", 22)]);
    assert_eq!(card.node.look(&card.qp).1, outstanding(1, 0));
    assert_eq!(card.node.as_probed(&card.qp), (23, 22, false));
}

#[test]
fn requests_of_another_lap_are_not_taken_for_the_outstanding_ones() {
    let card = Card::new(64);
    card.post(10, 10, &[(SEND, 1, true); 4]);
    card.rings
        .post(&card.node, 12 + BLOCKS as u16, &[(SEND, 1, false)]);
    assert_eq!(card.node.look(&card.qp).1, None);
}

#[test]
fn a_ring_that_holds_more_than_fits_is_not_believed() {
    let card = Card::new(64);
    card.set_ring(&[("head", 86)]);
    assert!(card.node.ring(&card.qp).read(&card.node.memory).is_err());
}

#[test]
fn an_error_keeps_its_side_status_and_syndrome_after_it_is_taken() {
    let card = Card::new(64);
    card.node.set(
        card.complete(13),
        "mlx5_err_cqe",
        &[("syndrome", 0x15), ("vendor_err_synd", 0x81)],
    );
    card.node.set(
        card.complete(14),
        "mlx5_err_cqe",
        &[("syndrome", 0x05), ("vendor_err_synd", 0xf9)],
    );
    card.take_all();
    let [taken, _] = card.node.completions(&card.qp);
    assert_eq!(
        taken,
        [
            failure(QPN, Side::Send, RETRY_EXCEEDED, Some(0x81)),
            failure(QPN, Side::Recv, WcStatus::FLUSHED, Some(0xf9)),
        ]
    );
}

#[test]
fn an_event_is_found_past_the_eqs_end_and_the_cq_stays_armed_until_it_is_handled() {
    let card = Card::new(64);
    let raise = |slot: u64, owner| {
        let members = [("data.comp.cqn", 20), ("owner", owner)];
        card.node
            .set_big_endian(card.events.at(slot * 64), "mlx5_eqe", &members);
    };
    let state = || {
        let notification = card.node.notification(&card.qp);
        (notification.armed, notification.eq)
    };
    let eq = |event_waiting| {
        Some(EqState {
            eqn: 7,
            irq: 25,
            event_waiting,
        })
    };
    card.node
        .memory
        .write(card.arm_record, &(2u32 << 28).to_be_bytes());
    raise(0, 0);
    assert_eq!(state(), (Some(false), eq(false)));
    card.node.set(
        card.qp.send_cq + field("mlx5_ib_cq.mcq"),
        "mlx5_core_cq",
        &[("arm_sn", 6)],
    );
    raise(0, 1);
    assert_eq!(state(), (Some(true), eq(true)));
}

#[test]
fn the_third_missed_health_check_is_a_fault() {
    let Card { node, core, .. } = Card::new(64);
    node.set(
        core,
        "mlx5_core_dev",
        &[("state", 1), ("priv.health.miss_counter", 2)],
    );
    assert_eq!(node.fault(), None);
    node.set(core, "mlx5_core_dev", &[("priv.health.miss_counter", 3)]);
    assert_eq!(
        node.fault(),
        Some(DeviceFault::MissedHealthChecks { missed: 3 })
    );
    node.set(core, "mlx5_core_dev", &[("state", 2)]);
    assert_eq!(node.fault(), Some(DeviceFault::ErrorState));
}

#[test]
fn an_error_state_is_planned_only_if_the_checks_were_stopped_and_found_nothing() {
    let Card { node, core, .. } = Card::new(64);
    let check = |member: &str| core + field(&format!("mlx5_core_dev.priv.health.{member}"));
    let health = || node.driver.health(&node.memory, node.device).unwrap();
    node.set(check("timer"), "timer_list", &[("expires", 7_000)]);
    node.set(core, "mlx5_core_dev", &[("state", 1)]);
    assert_eq!(health(), Health::default());

    node.set(core, "mlx5_core_dev", &[("state", 2)]);
    assert_eq!(health().stopped_on_purpose, Some(7_000));

    node.set(check("timer"), "timer_list", &[("entry.pprev", core.0)]);
    assert_eq!(
        health(),
        Some(DeviceFault::ErrorState).into(),
        "a PCI error"
    );

    node.set(check("timer"), "timer_list", &[("entry.pprev", 0)]);
    node.set(core, "mlx5_core_dev", &[("priv.health.fatal_error", 5)]);
    assert_eq!(health(), Some(DeviceFault::ErrorState).into(), "a sensor");
}

#[test]
fn a_netdev_queues_indexes_wrap_without_a_restart_and_padding_is_no_request() {
    let node = Node::new("mlx5_ib", "mlx5_ib_dev");
    let (rings, address) = (Rings::new(&node, 64), node.memory.allocate(4096));
    rings.describe(
        &node,
        address + field("mlx5e_txqsq.wq.fbc"),
        address + field("mlx5e_txqsq.cq.wq.fbc"),
    );
    let set = |values: &[_]| node.set(address, "mlx5e_txqsq", values);
    set(&[
        ("txq", address.0),
        ("sqn", 9),
        ("state", 1),
        ("pc", 0xfffd),
        ("cc", 0xfffd),
        ("cq.wq.cc", 500),
    ]);
    let queue = SendQueue {
        address,
        number: 9,
        tx_queue: TxQueue {
            netdev: node.device,
            index: 0,
            address,
            timeouts: Field::new(0, 8),
            states: None,
        },
    };
    let (mut ring, _) = Mlx5Netdevs::new(&LAYOUT, PageSize::KIB_4)
        .unwrap()
        .open(queue);
    ring.read(&node.memory).unwrap();

    let head = rings.post(
        &node,
        0xfffd,
        &[(SEND, 2, false), (0, 1, false), (SEND, 2, true)],
    );
    set(&[("pc", head.into())]);
    let reading = ring.read(&node.memory).unwrap();
    assert_eq!((reading.ring.outstanding, reading.restarted), (5, false));
    assert_eq!(ring.inspect(&node.memory), Ok(outstanding(2, 1)));

    set(&[("pc", 0), ("cc", 0), ("cq.wq.cc", 0)]);
    assert!(ring.read(&node.memory).unwrap().restarted);
    set(&[("state", 0)]);
    assert!(ring.read(&node.memory).is_err(), "it was closed");
}

proptest! {
    #![proptest_config(qptrace_testing::seeded())]

    #[test]
    fn requests_of_several_blocks_are_found_as_both_kinds_of_index_wrap(
        tail in u32::MAX - 100..=u32::MAX,
        block in u16::MAX - 400..=u16::MAX,
        requests in requests(),
    ) {
        let card = Card::new(64);
        card.post(tail, block, &requests);
        let (reading, found) = card.node.look(&card.qp);
        prop_assert_eq!(found, count_requests(&requests));
        prop_assert_eq!(reading.ring.full, requests.len() == 85);
    }

    #[test]
    fn taken_and_waiting_entries_are_told_apart_on_every_lap(
        stride in prop::sample::select(&[64, 128][..]),
        taken in 0..500u32,
        waiting in 0..=ENTRIES,
    ) {
        let card = Card::new(stride);
        (0..taken).for_each(|_| _ = card.complete(2));
        card.take_all();
        (0..waiting).for_each(|_| _ = card.complete(0));
        let expected = [(Side::Recv, taken.min(ENTRIES - waiting)), (Side::Send, waiting)];
        let expected = expected.map(|(side, count)| vec![success(QPN, side); count as usize]);
        prop_assert_eq!(card.node.completions(&card.qp), expected);
    }

    #[test]
    fn entries_wait_across_the_wrap_of_the_consumer_index(before_wrap in 0..20u32, waiting in 0..40usize) {
        let card = Card::new(64);
        card.rings.written.0.set(u32::MAX - before_wrap - ENTRIES);
        (0..ENTRIES).for_each(|_| _ = card.complete(2));
        card.take_all();
        (0..waiting).for_each(|_| _ = card.complete(0));
        prop_assert_eq!(&card.node.completions(&card.qp)[1], &vec![success(QPN, Side::Send); waiting]);
    }
}
