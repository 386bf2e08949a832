//! Records of one moment in words, for the outputs that have a time axis.

use std::collections::BTreeMap;

use qptrace_trace::{BootTime, DeviceFault, Event, QueueId, Record};

use super::names;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Watchdog,
    Driver,
    KernelLog,
}

impl Source {
    pub const ALL: [Self; 3] = [Self::Watchdog, Self::Driver, Self::KernelLog];

    pub fn name(self) -> &'static str {
        match self {
            Self::Watchdog => "watchdog",
            Self::Driver => "event",
            Self::KernelLog => "kernel-log",
        }
    }
}

/// The kernel's own limit on a message.
const LONGEST_TEXT: usize = 1024;

#[derive(Clone, Debug)]
pub struct Moment {
    pub t: BootTime,
    pub source: Source,
    pub queue: Option<QueueId>,
    pub text: String,
}

/// Follows one run. Frames state again what still holds, and only a change is a moment.
#[derive(Default)]
pub struct Moments {
    /// By subject, what was last said of those that are not well.
    troubles: BTreeMap<String, String>,
}

impl Moments {
    fn change(&mut self, subject: String, trouble: Option<String>, well: &str) -> Option<String> {
        let before = match &trouble {
            Some(trouble) => self.troubles.insert(subject.clone(), trouble.clone()),
            None => self.troubles.remove(&subject),
        };
        (before != trouble).then(|| format!("{subject} {}", trouble.as_deref().unwrap_or(well)))
    }

    pub fn of(&mut self, record: &Record) -> Option<Moment> {
        let (t, source, queue, text) = match record {
            Record::KernelMessage { t, text, .. } => (
                t,
                Source::KernelLog,
                None,
                text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned(),
            ),
            Record::KernelMessagesLost { t, count } => {
                let lost = names::counted(*count, "message");
                let text = format!("the kernel overwrote {lost} that had not been read");
                (t, Source::KernelLog, None, text)
            }
            Record::Event { t, event } => {
                let source = match **event {
                    Event::TxTimeout { .. } => Source::Watchdog,
                    _ => Source::Driver,
                };
                (t, source, event.queue(), words(event)?)
            }
            Record::Health { t, device, fault } => {
                let trouble = fault.as_ref().map(|fault| match fault {
                    DeviceFault::ErrorState => "is in its error state".to_owned(),
                    DeviceFault::MissedHealthChecks { missed } => {
                        format!("has missed {missed} health checks")
                    }
                });
                let text = self.change(device.clone(), trouble, "is healthy again")?;
                (t, Source::Driver, None, text)
            }
            Record::Syndrome {
                t,
                device,
                syndrome,
            } => {
                let trouble = syndrome.map(|code| format!("reports syndrome {code:#x}"));
                let subject = format!("{device}'s firmware");
                (
                    t,
                    Source::Driver,
                    None,
                    self.change(subject, trouble, "reports no more error")?,
                )
            }
            Record::Link { t, link } => {
                let trouble = (!link.state.is_active()).then(|| format!("is {}", link.state));
                let subject = format!("{}/{}", link.device, link.port);
                (
                    t,
                    Source::Driver,
                    None,
                    self.change(subject, trouble, "is ACTIVE")?,
                )
            }
            Record::Frame {
                t,
                dropped: dropped @ 1..,
                ..
            } => (
                t,
                Source::Driver,
                None,
                format!("the trace lost {}", names::counted(*dropped, "record")),
            ),
            _ => return None,
        };
        Some(Moment {
            t: *t,
            source,
            queue,
            text,
        })
    }
}

pub fn words(event: &Event) -> Option<String> {
    Some(match event {
        Event::TxTimeout { .. } => "the kernel's watchdog timed out".to_owned(),
        Event::QpState { state, .. } => {
            format!("set to state {}", format!("{state:?}").to_uppercase())
        }
        Event::Drain { .. } => "a drain began".to_owned(),
        Event::QueueAsync { event, .. } => format!("the adapter reported {event}"),
        Event::Device {
            device,
            port: Some(port),
            event,
            ..
        } => format!("{device}/{port} reported {event}"),
        Event::Device { device, event, .. } => format!("{device} reported {event}"),
        Event::PciProbeFailed {
            driver,
            pci_address,
            errno,
            ..
        } => {
            format!("{driver}'s probe of {pci_address} failed with {errno}")
        }
        Event::Reattached { modules, .. } => format!("{} came or went", modules.join(", ")),
        Event::Renamed { device, to } => format!("{device} was renamed to {to}"),
        Event::Unknown => return None,
    })
}
