//! The time, the devices and the QPs that the user has selected from a trace.

use jiff::Timestamp;

use crate::{Qpn, QueueInfo};

/// An empty list, like a missing time, selects everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// Each name is that of a device, of a port as in `mlx5_0/1`, or of an interface.
    pub devices: Vec<String>,
    pub lqpns: Vec<Qpn>,
}

impl Selection {
    pub fn is_all(&self) -> bool {
        *self == Self::default()
    }

    pub fn overlaps(&self, from: Timestamp, to: Timestamp) -> bool {
        self.since.is_none_or(|since| since <= to) && self.until.is_none_or(|until| from <= until)
    }

    pub fn has_place(&self, device: &str, port: Option<u32>, netdev: Option<&str>) -> bool {
        let is_match =
            |name: &String| Some(name.as_str()) == netdev || names_place(name, device, port);
        self.devices.is_empty() || self.devices.iter().any(is_match)
    }

    pub fn has_lqpn(&self, lqpn: Option<Qpn>) -> bool {
        self.lqpns.is_empty() || lqpn.is_some_and(|lqpn| self.lqpns.contains(&lqpn))
    }

    pub(super) fn has_queue(&self, info: &QueueInfo) -> bool {
        self.has_place(&info.device, info.port, info.netdev.as_deref()) && self.has_lqpn(info.lqpn)
    }
}

/// Whether `name` is that of the device, or of this port of it. A thing with no known port belongs
/// to each port of its device.
pub(super) fn names_place(name: &str, device: &str, port: Option<u32>) -> bool {
    let named_port = name
        .strip_prefix(device)
        .and_then(|rest| rest.strip_prefix(['/', ':']));
    name == device || named_port.is_some_and(|number| port.is_none() || number.parse().ok() == port)
}
