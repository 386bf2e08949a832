//! Records of one moment in words, for the outputs that have a time axis.

use super::names;
use crate::trace::{BootTime, DeviceFault, Event, QueueId, Record};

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

impl Moment {
    pub fn of(record: &Record) -> Option<Self> {
        let (t, source, queue, text) = match record {
            Record::KernelMessage { t, text, .. } => (
                t,
                Source::KernelLog,
                None,
                text[..text.floor_char_boundary(LONGEST_TEXT)].to_owned(),
            ),
            Record::Event { t, event } => {
                let source = match **event {
                    Event::TxTimeout { .. } => Source::Watchdog,
                    _ => Source::Driver,
                };
                (t, source, event.queue(), words(event)?)
            }
            Record::Health {
                t,
                device,
                fault: Some(fault),
            } => {
                let text = match fault {
                    DeviceFault::ErrorState => format!("{device} is in its error state"),
                    DeviceFault::MissedHealthChecks { missed } => {
                        format!("{device} has missed {missed} health checks")
                    }
                };
                (t, Source::Driver, None, text)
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
        Some(Self {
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
