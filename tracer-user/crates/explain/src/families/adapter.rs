//! Firmware that failed, and adapters that did not come up or went away.

use std::collections::HashSet;

use qptrace_trace::codes::mlx5_health;

use super::advice;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Rule, Sign, aside, context, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, Layer, codes, device, pci_slot};

/// The default limit for a firmware command, in mlx4 and in mlx5.
const COMMAND_TIMEOUT_S: f64 = 60.0;
/// mlx5's health sensor for a PCI channel that is offline.
const SENSOR_PCI_OFFLINE: i64 = 2;
/// mlx5's statuses for an internal error, a bad state of the system, and firmware that is not ready.
const MLX5_SICK_STATUSES: [i64; 3] = [0x1, 0x4, 0x7];
/// mlx5's statuses for a limit that is exceeded, and for a lack of resources.
const MLX5_EXHAUSTED_STATUSES: [i64; 2] = [0x8, 0xf];
const MLX4_INTERNAL_ERROR: i64 = 0x1;

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(DeviceUnreachable, "unavailable", r"PCI slot (%d )?is unavailable").with(Fact::Reads, "all ones"),
    event(DeviceUnreachable, "mlx5_", r"PCI reads still not working").with(Fact::Reads, "all ones"),
    event(DeviceUnreachable, "offline", r"PCI channel offline").on_rdma_device(),
    event(DeviceUnreachable, "accessed", r"PCI can't be accessed to read vendor id"),
    event(DeviceUnreachable, "aborting", r"PCI device did not come back after reset"),
    detail(DeviceUnreachable, "_err_detected", r"mlx[45]_pci_err_detected( was called|.{0,70}pci channel state = {pci_channel_state:d})?").sign_of(Sign::Fatal),
    aside(DeviceUnreachable, "_pci_resume", r"mlx5_pci_resume(:| .{0,80}) device {recovery=recovered}").sign_of(Sign::Started),
    aside(DeviceUnreachable, "_slot_reset", r"mlx5_pci_slot_reset .{0,60}Exit, err = 0,"),
    event(DeviceUnreachable, "inaccessible", r"([Uu]nable to|can't) change power state from \w+ to \w+(, device| \(config space) inaccessible").with(Fact::Reads, "all ones"),
    event(DeviceUnreachable, "giving", r"not ready {waited_ms:d}ms after {reset:t}; giving up").on_device(),
    detail(DeviceUnreachable, "65535.65535 fw_ver", r"(fw_ver|firmware version:) (65535\.65535\.65535|0xffffffff)").with(Fact::Reads, "all ones"),
    detail(DeviceUnreachable, "buf[", r"buf\[00\]: {buf0=ffffffff}").on_rdma_device().with(Fact::Reads, "all ones"),
    detail(DeviceUnreachable, "mlx5_", r"Waiting for FW \S+ timeout abort in %ds \(0xffffffff\)").with(Fact::Reads, "all ones"),
    event(DeviceUnreachable, "Fatal", r"(poll|print)_health:%d:\(pid %d\): Fatal error 1 detected").with(Fact::Reads, "all ones").sign_of(Sign::Fatal),
    detail(DeviceUnreachable, "0xff", r"\b(synd 0xff:|hw_id 0xffffffff)").with(Fact::Reads, "all ones"),
    aside(DeviceUnreachable, "0xff", r"\b((assert_\S+|raw fw_ver) 0xffffffff|ext_syn[dc] 0xffff)\b"),
    context("firmware", r"firmware version: {fw_version=\d+\.\d+\.\d+}").on_rdma_device().sign_of(Sign::Started),

    event(Mlx5Health, "compromised", r"device's health compromised( - {reason=reached miss count})?"),
    event(Mlx5Health, "Fatal", r"(poll|print)_health:%d:\(pid %d\): Fatal error ({sensor:d} )?detected").sign_of(Sign::Fatal),
    echo(Mlx5Health, "observed,", r"Health issue observed, {synd_text:t}, severity\({severity:d}\)"),
    detail(Mlx5Health, "assert_var[0]", r"assert_var\[0\] {assert_var0:x}"),
    aside(Mlx5Health, "assert_var", r"assert_var\[%d\] %x"),
    aside(Mlx5Health, "assert_", r"assert_(exit_ptr {assert_exit_ptr:x}|callra {assert_callra:x})"),
    aside(Mlx5Health, "fw_ver", r"fw_ver ({fw_version=\d+\.\d+\.\d+}|{raw_fw_ver=0x%x})"),
    aside(Mlx5Health, "hw_id irisc_index ext_syn", r"(hw_id {hw_id:x}|irisc_index {irisc_index:d}|ext_syn[dc] {ext_synd:x})"),
    aside(Mlx5Health, "print_health_info", r"\): (time {fw_time:d}|rfr {rfr:d}|crr {crr:d}|severity {severity:d})"),
    detail(Mlx5Health, "synd", r"\bsynd {synd=0x%x}: {synd_text:t}"),
    detail(Mlx5Health, "handling", r"handling bad device here"),
    detail(Mlx5Health, "mlx5_", r"(mlx5_enter_error_state|mlx5_error_sw_reset):%d:\(pid %d\): (start|end)|Driver is in error state|NIC IFC still"),
    aside(Mlx5Health, "recovery", r"health recovery {recovery=succeeded}").sign_of(Sign::Started),
    aside(Mlx5Health, "recovery", r"health recovery {recovery=failed}|starting health recovery flow"),
    // A reset for new firmware is an administrator's. So is a teardown, which has a slower way to fall back on.
    context("Sync~ Got~Device", r"Reset Ack\. Device reset is expected|Got Device Reset|Sync Reset( now\. Device is going to reset| Unload\. Function is forced down| Unload done|, got reset action)").on_rdma_device(),
    context("teardown", r"teardown with (force|fast) mode failed").on_rdma_device(),

    event(Mlx5CmdTimeout, "leak", r"(cmd\[{command_slot:d}\]: )?{command=\w+|unknown command opcode}\({opcode:x}\) (Async, )?timeout\. Will cause a leak").after_waiting(COMMAND_TIMEOUT_S),
    echo(Mlx5CmdTimeout, "wait_func", r"cmd\[{command_slot:d}\]: {command=\w+|unknown command opcode}\({opcode:x}\) No done completion").after_waiting(COMMAND_TIMEOUT_S),
    event(Mlx5CmdTimeout, "mlx5_", r"{command:w}\({opcode:x}\) (canceled on out of queue timeout|timed? ?out while waiting for)").after_waiting(COMMAND_TIMEOUT_S),
    detail(Mlx5CmdTimeout, "arrived", r"Command completion arrived after timeout \(entry idx = {late_slot:d}\)"),

    event(Mlx5CmdFailed, "op_mod", r"{command=\w+|unknown command opcode}\({opcode:x}\) op_mod\(%x\) failed, status {fw_status_text=[\w \x28\x29]{1,40}?}\({fw_status=0x%x}\), syndrome \({syndrome:x}\)(, err\({errno:d}\))?"),
    event(Mlx5CmdFailed, "command~entry", r"failed to allocate command entry").with(Fact::Problem, "no command slot was free"),
    detail(Mlx5CmdFailed, "mlx5_", r"{step=async reg mr|alloc (td|pd)|create mkey} failed(\. status|,) {errno:d}").on_rdma_device(),
    detail(Mlx5CmdFailed, "ipoib_intf_alloc", r"{ibdev=mlx5_\w+}, {port:d}: {step=ipoib_intf_alloc} failed {errno:d}"),

    event(Mlx4CmdTimeout, "mlx4_ mthca", r"command {timed_out_command:x} (\(op=%x\) )?timed out").on_device().after_waiting(COMMAND_TIMEOUT_S),
    event(Mlx4CmdTimeout, "mlx4_", r"mlx4_cmd_post:cmd_pending failed|Communication channel is not idle"),
    event(Mlx4CmdFailed, "mlx4_ mthca", r"command {failed_command:x} failed: (in_param=.{0,80})?fw status = {fw_status:x}").on_device(),
    event(Mlx4CmdFailed, "HW2SW_ SW2HW_", r"{command=(HW2SW|SW2HW)_[A-Z]+} failed \({errno:d}\)( for (CQN {cqn:x}|SRQN {srqn:x}))?"),
    event(Mlx4CmdFailed, "mlx4_", r"vhcr command:? ?{failed_command:x} slave:%d failed with error:%d, status {errno:d}"),

    event(Mlx4CatastrophicError, "Internal", r"Internal error detected(:| on the communication channel)").on_rdma_device().sign_of(Sign::Fatal),
    event(Mlx4CatastrophicError, "Catastrophic", r"Catastrophic error detected: {reason:t}").on_device().sign_of(Sign::Fatal),
    echo(Mlx4CatastrophicError, "going", r"device is going to be reset").on_rdma_device().sign_of(Sign::Fatal),
    detail(Mlx4CatastrophicError, "Internal", r"Internal error (detected, restarting device|mark was detected)").on_rdma_device(),
    detail(Mlx4CatastrophicError, "mlx4_ib_handle_catas_error", r"mlx4_ib_handle_catas_error (was started|ended)"),
    aside(Mlx4CatastrophicError, "buf[", r"buf\[(00\]: {buf0:x}|%x\]: %x)"),
    aside(Mlx4CatastrophicError, "mlx4_restart", r"mlx4_restart_one was ended, ret={restart_status=-?0}\b").sign_of(Sign::Started),
    aside(Mlx4CatastrophicError, "mlx4_", r"device was {recovery=reset} successfully|mlx4_restart_one was ended, ret={restart_status:d}|Fail to reset HCA"),
    aside(Mlx4CatastrophicError, "ib_srpt", r"received unrecognized IB event {ib_event:d}"),
    event(Mlx4Semaphore, "semaphore,", r"Failed to obtain HW semaphore, aborting").on_device(),
    aside(Mlx4Semaphore, "aborting", r"Failed to reset HCA, aborting"),

    event(BnxtReFwStall, "STALL", r"FW STALL Detected\. cmdq\[{cmdq_cookie:x}\]={opcode:x} waited \({waited_ms:d} > {limit_ms:d}\) msec"),
    event(BnxtReFwStall, "cmdq[", r"cmdq\[{cmdq_cookie:x}\]={opcode:x} timedout \({waited_ms:d}\) ?msec"),
    detail(BnxtReFwStall, "rcfw", r"rcfw timedout: cookie = {cmdq_cookie:x}"),

    event(Hfi1SdmaError, "SDMA", r"SDMA \({engine:d}\) engine error: {error:x}( state {state:w})?"),
    event(Hfi1SdmaError, "SDMA", r"SDMA (engine {engine:d} - timeout waiting for engine to halt|Error: {error:w})"),
    aside(Hfi1SdmaError, "descq_head:", r"descq_head: {descq_head:d} descq_tail: {descq_tail:d}( freecnt: {freecnt:d})?"),
    aside(Hfi1SdmaError, "sdmadesc[ desc0: aidx:", r"sdmadesc\[%d\]|desc0:|aidx: "),

    event(ProbeFailed, "probe", r"{driver=[\w-]+}(\.\w+)?: probe of ({pci:p}|%s) failed with error {errno:d}").sign_of(Sign::ProbeFailed),
    event(ProbeFailed, "probe", r"probe with driver {driver=[\w-]+}(\.\w+)? failed with error {errno:d}").sign_of(Sign::ProbeFailed),
    echo(ProbeFailed, "mlx5_", r"{failed_function=mlx5_(load_one|init_one|pci_init|load|function_setup)} failed with error code {errno:d}"),
    // Drivers try optional files, and carry on without them.
    context("firmware", r"Direct firmware load for %s failed|firmware: failed to load").on_rdma_device(),
    context("mlx5_", r"Waiting for FW \S+ timeout abort in"),
    detail(ProbeFailed, "Firmware", r"Firmware over {waited_ms:d} MS in {fw_state=(pre-)?initializing} state, aborting"),
    context("mlx5_", r": {failed_step=handle_hca_\w+|set_hca_\w+|(enable|init|query) hca|mlx5_\w+} failed$").on_rdma_device(),
    context("aborting", r": {failed_step=[\w ()'./-]{1,70}}, aborting").on_rdma_device(),
];

