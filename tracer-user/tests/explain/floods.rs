//! Counting a flood's lines without parsing them gives what parsing would.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use crate::explain;

/// `#` is a long number that changes, and `~` a digit that may change the meaning.
const LINES: [&str; 9] = [
    "kernel: ib~: transmit timeout: latency # msecs",
    "kernel: nvme nvme~: RECV for CQE 0x000# failed with status some error (1~)",
    "kernel: mlx5_core 0000:4b:00.~: wait_func:1180:(pid #): QUERY_QP(0x50b) timeout. Will cause a leak",
    "kernel: mlx5_core 0000:4b:00.0: CQ error on CQN 0x#, syndrome 0x~",
    "kernel: blk_update_request: I/O error, dev sdq, sector #",
    "kernel: last message repeated ~ times",
    "kernel: ib0: the flux failed # times",
    "kernel: audit: serial=#",
    "job[#]: n~:#:# [~] net_ib.cc:1 NCCL WARN NET/IB : Got completion from peer 192.0.2.~<#> with error 12, opcode #, len 0, vendor err 129",
];

proptest! {
    #![proptest_config(ProptestConfig { cases: 4, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    /// A line in a JSON entry is always parsed.
    #[test]
    fn a_flood_is_counted_exactly(lines in prop::collection::vec((0..LINES.len(), 10_000..99_999_u32, 0..3_u32, 0..1500_u32), 4000)) {
        let (mut plain, mut entries, mut now) = (String::new(), String::new(), 86_000);
        for (line, serial, digit, pause) in lines {
            now += if pause == 0 { 2000 } else { pause % 2 };
            let text = LINES[line].replace('#', &serial.to_string()).replace('~', &digit.to_string());
            let (day, hour, minute) = (9 + now / 86_400, now / 3600 % 24, now / 60 % 60);
            let line = format!("Mar {day:2} {hour:02}:{minute:02}:{:02} n{} {text}", now % 60, serial % 2);
            entries += &format!("{}\n", json!({"log": line}));
            plain += &(line + "\n");
        }
        let (counted, parsed) = (explain(plain), explain(entries));
        for (counted, parsed) in crate::events(&counted).iter().zip(crate::events(&parsed)) {
            prop_assert_eq!(counted, parsed);
        }
        prop_assert!(counted == parsed);
    }
}
