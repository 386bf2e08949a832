//! The parts of sysfs that the kernel answers from memory, with no driver's help.

use std::fs;
use std::path::Path;

use crate::target::modules::read_text;
use crate::trace::UnboundCard;

pub const DEVICES: &str = "/sys/class/infiniband";
const PCI_DEVICES: &str = "/sys/bus/pci/devices";

const MELLANOX: &str = "15b3";
const NETWORK_CLASS: &str = "02";
/// InfiniBand has a class among the network controllers and one among the buses; then Omni-Path.
const RDMA_CLASSES: [&str; 3] = ["0207", "0c06", "0208"];

fn names(directory: &str) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

pub fn rdma_devices() -> Vec<String> {
    names(DEVICES)
}

pub fn bus_address(device: &str) -> Option<String> {
    let parent = fs::read_link(Path::new(DEVICES).join(device).join("device")).ok()?;
    Some(parent.file_name()?.to_str()?.to_owned())
}

/// Virtual functions are left out: those often wait for a guest with no driver.
pub fn unbound_cards() -> Vec<UnboundCard> {
    let card = |pci_address: String| {
        let directory = Path::new(PCI_DEVICES).join(&pci_address);
        if ["driver", "physfn"]
            .iter()
            .any(|link| directory.join(link).is_symlink())
        {
            return None;
        }
        let hex = |name| {
            Some(
                read_text(directory.join(name))?
                    .strip_prefix("0x")?
                    .to_owned(),
            )
        };
        let (class, vendor, device) = (hex("class")?, hex("vendor")?, hex("device")?);
        let is_rdma = RDMA_CLASSES.iter().any(|rdma| class.starts_with(rdma))
            || (vendor == MELLANOX && class.starts_with(NETWORK_CLASS));
        is_rdma.then(|| UnboundCard {
            pci_address,
            pci_id: format!("{vendor}:{device}"),
        })
    };
    names(PCI_DEVICES).into_iter().filter_map(card).collect()
}