/// Reads a report of firmware trouble that only shows that the adapter cannot be read.
fn cut_off(reading: &mut Reading) {
    if reading.near(DeviceUnreachable).is_some() {
        reading.layer = Layer::Aftermath;
        reading.is_secondary = true;
    } else {
        reading.kind = DeviceUnreachable;
    }
    reading.blame(Unknown, Likely);
    reading.note("The adapter does not answer on PCIe. Values of all ones are failed reads, not firmware syndromes.");
    advice::lost_card(reading);
}

pub fn health(reading: &mut Reading) {
    let adapters: HashSet<_> = reading.facts.texts(Fact::Pci).map(pci_slot).collect();
    reading.derive(Fact::Adapters, adapters.len().max(1));
    reading.decode(Fact::SensorText, Fact::Sensor, codes::mlx5_sensor);
    let gone = reading.near(DeviceUnreachable);
    if (gone.is_some() || reading.facts.number(Fact::Sensor) == Some(SENSOR_PCI_OFFLINE))
        && !reading.facts.has(Fact::Synd)
    {
        reading.derive(
            Fact::AllOnes,
            gone.is_some_and(|gone| gone.facts.has(Fact::Reads)),
        );
        reading.say("{adapter|mlx5}: the health check cannot reach the adapter[: {sensor_text}]");
        cut_off(reading);
        return;
    }
    reading.decode(Fact::SyndMeaning, Fact::Synd, |synd| {
        Some(mlx5_health(synd.try_into().ok()?))
    });
    reading.say(
        "{adapter|mlx5}: the firmware failed its health check[: {synd_text}][: {sensor_text}]",
    );
    reading.blame(
        Cause,
        if reading.facts.has(Fact::Synd) {
            Certain
        } else {
            Likely
        },
    );
    reading.note("It reports {synd_meaning}: syndrome {synd}[, extended syndrome {ext_synd}][, assert at {assert_exit_ptr}]. Only the vendor can read more from these.");
    if reading.facts.all(Fact::Pci).count() > 1 {
        reading.note("Several PCI functions of one adapter report it: they share the firmware, so this is one failure.");
    }
    reading.note("The driver's recovery {recovery}.");
    if reading
        .facts
        .text(Fact::SyndText)
        .is_some_and(|text| text.contains("temperature"))
    {
        reading.derive(Fact::LookAt, "cooling");
        reading.suggest("Check the airflow over the adapter.");
    }
    reading.suggest(
        "See whether the driver has recovered it, and whether it kept a dump: devlink health show",
    );
    advice::failed_firmware(reading);
}

