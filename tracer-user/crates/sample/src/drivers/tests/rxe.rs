use proptest::prelude::*;

use super::*;

pub const FIELDS: FieldSet = FieldSet {
    module: "rdma_rxe",
    names: &[
        "rxe_dev",
        "rxe_qp",
        "rxe_cq",
        "rxe_queue",
        "rxe_queue_buf.producer_index",
        "rxe_queue_buf.consumer_index",
        "rxe_queue_buf.data",
        "rxe_cqe.ibwc.status",
        "rxe_cqe.ibwc.opcode",
        "rxe_cqe.ibwc.qp",
        "rxe_cqe.uibwc.status",
        "rxe_cqe.uibwc.opcode",
        "rxe_cqe.uibwc.qp_num",
    ],
};

const SLOTS: u32 = 32;
const QPN: u32 = 17;

pub struct Card {
    pub node: Node,
    pub qp: Qp,
    requests: KernelAddress,
    completions: KernelAddress,
    written: Producer,
}

fn entry(buffer: KernelAddress, index: u32) -> KernelAddress {
    buffer + field("rxe_queue_buf.data") + u64::from(index % SLOTS) * 256
}

fn sideless_failure(status: WcStatus) -> Completion {
    Completion {
        side_is_a_guess: true,
        ..failure(QPN, Side::Send, status, None)
    }
}

impl Card {
    pub fn new() -> Self {
        let node = Node::new("rdma_rxe", "rxe_dev");
        let [qp, cq] = ["rxe_qp", "rxe_cq"].map(|name| node.allocate(name));
        let [requests, completions] = [(qp, "rxe_qp.sq"), (cq, "rxe_cq")].map(|(owner, parent)| {
            let (queue, buffer) = (
                node.allocate("rxe_queue"),
                node.buffer(3 * PAGE, true).at(0),
            );
            node.set(
                queue,
                "rxe_queue",
                &[
                    ("buf", buffer.0),
                    ("index_mask", (SLOTS - 1).into()),
                    ("log2_elem_size", 8),
                ],
            );
            node.set(owner, parent, &[("queue", queue.0)]);
            buffer
        });
        node.set(qp, "rxe_qp", &[("attr.qp_state", 3), ("sq_sig_type", 1)]);
        let (qp, written) = (node.qp([qp, cq], QpType::RC, QPN), Producer::default());
        Self {
            node,
            qp,
            requests,
            completions,
            written,
        }
    }

    pub fn set(&self, values: &[(&str, u64)]) {
        self.node.set(self.qp.identity.address, "rxe_qp", values);
    }

    fn set_index(&self, buffer: KernelAddress, name: &str, index: u32) {
        self.node
            .set(buffer, "rxe_queue_buf", &[(name, (index % SLOTS).into())]);
    }

    pub fn post(&self, tail: u32, signaled: &[bool]) {
        for (index, signaled) in (tail..).zip(signaled) {
            let flags = [("wr.send_flags", u64::from(*signaled) << 1 | 1)];
            self.node
                .set(entry(self.requests, index), "rxe_send_wqe", &flags);
        }
        self.set_index(self.requests, "consumer_index", tail);
        self.set_index(
            self.requests,
            "producer_index",
            tail + signaled.len() as u32,
        );
    }

    pub fn complete(&self, status: u64, opcode: u64) {
        let index = self.written.next();
        let (form, qp) = match self.qp.user {
            true => ("rxe_cqe.uibwc", ("qp_num", QPN.into())),
            false => ("rxe_cqe.ibwc", ("qp", self.qp.identity.address.0)),
        };
        self.node.set(
            entry(self.completions, index),
            form,
            &[("status", status), ("opcode", opcode), qp],
        );
        self.set_index(self.completions, "producer_index", index + 1);
    }

    pub fn take_all(&self) {
        self.set_index(self.completions, "consumer_index", self.written.0.get());
    }
}

