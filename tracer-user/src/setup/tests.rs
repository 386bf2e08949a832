use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use tempfile::TempDir;

use super::Setup;
use crate::render;

const SWITCH: &str = "pci0000:10/0000:10:01.0/0000:11:00.0";
const GPU_PORT: &str = "0000:12:00.0";
const ADAPTER_PORT: &str = "0000:12:01.0";
const ACS_ON: u16 = 0x1d;
const ONLY_SOURCE_VALIDATION: u16 = 0x1;

/// A made-up `/`, with one adapter below a PCIe switch.
struct Node(TempDir);

impl Node {
    fn new() -> Self {
        let node = Self(TempDir::new().unwrap());
        node.bridge("pci0000:10/0000:10:01.0", ACS_ON);
        node.bridge(SWITCH, 0);
        node.port(ADAPTER_PORT, 0);
        let place = format!("{SWITCH}/{ADAPTER_PORT}/0000:14:00.0");
        let adapter = node.function(&place, "0x15b3", "0x020700");
        node.gid("mlx5_0", 0, "fe80:0000:0000:0000:0002:c903:0000:0001", None);
        symlink(adapter, node.path("sys/class/infiniband/mlx5_0/device")).unwrap();
        node
    }

    fn with_gpu() -> Self {
        let node = Self::new();
        node.port(GPU_PORT, 0);
        node.function(
            &format!("{SWITCH}/{GPU_PORT}/0000:13:00.0"),
            "0x10de",
            "0x030200",
        );
        node
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn function(&self, place: &str, vendor: &str, class: &str) -> PathBuf {
        self.write(&format!("sys/devices/{place}/vendor"), vendor);
        self.write(&format!("sys/devices/{place}/class"), class);
        let directory = self.path(&format!("sys/devices/{place}"));
        let address = place.rsplit('/').next().unwrap();
        let link = self.path(&format!("sys/bus/pci/devices/{address}"));
        if !link.exists() {
            symlink(&directory, link).unwrap();
        }
        directory
    }

    /// The bridge's first extended capability is AER, which points on to ACS.
    fn bridge(&self, place: &str, acs_control: u16) {
        self.function(place, "0x1000", "0x060400");
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
        config[0x148..0x14c].copy_from_slice(&0x0001_000d_u32.to_le_bytes());
        config[0x14c..0x14e].copy_from_slice(&0x005f_u16.to_le_bytes());
        config[0x14e..0x150].copy_from_slice(&acs_control.to_le_bytes());
        self.write(&format!("sys/devices/{place}/config"), config);
    }

    fn port(&self, address: &str, acs_control: u16) {
        self.bridge(&format!("{SWITCH}/{address}"), acs_control);
    }

    fn gid(&self, device: &str, index: u32, gid: &str, netdev: Option<&str>) {
        let port = format!("sys/class/infiniband/{device}/ports/1");
        self.write(&format!("{port}/gids/{index}"), gid);
        if let Some(netdev) = netdev {
            self.write(&format!("{port}/gid_attrs/types/{index}"), "RoCE v2\n");
            self.write(&format!("{port}/gid_attrs/ndevs/{index}"), netdev);
        }
    }

    fn interface(&self, name: &str, hardware_type: &str, mtu: &str) {
        self.write(&format!("sys/class/net/{name}/type"), hardware_type);
        self.write(&format!("sys/class/net/{name}/mtu"), mtu);
    }

    fn text(&self) -> String {
        render::setup::lines(&Setup::read(self.0.path())).join("\n")
    }

    #[track_caller]
    fn assert_says(&self, words: &str) {
        assert!(self.text().contains(words), "{}", self.text());
    }
}

#[test]
fn only_redirection_between_a_gpu_and_its_adapter_counts_as_acs() {
    let node = Node::with_gpu();
    node.port(GPU_PORT, ONLY_SOURCE_VALIDATION);
    node.port("0000:12:02.0", ACS_ON);
    node.assert_says("ACS between mlx5_0 and GPU 0000:13:00.0: off.");
    node.port(ADAPTER_PORT, ACS_ON);
    node.assert_says(": on, at 0000:12:01.0. ");
    node.port(GPU_PORT, ACS_ON);
    node.assert_says(": on, at 0000:12:00.0, 0000:12:01.0. ");
}

#[test]
fn a_bridge_that_cannot_be_read_is_not_called_off() {
    let mut in_a_loop = vec![0; 4096];
    in_a_loop[0x100..0x104].copy_from_slice(&0x1001_0001_u32.to_le_bytes());
    for config in [vec![0xff; 4096], vec![0; 64], in_a_loop] {
        let node = Node::with_gpu();
        node.write(&format!("sys/devices/{SWITCH}/{GPU_PORT}/config"), config);
        node.assert_says(": not read at 0000:12:00.0.");
    }
}

#[test]
fn a_bridge_inside_an_adapter_is_never_read() {
    let node = Node::with_gpu();
    node.port(ADAPTER_PORT, ACS_ON);
    node.write(
        &format!("sys/devices/{SWITCH}/{ADAPTER_PORT}/vendor"),
        "0x15b3",
    );
    node.assert_says(": not read at 0000:12:01.0.");
}

#[test]
fn gpus_are_spoken_of_only_where_there_are_some() {
    let node = Node::new();
    node.function("pci0000:00/0000:00:02.0", "0x1a03", "0x030000");
    assert!(!node.text().contains("GPU"), "{}", node.text());
    node.bridge("pci0000:80/0000:80:01.0", ACS_ON);
    node.function("pci0000:80/0000:80:01.0/0000:81:00.0", "0x10de", "0x030200");
    node.assert_says("no adapter shares a PCIe switch with a GPU");
    node.assert_says("Peer-memory module: none is loaded.");
    node.write("sys/module/nvidia_peermem/version", "1");
    node.assert_says("Peer-memory module: nvidia_peermem.");
}

#[test]
fn the_limit_that_jobs_inherit_is_shown_beside_the_shell_s() {
    let node = Node::new();
    let limits = |soft| {
        format!("Max open files 1024 4096 files\nMax locked memory   {soft}   unlimited   bytes\n")
    };
    node.write("proc/self/limits", limits("unlimited"));
    node.write("proc/70/comm", "slurmd\n");
    node.write("proc/70/limits", limits("65536"));
    node.assert_says("of this shell: unlimited.");
    node.assert_says("of slurmd: 64.0 KiB.");
}

#[test]
fn gids_in_use_are_listed_by_index_and_mtus_are_compared_among_their_like() {
    let node = Node::new();
    node.gid("mlx5_0", 1, "fe80:0000:0000:0000:0000:0000:0000:0000", None);
    node.gid("mlx5_1", 2, "0000:0000:0000:0000:0000:0000:0000:0000", None);
    node.gid(
        "mlx5_1",
        3,
        "0000:0000:0000:0000:0000:ffff:c000:0201",
        Some("eth1"),
    );
    node.gid(
        "mlx5_1",
        11,
        "0000:0000:0000:0000:0000:ffff:c000:0202",
        Some("eth2"),
    );
    node.interface("eth0", "1", "1400");
    node.interface("eth1", "1", "9000");
    node.interface("eth2", "1", "9000");
    node.interface("ib0", "32", "2044");
    node.assert_says("GIDs of mlx5_0/1:\n    0  fe80::2:c903:0:1\n  GIDs of mlx5_1/1:\n    3  192.0.2.1 (RoCE v2, eth1)\n    11  ");
    node.assert_says("Ethernet MTU: 9000 on eth1, eth2.\n  IPoIB MTU: 2044 on ib0.");
    node.interface("eth2", "1", "1500");
    node.assert_says("Ethernet MTUs differ: 1500 on eth2; 9000 on eth1.");
}

#[test]
fn a_node_with_no_adapter_gets_no_lines() {
    assert_eq!(Node(TempDir::new().unwrap()).text(), "");
}
