//! Finds the interfaces whose pause counters belong to an Ethernet port, and adds those up.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use qptrace_target::live::sysfs::{link_name, names, read_text};

/// Returns one interface for each of the port's cables. `device` is the RDMA device's directory in
/// sysfs, and `interfaces` is that of all interfaces.
pub fn of_port(device: &Path, port: u32, interfaces: &Path) -> Vec<String> {
    let mut on_function = names(device.join("device/net")).into_iter();
    let Some(netdev) = on_function.find(|netdev| is_on_cable(&interfaces.join(netdev), port))
    else {
        // A device with no PCI function, such as soft-RoCE, names its interface only here.
        let named = read_text(device.join(format!("ports/{port}/gid_attrs/ndevs/0")));
        return Vec::from_iter(named);
    };
    let mut netdevs = other_legs(interfaces, &netdev);
    netdevs.insert(0, netdev);
    netdevs
}

fn is_on_cable(interface: &Path, port: u32) -> bool {
    let index = read_text(interface.join("dev_port")).and_then(|text| text.parse::<u32>().ok());
    index.is_some_and(|index| index + 1 == port) && !is_representor(interface)
}

/// In switchdev mode a PCI function also has an interface for each function behind its switch, and
/// those count no pauses. The cable's interface has a port name such as `p0`, or none. A
/// representor's is such as `pf0vf3` or `c1pf0`, and in old kernels a bare number.
fn is_representor(interface: &Path) -> bool {
    let name = read_text(interface.join("phys_port_name"));
    name.is_some_and(|name| name.contains("pf") || name.parse::<u32>().is_ok())
}

/// A card that bonds its ports itself has one RDMA device, on its first function. Returns the other
/// legs of such a bond: those on the same card that have no RDMA device.
fn other_legs(interfaces: &Path, netdev: &str) -> Vec<String> {
    let bond = interfaces.join(netdev).join("master");
    if !bond.join("bonding").exists() {
        return Vec::new();
    }
    let card_of = |netdev: &str| {
        let function = link_name(&interfaces.join(netdev).join("device"))?;
        Some(function.rsplit_once('.')?.0.to_owned())
    };
    let mut legs = Vec::new();
    for entry in names(bond) {
        if let Some(leg) = entry.strip_prefix("lower_")
            && leg != netdev
            && card_of(leg) == card_of(netdev)
            && names(interfaces.join(leg).join("device/infiniband")).is_empty()
        {
            legs.push(leg.to_owned());
        }
    }
    legs
}

/// Adds up the counters of all interfaces. If one cannot be read, there is no sum: the next reading
/// might have that interface again, and would then seem to have grown.
pub fn sum_counters(
    netdevs: &[String],
    read: impl Fn(&str) -> io::Result<Vec<(String, u64)>>,
) -> io::Result<BTreeMap<String, u64>> {
    let mut sums = BTreeMap::<String, u64>::new();
    for netdev in netdevs {
        for (name, count) in read(netdev)? {
            let sum = sums.entry(name).or_default();
            *sum = sum.saturating_add(count);
        }
    }
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    const FIRST: &str = "0000:3b:00.0";
    const SECOND: &str = "0000:3b:00.1";

    /// A sysfs with one RDMA device, on the function `FIRST`.
    struct Sysfs(tempfile::TempDir);

    impl Sysfs {
        fn new() -> Self {
            let sysfs = Self(tempfile::tempdir().unwrap());
            sysfs.write(&format!("{FIRST}/infiniband/mlx5_0/name"), "");
            sysfs.link("mlx5_0/device", FIRST);
            sysfs
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn link(&self, path: &str, target: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            symlink(self.0.path().join(target), path).unwrap();
        }

        fn add_interface(&self, name: &str, function: &str, port_name: &str) {
            self.write(&format!("net/{name}/dev_port"), "0\n");
            self.write(&format!("net/{name}/phys_port_name"), port_name);
            self.link(&format!("net/{name}/device"), function);
            self.link(&format!("{function}/net/{name}"), &format!("net/{name}"));
        }

        fn add_leg(&self, name: &str, function: &str) {
            self.add_interface(name, function, "");
            self.write("net/bond0/bonding/mode", "802.3ad 4");
            self.link(&format!("net/{name}/master"), "net/bond0");
            self.link(&format!("net/bond0/lower_{name}"), &format!("net/{name}"));
        }

        fn netdevs(&self) -> Vec<String> {
            of_port(&self.0.path().join("mlx5_0"), 1, &self.0.path().join("net"))
        }
    }

    #[test]
    fn the_cables_interface_is_found_among_representors_that_sort_before_it() {
        let sysfs = Sysfs::new();
        for (name, port_name) in [("a", "pf0vf0"), ("b", "c1pf0"), ("c", "3"), ("d", "p0")] {
            sysfs.add_interface(name, FIRST, port_name);
        }
        assert_eq!(sysfs.netdevs(), ["d"]);
    }

    #[test]
    fn a_bond_has_the_legs_of_its_card_that_have_no_rdma_device() {
        let sysfs = Sysfs::new();
        sysfs.add_leg("eth0", FIRST);
        sysfs.add_leg("eth1", SECOND);
        sysfs.add_leg("eth2", "0000:5e:00.0");
        assert_eq!(sysfs.netdevs(), ["eth0", "eth1"]);
        sysfs.write(&format!("{SECOND}/infiniband/mlx5_1/name"), "");
        assert_eq!(sysfs.netdevs(), ["eth0"]);
    }

    #[test]
    fn the_legs_are_added_up_only_if_all_can_be_read() {
        let read = |netdev: &str| {
            let count = netdev.parse().map_err(io::Error::other)?;
            Ok(vec![("rx_pause".to_owned(), count)])
        };
        let sums = sum_counters(&["3".into(), "4".into()], read).unwrap();
        assert_eq!(sums["rx_pause"], 7);
        assert!(sum_counters(&["3".into(), "gone".into()], read).is_err());
    }
}
