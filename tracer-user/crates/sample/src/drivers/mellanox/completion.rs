//! What a completion says, where these adapters agree: its status, and its QP.

use qptrace_trace::{Qpn, WcStatus};

use crate::rdma::ib_core::{Qp, QpType};

/// A failed completion's status, with the vendor's own syndrome.
pub fn failure(syndrome: u8, vendor: u8) -> (WcStatus, Option<u32>) {
    let status = WcStatus::from_mellanox_syndrome(syndrome).unwrap_or(WcStatus::GENERAL_ERROR);
    (status, Some(vendor.into()))
}

/// Translates the adapter's QP numbers into those that verbs uses. mthca and mlx4 have other
/// numbers for a port's QP0 and QP1, which share a CQ. QP1's number is QP0's plus two.
#[derive(Clone, Copy, Default)]
pub struct ManagementQps {
    /// The adapter's number for QP0. `None` for a CQ that serves no management QP.
    qp0: Option<u32>,
}

impl ManagementQps {
    /// The translation for the CQ of `qp`, which the adapter knows by `hardware_number`.
    pub fn around(qp: &Qp, hardware_number: u32) -> Self {
        let qp0 = match (qp.qp_type, qp.identity.number) {
            (QpType::SMI, _) => Some(hardware_number),
            (QpType::GSI, Qpn(1)) => Some(hardware_number.wrapping_sub(2)),
            _ => None,
        };
        Self { qp0 }
    }

    pub fn qpn(self, hardware_number: u32) -> Qpn {
        match self.qp0.map(|qp0| hardware_number.wrapping_sub(qp0)) {
            Some(0) => Qpn(0),
            Some(2) => Qpn(1),
            _ => Qpn(hardware_number),
        }
    }
}
