//! Ports that went down, their cables and addresses, and the adapter's warnings about heat and power.

use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::events::{Boot, FoldedEvent};
use crate::matching::rule::{Rule, aside, context, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, device};

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(PortDown, "Port:", r"Port: {port:d} Link DOWN").on_device().with(Fact::WasActive, "yes"),
    aside(PortDown, "Port:", r"Port: {port:d} Link {link_state=ACTIVE}").on_device(),
    event(PortDown, "mlx4_en:", r"{driver=mlx4_en}: {netdev:w}: Link Down"),
    aside(PortDown, "mlx4_en:", r"{driver=mlx4_en}: {netdev:w}: Link {link_state=Up}"),
    event(PortDown, "hfi1", r"(8051: Link down|logical state changed to PORT_DOWN)").on_rdma_device(),
    aside(PortDown, "hfi1", r"logical state changed to PORT_{link_state=ACTIVE}").on_rdma_device(),
    event(PortDown, "Link~ link~down", r" ([Ll]ink down|NIC Link is Down)\W*$").on_device(),
    aside(PortDown, "Link~ link~up", r" ([Ll]ink {link_state=up}\W*$|NIC Link is {link_state=[Uu]p})").on_device(),
    event(PortDown, "async", r"iser.{0,40}async event port error \(10\) on device {ibdev:w} port {port:d}").with(Fact::WasActive, "yes"),
    event(DeviceFatal, "async", r"iser.{0,40}async event device fatal error \(8\) on device {ibdev:w}"),

    event(Mlx5ModuleError, "event[error]", r"Port module event\[error\]: module {module_number:d}, Cable error, {problem=[\w /\x28\x29-]{1,110}}"),
    event(Mlx5ModuleError, "cable~detected", r"{problem=(Bad|Unsupported) cable} detected").on_rdma_device(),
    context("Cable", r"Port module event: module %d, Cable {cable=(un)?plugged}"),
    context("PCIe~slot", r"Detected {slot_power=insufficient} power on the PCIe slot").on_rdma_device(),

    event(Mlx5Temperature, "temperature", r"High temperature on sensors with bit set {sensors=(0x)?[0-9a-f]+ (0x)?[0-9a-f]+}"),
    aside(Mlx5Temperature, "Sensor~name", r"Sensor name\[%d\]: {sensor_name:w}"),
    event(Mlx4Temperature, "mlx4_", r"Temperature Threshold was reached! Threshold: {threshold_c:d} celsius"),
];

pub fn port_down(reading: &mut Reading) {
    let count = reading.event.count();
    let came_back = reading.facts.has(Fact::LinkState);
    if reading.facts.has(Fact::PortState) {
        reading.say("port {port} is not active: its state is {port_state}");
    } else if count > 1 {
        reading.say("{device|a port}: the link went down more than once");
    } else if came_back {
        reading.say("{device|a port}: the link went down, and came up again");
    } else {
        reading.say("{device|a port}: the link went down");
    }
    reading.has_passed = came_back && count == 1;
    let is_rdma =
        device::names_rdma_device(&reading.facts) || !device::names_device(&reading.facts);
    if Boot::is_starting(reading.event.first.moment.uptime) && came_back && count <= 2 {
        reading.note("Links bounce while a node sets up its interfaces.");
        reading.dismiss();
        return;
    }
    if !is_rdma {
        reading.rule_out_rdma(Likely);
        reading.note("Nothing in the log makes {device|this interface} an RDMA interface.");
        return;
    }
    let was_up = reading.facts.has(Fact::WasActive) || count > 1;
    reading.blame(Cause, if was_up { Likely } else { Possible });
    reading.derive(Fact::LookAt, "cable or switch port");
    reading.note("The cable, a transceiver, the switch or an administrator took the link down; the log does not show which.");
    if !was_up {
        reading.note("No line shows that this port was ever up. One without a cable says the same when it is opened.");
    }
    if reading.boot.general.is(Fact::Cable, "unplugged") {
        reading.note("The adapter has also reported an unplugged cable.");
    }
    reading.suggest("See whether the port is active now: rdma link");
    reading.suggest("Read the switch's log, and its error counters for this port.");
}

pub fn module(reading: &mut Reading) {
    reading.say("{adapter}: the cable or transceiver[ in cage {module_number}] failed: {problem*}");
    reading.blame(Cause, Likely);
    reading.derive(Fact::LookAt, "cable or transceiver");
    reading.suggest("Read the module's type, temperature and light levels: ethtool -m INTERFACE");
    if reading
        .facts
        .texts(Fact::Problem)
        .any(|problem| problem.contains("Power") || problem.contains("power"))
    {
        reading.suggest(
            "Check that the slot gives the adapter the power that it needs for this module.",
        );
    }
    reading.suggest_disruptive("Reseat the cable, or replace it with one that the vendor lists.");
}

pub fn temperature(reading: &mut Reading) {
    reading.say("{adapter}: the adapter or a transceiver is too hot");
    reading.blame(Cause, Certain);
    reading.derive(Fact::LookAt, "cooling");
    reading.note("The firmware shuts the adapter down if it gets much hotter.");
    reading.suggest("Check the airflow over the adapter.");
}

pub fn gid_change(reading: &mut Reading) {
    /// A connection that has lost its address runs out of retries within this time.
    const RETRIES_END_S: f64 = 300.0;
    reading.say("the GID table[ of {ibdev*}] changed");
    let change = reading.event;
    let follows = |event: &FoldedEvent| {
        matches!(event.kind, WcError | Mlx5ErrorCqe | QpModifyFailed)
            && event.first.line > change.first.line
            && event.onset - change.last_at <= RETRIES_END_S
            && !event.facts.contradicts(&change.facts, &[Fact::Ibdev])
    };
    reading.note("An address of the adapter's interface came or went. A connection that uses a GID that is gone gets no more answers.");
    if !reading.episode().any(follows) {
        reading.dismiss();
        return;
    }
    reading.say_more(", and then the job's requests failed");
    // A port that goes down takes its addresses with it.
    reading.is_secondary = reading.near(PortDown).is_some();
    reading.blame(Victim, Likely);
    reading.derive(Fact::LookAt, "what changes this node's addresses");
    reading.suggest("Find what changed an address at that time, such as DHCP, a network manager, a container's start or a link that bounced: journalctl --since TIME");
    reading.suggest("See which GIDs the port has now, and at which indexes: qptrace check");
}
