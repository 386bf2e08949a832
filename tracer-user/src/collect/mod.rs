//! Loading, attaching, sampling and coverage: everything that produces [`Record`]s.

mod adapters;
#[cfg(any(test, feature = "synthetic"))]
#[allow(clippy::unwrap_used)]
pub mod fake;
mod layouts;
mod node;
pub mod ports;
pub mod preflight;
mod probes;
pub mod reach;
mod sampler;
pub mod sysfs;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use self::adapters::Adapters;
pub use self::node::read_symbols;
use self::node::{LoadedModules, Node};
pub use self::probes::Attach;
use self::probes::Probes;
use self::sampler::Sampler;
pub use self::sampler::Selection;
use crate::discover::Sources;
use crate::drivers::{self, ib_core};
use crate::target::live::clock;
use crate::target::live::kmsg::Kmsg;
use crate::target::modules;
use crate::target::peek::{self, LiveMemory};
use crate::trace::{
    BlindSpot, BootTime, Coverage, Event, FORMAT, Header, Record, Settings, millis,
};

/// Hit counts change all the time, and are not worth a record on every pass.
const COVERAGE_PERIOD: Duration = Duration::from_secs(5);
const MESSAGES_PER_PASS: usize = 2_000;
const BACKLOG_MESSAGES: usize = 100_000;

#[derive(Clone)]
pub struct Options {
    pub settings: Settings,
    pub selection: Selection,
    pub layouts: Sources,
    pub attach: Attach,
    pub exact_errors: bool,
    /// A trace is being saved, so the kernel's log and the adapters' versions are wanted.
    pub recording: bool,
}

pub struct Collector {
    options: Options,
    memory: LiveMemory,
    node: Node,
    /// The modules that the node was last opened for, whether or not that worked.
    modules: LoadedModules,
    probes: Option<Probes>,
    sampler: Sampler,
    adapters: Adapters,
    kmsg: Option<Kmsg>,
    coverage: (BootTime, Coverage),
    started: BootTime,
    /// What the user should hear of once, and that no record states.
    warnings: Vec<String>,
}

impl Collector {
    pub fn start(options: Options) -> Result<Self> {
        let started = clock::now();
        let loaded = LoadedModules::now();
        let symbols = read_symbols()?;
        let memory = peek::open(&symbols)?;
        let node = Node::open(&loaded, (symbols, &memory), &options.layouts, None)?;
        let mut warnings = Vec::new();
        let probes = match options.attach {
            Attach::None => None,
            attach => Probes::new(
                attach,
                options.exact_errors,
                &node,
                node.count_kernel_qps(&memory),
            )
            .map_err(|error| warnings.push(format!("{error:#}; the rings are still sampled")))
            .ok(),
        };
        let kmsg = options.recording.then(Kmsg::open).and_then(|kmsg| {
            let warn =
                |error| warnings.push(format!("the trace will lack the kernel's log: {error}"));
            kmsg.map_err(warn).ok()
        });
        Ok(Self {
            sampler: Sampler::new(options.selection.clone(), options.settings),
            adapters: Adapters::new(options.recording),
            coverage: Default::default(),
            modules: loaded,
            options,
            memory,
            node,
            probes,
            kmsg,
            started,
            warnings,
        })
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        self.warnings
            .extend(self.node.layouts.resolver.take_warnings());
        std::mem::take(&mut self.warnings)
    }

    pub fn reach(&self) -> Vec<reach::Reach> {
        reach::of(&self.node)
    }

    pub fn header(&self) -> Header {
        let kernel = |name| modules::read_text(format!("/proc/sys/kernel/{name}"));
        let devices = self.node.devices(&self.memory).unwrap_or_default();
        Header {
            format: FORMAT,
            tool_version: env!("CARGO_PKG_VERSION").to_owned(),
            command_line: std::env::args_os()
                .map(|word| word.to_string_lossy().into_owned())
                .collect(),
            host: kernel("hostname").unwrap_or_default(),
            kernel: kernel("osrelease").unwrap_or_default(),
            taint: kernel("tainted").and_then(|taint| taint.parse().ok()),
            started: self.started,
            wall_offset_ns: clock::wall_offset_ns(),
            settings: self.options.settings,
            modules: self.node.layouts.modules.clone(),
            adapters: devices
                .iter()
                .filter(|device| self.options.selection.has_device(&device.name))
                .map(adapters::describe)
                .collect(),
            hooks: self.probes.as_ref().map(Probes::hooks).unwrap_or_default(),
            piece: 0,
        }
    }

    /// What was so before we came.
    pub fn opening_records(&mut self) -> Vec<Record> {
        let mut records: Vec<_> = sysfs::unbound_cards()
            .into_iter()
            .map(Record::UnboundCard)
            .collect();
        if let Some(kmsg) = &mut self.kmsg {
            kmsg.read_into(&mut records, BACKLOG_MESSAGES);
        }
        records
    }