pub fn mlx5_timeout(reading: &mut Reading) {
    reading.derive(Fact::CommandTimeoutS, COMMAND_TIMEOUT_S as u64);
    reading.say("{adapter|mlx5}: firmware command[ {command*}] timed out");
    reading.blame(Cause, Likely);
    reading.note(if reading.facts.has(Fact::LateSlot) {
        "A completion arrived after the timeout, so the firmware is slow rather than dead."
    } else {
        "The firmware did not answer in time, which is 60 s unless it sets another limit. It is hung or overloaded."
    });
    advice::failed_firmware(reading);
}

pub fn mlx5_failed(reading: &mut Reading) {
    const RDMA_OBJECTS: [&str; 10] = [
        "QP", "MKEY", "CQ", "SRQ", "DCT", "_PD", "UAR", "XRC", "ROCE", "MAD_IFC",
    ];
    const ROUTINE_COMMANDS: [&str; 3] = ["ACCESS_REG", "QUERY_", "FLOW_"];
    if !reading.facts.has(Fact::Command) {
        unsent_command(reading);
        return;
    }
    reading.say(
        "{adapter|mlx5}: the firmware refused {command*}: {fw_status_text} (syndrome {syndrome})",
    );
    let is_for = |parts: &[&str]| {
        let mut commands = reading.facts.texts(Fact::Command);
        commands.any(|command| {
            parts
                .iter()
                .any(|part| command.to_uppercase().contains(part))
        })
    };
    let is_rdma = is_for(&RDMA_OBJECTS);
    let is_routine = is_for(&ROUTINE_COMMANDS);
    let status = reading.facts.number(Fact::FwStatus);
    if status.is_some_and(|status| MLX5_SICK_STATUSES.contains(&status)) && !is_routine {
        reading.layer = Layer::Adapter;
        reading.blame(Cause, Likely);
        advice::failed_firmware(reading);
        return;
    }
    if is_routine && !is_rdma {
        reading.note("The firmware answered, so it runs. It refuses to read or set what it lacks or restricts, as when a monitor asks.");
        reading.dismiss();
        return;
    }
    if !is_rdma && reading.near(ProbeFailed).is_none() {
        reading.concern = Concern::Unknown;
    }
    if status.is_some_and(|status| MLX5_EXHAUSTED_STATUSES.contains(&status)) {
        reading.blame(Victim, Likely);
        reading.note("The firmware has no more of these objects to give. Too many are in use, or programs have leaked them. Its limit can be lower than the one that the device states.");
        advice::count_resources(reading);
        return;
    }
    reading.note("The firmware answered, and refused. Only the vendor can read the syndrome; a limit or a bad parameter is the usual reason.");
    let connect = reading.near(RdmaConnectFailed);
    let step = connect
        .and_then(|connect| connect.facts.text(Fact::Step))
        .unwrap_or_default();
    if step.to_uppercase().contains("PI MR") {
        reading.note("The refused memory keys are for NVMe's protection information (T10-PI). This node's firmware does not offer what its driver asks for; the target took no part.");
    }
    if reading.facts.is(Fact::FwStatusText, "bad parameter") {
        reading.blame(Victim, Possible);
    }
    reading.derive(Fact::LookAt, "this node's firmware and driver");
    advice::compare_versions(reading);
    reading.suggest("Search the driver's release notes and known issues for syndrome {syndrome}.");
}

