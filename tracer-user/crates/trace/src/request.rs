//! One work request, without its addresses, keys or payload.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub opcode: Opcode,
    /// The length in bytes. `None` for a request that moves no data, or whose segments are not read.
    pub length: Option<u64>,
    pub signaled: bool,
    pub fenced: bool,
    /// The function that a kernel consumer wants called when the request completes.
    pub completion_function: Option<String>,
}

/// The kind of a request, named as in `ib_wr_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[strum(serialize_all = "SCREAMING_SNAKE_CASE")]
pub enum Opcode {
    RdmaWrite,
    RdmaWriteWithImm,
    Send,
    SendWithImm,
    SendWithInv,
    RdmaRead,
    AtomicCmpAndSwp,
    AtomicFetchAndAdd,
    Lso,
    LocalInv,
    RegMr,
    #[serde(other)]
    Other,
}

impl Opcode {
    /// Whether the peer must have a buffer posted for a request of this kind.
    pub fn takes_a_receive(self) -> bool {
        use Opcode::*;
        matches!(self, RdmaWriteWithImm | Send | SendWithImm | SendWithInv)
    }
}

impl Request {
    pub fn new(opcode: Opcode, length: Option<u64>, signaled: bool, fenced: bool) -> Self {
        Self {
            opcode,
            length,
            signaled,
            fenced,
            completion_function: None,
        }
    }
}
