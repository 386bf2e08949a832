//! Whose fault a finding is. Scope `node` drains a machine.

use super::*;

fn down(link: &mut Link) {
    link.state = "DOWN".into();
}

#[test]
fn only_an_answer_from_another_host_over_the_same_cable_blames_the_peer() {
    let from_cm = |loopback| QueueInfo {
        loopback: Some(loopback),
        ..users(rc())
    };
    for (neighbour, bonded, scope) in [
        (rc(), false, Scope::Peer),
        (from_cm(false), false, Scope::Peer),
        (rc(), true, Scope::Unknown),
        (from_cm(true), false, Scope::Unknown),
        (users(rc()), false, Scope::Unknown),
        (qp("REG_UMR", None), false, Scope::Unknown),
        (qp("GSI", None), false, Scope::Unknown),
        (tx_queue(0), false, Scope::Unknown),
        (
            QueueInfo {
                port: Some(2),
                ..rc()
            },
            false,
            Scope::Unknown,
        ),
    ] {
        let mut run = Run::new(&[rc(), neighbour.clone()]);
        run.link(|link| link.bonded = bonded);
        run.sample(1, ring(20, 20));
        run.sample(0, failed(12));
        run.passes(1);
        assert_eq!(run.only().scope, scope, "{neighbour:?}");
    }
}

#[test]
fn our_own_port_explains_retries_that_ran_out_even_if_its_state_comes_late() {
    for state_comes_first in [true, false] {
        let mut run = Run::new(&[rc(), rc()]);
        run.sample(1, ring(20, 20));
        if state_comes_first {
            run.link(down);
        }
        run.sample(0, failed(12));
        run.passes(1);
        run.link(down);
        run.passes(1);
        let (port, error) = (
            run.finding(Verdict::PortDown),
            run.finding(Verdict::QpError),
        );
        assert_eq!(
            (port.scope, error.scope, error.parent),
            (Scope::Node, Scope::Node, Some(port.id))
        );
    }
}

#[test]
fn a_port_that_is_down_explains_its_stalls_and_ends_when_it_is_back() {
    let mut run = Run::new(&[rc(), tx_queue(0)]);
    run.link(down);
    (0..2).for_each(|id| run.sample(id, ring(15, 10)));
    run.passes(STALL + 1);
    assert_eq!(
        run.verdicts(),
        [
            Verdict::NoCompletions,
            Verdict::NoCompletions,
            Verdict::PortDown
        ]
    );
    assert_eq!(
        run.finding(Verdict::NoCompletions).parent,
        Some(run.finding(Verdict::PortDown).id)
    );
    run.link(|_| {});
    run.passes(1);
    assert_eq!(run.finding(Verdict::PortDown).outcome, Outcome::Recovered);
}

#[test]
fn a_port_with_idle_connections_is_a_finding_only_if_it_stays_down() {
    for (passes, verdicts) in [(STALL, vec![]), (STALL + 1, vec![Verdict::PortDown])] {
        let mut run = Run::new(&[rc()]);
        run.link(down);
        run.passes(passes);
        run.link(|_| {});
        run.passes(STALL);
        assert_eq!(run.verdicts(), verdicts);
    }
}

#[test]
fn an_uncabled_port_is_no_finding() {
    let other_port = QueueInfo {
        port: Some(2),
        ..rc()
    };
    let queues = [
        qp("GSI", None),
        qp("REG_UMR", None),
        qp("UD", None),
        other_port,
    ];
    let mut run = Run::unsampled(Settings::default(), &queues);
    run.link(down);
    (1..4).for_each(|id| run.sample(id, ring(10, 10)));
    run.stand(0, ring(11, 10));
    run.passes(STALL);
    assert_eq!(run.verdicts(), []);
    assert!(run.detector.summary().is_complete());
}

#[test]
fn a_switch_that_holds_a_port_back_drains_no_node() {
    let ethernet: fn(&mut Run) = |run| run.link(|link| link.ethernet = true);
    let no_credits: fn(&mut Run) = |run| run.counters([(10, 5), (9_000, 5)]);
    for hold_back in [ethernet, no_credits] {
        let mut run = Run::new(&[qp("UD", None), qp("GSI", None)]);
        (0..2).for_each(|id| run.sample(id, ring(15, 10)));
        hold_back(&mut run);
        run.passes(STALL + 1);
        assert_eq!(run.finding(Verdict::DeviceStalled).scope, Scope::Unknown);
        assert!(!run.drains_the_node());
    }
}

#[test]
fn a_job_that_disconnects_with_unsignaled_requests_is_healthy() {
    let disconnected = Sample {
        qp_state: Some(QpState::Err),
        ..unsignaled(5, 0)
    };
    let mut run = Run::new(&[users(rc()), rc()]);
    run.stand(0, of_process(disconnected.clone()));
    assert_eq!(run.verdicts(), []);
    // The kernel's drain is such a request, so there it is a finding, but no proof.
    run.stand(1, disconnected);
    assert_eq!(
        (run.only().verdict, run.only().scope),
        (Verdict::DrainStuck, Scope::Unknown)
    );
}

#[test]
fn a_consumer_that_may_poll_late_is_owed_no_event() {
    let late = |armed, event_waiting| Sample {
        send_cq: waiting(armed, event_waiting).map(|cq| CqState {
            may_poll_late: true,
            ..cq
        }),
        ..ring(13, 10)
    };
    let one_unanswered = Sample {
        signaled: Some(4),
        ..late(true, false)
    };
    for (sample, finding) in [
        (late(true, false), None),
        (
            late(true, true),
            Some((Verdict::MissedInterrupt, Scope::Node)),
        ),
        (
            late(false, false),
            Some((Verdict::NotPolled, Scope::Unknown)),
        ),
        (
            one_unanswered,
            Some((Verdict::NoCompletions, Scope::Unknown)),
        ),
    ] {
        let mut run = Run::new(&[rc()]);
        run.stand(0, sample);
        run.passes(STALL);
        assert_eq!(
            run.detector
                .findings()
                .map(|found| (found.verdict, found.scope))
                .next(),
            finding
        );
    }
}
