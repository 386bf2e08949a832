//! From made-up memory, through the RDMA core's tables, the sampler and the detector, to a verdict.

use qptrace_detect::Detector;
use qptrace_detect::Verdict::{self, *};
use qptrace_detect::{Finding, Outcome, Scope, Severity};
use qptrace_target::Target;
use qptrace_target::fake::FakeTarget;
use qptrace_target::xarray::Xarrays;
use qptrace_trace::{Header, Record, Settings};

use super::mlx5::SEND;
use super::*;
use crate::fake;
use crate::sampler::{Pass, Sampler, Selection};

pub const FIELDS: FieldSet = FieldSet {
    module: "vmlinux",
    names: &["task_struct"],
};

struct Watch {
    target: FakeTarget,
    readers: Readers,
    sampler: Sampler,
    detector: Detector,
}

impl Watch {
    fn new(node: &Node, qp: &Qp) -> Self {
        let (xarrays, table) = (
            Xarrays::resolve(&LAYOUT).unwrap(),
            field("rdma_restrack_root").size,
        );
        let [devices, tables] = [64, 8 * table as usize].map(|size| node.memory.allocate(size));
        xarrays.build(&node.memory, devices, &[(0, node.device)]);
        let entry = (
            qp.identity.number.0.into(),
            qp.identity.address + field("ib_qp.res"),
        );
        xarrays.build(&node.memory, tables + u64::from(2 * table), &[entry]);
        let ids = [
            ("mlx5_ib", 1),
            ("mlx4_ib", 2),
            ("iw_cxgb4", 4),
            ("ib_mthca", 5),
            ("rdma_rxe", 14),
        ];
        let (_, id) = ids
            .into_iter()
            .find(|(module, _)| *module == node.module)
            .unwrap();
        node.set(
            node.device,
            "ib_device",
            &[
                ("res", tables.0),
                ("ops.driver_id", id),
                ("name", b'a'.into()),
            ],
        );
        let target = fake::target(&node.memory, &LAYOUT, devices, node.module);
        let every_queue = Selection {
            max_queues: usize::MAX,
            ..Selection::default()
        };
        Self {
            readers: Readers::open(&target, &Sources::default(), None).unwrap(),
            sampler: Sampler::new(every_queue, Settings::default()),
            detector: Detector::new(Header::default()),
            target,
        }
    }

    fn pass(&mut self) {
        self.target.begin_pass();
        let (pass, mut records) = (Pass::begin(&self.target, &self.readers), Vec::new());
        let coverage = self.sampler.pass(&pass, None, &mut records, &mut |_| {});
        records.push(Record::Coverage(Box::new(coverage)));
        records.push(Record::Tick {
            t: pass.t,
            took_us: 0,
        });
        for record in &records {
            self.detector.push(record);
        }
        self.sampler.ask(&self.detector.take_questions());
    }

    /// The findings so far, after this much more time.
    fn after(&mut self, seconds: u32) -> Vec<Finding> {
        for _ in 0..seconds * 4 {
            self.pass();
        }
        self.detector.findings().cloned().collect()
    }
}

fn verdicts(node: &Node, qp: &Qp) -> Vec<Verdict> {
    let findings = Watch::new(node, qp).after(3);
    findings.iter().map(|finding| finding.verdict).collect()
}

#[test]
fn mthcas_full_ipoib_ring_has_no_completions_unless_an_event_waits() {
    let card = mthca::Card::with_a_full_ring();
    let findings = Watch::new(&card.node, &card.qp).after(3);
    let [finding] = &findings[..] else {
        panic!("{findings:?}")
    };
    // Made-up memory has no port counters, so the switch is not ruled out.
    assert_eq!(
        (finding.verdict, finding.scope),
        (NoCompletions, Scope::Unknown)
    );
    let ring = finding.evidence.ring().unwrap();
    assert_eq!((ring.head, ring.tail, ring.capacity), (0x2d6, 0x256, 128));

    card.complete(0x404, 0x0a, 0x80);
    assert_eq!(
        verdicts(&card.node, &card.qp),
        [NoProgress],
        "Tavor does not show whether it is armed"
    );
    card.raise_event(0, 0x82);
    assert_eq!(verdicts(&card.node, &card.qp), [MissedInterrupt]);
}

