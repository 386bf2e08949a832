mod devx;

use proptest::prelude::*;

use super::mlx5::{
    BLOCKS, ENTRIES, FIRST_BLOCK, QPN, Request, Rings, SEND, count_requests, requests,
};
use super::*;

pub const FIELDS: FieldSet = FieldSet {
    module: "mlx5_ib",
    names: &[
        "mlx5_ib_qp.db.dma",
        "ib_umem",
        "ib_uobject",
        "ib_pd",
        "mm_struct",
        "mlx5_ib_user_db_page",
        "mlx5_ib_user_db_page.umem",
        "devx_obj.ib_dev",
        "devx_obj.obj_id",
    ],
};

/// The kernel's defaults. The fake memory is the direct map.
const PAGE_ARRAY: u64 = 0xffff_ea00_0000_0000;
/// Near the end of a page, so that the library's counters lie in the next.
const HANDLE: u64 = 0x5555_5556_0f00;
const SIGNALED: Request = (SEND, 1, true);
const UNSIGNALED: Request = (SEND, 1, false);

pub struct Job {
    pub node: Node,
    pub qp: Qp,
    rings: Rings,
    records: KernelAddress,
    heap: KernelAddress,
    head: u16,
}

fn physical(address: KernelAddress) -> u64 {
    address.0 - FakeMemory::BASE
}

/// Each page is a piece of its own, in a table of its own.
pub fn umem(node: &Node, pages: &[KernelAddress]) -> KernelAddress {
    let (umem, size) = (node.allocate("ib_umem"), field("scatterlist").size);
    let page_bytes = node.memory.platform().page.bytes();
    let mut link = umem + field("ib_umem.sgt_append.sgt.sgl|ib_umem.sg_head.sgl");
    for (index, page) in pages.iter().enumerate() {
        let table = node.memory.allocate(2 * size as usize);
        node.memory.set_pointer(link, table + u64::from(index != 0));
        let page = PAGE_ARRAY + physical(*page) / page_bytes * u64::from(field("page").size);
        let is_last = u64::from(index + 1 == pages.len());
        node.set(
            table,
            "scatterlist",
            &[("page_link", page | is_last << 1), ("length", page_bytes)],
        );
        link = table + u64::from(size) + field("scatterlist.page_link");
    }
    node.set(
        umem,
        "ib_umem",
        &[("length", pages.len() as u64 * page_bytes)],
    );
    umem
}

/// An address space in which the two pages from the handle's on are `pages`.
fn address_space(node: &Node, pages: [KernelAddress; 2]) -> KernelAddress {
    let (mm, mut table) = (node.allocate("mm_struct"), node.memory.allocate(4096));
    node.set(mm, "mm_struct", &[("pgd", table.0)]);
    let map = |table: KernelAddress, index: u64, to| {
        node.memory.write(
            table + index % 512 * 8,
            &(physical(to) | 0x67).to_le_bytes(),
        );
        to
    };
    for shift in [39, 30, 21] {
        table = map(table, HANDLE >> shift, node.memory.allocate(4096));
    }
    map(table, HANDLE >> 12, pages[0]);
    map(table, (HANDLE >> 12) + 1, pages[1]);
    mm
}

impl Job {
    pub fn new() -> Self {
        let node = Node::new("mlx5_ib", "mlx5_ib_dev");
        let [qp, cq, uobject, record_page] = [
            "mlx5_ib_qp",
            "mlx5_ib_cq",
            "ib_uobject",
            "mlx5_ib_user_db_page",
        ]
        .map(|name| node.allocate(name));
        let rings = Rings::new(&node, 64);
        let [records, heap, before_heap] = [4096; 3].map(|size| node.memory.allocate(size));
        node.set(
            record_page,
            "mlx5_ib_user_db_page",
            &[("umem", umem(&node, &[records]).0)],
        );
        for (record, offset) in [
            (qp + field("mlx5_ib_qp.db"), 64),
            (cq + field("mlx5_ib_cq.db"), 128),
        ] {
            node.set(
                record,
                "mlx5_db",
                &[
                    ("u.user_page", record_page.0),
                    ("dma", 0xfee0_0000 + offset),
                ],
            );
        }
        let buffer = umem(&node, &rings.requests.pages);
        node.set(
            buffer,
            "ib_umem",
            &[("owning_mm", address_space(&node, [before_heap, heap]).0)],
        );
        node.set(uobject, "ib_uobject", &[("user_handle", HANDLE)]);
        node.set(
            qp,
            "mlx5_ib_qp",
            &[
                ("ibqp.uobject", uobject.0),
                ("state", 3),
                ("trans_qp.base.ubuffer.umem", buffer.0),
                ("sq.offset", FIRST_BLOCK * 64),
                ("sq.wqe_cnt", BLOCKS.into()),
            ],
        );
        node.set(
            cq,
            "mlx5_ib_cq",
            &[
                ("buf.umem", umem(&node, &rings.completions.pages).0),
                ("ibcq.cqe", (ENTRIES - 1).into()),
                ("cqe_size", 64),
            ],
        );
        let qp = node.qp([qp, cq], QpType::RC, QPN);
        Self {
            node,
            qp,
            rings,
            records,
            heap,
            head: 0,
        }
    }

