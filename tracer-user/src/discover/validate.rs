//! Checks a module's layout against the live objects, whatever its source.
//!
//! These checks ask only what is true in any tree, so they never refuse a layout for being new.

use super::ib_qp::{NUMBER_MASK, is_type_of, listed};
use super::object::most;
use super::scene::{Host, Scene};
use super::{Discovery, Miss, Proof};
use crate::drivers::ib_core::{self, Qp, QpType};
use crate::drivers::mlx5::netdev::{self as mlx5_netdev, Mlx5Netdevs};
use crate::drivers::{DRIVERS, Driver, DriverSpec, OpenedQp, ipoib};
use crate::target::{KernelAddress, Layout, ReadResult};

#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    Fits,
    /// There is nothing to check it against yet.
    Untested,
    Wrong(String),
}

pub fn check(host: Host, module: &str, layout: &Layout) -> Fit {
    let run = |scene: &Scene| match module {
        ib_core::MODULE => core(scene),
        mlx5_netdev::MODULE => netdev_queues(scene),
        ipoib::MODULE => interfaces(scene),
        "rdma_cm" => connections(scene),
        _ => match DRIVERS.iter().find(|spec| spec.module == module) {
            Some(spec) => driver(scene, spec),
            // Its structs are read only on a driver's behalf, and checked with the driver's.
            None => Ok(()),
        },
    };
    match Scene::new(host, layout.clone()).attempt(run) {
        Ok(()) => Fit::Fits,
        Err(Miss::NoObjects(_) | Miss::Needs(_)) => Fit::Untested,
        Err(Miss::NoFit(what) | Miss::Ambiguous(what, _)) => {
            Fit::Wrong(format!("it does not fit {what}"))
        }
        Err(Miss::Unreadable(error)) => Fit::Wrong(format!("read with it, {error}")),
    }
}

/// The first of `fields` that the objects themselves pin elsewhere. Values alone cannot show that
/// on an idle node, where a ring's head and its neighbours are all zero.
pub fn contradiction(fields: &Layout, discovery: &Discovery) -> Option<String> {
    fields.iter().find_map(|(path, field)| {
        let found = discovery
            .get(path)
            .filter(|found| found.proof == Proof::Pinned)?;
        let (there, here) = (found.field.measure(path), field.measure(path));
        (there != here).then(|| format!("the live objects have {path} at {there}, not at {here}"))
    })
}

fn demand(holds: bool, what: &'static str) -> Result<(), Miss> {
    holds.then_some(()).ok_or(Miss::NoFit(what))
}

fn core(scene: &Scene) -> Result<(), Miss> {
    let (core, names) = (scene.core()?, (scene.host.device_names)());
    if names.is_empty() || scene.device_addresses()?.is_empty() {
        return Err(Miss::NoObjects("RDMA device"));
    }
    let devices = core.devices(scene.memory)?;
    let any_named = devices.iter().any(|device| names.contains(&device.name));
    demand(any_named, "the devices' names")?;
    let (entry, listed) = (scene.layout.require("ib_qp.res")?, listed(scene)?);
    let task = scene.layout.get("ib_qp.res.task");
    let qps_fit = most(&listed, |listed| {
        core.qp(scene.memory, listed.entry - entry).is_ok_and(|qp| {
            let number = qp.identity.number.0;
            let owns = |cq: KernelAddress| {
                cq.is_null() || core.is_polled_directly(scene.memory, cq, &qp).is_ok()
            };
            // Only a user's QP has a task.
            let task = scene.memory.optional(qp.identity.address, task);
            qp.identity.device == listed.device
                && task.is_ok_and(|task| task.is_none_or(|task| (task != 0) == qp.user))
                && u64::from(number) == listed.index & NUMBER_MASK
                && is_type_of(qp.qp_type.0, number)
                && owns(qp.send_cq)
                && owns(qp.recv_cq)
        })
    });
    demand(qps_fit, "the QPs")
}

