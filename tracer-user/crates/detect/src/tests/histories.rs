//! The two claims that a fleet acts on, over generated histories of a node.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;

use super::*;

/// Three connections to one server's three addresses, one to another host, IPoIB, a consumer
/// that polls late, and a job's queues.
fn node() -> Vec<QueueInfo> {
    let late_poller = QueueInfo {
        owner: Some("beegfs".into()),
        ..to("192.0.2.20")
    };
    vec![
        to("192.0.2.7"),
        to("192.0.2.8"),
        to("192.0.2.9"),
        to("192.0.2.20"),
        tx_queue(0),
        late_poller,
        users(rc()),
        users(qp("UD", None)),
    ]
}

const SERVER: std::ops::Range<u64> = 0..3;
const LATE_POLLER: u64 = 5;
const JOB: std::ops::Range<u64> = 6..8;

#[derive(Clone, Debug)]
enum Step {
    /// A queue's sends complete.
    Works(u64),
    ServerStopsAnswering,
    /// Its retries run out, or it answers with an error.
    ServerFails(u64, u32),
    CompletionsAreLeft,
    /// A storage client loses the server, or has it back.
    ServerIsGone(bool),
    /// Peers use up a queue's buffers, or it gets new ones.
    BuffersRunOut(u64, bool),
    /// These counters grow, besides those of the retries.
    PortCounts(Vec<&'static str>),
    /// A process can make its rings read as it likes.
    JobDoes(u64, Box<Sample>),
    Passes(u64),
    LateBy(u64),
}

fn anything_of_a_process() -> impl Strategy<Value = Sample> {
    let error = prop::sample::select(vec![4, 5, 10, 12, 13]).prop_map(failed);
    let process = prop::sample::select(vec![ProcessState::Running, ProcessState::Stopped]);
    (prop_oneof![super::properties::any_sample(), error], process).prop_map(|(sample, process)| {
        Sample {
            process: Some(process),
            timeouts: 0,
            ..sample
        }
    })
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        (0..8u64).prop_map(Step::Works),
        Just(Step::ServerStopsAnswering),
        (SERVER, prop::sample::select(vec![9, 10, 11, 12, 13]))
            .prop_map(|(id, status)| Step::ServerFails(id, status)),
        Just(Step::CompletionsAreLeft),
        any::<bool>().prop_map(Step::ServerIsGone),
        (0..8u64, any::<bool>()).prop_map(|(id, is_empty)| Step::BuffersRunOut(id, is_empty)),
        subsequence(
            Vec::from_iter(counters::COUNTERS_OF_OLDER_TRACES.iter().map(|own| own.0)),
            0..4
        )
        .prop_map(Step::PortCounts),
        (JOB, anything_of_a_process()).prop_map(|(id, sample)| Step::JobDoes(id, Box::new(sample))),
        (1..200u64).prop_map(Step::Passes),
        (1..40u64).prop_map(Step::LateBy),
    ]
}

/// In one pass: how late it is, and which queues cannot be read.
fn look() -> impl Strategy<Value = (u64, [bool; 2])> {
    let lateness = prop_oneof![12 => Just(0), 1 => 0..6_000u64];
    (
        lateness,
        [prop::bool::weighted(0.08), prop::bool::weighted(0.08)],
    )
}

proptest! {
    #![proptest_config(qptrace_testing::seeded())]

    #[test]
    fn a_peers_a_jobs_or_a_consumers_doing_never_has_scope_node(steps in vec(step(), 0..25)) {
        let mut run = Run::new(&node());
        let (mut tails, mut sent) = ([10; 8], 0);
        for step in steps {
            match step {
                Step::Works(id) => {
                    tails[id as usize] += 7;
                    run.sample(id, ring(tails[id as usize], tails[id as usize]));
                }
                Step::ServerStopsAnswering => {
                    SERVER.for_each(|id| run.sample(id, ring(tails[id as usize] + 5, tails[id as usize])))
                }
                Step::ServerFails(id, status) => run.sample(id, failed(status)),
                Step::CompletionsAreLeft => {
                    let tail = tails[LATE_POLLER as usize];
                    run.sample(LATE_POLLER, Sample { send_cq: waiting(true, false), ..ring(tail + 3, tail) })
                }
                Step::ServerIsGone(true) => run.nvme(ConsumerState::Down, |_| {}),
                Step::ServerIsGone(false) => run.nvme(ConsumerState::Up, |_| {}),
                Step::BuffersRunOut(id, is_empty) => run.receives(id, is_empty.then_some(ReceiveRing::Own)),
                Step::PortCounts(growing) => {
                    sent += 64;
                    run.read_port_that_has_sent(sent, &growing)
                }
                Step::JobDoes(id, sample) => run.sample(id, *sample),
                Step::LateBy(seconds) => run.sleep(seconds),
                Step::Passes(count) => for pass in 0..count {
                    // The port retries, though seldom between the two readings of one answer.
                    if pass % 20 == 0 && !run.detector.ports_of_stalls().is_empty() {
                        sent += 64;
                        run.counters([(0, sent); 2]);
                    }
                    run.passes(1);
                },
            }
        }
        run.passes(1);
        prop_assert!(run.announced.iter().all(|found| found.scope != Scope::Node), "{:#?}", run.announced);
        prop_assert!(!run.drains_the_node());
    }

    #[test]
    fn no_findings_and_nothing_unobserved_means_that_no_stall_could_have_hidden(
        looks in vec((look(), 1..6u64), 1..20),
    ) {
        let mut run = Run::new(&[rc(), users(rc())]);
        let (mut last_read, mut longest_unseen) = ([run.detector.now(); 2], Duration::ZERO);
        for ((lateness, is_unreadable), passes) in looks {
            run.t = run.t + Duration::from_millis(lateness);
            for (id, is_unreadable) in (0..).zip(is_unreadable) {
                run.sample(id, if is_unreadable { unreadable() } else { ring(10, 10) });
            }
            for _ in 0..passes {
                for (last_read, is_unreadable) in last_read.iter_mut().zip(is_unreadable) {
                    longest_unseen = longest_unseen.max(run.t.since(*last_read));
                    if !is_unreadable {
                        *last_read = run.t;
                    }
                }
                run.passes(1);
            }
        }
        prop_assert_eq!(run.verdicts(), []);
        // Two looks are always an interval apart.
        let allowed = Duration::from_millis((STALL + 1) * INTERVAL_MS);
        prop_assert!(!run.detector.summary().is_complete() || longest_unseen <= allowed, "{longest_unseen:?}");
    }
}
