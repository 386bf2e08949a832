//! A port's link in a few words.

use qptrace_detect::PortSummary;

use crate::render::names::{self, counted};

/// Something is configured on it, and it is not active.
pub fn is_wanting(port: &PortSummary) -> bool {
    !port.link.state.is_active() && !port.link.configured.is_empty()
}

/// `mlx5_0/1 ACTIVE, 100 Gb/s (4X EDR), 2 outages`
pub fn brief(PortSummary { link, outages, .. }: &PortSummary) -> String {
    let outages = (*outages > 0).then(|| format!(", {}", counted(*outages, "outage")));
    let port = names::with_port(&link.device, Some(link.port));
    format!(
        "{port} {}{}",
        names::link(link),
        outages.unwrap_or_default()
    )
}
