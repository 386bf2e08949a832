//! Which PCI functions are RDMA cards.

use crate::target::PciFunction;
use crate::target::layout::{FieldSet, offsets};
use crate::trace::UnboundCard;

offsets! {
    pub struct PciFields in "vmlinux" {
        pub driver_name: "pci_driver.name",
        pub device_name: "pci_dev.dev.kobj.name",
    }
}

pub const FIELDS: &[FieldSet] = &[PciFields::FIELDS];

/// The PCI drivers whose cards are there for RDMA.
pub const RDMA_PCI_DRIVERS: [&str; 9] = [
    "cxgb4",
    "efa",
    "erdma",
    "hfi1",
    "ib_mthca",
    "ib_qib",
    "mlx4_core",
    "mlx5_core",
    "vmw_pvrdma",
];

const MELLANOX: u32 = 0x15b3;
const NETWORK_CLASS: u32 = 0x02;
/// InfiniBand has a class among the network controllers and one among the buses; then Omni-Path.
const RDMA_CLASSES: [u32; 3] = [0x0207, 0x0c06, 0x0208];

/// Virtual functions are left out: those often wait for a guest with no driver.
pub fn unbound_card(function: PciFunction) -> Option<UnboundCard> {
    let is_rdma = RDMA_CLASSES.contains(&(function.class >> 8))
        || (function.vendor, function.class >> 16) == (MELLANOX, NETWORK_CLASS);
    (is_rdma && function.driver.is_none() && !function.is_virtual).then(|| UnboundCard {
        pci_id: format!("{:04x}:{:04x}", function.vendor, function.device),
        pci_address: function.address,
    })
}
