//! Writes Prometheus's text format, and keeps the number of labels bounded.

use std::fmt::Display;

use qptrace_detect::Finding;

use crate::render::terminal::printable;

/// This many devices are labelled by name, and further devices share the label [`OTHER_DEVICES`].
pub const MOST_DEVICES: usize = 64;
const OTHER_DEVICES: &str = "other";
/// The label of a finding that is about no device.
const NO_DEVICE: &str = "none";

/// A page of metrics. Each family is begun by its type's method, and its series follow.
#[derive(Default)]
pub struct Page {
    text: String,
    /// The name of the family that was begun last.
    family: &'static str,
}

impl Page {
    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin_family(name, "gauge", help)
    }

    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin_family(name, "counter", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin_family(name, "histogram", help)
    }

    fn begin_family(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.family = name;
        self.text += &format!("# HELP qptrace_{name} {help}\n# TYPE qptrace_{name} {kind}\n");
        self
    }

    /// Writes the only series of a family that has no labels.
    pub fn value(&mut self, value: impl Display) {
        self.series("", value);
    }

    /// Writes one series of the family. `labels` comes from the function [`labels`].
    pub fn series(&mut self, labels: &str, value: impl Display) {
        self.series_with_suffix("", labels, value);
    }

    /// Writes one series of a histogram, whose name ends in `_bucket`, `_sum` or `_count`.
    pub fn series_with_suffix(&mut self, suffix: &str, labels: &str, value: impl Display) {
        self.text += &format!("qptrace_{}{suffix}{labels} {value}\n", self.family);
    }

    pub fn into_text(self) -> String {
        self.text
    }
}

/// Returns labels as they follow a metric's name, such as `{device="mlx5_0",port="1"}`.
pub fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let pairs = pairs.map(|(name, value)| {
        let escaped = printable(value).replace('\\', r"\\").replace('"', "\\\"");
        format!("{name}=\"{escaped}\"")
    });
    format!("{{{}}}", pairs.join(","))
}

/// Gives out the values of the label `device`.
#[derive(Default)]
pub struct DeviceLabels {
    /// The devices that are labelled by name, in order of appearance.
    named: Vec<String>,
}

impl DeviceLabels {
    /// Returns a device's label, which is its name unless too many devices came before it.
    pub fn of<'a>(&mut self, device: &'a str) -> &'a str {
        if !self.named.iter().any(|named| named == device) {
            if self.named.len() == MOST_DEVICES {
                return OTHER_DEVICES;
            }
            self.named.push(device.to_owned());
        }
        device
    }

    pub fn of_finding<'a>(&mut self, finding: &'a Finding) -> &'a str {
        finding.device().map_or(NO_DEVICE, |device| self.of(device))
    }

    /// Returns every label that a finding about the devices so far could get.
    pub fn all(&self) -> Vec<&str> {
        let mut all: Vec<_> = self.named.iter().map(String::as_str).collect();
        all.push(NO_DEVICE);
        if self.named.len() == MOST_DEVICES {
            all.push(OTHER_DEVICES);
        }
        all
    }
}
