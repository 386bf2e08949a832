//! The real sampler, on kernel memory that a test has made.

use std::sync::Arc;

use super::layouts::Layouts;
use super::node::Node;
use super::sampler::{Pass, Sampler, Selection};
use crate::drivers::ib_core;
use crate::target::btf::Btf;
use crate::target::{KernelMemory, Layout, Symbols};
use crate::trace::{BootTime, Module, Record, Settings};

pub struct FakeCollector {
    node: Node,
    sampler: Sampler,
    now: BootTime,
}

impl FakeCollector {
    /// `symbols` must have the RDMA core's table of devices.
    pub fn new(layout: Layout, symbols: Symbols, driver: &str) -> Self {
        let no_types = [0x1_eb9f_u32, 24, 0, 0, 0, 0]
            .map(u32::to_le_bytes)
            .concat();
        let module = |name: &str| Module {
            name: name.to_owned(),
            ..Module::default()
        };
        let vmlinux = Btf::parse(&no_types, None).map(Arc::new);
        let mut layouts = Layouts::new(&[], &Default::default(), vmlinux).unwrap();
        layouts.layout = layout;
        layouts.modules = vec![module(ib_core::MODULE), module(driver)];
        let everything = Selection {
            devices: vec![],
            lqpns: vec![],
            pids: vec![],
            max_queues: usize::MAX,
        };
        Self {
            node: Node::with(layouts, symbols),
            sampler: Sampler::new(everything, Settings::default()),
            now: BootTime::default(),
        }
    }

    /// The next pass, one interval after the last.
    pub fn pass(&mut self, memory: &dyn KernelMemory) -> Vec<Record> {
        self.now = self.now + Settings::default().interval();
        let (t, devices) = (self.now, self.node.devices(memory).unwrap());
        let pass = Pass {
            t,
            memory,
            node: &self.node,
            devices: Ok(&devices),
            jiffies: Default::default(),
        };
        let mut records = Vec::new();
        self.sampler
            .pass(&pass, None, &mut records, &mut Vec::new());
        records.push(Record::Tick { t, took_us: 0 });
        records
    }
}
