//! The struct layouts of the kernel and of the loaded RDMA modules, kept up as objects appear.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::sysfs;
use crate::discover::{self, Host, Miss, Resolver, Sources, Urgency};
use crate::drivers;
use crate::target::btf::Btf;
use crate::target::live::clock;
use crate::target::{KernelMemory, Layout, Symbols, modules};
use crate::trace::{BootTime, Module};

/// A round is followed by this many times its length without one.
const REST: u32 = 50;
/// The least rest where only BTF remains to be checked.
const LONG_REST: Duration = Duration::from_secs(1);

pub struct Layouts {
    pub layout: Layout,
    pub modules: Vec<Module>,
    /// By module: what was searched for in vain, and why.
    pub misses: BTreeMap<String, Vec<Miss>>,
    pub vmlinux: Arc<Btf>,
    /// fentry needs these.
    pub module_btf: BTreeMap<&'static str, Btf>,
    pub resolver: Resolver,
    is_core_out_of_tree: bool,
    next_round: Option<BootTime>,
}

/// What a round changed.
pub struct Revision {
    /// The modules for which an offset that may have been in use no longer holds.
    pub corrected: Vec<&'static str>,
    /// Only the indexes of netdev queues were among those.
    pub is_only_netdev_indexes: bool,
}

impl Layouts {
    /// Nothing is known of the modules until the first [`Self::revise`].
    pub fn new(
        loaded: &[&'static str],
        sources: &Sources,
        vmlinux: Option<Arc<Btf>>,
    ) -> Result<Self> {
        let vmlinux = match vmlinux {
            Some(vmlinux) => vmlinux,
            None => Arc::new(Btf::of_running("vmlinux", None).context(
                "cannot read /sys/kernel/btf/vmlinux; the kernel must be built with CONFIG_DEBUG_INFO_BTF",
            )?),
        };
        let module_btf: BTreeMap<_, _> = loaded
            .iter()
            .filter(|_| !sources.no_btf)
            .filter_map(|&name| Some((name, Btf::of_running(name, Some(vmlinux.clone())).ok()?)))
            .collect();
        let mut kernel = Layout::default();
        for set in drivers::field_sets().chain(discover::FIELDS) {
            if set.module == "vmlinux" {
                kernel.add(set, |path| vmlinux.field(path));
            }
        }
        let describe = |name: &&str| {
            let module = modules::describe(name);
            let lookup = if module.out_of_tree {
                Btf::own_field
            } else {
                Btf::field
            };
            let fields = module_btf.get(name).map(|btf| {
                let paths = drivers::paths_of(name);
                paths
                    .filter_map(|path| Some((path, lookup(btf, path)?)))
                    .collect()
            });
            (module, fields)
        };
        Ok(Self {
            resolver: Resolver::new(kernel, loaded.iter().map(describe).collect(), sources),
            layout: Layout::default(),
            modules: Vec::new(),
            misses: BTreeMap::new(),
            vmlinux,
            module_btf,
            is_core_out_of_tree: modules::describe(drivers::ib_core::MODULE).out_of_tree,
            next_round: Some(BootTime::default()),
        })
    }

    /// Searches and checks again if that is due. `None` if nothing changed.
    pub fn revise(&mut self, memory: &dyn KernelMemory, symbols: &Symbols) -> Option<Revision> {
        let started = clock::now();
        self.next_round.filter(|due| started >= *due)?;
        let urgency = self.resolver.settle(Host {
            memory,
            symbols,
            is_core_out_of_tree: self.is_core_out_of_tree,
            device_names: &sysfs::rdma_devices,
        });
        let rest = clock::now().since(started) * REST;
        self.next_round = match urgency {
            Urgency::Never => None,
            Urgency::Eventually => Some(started + rest.max(LONG_REST)),
            // The first round does nearly all of the work, and is no measure of the next.
            Urgency::Soon if !self.layout.is_empty() => Some(started + rest),
            Urgency::Soon | Urgency::BeforeEachUse => Some(started),
        };

        let (layout, modules) = (self.resolver.layout(), self.resolver.modules());
        let misses = self.resolver.misses();
        if (&layout, &modules, &misses) == (&self.layout, &self.modules, &self.misses) {
            return None;
        }
        let offset = |layout: &Layout, path| layout.get(path).map(|field| field.offset);
        let was_wrong = |path: &&'static str| {
            offset(&self.layout, path).is_some_and(|old| offset(&layout, path) != Some(old))
        };
        let mut corrected = drivers::modules();
        corrected.retain(|module| drivers::paths_of(module).any(|path| was_wrong(&path)));
        let mut wrong = corrected
            .iter()
            .flat_map(|module| drivers::paths_of(module))
            .filter(was_wrong);
        let revision = Revision {
            is_only_netdev_indexes: wrong.all(|path| discover::NETDEV_INDEXES.contains(&path)),
            corrected: corrected.clone(),
        };
        drop(wrong);
        (self.layout, self.modules, self.misses) = (layout, modules, misses);
        Some(revision)
    }

    /// Nothing that was known holds any more, and nothing more can be learnt.
    pub fn abandon(&mut self) {
        self.modules.clear();
        self.next_round = None;
    }

    /// Whether all that the module's layout lacks is objects to be learnt from.
    pub fn awaits_objects(&self, module: &str) -> bool {
        let misses = self.misses.get(module);
        misses.is_some_and(|all| all.iter().all(|miss| matches!(miss, Miss::NoObjects(_))))
    }
}
