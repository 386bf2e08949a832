//! What a scan makes of the service's findings.

use super::*;

fn lost_interrupt() -> Sample {
    Sample {
        send_cq: waiting(true, true),
        ..ring(13, 10)
    }
}

fn recall(service: &Run, scan: &mut Run) {
    for finding in service.detector.findings() {
        let recalled = finding.to_recall(service.t).unwrap();
        scan.push(Record::Recalled(Box::new(recalled)));
    }
    scan.passes(1);
}

#[test]
fn a_fault_that_is_over_keeps_its_blame_and_its_end() {
    let mut service = Run::new(&[rc()]);
    service.stand(0, lost_interrupt());
    service.stand(0, ring(13, 13));
    let mut scan = Run::new(&[rc()]);
    recall(&service, &mut scan);
    let told = |finding: &Finding| {
        let lqpn = finding.info().unwrap().lqpn;
        (
            finding.reason,
            finding.scope,
            finding.ended,
            finding.stalled_ms,
            lqpn,
        )
    };
    assert_eq!(told(scan.only()), told(service.only()));
    assert!(scan.drains_the_node());
}

#[test]
fn a_fault_that_goes_on_is_told_once_whether_or_not_the_scan_sees_it() {
    let mut service = Run::new(&[rc()]);
    service.stand(0, lost_interrupt());
    for (sample, source) in [
        (lost_interrupt(), Witness::ThisRun),
        (ring(13, 13), Witness::Watch),
    ] {
        let mut scan = Run::new(&[rc()]);
        scan.stand(0, sample);
        recall(&service, &mut scan);
        assert_eq!(scan.only().seen_by, source);
    }
}

#[test]
fn a_finding_in_unknown_words_is_not_passed_over() {
    let mut scan = Run::new(&[rc()]);
    scan.push(Record::Recalled(Box::default()));
    scan.passes(1);
    assert!(!scan.detector.summary().covers(Scope::Node));
}