    /// Looks at everything once. The records end with the pass's tick.
    pub fn pass(&mut self, is_last: bool, records: &mut Vec<Record>) {
        self.memory.forget_mappings();
        self.follow_modules(records);
        self.follow_layouts(records);
        let t = clock::now();
        let mut blind_spots = self.node.blind_spots.clone();
        let devices = self.node.devices(&self.memory);
        let pass = sampler::Pass {
            t,
            memory: &self.memory,
            node: &self.node,
            devices: devices.as_deref().map_err(|error| *error),
            jiffies: self.memory.raw().jiffies(),
        };
        self.sampler
            .pass(&pass, self.probes.as_mut(), records, &mut blind_spots);
        if let Some(probes) = self.probes.as_mut().filter(|_| !is_last) {
            probes.keep_pace(t);
        }
        if let Ok(devices) = &devices {
            let selected = devices
                .iter()
                .filter(|device| self.options.selection.has_device(&device.name));
            let modes = self.sampler.ipoib_modes();
            self.adapters.pass(&pass, selected, modes, records);
        }
        if let Some(kmsg) = &mut self.kmsg {
            kmsg.read_into(records, MESSAGES_PER_PASS);
        }
        self.state_coverage(t, is_last, blind_spots, records);
        let took_us = clock::now().since(t).as_micros() as u64;
        records.push(Record::Tick { t, took_us });
    }

    /// All that still holds, so that a trace can be read from here on.
    pub fn frame(&self, dropped: u64) -> Vec<Record> {
        let (t, mut records) = (clock::now(), Vec::new());
        self.sampler.restate(t, dropped, &mut records);
        self.adapters.restate(t, &mut records);
        records.push(Record::Modules {
            modules: self.node.layouts.modules.clone(),
        });
        records.push(Record::Coverage(Box::new(self.coverage.1.clone())));
        records
    }

    /// Has a port's state and counters read, if that can be done without waiting for it.
    pub fn ask_about_port(&mut self, device: &str, port: u32) {
        self.adapters.ask_about_port(device, port);
    }

    /// Whether a reading that was asked for may still come.
    pub fn awaits_ports(&self) -> bool {
        self.adapters.awaits_ports()
    }

    fn follow_modules(&mut self, records: &mut Vec<Record>) {
        let loaded = LoadedModules::now();
        if loaded == self.modules {
            return;
        }
        let t = clock::now();
        let changed = loaded.changed_since(&self.modules);
        self.modules = loaded;
        let vmlinux = Some(self.node.layouts.vmlinux.clone());
        let open = |symbols| {
            Node::open(
                &self.modules,
                (symbols, &self.memory),
                &self.options.layouts,
                vmlinux,
            )
        };
        match read_symbols().and_then(open) {
            Ok(node) => self.node = node,
            Err(error) => self.node.go_blind(format!("{error:#}")),
        }
        self.reattach(t, &changed, records);
    }

    /// Objects that have appeared may have shown more of a layout, or shown it to be wrong.
    fn follow_layouts(&mut self, records: &mut Vec<Record>) {
        let t = clock::now();
        if let Some(revision) = self.node.revise(&self.memory) {
            self.sampler.reopen(&self.node, &self.memory, &revision);
            let mut stale = revision.corrected;
            // Every driver's probes read the core's structs.
            if stale.contains(&ib_core::MODULE) {
                stale = drivers::modules();
            }
            self.reattach(t, &stale, records);
        }
    }

    /// Makes the probes on the `changed` modules anew, and those that could not be made before.
    fn reattach(&mut self, t: BootTime, changed: &[&str], records: &mut Vec<Record>) {
        if let Some(probes) = &mut self.probes {
            probes.follow(&self.node, changed);
        }
        if !changed.is_empty() {
            let event = Event::Reattached {
                modules: changed.iter().copied().map(str::to_owned).collect(),
                took_ms: millis(clock::now().since(t)),
            };
            records.push(Record::Event {
                t,
                event: Box::new(event),
            });
        }
        records.push(Record::Modules {
            modules: self.node.layouts.modules.clone(),
        });
    }

    fn state_coverage(
        &mut self,
        t: BootTime,
        is_last: bool,
        blind_spots: Vec<BlindSpot>,
        records: &mut Vec<Record>,
    ) {
        let (stated_at, stated) = &self.coverage;
        let queues_left_out = self.sampler.left_out();
        let is_news = records
            .iter()
            .any(|record| matches!(record, Record::Modules { .. }))
            || stated.blind_spots != blind_spots
            || stated.queues_left_out != queues_left_out;
        if !(is_last || is_news || t.since(*stated_at) >= COVERAGE_PERIOD) {
            return;
        }
        let hooks = self.probes.as_ref().map(Probes::hooks).unwrap_or_default();
        let missed: u64 = hooks.iter().filter_map(|hook| hook.missed).sum();
        let coverage = Coverage {
            lost_events: missed + self.probes.as_ref().map_or(0, Probes::lost),
            hooks,
            blind_spots,
            queues_left_out,
        };
        if coverage != *stated {
            records.push(Record::Coverage(Box::new(coverage.clone())));
        }
        self.coverage = (t, coverage);
    }
}

/// Each device's IPoIB interfaces, with their modes.
type IpoibModes = BTreeMap<String, BTreeMap<String, String>>;
