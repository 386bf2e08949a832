//! Which device a message is about, and whether that is an RDMA device.

use super::{Fact, Facts};

/// Drivers whose every card is an RDMA adapter. `ice`, `i40e` and `bnxt_en` are not among them.
#[rustfmt::skip]
pub const RDMA_DRIVERS: [&str; 25] = [
    "mlx5_core", "mlx5_ib", "mlx4_core", "mlx4_en", "mlx4_ib", "ib_mthca", "ib_ipoib", "hfi1", "ib_qib", "ib_ipath",
    "cxgb4", "iw_cxgb4", "iw_cxgb3", "bnxt_re", "irdma", "i40iw", "qedr", "ocrdma", "efa", "erdma", "vmw_pvrdma", "mana_ib",
    "mana", "hns_roce", "hns_roce_hw_v2",
];
/// The kernel names an RDMA device by one of these and a number.
#[rustfmt::skip]
const IBDEV_STEMS: [&str; 18] = [
    "mlx5_bond_", "mlx5_", "mlx4_", "mthca", "hfi1_", "qib", "bnxt_re", "cxgb4_", "irdma", "i40iw", "qedr", "hns_",
    "erdma_", "efa_", "mana_", "ionic_", "rxe", "siw",
];

pub fn is_rdma_driver(name: &str) -> bool {
    // On the auxiliary bus, a driver is its module and a suffix.
    RDMA_DRIVERS.contains(&name.split('.').next().unwrap_or(name))
}

/// Whether this is an IPoIB interface's name, such as `ib0`, `ib0.8001`, `ibp59s0`, `ibs1f0`, `mlx5_ib0` and `hfi1_ib0`.
pub fn is_ipoib_name(name: &str) -> bool {
    let name = name.rsplit('_').next().unwrap_or(name);
    name.strip_prefix("ib").is_some_and(|rest| {
        rest.trim_start_matches(['p', 's', 'o', 'P', 'd'])
            .starts_with(|c: char| c.is_ascii_digit())
    })
}

fn is_ibdev(name: &str) -> bool {
    let is_number = |rest: &str| !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_digit());
    // rdma-core renames a device after its slot: `rocep75s0`, `rdmap16s27`, `iwp3s0f1`.
    let is_slot = |rest: &str| {
        matches!(
            rest.as_bytes(),
            [b'p' | b'P' | b's' | b'o', b'0'..=b'9', ..]
        )
    };
    let is_named_after_slot = ["roce", "rdma", "iw", "opa"]
        .iter()
        .any(|stem| name.strip_prefix(stem).is_some_and(is_slot));
    is_named_after_slot
        || IBDEV_STEMS
            .iter()
            .any(|stem| name.strip_prefix(stem).is_some_and(is_number))
}

pub fn names_rdma_device(facts: &Facts) -> bool {
    facts.has(Fact::Ibdev)
        || facts.texts(Fact::Driver).any(is_rdma_driver)
        || facts.texts(Fact::Netdev).any(is_ipoib_name)
}

pub fn names_device(facts: &Facts) -> bool {
    facts.has_any(&[
        Fact::Pci,
        Fact::PortPci,
        Fact::Ibdev,
        Fact::Netdev,
        Fact::Controller,
        Fact::ScsiHost,
        Fact::Driver,
    ])
}

/// Whether a word could be the name of a driver or a device.
fn is_name(word: &str) -> bool {
    (1..=40).contains(&word.len())
        && !word.starts_with(['-', '.'])
        && word
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// The PCI address that `word` starts with.
pub fn pci_address(word: &str) -> Option<&str> {
    const BUS_SLOT_FUNCTION: usize = ":00:00.0".len();
    let domain = word.bytes().take_while(u8::is_ascii_hexdigit).count();
    let [b':', bus0, bus1, b':', slot0, slot1, b'.', b'0'..=b'7', ..] = word.as_bytes()[domain..]
    else {
        return None;
    };
    let is_address =
        (4..=5).contains(&domain) && [bus0, bus1, slot0, slot1].iter().all(u8::is_ascii_hexdigit);
    is_address.then(|| &word[..domain + BUS_SLOT_FUNCTION])
}

/// Reads the prefix that `dev_printk` and its kin put before a message.
pub fn from_prefix(prefix: &str) -> Facts {
    const MAX_WORDS: usize = 24;
    let mut facts = Facts::default();
    let mut previous = "";
    for word in prefix.split([' ', ',', ';', '"', '|', '=']).take(MAX_WORDS) {
        if let Some(address) = pci_address(word) {
            add_address(&mut facts, previous, address);
        } else if let Some(label) = label_in(word) {
            add_label(&mut facts, previous, label);
        }
        previous = word;
    }
    facts
}

/// The name before a word's colon.
fn label_in(word: &str) -> Option<&str> {
    let (label, rest) = word.split_once(':')?;
    // MLNX_OFED 3 and 4 put the level first: "mlx5_warn:mlx5_0:".
    let label = if label == "mlx5_warn" {
        rest.split(':').next()?
    } else {
        label
    };
    // mlx5_ib adds a port or a function: "mlx5_0/1:".
    let label = label.split('/').next()?;
    is_name(label).then_some(label)
}

fn add_address(facts: &mut Facts, previous: &str, address: &str) {
    if previous == "pcieport" {
        facts.add(Fact::PortPci, address);
    } else if !facts.has(Fact::Pci) {
        if is_name(previous) {
            facts.add(Fact::Driver, previous);
        }
        facts.add(Fact::Pci, address);
    }
}

/// The `previous` word often shows what a label is the name of.
fn add_label(facts: &mut Facts, previous: &str, label: &str) {
    if previous == "nvme" && label.starts_with("nvme") {
        facts.add(Fact::Controller, label);
    } else if previous == "scsi" && label.starts_with("host") {
        facts.add(Fact::ScsiHost, label);
    } else if previous == "infiniband" || is_ibdev(label) {
        facts.add(Fact::Ibdev, label);
    } else if pci_address(previous) == Some(previous) || is_ipoib_name(label) {
        facts.add(Fact::Netdev, label);
    } else if !facts.has(Fact::Driver)
        && let Some(driver) = [previous, label]
            .into_iter()
            .find(|word| is_rdma_driver(word))
    {
        facts.add(Fact::Driver, driver);
    }
}
