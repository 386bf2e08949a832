//! NCCL, RCCL and their plugins.

use crate::diagnosis::explanation::{AdapterRole::*, Confidence::*};
use crate::diagnosis::reading::{Concern, Reading};
use crate::matching::rule::{Rule, aside, context, detail, echo, event};
use crate::terms::Ending::Tcp;
use crate::terms::Kind::*;
use crate::terms::{Fact, device};

/// A format for an error completion, as each release from 2.3 on has worded it.
macro_rules! completion {
    ($before:literal) => {
        concat!(
            $before,
            r"NET/IB\S* ?: ?Got completion (from peer ({peer:a}(\x25[\w.-]+)?(<%d>)? |.{0,120}?))?with (error |status=(\w+\()?){wc_status:d}\)?,? ",
            r"opcode[ =](\w+\()?{wc_opcode:d}\)?,? ((len|reqSize)[ =]%d,? )?vendor[ _]err[ =]{vendor_err:d}",
            r"( (\(|req_type=)?{operation=Send|Recv|Flush|IPut|Unused}\)?)?",
            r"( localGid {local_gid=[0-9a-f:.]*[0-9a-f]} remoteGids? ?{remote_gid=[0-9a-f:.]+})?( hca {ibdev:w})?"
        )
    };
}

const NO_DEVICE: &str = "it found no usable device";
const NO_LIBRARY: &str = "it could not load libibverbs";
const TURNED_OFF: &str = "NCCL_IB_DISABLE is set";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    event(WcError, "vendor", completion!("WARN ")).by("NCCL"),
    // PyTorch repeats the completion under "Last error:".
    echo(WcError, "vendor", completion!("")).by("NCCL"),
    // A line that is cut short, or that another rank wrote into, keeps what can be read.
    event(WcError, "Got~completion", r"NET/IB\S* ?: ?Got completion (from peer {peer:a}(\x25[\w.-]+)?(<%d>| with)|with)( ?(with )?(error |status=(\w+\()?){wc_status:d}[ ,\)])?").by("NCCL"),
    context("devIndex=", r"NET/IB: (\w+: )?Got (CQE|completion) with error \(devIndex"),
    aside(WcError, "communicator", r"communicator encountered a fatal error").by("NCCL"),
    event(QpModifyFailed, "ibv_modify_qp", r"Call to ibv_modify_qp failed with (error |{errno:d} ){error_text=[A-Z][a-z]+( [a-z]+){0,4}?}( errno {errno:d}|, on dev {ibdev:w}:%d, curr state \w+, next state {qp_state:w}(, local GID index %d, local GID {local_gid=[0-9a-f:.]+}, remote GID {remote_gid=[0-9a-f:.]+})?|\W*$)").by("NCCL").unless_chatter(),
    event(QpModifyFailed, "ibv_modify_qp", concat!(r"Call to ibv_modify_qp failed", strerror!())).by("NCCL").unless_chatter(),
    event(VerbsCallFailed, "ibv_ mlx5dv_", concat!(r"Call to {call=(ibv|mlx5dv)_\w+}(\(\))? (failed|returned)", strerror!())).by("NCCL").unless_chatter(),
    event(VerbsCallFailed, "Unable", r"NET/IB ?: Unable to {call=open|query} device {ibdev:w}").by("NCCL"),
    context("OOB", r"NET/IB\S* ?: Using .*OOB [\w.-]+:{address:a}"),
    context("Bootstrap", r"NCCL INFO Bootstrap ?: Using (\[%d\])?[\w.-]+:{address:a}"),
    event(VerbsCallFailed, "any~NET~plugin network~IB", r"WARN (Failed to {call=initialize any NET plugin}|Error: {problem=network IB\w* not found})").by("NCCL").with(Fact::Call, "open device"),
    event(RdmaConnectFailed, "incompatible~dev", r"NET/IB ?: Attempted to (connect|merge) {problem=incompatible devices}: \[%d\]{remote_ibdev=\w+}:%s and \[%d\]{ibdev=\w+}").by("NCCL"),
    event(GidChange, "GID~table", r"NET/IB ?: {ibdev=\w+}:{port:d} GID table changed").by("NCCL"),
    context("nranks", r"NCCL INFO .{0,60}comm %x rank {group_rank:d} nranks {group_size:d} "),

    event(SocketFallback, "Using~network", r"NCCL INFO Using network {job_network=Socket}").by("NCCL"),
    context("Using~network", r"NCCL INFO Using network {job_network=IB|AWS|Libfabric|OFI|UCX}"),
    echo(SocketFallback, "NET/Socket~:~U", r"NCCL INFO NET/Socket ?: Using \[%d\]{netdev=[\w.-]+}:").by("NCCL"),
    context("No~device~found", r"NET/IB ?: No device found").with(Fact::NoRdmaBecause, NO_DEVICE),
    context("libibverbs.so", r"NCCL \w+ Failed to open libibverbs").with(Fact::NoRdmaBecause, NO_LIBRARY),
    context("NCCL_IB_DISABLE", r"NCCL INFO NCCL_IB_DISABLE set by environment to 1").with(Fact::NoRdmaBecause, TURNED_OFF),
    context("NCCL_IB_HCA", r"NCCL INFO NCCL_IB_HCA set to [=^]*{wanted_devices:w}"),

    event(JobFailure, "socketStartConnect PollConnect Net~:~Connect", r"(socket(Start|Poll)Connect|ncclOsSocket(Start|Poll)Connect|Net ):? (([Cc]onnect )?to {peer:a}|exceeded|connect returned|poll\(\))").ending(Tcp).with(Fact::Problem, "a TCP connection could not be made").by("NCCL").unless_chatter(),
    event(JobFailure, "interface~found", r"(Bootstrap|Net|NET/Socket) ?: {problem=[Nn]o (socket |usable listening )?interface found}").ending(Tcp).by("NCCL").unless_chatter(),
    event(JobFailure, "Bootstrap~Root", r"Bootstrap Root ?: (mismatch in|rank %d of %d ranks has already checked in)").ending(Tcp).with(Fact::Problem, "the ranks disagree on their numbers"),

    detail(JobCommError, "ncclRemoteError ncclSystemError ncclInternalError", r"\b{problem=ncclRemoteError|ncclSystemError|ncclInternalError}\b").by("NCCL"),
    detail(JobCommError, "NCCL~error NCCL~failure", r"NCCL (error|failure)\b.{0,200}?{problem=remote process exited|unhandled system error|internal error}").by("NCCL"),
    detail(JobCommError, "communicator~was", r"NCCL {problem=communicator was aborted}").by("NCCL"),
    event(JobCommError, "remote~peer", r"{problem=Connection closed by remote peer}( {peer:a})?").by("NCCL").unless_chatter(),
    event(JobCommError, "Call~to~recv Call~to~send", r"Call to (recv from|send to) {peer:a}\S* failed : {problem=Connection reset by peer|Broken pipe|Connection timed out}").by("NCCL").unless_chatter(),
];

