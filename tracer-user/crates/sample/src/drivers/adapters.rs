//! Answers questions about adapters from the [`AdapterSpec`]s of all drivers, so that no caller
//! names a driver.

use std::collections::BTreeMap;

use qptrace_trace::Qpn;
use qptrace_trace::counters::Sign;

use super::DRIVERS;
use crate::rdma::{AdapterSpec, DumpedQp};

/// What belongs to no driver's folder.
const ANY_ADAPTER: AdapterSpec = AdapterSpec {
    // These cards are there for RDMA, and have the generic level.
    pci_drivers: &["efa", "erdma", "hfi1", "ib_qib", "vmw_pvrdma"],
    // Every InfiniBand port has these.
    counters: &[
        ("symbol_error", Sign::BadLink),
        ("link_error_recovery", Sign::BadLink),
        ("link_downed", Sign::BadLink),
        ("port_rcv_errors", Sign::BadLink),
        ("local_link_integrity_errors", Sign::BadLink),
    ],
    ..AdapterSpec::NONE
};

fn adapters() -> impl Iterator<Item = &'static AdapterSpec> {
    let of_drivers = DRIVERS.iter().map(|driver| &driver.adapter);
    [&ANY_ADAPTER].into_iter().chain(of_drivers)
}

/// Whether the cards of this PCI driver are there for RDMA.
pub fn is_rdma_pci_driver(name: &str) -> bool {
    adapters().any(|adapter| adapter.pci_drivers.contains(&name))
}

/// The counters to look for in a port's `counters` and `hw_counters`. A port has only some of them.
pub fn counters() -> impl Iterator<Item = (&'static str, Sign)> {
    adapters().flat_map(|adapter| adapter.counters).copied()
}

/// What a counter of a port, or of `ethtool -S`, shows. `None` if it is not worth recording.
pub fn sign_of(counter: &str) -> Option<Sign> {
    adapters().find_map(|adapter| adapter.sign_of(counter))
}

/// The `signs` of a port reading that holds these counters.
pub fn signs_of(counters: &BTreeMap<String, u64>) -> BTreeMap<String, Sign> {
    let with_sign = |name: &String| Some((name.clone(), sign_of(name)?));
    counters.keys().filter_map(with_sign).collect()
}

/// Reads the firmware's dump of a QP whose send ring has this many `blocks`, with the first driver
/// that knows its format.
pub fn read_qp_dump(dump: &[u8], qpn: Qpn, blocks: u32) -> Option<DumpedQp> {
    let mut readers = adapters().filter_map(|adapter| adapter.read_qp_dump);
    readers.find_map(|read| read(dump, qpn, blocks))
}

#[cfg(test)]
mod tests {
    use qptrace_trace::counters::COUNTERS_OF_OLDER_TRACES;

    use super::*;

    #[test]
    fn each_counter_of_older_traces_is_still_read_and_has_the_same_sign() {
        for old in COUNTERS_OF_OLDER_TRACES {
            assert!(counters().any(|new| new == *old), "{old:?}");
        }
        assert_eq!(sign_of("rx_prio3_pause"), Some(Sign::Pause));
        assert_eq!(sign_of("rx_prio3_pause_duration"), None);
    }

    /// A counter is looked up by its name alone, whichever driver the port has.
    #[test]
    fn no_two_drivers_give_one_name_different_signs() {
        for (name, sign) in counters() {
            assert_eq!(sign_of(name), Some(sign), "{name}");
        }
    }

    #[test]
    fn a_pci_driver_is_for_rdma_with_or_without_a_folder() {
        for name in ["mlx5_core", "mlx4_core", "ib_mthca", "cxgb4", "hfi1"] {
            assert!(is_rdma_pci_driver(name), "{name}");
        }
        assert!(!is_rdma_pci_driver("vfio-pci"));
    }
}