    pub fn post(&mut self, requests: &[Request]) {
        self.head = self.rings.post(&self.node, self.head, requests);
        self.node
            .memory
            .write(self.records + 68, &u32::from(self.head).to_be_bytes());
    }

    pub fn complete(&self, block: u16) {
        self.rings.complete(&self.node, QPN, 0, block);
    }

    fn take_all(&self) {
        let taken = self.rings.written.0.get() & 0xff_ffff;
        self.node
            .memory
            .write(self.records + 128, &taken.to_be_bytes());
    }

    /// Posts a request, and sees it through.
    fn send(&mut self, blocks: u16) {
        let first = self.head;
        self.post(&[(SEND, blocks, true)]);
        self.complete(first);
        self.take_all();
    }

    pub fn neighbours_complete(&self, count: u32) {
        for _ in 0..count {
            self.rings.complete(&self.node, QPN + 1, 0, 0);
            self.take_all();
        }
    }

    fn library_counts(&self, max_requests: u32, outstanding: u32) {
        let words = [
            BLOCKS,
            max_requests,
            1000 + outstanding,
            1000,
            self.head.into(),
            1,
            1,
            6,
        ];
        self.node
            .memory
            .write(self.heap + 400, &words.map(u32::to_le_bytes).concat());
    }

    fn follow(&self, ring: &mut dyn SendRing) -> (RingReading, Option<Outstanding>) {
        (
            ring.read(&self.node.memory).unwrap(),
            ring.inspect(&self.node.memory).unwrap(),
        )
    }

    fn why_unobserved(&self) -> &'static str {
        match self.node.driver.open_qp(&self.node.memory, &self.qp) {
            Ok(OpenedQp::Unobserved(reason)) => reason,
            _ => "",
        }
    }
}

#[test]
fn with_no_completion_yet_all_that_was_posted_is_outstanding() {
    let mut job = Job::new();
    assert_eq!(job.node.look(&job.qp).1, outstanding(0, 0));
    job.neighbours_complete(20);
    job.post(&[UNSIGNALED, SIGNALED]);
    let (reading, requests) = job.node.look(&job.qp);
    assert_eq!((reading.doubt, requests), (None, outstanding(2, 1)));
}

#[test]
fn a_completion_counts_before_it_is_taken() {
    let mut job = Job::new();
    job.post(&[(SEND, 3, true), SIGNALED]);
    job.complete(0);
    let (reading, requests) = job.node.look(&job.qp);
    assert_eq!(
        (reading.ring.head, reading.ring.tail, requests),
        (4, 3, outstanding(1, 1))
    );
    assert_eq!(
        job.node.completions(&job.qp),
        [vec![], vec![success(QPN, Side::Send)]]
    );
}

#[test]
fn a_completion_that_a_neighbour_overwrote_is_neither_a_stall_nor_health() {
    let mut job = Job::new();
    job.send(1);
    job.neighbours_complete(ENTRIES);
    let mut ring = job.node.ring(&job.qp);
    let (reading, requests) = job.follow(&mut *ring);
    assert!(
        reading
            .doubt
            .is_some_and(|reason| reason.contains("overwritten"))
    );
    assert_eq!(requests, outstanding(0, 0));

    job.post(&[SIGNALED]);
    let (reading, requests) = job.follow(&mut *ring);
    assert_eq!(
        (reading.doubt, requests),
        (None, outstanding(1, 1)),
        "this one we saw from its start"
    );
}

