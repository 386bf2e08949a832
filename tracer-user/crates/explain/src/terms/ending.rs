//! The ways in which a job, or one of its ranks, ends by itself.

use super::{Fact, Facts};

/// The value of the fact `ending`, which every `job-failure` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case", const_into_str)]
pub enum Ending {
    GpuMemory,
    HostMemory,
    GpuHardware,
    /// A kernel on the GPU crashed.
    GpuCode,
    /// A kernel on the GPU gave up, as communication kernels also do when they time out.
    GpuTrap,
    /// The job was given too little shared memory, a GPU twice, or the like.
    Setup,
    TimeLimit,
    Preemption,
    /// The program raised an exception that has nothing to do with communication.
    Exception,
    /// A rank raised an exception in words that qptrace does not know.
    UnknownException,
    /// The process was killed or cancelled, and the log does not say why.
    Killed,
    /// The ranks could not reach one another over TCP, which they use before RDMA.
    Tcp,
}

impl Ending {
    pub fn of(facts: &Facts) -> Option<Self> {
        facts.text(Fact::Ending)?.parse().ok()
    }

    /// Whether a rank can also end this way because its communication has failed.
    pub fn may_be_an_effect(self) -> bool {
        use Ending::*;
        matches!(
            self,
            GpuCode | GpuTrap | Exception | UnknownException | Killed | Tcp
        )
    }

    /// Whether the scheduler ends all ranks at once.
    pub fn is_schedulers(self) -> bool {
        matches!(self, Self::TimeLimit | Self::Preemption)
    }
}
