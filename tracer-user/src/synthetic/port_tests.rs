//! Ports and PCI functions of kinds that the rig's card does not have.

use qptrace_detect::{Outcome, Verdict};
use qptrace_sample::rdma::netdev::NAMESPACES;
use qptrace_target::fake::FakeTarget;
use qptrace_target::{KernelAddress, KernelMemory};
use qptrace_trace::{Link, Record};

use super::adapter::Adapter;
use super::{next_records, run};

const DOWN: u64 = 1;
const ACTIVE: u64 = 4;
/// Capabilities of a port.
const ROCE: u64 = 0x80_3005;
const PLANE: u64 = 0x3;

const UP: u64 = 1;
const IS_BOND: u64 = 1 << 10;
const IS_LEG: u64 = 1 << 11;
const RUNNING: u64 = 1;
const NO_CARRIER: u64 = 1 << 2;
const MLX5_NETDEV_OPS: u64 = 0xffff_ffff_c000_1000;

/// An adapter on function 0 of its card, with one port, in a namespace with no interface yet.
struct Node {
    adapter: Adapter,
    target: FakeTarget,
    interfaces: KernelAddress,
}

impl Node {
    fn new(capabilities: u64, state: u64) -> Self {
        let adapter = Adapter::new(1);
        let (mut target, device) = (adapter.target(), adapter.device());
        let ops = format!("{MLX5_NETDEV_OPS:x} r mlx5e_netdev_ops\t[mlx5_core]\n");
        target
            .symbols
            .add_lines(ops.as_bytes(), &[], &["mlx5_core"]);

        let size = adapter.field("ib_port_data").size;
        let table = adapter.memory.allocate(3 * size as usize);
        let port = table + u64::from(size);
        adapter.set(device, "ib_device.port_data", table.0);
        adapter.memory.set_pointer(port, device);
        adapter.set(port, "ib_port_data.immutable.core_cap_flags", capabilities);
        adapter.set(port, "ib_port_data.cache.port_state", state);

        let namespace = adapter.memory.allocate(8192);
        let node = Self {
            interfaces: namespace + adapter.field("net.dev_base_head"),
            adapter,
            target,
        };
        let namespaces = node.target.symbols.address(None, NAMESPACES).unwrap();
        node.prepend(namespaces, namespace + node.adapter.field("net.list"));
        node.make_empty(node.interfaces);
        node.adapter.memory.set_pointer(device, node.function(0));
        node
    }

    fn pointer(&self, address: KernelAddress) -> KernelAddress {
        let memory: &dyn KernelMemory = &self.adapter.memory;
        memory.pointer(address).unwrap()
    }

    fn make_empty(&self, head: KernelAddress) {
        self.adapter.memory.set_pointer(head, head);
    }

    fn prepend(&self, head: KernelAddress, node: KernelAddress) {
        self.adapter.memory.set_pointer(node, self.pointer(head));
        self.adapter.memory.set_pointer(head, node);
    }

    fn function(&self, number: u8) -> KernelAddress {
        let [function, name] = [256, 64].map(|size| self.adapter.memory.allocate(size));
        let address = format!("0000:3b:00.{number}");
        self.adapter.memory.write(name, address.as_bytes());
        self.adapter.set(function, "device.kobj.name", name.0);
        function
    }

    /// One that is up, and that has had a carrier.
    fn add_interface(&self, name: &str, flags: u64, state: u64) -> KernelAddress {
        let (adapter, netdev) = (&self.adapter, self.adapter.allocate("net_device"));
        let member = |path| netdev + adapter.field(path);
        adapter
            .memory
            .write(member("net_device.name"), name.as_bytes());
        adapter.set(netdev, "net_device.flags", UP | flags);
        adapter.set(netdev, "net_device.state", RUNNING | state);
        adapter.set(netdev, "net_device.carrier_up_count", 1);
        self.make_empty(member("net_device.adj_list.upper"));
        self.prepend(self.interfaces, member("net_device.dev_list"));
        netdev
    }

    fn add_leg(&self, bond: KernelAddress, function: u8, state: u64) -> KernelAddress {
        let adapter = &self.adapter;
        let leg = self.add_interface(&format!("eth{function}"), IS_LEG, state);
        adapter.set(leg, "net_device.netdev_ops", MLX5_NETDEV_OPS);
        adapter.set(leg, "net_device.dev.parent", self.function(function).0);
        let upper = adapter.memory.allocate(128);
        adapter.set(upper, "netdev_adjacent.dev", bond.0);
        adapter.set(upper, "netdev_adjacent.master", 1);
        self.prepend(
            leg + adapter.field("net_device.adj_list.upper"),
            upper + adapter.field("netdev_adjacent.list"),
        );
        leg
    }

    fn first_records(self) -> Vec<Record> {
        next_records(&mut run(self.target))
    }

    fn link(self) -> Link {
        let link = |record| match record {
            Record::Link { link, .. } => Some(*link),
            _ => None,
        };
        self.first_records().into_iter().find_map(link).unwrap()
    }
}

