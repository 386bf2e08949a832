//! The readers for the modules that are loaded now, and what stands in the way of the others.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use qptrace_target::btf::Btf;
use qptrace_target::{
    KernelAddress, KernelMemory, LoadedModules, MissingField, PageSize, ReadResult, Symbols, Target,
};
use qptrace_trace::BlindSpot;

use super::layouts::{Layouts, Revision};
use super::{DRIVERS, Sources};
use crate::rdma::ib_core::{self, Device, IbCore};
use crate::rdma::netdev::Netdevs;
use crate::rdma::netdev_state::NetdevStates;
use crate::rdma::port::Ports;
use crate::rdma::port_history::PortHistories;
use crate::rdma::rdma_cm::RdmaCm;
use crate::rdma::{Driver, DriverKind, NetdevDriver, UlpDriver, netdev_owners, representor_ops};

/// Each loaded module's reader, or why it has none.
type ByModule<T> = BTreeMap<&'static str, Result<Box<T>, String>>;

pub struct Readers {
    pub layouts: Layouts,
    pub symbols: Symbols,
    page: PageSize,
    /// The modules that the readers were last opened for, whether or not that worked.
    loaded: LoadedModules,
    pub netdev_owners: BTreeMap<KernelAddress, &'static str>,
    pub representor_ops: Vec<KernelAddress>,
    pub core: Option<IbCore>,
    pub ports: Result<Ports, String>,
    pub port_histories: Option<PortHistories>,
    pub netdev_states: Result<NetdevStates, String>,
    pub rdma_cm: Option<RdmaCm>,
    pub netdevs: Option<Netdevs>,
    pub verbs: ByModule<dyn Driver>,
    pub ulps: ByModule<dyn UlpDriver>,
    netdev_drivers: ByModule<dyn NetdevDriver>,
    pub blind_spots: Vec<BlindSpot>,
}

