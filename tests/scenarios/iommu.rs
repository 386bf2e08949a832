//! Behind an IOMMU, the addresses that the card is given are not those of the rings in RAM.

use crate::harness::job::JOB;
use crate::harness::prelude::*;

scenarios! {
    fn the_rings_of_the_kernel_and_of_a_process_are_read(kernel) {
        let body = r#"
            start_mlx5
            cp /sys/bus/pci/devices/0000:00:03.0/iommu_group/type domain
            start_load
            start_job
            load post 3
            settle
            tell_job run 3
            record healthy qptrace scan --json --stall-after 200ms
            card stall_qpn "$(load qpn),${job_qpns[0]}"
            load post 5
            tell_job post 2
            scan --stall-after 200ms
            card dma_faults >dma_faults
        "#;
        let run = IOMMU_BOOT.run(kernel, &format!("{}\n{body}", *JOB));
        assert!(run.text("domain").starts_with("DMA"), "the IOMMU translates");
        assert_eq!(run.number("dma_faults"), 0);
        run.report("healthy").assert_healthy();

        let scan = run.report("scan");
        for (lqpn, outstanding) in [(run.load_qpn(0), 5), (json!(run.number("job0.qpn")), 2)] {
            assert_has!(scan.finding(json!({"lqpn": lqpn})), {
                "verdict": "no-completions", "evidence": {"signaled_outstanding": outstanding},
            });
        }
    }
}
