//! Eight InfiniBand cards, of which one has a fault.

use super::{LOOK, assert_drains_nobody, port};
use crate::harness::prelude::*;

fn eight_cards(kernel: Kernel) -> Run {
    let script = r#"
        await_resting_firmware
        look healthy

        start_load device=mlx5_5 ud=1
        on_card 5 stall_qpn -1; load post 3
        on_card 2 port_up 0
        on_card 7 drop_irq 1; datagrams 198.18.7.255 3
        look three_faults
        mend_card; settle; await_link ib2

        on_card 5 xmit_wait_rate 3000000; on_card 5 no_credits 1; load post 3; nap 1.6
        counter mlx5_5/1 port_xmit_wait >saturated.count
        counter mlx5_4/1 port_xmit_wait >neighbour.count
        look saturated --device mlx5_5
        on_card 5 refuse_register 0x5008
        look refused --device mlx5_5
        on_card 5 refused_commands >refused.count
        on_card 4 refused_commands >neighbour_refused.count
    "#;
    // Eight drivers take longer to let go than a guest takes to boot.
    let setup = EIGHT_CARDS.then_reboot();
    setup.run(kernel, &format!("{LOOK}{script}"))
}

scenarios! {
    fn eight_healthy_cards_are_each_listed_with_their_own_lid(kernel) {
        let scan = eight_cards(kernel).report("healthy");
        scan.assert_healthy();
        for card in 0..8 {
            let device = format!("mlx5_{card}");
            assert_has!(port(&scan, &device, 1), {"state": "ACTIVE", "lid": 256 * card + 1});
            assert_has!(scan.queue(json!({"netdev": format!("ib{card}")})), {"device": device});
        }
    }

    fn three_faults_are_each_named_on_their_own_card(kernel) {
        let scan = eight_cards(kernel).report("three_faults");
        assert_has!(scan.finding(json!({"owner": "qpload"})), {"device": "mlx5_5", "verdict": "no-completions"});
        assert_has!(scan.finding(json!({"verdict": "port-down"})), {"device": "mlx5_2", "scope": "node"});
        assert_has!(scan.finding(json!({"verdict": "missed-interrupt"})), {"device": "mlx5_7", "scope": "node"});
        for card in [0, 1, 3, 4, 6] {
            let findings = scan.findings(json!({"device": format!("mlx5_{card}")}));
            assert!(findings.is_empty(), "{findings:#?}");
        }
    }

    fn a_wait_counter_that_has_run_to_its_end_drains_nobody(kernel) {
        let run = eight_cards(kernel);
        assert_eq!(run.number("saturated.count"), u64::from(u32::MAX));
        assert_eq!(run.number("neighbour.count"), 0);
        let scan = run.report("saturated");
        assert_has!(scan.finding(json!({"owner": "qpload"})), {"reason": "credits-saturated"});
        assert_drains_nobody(&scan);
    }

    fn a_counter_register_that_is_refused_drains_nobody(kernel) {
        let run = eight_cards(kernel);
        assert!(run.number("refused.count") > 0);
        assert_eq!(run.number("neighbour_refused.count"), 0);
        let scan = run.report("refused");
        assert_has!(scan.finding(json!({"owner": "qpload"})), {"verdict": "no-completions"});
        assert_drains_nobody(&scan);
    }
}
