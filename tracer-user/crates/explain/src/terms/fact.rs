//! The name of every value that a message can carry, or that can be decoded from one.

/// In a format, a template and the JSON, a fact goes by its name in snake case: `wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[rustfmt::skip]
pub enum Fact {
    // Who printed the message, and about which device.
    Host, Rank, Ulp, Driver, Pci, PortPci, Ibdev, Port, Netdev, Controller, ScsiHost, FwVersion,
    // Addresses, of this node and of the other end.
    Address, LocalGid, Peer, RemoteGid, RemoteLid, RemoteQpn, RemoteIbdev, Net, Group, LinkLayer,
    // What went wrong, in any family.
    Problem, Reason, Errno, Error, ErrorText, Status, Step, Call, Action, Outcome, Recovery, Event,
    // How long the trouble had lasted.
    LatencyMs, TimedOutMs, WaitedMs, RanMs, UsecsSinceLastTrans, BlockedS, StuckS, TimeoutS,
    StallJiffies,
    // Rate limits.
    Repeats, SuppressedCallbacks,

    // Completions.
    WcStatus, WcStatusText, WcStatusName, WcOpcode, Operation, Opcode, Side, Syndrome,
    VendorSyndrome, VendorErr, HwSyndrome, HwSyndromeType, BnxtStatus, ProviderError, ProviderErrno,
    CqeTail, Ci,
    // Queues.
    Qpn, Qn, Sqn, Rqn, Srqn, Cqn, Icosqn, QpType, QpState, Queue, SqHead, SqTail, SqMax, RqHead,
    RqTail, RqMax, HwEvent, IbEvent, AeId,
    // Transmit queues and their interrupts.
    QueueIndex, QueueStopped, SqCons, SqProd, TxHead, TxTail, GlobalTxHead, GlobalTxTail,
    TxOutstanding, SendqSize, ReopenErrno, SendsNotCompleted, ReceivesNotCompleted, Channel, CurSz,
    MinRxWqes, Eq, Eqn, EqCons, Irqn, EqesRecovered, Lost,
    // Firmware commands.
    Command, CommandText, CommandSlot, LateSlot, TimedOutCommand, FailedCommand, FwStatus,
    FwStatusText, CmdqCookie, LimitMs, MajorError, MinorError,
    // An adapter's health, and its start.
    Reads, Reset, PciChannelState, Buf0, Sensor, Severity, Synd, SyndText, ExtSynd, AssertVar0,
    AssertExitPtr, AssertCallra, RawFwVer, HwId, IriscIndex, FwTime, Rfr, Crr, RestartStatus, Oicr,
    Engine, State, DescqHead, DescqTail, Freecnt, FailedFunction, FailedStep, FwState,
    // Links, cables and heat.
    LinkState, PortState, WasActive, ModuleNumber, Cable, SlotPower, Sensors, SensorName, ThresholdC,
    // PCIe, the IOMMU and NMIs.
    Class, Layer, SourcePci, SourceId, DpcStatus, ErrorStatus, ErrorMask, VendorId, DeviceId,
    FirstError, Phb, Pe, Failures, IommuDomain, Flags, Access, FaultIndex, FaultReason, NmiReason,
    // Connections.
    RejectStatus, RejectText, RejectReason, NvmeStatus, CmEvent, CmState, PkeyIndex,
    // Lustre.
    Stage, OverdueS, TxQueue, IdleS, Credits, OutstandingCredits, ReservedCredits, Target, LnetNetwork,
    // NVMe.
    Transport, NvmetTransport, Tag, Qid, PropertySetError, PropertyGetError, Offset, AbortStatus, Csts,
    KeepaliveError, TargetCtrl, ReconnectDelayS, ReconnectAttempt,
    // Other storage.
    ScsiDevice, Connection, IscsiError, PingTimeoutS, RecoveryTimeoutS, IscsiTransport, NfsTransport,
    NfsOver, BeegfsTransport, BlockError, BlockDevice, Sector, Filesystem,
    // Jobs.
    JobNetwork, NoRdmaBecause, WantedDevices, Ending, Exception, Signal, Xid, GpuPci,
    SrunTask, WaitingNode, SourceNode, SourceRank,
    // Collectives.
    Collective, SeqNum, FailedSeqNum, NumelIn, NumelOut, ProcessGroup, GroupRank, GroupSize,
    LastEnqueued, LastCompleted,
    // Crashes, stalls and their stacks.
    Fault, FaultAddress, Source, Heading, Lockup, Cpu, StalledCpu, Pid, Task, Work, WorkModule,
    Function, Module, Unreliable, FaultingFunction, WarnFunction, BlockedIn, StalledFunction, Caller,
    RdmaFunction, Context, Field,

    // Only ever derived.
    Adapters, AllOnes, CommandName, CommandTimeoutS, Cqes, ErrnoName, FwStatusName, HeadMinusTail,
    IbEventName, KdumpBootLine, LocalAddress, LookAt, Meaning, Mode, Occurrences, Oopses, Outstanding,
    ProdMinusCons, QueueFull, RdmaIsVictim, RemoteAddress, ReopenFailed, SensorText, StatusHex, SyndMeaning,
    TailAdvanced, TransportVisibleInLog, TxStallBeganUptimeS,
}

impl Fact {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// For a fact whose JSON field always holds one value, the field that lists all its values.
    pub fn plural(self) -> Option<&'static str> {
        match self {
            Self::Command => Some("commands"),
            Self::CommandSlot => Some("command_slots"),
            Self::Cqn => Some("cqns"),
            Self::FaultAddress => Some("fault_addresses"),
            Self::Ibdev => Some("ibdevs"),
            Self::Peer => Some("peers"),
            Self::Qid => Some("qids"),
            _ => None,
        }
    }
}