#[test]
fn the_librarys_counters_settle_what_the_cq_has_forgotten() {
    let mut job = Job::new();
    job.send(1);
    job.post(&[UNSIGNALED, SIGNALED]);
    job.neighbours_complete(3 * ENTRIES);
    for (untaken, expected) in [(2, outstanding(2, 1)), (0, outstanding(0, 0))] {
        job.library_counts(64, untaken);
        let (reading, requests) = job.node.look(&job.qp);
        assert_eq!((reading.doubt, requests), (None, expected));
    }
    job.post(&[SIGNALED]);
    assert!(
        job.node.look(&job.qp).0.doubt.is_some(),
        "they disagree with the doorbell record"
    );
}

#[test]
fn an_idle_qp_stays_in_sight_however_busy_its_cq() {
    let mut job = Job::new();
    job.send(1);
    let mut ring = job.node.ring(&job.qp);
    job.follow(&mut *ring);
    job.neighbours_complete(5 * ENTRIES);
    job.node.memory.reads.set(0);
    assert_eq!(job.follow(&mut *ring).0.doubt, None);
    assert_eq!(
        job.node.memory.reads.get(),
        8,
        "its state, two doorbell records, and what tells it from a successor"
    );
    job.post(&[SIGNALED]);
    job.neighbours_complete(ENTRIES / 2);
    assert_eq!(job.follow(&mut *ring).1, outstanding(1, 1));
}

#[test]
fn a_ring_is_full_at_the_librarys_limit_or_else_at_its_own() {
    let mut job = Job::new();
    job.post(&[UNSIGNALED; 64]);
    let is_full = |job: &Job| job.node.look(&job.qp).0.ring.full;
    assert!(!is_full(&job));
    job.library_counts(85, 64);
    assert!(!is_full(&job));
    job.library_counts(64, 64);
    assert!(is_full(&job));
    job.post(&[(SEND, 3, false); 21]);
    assert!(
        is_full(&job),
        "85 requests of three blocks are all that any library could take"
    );
}

#[test]
fn a_whole_lap_of_the_counter_between_looks_is_progress() {
    let mut job = Job::new();
    let mut ring = job.node.ring(&job.qp);
    let mut lap = |job: &mut Job| {
        (0..(1 << 16) / 4).for_each(|_| job.send(4));
        job.follow(&mut *ring).0
    };
    let first = lap(&mut job);
    job.post(&[SIGNALED]);
    let (second, third) = (lap(&mut job), lap(&mut job));
    assert_eq!((first.doubt, second.ring), (None, third.ring));
    assert_eq!(third.ring.outstanding, 0);
}

#[test]
fn a_reset_starts_the_ring_over() {
    let mut job = Job::new();
    job.post(&[SIGNALED; 5]);
    let mut ring = job.node.ring(&job.qp);
    job.follow(&mut *ring);
    job.node
        .set(job.qp.identity.address, "mlx5_ib_qp", &[("state", 0)]);
    let (reading, requests) = job.follow(&mut *ring);
    assert_eq!((reading.restarted, requests), (true, outstanding(0, 0)));
}

#[test]
fn a_doorbell_overrules_a_state_that_devx_left_stale() {
    let mut job = Job::new();
    job.node
        .set(job.qp.identity.address, "mlx5_ib_qp", &[("state", 1)]);
    job.post(&[SIGNALED; 5]);
    assert_eq!(job.node.look(&job.qp).1, outstanding(5, 5));
}

#[test]
fn a_page_fault_in_an_srq_is_no_failure() {
    let job = Job::new();
    for (vendor, failures) in [(0x93, 0), (0x94, 1)] {
        let entry = job.rings.complete(&job.node, QPN, 14, 0);
        job.node.memory.write(entry + 54, &[vendor, 0x22]);
        assert_eq!(job.node.completions(&job.qp)[1].len(), failures);
    }
}

#[test]
fn a_qp_with_no_send_ring_has_nothing_to_hide() {
    let job = Job::new();
    job.node
        .set(job.qp.identity.address, "mlx5_ib_qp", &[("sq.wqe_cnt", 0)]);
    assert_eq!(job.node.look(&job.qp).1, outstanding(0, 0));
}

