//! Storage clients that have lost their connections.

use super::*;

impl Run {
    pub(super) fn nvme(&mut self, state: ConsumerState, change: impl FnOnce(&mut Consumer)) {
        let mut consumer = Box::new(Consumer {
            serves: Serves {
                controller: Some("nvme0".into()),
                ..Serves::new(ServiceKind::Nvme)
            },
            state,
            device: Some("mlx5_0".into()),
            ..Consumer::default()
        });
        change(&mut consumer);
        self.push(Record::Consumer {
            t: self.t,
            consumer,
        });
    }
}

fn down_for(passes: u64) -> Run {
    let mut run = Run::new(&[qp("GSI", None)]);
    run.link(|_| {});
    run.nvme(ConsumerState::Down, |_| {});
    run.passes(passes);
    run
}

#[test]
fn a_reconnect_loop_is_one_finding_of_the_peers() {
    let mut run = down_for(STALL + 1);
    assert_eq!(run.only().severity, Severity::Warning);
    for attempts in 1..5 {
        run.nvme(ConsumerState::Down, |own| own.attempts = Some(attempts));
        run.passes(40);
    }
    run.nvme(ConsumerState::Up, |_| {});
    run.passes(1);
    let finding = run.only();
    assert_eq!(
        (finding.verdict, finding.scope),
        (Verdict::ConsumerDown, Scope::Peer)
    );
    assert_eq!(
        (finding.severity, finding.outcome),
        (Severity::Error, Outcome::Recovered)
    );
    assert_eq!(
        finding
            .evidence
            .get::<LostConnection>()
            .unwrap()
            .reconnect_attempts,
        Some(4)
    );
}

#[test]
fn a_reset_that_is_soon_over_is_no_finding() {
    let mut run = down_for(STALL - 1);
    run.nvme(ConsumerState::Up, |_| {});
    run.passes(STALL);
    assert_eq!(run.verdicts(), []);
}

#[test]
fn our_own_fault_explains_it_until_the_client_has_had_time_to_come_back() {
    let mut run = down_for(1);
    run.shows_credits();
    run.stand(0, ring(15, 10));
    let (stall, blame) = (run.finding(Verdict::NoCompletions).id, |run: &Run| {
        let finding = run.finding(Verdict::ConsumerDown);
        (finding.parent, finding.scope)
    });
    assert_eq!(blame(&run), (Some(stall), Scope::Node));
    run.stand(0, ring(15, 15));
    assert_eq!(blame(&run), (Some(stall), Scope::Node));
    run.passes(4 * 120);
    assert_eq!(blame(&run), (None, Scope::Peer));
}

#[test]
fn a_fault_of_ours_that_is_over_does_not_explain_an_outage_that_began_apart_from_it() {
    let bounce = |run: &mut Run| {
        run.link(|link| link.state = "DOWN".into());
        run.passes(STALL + 4);
        run.link(|_| {});
        run.passes(4 * STALL);
    };
    let mut server_fails_later = Run::new(&[rc()]);
    bounce(&mut server_fails_later);
    server_fails_later.nvme(ConsumerState::Down, |_| {});
    server_fails_later.passes(STALL + 1);
    let mut server_failed_before = down_for(4 * STALL);
    bounce(&mut server_failed_before);
    for (run, scope) in [
        (server_fails_later, Scope::Peer),
        (server_failed_before, Scope::Unknown),
    ] {
        let finding = run.finding(Verdict::ConsumerDown);
        assert_eq!((finding.parent, finding.scope), (None, scope));
    }
}

#[test]
fn an_outage_whose_end_was_among_lost_records_ends_at_the_next_frame() {
    let mut run = down_for(1);
    let (t, open) = (run.t, vec![QueueId(0)]);
    run.push(Record::Frame {
        t,
        dropped: 9,
        open,
    });
    run.passes(2 * STALL);
    assert_eq!(run.verdicts(), []);
}

#[test]
fn another_adapters_death_explains_nothing_and_may_explain_a_client_whose_adapter_is_unknown() {
    let mut run = down_for(1);
    let (t, device, fault) = (run.t, "mlx5_1".into(), Some(DeviceFault::ErrorState));
    run.push(Record::Health { t, device, fault });
    run.passes(STALL);
    assert_eq!(run.finding(Verdict::ConsumerDown).scope, Scope::Peer);
    run.nvme(ConsumerState::Down, |own| own.device = None);
    run.passes(1);
    let finding = run.finding(Verdict::ConsumerDown);
    assert_eq!((finding.parent, finding.scope), (None, Scope::Unknown));
}

#[test]
fn a_client_that_cannot_be_read_hides_a_peers_fault_and_not_the_nodes() {
    for (is_in_doubt, is_unused) in [(true, false), (false, false), (false, true)] {
        let mut run = Run::new(&[rc()]);
        let unread = UnreadConsumer {
            name: "nvme_rdma".into(),
            is_in_doubt,
            is_unused,
        };
        run.push(Record::Coverage(Box::new(Coverage {
            unread_consumers: vec![unread],
            ..Coverage::default()
        })));
        run.passes(1);
        let summary = run.detector.summary();
        assert_eq!(summary.is_complete(), is_unused);
        assert!(summary.covers(Scope::Node));
    }
}

#[test]
fn an_old_date_makes_no_finding_of_a_reconnection_that_is_soon_over() {
    let scan = |passes| {
        let mut run = Run::unsampled(Settings::default(), &[]);
        run.sleep(100);
        run.nvme(ConsumerState::Down, |own| {
            own.since = Some(BootTime(1_000_000_000))
        });
        run.passes(passes);
        run
    };
    let mut brief = scan(2);
    assert!(!brief.detector.summary().is_complete());
    brief.nvme(ConsumerState::Up, |_| {});
    brief.passes(STALL);
    assert!(brief.verdicts().is_empty() && brief.detector.summary().is_complete());
    assert_eq!(scan(STALL + 1).only().stalled_ms, Some(102_000));
}
