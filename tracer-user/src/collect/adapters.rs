//! Each adapter's description, its health, and the questions that are out to it.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use super::ports::{self, Answer};
use super::sampler::Pass;
use super::{IpoibModes, sysfs};
use crate::drivers::ib_core::Device;
use crate::target::KernelAddress;
use crate::target::live::clock;
use crate::trace::{Adapter, BootTime, DeviceFault, Record};

/// A sick adapter is asked about a port no more often than this, however many queues stop.
const BETWEEN_QUESTIONS: Duration = Duration::from_secs(5);

struct Known {
    address: KernelAddress,
    adapter: Adapter,
    stated: Option<Adapter>,
    fault: Option<DeviceFault>,
}

pub struct Adapters {
    wants_versions: bool,
    known: BTreeMap<String, Known>,
    questions: BTreeMap<(String, Option<u32>), (BootTime, JoinHandle<()>)>,
    answers: (Sender<Answer>, Receiver<Answer>),
}

pub fn describe(device: &Device) -> Adapter {
    Adapter {
        device: device.name.clone(),
        driver: device.module.map(str::to_owned),
        pci_address: sysfs::bus_address(&device.name),
        ..Adapter::default()
    }
}

impl Adapters {
    pub fn new(wants_versions: bool) -> Self {
        Self {
            wants_versions,
            known: BTreeMap::new(),
            questions: BTreeMap::new(),
            answers: mpsc::channel(),
        }
    }

    pub fn pass<'a>(
        &mut self,
        pass: &Pass,
        devices: impl Iterator<Item = &'a Device>,
        mut ipoib_modes: IpoibModes,
        records: &mut Vec<Record>,
    ) {
        let mut before = std::mem::take(&mut self.known);
        for device in devices {
            let known = before
                .remove(&device.name)
                .filter(|known| known.address == device.address);
            let is_new = known.is_none();
            let mut known = known.unwrap_or_else(|| Known {
                address: device.address,
                adapter: describe(device),
                stated: None,
                fault: None,
            });
            known.adapter.ipoib = ipoib_modes.remove(&device.name).unwrap_or_default();
            // A failed read is no news of recovery.
            let fault = pass
                .node
                .driver(device)
                .and_then(|driver| driver.fault(pass.memory, device.address).ok());
            if let Some(fault) = fault.filter(|fault| is_new || *fault != known.fault) {
                known.fault.clone_from(&fault);
                let device = device.name.clone();
                records.push(Record::Health {
                    t: pass.t,
                    device,
                    fault,
                });
            }
            self.known.insert(device.name.clone(), known);
            if is_new && self.wants_versions {
                self.ask(&device.name, None);
            }
        }
        self.take_answers(records);
        for known in self
            .known
            .values_mut()
            .filter(|known| known.stated.as_ref() != Some(&known.adapter))
        {
            known.stated = Some(known.adapter.clone());
            records.push(Record::Adapter(Box::new(known.adapter.clone())));
        }
    }

    pub fn restate(&self, t: BootTime, records: &mut Vec<Record>) {
        for (device, known) in &self.known {
            records.push(Record::Adapter(Box::new(known.adapter.clone())));
            records.push(Record::Health {
                t,
                device: device.clone(),
                fault: known.fault.clone(),
            });
        }
    }

    fn take_answers(&mut self, records: &mut Vec<Record>) {
        for answer in self.answers.1.try_iter() {
            match answer {
                Answer::Port(reading) => records.push(Record::Port(Box::new(reading))),
                Answer::Versions {
                    device,
                    firmware,
                    board,
                } => {
                    if let Some(known) = self.known.get_mut(&device) {
                        (known.adapter.firmware, known.adapter.board) = (firmware, board);
                    }
                }
            }
        }
    }

    pub fn ask_about_port(&mut self, device: &str, port: u32) {
        self.ask(device, Some(port));
    }

    pub fn awaits_ports(&self) -> bool {
        self.questions
            .iter()
            .any(|((_, port), (_, helper))| port.is_some() && !helper.is_finished())
    }

    /// An adapter that its driver has given up on is left alone.
    fn ask(&mut self, device: &str, port: Option<u32>) {
        let (key, now) = ((device.to_owned(), port), clock::now());
        let is_recent = |(at, helper): &(BootTime, JoinHandle<()>)| {
            !helper.is_finished() || now.since(*at) < BETWEEN_QUESTIONS
        };
        if self
            .known
            .get(device)
            .is_some_and(|known| known.fault.is_none())
            && !self.questions.get(&key).is_some_and(is_recent)
            && let Ok(helper) = ports::ask(device, port, self.answers.0.clone())
        {
            self.questions.insert(key, (now, helper));
        }
    }
}
