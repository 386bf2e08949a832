//! What it means when this node refuses a program's verbs call. The call and its errno decide.

use super::advice;
use super::library::{self, Library};
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::terms::codes::*;
use crate::terms::{Fact, Kind};

/// What a failed call was to get.
enum Object {
    MemoryRegion,
    Device,
    AddressHandle,
    Queue,
}

fn object(reading: &Reading) -> Object {
    let call = reading.facts.text(Fact::Call).unwrap_or_default();
    let has_any = |parts: &[&str]| parts.iter().any(|part| call.contains(part));
    if has_any(&["reg_", "_reg", "regist", " MR", "mem_map"]) {
        Object::MemoryRegion
    } else if has_any(&["device", "NET plugin"]) || ["open", "query"].contains(&call) {
        Object::Device
    } else if has_any(&["create_ah", "create ah"]) {
        Object::AddressHandle
    } else {
        Object::Queue
    }
}

pub fn call_failed(reading: &mut Reading) {
    reading
        .say("{ulp|a program}: an RDMA call failed[ on {ibdev*}][: {call*}][: {why}][: {problem}]");
    reading.blame(Victim, Possible);
    match object(reading) {
        Object::MemoryRegion => registration(reading),
        Object::Device => missing_device(reading),
        Object::AddressHandle => unreachable_gid(reading),
        Object::Queue => queue_creation(reading),
    }
    reading.suggest("See whether the driver says why: dmesg | qptrace explain");
    if reading.facts.has(Fact::Outcome)
        && reading
            .episode()
            .all(|event| event.kind == Kind::VerbsCallFailed)
    {
        reading.concern = Concern::Unknown;
        reading.note(
            "The library skipped this transport. The log does not show whether the job needed it.",
        );
    }
}

fn suggest_memlock(reading: &mut Reading) {
    reading.suggest("In the job's own environment, see how much memory it may lock. It should be unlimited: ulimit -l");
}

fn registration(reading: &mut Reading) {
    let library = Library::of(reading);
    let errno = reading.facts.errno();
    if matches!(errno, Some(ENOMEM | EPERM | EAGAIN)) {
        reading.derive(Fact::LookAt, "the limit of locked memory");
        reading.note("Usually the process may not lock that much memory, as in a container with the default limit, or under a launcher that was started with a low one. The device may also have run out of memory keys.");
        suggest_memlock(reading);
        advice::count_resources(reading);
        reading
            .suggest("See the limit that slurmd or the container runtime passes on: qptrace check");
        return;
    }
    reading.derive(Fact::LookAt, "GPU memory registration");
    reading.note("This node refused to register the buffer; no peer took part. For GPU memory the adapter needs the peer-memory module or DMA-BUF, and fails like this without them.");
    reading.suggest("See whether the peer-memory module (nvidia_peermem) is loaded: qptrace check");
    if library.is_some_and(Library::serves_gpus) && library != Some(Library::Nvshmem) {
        reading.suggest("With the module loaded, PyTorch's expandable_segments can be the reason. See whether it is set: env | grep ALLOC_CONF");
    }
    if library == Some(Library::Nccl) {
        reading.suggest("To see whether GPUDirect RDMA is the reason, run the job once without it: NCCL_NET_GDR_LEVEL=LOC");
    }
    if errno != Some(EFAULT) {
        suggest_memlock(reading);
    }
}

fn missing_device(reading: &mut Reading) {
    if reading.facts.is(Fact::Transport, "IBGDA") {
        reading.note("IBGDA needs a Mellanox adapter, and either the driver's option PeerMappingOverride=1 or GDRCopy.");
        reading.suggest("See whether the GPU's driver has that option: grep RegistryDwords /proc/driver/nvidia/params");
    }
    reading.derive(Fact::LookAt, "the job's access to the device");
    reading.note("The program could not use the device. A container may lack /dev/infiniband or the adapter's provider library, or the job may name a device that this node lacks.");
    reading.suggest("In the job's own environment, see which devices it can open: ibv_devinfo");
    reading.suggest(
        "See whether it has the device files, and may write to them: ls -l /dev/infiniband",
    );
}