/// Reads the failure of a command that no line shows the firmware to have seen.
fn unsent_command(reading: &mut Reading) {
    reading.say("{adapter|mlx5}: the driver could not run a firmware command[: {problem}][; then {step*} failed][ with {error}]");
    if reading.near(Mlx5CmdTimeout).is_some() {
        reading.layer = Layer::Aftermath;
        reading.is_secondary = true;
        reading.note("Each command that times out keeps its slot.");
    } else if reading.facts.has(Fact::Problem) {
        reading.blame(Victim, Possible);
        reading.derive(Fact::LookAt, "the driver's version");
        reading.note("No command timed out, so nothing shows that the firmware is stuck. Some drivers have a race over their command slots, which strikes when many commands come at once, as at loading.");
        reading.suggest("See whether this began with an update of the kernel or the driver, and look for later fixes to mlx5's command interface: uname -r");
        reading.suggest_disruptive("Boot the last kernel that worked, or a later one.");
    } else {
        reading.suggest("Look for the firmware's own error before this line.");
        advice::compare_versions(reading);
    }
}

pub fn mlx4_timeout(reading: &mut Reading) {
    reading.decode(
        Fact::CommandName,
        Fact::TimedOutCommand,
        codes::mlx4_command,
    );
    reading.derive(Fact::CommandTimeoutS, COMMAND_TIMEOUT_S as u64);
    reading
        .say("{adapter|mlx4}: firmware command[ {timed_out_command}][ ({command_name})] timed out");
    reading.blame(Cause, Likely);
    reading.note("The firmware stopped answering. The command named is the first to notice, and need not be the reason.");
    advice::failed_firmware(reading);
}

