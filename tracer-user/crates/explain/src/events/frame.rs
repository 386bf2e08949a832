//! One frame of a kernel stack: the forms in which it is printed, and whose code it is.

use crate::matching::Format;
use crate::terms::{Fact, Facts};

const RDMA_MODULE_STEMS: [&str; 12] = [
    "ib_", "iw_", "rdma", "mlx4_", "mlx5_", "rtrs", "hns_roce", "cxgb4", "bnxt_re", "irdma",
    "i40iw", "erdma",
];
const RDMA_MODULES: [&str; 8] = [
    "mana",
    "hfi1",
    "siw",
    "qedr",
    "efa",
    "ocrdma",
    "mana_ib",
    "vmw_pvrdma",
];
#[rustfmt::skip]
const RDMA_CONSUMERS: [&str; 14] = [
    "nvme_rdma", "nvmet_rdma", "rpcrdma", "xprtrdma", "svcrdma", "ko2iblnd", "rds_rdma", "smc", "ib_ipoib", "ib_srp", "ib_srpt",
    "ib_iser", "ib_isert", "9pnet_rdma",
];
/// The frames of built-in drivers and of decoded stacks name no module, so their functions decide.
#[rustfmt::skip]
const RDMA_FUNCTION_STEMS: [&str; 32] = [
    "ib_", "rdma_", "mlx4_", "mlx5", "mthca_", "ipoib_", "rxe_", "siw_", "hfi1_", "rvt_", "c4iw_", "bnxt_re_", "bnxt_qplib_",
    "irdma_", "nvme_rdma_", "nvmet_rdma_", "rpcrdma_", "svc_rdma_", "kiblnd_", "srpt_", "iser_", "isert_", "ucma_", "rds_ib_",
    "cma_ib_", "uverbs_", "smcr_", "IBVSocket_", "smb_direct_", "smbd_", "hns_roce_", "efa_",
];
/// Frames that say how a task sleeps or how the report was printed, and not why.
#[rustfmt::skip]
const PLUMBING_STEMS: [&str; 37] = [
    "schedule", "io_schedule", "switch_to", "context_switch", "wait_for_com", "do_wait_for_common", "mutex_", "rwsem_", "down",
    "call_rwsem", "msleep", "dump_", "show_", "warn", "report_bug", "nmi_", "rcu_", "print_cpu_stall", "arch_trigger", "tick_",
    "hrtimer_", "update_process_times", "sysvec_apic", "asm_", "smp_apic_timer", "apic_timer",
    "panic", "watchdog", "kasan_", "print_report", "might_", "lock_acquire", "ubsan_", "check_preemption",
    "debug_smp", "die", "page_fault_oops",
];
/// A driver below one of these frames only delivered a packet or an interrupt to the code at fault.
const HANDOVER_STEMS: [&str; 6] = [
    "netif_receive_skb",
    "napi_gro_receive",
    "napi_complete_done",
    "gro_",
    "do_softirq",
    "handle_softirqs",
];

/// Parts of the names of the functions that wait for a QP's work to be flushed.
const DRAIN_FUNCTIONS: [&str; 5] = [
    "drain_qp",
    "drain_sq",
    "drain_rq",
    "drain_srq",
    "handle_drain_completion",
];

pub struct Frame {
    pub function: String,
    pub module: Option<String>,
}

impl Frame {
    pub fn from_facts(facts: &Facts) -> Option<Self> {
        Some(Self {
            function: facts.text(Fact::Function)?.to_owned(),
            module: facts.text(Fact::Module).map(str::to_owned),
        })
    }

    fn starts_with_any(&self, stems: &[&str]) -> bool {
        let function = self.function.trim_start_matches('_');
        stems.iter().any(|stem| function.starts_with(stem))
    }

