//! Which queues the user asked for.

use crate::trace::{Qpn, QueueInfo};

/// An empty list asks for all.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    pub devices: Vec<String>,
    pub lqpns: Vec<Qpn>,
    pub pids: Vec<u32>,
    pub max_queues: usize,
}

fn allows<T: PartialEq>(wanted: &[T], value: Option<T>) -> bool {
    wanted.is_empty() || value.is_some_and(|value| wanted.contains(&value))
}

impl Selection {
    pub fn has_device(&self, name: &str) -> bool {
        self.devices.is_empty() || self.devices.iter().any(|device| device == name)
    }

    pub(super) fn has(&self, queue: &QueueInfo) -> bool {
        self.has_device(&queue.device)
            && allows(&self.lqpns, queue.lqpn)
            && allows(&self.pids, queue.pid)
    }
}