/// Turns a reader's lack of a field into a sentence for the user.
fn explained<T>(
    layouts: &Layouts,
    module: &str,
    reader: Result<T, MissingField>,
) -> Result<T, String> {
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

/// Keeps only the modules that the RDMA core's and the drivers' readers depend on.
fn of_drivers(mut loaded: LoadedModules) -> LoadedModules {
    static OURS: LazyLock<Vec<&str>> = LazyLock::new(super::modules);
    loaded.retain(|module, _| OURS.contains(module));
    loaded
}

impl Readers {
    /// `vmlinux` is the kernel's BTF, if that was read before.
    pub fn open(target: &dyn Target, sources: &Sources, vmlinux: Option<Arc<Btf>>) -> Result<Self> {
        let loaded = of_drivers(target.loaded_modules());
        let symbols = target.symbols()?;
        let mut readers = Self {
            layouts: Layouts::new(target, &loaded, sources, vmlinux)?,
            netdev_owners: netdev_owners(DRIVERS, &symbols),
            representor_ops: representor_ops(DRIVERS, &symbols),
            symbols,
            page: target.platform().page,
            loaded,
            core: None,
            ports: Err(String::new()),
            port_histories: None,
            netdev_states: Err(String::new()),
            rdma_cm: None,
            netdevs: None,
            verbs: ByModule::new(),
            ulps: ByModule::new(),
            netdev_drivers: ByModule::new(),
            blind_spots: Vec::new(),
        };
        readers.layouts.revise(target, &readers.symbols);
        readers.open_with_current_layout();
        Ok(readers)
    }

    /// Opens the readers anew if modules have come or gone, and returns the names of those modules.
    pub fn follow_modules(
        &mut self,
        target: &dyn Target,
        loaded: LoadedModules,
        sources: &Sources,
    ) -> Option<Vec<&'static str>> {
        let loaded = of_drivers(loaded);
        if loaded == self.loaded {
            return None;
        }
        let before = std::mem::replace(&mut self.loaded, loaded);
        match Self::open(target, sources, Some(self.layouts.vmlinux.clone())) {
            Ok(readers) => *self = readers,
            // Nothing that we knew of the modules holds.
            Err(error) => {
                self.core = None;
                self.netdevs = None;
                self.verbs.clear();
                self.layouts.abandon();
                self.blind_spots = vec![blind_spot(None, format!("{error:#}"))];
            }
        }
        let mut changed = super::modules();
        changed.retain(|name| self.loaded.get(name) != before.get(name));
        Some(changed)
    }

    /// Takes up what has been learnt of the layouts since the last pass, if anything has.
    pub fn revise(&mut self, target: &dyn Target) -> Option<Revision> {
        let revision = self.layouts.revise(target, &self.symbols)?;
        self.open_with_current_layout();
        Some(revision)
    }

    fn open_with_current_layout(&mut self) {
        self.open_drivers();
        self.open_common_readers();
    }

    fn open_drivers(&mut self) {
        let layouts = &self.layouts;
        let layout = &layouts.layout;
        for driver in DRIVERS {
            let module = driver.module;
            if !self.is_loaded(module) {
                continue;
            }
            match &driver.kind {
                DriverKind::Verbs(open) => {
                    let reader = open(layout, &self.symbols, self.page);
                    self.verbs
                        .insert(module, explained(layouts, module, reader));
                }
                DriverKind::Netdev(spec, _) => {
                    let reader = (spec.open)(layout, &self.symbols, self.page);
                    self.netdev_drivers
                        .insert(module, explained(layouts, module, reader));
                }
                DriverKind::Ulp(spec) => {
                    let reader = (spec.open)(layout, &self.symbols, self.page);
                    self.ulps.insert(module, explained(layouts, module, reader));
                }
            }
        }
    }

    /// Opens the readers of the RDMA core and of the network stack. Without the first two, whole
    /// devices are out of sight.
    fn open_common_readers(&mut self) {
        let layouts = &self.layouts;
        let layout = &layouts.layout;
        let symbols = &self.symbols;
        let mut blind_spots = Vec::new();
        self.core = None;
        if self.is_loaded(ib_core::MODULE) {
            match explained(layouts, ib_core::MODULE, IbCore::new(layout, symbols)) {
                Ok(core) => self.core = Some(core),
                Err(reason) => blind_spots.push(blind_spot(None, reason)),
            }
        }
        self.netdevs = None;
        match explained(layouts, "vmlinux", Netdevs::new(layout, symbols)) {
            Ok(netdevs) => self.netdevs = Some(netdevs),
            Err(reason) => blind_spots.push(blind_spot(None, reason)),
        }
        self.ports = explained(layouts, ib_core::MODULE, Ports::resolve(layout));
        self.port_histories = PortHistories::new(layout, symbols);
        self.netdev_states = explained(layouts, "vmlinux", NetdevStates::resolve(layout));
        self.rdma_cm = RdmaCm::resolve(layout).ok();
        self.blind_spots = blind_spots;
    }

    pub fn is_loaded(&self, module: &str) -> bool {
        self.layouts
            .modules
            .iter()
            .any(|loaded| loaded.name == module)
    }

    pub fn devices(&self, memory: &dyn KernelMemory) -> ReadResult<Vec<Device>> {
        let core = self.core.as_ref();
        core.map_or(Ok(Vec::new()), |core| core.devices(memory))
    }

    /// The reader of a verbs driver, or why there is none.
    pub fn driver(&self, module: Option<&str>) -> Result<&dyn Driver, String> {
        match module.and_then(|module| self.verbs.get(module)) {
            Some(driver) => driver.as_deref().map_err(String::clone),
            None => {
                let name = module.unwrap_or("this driver");
                Err(format!("qptrace cannot read the rings of {name}"))
            }
        }
    }

    /// The reader of a module's netdev queues, or why there is none. `None` if the module has no
    /// such queues, or none has been open yet to learn their layout from.
    pub fn netdev_driver(&self, module: &str) -> Option<Result<&dyn NetdevDriver, String>> {
        let driver = self.netdev_drivers.get(module)?;
        let is_early = driver.is_err() && self.layouts.awaits_objects(module);
        (!is_early).then(|| driver.as_deref().map_err(String::clone))
    }
}

pub fn blind_spot(device: Option<&str>, reason: String) -> BlindSpot {
    let device = device.map(str::to_owned);
    BlindSpot { device, reason }
}
