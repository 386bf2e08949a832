//! Checks a module's layout against the live objects, whatever its source.
//!
//! These checks ask only what is true in any tree, so they never refuse a layout for being new.

use qptrace_target::{Field, KernelAddress, Layout};

use super::ib_device::Listed;
use super::ib_qp::{NUMBER_MASK, is_type_of, listed};
use super::object::{demand, most, some};
use super::search::Host;
use super::{Discovery, Miss, Proof, Search};
use crate::rdma::ib_core::{self, IbCore, Qp, QpType};
use crate::rdma::{Driver, DriverKind, Open};

#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    Fits,
    /// There is no object yet to check the layout against.
    Untested,
    Wrong(String),
}

pub fn check(host: Host, module: &str, layout: &Layout) -> Fit {
    let spec = host.drivers.iter().find(|spec| spec.module == module);
    let run = |search: &Search| match spec.map(|spec| &spec.kind) {
        Some(DriverKind::Verbs(open)) => verbs_driver(search, module, *open),
        Some(DriverKind::Netdev(interfaces, _)) => (interfaces.check)(search),
        Some(DriverKind::Ulp(interfaces)) => (interfaces.check)(search),
        None if module == ib_core::MODULE => core(search),
        None if module == "rdma_cm" => connections(search),
        // Any other module's structs are read only on a driver's behalf, and checked with the
        // driver's.
        None => Ok(()),
    };
    match Search::new(host, layout.clone()).attempt(run) {
        Ok(()) => Fit::Fits,
        Err(Miss::NoObjects(_) | Miss::Needs(_)) => Fit::Untested,
        Err(Miss::NoFit(what) | Miss::Ambiguous(what, _)) => {
            Fit::Wrong(format!("it does not fit {what}"))
        }
        Err(Miss::Unreadable(error)) => Fit::Wrong(format!("read with it, {error}")),
    }
}

/// Names the first of `fields` that discovery has pinned at another place. [`check`] cannot show
/// that on an idle node, where a ring's head and its neighbours are all zero.
pub fn contradiction(fields: &Layout, discovery: &Discovery) -> Option<String> {
    fields.iter().find_map(|(path, field)| {
        let found = discovery.get(path)?;
        let live = found.field.measure(path);
        let given = field.measure(path);
        let is_contradicted = found.proof == Proof::Pinned && live != given;
        is_contradicted.then(|| format!("the live objects have {path} at {live}, not at {given}"))
    })
}

fn core(search: &Search) -> Result<(), Miss> {
    let core = search.core()?;
    let names = search.host.target.device_names();
    if names.is_empty() || search.device_addresses()?.is_empty() {
        return Err(Miss::NoObjects("RDMA device"));
    }
    let devices = core.devices(search.memory)?;
    let any_named = devices.iter().any(|device| names.contains(&device.name));
    demand(any_named, "the devices' names")?;
    let entry = search.layout.require("ib_qp.res")?;
    let qps_fit = most(&listed(search)?, |listed| {
        qp_fits(search, &core, listed, entry)
    });
    demand(qps_fit, "the QPs")
}

/// Whether a QP reads as its table says that it should. `entry` is where a QP has its table entry.
fn qp_fits(search: &Search, core: &IbCore, listed: &Listed, entry: Field) -> bool {
    let memory = search.memory;
    let Ok(qp) = core.qp(memory, listed.entry - entry) else {
        return false;
    };
    let number = qp.identity.number.0;
    let cq_fits = |cq: KernelAddress| cq.is_null() || core.polling(memory, cq, &qp).is_ok();
    // Only a user's QP has a task.
    let task = memory.optional(qp.identity.address, search.layout.get("ib_qp.res.task"));
    qp.identity.device == listed.device
        && task.is_ok_and(|task| task.is_none_or(|task| (task != 0) == qp.user))
        && u64::from(number) == listed.index & NUMBER_MASK
        && is_type_of(qp.qp_type.0, number)
        && cq_fits(qp.send_cq)
        && cq_fits(qp.recv_cq)
}

/// How a QP reads with the layout under test.
enum Trial {
    /// The driver has no reader for this QP.
    Unobserved,
    NoCapacity,
    Readable,
}

/// Reads a QP as the sampler would.
fn read_qp(search: &Search, driver: &dyn Driver, qp: Qp) -> Result<Trial, Miss> {
    let memory = search.memory;
    let (qp, Ok(mut ring)) = driver.open_ring(memory, &search.core()?, qp)? else {
        return Ok(Trial::Unobserved);
    };
    if ring.read(memory)?.ring.capacity == 0 {
        return Ok(Trial::NoCapacity);
    }
    ring.inspect(memory)?;
    if !qp.send_cq.is_null()
        && let Some(cq) = driver.open_cq(memory, qp.send_cq, &qp)?
    {
        cq.waiting(memory, cq.consumer_index(memory)?)?;
    }
    Ok(Trial::Readable)
}

/// The layout fits if some QP is readable, and reading fails for no more than half of them.
fn verbs_driver(search: &Search, module: &str, open: Open<dyn Driver>) -> Result<(), Miss> {
    let driver = open(
        &search.layout,
        search.host.symbols,
        search.memory.platform().page,
    )?;
    let mut tried = 0;
    let mut is_any_readable = false;
    let mut failures = Vec::new();
    for qp in search.kernel_qps(module)? {
        match read_qp(search, &*driver, qp) {
            Ok(Trial::Unobserved) => continue,
            // QP1 may leave its sending to other QPs.
            Ok(Trial::NoCapacity) if qp.qp_type == QpType::GSI => continue,
            Ok(Trial::NoCapacity) => {}
            Ok(Trial::Readable) => is_any_readable = true,
            Err(miss) => failures.push(miss),
        }
        tried += 1;
    }
    if tried == 0 {
        return Err(Miss::NoObjects("kernel QP"));
    }
    if 2 * failures.len() > tried {
        return Err(failures[0]);
    }
    demand(is_any_readable, "the QPs' send rings")
}

/// A connection's id starts with its device.
fn connections(search: &Search) -> Result<(), Miss> {
    let entry = search.layout.require("rdma_id_private.res")?;
    let ids = search.resources(ib_core::Table::ConnectionIds)?;
    let ids = some("connection", ids)?;
    let fit = most(ids, |(device, at)| {
        search.memory.pointer(at - entry) == Ok(device)
    });
    demand(fit, "the connections")
}
