//! A queue that stalls and recovers again and again.

use super::*;

fn flap(run: &mut Run, times: u32) {
    for time in 0..times {
        run.stand(0, ring(11 + time, 10 + time));
        run.sample(0, ring(11 + time, 11 + time));
        run.passes(1);
    }
}

#[test]
fn it_is_one_finding_with_a_count() {
    let mut run = Run::new(&[rc()]);
    let first_onset = run.t;
    flap(&mut run, 30);
    let finding = run.only();
    assert_eq!(
        (finding.count, finding.since, finding.stalled_ms),
        (30, first_onset, Some(2250))
    );
    let repeats = finding.repeats.unwrap();
    assert_eq!(
        (repeats.earlier_total_ms, repeats.is_worse),
        (29 * 2250, false)
    );
}

#[test]
fn a_time_that_lasts_much_longer_is_news() {
    let mut run = Run::new(&[rc()]);
    flap(&mut run, 3);
    run.stand(0, ring(14, 13));
    let is_worse = |run: &Run| run.announced.last().unwrap().repeats.unwrap().is_worse;
    assert!(!is_worse(&run));
    run.passes(2 * STALL);
    assert!(is_worse(&run));
}

#[test]
fn a_stall_long_after_the_last_is_a_new_finding() {
    let mut run = Run::new(&[rc()]);
    flap(&mut run, 1);
    run.passes(61_000 / INTERVAL_MS);
    run.stand(0, ring(12, 11));
    assert_eq!(run.verdicts(), [Verdict::NoCompletions; 2]);
}
