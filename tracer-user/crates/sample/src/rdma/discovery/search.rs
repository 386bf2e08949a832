//! The live objects that can be reached with what is known so far.

use std::cell::OnceCell;

use qptrace_target::layout::{FieldSet, offsets};
use qptrace_target::xarray::Xarrays;
use qptrace_target::{KernelAddress, KernelMemory, Layout, MissingField, Symbols, Target};

use super::object::Object;
use super::{ATTEMPTS, Member, Miss};
use crate::rdma::ib_core::{Device, IbCore, Qp, Table};
use crate::rdma::netdev::{Netdev, Netdevs};
use crate::rdma::{DriverSpec, netdev_owners};

offsets! {
    /// The kernel's own structs, which drivers embed and cannot change.
    pub struct Landmarks in "vmlinux" {
        pub xarray_flags: "xarray.xa_flags",
        pub module_name: "module.name",
        pub mutex: "mutex",
        pub timer: "timer_list",
        pub timer_function: "timer_list.function",
        pub napi: "napi_struct",
        pub napi_poll: "napi_struct.poll",
        pub netdev_flags: "net_device.flags",
    }
}

pub const FIELDS: &[FieldSet] = &[Landmarks::FIELDS];

/// This many objects outvote the few that are changing, and can still be read in a moment.
const SAMPLES_PER_END: usize = 12;
const DEVICES_PER_DRIVER: usize = 4;
const IFF_UP: u64 = 1;

/// The node that is searched.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub target: &'a dyn Target,
    pub symbols: &'a Symbols,
    pub drivers: &'static [DriverSpec],
}

/// An interface of one of the drivers.
pub struct Link {
    pub netdev: Netdev,
    pub module: &'static str,
    pub is_up: bool,
}

/// What a step of discovery works with: the node, and the layout as far as it is known.
pub struct Search<'a> {
    pub memory: &'a dyn KernelMemory,
    pub host: Host<'a>,
    pub layout: Layout,
    qps: OnceCell<Vec<(Device, Qp)>>,
    netdevs: OnceCell<Vec<Link>>,
}

/// Keeps the oldest and the newest of a table's entries, since a large table is mostly one job's.
pub fn both_ends<T>(mut entries: Vec<T>) -> Vec<T> {
    if entries.len() > 2 * SAMPLES_PER_END {
        entries.drain(SAMPLES_PER_END..entries.len() - SAMPLES_PER_END);
    }
    entries
}

fn cached<T>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T, Miss>) -> Result<&T, Miss> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}

impl<'a> Search<'a> {
    pub fn new(host: Host<'a>, layout: Layout) -> Self {
        Self {
            memory: host.target.memory(),
            host,
            layout,
            qps: OnceCell::new(),
            netdevs: OnceCell::new(),
        }
    }

