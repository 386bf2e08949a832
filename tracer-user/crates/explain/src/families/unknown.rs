//! What is left when no family knows a message: routine noise, or a complaint that forbids "not RDMA".

use crate::matching::COMPLAINT;
use crate::matching::rule::{Action, Rule, context, detail};
use crate::terms::Fact;
use crate::terms::Kind::*;

const DRIVERS: &str =
    "mlx5_ mlx4_ mthca hfi1 infiniband bnxt_re cxgb4 irdma ib_qib hns_ mana~ ionic_";
/// Parts of the words in [`SPEAKS_OF_RDMA`].
const RDMA_WORDS: &str = "rdma ~RDMA RDMA~ RDMA: mlx4 mlx5 mthca hfi1 nfiniband nfiniBand bnxt_re cxgb4 ib_ ibv_ IBV_ \
    iw_ ib0: ib1: ib2: ib3: ~ibp ~ibs ipoib IPoIB verbs RoCE roce_ ~roce iWARP iser RDS/ rtrs SMC-R smb_direct smbd_ \
    o2ib qedr rxe0 rxe_ siw: efa efa_ :efa: EFA mana NET/IB: NET/IB~ NET/IBP NET/OFI UCX OpenFabrics openib IBVSocket \
    ~iwp ~iws QPLIB opensm OpenSM NET/MLX5";
const SPEAKS_OF_RDMA: &str = r"\b(\w*(rdma|RDMA)\w*|mlx[45]\w*|mthca\d*|hfi1\w*|[Ii]nfini[Bb]and|bnxt_re\w*|cxgb4\w*|_*(ib|ibv|IBV|iw)_\w+|(ib|iw)[ps]?\d[\w.]*:|QPLIB|(?i:opensm)|(?i:ipoib|roce|iwarp)\w*|\w*verbs|hns_roce\w*|isert?|RDS/IB|rtrs_\w+|SMC-R|smb_direct|smbd_\w+|\w*o2ib\w*|qedr\d*|rxe[\d_]\w*|siw|efa(_\w+)?|EFA|mana %s:|NET/(IBP?|OFI|MLX5)|UCX(_RMA)?|OpenFabrics|openib|_*IBVSocket\w*)(\W|$)";
/// Parts of the words in [`FATAL`].
const FATAL_WORDS: &str =
    "fatal Fatal FATAL Error: Exception: Segmentation core~dumped MPI_ABORT panicked panic:";
/// How the kernel, shells, MPI and the common languages say that something has died.
const FATAL: &str = r"(^|[^\w-])(?i:fatal)\b|[a-z](Error|Exception):( |$)|^Exception: |Segmentation fault|core dumped|MPI_ABORT|panicked at|^panic: ";

#[rustfmt::skip]
pub static RULES: &[Rule] = &[
    Rule::new(Action::Repeat, "repeated", r"last message repeated {repeats:d} times?"),
    context("suppressed", r"\w: {suppressed_callbacks:d} callbacks suppressed"),
    // These messages are routine, though they name RDMA and sound like complaints.
    context(RDMA_WORDS, r"module verification failed|[Cc]ommand line:|Modules linked in|audit: type=|Failed to open libibverbs|NCCL INFO|UCX (DEBUG|TRACE|INFO)|<(info|debug|trace)> |error initializing an OpenFabrics device|help-mpi-btl-openib|^(\+ |export |\w+=)").if_it_complains(),
    // mlx5 goes on without these features, as in a virtual machine or with an empty cage.
    context("mlx5_", r"Failed to get (valid vendor specific ID|max space size)|mlx5_(crdump_enable|hwmon_dev_register) failed|query_mcia_reg failed|mlx5_query_module_eeprom\w* failed"),
    Rule::new(Action::Unknown, DRIVERS, COMPLAINT).on_rdma_device(),
    Rule::new(Action::Unknown, RDMA_WORDS, SPEAKS_OF_RDMA).if_it_complains(),
    detail(JobCommError, "NCCL~WARN", r"NCCL WARN ").by("NCCL").with(Fact::Problem, "NCCL warned of an error").if_it_complains(),
    // This is a frame of a stack that belongs to no report.
    Rule::new(Action::Unknown, "[ib_ [rdma [mlx5_ib [mlx4_ib _rdma]", r"(^|[^?] )[\w.]+\+0x%x/0x%x \[(ib_|rdma|mlx[45]_ib|\w+_rdma\])"),
    // The empty match at the end lets the whole message show which adapter is at an address.
    context(DRIVERS, r"$").on_rdma_device(),
    // Whatever else Lustre says, a "Skipped" line after it is not about the event before it.
    context("Lustre LNet", r"$"),
];

/// These come last of all.
#[rustfmt::skip]
pub static FATAL_RULES: &[Rule] = &[
    // sshd calls it fatal when a client goes away.
    context("fatal:", r"^fatal: (Timeout before authentication|Read from socket failed|Write failed|Access denied for user)"),
    Rule::new(Action::UnknownFatal, FATAL_WORDS, FATAL).unless_chatter(),
];