pub fn mlx4_failed(reading: &mut Reading) {
    reading.decode(Fact::CommandName, Fact::FailedCommand, codes::mlx4_command);
    reading.decode(Fact::FwStatusName, Fact::FwStatus, codes::mlx4_status);
    reading.say("{adapter|mlx4}: firmware command[ {command*}][ {failed_command}][ ({command_name})] failed[ with {error}][ with status {fw_status}][ ({fw_status_name})]");
    if reading.facts.number(Fact::FwStatus) == Some(MLX4_INTERNAL_ERROR)
        || reading
            .facts
            .number(Fact::Errno)
            .is_some_and(codes::is_unanswered_command)
    {
        reading.blame(Cause, Likely);
        reading.note("The firmware is hung or in its error state. Old drivers report a command's timeout as -16.");
        advice::failed_firmware(reading);
    } else {
        reading.layer = Layer::Queue;
        reading.note("The firmware answered, and refused the command.");
        advice::compare_versions(reading);
    }
}

pub fn catastrophe(reading: &mut Reading) {
    reading.decode(Fact::IbEventName, Fact::IbEvent, codes::ib_event);
    reading.facts.adopt(Fact::Ibdev, &reading.boot.general);
    reading.facts.adopt(Fact::Peer, &reading.boot.general);
    if reading
        .near(DeviceUnreachable)
        .is_some_and(|dead| dead.facts.has(Fact::Buf0))
    {
        reading.derive(Fact::AllOnes, true);
        reading.say("{adapter|mlx4}: the adapter's error buffer reads as all ones");
        cut_off(reading);
        return;
    }
    reading.say("{adapter|mlx4}: the adapter had a fatal internal error[: {reason}]");
    reading.blame(Cause, Likely);
    if reading.facts.is(Fact::Recovery, "reset") {
        reading.say_more(", and was reset");
    }
    reading.note("Every queue on the adapter is lost.[ Only the vendor can read its error buffer, which starts with {buf0}.]");
    advice::failed_firmware(reading);
}

