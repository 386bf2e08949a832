//! The disks, mounts or interface that a queue serves, and the state of a storage client.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BootTime, Dating, Peer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceKind {
    Nvme,
    Nfs,
    Srp,
    Iser,
    Lustre,
    Netdev,
    /// A kind from a later version.
    #[default]
    #[serde(other)]
    Other,
}

/// The service that stops when a queue stops.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Serves {
    pub kind: ServiceKind,
    /// An NVMe controller or a SCSI host, as in `nvme0` or `host3`.
    pub controller: Option<String>,
    /// The queue's index in its controller. NVMe's admin queue is 0.
    pub queue: Option<u32>,
    /// An NFS server, or a Lustre NID.
    pub server: Option<String>,
    pub netdev: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub disks: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<String>,
}

/// A consumer's kind and name, which tell its connection from all others on the node.
pub type ConsumerKey = (ServiceKind, String);

impl Serves {
    pub fn new(kind: ServiceKind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    pub fn netdev(name: &str) -> Self {
        Self {
            netdev: Some(name.to_owned()),
            ..Self::new(ServiceKind::Netdev)
        }
    }

    /// The name of the controller, the server or the interface, whichever is known.
    pub fn name(&self) -> &str {
        let names = [&self.controller, &self.server, &self.netdev];
        names.into_iter().flatten().next().map_or("", |name| name)
    }

    pub fn key(&self) -> ConsumerKey {
        (self.kind, self.name().to_owned())
    }
}

/// Names the service as in `nvme0`, `SRP host3` or `NFS server oss7`.
impl fmt::Display for Serves {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            ServiceKind::Nfs => "NFS server ",
            ServiceKind::Srp => "SRP ",
            ServiceKind::Iser => "iSER ",
            ServiceKind::Lustre => "Lustre peer ",
            ServiceKind::Nvme | ServiceKind::Netdev | ServiceKind::Other => "",
        };
        write!(formatter, "{kind}{}", self.name())
    }
}

/// A storage client's connection. A trace has records of a connection while it is down, and one
/// more when it is up again or gone.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub serves: Serves,
    pub state: ConsumerState,
    pub peer: Option<Peer>,
    /// The RDMA device and port that the connection last used.
    pub device: Option<String>,
    pub port: Option<u32>,
    /// The connection went down at this time or earlier.
    pub since: Option<BootTime>,
    pub dated_by: Option<Dating>,
    /// The number of failed attempts to connect again.
    pub attempts: Option<u32>,
    pub blocked: Option<Blocked>,
}

impl Consumer {
    pub fn key(&self) -> ConsumerKey {
        self.serves.key()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConsumerState {
    Up,
    /// The client has lost its connection, and is trying to get it back.
    Down,
    /// The client was disconnected, or has given up.
    #[default]
    #[serde(other)]
    Gone,
}

/// The tasks that can be tied to a consumer's disks or mounts, and are in an uninterruptible sleep.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    pub tasks: u32,
    /// The commands of the first few tasks.
    pub commands: Vec<String>,
}