#[test]
fn mlx4_gets_each_verdict_of_a_stall() {
    let card = mlx4::Card::new(64, true);
    let verdicts = || verdicts(&card.node, &card.qp);
    card.post(7, &[false; 110]);
    assert_eq!(verdicts(), []);
    card.post(7, &[false; 111]);
    assert_eq!(verdicts(), [UnsignaledFull]);
    card.post(7, &[false, true]);
    assert_eq!(verdicts(), [NoCompletions]);
    card.complete(0x248, 0x4a);
    assert_eq!(verdicts(), [NotPolled]);
    card.arm(1, 2);
    assert_eq!(verdicts(), [MissedInterrupt]);
}

#[test]
fn cxgb4_gets_each_verdict_of_a_stall() {
    let card = cxgb4::Card::new();
    let verdicts = || verdicts(&card.node, &card.qp);
    card.post(80, &[false; 84]);
    assert_eq!(verdicts(), []);
    card.post(80, &[false; 85]);
    assert_eq!(verdicts(), [UnsignaledFull]);
    card.post(80, &[true; 9]);
    assert_eq!(verdicts(), [NoCompletions]);
    card.complete(0x13);
    assert_eq!(verdicts(), [NotPolled]);
    card.set_cq(&[("flags", 2)]);
    assert_eq!(verdicts(), [MissedInterrupt]);
}

#[test]
fn on_soft_roce_an_unsignaled_request_that_stays_is_not_the_consumers_fault() {
    let card = rxe::Card::new();
    for count in [1, 31] {
        card.post(5, &vec![false; count]);
        assert_eq!(verdicts(&card.node, &card.qp), [NoCompletions]);
    }
}

#[test]
fn on_soft_roce_only_a_poll_ends_a_wait_to_be_polled() {
    let card = rxe::Card::new();
    let mut watch = Watch::new(&card.node, &card.qp);
    card.complete(0, 0);
    let mut story = |seconds| -> Vec<_> {
        watch
            .after(seconds)
            .iter()
            .map(|found| (found.verdict, found.outcome))
            .collect()
    };
    assert_eq!(story(3), [(NotPolled, Outcome::Ongoing)]);
    card.post(1, &[]);
    card.complete(0, 0);
    assert_eq!(story(3), [(NotPolled, Outcome::Ongoing)]);
    card.take_all();
    assert_eq!(story(1), [(NotPolled, Outcome::Recovered)]);
}

#[test]
fn a_resting_queue_wakes_when_only_its_ring_or_only_its_cq_changes() {
    let in_ring: fn(&rxe::Card) = |card| card.post(0, &[true]);
    let in_cq: fn(&rxe::Card) = |card| card.complete(0, 0);
    for (fault, verdict) in [(in_ring, NoCompletions), (in_cq, NotPolled)] {
        let card = rxe::Card::new();
        let mut watch = Watch::new(&card.node, &card.qp);
        assert_eq!(watch.after(5), []);
        fault(&card);
        assert_eq!(watch.after(3)[0].verdict, verdict);
    }
}

#[test]
fn a_resting_queue_that_can_no_longer_be_read_is_unobserved() {
    let card = mlx4::Card::new(64, true);
    let mut watch = Watch::new(&card.node, &card.qp);
    watch.after(5);
    let nonsense = [("sq.head", 1 << 20)];
    (card.node).set(card.qp.identity.address, "mlx4_ib_qp", &nonsense);
    watch.after(3);
    let queue = watch.detector.queues().next().unwrap();
    assert!(
        queue
            .why_unobserved(watch.detector.now(), &watch.detector.header().settings)
            .is_some()
    );
}

