//! The evidence for findings about a whole card.

use qptrace_trace::{AsyncEvent, DeviceFault, errno_name};
use serde::Serialize;
use serde_with::skip_serializing_none;

/// `device-fatal`: the driver or the firmware says that the adapter has failed. At least one of
/// these fields is present.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct AdapterFailure {
    pub async_event: Option<AsyncEvent>,
    pub fault: Option<DeviceFault>,
    pub firmware_syndrome: Option<u8>,
    /// Present if the kernel's log tells of the failure.
    #[serde(flatten)]
    pub logged_card: Option<LoggedCard>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LoggedCard {
    pub driver: String,
    pub pci_address: String,
}

/// `pci-probe-failed`: an RDMA card has no driver.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FailedProbe {
    pub pci_address: String,
    /// `None` if no driver has tried to take the card.
    #[serde(flatten)]
    pub attempt: Option<ProbeAttempt>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProbeAttempt {
    pub driver: String,
    pub errno: i32,
    pub errno_name: String,
    /// Known only if the attempt was made during the run.
    pub took_ms: Option<u64>,
}

impl ProbeAttempt {
    pub(crate) fn new(driver: &str, errno: i32, took_ms: Option<u64>) -> Self {
        Self {
            driver: driver.to_owned(),
            errno,
            errno_name: errno_name(errno.saturating_abs()),
            took_ms,
        }
    }
}
