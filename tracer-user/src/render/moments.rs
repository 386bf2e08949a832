//! Puts into words the records that mark one moment, for the outputs that have a time axis.

use std::collections::BTreeMap;

use qptrace_trace::{BootTime, DeviceFault, Event, QueueId, Record};

use super::names;

/// Who reported a moment. A plot has one lane for each source.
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

/// The kernel's limit on the length of a message, in bytes.
const LONGEST_MESSAGE: usize = 1024;

/// Cuts a message from a trace down to the length that the kernel allows.
pub fn cut_kernel_message(text: &str) -> String {
    text[..text.floor_char_boundary(LONGEST_MESSAGE)].to_owned()
}

/// Something that happened at one time, in words.
#[derive(Clone, Debug)]
pub struct Moment {
    pub t: BootTime,
    pub source: Source,
    /// The queue that the moment is about, if it is about a single queue.
    pub queue: Option<QueueId>,
    pub text: String,
}

impl Moment {
    fn of_no_queue(t: BootTime, source: Source, text: String) -> Self {
        Self {
            t,
            source,
            queue: None,
            text,
        }
    }
}

/// Finds the moments of one run. A trace's frames repeat the states that still hold, so only a
/// change of state is a moment.
#[derive(Default)]
pub struct Moments {
    /// What was last said of each device, firmware or port that is in trouble.
    troubles: BTreeMap<String, String>,
}

impl Moments {
    /// Takes the run's next record, and returns its moment if it marks a moment.
    pub fn of(&mut self, record: &Record) -> Option<Moment> {
        match record {
            Record::KernelMessage { t, text, .. } => {
                let text = cut_kernel_message(text);
                Some(Moment::of_no_queue(*t, Source::KernelLog, text))
            }
            Record::KernelMessagesLost { t, count } => {
                let lost = names::counted(*count, "message");
                let text = format!("the kernel overwrote {lost} that had not been read");
                Some(Moment::of_no_queue(*t, Source::KernelLog, text))
            }
            Record::Event { t, event } => Some(Moment {
                t: *t,
                source: match **event {
                    Event::TxTimeout { .. } => Source::Watchdog,
                    _ => Source::Driver,
                },
                queue: event.queue(),
                text: describe_event(event)?,
            }),
            Record::Health { t, device, fault } => {
                let trouble = fault.as_ref().map(describe_fault);
                self.change(*t, device.clone(), trouble, "is healthy again")
            }
            Record::Syndrome {
                t,
                device,
                syndrome,
            } => {
                let trouble = syndrome.map(|code| format!("reports syndrome {code:#x}"));
                let subject = format!("{device}'s firmware");
                self.change(*t, subject, trouble, "reports no more error")
            }
            Record::Link { t, link } => {
                let trouble = (!link.state.is_active()).then(|| format!("is {}", link.state));
                let subject = format!("{}/{}", link.device, link.port);
                self.change(*t, subject, trouble, "is ACTIVE")
            }
            Record::Frame { t, dropped, .. } if *dropped > 0 => {
                let text = format!("the trace lost {}", names::counted(*dropped, "record"));
                Some(Moment::of_no_queue(*t, Source::Driver, text))
            }
            _ => None,
        }
    }

    /// Notes the state of `subject`, and returns a moment if that state has changed. `recovery` is
    /// what is said when a trouble ends.
    fn change(
        &mut self,
        t: BootTime,
        subject: String,
        trouble: Option<String>,
        recovery: &str,
    ) -> Option<Moment> {
        let before = match &trouble {
            Some(trouble) => self.troubles.insert(subject.clone(), trouble.clone()),
            None => self.troubles.remove(&subject),
        };
        if before == trouble {
            return None;
        }
        let text = format!("{subject} {}", trouble.as_deref().unwrap_or(recovery));
        Some(Moment::of_no_queue(t, Source::Driver, text))
    }
}

fn describe_fault(fault: &DeviceFault) -> String {
    match fault {
        DeviceFault::ErrorState => "is in its error state".to_owned(),
        DeviceFault::MissedHealthChecks { missed } => format!("has missed {missed} health checks"),
    }
}

/// Returns an event in words, or `None` for an event from a later version of qptrace.
pub fn describe_event(event: &Event) -> Option<String> {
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
