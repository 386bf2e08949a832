//! What RHEL keeps of a visit.

use crate::harness::prelude::*;

scenarios! {
    fn it_notes_three_flags_once_and_no_taint(kernel) {
        let run = FRESH_BOOT.run(kernel, "
            start_mlx5; dmesg --clear
            cat /proc/sys/kernel/tainted >before
            for _ in 1 2; do qptrace watch --duration 100ms >/dev/null 2>&1; done
            cat /proc/sys/kernel/tainted >after
            cat /proc/sys/kernel/rh_flags >flags
        ");
        let (log, flags) = (run.text("kernel.log"), run.text("flags"));
        let logged: Vec<_> = log.lines().filter_map(|line| Some(line.split_once("] ")?.1)).collect();
        let expected = ["eBPF/test", "eBPF/event", "eBPF/rawtrace"];
        assert_eq!(logged, expected.map(|flag| format!("Adding Red Hat flag {flag}.")));
        assert!(expected.iter().all(|flag| flags.contains(flag)), "{flags}");
        assert_eq!(run.text("after"), run.text("before"));
    }
}
