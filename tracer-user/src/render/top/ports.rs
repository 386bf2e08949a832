//! Puts a port's link into a few words, for the line below the table.

use qptrace_detect::PortSummary;

use crate::render::names::{self, counted};

pub struct PortView {
    /// The port in words, such as `mlx5_0/1 ACTIVE, 100 Gb/s (4X EDR), 2 outages`.
    pub text: String,
    /// True if an interface is configured on the port, and the port is not active.
    pub is_needed_and_down: bool,
}

impl PortView {
    pub fn of(PortSummary { link, outages, .. }: &PortSummary) -> Self {
        let name = names::with_port(&link.device, Some(link.port));
        let mut text = format!("{name} {}", names::link(link));
        if *outages > 0 {
            text += &format!(", {}", counted(*outages, "outage"));
        }
        Self {
            text,
            is_needed_and_down: !link.state.is_active() && !link.configured.is_empty(),
        }
    }
}
