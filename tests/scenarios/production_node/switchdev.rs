//! An eswitch in switchdev mode, whose RDMA device has a port for each vport. The uplink is the last.

use super::{LOOK, assert_drains_nobody};
use crate::harness::prelude::*;

/// eth0 is the uplink, and eth4 the representor of its VF.
fn switched(kernel: Kernel) -> Run {
    let script = r#"
        switchdev eth0; add_vfs eth0 1; await_link eth0
        link_up eth4 198.18.9.1
        broadcast 3
        look healthy
        look discovered --no-btf

        on_card 0.0 no_credits 1; broadcast 3
        while nap 0.05; do datagrams 198.18.9.255 8; done &
        look paused
    "#;
    ROCE.then_replug().run(kernel, &format!("{LOOK}{script}"))
}

scenarios! {
    fn a_healthy_eswitch_is_healthy(kernel) {
        let run = switched(kernel);
        run.report("discovered").assert_no_finding();
        let scan = run.report("healthy");
        scan.assert_healthy();
        assert_has!(scan.queue(json!({"netdev": "eth0", "txq": 0})), {"port": 3});
    }

    fn a_paused_uplink_drains_nobody_while_a_representor_sends(kernel) {
        let scan = switched(kernel).report("paused");
        assert_has!(scan.finding(json!({"netdev": "eth0"})), {"reason": "may-be-paused"});
        assert_drains_nobody(&scan);
    }
}