#[test]
fn what_cannot_be_read_says_why() {
    let job = Job::new();
    assert_eq!(job.why_unobserved(), "");
    let memory = &job.node.memory as &dyn KernelMemory;
    let buffer =
        memory.pointer(job.qp.identity.address + field("mlx5_ib_qp.trans_qp.base.ubuffer.umem"));
    let pieces =
        memory.pointer(buffer.unwrap() + field("ib_umem.sgt_append.sgt.sgl|ib_umem.sg_head.sgl"));
    job.node
        .set(pieces.unwrap(), "scatterlist", &[("page_link", 0)]);
    assert!(job.why_unobserved().contains("GPU"));
}

#[test]
fn a_cq_that_may_be_overrun_is_read_by_its_owner_bits_whether_or_not_the_driver_says_so() {
    for is_flagged in [true, false] {
        let mut job = Job::new();
        (job.node).set(job.qp.send_cq, "mlx5_ib_cq", &[("create_flags", 2)]);
        if !is_flagged {
            let fields = LAYOUT
                .iter()
                .filter(|(path, _)| !path.ends_with("cq.create_flags"));
            job.node.driver = open(
                &crate::drivers::mlx5::SPEC,
                &fields.collect(),
                PageSize::KIB_4,
            );
        }
        job.post(&[SIGNALED, SIGNALED, UNSIGNALED]);
        for index in 0..2 * ENTRIES + 7 {
            job.rings.complete(&job.node, QPN + 1, 0, index as u16);
        }
        job.complete(0);
        let (mut ring, cq) = (job.node.ring(&job.qp), job.node.cq(&job.qp));
        let waiting = || {
            cq.waiting(
                &job.node.memory,
                cq.consumer_index(&job.node.memory).unwrap(),
            )
        };
        assert_eq!(
            (job.follow(&mut *ring).1, waiting()),
            (outstanding(2, 1), Ok(vec![]))
        );
        job.take_all();
        job.complete(1);
        assert_eq!(job.follow(&mut *ring).0.unconfirmed, 1);
        assert_eq!(
            waiting().unwrap().len(),
            usize::from(!is_flagged),
            "its owner records after all"
        );
    }
}

#[derive(Clone, Debug)]
enum Step {
    Post(u16, bool),
    /// The adapter carries out this many requests.
    Execute(usize),
    Neighbours(u32),
    Look,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (1..=3u16, any::<bool>()).prop_map(|(blocks, signaled)| Step::Post(blocks, signaled)),
        2 => (1..6usize).prop_map(Step::Execute),
        1 => prop_oneof![0..40u32, 100..400u32].prop_map(Step::Neighbours),
        2 => Just(Step::Look),
    ]
}

proptest! {
    #![proptest_config(qptrace_testing::seeded())]

    #[test]
    fn a_late_look_finds_the_outstanding_requests_as_the_counters_wrap(
        head in u16::MAX - 300..=u16::MAX,
        taken in (1u32 << 24) - 200..1 << 24,
        last in 1..=3u16,
        requests in requests(),
    ) {
        let mut job = Job::new();
        job.head = head;
        job.rings.written.0.set(taken);
        job.neighbours_complete(ENTRIES);
        job.send(last);
        job.post(&requests);
        job.neighbours_complete(ENTRIES - 1);
        let (reading, found) = job.node.look(&job.qp);
        prop_assert_eq!((reading.doubt, found), (None, count_requests(&requests)));
    }

    #[test]
    fn a_completed_request_is_never_called_outstanding_nor_a_stuck_one_healthy(
        steps in prop::collection::vec(step(), 0..80),
    ) {
        let mut job = Job::new();
        let (mut ring, mut pending) = (job.node.ring(&job.qp), std::collections::VecDeque::new());
        for step in steps {
            match step {
                Step::Post(blocks, signaled) => {
                    pending.push_back((job.head, signaled));
                    job.post(&[(SEND, blocks, signaled)]);
                }
                Step::Execute(count) => {
                    let done = pending.drain(..count.min(pending.len()));
                    done.filter(|(_, signaled)| *signaled).for_each(|(block, _)| job.complete(block));
                    job.take_all();
                }
                Step::Neighbours(count) => job.neighbours_complete(count),
                Step::Look => {
                    let (reading, found) = job.follow(&mut *ring);
                    let owed = pending.iter().filter(|(_, signaled)| *signaled).count() as u32;
                    let signaled = found.unwrap().signaled;
                    prop_assert!(signaled <= owed);
                    prop_assert!(signaled > 0 || owed == 0 || reading.doubt.is_some());
                }
            }
        }
    }
}
