//! One file per family of messages: its kinds, their formats, and what they mean.
//!
//! To cover a new format, add a row to its family's `RULES`. The first rule that fits wins.
//! A new kind of event also needs its variant of [`Kind`], and the compiler then asks for the rest.

/// A format for the words of `strerror`, and the errno that may follow them.
macro_rules! error_words {
    () => {
        r"{error_text=Cannot allocate memory|Invalid argument|Bad address|Connection (timed out|refused)|No such (device|file or directory)|Network is unreachable|No route to host|(Operation|Protocol) not (supported|permitted)|Permission denied|(Remote I/O|Input/output) error|Resource temporarily unavailable|Device or resource busy|No data available|No space left on device|Cannot assign requested address}( \[{errno:d}\]| \({errno:d}\)| errno {errno:d})?"
    };
}

/// The same, for words that may follow soon.
macro_rules! strerror {
    () => {
        concat!(r"(.{0,80}?\b", error_words!(), ")?")
    };
}

mod adapter;
mod advice;
mod calls;
mod cards;
mod completions;
mod connections;
mod consumers;
mod fabrics;
mod job_comm;
mod job_completions;
mod job_ends;
mod kernel;
mod library;
mod link;
mod lustre;
mod modules;
mod nccl;
mod nvme;
mod nvshmem;
mod platform;
mod pytorch;
mod queues;
mod spdk;
mod transfer_engines;
mod transmit;
mod unknown;
mod verbs;

#[cfg(test)]
mod tests;

use crate::diagnosis::reading::Reading;
use crate::matching::Matcher;
use crate::matching::rule::Rule;
use crate::terms::Kind;

pub fn kernel_rules() -> impl Iterator<Item = &'static Rule> {
    let tables = [
        lustre::RULES,
        transmit::RULES,
        completions::RULES,
        queues::RULES,
        platform::RULES,
        link::RULES,
        adapter::RULES,
        cards::RULES,
        connections::RULES,
        nvme::RULES,
        consumers::RULES,
        modules::RULES,
        job_ends::KERNEL_RULES,
        kernel::RULES,
    ];
    tables.into_iter().flatten()
}

/// The rules that any line may fit, also one that syslog marks as a program's.
fn program_rules() -> impl Iterator<Item = &'static Rule> {
    let tables = [
        nccl::RULES,
        pytorch::RULES,
        job_ends::RULES,
        transfer_engines::RULES,
        nvshmem::RULES,
        fabrics::RULES,
        spdk::RULES,
        verbs::RULES,
        unknown::RULES,
        job_ends::EXCEPTION_RULES,
        unknown::FATAL_RULES,
    ];
    tables.into_iter().flatten()
}

pub fn rules() -> impl Iterator<Item = &'static Rule> {
    kernel_rules().chain(program_rules())
}

/// A matcher that knows every family.
pub fn matcher() -> Matcher {
    Matcher::new(kernel_rules(), program_rules())
}

/// Has the family of an event say what the event means.
pub fn interpret(reading: &mut Reading) {
    use Kind::*;
    let read = match reading.event.kind {
        Mlx5Health => adapter::health,
        Mlx5CmdTimeout => adapter::mlx5_timeout,
        Mlx5CmdFailed => adapter::mlx5_failed,
        Mlx4CmdTimeout => adapter::mlx4_timeout,
        Mlx4CmdFailed => adapter::mlx4_failed,
        Mlx4CatastrophicError => adapter::catastrophe,
        Mlx4Semaphore => adapter::semaphore,
        BnxtReFwStall => adapter::bnxt_stall,
        Hfi1SdmaError => adapter::sdma,
        ProbeFailed => adapter::probe,
        DeviceUnreachable => adapter::unreachable,
        IrdmaHwError => cards::irdma_hardware,
        IrdmaCmdFailed | ManaCmdFailed | HnsCmdFailed | EfaCmdFailed => cards::refused,
        BnxtReCmdFailed => cards::bnxt_refused,
        ManaCmdTimeout | HnsCmdTimeout | EfaCmdTimeout => cards::timed_out,
        WcError | WrFlush => completions::wc_error,
        Mlx5ErrorCqe => completions::error_cqe,
        RdmaConnectFailed => connections::connect,
        IbCmError => connections::cm,
        SrpErrorRecovery => consumers::srp,
        IscsiConnError => consumers::iscsi,
        NfsNotResponding => consumers::nfs,
        BeegfsCommError => consumers::beegfs,
        RtrsPathError => consumers::rtrs,
        SmcLinkDown => consumers::smc,
        BlockIoError => consumers::block,
        RdmaOops | NonRdmaOops => kernel::oops,
        RdmaWarning => kernel::warning,
        KernelPanic => kernel::panic,
        HungTask => kernel::hung_task,
        HungTaskIbDrain => kernel::hung_drain,
        SoftLockup | RcuStall => kernel::cpu_stall,
        PortDown => link::port_down,
        Mlx5ModuleError => link::module,
        Mlx5Temperature | Mlx4Temperature => link::temperature,
        LustreO2ibTimeout => lustre::timeout,
        LustreO2ibError => lustre::error,
        LustreRpcFailure => lustre::rpc,
        JobCommError => job_comm::comm_error,
        JobFailure => job_ends::failure,
        SocketFallback => nccl::socket_fallback,
        GidChange => link::gid_change,
        ModuleLoadFailed => modules::load_failed,
        NvmeTimeout => nvme::timeout,
        NvmeKeepaliveFailure => nvme::keepalive,
        NvmeErrorRecovery => nvme::recovery,
        PcieAer => platform::aer,
        PcieEeh => platform::eeh,
        IommuFault => platform::iommu,
        UnknownNmi => platform::nmi,
        PostSendFailed => queues::post_send,
        PostRecvFailed => queues::post_recv,
        CqOverrun => queues::cq_overrun,
        QpAsyncError => queues::qp_async,
        QpModifyFailed if reading.is_programs() => calls::qp_modify,
        QpModifyFailed => queues::qp_modify,
        NetdevWatchdog => transmit::watchdog,
        IpoibTxTimeout => transmit::ipoib_timeout,
        IpoibSendsNotCompleted => transmit::not_completed,
        Mlx5TxTimeout => transmit::mlx5_tx_timeout,
        Mlx5RxTimeout => transmit::mlx5_rx_timeout,
        Mlx5LostInterrupt => transmit::lost_interrupt,
        NicTxHang => transmit::nic_hang,
        VerbsCallFailed => calls::call_failed,
        DeviceFatal => verbs::device_fatal,
    };
    read(reading);
}