#[test]
fn a_process_gets_a_minute_to_poll_unless_it_is_stopped() {
    let mut job = mlx5_user::Job::new();
    let task = job.node.allocate("task_struct");
    job.node.set(
        task,
        "task_struct",
        &[("group_leader", task.0), ("tgid", 77)],
    );
    job.node
        .set(job.qp.identity.address, "ib_qp", &[("res.task", task.0)]);
    job.post(&[(SEND, 1, true)]);
    job.complete(0);
    let mut watch = Watch::new(&job.node, &job.qp);
    assert_eq!(watch.after(59), []);
    let found = &watch.after(2)[0];
    assert_eq!(
        (
            found.verdict,
            found.severity,
            found.scope,
            found.info().unwrap().pid
        ),
        (NotPolled, Severity::Warning, Scope::Job, Some(77))
    );

    job.node
        .memory
        .set(task, field("task_struct.__state|task_struct.state"), 0x104);
    assert_eq!(verdicts(&job.node, &job.qp), [NotPolled]);
}

#[test]
fn completions_that_a_process_has_not_taken_do_not_hide_a_later_stall() {
    let mut job = mlx5_user::Job::new();
    job.post(&[(SEND, 1, true); 2]);
    job.complete(0);
    assert_eq!(verdicts(&job.node, &job.qp), [NoCompletions]);
}

#[test]
fn the_pages_of_a_dead_qp_are_not_taken_for_those_of_one_that_has_its_address_and_number() {
    let another_process = ("trans_qp.base.mqp.pid", 78);
    let another_record = ("db.dma", 0xfee0_0100);
    for (member, value) in [another_process, another_record] {
        let mut job = mlx5_user::Job::new();
        job.post(&[(SEND, 1, true)]);
        let mut watch = Watch::new(&job.node, &job.qp);
        watch.pass();
        job.node
            .set(job.qp.identity.address, "mlx5_ib_qp", &[(member, value)]);
        assert_eq!(watch.after(1), []);
        let generations = watch
            .detector
            .queues()
            .map(|queue| (queue.info.generation, queue.is_closed()));
        assert_eq!(generations.collect::<Vec<_>>(), [(0, true), (1, false)]);
    }
}

#[test]
fn a_user_qp_whose_evidence_is_overwritten_is_unobserved() {
    let mut job = mlx5_user::Job::new();
    job.post(&[(SEND, 1, true)]);
    job.neighbours_complete(500);
    let mut watch = Watch::new(&job.node, &job.qp);
    assert_eq!(watch.after(3), []);
    let queue = watch.detector.queues().next().unwrap();
    assert!(
        queue
            .why_unobserved(watch.detector.now(), &watch.detector.header().settings)
            .unwrap()
            .contains("overwritten")
    );
}

#[test]
fn a_path_is_named_by_its_lid_or_else_by_its_gid() {
    let mut path = [0; 64];
    let mut set = |member: &str, bytes: &[u8]| {
        path[field(&format!("rdma_ah_attr.{member}")).offset as usize..][..bytes.len()]
            .copy_from_slice(bytes);
        core().peer_of_path(&path).map(|peer| peer.to_string())
    };
    assert_eq!(set("type", &[2]), None);
    assert_eq!(
        set("grh.dgid", b"\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x07").unwrap(),
        "192.0.2.7"
    );
    set("ib.dlid", &[1, 1]);
    assert_eq!(set("type", &[1]).unwrap(), "lid 257");
}

#[test]
fn a_consumer_with_its_own_handler_may_leave_completions_for_later() {
    let card = mlx4::Card::new(64, true);
    card.post(7, &[false, true]);
    card.complete(0x248, 0x4a);
    card.arm(1, 2);
    assert_eq!(verdicts(&card.node, &card.qp), [MissedInterrupt]);
    let own_handler = fake::POLLING_HANDLER + 1;
    card.node
        .set(card.qp.send_cq, "ib_cq", &[("comp_handler", own_handler)]);
    card.post(7, &[false, true]);
    let findings = Watch::new(&card.node, &card.qp).after(3);
    assert!(
        findings.iter().all(|found| found.scope != Scope::Node),
        "{findings:?}"
    );
}
