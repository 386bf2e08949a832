//! The readers for the modules that are loaded now, and what stands in the way of the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;

use super::layouts::{Layouts, Revision};
use crate::discover::Sources;
use crate::drivers::ib_core::{self, Device, IbCore};
use crate::drivers::ipoib::{self, Ipoib};
use crate::drivers::mlx5::netdev::{self as mlx5_netdev, Mlx5Netdevs};
use crate::drivers::netdev::{self, Netdevs};
use crate::drivers::rdma_cm::RdmaCm;
use crate::drivers::{self, DRIVERS, Driver, hooks};
use crate::target::btf::Btf;
use crate::target::peek::LiveMemory;
use crate::target::{
    KernelAddress, KernelMemory, MissingField, ReadResult, Symbols, modules, process,
};
use crate::trace::BlindSpot;

pub fn read_symbols() -> Result<Symbols> {
    let hooks = hooks::KERNEL_HOOKS.iter().map(|hook| hook.function);
    let names: Vec<_> = hooks
        .chain(LiveMemory::SYMBOLS)
        .chain(process::SYMBOLS)
        .chain([netdev::NAMESPACES])
        .collect();
    Symbols::read(&names, &drivers::modules())
}

#[derive(PartialEq)]
pub struct LoadedModules(BTreeMap<&'static str, u64>);

impl LoadedModules {
    pub fn now() -> Self {
        let loaded = |name| Some((name, modules::incarnation(name)?));
        Self(drivers::modules().into_iter().filter_map(loaded).collect())
    }

    pub fn changed_since(&self, before: &Self) -> Vec<&'static str> {
        let mut changed = drivers::modules();
        changed.retain(|name| self.0.get(name) != before.0.get(name));
        changed
    }
}

/// A reader, or why there is none although its module is loaded.
pub type Reader<T> = Result<T, String>;

pub struct Node {
    pub layouts: Layouts,
    pub symbols: Symbols,
    pub core: Option<IbCore>,
    pub drivers: BTreeMap<&'static str, Reader<Box<dyn Driver>>>,
    pub netdevs: Option<Netdevs>,
    pub ipoib: Reader<Ipoib>,
    pub ipoib_ops: Vec<KernelAddress>,
    pub mlx5_netdevs: Reader<Mlx5Netdevs>,
    pub ethernet_ops: Vec<KernelAddress>,
    pub rdma_cm: Option<RdmaCm>,
    pub blind_spots: Vec<BlindSpot>,
}

fn explained<T>(layouts: &Layouts, module: &str, reader: Result<T, MissingField>) -> Reader<T> {
    reader.map_err(|missing| {
        let why = match layouts.misses.get(module).and_then(|misses| misses.first()) {
            Some(miss) if layouts.awaits_objects(module) => {
                return format!("cannot discover {module}'s struct layout: {miss}");
            }
            Some(miss) => miss.to_string(),
            None => missing.to_string(),
        };
        format!("cannot read {module}'s struct layout: {why}; run \"qptrace layout --help\"")
    })
}

impl Node {
    pub fn open(
        loaded: &LoadedModules,
        (symbols, memory): (Symbols, &dyn KernelMemory),
        sources: &Sources,
        vmlinux: Option<Arc<Btf>>,
    ) -> Result<Self> {
        let names: Vec<_> = loaded.0.keys().copied().collect();
        let mut layouts = Layouts::new(&names, sources, vmlinux)?;
        layouts.revise(memory, &symbols);
        Ok(Self::with(layouts, symbols))
    }

    pub fn with(layouts: Layouts, symbols: Symbols) -> Self {
        let mut node = Self {
            layouts,
            core: None,
            drivers: BTreeMap::new(),
            netdevs: None,
            ipoib: Err(String::new()),
            ipoib_ops: ipoib::netdev_ops(&symbols),
            mlx5_netdevs: Err(String::new()),
            ethernet_ops: mlx5_netdev::ethernet_ops(&symbols),
            rdma_cm: None,
            blind_spots: Vec::new(),
            symbols,
        };
        node.make_readers();
        node
    }

    /// Takes up what has been learnt of the layouts since the last pass, if anything has.
    pub fn revise(&mut self, memory: &dyn KernelMemory) -> Option<Revision> {
        let revision = self.layouts.revise(memory, &self.symbols)?;
        self.make_readers();
        Some(revision)
    }

    fn make_readers(&mut self) {
        let (layouts, symbols) = (&self.layouts, &self.symbols);
        let layout = &layouts.layout;
        let mut blind_spots = Vec::new();
        let mut go_without = |reason| {
            blind_spots.push(BlindSpot {
                device: None,
                reason,
            })
        };
        let core = self
            .is_loaded(ib_core::MODULE)
            .then(|| explained(layouts, ib_core::MODULE, IbCore::new(layout, symbols)));
        self.core = core.and_then(|core| core.map_err(&mut go_without).ok());
        let drivers = DRIVERS.iter().filter(|spec| self.is_loaded(spec.module));
        self.drivers = drivers
            .map(|spec| {
                (
                    spec.module,
                    explained(layouts, spec.module, (spec.open)(layout, symbols)),
                )
            })
            .collect();
        self.netdevs = explained(layouts, "vmlinux", Netdevs::new(layout, symbols))
            .map_err(go_without)
            .ok();
        self.ipoib = explained(layouts, ipoib::MODULE, Ipoib::new(layout, symbols));
        self.mlx5_netdevs = explained(layouts, mlx5_netdev::MODULE, Mlx5Netdevs::new(layout));
        self.rdma_cm = RdmaCm::resolve(layout).ok();
        self.blind_spots = blind_spots;
    }

    /// The modules changed and could not be read again, so nothing that we knew of them holds.
    pub fn go_blind(&mut self, reason: String) {
        (self.core, self.netdevs) = (None, None);
        self.drivers.clear();
        self.layouts.abandon();
        self.blind_spots = vec![BlindSpot {
            device: None,
            reason,
        }];
    }

    /// Whether mlx5's netdev queues cannot be read only because none has been open to learn from.
    pub fn awaits_netdev_queues(&self) -> bool {
        self.mlx5_netdevs.is_err() && self.layouts.awaits_objects(mlx5_netdev::MODULE)
    }

    pub fn is_loaded(&self, module: &str) -> bool {
        self.layouts
            .modules
            .iter()
            .any(|loaded| loaded.name == module)
    }

    pub fn devices(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<Device>> {
        self.core
            .as_ref()
            .map_or(Ok(Vec::new()), |core| core.devices(memory))
    }

    /// No probe counts for a user QP, however many a job makes.
    pub fn count_kernel_qps(&self, memory: &dyn KernelMemory) -> usize {
        let count = |device| {
            let core = self.core.as_ref()?;
            let listed = core.qps(memory, &device).ok()?.into_iter();
            let qps = listed.filter_map(|(_, address)| core.qp(memory, address).ok());
            Some(qps.filter(|qp| !qp.user).count())
        };
        self.devices(memory)
            .into_iter()
            .flatten()
            .filter_map(count)
            .sum()
    }

    pub fn driver(&self, device: &Device) -> Option<&dyn Driver> {
        self.driver_or_reason(device).ok()
    }

    pub fn driver_or_reason(&self, device: &Device) -> Reader<&dyn Driver> {
        match device.module.and_then(|module| self.drivers.get(module)) {
            Some(driver) => driver.as_deref().map_err(String::clone),
            None => Err(format!(
                "qptrace cannot read the rings of {}",
                device.module.unwrap_or("this driver")
            )),
        }
    }
}
