//! Buffers that are not there, what the counters point to, and how long a queue has waited.

use super::*;

impl Run {
    /// The helper's answer, in which the counters `growing` grow and the rest stand.
    fn read_port(&mut self, growing: &[&str]) {
        self.read_port_that_has_sent(5, growing);
    }

    pub(super) fn read_port_that_has_sent(&mut self, sent: u64, growing: &[&str]) {
        for _ in 0..2 {
            // A timeout is shorter than the pause after an RNR NAK.
            let count = |name: &&str| match growing.contains(name) {
                true if name.contains("timeout") => self.t.0 / 67_000_000,
                true => self.t.0 / 655_000_000,
                false => 7,
            };
            let counters = counters::COUNTERS_OF_OLDER_TRACES
                .iter()
                .map(|(name, _)| ((*name).to_owned(), count(name)));
            self.push(Record::Port(Box::new(PortReading {
                t: self.t,
                device: "mlx5_0".into(),
                port: 1,
                port_xmit_wait: Some(0),
                port_xmit_data: Some(sent),
                counters: counters.collect(),
                ..PortReading::default()
            })));
            self.passes(3);
        }
    }

    pub(super) fn receives(&mut self, id: u64, empty: Option<ReceiveRing>) {
        let (t, id) = (self.t, QueueId(id));
        self.push(Record::Receives { t, id, empty });
    }

    fn oldest(&mut self, opcode: Opcode) {
        let request = Box::new(Request::new(opcode, Some(64), true, false));
        let (t, id) = (self.t, QueueId(0));
        self.push(Record::Request { t, id, request });
    }
}

fn stalled_while(opcode: Opcode, growing: &[&str]) -> Run {
    let mut run = Run::new(&[rc()]);
    run.stand(0, ring(15, 10));
    run.oldest(opcode);
    run.read_port(growing);
    run
}

#[test]
fn a_send_that_meets_only_rnr_naks_is_the_peers() {
    let run = stalled_while(Opcode::Send, &["rnr_nak_retry_err"]);
    assert_eq!(
        (run.only().verdict, run.only().scope),
        (Verdict::PeerNotReady, Scope::Peer)
    );
    let grew = &run.only().evidence.counters().unwrap().grew;
    assert_eq!(Vec::from_iter(grew.keys()), ["rnr_nak_retry_err"]);
    assert_eq!(run.detector.summary().decision(), Decision::Keep);
}

#[test]
fn a_timeout_for_each_rnr_nak_is_part_of_the_refusal() {
    let run = stalled_while(Opcode::Send, &["rcvd_rnr_err", "completer_retry_err"]);
    assert_eq!(run.only().verdict, Verdict::PeerNotReady);
}

#[test]
fn rnr_naks_do_not_explain_a_write_nor_a_port_that_also_times_out() {
    let both = ["rnr_nak_retry_err", "local_ack_timeout_err"];
    for run in [
        stalled_while(Opcode::RdmaWrite, &both[..1]),
        stalled_while(Opcode::Send, &both),
    ] {
        assert_eq!(
            (run.only().verdict, run.only().scope),
            (Verdict::NoCompletions, Scope::Unknown)
        );
    }
}

#[test]
fn the_counters_choose_between_peer_path_link_and_adapter_and_drain_nobody() {
    let party = |run: &Run| run.only().evidence.counters()?.point_to;
    for (growing, expected) in [
        (&["local_ack_timeout_err"][..], Some(Party::PeerOrPath)),
        (
            &["local_ack_timeout_err", "packet_seq_err"],
            Some(Party::Path),
        ),
        (&["rx_pause_ctrl_phy"], Some(Party::Path)),
        (&["rp_cnp_handled"], None),
        (
            &["rp_cnp_handled", "rx_pause_ctrl_phy", "roce_adp_retrans_to"],
            Some(Party::PeerOrPath),
        ),
        (
            &["local_ack_timeout_err", "symbol_error"],
            Some(Party::Link),
        ),
        (&[], None),
    ] {
        let run = stalled_while(Opcode::Send, growing);
        assert_eq!(
            (party(&run), run.drains_the_node()),
            (expected, false),
            "{growing:?}"
        );
    }
    let mut run = stalled_while(Opcode::Send, &[]);
    run.passes(120);
    run.read_port(&[]);
    assert_eq!(
        (party(&run), run.drains_the_node()),
        (Some(Party::Adapter), false)
    );
}

