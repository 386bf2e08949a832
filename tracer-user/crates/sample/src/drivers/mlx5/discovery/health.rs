//! Finds the members of `mlx5_core_dev` that hold what the driver has concluded about its adapter.

use super::cq::CORE_MODULE;
use crate::drivers::mlx5::MODULE;
use crate::rdma::discovery::object::{Samples, only, words};
use crate::rdma::discovery::{Found, Miss, Search, Step, beside, ib_device, pinned};

pub const STEPS: &[Step] = &[Step::new(MODULE, &["mlx5_ib_dev.mdev"], health)];

/// The struct takes from 4 to 200 kB, depending on the tree.
const WINDOWS: [u32; 3] = [1 << 13, 1 << 18, 1 << 20];
/// Where the adapter's health registers lie in its first segment. They are never read.
const HEALTH_REGISTERS: u64 = 0x200;
const LAST_STATE: u32 = 2;

/// The health check is a timer that runs `poll_health`. Pointers to the registers come before it,
/// and the last count and the number of misses after it.
fn health(search: &Search) -> Found {
    let landmarks = search.landmarks()?;
    let tables = search.offset("ib_device.res")?;
    let device = search.first_device(MODULE)?;
    let samples = Samples::new(search.memory, "mlx5 device", ib_device::LEAST_SIZE, device)?;
    // The RDMA device and the core device both start with the PCI device. The first pointer to the
    // core device is the one that is wanted, and later members repeat it.
    let (member, devices) = samples.search("a device's core", |devices, window| {
        let first = devices.iter().filter_map(|device| {
            let pci = device.pointer(0)?;
            words(tables..window.end).find(|at| search.leads_to(device, *at, pci))
        });
        first.collect()
    })?;

    let polls = search.functions(CORE_MODULE, &["poll_health"]);
    let found = WINDOWS.into_iter().find_map(|window| {
        let core = search.object(devices.first()?.word(member), window);
        let function = core.places_of(*polls.first()?).next()?;
        let timer = function.checked_sub(landmarks.timer_function.offset)?;
        (16..window - 256).contains(&timer).then_some((core, timer))
    });
    let (core, timer) = found.ok_or(Miss::NoFit("a device's health check"))?;

    // The pointer to the first segment is followed by its bus address and the state.
    let segments = words(0..timer).filter(|&at| {
        core.is_pointer(at)
            && core.word(at) + HEALTH_REGISTERS == core.word(timer - 16)
            && !core.is_null_or_pointer(at + 8)
            && (1..=LAST_STATE).contains(&core.u32(at + 16))
    });
    let state = only("a device's state", segments)? + 16;
    let misses = timer + landmarks.timer.size + 4;
    let has_workqueue = core.is_pointer(misses + 20);
    Ok(vec![
        pinned("mlx5_ib_dev.mdev", member, 8),
        pinned("mlx5_core_dev.state", state, 4),
        beside("mlx5_core_dev.priv.health.miss_counter", misses, 4).pinned_if(has_workqueue),
    ])
}
