//! The helper's side: reads what it was asked for, and prints each answer as soon as it has it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::net::Ipv6Addr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::Signal;
use qptrace_sample::drivers;
use qptrace_target::live::clock;
use qptrace_target::live::sysfs::{DEVICES, INTERFACES, names, read_text};
use qptrace_trace::counters::Sign;
use qptrace_trace::{Adapter, Link, Peer, PortReading};

use super::{Answer, FileId, Instructions, Line, ethtool};

/// The last is longer than the longest pause that a receiver may ask for with an RNR NAK.
const PAUSES: [Duration; 3] = [
    Duration::ZERO,
    Duration::from_millis(100),
    Duration::from_millis(700),
];
/// A port's table has room for hundreds, and is filled from the start.
const GIDS_READ: usize = 32;

fn print(line: &Line) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(line)?)
}

fn answer(answer: Answer) -> io::Result<()> {
    print(&Line::Answer(Box::new(answer)))
}

/// Reads a counter's file, unless the adapter has rejected that before.
fn read_counter(path: &Path, unreadable: &mut BTreeSet<FileId>) -> Option<u64> {
    let file = fs::metadata(path).ok()?.ino();
    if unreadable.contains(&file) {
        return None;
    }
    match fs::read_to_string(path) {
        Ok(text) => text.trim().parse().ok(),
        Err(error) => {
            if error.raw_os_error() == Some(libc::EINVAL) {
                unreadable.insert(file);
                // If nobody listens, the answer that follows ends the helper.
                let _ = print(&Line::Unreadable(file));
            }
            None
        }
    }
}

/// Reads a port's counters, or with no port describes the adapter.
pub fn serve(device: &str, port: Option<u32>) -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    let mut instructions: Instructions = serde_json::from_reader(io::stdin().lock())?;
    let directory = Path::new(DEVICES).join(device);
    let port_of = |number| Port {
        device,
        number,
        directory: directory.join(format!("ports/{number}")),
    };
    if let Some(port) = port.map(port_of) {
        return PAUSES.into_iter().try_for_each(|pause| {
            thread::sleep(pause);
            answer(Answer::Port(port.reading(&mut instructions)))
        });
    }
    answer(Answer::Adapter(adapter(device, &directory)))?;
    let numbers = names(directory.join("ports"));
    let mut ports = numbers
        .iter()
        .filter_map(|number| number.parse().ok())
        .map(port_of);
    ports.try_for_each(|port| answer(Answer::Link(port.link(&instructions))))
}

fn adapter(device: &str, directory: &Path) -> Adapter {
    let read = |name: &str| read_text(directory.join(name));
    let pci_link = |which| {
        let speed = read(&format!("device/{which}_link_speed"))?;
        let speed = speed.trim_end_matches(" PCIe");
        let width = read(&format!("device/{which}_link_width"))?;
        speed.ends_with("GT/s").then(|| format!("{speed} x{width}"))
    };
    let iommu = match directory.join("device/iommu_group").exists() {
        true => read("device/iommu_group/type"),
        false => read("device/vendor").and(Some("none".to_owned())),
    };
    Adapter {
        device: device.to_owned(),
        firmware: read("fw_ver"),
        board: read("board_id"),
        pci_link: pci_link("current"),
        pci_link_max: pci_link("max"),
        iommu,
        ..Adapter::default()
    }
}

/// From `100 Gb/sec (4X EDR)`. Old kernels name no speed for the slowest.
fn rate(text: &str) -> Option<(u64, u8, String)> {
    let (gigabits, lanes) = text.strip_suffix(')')?.split_once(" Gb/sec (")?;
    let (width, speed) = lanes.split_once('X')?;
    let speed = Some(speed.trim()).filter(|speed| !speed.is_empty());
    let megabits = (gigabits.parse::<f64>().ok()? * 1000.0) as u64;
    Some((
        megabits,
        width.parse().ok()?,
        speed.unwrap_or("SDR").to_owned(),
    ))
}

struct Port<'a> {
    device: &'a str,
    number: u32,
    directory: PathBuf,
}