#[test]
fn a_bond_in_the_adapter_is_active_and_names_its_dead_leg() {
    for dead in [0, 1] {
        let node = Node::new(ROCE, ACTIVE);
        let bond = node.add_interface("bond0", IS_BOND, 0);
        node.add_leg(bond, dead, NO_CARRIER);
        node.add_leg(bond, 1 - dead, 0);
        let link = node.link();
        assert_eq!(
            (&*link.state.to_string(), link.bonded, link.disabled),
            ("ACTIVE", true, false)
        );
        assert_eq!(link.dead_legs, [format!("eth{dead}")]);
    }
}

#[test]
fn a_leg_that_was_set_down_is_not_dead() {
    let node = Node::new(ROCE, ACTIVE);
    let bond = node.add_interface("bond0", IS_BOND, 0);
    let leg = node.add_leg(bond, 0, NO_CARRIER);
    node.adapter.set(leg, "net_device.flags", IS_LEG);
    node.add_leg(bond, 1, 0);
    let link = node.link();
    assert_eq!(
        (
            &*link.state.to_string(),
            link.disabled,
            link.dead_legs.len()
        ),
        ("ACTIVE", false, 0)
    );
}

#[test]
fn a_port_that_is_one_leg_of_a_bond_of_several_adapters_has_its_own_state() {
    let node = Node::new(ROCE, ACTIVE);
    let bond = node.add_interface("bond0", IS_BOND, 0);
    node.add_leg(bond, 0, NO_CARRIER);
    let link = node.link();
    assert_eq!(
        (
            &*link.state.to_string(),
            link.disabled,
            link.dead_legs.len()
        ),
        ("DOWN", false, 0)
    );
}

#[test]
fn an_interface_that_the_rdma_core_does_not_name_is_found_by_its_function() {
    let node = Node::new(ROCE, DOWN);
    let netdev = node.add_interface("eno1", 0, NO_CARRIER);
    let function = node.pointer(node.adapter.device());
    node.adapter
        .set(netdev, "net_device.dev.parent", function.0);
    let link = node.link();
    assert_eq!((link.disabled, link.was_active), (false, Some(true)));
}

#[test]
fn an_ethernet_port_whose_interface_has_gone_is_disabled() {
    assert!(Node::new(ROCE, DOWN).link().disabled);
}

#[test]
fn a_device_of_planes_repeats_neither_its_parents_port_nor_its_health() {
    let states_either = |capabilities| {
        let records = Node::new(capabilities, DOWN).first_records();
        let is_either = |own: &Record| matches!(own, Record::Link { .. } | Record::Health { .. });
        records.iter().filter(|own| is_either(own)).count()
    };
    assert_eq!([states_either(ROCE), states_either(PLANE)], [2, 0]);
}

/// The outcome of the finding of a function with no RDMA device, which fails and is then unbound.
fn outcome_of_a_failed_function_that_goes(is_virtual: bool) -> Outcome {
    const PCI_BUS_TYPE: u64 = 0xffff_ffff_8200_0000;
    let mut node = Node::new(ROCE, ACTIVE);
    let adapter = &node.adapter;
    let [driver, private, binding, function, parent, name] =
        [(); 6].map(|()| adapter.memory.allocate(8192));
    let core = adapter.allocate("mlx5_core_dev");
    adapter.set(core, "mlx5_core_dev.state", 2);
    adapter.set(core, "mlx5_core_dev.priv.health.fatal_error", 5);
    let [device, parent_device] = [function, parent].map(|own| own + adapter.field("pci_dev.dev"));
    adapter.memory.write(name, b"0000:3b:00.2");
    adapter.set(device, "device.kobj.name", name.0);
    adapter.set(device, "device.driver_data", core.0);
    adapter.set(device, "device.bus", PCI_BUS_TYPE);
    adapter.set(function, "pci_dev.physfn", parent.0);
    if is_virtual {
        adapter.set(parent_device, "device.bus", PCI_BUS_TYPE);
    }
    adapter.set(driver, "pci_driver.driver.p", private.0);
    adapter.set(binding, "device_private.device", device.0);
    let bound = private + adapter.field("driver_private.klist_devices.k_list");
    node.make_empty(bound);
    node.prepend(
        bound,
        binding + adapter.field("device_private.knode_driver.n_node"),
    );
    let symbol = format!("{:x} d mlx5_core_driver\t[mlx5_core]\n", driver.0);
    node.target
        .symbols
        .add_lines(symbol.as_bytes(), &[], &["mlx5_core"]);

    let mut watch = run(std::mem::take(&mut node.target));
    watch.pass(false);
    node.make_empty(bound);
    watch.pass(false);
    let findings: Vec<_> = watch.detector.findings().collect();
    assert_eq!(
        Vec::from_iter(findings.iter().map(|own| own.verdict)),
        [Verdict::DeviceFatal]
    );
    findings[0].outcome
}

#[test]
fn a_fault_ends_with_a_virtual_function_and_outlasts_a_physical_one() {
    assert_eq!(outcome_of_a_failed_function_that_goes(true), Outcome::Reset);
    assert_eq!(
        outcome_of_a_failed_function_that_goes(false),
        Outcome::Ongoing
    );
}
