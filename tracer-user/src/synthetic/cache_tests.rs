//! The sampler's caches must not change a record. Two watches look at the same made-up memory, one
//! of them with every cache off, while queues move, stall, fail, wrap around and close.

use proptest::prelude::*;
use qptrace_sample::sampler::Caches;

use super::adapter::{Adapter, Outcome, Shape};
use super::{next_records, run};

const QUEUES: usize = 4;
const NONE: Caches = Caches {
    fetch_ahead: false,
    resting_queues: false,
    resting_cqs: false,
    quick_checks: false,
};

#[derive(Clone, Debug)]
enum Action {
    /// The QP posts this many requests, and all that it has outstanding complete and are polled.
    Move(u32),
    /// The QP posts, and nothing completes.
    Post(u32),
    /// The adapter completes what is outstanding, and nobody polls.
    Complete(Outcome),
    /// The QP's CQ is polled until it is empty.
    Poll,
    /// A request fails, and is polled at once.
    Fail,
    /// The QP is destroyed, or one that was destroyed is listed again.
    CloseOrOpen,
}

/// Some actions, each on one QP, and then some passes. A cache takes a few idle passes to fill.
#[derive(Clone, Debug)]
struct Round {
    actions: Vec<(usize, Action)>,
    passes: usize,
}

fn round() -> impl Strategy<Value = Round> {
    let action = prop_oneof![
        6 => (1..40u32).prop_map(Action::Move),
        3 => (1..5u32).prop_map(Action::Post),
        2 => Just(Action::Complete(Outcome::Success)),
        1 => Just(Action::Complete(Outcome::Error)),
        2 => Just(Action::Poll),
        1 => Just(Action::Fail),
        1 => Just(Action::CloseOrOpen),
    ];
    let actions = prop::collection::vec((0..QUEUES, action), 1..4);
    (actions, 1..6usize).prop_map(|(actions, passes)| Round { actions, passes })
}

fn shape() -> impl Strategy<Value = Shape> {
    // A ring has 16 entries, a request's index has 16 bits, and a ring's index has 32.
    let first_index = prop::sample::select(vec![0, 0xffe0, 0xffff_ffe0]);
    (1..=2usize, first_index).prop_map(|(qps_per_cq, first_index)| Shape {
        qps: QUEUES,
        qps_per_cq,
        first_index,
    })
}

fn act(adapter: &mut Adapter, qp: usize, action: &Action) {
    match *action {
        Action::Move(posts) => {
            for _ in 0..posts {
                adapter.post(qp, 1);
                adapter.complete(qp, 0, Outcome::Success);
                adapter.poll(qp);
            }
        }
        Action::Post(posts) => adapter.post(qp, posts),
        Action::Complete(outcome) => adapter.complete(qp, 0, outcome),
        Action::Poll => adapter.poll(qp),
        Action::Fail => {
            adapter.post(qp, 1);
            adapter.complete(qp, 0, Outcome::Error);
            adapter.poll(qp);
        }
        Action::CloseOrOpen => adapter.close_or_open(qp),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..qptrace_testing::seeded() })]

    #[test]
    fn a_pass_gives_the_same_records_with_every_cache_off(
        shape in shape(),
        rounds in prop::collection::vec(round(), 1..16),
    ) {
        let mut adapter = Adapter::of_shape(shape);
        let mut cached = run(adapter.target());
        let mut uncached = run(adapter.target());
        uncached.limit_caches(NONE);
        for round in rounds {
            for (qp, action) in &round.actions {
                act(&mut adapter, *qp, action);
            }
            for _ in 0..round.passes {
                prop_assert_eq!(next_records(&mut cached), next_records(&mut uncached));
            }
        }
    }
}

/// The comparison above would prove nothing if the actions did not show in the records.
#[test]
fn each_action_shows_in_the_records() {
    let mut adapter = Adapter::new(1);
    let mut watch = run(adapter.target());
    next_records(&mut watch);
    for (action, expected) in [
        (Action::Move(20), r#""head":20,"tail":20"#),
        (Action::Post(2), r#""outstanding":2"#),
        (Action::Complete(Outcome::Success), r#""waiting":2"#),
        (Action::Poll, r#""head":22,"tail":22"#),
        (Action::Fail, r#""failure":{"#),
        (Action::CloseOrOpen, r#""type":"closed""#),
        (Action::CloseOrOpen, r#""generation":1"#),
    ] {
        act(&mut adapter, 0, &action);
        let records = serde_json::to_string(&next_records(&mut watch)).unwrap();
        assert!(records.contains(expected), "{action:?} gave {records}");
    }
}
