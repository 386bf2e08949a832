//! One consumer whose modules are loaded: its layout as far as that is known, and its reader.

use qptrace_target::{KernelAddress, Layout, ReadResult};
use qptrace_trace::Serves;

use super::discovery::{Discovery, Search};
use super::reader::{Client, Connection, ConsumerSpec, Node, Reader};
use crate::rdma::discovery::Miss;

/// Lists change while they are read, so one failure proves little.
const ATTEMPTS: usize = 3;

/// Why a consumer's clients are not listed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unread {
    /// The consumer's layout is not known, but it was shown to have no client.
    Unused,
    /// The consumer has a client, or may have one.
    Unknown,
    /// A connection is down, and nothing more can be read of it.
    InDoubt,
}

pub struct Consumer {
    pub spec: &'static ConsumerSpec,
    pub layout: Layout,
    /// Where the layout came from before any search: `file` or `btf`.
    pub origin: Option<&'static str>,
    pub discovery: Discovery,
    reader: Option<Box<dyn Reader>>,
}

fn attempt<T, E>(read: impl Fn() -> Result<T, E>) -> Result<T, E> {
    for _ in 1..ATTEMPTS {
        if let Ok(value) = read() {
            return Ok(value);
        }
    }
    read()
}

impl Consumer {
    pub fn open(
        node: &Node,
        spec: &'static ConsumerSpec,
        layout: Layout,
        origin: Option<&'static str>,
    ) -> Self {
        let mut consumer = Self {
            reader: (spec.open)(&layout, node).ok(),
            spec,
            layout,
            origin,
            discovery: Discovery::default(),
        };
        consumer.search_if_due(node);
        consumer
    }

    pub fn has_reader(&self) -> bool {
        self.reader.is_some()
    }

    pub fn serves(&self, node: &Node, qp: &Connection) -> Option<Serves> {
        self.reader.as_ref()?.serves(node, qp)
    }

    pub fn clients(&mut self, node: &Node) -> Result<Vec<Client>, Unread> {
        if self.reader.is_none() && self.roots(node).is_ok_and(|roots| roots.is_empty()) {
            return Err(Unread::Unused);
        }
        let clients = self.read_clients(node);
        let has_none = clients.as_ref().is_ok_and(Vec::is_empty);
        if has_none {
            return clients;
        }
        let has_searched = self.search_if_due(node);
        if has_searched {
            self.read_clients(node)
        } else {
            clients
        }
    }

    fn read_clients(&self, node: &Node) -> Result<Vec<Client>, Unread> {
        let reader = self.reader.as_ref().ok_or(Unread::Unknown)?;
        let read = || -> ReadResult<_> { Ok((reader.is_in_doubt(node)?, reader.clients(node)?)) };
        let (is_in_doubt, clients) = attempt(read).map_err(|_| Unread::Unknown)?;
        if is_in_doubt {
            return Err(Unread::InDoubt);
        }
        Ok(clients)
    }

    fn roots(&self, node: &Node) -> Result<Vec<KernelAddress>, Miss> {
        let layout = &self.layout;
        attempt(|| (self.spec.roots)(&Search { node, layout }))
    }

    /// Searches the clients for more of the layout, if that is due. Returns whether it was due.
    fn search_if_due(&mut self, node: &Node) -> bool {
        let steps = self.spec.discovery;
        let is_due = self.discovery.is_due(steps, &self.layout);
        if is_due && let Ok(roots) = self.roots(node) {
            self.discovery
                .advance(node, steps, &roots, &mut self.layout);
        }
        if is_due || self.reader.is_none() {
            self.reader = (self.spec.open)(&self.layout, node).ok();
        }
        is_due
    }
}
