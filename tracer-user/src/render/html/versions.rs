//! Shows what a maintainer asks first: which kernel, drivers, firmware and links the node had.

use maud::{Markup, html};
use qptrace_detect::{PortSummary, Summary};
use qptrace_trace::{Adapter, Header, Module};

use super::{or_dash, table};
use crate::render::names;

/// The letter of each bit of the kernel's taint, as an oops prints it.
const TAINT_LETTERS: &str = "PFSRMBUDAWCIOELKXTNJ";

const DRIVER_COLUMNS: [&str; 6] = [
    "Device",
    "Driver",
    "Its origin",
    "Firmware",
    "Board",
    "IPoIB mode",
];
const BUS_COLUMNS: [&str; 4] = ["Device", "PCI address", "PCI link", "IOMMU"];
const PORT_COLUMNS: [&str; 6] = ["Port", "Link layer", "State", "Outages", "LID", "GUID"];
const MODULE_COLUMNS: [&str; 4] = ["Module", "Origin", "Layout from", "Build ID"];

pub fn tables(summary: &Summary) -> Markup {
    let header = summary.header;
    let adapters = || summary.adapters.iter().copied();
    html! {
        (table(&[], node_rows(header)))
        (table(&DRIVER_COLUMNS, adapters().map(|adapter| driver_row(header, adapter))))
        (table(&BUS_COLUMNS, adapters().map(bus_row)))
        @if !summary.links.is_empty() { (table(&PORT_COLUMNS, summary.links.iter().map(port_row))) }
        (table(&MODULE_COLUMNS, header.modules.iter().map(module_row)))
    }
}

fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("unknown".to_owned(), |value| value.to_string())
}

fn node_rows(header: &Header) -> [[String; 2]; 5] {
    let row = |name: &str, value: String| [name.to_owned(), value];
    let sampling = format!(
        "every {}; stalled after {}",
        names::millis(header.settings.interval_ms),
        names::millis(header.settings.stall_after_ms)
    );
    [
        row("Kernel", header.kernel.clone()),
        row("Taint at the start", or_unknown(header.taint.map(taint))),
        row("Recorded by", format!("qptrace {}", header.tool_version)),
        row("Command", header.command_line.join(" ")),
        row("Sampling", sampling),
    ]
}

fn taint(flags: u64) -> String {
    if flags == 0 {
        return "0 (not tainted)".to_owned();
    }
    let mut letters = String::new();
    for (bit, letter) in TAINT_LETTERS.chars().enumerate() {
        if flags & (1 << bit) != 0 {
            letters.push(letter);
        }
    }
    format!("{flags} ({letters})")
}

fn origin(module: &Module) -> String {
    let origin = if module.out_of_tree {
        "out of tree, as a vendor's is"
    } else {
        "in the kernel's tree (inbox)"
    };
    match &module.version {
        Some(version) => format!("{origin}, version {version}"),
        None => origin.to_owned(),
    }
}

fn driver_row(header: &Header, adapter: &Adapter) -> [String; 6] {
    let module = header
        .modules
        .iter()
        .find(|module| Some(&module.name) == adapter.driver.as_ref());
    let modes: Vec<_> = adapter
        .ipoib
        .iter()
        .map(|(netdev, mode)| format!("{netdev}: {mode}"))
        .collect();
    [
        adapter.device.clone(),
        or_unknown(adapter.driver.as_ref()),
        or_unknown(module.map(origin)),
        or_unknown(adapter.firmware.as_ref()),
        or_unknown(adapter.board.as_ref()),
        or_dash((!modes.is_empty()).then(|| modes.join(", "))),
    ]
}

fn bus_row(adapter: &Adapter) -> [String; 4] {
    let mut link = or_unknown(adapter.pci_link.as_ref());
    if let Some(fastest) = &adapter.pci_link_max
        && adapter.pci_link != adapter.pci_link_max
    {
        link += &format!(", of a possible {fastest}");
    }
    [
        adapter.device.clone(),
        or_unknown(adapter.pci_address.as_ref()),
        link,
        or_unknown(adapter.iommu.as_ref()),
    ]
}

fn port_row(port: &PortSummary) -> [String; 6] {
    let link = port.link;
    let link_layer = if link.ethernet {
        "Ethernet"
    } else {
        "InfiniBand"
    };
    [
        names::with_port(&link.device, Some(link.port)),
        link_layer.to_owned(),
        names::link(link),
        port.outages.to_string(),
        or_dash(link.lid),
        or_dash(link.guid.as_ref()),
    ]
}

fn module_row(module: &Module) -> [String; 4] {
    [
        module.name.clone(),
        origin(module),
        or_dash(module.layout.as_ref()),
        or_dash(module.build_id.as_ref()),
    ]
}