    pub fn learn<'m>(&mut self, members: impl IntoIterator<Item = &'m Member>) {
        for member in members {
            self.layout.insert(member.path, member.field);
        }
    }

    /// Runs `step`. If it fails in a way that a changing object could explain, it runs again on
    /// fresh objects.
    pub fn attempt<T>(&mut self, step: impl Fn(&Self) -> Result<T, Miss>) -> Result<T, Miss> {
        for _ in 1..ATTEMPTS {
            match step(self) {
                Err(Miss::NoFit(_) | Miss::Ambiguous(..) | Miss::Unreadable(_)) => {
                    self.qps.take();
                    self.netdevs.take();
                }
                settled => return settled,
            }
        }
        step(self)
    }

    pub fn offset(&self, path: &'static str) -> Result<u32, Miss> {
        Ok(self.layout.require(path)?.offset)
    }

    pub fn landmarks(&self) -> Result<Landmarks, Miss> {
        Ok(Landmarks::resolve(&self.layout)?)
    }

    pub fn xarrays(&self) -> Result<Xarrays, Miss> {
        Ok(Xarrays::resolve(&self.layout)?)
    }

    pub fn object(&self, address: KernelAddress, len: u32) -> Object {
        Object::read(self.memory, address, len)
    }

    /// Whether the object that `at` points to begins with `value`.
    pub fn leads_to(&self, object: &Object, at: u32, value: KernelAddress) -> bool {
        let target = object.pointer(at);
        target.is_some_and(|target| self.memory.pointer(target) == Ok(value))
    }

    /// The addresses of the named functions, less any that the module lacks.
    pub fn functions(&self, module: &str, names: &[&str]) -> Vec<KernelAddress> {
        let address = |name: &&str| self.host.symbols.address(Some(module), name);
        names.iter().filter_map(address).collect()
    }

    /// The address of every `ib_device`. This needs no offset of that struct.
    pub fn device_addresses(&self) -> Result<Vec<KernelAddress>, Miss> {
        let table = self.host.symbols.address(Some("ib_core"), "devices");
        let table = table.ok_or(MissingField("ib_core's table of devices"))?;
        let entries = self.xarrays()?.entries(self.memory, table)?;
        Ok(entries.into_iter().map(|(_, address)| address).collect())
    }

    pub fn core(&self) -> Result<IbCore, Miss> {
        Ok(IbCore::new(&self.layout, self.host.symbols)?)
    }

    /// A few of each driver's devices.
    pub fn devices(&self) -> Result<Vec<Device>, Miss> {
        let mut devices = self.core()?.devices(self.memory)?;
        devices.sort_by_key(|device| device.module);
        let by_driver = devices.chunk_by(|a, b| a.module == b.module);
        let few = by_driver.flat_map(|devices| devices.iter().take(DEVICES_PER_DRIVER));
        Ok(few.cloned().collect())
    }

    /// The first device of one driver, for a step that searches the driver's struct for a device.
    pub fn first_device(&self, module: &str) -> Result<Option<KernelAddress>, Miss> {
        let devices = self.devices()?;
        let first = devices.iter().find(|device| device.module == Some(module));
        Ok(first.map(|device| device.address))
    }

    /// A sample of the resources in this table of each device. Each is given as its device and its
    /// `rdma_restrack_entry`.
    pub fn resources(&self, table: Table) -> Result<Vec<(KernelAddress, KernelAddress)>, Miss> {
        let core = self.core()?;
        let mut sample = Vec::new();
        for device in core.devices(self.memory)? {
            let entries = both_ends(core.resources(self.memory, &device, table)?);
            sample.extend(entries.into_iter().map(|(_, at)| (device.address, at)));
        }
        Ok(both_ends(sample))
    }

    /// A sample of the QPs.
    pub fn qps(&self) -> Result<&[(Device, Qp)], Miss> {
        let sample = || {
            let core = self.core()?;
            let mut sample = Vec::new();
            for device in self.devices()? {
                let listed = both_ends(core.qps(self.memory, &device)?).into_iter();
                let qps = listed.filter_map(|(_, address)| core.qp(self.memory, address).ok());
                sample.extend(qps.map(|qp| (device.clone(), qp)));
            }
            Ok(sample)
        };
        cached(&self.qps, sample).map(Vec::as_slice)
    }

    /// The sampled QPs that are on one driver's devices and belong to the kernel.
    pub fn kernel_qps(&self, module: &str) -> Result<Vec<Qp>, Miss> {
        let all = self.qps()?.iter();
        let wanted = all.filter(|(device, qp)| device.module == Some(module) && !qp.user);
        Ok(wanted.map(|(_, qp)| *qp).collect())
    }

    /// The interfaces that belong to any of the drivers.
    pub fn links(&self) -> Result<&[Link], Miss> {
        let list = || {
            let netdevs = Netdevs::new(&self.layout, self.host.symbols)?;
            let owners = netdev_owners(self.host.drivers, self.host.symbols);
            let flags = self.landmarks().ok().map(|marks| marks.netdev_flags);
            let link = |address| {
                let module = *owners.get(&netdevs.ops(self.memory, address).ok()?)?;
                let netdev = netdevs.read(self.memory, address).ok()?;
                let flags = self.memory.optional(address, flags).ok().flatten();
                let is_up = flags.is_some_and(|flags| flags & IFF_UP != 0);
                Some(Link {
                    netdev,
                    module,
                    is_up,
                })
            };
            let all = netdevs.list(self.memory)?;
            Ok(all.into_iter().filter_map(link).collect())
        };
        cached(&self.netdevs, list).map(Vec::as_slice)
    }
}