    pub fn is_rdma(&self) -> bool {
        match self.module.as_deref() {
            // These modules also run over TCP; only their RDMA halves count.
            Some("smc") => self.starts_with_any(&["smcr_", "smc_ib_", "smc_wr_", "smc_llc_"]),
            Some("beegfs" | "ksmbd" | "cifs") => self.starts_with_any(&RDMA_FUNCTION_STEMS),
            Some(module) => {
                RDMA_MODULE_STEMS
                    .iter()
                    .any(|stem| module.starts_with(stem))
                    || RDMA_MODULES.contains(&module)
                    || RDMA_CONSUMERS.contains(&module)
            }
            None => self.starts_with_any(&RDMA_FUNCTION_STEMS),
        }
    }

    pub fn is_drain(&self) -> bool {
        self.is_rdma()
            && DRAIN_FUNCTIONS
                .iter()
                .any(|name| self.function.contains(name))
    }

    pub fn is_plumbing(&self) -> bool {
        !self.is_rdma() && self.starts_with_any(&PLUMBING_STEMS)
    }

    pub fn is_handover(&self) -> bool {
        self.starts_with_any(&HANDOVER_STEMS)
    }

    /// The frame's module, if that is a consumer of RDMA.
    pub fn consumer(&self) -> Option<&str> {
        let module = self.module.as_deref()?;
        RDMA_CONSUMERS.contains(&module).then_some(module)
    }
}

/// The formats of the lines inside a report, on x86, arm64, POWER and s390.
pub struct StackFormats {
    frame: Format,
    /// A frame with its function's size, which is known whatever stands before it.
    sized_frame: Format,
    /// The instruction pointer.
    pub pointer: Format,
    /// The CPU, the task and the like.
    pub details: Format,
    /// Registers, and other lines that belong to a report and tell nothing.
    pub filler: Format,
}

impl StackFormats {
    /// The function and the module, if this is a frame or an instruction pointer.
    pub fn location_in(&mut self, text: &str) -> Option<Facts> {
        self.pointer.facts_in(text).or_else(|| self.frame_in(text))
    }

    pub fn frame_in(&mut self, text: &str) -> Option<Facts> {
        self.frame
            .facts_in(text)
            .or_else(|| self.sized_frame.facts_in(text))
    }

    pub fn new() -> Self {
        Self {
            frame: Format::new(
                r"^(</?[A-Z]+> )*(\(?\[<?[0-9a-f]+>?\] )*{unreliable=\? }?[.:]?({module=\w+}:)?{function=[A-Za-z_][\w.]{0,99}}(\+0x%x(/0x%x)?|( \(\S+\.[chS]:[\d?]+[^\[]*)| \S+\.[chS]:\d+)( \S+\.[chS]:\d+)?( ?\[{module=\w{1,60}}[\] ])?",
            ),
            sized_frame: Format::new(
                r"{unreliable=\? }?(:{module=\w+}:|\.|\b){function=[A-Za-z_][\w.]{0,99}}\+0x%x/0x%x( \S+\.[chS]:\d+)?( ?\[{module=\w{1,60}}[\] ])?",
            ),
            pointer: Format::new(
                r"\b(RIP|EIP|IP|NIP|pc|PC is at|EIP is at|Krnl PSW) ?:? (\S*[:\]] ?|%x |\()*\.?{function=[A-Za-z_][\w.]{0,99}}(\+0x%x(/0x%x)?| \(?\S+\.[chS]:\S+)( \[{module=\w{1,60}}[\] ])?",
            ),
            details: Format::new(
                r"\bCPU: {cpu:d} (UID: %d )?PID: {pid:d} Comm: {task=\S{1,40}}|\bWorkqueue: %s {work:w}( \[{work_module:w}\])?|\bCR2: {fault_address:x}$|^(rcu: )?{stalled_cpu:d}(-\S{3,4})?: \(|\(t={stall_jiffies:d} jiffies|detected by %d, t={stall_jiffies:d} jiffies",
            ),
            filler: Format::new(
                r"^(Code|Modules linked in|Hardware name|Tainted|[A-Z][A-Z0-9]{1,4}|x\d+ ?|GPR\d+|task|#PF):|^PGD |^</?[A-Z]+>",
            ),
        }
    }
}
