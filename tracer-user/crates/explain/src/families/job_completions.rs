//! The advice for a completion that failed in a program, which differs from that for the kernel's.

use super::library::{self, Library};
use crate::diagnosis::reading::Reading;
use crate::terms::Fact;
use crate::terms::codes::WC_FLUSHED;

const LOCAL_LENGTH: i64 = 1;
const LOCAL_QP_OPERATION: i64 = 2;
const LOCAL_PROTECTION: i64 = 4;
const MEMORY_WINDOW_BIND: i64 = 6;
const LOCAL_ACCESS: i64 = 8;
const REMOTE_INVALID_REQUEST: i64 = 9;
const REMOTE_ACCESS: i64 = 10;
const REMOTE_OPERATION: i64 = 11;
const RETRIES_EXCEEDED: i64 = 12;

/// Adds the steps for a status. Returns false if the steps for the kernel's consumers hold.
pub fn advise(reading: &mut Reading, status: i64) -> bool {
    let library = Library::of(reading);
    let serves_gpus = library.is_some_and(Library::serves_gpus);
    match status {
        _ if reading.facts.is(Fact::LinkLayer, "Slingshot") => slingshot(reading),
        WC_FLUSHED => {
            reading.suggest("Look for the first error, before this line and in the peer's output. See also whether the peer had just ended, or was only starting.");
        }
        RETRIES_EXCEEDED if is_on_efa(reading) => {
            reading.suggest(
                "See whether the peer's process was still alive, and what its last lines say.",
            );
            reading.suggest("Check that both instances are in one subnet, and that their security group allows all traffic to and from itself.");
        }
        RETRIES_EXCEEDED => no_answer(reading),
        LOCAL_PROTECTION | LOCAL_ACCESS | MEMORY_WINDOW_BIND => {
            unreachable_buffer(reading, library)
        }
        LOCAL_LENGTH | LOCAL_QP_OPERATION => {
            reading.suggest("Check that all ranks use the same release of the library, the same settings and the same message sizes.");
            reading.suggest("See whether the driver says more: dmesg | qptrace explain");
        }
        REMOTE_INVALID_REQUEST | REMOTE_ACCESS | REMOTE_OPERATION if serves_gpus => {
            reading.suggest("See whether the peer's process had ended or freed its buffer, and what its last lines say.");
            reading.suggest("If it was running, its adapter may not reach its GPU. On the peer, see ACS and the peer-memory module: qptrace check");
        }
        _ => return false,
    }
    true
}

fn is_on_efa(reading: &Reading) -> bool {
    let mut devices = reading.facts.texts(Fact::Ibdev);
    reading.facts.has(Fact::ProviderError)
        || devices.any(|name| name.starts_with("rdmap") || name.starts_with("efa"))
}

fn no_answer(reading: &mut Reading) {
    reading.suggest("See whether the peer's process was still alive, and on both nodes whether a port went down: dmesg | qptrace explain");
    if !reading.facts.is(Fact::LinkLayer, "IB") {
        library::suggest_comparing_gids(reading);
    }
    reading.suggest("Test the path alone. Start the same on the peer without the address, and here run: ib_write_bw -d {ibdev|DEVICE} {peer|PEER}");
    reading.suggest("If it fails only under load, look at the switches' discards and at flow control (PFC and ECN).");
}

fn unreachable_buffer(reading: &mut Reading, library: Option<Library>) {
    // This is more exact than the usual meaning of the status, which was noted last.
    reading.notes.pop();
    if library.is_some_and(Library::serves_gpus) {
        reading.derive(Fact::LookAt, "this node's PCIe ACS or IOMMU");
        reading.note("The adapter could not reach the buffer on this node. In a GPU job the usual reasons are PCIe ACS, the IOMMU, and a peer-memory module that does not fit the driver.");
    } else {
        reading.note("The adapter could not reach the buffer on this node. The program may have freed it or given a wrong key. If it is GPU memory, the usual reasons are PCIe ACS, the IOMMU and the peer-memory module.");
    }
    reading.suggest("See whether ACS is on between the GPU and the adapter, and whether the peer-memory module is loaded: qptrace check");
    reading.suggest("Look for IOMMU faults at that time: dmesg | qptrace explain");
    if library == Some(Library::Nccl) {
        reading.suggest("To see whether GPUDirect RDMA is the reason, run the job once without it: NCCL_NET_GDR_LEVEL=LOC");
    }
    reading.suggest_disruptive("If ACS is on, turn it off in the BIOS, or boot with the IOMMU off. Virtual machines on this node may need both.");
}

fn slingshot(reading: &mut Reading) {
    reading.suggest("See whether another rank had failed first, or a node was down.");
    reading.suggest("Large jobs can exhaust the adapter's matching of messages. Run the job with: FI_CXI_RX_MATCH_MODE=software");
    reading.suggest("Give the site the job's id and this node's name, and read its list of known issues. Only the site can see the fabric.");
}
