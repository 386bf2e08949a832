use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr};

use proptest::prelude::*;
use serde::{Deserialize, Serialize};

use super::*;
use crate::trace::BootTime;

fn message(redactor: &mut Redactor, text: &str) -> String {
    let record = Record::KernelMessage {
        t: BootTime(0),
        level: 4,
        text: text.into(),
    };
    match redactor.record(record).unwrap() {
        Record::KernelMessage { text, .. } => text,
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_message_is_kept_only_as_its_fields() {
    let mut redactor = Redactor::default();
    for (line, expected) in [
        (
            "NETDEV WATCHDOG: ib0 (mlx5_core): transmit queue 3 timed out, says alice",
            "netdev-watchdog netdev=ib0 driver=mlx5_core queue_index=3",
        ),
        (
            "nfs: server filer not responding",
            "nfs-not-responding peer=host-1",
        ),
        (
            "Kernel panic - not syncing: no /home/alice",
            "kernel-panic reason=text-1",
        ),
        (
            " ib_drain_qp+0x71/0x80 [ib_core]",
            "frame function=ib_drain_qp module=ib_core",
        ),
        (
            "infiniband mlx5_0: error at filer",
            "(withheld) ibdev=mlx5_0",
        ),
        (
            "00000010: 00 00 00 40 00 00 1a 2b 00 00 00 01 02 03 04 05",
            "(withheld)",
        ),
    ] {
        assert_eq!(message(&mut redactor, line), expected);
    }
}

#[test]
fn every_spelling_of_an_address_gets_one_alias() {
    let mut names = Names::default();
    let spellings = [
        "192.0.2.7",
        "::ffff:192.0.2.7",
        "192.0.2.7:4420",
        "192.0.2.7@o2ib3",
        "lid 7",
    ];
    assert_eq!(
        spellings.map(|text| names.show(Treatment::Host, text)),
        ["addr-1", "addr-1", "addr-1", "addr-1@o2ib3", "lid 7"]
    );
    assert_eq!(names.show(Treatment::Unlisted, "::FFFF:c000:207"), "addr-1");
}

#[test]
fn a_field_that_nobody_listed_shows_no_text() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    enum Medium {
        Copper,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Later {
        medium: Medium,
        rack: Option<String>,
        neighbours: Vec<BTreeMap<String, String>>,
        device: String,
    }
    let later = |[rack, key, value, device]: [&str; 4]| Later {
        medium: Medium::Copper,
        rack: Some(rack.into()),
        neighbours: vec![[(key.into(), value.into())].into()],
        device: device.into(),
    };
    let secret = later(["north", "spine", "north", "enx020000aabb01"]);
    assert_eq!(
        records::redact(secret, &mut Names::default(), &mut OpenPlaces::default()).unwrap(),
        later(["text-1", "text-2", "text-1", "dev-1"])
    );
}

#[test]
fn a_sentence_loses_its_files_and_hosts_and_ends_at_any_other_path() {
    let mut redactor = Redactor::default();
    redactor.learn_host("gpu1.example.org");
    redactor.learn_file(Path::new("rack 4/t"));
    let mut text =
        "gpu1.example.org: rack 4/t is damaged; mlx5_0/1 lacks /srv/my site/x".to_owned();
    redactor.scrub_paths(&mut text);
    assert_eq!(text, "host-1: file-1 is damaged; mlx5_0/1 lacks (withheld)");
}

#[test]
fn a_command_line_keeps_only_its_flags_and_amounts() {
    let words =
        "/home/x/qptrace watch -o /site/t --stall-after 2s --on-finding=mail -- ssh -v other";
    let header = Header {
        host: "node1".into(),
        command_line: words.split(' ').map(Into::into).collect(),
        ..Header::default()
    };
    let header = Redactor::default().header(header).unwrap();
    assert_eq!(
        header.command_line.join(" "),
        "qptrace watch -o (withheld) --stall-after 2s (withheld) -- (withheld)"
    );
}

/// Each word of each known format in turn is replaced with a name, or has one put before it.
#[test]
fn a_name_survives_only_in_the_place_of_code() {
    let mut redactor = Redactor::default();
    let mut places = std::collections::BTreeSet::new();
    for line in include_str!("../../tests/explain/kinds.txt").lines() {
        let words: Vec<_> = line.split(' ').collect();
        for (at, end) in (0..=words.len()).flat_map(|at| [(at, at), (at, at + 1)]) {
            let after = words.get(end..).unwrap_or_default();
            let said = message(
                &mut redactor,
                &[&words[..at], &["zq7x"], after].concat().join(" "),
            );
            let fields = said.split(' ').filter(|field| field.contains("zq7x"));
            places.extend(fields.map(|field| field.split('=').next().unwrap().to_owned()));
        }
    }
    let code = [
        "block_device",
        "command",
        "function",
        "qp_state",
        "task",
        "tx_queue",
    ];
    places.retain(|place| !code.contains(&place.as_str()));
    assert!(places.is_empty(), "{places:?}");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn no_address_survives_in_a_sentence(before in "\\PC{0,20}", after in "\\PC{0,20}", v4: [u8; 4], v6 in (1u128 << 16)..) {
        for address in [Ipv4Addr::from(v4).to_string(), Ipv6Addr::from(v6).to_string()] {
            let said = Names::default().sentence(&format!("{before} {address} {after}"));
            prop_assert!(!said.contains(&address));
        }
    }
}