pub fn socket_fallback(reading: &mut Reading) {
    let general = &reading.boot.general;
    if general
        .texts(Fact::JobNetwork)
        .any(|network| network != "Socket")
    {
        reading.say("NCCL set up TCP sockets, and uses another network");
        reading.dismiss();
        return;
    }
    for fact in [Fact::NoRdmaBecause, Fact::WantedDevices] {
        reading.facts.adopt(fact, general);
    }
    reading.say("NCCL uses TCP sockets[ on {netdev}], not RDMA[: {no_rdma_because}]");
    let is_unasked =
        general.has(Fact::NoRdmaBecause) && !general.is(Fact::NoRdmaBecause, TURNED_OFF);
    if !is_unasked {
        reading.dismiss();
        return;
    }
    reading.blame(Unknown, Likely);
    if reading.facts.has(Fact::WantedDevices) {
        reading.note("The job asks for {wanted_devices} in NCCL_IB_HCA, so it was meant to use RDMA. Over TCP it is many times slower.");
    } else if reading
        .facts
        .text(Fact::Netdev)
        .is_some_and(device::is_ipoib_name)
    {
        reading.note("{netdev} is an IPoIB interface, so this node has an RDMA adapter. Over TCP the job is many times slower.");
    } else {
        reading.concern = Concern::Unknown;
        reading.note("The log does not show whether this node has an RDMA adapter. If it has, the job is many times slower than it could be.");
    }
    if general.is(Fact::NoRdmaBecause, NO_LIBRARY) {
        reading.suggest("In the job's own environment, look for libibverbs. The packages libibverbs1 and ibverbs-providers, or rdma-core, have it: ldconfig -p | grep libibverbs");
    }
    reading.suggest("In the job's own environment, see whether it has a device with an active port, under the name that NCCL_IB_HCA gives: ibv_devinfo");
    reading.suggest(
        "In a container, see whether it was given the device files: ls -l /dev/infiniband",
    );
}
