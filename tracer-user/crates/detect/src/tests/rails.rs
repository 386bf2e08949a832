//! Ports that are down, and whether that is a fault.

use super::*;

fn down(link: &mut Link) {
    link.state = "DOWN".into();
}

fn turned_off(link: &mut Link) {
    down(link);
    link.disabled = true;
}

/// A scan of an idle node whose port is like this from the first look on.
fn scan(expected_ports: Option<u32>, change: impl FnOnce(&mut Link)) -> Run {
    let settings = Settings {
        expected_ports,
        recent_ms: Some(0),
        ..Settings::default()
    };
    let mut run = Run::unsampled(settings, &[qp("GSI", None)]);
    run.link(change);
    run.stand(0, ring(10, 10));
    run
}

fn working() -> Run {
    let mut run = Run::new(&[tx_queue(0)]);
    run.link(|_| {});
    run.sample(0, ring(20, 20));
    run.passes(1);
    run
}

fn outages(run: &Run) -> u32 {
    run.detector.summary().links[0].outages
}

#[test]
fn a_port_that_was_active_is_a_fault_and_one_that_never_was_is_only_named() {
    for (was_active, verdicts, decision) in [
        (Some(true), vec![Verdict::PortDown], Decision::Drain),
        (Some(false), vec![], Decision::Keep),
        (None, vec![], Decision::Unknown),
    ] {
        let run = scan(None, |link| {
            down(link);
            link.was_active = was_active;
        });
        let summary = run.detector.summary();
        assert_eq!((run.verdicts(), summary.decision()), (verdicts, decision));
        assert_eq!(summary.links[0].is_never_active, was_active == Some(false));
    }
}

#[test]
fn a_configured_port_that_never_had_a_link_or_lacks_a_subnet_manager_drains_no_node() {
    for (state, was_active, reason) in [
        ("DOWN", false, Reason::NotSeenActive),
        ("INIT", true, Reason::NoSubnetManager),
    ] {
        let run = scan(None, |link| {
            link.state = state.into();
            link.was_active = Some(was_active);
            link.configured = vec!["ib0".into()];
        });
        assert_eq!(
            (run.only().reason, run.only().scope),
            (reason, Scope::Unknown)
        );
    }
}

#[test]
fn a_port_that_is_turned_off_and_on_is_no_fault_and_no_outage() {
    let mut run = working();
    // The link goes a moment before the interface shows that it was set down.
    run.link(down);
    run.passes(1);
    run.link(turned_off);
    run.passes(100 * STALL);
    assert!(run.detector.summary().is_complete());
    run.link(down);
    run.passes(5 * STALL);
    run.link(|_| {});
    run.passes(1);
    assert_eq!((run.verdicts(), outages(&run)), (vec![], 0));
}

#[test]
fn a_port_that_is_turned_on_and_never_comes_up_is_a_fault() {
    let mut run = working();
    run.link(turned_off);
    run.passes(1);
    run.link(down);
    run.passes(4 * 60 + 1);
    assert_eq!(run.only().reason, Reason::PortWentDown);
}

#[test]
fn a_queue_that_stalls_on_a_port_that_was_turned_off_drains_no_node() {
    let mut run = working();
    run.link(turned_off);
    run.sample(0, ring(25, 20));
    run.shows_credits();
    run.passes(STALL + 1);
    assert_eq!(run.only().reason, Reason::PortNotActive);
}

#[test]
fn each_outage_counts_once_however_short() {
    let mut run = working();
    for (passes, count) in [(0, 1), (3 * STALL, 2)] {
        run.link(down);
        run.passes(passes);
        run.link(|_| {});
        run.passes(1);
        assert_eq!(outages(&run), count);
    }
}

#[test]
fn a_dead_leg_is_a_fault_and_explains_no_stall() {
    let mut run = Run::new(&[rc()]);
    run.link(|link| link.dead_legs = vec!["eth1".into()]);
    run.passes(1);
    assert!(!run.detector.summary().covers(Scope::Node));
    run.stand(0, ring(15, 10));
    assert_eq!(run.finding(Verdict::PortDown).reason, Reason::BondLegDown);
    assert_eq!(run.finding(Verdict::NoCompletions).parent, None);
    run.link(|_| {});
    run.passes(1);
    assert_eq!(run.finding(Verdict::PortDown).outcome, Outcome::Recovered);
}

#[test]
fn a_site_can_say_how_many_ports_it_expects() {
    assert_eq!(
        scan(Some(1), |_| {}).detector.summary().decision(),
        Decision::Keep
    );
    for (expected, is_down, inactive) in [(2, false, vec![]), (1, true, vec!["mlx5_0/1"])] {
        let run = scan(Some(expected), |link| {
            if is_down {
                down(link);
            }
        });
        let finding = run.only();
        assert_eq!(
            (finding.verdict, finding.scope),
            (Verdict::TooFewPorts, Scope::Node)
        );
        assert_eq!(
            finding.evidence.get::<PortCount>().unwrap().ports.inactive,
            inactive
        );
    }
}
