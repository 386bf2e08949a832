//! Writes the metrics of each port's link.

use qptrace_detect::{PortSummary, Summary};

use super::page::{DeviceLabels, Page, labels};

const BYTES_IN_A_MEGABIT: u64 = 125_000;

pub fn write(page: &mut Page, summary: &Summary, device_labels: &mut DeviceLabels) {
    let mut ports = Vec::new();
    for port in &summary.links {
        // The ports of devices that share a label are left out, as their series would clash.
        let label = device_labels.of(&port.link.device);
        if label == port.link.device {
            ports.push(port);
        }
    }
    let write_each = |page: &mut Page, value_of: fn(&PortSummary) -> Option<u64>| {
        for port in &ports {
            if let Some(value) = value_of(port) {
                let number = port.link.port.to_string();
                let labels = labels([("device", &port.link.device), ("port", &number)]);
                page.series(&labels, value);
            }
        }
    };

    page.gauge("port_active", "1 if the port's state is ACTIVE.");
    write_each(page, |port| Some(port.link.state.is_active().into()));

    page.gauge(
        "port_configured",
        "1 if an interface on the port is up and in use.",
    );
    write_each(page, |port| Some((!port.link.configured.is_empty()).into()));

    page.gauge("port_rate_bytes_per_second", "The rate of the port's link.");
    write_each(page, |port| {
        port.link.rate_mbps?.checked_mul(BYTES_IN_A_MEGABIT)
    });

    page.gauge("port_lanes", "The width of the port's link.");
    write_each(page, |port| port.link.width.map(u64::from));

    page.counter(
        "port_outages_total",
        "Times that the port left the state ACTIVE, other than on purpose.",
    );
    write_each(page, |port| Some(port.outages.into()));
}