fn queue_creation(reading: &mut Reading) {
    match reading.facts.errno() {
        Some(EINVAL | EOPNOTSUPP | EPROTONOSUPPORT | EREMOTEIO) => {
            reading.note("This node refused the call's parameters. That is no sign of a sick adapter: the program asks for more than the device offers, or its RDMA libraries do not fit the kernel's driver.");
            reading.suggest(
                "Compare the device's limits with what the program asks for: ibv_devinfo -v",
            );
            reading.suggest("Compare the job's libibverbs, as in its container, with the node's driver: modinfo -F version mlx5_core");
        }
        Some(EIO | ETIMEDOUT) => {
            reading.blame(Unknown, Possible);
            reading.note("Drivers give this error when the firmware does not carry a command out.");
        }
        _ => {
            reading.note("Usually the process may not lock enough memory for its queues, as in a container with the default limit. The device may also have run out of queues.");
            suggest_memlock(reading);
            advice::count_resources(reading);
        }
    }
}

/// Reads a program's failure to change a QP's state.
pub fn qp_modify(reading: &mut Reading) {
    reading.say("[{ulp}: ]a queue pair[ on {ibdev*}] could not change state[ to {qp_state*}][, towards {far_end}][: {why}][ (syndrome {syndrome})]");
    match reading.facts.errno() {
        Some(ETIMEDOUT | ENETUNREACH | EHOSTUNREACH) => unreachable_gid(reading),
        Some(EPERM | EACCES) => {
            reading.blame(Victim, Likely);
            reading.note("The kernel does not let this user set what the program asks for, such as a privileged Q_Key. The adapter is not at fault.");
            if Library::of(reading) == Some(Library::Psm3) {
                reading.derive(Fact::LookAt, "libfabric's provider");
                reading.note("The message is from libfabric's PSM3 provider. Open MPI may load that beside UCX, though the job does not need it.");
                reading.suggest("See whether psm3 is among libfabric's providers: fi_info -l");
                reading.suggest("Run the job without that provider: FI_PROVIDER=verbs");
                reading.suggest(
                    "Or run Open MPI without libfabric: mpirun --mca mtl ^ofi --mca btl ^ofi",
                );
            }
        }
        Some(EIO | EBUSY) => {
            reading.note("Drivers give this error when the firmware does not carry a command out.");
            reading.suggest("See whether the driver says why: dmesg | qptrace explain");
        }
        _ => {
            reading.blame(Victim, Possible);
            reading.derive(Fact::LookAt, "the GID index, the MTU and the link layer");
            reading.note("This node refused the parameters, which is no sign of a sick adapter. The usual reasons are a GID index that is empty or of the wrong type, a P_Key that the port lacks, and two ends of which one is InfiniBand and one RoCE.");
            library::suggest_comparing_gids(reading);
            reading.suggest("Compare the link layers of the ports that the job uses: ibv_devinfo");
        }
    }
}

/// Reads a failure to find the MAC address behind a peer's GID.
pub fn unreachable_gid(reading: &mut Reading) {
    reading.waits_on_peer = reading.facts.has(Fact::RemoteGid);
    reading.blame(Unknown, Possible);
    reading.derive(Fact::LookAt, "IP reachability between the two GIDs");
    for (address, gid) in [
        (Fact::LocalAddress, Fact::LocalGid),
        (Fact::RemoteAddress, Fact::RemoteGid),
    ] {
        if let Some(gid) = reading.event.facts.text(gid) {
            reading.derive(address, gid.trim_start_matches("::ffff:"));
        }
    }
    reading.note("On RoCE, the kernel looks up the route to the peer and its MAC address at this step, and this is how a failed look-up ends. The two adapters may be on rails that cannot reach one another.");
    if reading
        .facts
        .text(Fact::RemoteGid)
        .is_some_and(|gid| gid.starts_with("fe80:"))
    {
        reading.note("The peer's GID is link-local, so it works only within one Ethernet segment.");
    }
    reading.suggest("See whether this adapter's address reaches the peer's: ping[ -I {local_address}] {remote_address|ADDRESS}");
    library::suggest_comparing_gids(reading);
    if Library::of(reading) == Some(Library::Nccl) {
        reading.suggest(
            "If the rails are not joined, keep each adapter to its own rail: NCCL_CROSS_NIC=0",
        );
    }
}
