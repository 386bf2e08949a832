//! Keeps what the kernel's log tells of cards, interfaces and CQs, from before the run and during it.

use std::collections::BTreeMap;

use qptrace_explain::{CardNews, KernelNews, KernelNewsReader};
use qptrace_target::PciFunction;
use qptrace_trace::{BootTime, Logged, LoggedError, NoDriver, Record};

use super::{Pass, Selection};
use crate::drivers::is_rdma_pci_driver;
use crate::rdma::pci;

/// No real node has more interfaces, cards and overrun CQs than this in its log.
const MOST_NAMES: usize = 4096;

#[derive(Default)]
struct Card {
    /// Set if the last message of the card's driver tells of a failed probe.
    failed_probe: Option<NoDriver>,
    last_fatal_error: Option<FatalError>,
}

struct FatalError {
    t: BootTime,
    driver: String,
    /// True if the driver has started the card again since.
    has_restarted: bool,
}

/// A message that a CQ has overrun.
pub struct Overrun {
    pub t: BootTime,
    /// A PCI address, or a device's name.
    pub device: String,
    pub cqn: u32,
    /// True if the message was logged before the run.
    pub is_old: bool,
}

#[derive(Default)]
pub struct KernelLogFacts {
    reader: KernelNewsReader,
    overruns: Vec<Overrun>,
    oldest_message: Option<BootTime>,
    /// The last transmit timeout of each interface.
    timeouts: BTreeMap<String, BootTime>,
    /// The cards, by PCI address.
    cards: BTreeMap<String, Card>,
    /// The names of the devices in the last pass. `None` if a record is due whatever they are.
    last_devices: Option<Vec<String>>,
    has_read_backlog: bool,
}

impl KernelLogFacts {
    /// `lag_ns` is how far the log's clock is behind ours.
    pub fn read(&mut self, records: &[Record], lag_ns: i64) {
        for record in records {
            let Record::KernelMessage {
                t: logged, text, ..
            } = record
            else {
                continue;
            };
            let t = BootTime(logged.0.saturating_add_signed(lag_ns));
            // The first messages of a boot have no time yet. They show that the log is whole.
            self.oldest_message
                .get_or_insert(if logged.0 == 0 { *logged } else { t });
            if let Some(news) = self.reader.read(text) {
                self.note(t, news);
            }
        }
        self.has_read_backlog = true;
    }

    fn note(&mut self, t: BootTime, news: KernelNews) {
        if self.timeouts.len() + self.cards.len() + self.overruns.len() > MOST_NAMES {
            return;
        }
        match news {
            KernelNews::TxTimeout { netdev } => {
                self.timeouts.insert(netdev, t);
            }
            KernelNews::Card {
                address,
                driver,
                news,
            } => {
                if is_rdma_pci_driver(&driver) {
                    self.note_card(t, address, driver, news);
                }
            }
            KernelNews::CqOverrun { device, cqn } => {
                let is_old = !self.has_read_backlog;
                self.overruns
                    .retain(|known| known.device != device || known.cqn != cqn);
                self.overruns.push(Overrun {
                    t,
                    device,
                    cqn,
                    is_old,
                });
            }
        }
    }

    fn note_card(&mut self, t: BootTime, address: String, driver: String, news: CardNews) {
        let card = self.cards.entry(address).or_default();
        card.failed_probe = None;
        match news {
            CardNews::ProbeFailed(errno) => {
                card.failed_probe = Some(NoDriver::ProbeFailed { t, driver, errno });
            }
            CardNews::Fatal => {
                card.last_fatal_error = Some(FatalError {
                    t,
                    driver,
                    has_restarted: false,
                });
                self.last_devices = None;
            }
            CardNews::Started => {
                if let Some(error) = &mut card.last_fatal_error {
                    error.has_restarted = true;
                }
            }
            CardNews::Other => {}
        }
    }

    pub fn take_overruns(&mut self) -> Vec<Overrun> {
        std::mem::take(&mut self.overruns)
    }

    /// Returns a record for each RDMA card that has no driver. Only a run over the whole node gets
    /// the reasons.
    pub fn unbound_cards(&self, functions: &[PciFunction], selection: &Selection) -> Vec<Record> {
        let mut records = Vec::new();
        for function in functions {
            if let Some(mut card) = pci::unbound_card(function) {
                card.reason = selection
                    .devices
                    .is_empty()
                    .then(|| self.why_unbound(function));
                records.push(Record::UnboundCard(Box::new(card)));
            }
        }
        records
    }

    fn why_unbound(&self, function: &PciFunction) -> NoDriver {
        if function.is_reserved {
            return NoDriver::OnPurpose;
        }
        match self.cards.get(&function.address) {
            Some(card) => card.failed_probe.clone().unwrap_or(NoDriver::OnPurpose),
            None if self.oldest_message == Some(BootTime(0)) => NoDriver::NeverProbed,
            None => NoDriver::Unknown,
        }
    }

    /// Returns a record in the first pass, and again whenever a card that had a fatal error may
    /// have gone.
    pub fn record(&mut self, pass: &Pass, selection: &Selection) -> Option<Record> {
        let has_fatal_errors = self
            .cards
            .values()
            .any(|card| card.last_fatal_error.is_some());
        let devices_before = self.last_devices.replace(pass.device_names());
        let may_have_gone = has_fatal_errors && devices_before != self.last_devices;
        if devices_before.is_some() && !may_have_gone {
            return None;
        }
        let begins = self.oldest_message.unwrap_or(pass.t);
        let mut logged = Logged {
            begins: (begins.0 != 0).then_some(begins),
            timeouts: self.timeouts.clone(),
            ..Logged::default()
        };
        if has_fatal_errors {
            self.add_fatal_errors(pass, selection, &mut logged);
        }
        Some(Record::Logged(Box::new(logged)))
    }

    fn add_fatal_errors(&self, pass: &Pass, selection: &Selection, logged: &mut Logged) {
        let functions = pass.target.pci_functions();
        for (address, card) in &self.cards {
            let Some(error) = &card.last_fatal_error else {
                continue;
            };
            let device = pass.device_on_function(address);
            let is_selected = match device {
                Some(device) => selection.has_device(&device.name),
                None => selection.devices.is_empty(),
            };
            if is_selected {
                let error = LoggedError {
                    t: error.t,
                    driver: error.driver.clone(),
                    is_gone: !error.has_restarted
                        && device.is_none()
                        && !pci::was_let_go(address, &functions, is_rdma_pci_driver),
                };
                logged.fatal_errors.insert(address.clone(), error);
            }
        }
    }
}
