//! Follows the kernel's log for what happened to cards and interfaces while nobody looked.

use std::collections::BTreeMap;

use qptrace_explain::{CardNews, KernelNews, KernelNewsReader};
use qptrace_target::PciFunction;
use qptrace_trace::{BootTime, Logged, LoggedError, NoDriver, Record};

use super::{Pass, Selection};
use crate::drivers::is_rdma_pci_driver;
use crate::rdma::pci;

/// A node with more interfaces or cards than this in its log is being lied to.
const MOST_NAMES: usize = 4096;

#[derive(Default)]
struct Card {
    /// The last that its driver said of it, if that is a failed probe.
    failed_probe: Option<NoDriver>,
    fatal: Option<(BootTime, String)>,
    has_restarted: bool,
}

pub struct Overrun {
    pub t: BootTime,
    /// A PCI address, or a device's name.
    pub device: String,
    pub cqn: u32,
    /// It was logged before the run.
    pub is_old: bool,
}

#[derive(Default)]
pub struct Past {
    reader: KernelNewsReader,
    overruns: Vec<Overrun>,
    oldest: Option<BootTime>,
    timeouts: BTreeMap<String, BootTime>,
    cards: BTreeMap<String, Card>,
    /// The devices at the last record, unless the log has had news since.
    recorded_with: Option<Vec<String>>,
    has_read_backlog: bool,
}

impl Past {
    /// `lag_ns` is how far the log's clock is behind ours.
    pub fn read(&mut self, records: &[Record], lag_ns: i64) {
        for record in records {
            let Record::KernelMessage { t, text, .. } = record else {
                continue;
            };
            let at = BootTime(t.0.saturating_add_signed(lag_ns));
            // The first messages of a boot have no time yet.
            self.oldest.get_or_insert(if t.0 == 0 { *t } else { at });
            match self.reader.read(text) {
                _ if self.timeouts.len() + self.cards.len() + self.overruns.len() > MOST_NAMES => {}
                Some(KernelNews::TxTimeout { netdev }) => {
                    self.timeouts.insert(netdev, at);
                }
                Some(KernelNews::Card {
                    address,
                    driver,
                    news,
                }) if is_rdma_pci_driver(&driver) => {
                    self.note(address, driver, news, at);
                }
                Some(KernelNews::CqOverrun { device, cqn }) => {
                    let is_old = !self.has_read_backlog;
                    self.overruns
                        .retain(|known| (&known.device, known.cqn) != (&device, cqn));
                    self.overruns.push(Overrun {
                        t: at,
                        device,
                        cqn,
                        is_old,
                    });
                }
                Some(KernelNews::Card { .. }) | None => {}
            }
        }
        self.has_read_backlog = true;
    }

    pub(super) fn take_overruns(&mut self) -> Vec<Overrun> {
        std::mem::take(&mut self.overruns)
    }

    fn note(&mut self, address: String, driver: String, news: CardNews, t: BootTime) {
        let card = self.cards.entry(address).or_default();
        card.failed_probe = None;
        match news {
            CardNews::ProbeFailed(errno) => {
                card.failed_probe = Some(NoDriver::ProbeFailed { t, driver, errno })
            }
            CardNews::Fatal => {
                (card.fatal, card.has_restarted) = (Some((t, driver)), false);
                self.recorded_with = None;
            }
            CardNews::Started => card.has_restarted = true,
            CardNews::Other => {}
        }
    }

    /// The RDMA cards that have no driver. Why is asked only of a run over the whole node.
    pub fn unbound_cards(&self, functions: &[PciFunction], selection: &Selection) -> Vec<Record> {
        let explained = |function: &PciFunction| {
            let mut card = pci::unbound_card(function)?;
            let reason = match self.cards.get(&function.address) {
                _ if function.is_reserved => NoDriver::OnPurpose,
                Some(card) => card.failed_probe.clone().unwrap_or(NoDriver::OnPurpose),
                None if self.oldest == Some(BootTime(0)) => NoDriver::NeverProbed,
                None => NoDriver::Unknown,
            };
            card.reason = selection.devices.is_empty().then_some(reason);
            Some(Record::UnboundCard(Box::new(card)))
        };
        functions.iter().filter_map(explained).collect()
    }

    /// In the first pass, and again when a card that had a fatal error may have gone.
    pub fn record(&mut self, pass: &Pass, selection: &Selection) -> Option<Record> {
        let names: Vec<_> = pass
            .devices()
            .iter()
            .map(|device| device.name.clone())
            .collect();
        let fatal =
            |(address, card): (_, &Card)| Some((address, card.fatal.clone()?, card.has_restarted));
        let errors: Vec<_> = self.cards.iter().filter_map(fatal).collect();
        let before = self.recorded_with.replace(names);
        if before.is_some() && (errors.is_empty() || before == self.recorded_with) {
            return None;
        }
        let functions = if errors.is_empty() {
            Vec::new()
        } else {
            pass.target.pci_functions()
        };
        let mut logged = Logged {
            begins: self.oldest.or(Some(pass.t)).filter(|oldest| oldest.0 != 0),
            timeouts: self.timeouts.clone(),
            ..Logged::default()
        };
        for (address, (t, driver), has_restarted) in errors {
            let mut devices = pass.devices().iter();
            let device = devices.find(|device| pass.bus_address(device).as_ref() == Some(address));
            if device.map_or(selection.devices.is_empty(), |device| {
                selection.has_device(&device.name)
            }) {
                let is_gone = !has_restarted
                    && device.is_none()
                    && !pci::was_let_go(address, &functions, is_rdma_pci_driver);
                logged
                    .fatal_errors
                    .insert(address.clone(), LoggedError { t, driver, is_gone });
            }
        }
        Some(Record::Logged(Box::new(logged)))
    }
}