#[test]
fn an_empty_ring_is_starved_only_while_senders_are_refused() {
    let mut run = Run::new(&[users(rc()), rc()]);
    run.receives(0, Some(ReceiveRing::Own));
    run.passes(STALL);
    assert_eq!(run.detector.ports_with_empty_rings().len(), 0);
    run.passes(1);
    assert_eq!(run.detector.ports_with_empty_rings().len(), 1);
    assert_eq!(run.detector.ports_of_stalls().len(), 0);
    run.read_port(&[]);
    assert_eq!(run.verdicts(), []);
    run.read_port(&["out_of_buffer"]);
    let finding = run.only();
    assert_eq!(
        (finding.verdict, finding.scope),
        (Verdict::ReceiveStarved, Scope::Job)
    );
    assert_eq!(finding.queue(), Some(QueueId(0)));
    run.receives(0, None);
    run.passes(1);
    assert_eq!(run.only().outcome, Outcome::Recovered);
}

#[test]
fn refusals_accuse_no_queue_that_has_buffers_and_no_single_one_of_several_that_have_none() {
    let mut run = Run::new(&[rc(), rc()]);
    run.passes(STALL);
    run.read_port(&["out_of_buffer"]);
    assert_eq!(run.verdicts(), []);
    (0..2).for_each(|id| run.receives(id, Some(ReceiveRing::Shared)));
    run.passes(STALL);
    run.read_port(&["out_of_buffer"]);
    assert_eq!(
        (run.only().queue(), run.only().scope),
        (None, Scope::Unknown)
    );
    assert_eq!(
        run.only()
            .evidence
            .get::<Starvation>()
            .unwrap()
            .without_receives
            .lqpns,
        [Qpn(100), Qpn(101)]
    );
}

#[test]
fn an_overrun_explains_the_stall_that_it_causes() {
    let mut run = Run::new(&[users(rc())]);
    for event in ["CQ_ERR", "CQ_OVERRUN"] {
        run.event(Event::QueueAsync {
            queue: QueueId(0),
            event: event.parse().unwrap(),
            fatal: true,
        });
    }
    run.stand(0, of_process(ring(15, 10)));
    let (overrun, stall) = (
        run.finding(Verdict::CqOverrun),
        run.finding(Verdict::NoCompletions),
    );
    assert_eq!(
        (overrun.scope, stall.parent, stall.scope),
        (Scope::Job, Some(overrun.id), Scope::Job)
    );
}

#[test]
fn the_longest_wait_outlasts_its_end_and_is_no_finding() {
    let mut run = Run::new(&[rc()]);
    let longest = |run: &Run| {
        run.detector
            .queue(QueueId(0))
            .unwrap()
            .longest_wait(run.detector.now())
    };
    assert_eq!(longest(&run), Some(Duration::ZERO));
    for (tail, passes) in [(10, 5), (12, 2)] {
        run.sample(0, ring(15, tail));
        run.passes(passes);
    }
    run.stand(0, ring(15, 15));
    assert_eq!(
        (longest(&run), run.verdicts()),
        (Some(Duration::from_secs(1)), vec![])
    );
}

#[test]
fn a_date_sets_back_only_a_stall_that_was_there_at_the_first_look() {
    let date = |run: &mut Run| {
        let (t, id, since) = (run.t, QueueId(0), BootTime(run.t.0 - 300_000_000_000));
        run.push(Record::Outstanding {
            t,
            id,
            since,
            by: Dating::Watch,
            is_lower_bound: false,
        });
        run.passes(STALL + 1);
    };
    let mut late = Run::unsampled(Settings::default(), &[rc()]);
    late.sleep(1000);
    late.sample(0, ring(15, 10));
    date(&mut late);
    let finding = late.only();
    assert_eq!(late.announced.len(), 1);
    assert_eq!(
        (finding.stalled_ms, finding.severity),
        (Some(302_000), Severity::Error)
    );
    assert_eq!(finding.evidence.dated_by(), Some(Dating::Watch));

    let mut watched = Run::new(&[rc()]);
    watched.passes(2000);
    watched.sample(0, ring(15, 10));
    date(&mut watched);
    assert_eq!(watched.only().stalled_ms, Some(2000));
}

#[test]
fn a_flap_is_shown_beside_the_stall_that_follows_it() {
    let mut run = Run::new(&[rc()]);
    run.link(|link| link.state = "DOWN".into());
    run.passes(4);
    run.link(|_| {});
    run.passes(56);
    run.stand(0, ring(15, 10));
    let flap = run.only().evidence.link().unwrap().flap;
    assert_eq!(
        flap,
        Some(Flap {
            lasted_ms: 1000,
            ended_before_ms: 14_000
        })
    );
}
