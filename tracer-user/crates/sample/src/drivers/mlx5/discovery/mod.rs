//! Finds mlx5's struct offsets in its live objects.

mod buffer;
mod cq;
mod health;
pub mod netdev;
mod netdev_indexes;
mod qp;
mod user;

use crate::rdma::discovery::Step;

pub const VERBS_STEPS: &[&[Step]] = &[qp::STEPS, cq::STEPS, health::STEPS, user::STEPS];
