//! The kinds of event, and where each usually sits in the chain from cause to effect.

/// In the JSON and the manual, a kind goes by its name in kebab case: `wc-error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[rustfmt::skip]
pub enum Kind {
    // Transmit queues.
    NetdevWatchdog, IpoibTxTimeout, IpoibSendsNotCompleted, Mlx5TxTimeout, Mlx5RxTimeout,
    Mlx5LostInterrupt, NicTxHang,
    // Completions and queues.
    WcError, WrFlush, Mlx5ErrorCqe, PostSendFailed, PostRecvFailed, CqOverrun, QpAsyncError,
    QpModifyFailed, VerbsCallFailed,
    // Adapters.
    Mlx5Health, Mlx5CmdTimeout, Mlx5CmdFailed, Mlx5Temperature, Mlx4CmdTimeout, Mlx4CmdFailed,
    Mlx4CatastrophicError, Mlx4Semaphore, Mlx4Temperature, BnxtReFwStall, BnxtReCmdFailed,
    IrdmaHwError, IrdmaCmdFailed, ManaCmdTimeout, ManaCmdFailed, HnsCmdTimeout, HnsCmdFailed,
    EfaCmdTimeout, EfaCmdFailed, Hfi1SdmaError, ProbeFailed, DeviceUnreachable, DeviceFatal,
    ModuleLoadFailed,
    // Links, the platform and connections.
    PortDown, Mlx5ModuleError, GidChange, PcieAer, PcieEeh, IommuFault, UnknownNmi, RdmaConnectFailed,
    IbCmError,
    // Storage.
    LustreO2ibTimeout, LustreO2ibError, LustreRpcFailure, NvmeTimeout, NvmeKeepaliveFailure,
    NvmeErrorRecovery, SrpErrorRecovery, IscsiConnError, NfsNotResponding, BeegfsCommError,
    RtrsPathError, SmcLinkDown, BlockIoError,
    // Jobs.
    JobCommError, JobFailure, SocketFallback,
    // The kernel.
    RdmaOops, NonRdmaOops, RdmaWarning, KernelPanic, HungTask, HungTaskIbDrain, SoftLockup, RcuStall,
}

impl serde::Serialize for Kind {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// A place in the chain from cause to effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Platform,
    /// Heat and power, of which an adapter warns before it fails.
    Environment,
    Adapter,
    Link,
    Transmit,
    Queue,
    Connection,
    Consumer,
    Crash,
    CpuStall,
    /// What other failures leave behind: flushes, blocked tasks, warnings, the panic.
    Aftermath,
    /// Trouble that is worth a mention, and is never the start of something worse.
    Minor,
}

impl Layer {
    /// Whether trouble here hits the whole adapter, and not one queue or its consumer.
    pub fn hits_whole_adapter(self) -> bool {
        matches!(
            self,
            Self::Platform | Self::Environment | Self::Adapter | Self::Link | Self::Transmit
        )
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The usual layer of this kind. The values in an event can move it to another.
    #[rustfmt::skip]
    pub fn layer(self) -> Layer {
        use Kind::*;
        match self {
            PcieAer | PcieEeh | IommuFault | UnknownNmi => Layer::Platform,
            Mlx5Temperature | Mlx4Temperature => Layer::Environment,
            Mlx5Health | Mlx5CmdTimeout | Mlx4CmdTimeout | Mlx4CmdFailed | Mlx4CatastrophicError
            | Mlx4Semaphore | BnxtReFwStall | IrdmaHwError | ManaCmdTimeout | HnsCmdTimeout
            | EfaCmdTimeout | Hfi1SdmaError | ProbeFailed | DeviceUnreachable
            | DeviceFatal => Layer::Adapter,
            PortDown | Mlx5ModuleError | GidChange => Layer::Link,
            NetdevWatchdog | IpoibTxTimeout | IpoibSendsNotCompleted | Mlx5TxTimeout | Mlx5RxTimeout
            | Mlx5LostInterrupt | NicTxHang => Layer::Transmit,
            WcError | Mlx5ErrorCqe | PostSendFailed | PostRecvFailed | CqOverrun | QpAsyncError
            | QpModifyFailed | VerbsCallFailed | Mlx5CmdFailed | BnxtReCmdFailed | IrdmaCmdFailed
            | ManaCmdFailed | HnsCmdFailed | EfaCmdFailed => Layer::Queue,
            RdmaConnectFailed | IbCmError | ModuleLoadFailed | SocketFallback => Layer::Connection,
            LustreO2ibTimeout | LustreO2ibError | LustreRpcFailure | NvmeTimeout
            | NvmeKeepaliveFailure | NvmeErrorRecovery | SrpErrorRecovery | IscsiConnError
            | NfsNotResponding | BeegfsCommError | RtrsPathError | SmcLinkDown | JobCommError
            | JobFailure => Layer::Consumer,
            RdmaOops | NonRdmaOops => Layer::Crash,
            SoftLockup | RcuStall => Layer::CpuStall,
            WrFlush | BlockIoError | RdmaWarning | KernelPanic | HungTask
            | HungTaskIbDrain => Layer::Aftermath,
        }
    }

    /// The consumer that reports this kind, as the subject of a sentence.
    pub fn consumer(self) -> &'static str {
        use Kind::*;
        match self {
            LustreO2ibTimeout | LustreO2ibError | LustreRpcFailure => "Lustre",
            NvmeTimeout | NvmeKeepaliveFailure | NvmeErrorRecovery => "NVMe",
            SrpErrorRecovery => "SRP",
            IscsiConnError => "iSCSI",
            NfsNotResponding => "NFS",
            BeegfsCommError => "BeeGFS",
            JobCommError | JobFailure => "The job",
            _ => "A consumer",
        }
    }

    /// Whether this kind says that a job has ended or lost touch, and names no queue or adapter.
    pub fn is_job_level(self) -> bool {
        matches!(self, Self::JobCommError | Self::JobFailure)
    }
}
