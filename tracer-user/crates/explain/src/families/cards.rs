//! Firmware commands and hardware errors of Intel's, Broadcom's, Microsoft's, Huawei's, Amazon's
//! and Alibaba's adapters.

use super::advice;
use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::Reading;
use crate::matching::rule::{Rule, Sign, aside, detail, echo, event};
use crate::terms::Kind::*;
use crate::terms::{Fact, Layer, codes};

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    detail(IrdmaHwError, "OICR", r"ICE OICR event notification: oicr = {oicr:x}"),
    event(IrdmaHwError, "HMC~Error Push~Error GLPE_CRITERR", r"{problem=HMC Error|PE Push Error|critical PE Error}(, GLPE_CRITERR={error:x})?").on_device(),
    detail(IrdmaHwError, "Requesting", r"Requesting a {recovery=reset}\W*$").on_device(),
    event(IrdmaCmdFailed, "[op_code=", r"\[{command_text=[\w ]{1,50}?}( Cmd)? Error\]\[op_code={opcode:d}\] status={errno:d} waiting=%d completion_err=%d maj={major_error:x} min={minor_error:x}"),
    event(IrdmaCmdFailed, "maj_err_code", r"cqp opcode = {opcode:x} maj_err_code = {major_error:x} min_err_code = {minor_error:x}"),
    event(ProbeFailed, "init_state= runtime~init", r"(IRDMA hardware initialization FAILED init_state=%d status=|HW runtime init FAIL status = ){errno:d}").with(Fact::Driver, "irdma"),

    event(BnxtReCmdFailed, "cmdq[", r"cmdq\[{cmdq_cookie:x}\]={opcode:x} status {status:x}"),
    aside(BnxtReCmdFailed, "bnxt_re", r"Failed to {failed_step=(create|register|destroy|add|query|allocate) (HW \w+|[Ff]ence-MR|GID|MR)}").on_rdma_device(),
    event(WcError, "Processed", r"FP: CQ Processed Req wr_id\[%d\] = %x with status {bnxt_status:x}"),
    event(ProbeFailed, "Couldn't", r"{failed_step=Couldn't open port} {port:d}").on_rdma_device(),
    event(ProbeFailed, "bnxt_re", r"{failed_step=Failed to register with (IB|netedev)}").on_rdma_device(),
    detail(ProbeFailed, "Couldn't", r"{failed_step=Couldn't create ib_mad \w+}").on_rdma_device(),

    event(ManaCmdTimeout, "HWC:", r"HWC: Request timed out(!|: {waited_ms:d} ms)"),
    event(ManaCmdTimeout, "mana~", r"Command {opcode:x} timed out: {waited_ms:d} ms").on_rdma_device(),
    event(ManaCmdTimeout, "HWC test_eq", r"Timeout when (setting up|tearing down) HWC|test_eq timed out on queue"),
    aside(ManaCmdTimeout, "mana", r"Failed to (send (mana )?message|query \w+|fence RQ)|query timed out").on_rdma_device(),
    event(ManaCmdFailed, "HWC:", r"HWC: Failed hw_channel req: {status:x}"),

    event(HnsCmdTimeout, "mailbox mbox", r"\[cmd\] token %x (mailbox {opcode:x} )?timeout|failed to wait mbox status {status:x}"),
    event(HnsCmdFailed, "mailbox", r"\[cmd\] token %x mailbox {opcode:x} error {errno:d}"),
    event(HnsCmdFailed, "Cmdq", r"Cmdq IO error, opcode = {opcode:x}, return = {status:d}"),
    event(WcError, "cqe~status", r"error cqe status {syndrome:x}:"),
    event(QpAsyncError, "work~queue", r"(?i:{event=local work queue} {qpn:x} catast error|{event=invalid request|local access violation} (local )?work queue {qpn:x} error)").on_device(),
    event(QpAsyncError, "catas", r"{event=SRQ catas error}").on_device(),
    event(CqOverrun, "AEQ", r"{cqn=AEQ} overflow!").on_device(),
    event(DeviceFatal, "RoCE~client", r"In reset process RoCE (client uninit|reinit failed)"),

    event(EfaCmdTimeout, "admin~cmd", r"The device (didn't send any completion|sent a completion but the driver didn't receive any {lost=MSI-X} interrupt) for admin cmd {command=\w+}\({opcode:d}\)").on_rdma_device(),
    echo(EfaCmdTimeout, "(polling) register~timed", r"Wait for completion \(polling\) timeout|Reading register timed out").on_rdma_device(),
    event(EfaCmdFailed, "(opcode", r"Failed to (process|submit) command {command:w} \(opcode {opcode:d}\)( comp_status {status:d})? err {errno:d}").on_rdma_device(),

    event(WcError, "CQE_REQ_STS_", r"_CQE_REQ_STS_{wc_status_name=[A-Z_]+}_ERR\.( CQ icid=%x,)? QP icid={qpn:x}"),
    event(DeviceFatal, "Fatal", r"(iw_cxgb4:? ?)?{pci:p}: Fatal (Error$|error - DB overflow)"),
    event(DeviceFatal, "encountered", r"encountered fatal error, adapter stopped").on_rdma_device().sign_of(Sign::Fatal),
    // hfi1 and qib say this after a PCIe error.
    event(DeviceFatal, "Frozen, Permanent", r"State (Frozen, requesting reset|Permanent Failure, disabling)").on_rdma_device().sign_of(Sign::Fatal),
    event(DeviceFatal, "freeze", r"Aborted freeze recovery|Entering SPC freeze").on_rdma_device(),
];

pub fn irdma_hardware(reading: &mut Reading) {
    reading.say("{adapter|irdma}: the RDMA engine reported a hardware error[: {problem*}]");
    reading.blame(Cause, Likely);
    reading.note("The driver asked for a {recovery} of the whole adapter, which stops its Ethernet traffic too.");
    advice::failed_firmware(reading);
    reading.suggest_disruptive("If the node does not use RDMA, keep irdma from loading.");
}

pub fn timed_out(reading: &mut Reading) {
    reading.say(
        "{adapter|an adapter}: a firmware command timed out[: {command*}][, opcode {opcode*}]",
    );
    if reading.facts.has(Fact::Lost) {
        reading.blame(Unknown, Likely);
        reading.note("The adapter had done the work: its interrupt did not arrive.");
        return;
    }
    reading.blame(Cause, Likely);
    reading.note("The firmware did not answer. In a virtual machine, the host may be the reason.");
    advice::failed_firmware(reading);
}

pub fn refused(reading: &mut Reading) {
    reading.say("{adapter|an adapter}: a firmware command failed[: {command*}][: {command_text*}][: {command_name}][, status {status*}][, {error}]");
    if reading.facts.number(Fact::Errno) == Some(codes::ETIMEDOUT) {
        reading.layer = Layer::Adapter;
        timed_out(reading);
        return;
    }
    reading.note("The firmware answered, and refused. A limit, a bad parameter, and a mismatch of driver and firmware can each be the reason.");
    advice::compare_versions(reading);
}

pub fn bnxt_refused(reading: &mut Reading) {
    reading.decode(Fact::CommandName, Fact::Opcode, codes::bnxt_re_command);
    refused(reading);
}
