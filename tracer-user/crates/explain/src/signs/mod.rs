//! Reads one kernel message for the sampler, which needs the few that date a fault or tell why a
//! card has no driver. The rules are those of `explain` that are marked with a [`Sign`].
//!
//! A finding can drain a node, and the kernel quotes the names of users' processes and files in
//! its log. So a rule counts here only where its message begins, right after the device's prefix.

use crate::families;
use crate::matching::Matcher;
use crate::matching::rule::Sign;
use crate::terms::device::pci_address;
use crate::terms::{Fact, Facts};

/// Every marked message is shorter than this.
const MAX_MESSAGE_BYTES: usize = 256;

#[derive(Debug, PartialEq)]
pub enum KernelNews {
    TxTimeout {
        netdev: String,
    },
    /// A driver said something about the PCI function that it is bound to.
    Card {
        address: String,
        driver: String,
        news: CardNews,
    },
    /// `device` is a PCI address, or soft-RoCE's name.
    CqOverrun {
        device: String,
        cqn: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CardNews {
    ProbeFailed(i32),
    /// The card has lost its queues.
    Fatal,
    /// The driver has the card running, again or for the first time.
    Started,
    Other,
}

/// Whom a message is about.
#[derive(Default)]
struct Subject<'a> {
    driver: Option<&'a str>,
    address: Option<&'a str>,
    /// An interface or an RDMA device.
    name: Option<&'a str>,
}

impl<'a> Subject<'a> {
    /// Takes the subject from the facts of a rule whose format begins with it.
    fn in_facts(facts: &'a Facts) -> Self {
        Self {
            driver: facts.text(Fact::Driver),
            address: facts.text(Fact::Pci),
            name: facts.text(Fact::Netdev).or(facts.text(Fact::Ibdev)),
        }
    }

    /// Reads what `dev_printk` and its kin put before a message, `DRIVER DEVICE[ NAME]: `. One label
    /// may follow that, such as "AER: " or mlx5's "function:line:(pid 1): ". Nothing else may.
    fn in_prefix(prefix: &'a str) -> Option<Self> {
        let (subject, rest) = prefix.split_once(": ")?;
        let label = rest.strip_suffix(": ").unwrap_or(rest);
        let label = label.replacen(":(pid ", "", 1);
        let mut words = subject.split(' ');
        let driver = words.next()?;
        let device = words.next()?;
        let name = words.next();
        let address = pci_address(device);
        // A subfunction is on the auxiliary bus, where a device is named after its driver.
        let is_device = address.is_some() || device.starts_with(&format!("{driver}."));
        if !is_device || words.next().is_some() || label.contains(' ') {
            return None;
        }
        Some(Self {
            driver: Some(driver),
            address,
            name,
        })
    }

    fn card(&self, news: CardNews) -> Option<KernelNews> {
        Some(KernelNews::Card {
            address: self.address?.to_owned(),
            driver: self.driver?.to_owned(),
            news,
        })
    }
}

/// The reader compiles a rule's format only once a message holds one of that rule's anchor words.
pub struct KernelNewsReader(Matcher);

impl Default for KernelNewsReader {
    fn default() -> Self {
        let marked = families::kernel_rules().filter(|rule| rule.sign.is_some());
        Self(Matcher::new(marked, []))
    }
}

impl KernelNewsReader {
    /// `text` is the message alone, as `/dev/kmsg` gives it.
    pub fn read(&mut self, text: &str) -> Option<KernelNews> {
        let text = text.lines().next()?;
        let text = &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let text = text.strip_prefix("infiniband ").unwrap_or(text);
        self.marked_news(text).or_else(|| {
            let (prefix, _) = text.split_at(text.find(": ")? + ": ".len());
            Subject::in_prefix(prefix)?.card(CardNews::Other)
        })
    }

    fn marked_news(&mut self, text: &str) -> Option<KernelNews> {
        let found = self.0.find_once(text)?;
        let subject = match found.span.start {
            0 => Subject::in_facts(&found.facts),
            start => Subject::in_prefix(text.get(..start)?)?,
        };
        match found.rule.sign? {
            Sign::TxTimeout => Some(KernelNews::TxTimeout {
                netdev: subject.name?.to_owned(),
            }),
            Sign::CqOverrun => Some(KernelNews::CqOverrun {
                device: subject.address.or(subject.name)?.to_owned(),
                cqn: found.facts.number(Fact::Cqn)?.try_into().ok()?,
            }),
            Sign::ProbeFailed => {
                let errno = found.facts.number(Fact::Errno)?.try_into().ok()?;
                subject.card(CardNews::ProbeFailed(errno))
            }
            Sign::Fatal => subject.card(CardNews::Fatal),
            Sign::Started => subject.card(CardNews::Started),
        }
    }
}

#[cfg(test)]
mod tests;
