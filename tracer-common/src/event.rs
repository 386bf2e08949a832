//! The rare events that travel through the ring buffer.

use bytemuck::{Pod, Zeroable};

/// The hook that sent an event tells what has happened, and what `values` and `names` mean.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RawEvent {
    pub hook: u64,
    pub time_ns: u64,
    /// The address of the QP, CQ, device or netdev.
    pub subject: u64,
    pub values: [u64; 3],
    pub names: [[u8; 32]; 2],
}

/// In [`RawEvent::values`], a value that could not be read.
pub const UNREAD: u64 = u64::MAX;

/// A netdev's transmit queue.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct TxQueueKey {
    pub netdev: u64,
    pub index: u64,
}

/// The addresses that the watchdog's probe reads before the driver can reopen the queue.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct RingAddresses {
    pub head: u64,
    pub tail: u64,
    pub width: u64,
}
