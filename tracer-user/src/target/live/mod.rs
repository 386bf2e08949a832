//! The kernel that we run on.

pub mod clock;
pub mod kmsg;
