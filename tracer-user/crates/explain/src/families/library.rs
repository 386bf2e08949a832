//! The communication libraries, and the advice that differs from one to the next.

use crate::diagnosis::reading::Reading;
use crate::terms::Fact;

/// A library goes by the value that its rules give the fact `ulp`.
#[derive(Clone, Copy, PartialEq, Eq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Library {
    Nccl,
    Ucx,
    #[strum(serialize = "Open MPI")]
    OpenMpi,
    Mpich,
    Mvapich,
    Libfabric,
    Psm3,
    Mooncake,
    Nixl,
    Nvshmem,
    DeepEp,
    Gloo,
    Spdk,
    Perftest,
}

impl Library {
    pub fn of(reading: &Reading) -> Option<Self> {
        reading.facts.text(Fact::Ulp)?.parse().ok()
    }

    /// Whether the library's buffers are nearly always in a GPU.
    pub fn serves_gpus(self) -> bool {
        use Library::*;
        matches!(self, Nccl | Mooncake | Nixl | Nvshmem | DeepEp)
    }

    /// The setting that makes the library say more.
    fn verbose_setting(self) -> Option<&'static str> {
        use Library::*;
        match self {
            Nccl => Some("NCCL_DEBUG=INFO"),
            Ucx | OpenMpi | Nixl => Some("UCX_LOG_LEVEL=info"),
            Mpich | Libfabric | Psm3 => Some("FI_LOG_LEVEL=warn"),
            Nvshmem | DeepEp => Some("NVSHMEM_DEBUG=INFO"),
            Mvapich | Mooncake | Gloo | Spdk | Perftest => None,
        }
    }

    /// The setting with which a user chooses the interface for the library's TCP connections.
    pub fn interface_setting(self) -> Option<&'static str> {
        use Library::*;
        match self {
            Nccl => Some("NCCL_SOCKET_IFNAME"),
            Ucx | Nixl => Some("UCX_NET_DEVICES"),
            Gloo => Some("GLOO_SOCKET_IFNAME"),
            _ => None,
        }
    }

    /// The setting with which a user chooses the library's GID.
    fn gid_setting(self) -> Option<&'static str> {
        use Library::*;
        match self {
            Nccl => Some("NCCL_IB_GID_INDEX"),
            Ucx | Nixl => Some("UCX_IB_GID_INDEX"),
            Nvshmem | DeepEp => Some("NVSHMEM_IB_GID_INDEX"),
            Mooncake => Some("MC_GID_INDEX"),
            _ => None,
        }
    }
}

pub fn suggest_verbose_run(reading: &mut Reading) {
    if let Some(setting) = Library::of(reading).and_then(Library::verbose_setting) {
        reading.suggest(&format!(
            "Give the output of all ranks, from a run with: {}",
            setting
        ));
    }
}

pub fn suggest_comparing_gids(reading: &mut Reading) {
    let setting = Library::of(reading).and_then(Library::gid_setting);
    reading.suggest(&format!(
        "On RoCE, see on both nodes that {} picks a RoCE v2 GID of the right network, and that the MTUs agree: qptrace check",
        setting.unwrap_or("the program")
    ));
}
