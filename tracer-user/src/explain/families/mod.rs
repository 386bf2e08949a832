//! One file per family of messages: its kinds, their formats, and what they mean.
//!
//! To cover a new format, add a line to its family's `RULES`. The first rule that fits wins.

pub mod adapter;
pub mod cards;
pub mod completions;
pub mod connections;
pub mod consumers;
pub mod fabrics;
pub mod kernel;
pub mod link;
pub mod lustre;
pub mod nccl;
pub mod nvme;
pub mod platform;
pub mod queues;
pub mod transmit;
pub mod verbs;

use super::rule::{Action, Rule, context};

const DRIVERS: &str = "mlx5_ mlx4_ mthca hfi1 infiniband bnxt_re cxgb4 irdma ib_qib";
/// Parts of the words in [`SPEAKS_OF_RDMA`].
const RDMA_WORDS: &str = "rdma ~RDMA RDMA~ RDMA: mlx4 mlx5 mthca hfi1 nfiniband nfiniBand bnxt_re cxgb4 ib_ ibv_ IBV_ \
    iw_ ib0: ib1: ib2: ib3: ~ibp ~ibs ipoib IPoIB verbs RoCE roce_ ~roce iWARP iser RDS/ rtrs SMC-R smb_direct smbd_ \
    o2ib qedr rxe0 rxe_ siw: efa efa_ :efa: EFA mana NET/IB: NET/IB~ NET/IBP NET/OFI UCX OpenFabrics openib IBVSocket";
const SPEAKS_OF_RDMA: &str = r"\b(\w*(rdma|RDMA)\w*|mlx[45]\w*|mthca\d*|hfi1\w*|[Ii]nfini[Bb]and|bnxt_re\w*|cxgb4\w*|(ib|ibv|IBV|iw)_\w+|ib[ps]?\d[\w.]*:|(?i:ipoib|roce|iwarp)\w*|\w*verbs|hns_roce\w*|isert?|RDS/IB|rtrs_\w+|SMC-R|smb_direct|smbd_\w+|\w*o2ib\w*|qedr\d*|rxe[\d_]\w*|siw|efa(_\w+)?|EFA|mana %s:|NET/(IBP?|OFI)|UCX|OpenFabrics|openib|_*IBVSocket\w*)(\W|$)";
pub const COMPLAINT: &str = r"\b(?i:fail(s|ed|ing|ure)?|err(or|no)?s?|timeout|timed out|fatal|could ?n[o']t|can ?n?[o']t|unable|refused|reject(ed)?|abort\w*|exceeded|invalid|bad|stuck|hang|hung|stall(ed)?|overflow|overrun|lost|dead|unreachable|denied|corrupt\w*|unexpected|broken|not responding)\b|WARN NET/";

/// What is left when no family knows a message.
#[rustfmt::skip]
static LAST_RESORT: &[Rule] = &[
    Rule::new(Action::Repeat, "repeated", r"last message repeated {repeats:d} times?"),
    context("suppressed", r"\w: {suppressed_callbacks:d} callbacks suppressed"),
    // Routine, though they name RDMA and sound like complaints.
    context(RDMA_WORDS, r"module verification failed|[Cc]ommand line:|Modules linked in|NCCL INFO|UCX (DEBUG|TRACE|INFO)|<(info|debug|trace)> |error initializing an OpenFabrics device|help-mpi-btl-openib|^(\+ |export |\w+=)").if_it_complains(),
    Rule::new(Action::Unknown, DRIVERS, COMPLAINT).on_rdma_device(),
    Rule::new(Action::Unknown, RDMA_WORDS, SPEAKS_OF_RDMA).if_it_complains(),
    // A frame that belongs to no report.
    Rule::new(Action::Unknown, "[ib_ [rdma [mlx5_ib [mlx4_ib _rdma]", r"(^|[^?] )[\w.]+\+0x%x/0x%x \[(ib_|rdma|mlx[45]_ib|\w+_rdma\])"),
    // The empty match at the end lets the whole message show which adapter is at an address.
    context(DRIVERS, r"$").on_rdma_device(),
    // Whatever else Lustre says, a "Skipped" line after it is not about the event before it.
    context("Lustre LNet", r"$"),
];

pub fn kernel_rules() -> impl Iterator<Item = &'static Rule> {
    [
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
        kernel::RULES,
    ]
    .into_iter()
    .flatten()
}

/// The kernel's rules, and then those that programs' lines may fit too.
pub fn rules() -> impl Iterator<Item = &'static Rule> {
    let programs = [nccl::RULES, fabrics::RULES, verbs::RULES, LAST_RESORT];
    kernel_rules().chain(programs.into_iter().flatten())
}
