//! PCIe Access Control Services (ACS) between GPUs and adapters.
//!
//! A GPU and an adapter below one switch can reach each other directly. A port of that switch with
//! ACS redirection on sends their traffic up to the IOMMU instead, which slows it or refuses it.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use qptrace_target::live::sysfs::{names, read_text};
use serde::Serialize;

use super::DEVICES;

const PCI_DEVICES: &str = "sys/bus/pci/devices";
/// NVIDIA and AMD. A server's other display controller is its BMC's.
const GPU_VENDORS: [&str; 2] = ["0x10de", "0x1002"];
/// Display controllers and accelerators.
const GPU_CLASSES: [&str; 2] = ["0x03", "0x12"];
const BRIDGE_CLASS: &str = "0x0604";
/// Some ConnectX and BlueField cards hold a switch, whose configuration their firmware serves.
const ADAPTER_VENDOR: &str = "0x15b3";

const FIRST_EXTENDED_CAPABILITY: u64 = 0x100;
const MAX_CAPABILITIES: usize = 64;
const ACS_CAPABILITY: u32 = 0x000d;
/// In the ACS control register: redirect requests between peers, and redirect their completions.
const REDIRECTS: u32 = 0x4 | 0x8;

#[derive(Serialize)]
pub struct GpuPath {
    pub device: String,
    /// The GPUs that share a switch with the adapter.
    pub gpus: Vec<String>,
    /// The bridges between them that redirect.
    pub redirecting: Vec<String>,
    /// The bridges between them whose setting could not be read.
    pub unread: Vec<String>,
}

pub fn gpus(root: &Path) -> Vec<String> {
    let devices = root.join(PCI_DEVICES);
    let mut addresses = names(&devices);
    addresses.retain(|address| {
        let device = devices.join(address);
        starts_with_any(&device, "vendor", &GPU_VENDORS)
            && starts_with_any(&device, "class", &GPU_CLASSES)
    });
    addresses
}

fn starts_with_any(device: &Path, attribute: &str, values: &[&str]) -> bool {
    let text = read_text(device.join(attribute)).unwrap_or_default();
    values.iter().any(|value| text.starts_with(value))
}

pub fn gpu_paths(root: &Path, gpus: &[String]) -> Vec<GpuPath> {
    let above_gpus: Vec<_> = gpus
        .iter()
        .map(|gpu| bridges_above(&root.join(PCI_DEVICES).join(gpu)))
        .collect();
    let mut paths = Vec::new();
    for device in names(root.join(DEVICES)) {
        let above_adapter = bridges_above(&root.join(DEVICES).join(&device).join("device"));
        let mut path = GpuPath {
            device,
            gpus: Vec::new(),
            redirecting: Vec::new(),
            unread: Vec::new(),
        };
        let mut between = BTreeSet::new();
        for (gpu, above_gpu) in gpus.iter().zip(&above_gpus) {
            // With no bridge in common, the traffic passes the root complex whatever ACS says.
            if !above_gpu.is_disjoint(&above_adapter) {
                path.gpus.push(gpu.clone());
                between.extend(above_gpu.symmetric_difference(&above_adapter));
            }
        }
        for bridge in between {
            let address = bridge.file_name().unwrap_or_default().to_string_lossy();
            match redirects(bridge) {
                Some(true) => path.redirecting.push(address.into_owned()),
                Some(false) => {}
                None => path.unread.push(address.into_owned()),
            }
        }
        if !path.gpus.is_empty() {
            paths.push(path);
        }
    }
    paths
}

/// In sysfs, a device's directory lies inside those of the bridges above it.
fn bridges_above(device: &Path) -> BTreeSet<PathBuf> {
    let place = device.canonicalize().unwrap_or_default();
    let bridges = place
        .ancestors()
        .skip(1)
        .filter(|parent| starts_with_any(parent, "class", &[BRIDGE_CLASS]));
    bridges.map(Path::to_owned).collect()
}

/// `None` if the bridge's setting cannot be read, or must not be.
fn redirects(bridge: &Path) -> Option<bool> {
    if starts_with_any(bridge, "vendor", &[ADAPTER_VENDOR]) {
        return None;
    }
    let config = File::open(bridge.join("config")).ok()?;
    let mut offset = FIRST_EXTENDED_CAPABILITY;
    for _ in 0..MAX_CAPABILITIES {
        let header = read_register(&config, offset)?;
        if header & 0xffff == ACS_CAPABILITY {
            let control = read_register(&config, offset + 4)? >> 16;
            return Some(control & REDIRECTS != 0);
        }
        offset = u64::from(header >> 20);
        if offset == 0 {
            return Some(false);
        }
    }
    None
}

/// A bridge that does not answer reads as all ones.
fn read_register(config: &File, offset: u64) -> Option<u32> {
    let mut bytes = [0; 4];
    config.read_exact_at(&mut bytes, offset).ok()?;
    let value = u32::from_le_bytes(bytes);
    (value != u32::MAX).then_some(value)
}