/// Reads a QP as the sampler would. `None` if it has no ring for us; else whether that has room.
fn read_qp(scene: &Scene, driver: &dyn Driver, mut qp: Qp) -> Result<Option<bool>, Miss> {
    let memory = scene.memory;
    let mut opened = driver.open_qp(memory, &qp)?;
    if let OpenedQp::FrontFor(hardware) = opened {
        qp = scene.core()?.qp(memory, hardware)?;
        opened = driver.open_qp(memory, &qp)?;
    }
    let OpenedQp::Ring(mut ring) = opened else {
        return Ok(None);
    };
    if ring.read(memory)?.ring.capacity == 0 {
        return Ok(Some(false));
    }
    ring.inspect(memory)?;
    let cq = qp
        .send_cq
        .non_null()
        .map(|cq| driver.open_cq(memory, cq, &qp));
    if let Some(cq) = cq.transpose()?.flatten() {
        cq.waiting(memory, cq.consumer_index(memory)?)?;
    }
    Ok(Some(true))
}

fn driver(scene: &Scene, spec: &DriverSpec) -> Result<(), Miss> {
    let (driver, mut readings) = ((spec.open)(&scene.layout, scene.host.symbols)?, Vec::new());
    for qp in scene.kernel_qps(spec.module)? {
        match read_qp(scene, &*driver, qp) {
            Ok(None) => {}
            // QP1 may leave its sending to other QPs.
            Ok(Some(false)) if qp.qp_type == QpType::GSI => {}
            Ok(Some(has_room)) => readings.push(Ok(has_room)),
            Err(miss) => readings.push(Err(miss)),
        }
    }
    let failed: Vec<_> = readings.iter().filter_map(|one| one.err()).collect();
    match failed.first() {
        _ if readings.is_empty() => Err(Miss::NoObjects("kernel QP")),
        Some(miss) if 2 * failed.len() > readings.len() => Err(*miss),
        _ => demand(readings.contains(&Ok(true)), "the QPs' send rings"),
    }
}

/// An interface with no open queue proves nothing: a sick one can take long to reopen.
fn netdev_queues(scene: &Scene) -> Result<(), Miss> {
    let (reader, memory) = (Mlx5Netdevs::new(&scene.layout)?, scene.memory);
    let links = scene.mlx5_links()?.into_iter();
    let queues =
        links.filter_map(|link| reader.send_queues(memory, &link.netdev, link.is_ipoib).ok());
    let queues: Vec<_> = queues.flatten().take(8).collect();
    if queues.is_empty() {
        return Err(Miss::NoObjects("open netdev queue"));
    }
    let read = |queue| -> ReadResult<_> {
        let (mut ring, cq) = reader.open(queue);
        ring.read(memory)?;
        cq.waiting(memory, cq.consumer_index(memory)?)
    };
    demand(
        most(queues, |queue| read(queue).is_ok()),
        "the netdev send queues",
    )
}

fn interfaces(scene: &Scene) -> Result<(), Miss> {
    let reader = ipoib::Ipoib::new(&scene.layout, scene.host.symbols)?;
    let links: Vec<_> = scene.links()?.iter().filter(|link| link.is_ipoib).collect();
    if links.is_empty() {
        return Err(Miss::NoObjects("IPoIB interface"));
    }
    let devices = scene.device_addresses()?;
    let fit = most(links, |link| {
        let interface = reader.interface(scene.memory, &link.netdev);
        interface.is_ok_and(|own| devices.contains(&own.device))
    });
    demand(fit, "the IPoIB interfaces")
}

/// An id starts with its device.
fn connections(scene: &Scene) -> Result<(), Miss> {
    let entry = scene.layout.require("rdma_id_private.res")?;
    let ids = scene.resources(ib_core::Table::ConnectionIds)?;
    if ids.is_empty() {
        return Err(Miss::NoObjects("connection"));
    }
    let fit = most(ids, |(device, at)| {
        scene.memory.pointer(at - entry) == Ok(device)
    });
    demand(fit, "the connections")
}
