//! When the adapter as a whole is accused, and when it is not.

use super::*;

fn all_stalled(run: &mut Run, queues: u64) {
    (0..queues).for_each(|id| run.sample(id, ring(15, 10)));
    run.shows_credits();
    run.passes(STALL + 1);
}

fn is_accused(queues: &[QueueInfo]) -> bool {
    let mut run = Run::new(queues);
    all_stalled(&mut run, queues.len() as u64);
    run.verdicts().contains(&Verdict::DeviceStalled)
}

#[test]
fn it_takes_a_datagram_queue_of_the_kernels() {
    assert!(!is_accused(&[
        to("192.0.2.7"),
        to("192.0.2.8"),
        to("192.0.2.9")
    ]));
    assert!(!is_accused(&[rc(), users(qp("UD", None))]));
    assert!(is_accused(&[rc(), tx_queue(0)]));
    assert!(!is_accused(&[
        to("192.0.2.7"),
        to("192.0.2.7"),
        to("192.0.2.7")
    ]));
    assert!(!is_accused(&[to("192.0.2.7"), rc(), rc()]));
    assert!(!is_accused(&[tx_queue(0)]));
    assert!(!is_accused(&[
        tx_queue(0),
        QueueInfo {
            device: "mlx5_1".into(),
            ..rc()
        }
    ]));
}

#[test]
fn one_queue_that_advances_clears_the_adapter() {
    let mut run = Run::new(&[tx_queue(0), tx_queue(1), rc()]);
    (0..2).for_each(|id| run.sample(id, ring(15, 10)));
    for tail in 11..30 {
        run.sample(2, ring(tail, tail));
        run.passes(1);
    }
    assert_eq!(run.verdicts(), [Verdict::NoCompletions; 2]);
}

#[test]
fn a_run_that_sees_only_some_queues_cannot_accuse_it() {
    let settings = Settings {
        filtered: true,
        ..Settings::default()
    };
    let mut run = Run::unsampled(settings, &[rc(), tx_queue(0)]);
    all_stalled(&mut run, 2);
    assert_eq!(run.verdicts(), [Verdict::NoCompletions; 2]);
}

#[test]
fn its_queues_become_its_children_and_it_ends_as_they_do() {
    let mut run = Run::new(&[rc(), tx_queue(0)]);
    all_stalled(&mut run, 2);
    let device = run.finding(Verdict::DeviceStalled).id;
    for child in run
        .detector
        .findings()
        .filter(|finding| finding.queue().is_some())
    {
        assert_eq!(
            (child.parent, child.severity, child.scope),
            (Some(device), Severity::Error, Scope::Node)
        );
    }
    (0..2).for_each(|id| {
        run.sample(
            id,
            Sample {
                resets: 1,
                ..ring(0, 0)
            },
        )
    });
    run.passes(1);
    assert_eq!(run.finding(Verdict::DeviceStalled).outcome, Outcome::Reset);
}

#[test]
fn dead_firmware_explains_the_stalls_that_came_before_it() {
    let mut run = Run::new(&[rc()]);
    all_stalled(&mut run, 1);
    run.health(Some(DeviceFault::MissedHealthChecks { missed: 3 }));
    run.passes(1);
    assert_eq!(
        run.finding(Verdict::NoCompletions).parent,
        Some(run.finding(Verdict::DeviceFatal).id)
    );
}

#[test]
fn stalls_to_several_addresses_accuse_it_only_once_it_has_long_sent_no_retry() {
    for (retries, is_accused) in [(0, true), (600, false)] {
        let mut run = Run::new(&[to("192.0.2.7"), to("192.0.2.8")]);
        (0..2).for_each(|id| run.sample(id, ring(15, 10)));
        run.passes(STALL + 1);
        for question in 0..8 {
            assert!(question > 6 || !run.drains_the_node());
            assert_eq!(run.detector.ports_of_stalls().len(), 1);
            run.counters([(0, 1000 + question * retries); 2]);
            run.passes(20);
        }
        assert_eq!(run.drains_the_node(), is_accused);
    }
}

#[test]
fn a_port_whose_counter_grows_is_not_stalled() {
    let mut run = Run::new(&[rc(), tx_queue(0)]);
    (0..2).for_each(|id| run.sample(id, ring(15, 10)));
    run.passes(STALL - 1);
    run.counters([(0, 1_000), (0, 600_001_000)]);
    run.passes(2);
    assert_eq!(run.verdicts(), [Verdict::NoCompletions; 2]);
    assert!(
        run.detector
            .findings()
            .all(|stall| stall.evidence.link().unwrap().sends)
    );
}

#[test]
fn what_completes_inside_it_or_on_its_other_port_does_not_clear_a_port() {
    let loopback = QueueInfo {
        loopback: Some(true),
        ..rc()
    };
    for busy in [
        qp("REG_UMR", None),
        loopback,
        QueueInfo {
            port: Some(2),
            ..rc()
        },
    ] {
        let mut run = Run::new(&[rc(), tx_queue(0), busy]);
        (0..2).for_each(|id| run.sample(id, ring(15, 10)));
        for tail in 11..30 {
            run.sample(2, ring(tail, tail));
            run.passes(1);
        }
        assert_eq!(
            run.finding(Verdict::DeviceStalled).outcome,
            Outcome::Ongoing
        );
    }
}

#[test]
fn a_syndrome_is_fatal_though_the_firmware_runs_on() {
    let mut run = Run::new(&[rc()]);
    for (syndrome, outcome) in [(Some(0x10), Outcome::Ongoing), (None, Outcome::Recovered)] {
        run.push(Record::Syndrome {
            t: run.t,
            device: "mlx5_0".into(),
            syndrome,
        });
        run.health(None);
        run.passes(1);
        let found = run.only();
        assert_eq!(
            (
                found.verdict,
                found
                    .evidence
                    .get::<AdapterFailure>()
                    .unwrap()
                    .firmware_syndrome,
                found.outcome
            ),
            (Verdict::DeviceFatal, Some(0x10), outcome)
        );
    }
}

#[test]
fn a_renamed_device_keeps_its_queues_and_their_clocks() {
    let mut run = Run::new(&[rc(), tx_queue(0)]);
    (0..2).for_each(|id| run.sample(id, ring(15, 10)));
    run.passes(STALL);
    run.event(Event::Renamed {
        device: "mlx5_0".into(),
        to: "hca7".into(),
    });
    run.passes(1);
    assert_eq!(run.finding(Verdict::DeviceStalled).device(), Some("hca7"));
    assert_eq!(run.detector.summary().adapters.len(), 1);
}