impl Port<'_> {
    fn read(&self, name: &str) -> Option<String> {
        read_text(self.directory.join(name))
    }

    fn is_ethernet(&self) -> bool {
        self.read("link_layer")
            .is_some_and(|layer| layer == "Ethernet")
    }

    /// The interfaces that share its cable.
    fn netdevs(&self) -> Vec<String> {
        let is_ours = |netdev: &String| {
            let index = read_text(Path::new(INTERFACES).join(netdev).join("dev_port"));
            index == Some((self.number - 1).to_string())
        };
        let mut own = names(self.directory.join("../../device/net"));
        own.retain(is_ours);
        own.extend(
            self.read("gid_attrs/ndevs/0")
                .filter(|netdev| !own.contains(netdev)),
        );
        own
    }

    /// Host memory does not have the physical state, so this queries the firmware.
    fn is_physically_disabled(&self) -> bool {
        if self.is_ethernet() {
            return false;
        }
        // It reads as "3: Disabled".
        let state = self.read("phys_state");
        state.is_some_and(|state| state.ends_with("Disabled"))
    }

    fn link(&self, instructions: &Instructions) -> Link {
        let gids = (0..GIDS_READ).map(|index| self.read(&format!("gids/{index}"))?.parse().ok());
        // An entry that is not in use has a prefix at most.
        let gids = gids
            .flatten()
            .filter(|gid: &Ipv6Addr| gid.to_bits() as u64 != 0);
        let gids: Vec<_> = gids.collect();
        let addresses = gids.iter().map(|gid| Peer::Address(gid.to_canonical()));
        let addresses = addresses.collect();
        // The GIDs came from the RDMA core's cache. Each of these two files queries the firmware.
        let rate = self.read("rate").as_deref().and_then(rate);
        let (lid, guid) = if self.is_ethernet() {
            (None, None)
        } else {
            (self.read("lid"), gids.first())
        };
        let lid = lid.and_then(|lid| u16::from_str_radix(lid.strip_prefix("0x")?, 16).ok());
        Link {
            device: self.device.to_owned(),
            port: self.number,
            rate_mbps: rate.as_ref().map(|rate| rate.0),
            phys_disabled: instructions.down_ports.contains(&self.number)
                && self.is_physically_disabled(),
            width: rate.as_ref().map(|rate| rate.1),
            speed: rate.map(|rate| rate.2),
            lid: lid.filter(|lid| (1..0xc000).contains(lid)),
            guid: guid.map(|gid| format!("{:#018x}", gid.to_bits() as u64)),
            addresses,
            ..Link::default()
        }
    }

    fn reading(&self, instructions: &mut Instructions) -> PortReading {
        let only_refusals = instructions.only_refusals;
        let mut number = |place: &str, name: &str| {
            let path = self.directory.join(place).join(name);
            read_counter(&path, &mut instructions.unreadable)
        };
        let wanted = drivers::counters();
        let wanted = wanted.filter(|(_, sign)| !only_refusals || *sign == Sign::Refusal);
        let of_port = wanted.filter_map(|(name, _)| {
            let count = number("hw_counters", name).or_else(|| number("counters", name))?;
            Some((name.to_owned(), count))
        });
        let mut counters = BTreeMap::from_iter(of_port);
        if only_refusals {
            return self.reading_of(counters);
        }
        // It reads as "4: ACTIVE".
        let state = self
            .read("state")
            .and_then(|text| text.rsplit(' ').next()?.parse().ok());
        // This holds `rtnl_lock`, so it is left to an adapter that has just answered.
        if state.is_some() && self.is_ethernet() {
            let netdev = self.netdevs().into_iter().next();
            let statistics = netdev.and_then(|netdev| ethtool::statistics(&netdev).ok());
            let statistics = statistics.into_iter().flatten();
            counters.extend(statistics.filter(|(name, _)| drivers::sign_of(name).is_some()));
        }
        PortReading {
            port_xmit_wait: number("counters", "port_xmit_wait"),
            port_xmit_data: number("counters", "port_xmit_data"),
            state,
            ..self.reading_of(counters)
        }
    }

    fn reading_of(&self, counters: BTreeMap<String, u64>) -> PortReading {
        PortReading {
            t: clock::now(),
            device: self.device.to_owned(),
            port: self.number,
            signs: drivers::signs_of(&counters),
            counters,
            ..PortReading::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::rate;

    #[test]
    fn a_rate_gives_its_width_and_its_speed() {
        assert_eq!(
            rate("100 Gb/sec (4X EDR)"),
            Some((100_000, 4, "EDR".into()))
        );
        assert_eq!(rate("2.5 Gb/sec (1X)"), Some((2_500, 1, "SDR".into())));
        assert_eq!(rate("fast"), None);
    }
}
