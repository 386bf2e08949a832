//! Which fields may show their text. One that is not named here gets an alias.

use std::sync::LazyLock;

use regex::Regex;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    /// A tag, a version, a number or the name of code.
    Keep,
    /// A host's name or its address.
    Host,
    /// Stays if the kernel would have chosen it. A site's own may hold anything.
    Device,
    /// One of qptrace's own, which may end in a path or in another's words.
    Sentence,
    Unlisted,
}

/// A map's keys and values go by the name of the map.
const KEPT_RECORD_FIELDS: &str = "\
    board build_id call cause completion_function controller counters disks driver error_statuses \
    event fatal_errors firmware iommu kernel kind layout modules name opcode owner pci_address \
    pci_id pci_link pci_link_max post_errnos probe process qp_state qp_type side speed \
    state status tool_version type unit version";
const RECORD_DEVICES: &str = "configured device ipoib netdev others timeouts to";

const KEPT_FACTS: &str = "\
    abort_status ae_id assert_callra assert_exit_ptr assert_var0 block_device blocked_in bnxt_status buf0 call collective \
    caller ci cmdq_cookie command connection controller cqe_tail cqn csts device_id dpc_status \
    eq_cons eqn error error_mask error_status ext_synd failed_command failed_function \
    fault_address fault_index fault_reason faulting_function flags function fw_status fw_version \
    hw_id hw_syndrome hw_syndrome_type icosqn iommu_domain irqn major_error minor_error module nmi_reason offset oicr opcode \
    pci pe phb port_pci qn qp_state qpn raw_fw_ver rdma_function reject_reason remote_qpn rqn scsi_device \
    scsi_host source_id source_pci sq_cons sq_prod sqn srqn stalled_function status synd \
    syndrome tag task timed_out_command tx_queue vendor_err vendor_id vendor_syndrome \
    warn_function work work_module";
const FACT_DEVICES: &str = "ibdev netdev";
const HOSTS: &str = "address addresses host local_gid peer remote_gid server";

fn lists(names: &str, name: &str) -> bool {
    names.split(' ').any(|listed| listed == name)
}

pub fn of_record_field(name: &str) -> Treatment {
    match name {
        "reason" | "unobserved" => Treatment::Sentence,
        _ if lists(KEPT_RECORD_FIELDS, name) => Treatment::Keep,
        _ if lists(RECORD_DEVICES, name) => Treatment::Device,
        _ if lists(HOSTS, name) => Treatment::Host,
        _ => Treatment::Unlisted,
    }
}

pub fn of_fact(name: &str) -> Treatment {
    match name {
        _ if lists(KEPT_FACTS, name) => Treatment::Keep,
        _ if lists(FACT_DEVICES, name) => Treatment::Device,
        _ if lists(HOSTS, name) => Treatment::Host,
        _ => Treatment::Unlisted,
    }
}

/// By number or by place on the bus, and not by address. IPoIB's modes stand beside such names.
pub fn is_kernels_device_name(name: &str) -> bool {
    static FORM: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"(?x)^(?: (?:mlx[45]_(?:ib|bond_)?|hfi1_(?:ib)?|cxgb4_|hns_|efa_|erdma_|mana_|mthca|qib|qedr
                        |bnxt_re|irdma|i40iw|rxe|siw|ib|eth|bond) [0-9]{1,3}
                     | (?:en|ib|roce|iw|rdma|op) (?:(?:[Ppsofdv]|np)[0-9]{1,5})+
                   ) (?:\.[0-9a-f]{1,4})?$
               | ^(?:enhanced|datagram|connected)$",
        )
        .expect("the pattern is valid")
    });
    FORM.is_match(name)
}