pub fn semaphore(reading: &mut Reading) {
    reading.say("{adapter}: the driver could not take the reset semaphore");
    reading.blame(Cause, Possible);
    reading.note("The driver polls that semaphore for 10 s before it resets the adapter. One that is held and an adapter that does not answer on PCIe look alike.");
    if let Some(probe) = reading.near(ProbeFailed) {
        reading.facts.adopt(Fact::Errno, &probe.facts);
        reading.derive(
            Fact::ErrnoName,
            reading.facts.number(Fact::Errno).and_then(codes::errno),
        );
        reading.say("{driver|mlx4}'s probe of {pci|the adapter} failed[ with {error}] on the reset semaphore");
    }
    advice::lost_card(reading);
}

pub fn bnxt_stall(reading: &mut Reading) {
    reading.decode(Fact::CommandName, Fact::Opcode, codes::bnxt_re_command);
    reading.say("{adapter|bnxt_re}: the RoCE firmware did not answer[ command {opcode}][ ({command_name})][ for {waited_ms} ms]");
    reading.blame(Cause, Likely);
    advice::failed_firmware(reading);
    reading.suggest_disruptive("If the node does not use RoCE, keep bnxt_re from loading.");
}

pub fn sdma(reading: &mut Reading) {
    reading.say("{device|hfi1}: send DMA engine[ {engine*}] stopped[ in state {state}]");
    reading.blame(Cause, Possible);
    reading.note("The engine halted[ with its ring's head at {descq_head} and its tail at {descq_tail}]. A bad DMA address from the driver does this, and so does a hardware fault.");
    reading.suggest("Look for IOMMU faults before this line, and note which kernel last worked.");
}

pub fn probe(reading: &mut Reading) {
    if let Some(adapter) = reading.boot.adapter(&reading.facts) {
        reading.facts.adopt(Fact::FailedStep, adapter);
    }
    reading.say("{driver|the driver}'s probe[ of {pci*}][ of {ibdev}] failed[ with {error}][ at \"{failed_step}\"][: the firmware stayed {fw_state}]");
    if !device::names_rdma_device(&reading.facts) {
        another_device(reading);
        return;
    }
    if let Some(semaphore) = reading.near(Mlx4Semaphore) {
        reading.facts.remove(Fact::FailedStep);
        reading.facts.add(Fact::FailedStep, "reset semaphore");
        reading.conclude_as(semaphore);
        return;
    }
    if reading.facts.has(Fact::FwState)
        || reading
            .facts
            .number(Fact::Errno)
            .is_some_and(codes::is_unanswered_command)
    {
        reading.blame(Cause, Likely);
        reading.note("The firmware did not start, or did not answer.");
        advice::failed_firmware(reading);
        return;
    }
    reading.note("The driver did not take the adapter, so it has no RDMA device. A mismatch of driver and firmware does this, as does a lack of PCI resources.");
    advice::compare_versions(reading);
    reading.suggest("See whether the adapter got its memory regions: lspci -v -s {pci}");
}

/// Reads trouble of a device that is no RDMA adapter.
fn another_device(reading: &mut Reading) {
    reading.dismiss();
    reading.confidence = Certain;
}

pub fn unreachable(reading: &mut Reading) {
    reading.derive(Fact::AllOnes, reading.facts.has(Fact::Reads));
    reading.say("{adapter|a device} does not answer on PCIe[: reads return {reads}]");
    let has_other_driver = reading.facts.has(Fact::Driver)
        && !device::names_rdma_device(&reading.facts)
        && reading.boot.adapter(&reading.facts).is_none();
    if has_other_driver || reading.facts.has(Fact::PortPci) {
        another_device(reading);
        return;
    }
    reading.blame(Unknown, Likely);
    reading.note(
        "The driver has reset the adapter, and it has {recovery}. Every queue that it had is lost.",
    );
    reading.note("The card, its slot, its power or the PCIe link failed. Values of all ones are failed reads, not firmware syndromes.");
    advice::lost_card(reading);
}
