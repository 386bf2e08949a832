//! Tells apart the nodes that share a host name, such as `localhost`. One node's runs stay together
//! across reboots, steps of its clock and the change of a card.

use std::collections::BTreeMap;

use jiff::Timestamp;
use qptrace_trace::Link;
use rustc_hash::FxHashMap;

/// The runs of one boot agree on its wall time within this, unless the clock was set in between.
const SAME_BOOT_NS: u64 = 5_000_000;
/// Among more namesakes than this, only a port's GUID ties a run to one of them.
const MOST_CANDIDATES: usize = 64;

/// What one run shows of the node that it ran on.
pub struct Sighting {
    /// The wall time of the boot, by the clock at the run's start and at its end.
    pub booted_ns: [i64; 2],
    pub first_pass: Timestamp,
    pub last_pass: Timestamp,
    ports: BTreeMap<(String, u32), Port>,
}

#[derive(Default)]
struct Port {
    guid: Option<String>,
    lid: Option<u16>,
}

#[derive(PartialEq)]
enum Kinship {
    SameNode,
    Unknown,
    OtherNode,
}

impl Sighting {
    pub fn new(booted_ns: [i64; 2], span: (Timestamp, Timestamp), links: Vec<Link>) -> Self {
        let mut ports = BTreeMap::<_, Port>::new();
        for link in links {
            let port = ports.entry((link.device, link.port)).or_default();
            // A virtual function that was given no GUID has zeroes, as has a port with no LID.
            let is_zero = |guid: &str| guid.chars().all(|digit| matches!(digit, '0' | 'x'));
            if let Some(guid) = link.guid
                && !is_zero(&guid)
            {
                port.guid = Some(guid);
            }
            port.lid = link.lid.filter(|lid| *lid != 0).or(port.lid);
        }
        let (first_pass, last_pass) = span;
        Self {
            booted_ns,
            first_pass,
            last_pass,
            ports,
        }
    }

    fn guids(&self) -> impl Iterator<Item = &str> {
        self.ports.values().filter_map(|port| port.guid.as_deref())
    }

    fn has_other_port_than(&self, other: &Self) -> bool {
        fn differ<T: PartialEq>(one: &Option<T>, other: &Option<T>) -> bool {
            one.is_some() && other.is_some() && one != other
        }
        self.ports.iter().any(|(name, port)| {
            let theirs = other.ports.get(name);
            theirs.is_some_and(|theirs| {
                differ(&port.guid, &theirs.guid) || differ(&port.lid, &theirs.lid)
            })
        })
    }

    /// Whether this run is of the same node as one that began no later.
    fn kinship(&self, earlier: &Self) -> Kinship {
        if self
            .guids()
            .any(|guid| earlier.guids().any(|other| other == guid))
        {
            return Kinship::SameNode;
        }
        let ran_together = self.first_pass <= earlier.last_pass;
        let has_other_port = self.has_other_port_than(earlier);
        let booted_together = self.booted_ns.iter().any(|booted| {
            earlier
                .booted_ns
                .iter()
                .any(|other| other.abs_diff(*booted) <= SAME_BOOT_NS)
        });
        // A node that was up since before the earlier run ended has not rebooted after it.
        let may_have_rebooted = i128::from(self.booted_ns[1]) >= earlier.last_pass.as_nanosecond();
        if has_other_port && (ran_together || !(booted_together || may_have_rebooted)) {
            Kinship::OtherNode
        } else if booted_together {
            Kinship::SameNode
        } else if ran_together {
            Kinship::OtherNode
        } else {
            Kinship::Unknown
        }
    }
}

/// The number of each run's node, from 0 and in the order of the nodes' first runs.
pub fn node_numbers(runs: &[Sighting]) -> Vec<usize> {
    let mut order: Vec<_> = (0..runs.len()).collect();
    order.sort_by_key(|run| runs[*run].first_pass);
    let mut numbers = vec![0; runs.len()];
    // For each node, this has the run that ends last.
    let mut nodes: Vec<&Sighting> = Vec::new();
    let mut by_guid = FxHashMap::default();
    for place in order {
        let run = &runs[place];
        let only_node = |kinship: Kinship| {
            let candidates = (0..nodes.len()).rev().take(MOST_CANDIDATES);
            super::only(candidates.filter(|node| run.kinship(nodes[*node]) == kinship))
        };
        let known = run
            .guids()
            .find_map(|guid| by_guid.get(guid).copied())
            .or_else(|| only_node(Kinship::SameNode))
            .or_else(|| only_node(Kinship::Unknown));
        let node = known.unwrap_or(nodes.len());
        match nodes.get_mut(node) {
            Some(latest) if latest.last_pass <= run.last_pass => *latest = run,
            Some(_) => {}
            None => nodes.push(run),
        }
        by_guid.extend(run.guids().map(|guid| (guid, node)));
        numbers[place] = node;
    }
    numbers
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Times are in seconds. The port has a GUID and a LID, or neither, by `card`.
    fn run(booted: i64, first: i64, last: i64, card: Option<u16>) -> Sighting {
        let link = Link {
            device: "mlx5_0".into(),
            port: 1,
            guid: card.map(|card| format!("{card:#018x}")),
            lid: card,
            ..Link::default()
        };
        let time = |second| Timestamp::from_second(second).unwrap();
        let booted_ns = [booted * 1_000_000_000; 2];
        Sighting::new(booted_ns, (time(first), time(last)), vec![link])
    }

    #[test]
    fn one_node_stays_one() {
        for (what, second) in [
            ("a reboot", run(300, 310, 400, Some(1))),
            ("a reboot with a dead card", run(300, 310, 400, None)),
            ("a new card", run(300, 310, 400, Some(2))),
            ("a scan beside the service", run(0, 150, 152, None)),
            ("a step of the clock", run(50, 300, 400, None)),
            ("a clock that was set back", run(20, 120, 130, Some(1))),
            ("another virtual function", run(0, 300, 400, Some(2))),
        ] {
            let runs = [run(0, 100, 200, Some(1)), second];
            assert_eq!(node_numbers(&runs), [0, 0], "{what}");
        }
    }

    #[test]
    fn two_nodes_are_two() {
        for (what, second) in [
            ("both run, from two boots", run(7, 150, 152, None)),
            ("both run, powered on together", run(0, 150, 152, Some(2))),
            ("scanned in turn", run(7, 300, 302, Some(2))),
        ] {
            let runs = [run(0, 100, 200, Some(1)), second];
            assert_eq!(node_numbers(&runs), [0, 1], "{what}");
        }
    }

    #[test]
    fn namesakes_that_reboot_are_known_again_by_their_ports() {
        let runs = [
            run(0, 100, 200, Some(1)),
            run(1, 101, 200, Some(2)),
            run(300, 310, 400, Some(2)),
            run(301, 311, 400, Some(1)),
        ];
        assert_eq!(node_numbers(&runs), [0, 1, 1, 0]);
    }
}