#[test]
fn the_probes_find_the_indexes_through_two_pointers() {
    let card = Card::new();
    card.post(30, &[false; 5]);
    assert_eq!(card.node.as_probed(&card.qp), (3, 30, false));
    card.set(&[("sq_sig_type", 0)]);
    assert!(card.node.as_probed(&card.qp).2);
    assert_eq!(card.node.look(&card.qp).1, outstanding(5, 5));
}

#[test]
fn an_acknowledgement_is_progress_and_a_retry_is_not() {
    let card = Card::new();
    let progress = || card.node.look(&card.qp).0.progress;
    let before = progress();
    card.set(&[("req.psn", 9)]);
    assert_eq!(progress(), before);
    card.set(&[("comp.psn", 9)]);
    assert_ne!(progress(), before);
}

#[test]
fn a_working_qp_does_not_inherit_the_failure_of_one_that_had_its_address() {
    let card = Card::new();
    card.complete(12, 0);
    card.take_all();
    assert_eq!(card.node.completions(&card.qp), [[], []]);
    card.set(&[("attr.qp_state", 6)]);
    let [taken, _] = card.node.completions(&card.qp);
    assert_eq!(taken, [sideless_failure(RETRY_EXCEEDED)]);
}

#[test]
fn a_process_gets_completions_of_another_shape_and_its_peer_is_known() {
    let mut card = Card::new();
    card.qp.user = true;
    card.complete(0, 128);
    card.complete(13, 0);
    let [_, waiting] = card.node.completions(&card.qp);
    assert_eq!(
        waiting,
        [success(QPN, Side::Recv), sideless_failure(WcStatus(13))]
    );

    let peer = || card.node.driver.peer(&card.node.memory, &card.qp);
    assert_eq!(peer(), None);
    let gid = card.qp.identity.address + field("rxe_qp.pri_av.grh.dgid");
    card.node
        .memory
        .write(gid + 10, &[0xff, 0xff, 192, 0, 2, 7]);
    assert_eq!(peer(), Some([192, 0, 2, 7].into()));
}

#[test]
fn a_qp_is_read_where_its_ib_qp_is_not_its_first_member() {
    let mut card = Card::new();
    card.post(3, &[true, false]);
    let mut layout = LAYOUT.clone();
    let spec = DRIVERS
        .iter()
        .find(|spec| spec.module == "rdma_rxe")
        .unwrap();
    for name in spec.fields[0]
        .names
        .iter()
        .filter(|name| name.starts_with("rxe_qp."))
    {
        layout.insert(name, Field::new(field(name).offset + 56, field(name).size));
    }
    card.node.driver = open(spec, &layout, PageSize::KIB_4);
    assert_eq!(card.node.look(&card.qp).1, outstanding(2, 1));
    assert_eq!(card.node.as_probed(&card.qp), (5, 3, false));
}

proptest! {
    #![proptest_config(qptrace_testing::seeded())]

    #[test]
    fn requests_are_found_across_the_rings_end(
        tail in 0..SLOTS,
        signaled in prop::collection::vec(any::<bool>(), 0..SLOTS as usize),
    ) {
        let card = Card::new();
        card.post(tail, &signaled);
        let expected = signaled.iter().filter(|signaled| **signaled).count() as u32;
        let (reading, requests) = card.node.look(&card.qp);
        prop_assert_eq!(requests, outstanding(signaled.len() as u32, expected));
        prop_assert_eq!(reading.ring.full, signaled.len() == 31);
    }

    #[test]
    fn taken_and_waiting_entries_are_told_apart_on_every_lap(taken in 0..100u32, waiting in 0..SLOTS) {
        let card = Card::new();
        (0..taken).for_each(|_| card.complete(0, 128));
        card.take_all();
        (0..waiting).for_each(|_| card.complete(0, 1));
        let expected = [(Side::Recv, taken.min(SLOTS - waiting)), (Side::Send, waiting)];
        let expected = expected.map(|(side, count)| vec![success(QPN, side); count as usize]);
        prop_assert_eq!(card.node.completions(&card.qp), expected);
    }
}
