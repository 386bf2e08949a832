//! Names for the numbers that only logs carry. Vendor syndromes have no public names, and get none.

use qptrace_trace::codes::{IbEvent, WcStatus, known_errno};

pub const WC_FLUSHED: i64 = WcStatus::FLUSHED.0 as i64;
pub const EPERM: i64 = -1;
pub const ENOENT: i64 = -2;
pub const EIO: i64 = -5;
pub const EAGAIN: i64 = -11;
pub const ENOMEM: i64 = -12;
pub const EACCES: i64 = -13;
pub const EFAULT: i64 = -14;
pub const EBUSY: i64 = -16;
pub const ENODEV: i64 = -19;
pub const EINVAL: i64 = -22;
pub const ENOSPC: i64 = -28;
pub const ENODATA: i64 = -61;
pub const EPROTONOSUPPORT: i64 = -93;
pub const EOPNOTSUPP: i64 = -95;
pub const EADDRNOTAVAIL: i64 = -99;
pub const ENETUNREACH: i64 = -101;
pub const ETIMEDOUT: i64 = -110;
pub const ECONNREFUSED: i64 = -111;
pub const EHOSTUNREACH: i64 = -113;
pub const EREMOTEIO: i64 = -121;

fn look_up(table: &[(i64, &'static str)], code: i64) -> Option<&'static str> {
    table
        .iter()
        .find(|(known, _)| *known == code)
        .map(|(_, name)| *name)
}

/// The name of an errno of either sign: `EAGAIN` for -11.
pub fn errno(code: i64) -> Option<String> {
    const KERNEL_ONLY: &[(i64, &str)] = &[
        (-512, "ERESTARTSYS"),
        (-517, "EPROBE_DEFER"),
        (-524, "ENOTSUPP"),
    ];
    known_errno(i32::try_from(code.unsigned_abs()).ok()?)
        .or_else(|| look_up(KERNEL_ONLY, code).map(str::to_owned))
}

/// The errno that glibc's `strerror` has these words for.
pub fn errno_of_text(text: &str) -> Option<i64> {
    #[rustfmt::skip]
    const WORDS: &[(i64, &str)] = &[
        (EPERM, "Operation not permitted"), (ENOENT, "No such file or directory"), (EIO, "Input/output error"),
        (EAGAIN, "Resource temporarily unavailable"), (ENOMEM, "Cannot allocate memory"), (EACCES, "Permission denied"),
        (EFAULT, "Bad address"), (EBUSY, "Device or resource busy"), (ENODEV, "No such device"), (EINVAL, "Invalid argument"),
        (ENOSPC, "No space left on device"), (ENODATA, "No data available"), (EPROTONOSUPPORT, "Protocol not supported"),
        (EOPNOTSUPP, "Operation not supported"), (EADDRNOTAVAIL, "Cannot assign requested address"),
        (ENETUNREACH, "Network is unreachable"), (ETIMEDOUT, "Connection timed out"), (ECONNREFUSED, "Connection refused"),
        (EHOSTUNREACH, "No route to host"), (EREMOTEIO, "Remote I/O error"),
    ];
    let found = WORDS.iter().find(|(_, words)| *words == text);
    found.map(|(errno, _)| *errno)
}

/// Whether a firmware command that ends in this errno was never carried out.
pub fn is_unanswered_command(errno: i64) -> bool {
    [ETIMEDOUT, EBUSY, EIO].contains(&errno)
}

/// The kernel's words for a completion's status.
pub fn wc_status(code: i64) -> Option<&'static str> {
    WcStatus(code.try_into().ok()?).message()
}

/// The status that the kernel's or libibverbs' words stand for.
pub fn wc_status_of_text(text: &str) -> Option<i64> {
    const LIBIBVERBS: &[(i64, &str)] = &[
        (5, "Work Request Flushed Error"),
        (6, "memory management operation error"),
        (16, "aborted error"),
    ];
    let kernels = (1..32).filter_map(|status| Some((status, wc_status(status)?)));
    kernels
        .chain(LIBIBVERBS.iter().copied())
        .find(|(_, words)| *words == text)
        .map(|(status, _)| status)
}

/// The status that a constant stands for, such as the `RETRY_EXC` of `IBV_WC_RETRY_EXC_ERR`, or qedr's.
pub fn wc_status_of_name(name: &str) -> Option<i64> {
    let found = WC_STATUS_NAMES.iter().find(|(_, known)| *known == name);
    found.map(|(status, _)| *status)
}

#[rustfmt::skip]
pub const WC_STATUS_NAMES: &[(i64, &str)] = &[
    (1, "LOC_LEN"), (2, "LOC_QP_OP"), (4, "LOC_PROT"), (5, "WR_FLUSH"), (6, "MW_BIND"), (7, "BAD_RESP"), (8, "LOC_ACCESS"),
    (9, "REM_INV_REQ"), (10, "REM_ACCESS"), (11, "REM_OP"), (12, "RETRY_EXC"), (13, "RNR_RETRY_EXC"), (16, "REM_ABORT"),
    (19, "FATAL"), (20, "RESP_TIMEOUT"), (21, "GENERAL"),
    (1, "LOCAL_LENGTH"), (2, "LOCAL_QP_OPERATION"), (4, "LOCAL_PROTECTION"), (5, "WORK_REQUEST_FLUSHED"),
    (6, "MEMORY_MGT_OPERATION"), (7, "BAD_RESPONSE"), (9, "REMOTE_INVALID_REQUEST"), (10, "REMOTE_ACCESS"),
    (11, "REMOTE_OPERATION"), (12, "TRANSPORT_RETRY_CNT"), (13, "RNR_NAK_RETRY_CNT"),
];

/// The status that means the same as an error of libfabric's providers for EFA and for Slingshot.
pub fn provider_wc_status(text: &str) -> Option<i64> {
    #[rustfmt::skip]
    const BEGINNINGS: &[(i64, &str)] = &[
        (5, "Flushed"), (12, "Unresponsive"), (12, "Unreachable"), (13, "Receiver not ready"), (13, "Destination resource"),
        (11, "Bad queue pair"), (11, "Invalid receiver queue"), (10, "Remote memory"), (16, "Connection was reset"),
        (4, "Local memory"), (4, "Invalid local key"), (4, "Invalid LKEY"), (1, "Message too long"),
        (11, "No valid address handle"), (9, "Remote scatter"), (2, "Internal q"), (2, "Internal QP"),
        (12, "UNDELIVERABLE"), (5, "CANCELED"), (11, "PTLTE_NOT_FOUND"), (11, "VNI_NOT_FOUND"), (10, "ENTRY_NOT_FOUND"),
    ];
    BEGINNINGS
        .iter()
        .find(|(_, words)| text.starts_with(words))
        .map(|(status, _)| *status)
}

/// The completion status for the status that bnxt_re's firmware gives a request.
pub fn bnxt_re_wc_status(code: i64) -> Option<i64> {
    [0, 7, 1, 2, 4, 6, 9, 10, 11, 13, 12, 5]
        .get(usize::try_from(code).ok()?)
        .copied()
}

/// The completion status for the syndrome of an mlx4, mlx5 or hns error CQE.
pub fn mlx5_wc_status(syndrome: i64) -> Option<i64> {
    WcStatus::from_mellanox_syndrome(syndrome.try_into().ok()?).map(|status| status.0.into())
}

/// The words for an asynchronous event, by Mellanox's number.
pub fn mlx_event(code: i64) -> Option<&'static str> {
    IbEvent::mellanox_message(code.try_into().ok()?)
}

/// The words for an asynchronous error, by the RDMA core's number.
pub fn ib_event(code: i64) -> Option<&'static str> {
    IbEvent::from_code(code.try_into().ok()?)?.error_message()
}

pub fn mlx5_wqe_opcode(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0x00, "NOP"), (0x01, "SEND_INVAL"), (0x08, "RDMA_WRITE"), (0x09, "RDMA_WRITE_IMM"), (0x0a, "SEND"), (0x0b, "SEND_IMM"),
        (0x0e, "LSO"), (0x10, "RDMA_READ"), (0x11, "ATOMIC_CS"), (0x12, "ATOMIC_FA"), (0x14, "ATOMIC_MASKED_CS"),
        (0x15, "ATOMIC_MASKED_FA"), (0x18, "BIND_MW"), (0x20, "SET_PSV"), (0x21, "GET_PSV"), (0x23, "DUMP"), (0x25, "UMR"),
        (0x29, "ENHANCED_MPSW"),
    ];
    look_up(NAMES, code)
}

/// Why mlx5's health poll gave up on the device.
pub fn mlx5_sensor(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (1, "PCI reads return all ones"), (2, "the PCI channel is offline"), (3, "the NIC interface is disabled"),
        (4, "the NIC is in a software reset"), (5, "the firmware asks for a reset"),
    ];
    look_up(NAMES, code)
}

pub fn mlx4_command(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0x1, "SYS_EN"), (0x2, "SYS_DIS"), (0x3, "QUERY_DEV_CAP"), (0x4, "QUERY_FW"), (0x6, "QUERY_ADAPTER"), (0x7, "INIT_HCA"),
        (0x8, "CLOSE_HCA"), (0x9, "INIT_PORT"), (0xa, "CLOSE_PORT"), (0xb, "QUERY_HCA"), (0xc, "SET_PORT"), (0xd, "SW2HW_MPT"),
        (0xe, "QUERY_MPT"), (0xf, "HW2SW_MPT"), (0x10, "READ_MTT"), (0x11, "WRITE_MTT"), (0x12, "MAP_EQ"), (0x13, "SW2HW_EQ"),
        (0x14, "HW2SW_EQ"), (0x15, "QUERY_EQ"), (0x16, "SW2HW_CQ"), (0x17, "HW2SW_CQ"), (0x18, "QUERY_CQ"),
        (0x19, "RST2INIT_QP"), (0x1a, "INIT2RTR_QP"), (0x1b, "RTR2RTS_QP"), (0x1c, "RTS2RTS_QP"), (0x1d, "SQERR2RTS_QP"),
        (0x1e, "2ERR_QP"), (0x1f, "RTS2SQD_QP"), (0x20, "SQD2RTS_QP"), (0x21, "2RST_QP"), (0x22, "QUERY_QP"),
        (0x23, "CONF_SPECIAL_QP"), (0x24, "MAD_IFC"), (0x25, "READ_MCG"), (0x26, "WRITE_MCG"), (0x27, "MGID_HASH"),
        (0x2c, "MODIFY_CQ"), (0x2d, "INIT2INIT_QP"), (0x2e, "ACCESS_MEM"), (0x2f, "SYNC_TPT"), (0x30, "DIAG_RPRT"),
        (0x31, "NOP"), (0x32, "SUSPEND_QP"), (0x33, "UNSUSPEND_QP"), (0x34, "MOD_STAT_CFG"), (0x35, "SW2HW_SRQ"),
        (0x36, "HW2SW_SRQ"), (0x37, "QUERY_SRQ"), (0x38, "SQD2SQD_QP"), (0x3a, "CONFIG_DEV"), (0x3b, "ACCESS_REG"),
        (0x40, "ARM_SRQ"), (0x43, "QUERY_PORT"), (0x47, "SET_VLAN_FLTR"), (0x48, "SET_MCAST_FLTR"), (0x49, "DUMP_ETH_STATS"),
        (0x4d, "SENSE_PORT"), (0x50, "HW_HEALTH_CHECK"), (0x56, "QUERY_FUNC"), (0x57, "ARM_COMM_CHANNEL"), (0x58, "GEN_EQE"),
        (0x59, "GET_OP_REQ"), (0x5a, "SET_NODE"), (0x5b, "INFORM_FLR_DONE"), (0x5c, "VIRT_PORT_MAP"), (0x61, "UPDATE_QP"),
        (0x68, "CONGESTION_CTRL_OPCODE"), (0x80, "ALLOCATE_VPP"), (0x81, "SET_VPORT_QOS"), (0x203, "MAD_DEMUX"),
        (0xf00, "ALLOC_RES"), (0xf01, "FREE_RES"), (0xf05, "MCAST_ATTACH"), (0xf06, "UCAST_ATTACH"), (0xf08, "PROMISC"),
        (0xf0a, "QUERY_FUNC_CAP"), (0xf0b, "QP_ATTACH"), (0xff6, "RUN_FW"), (0xff9, "UNMAP_ICM"), (0xffa, "MAP_ICM"),
        (0xffb, "UNMAP_ICM_AUX"), (0xffc, "MAP_ICM_AUX"), (0xffd, "SET_ICM_SIZE"), (0xffe, "UNMAP_FA"), (0xfff, "MAP_FA"),
    ];
    look_up(NAMES, code)
}

pub fn mlx4_status(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0x1, "INTERNAL_ERR"), (0x2, "BAD_OP"), (0x3, "BAD_PARAM"), (0x4, "BAD_SYS_STATE"), (0x5, "BAD_RESOURCE"),
        (0x6, "RESOURCE_BUSY"), (0x8, "EXCEED_LIM"), (0x9, "BAD_RES_STATE"), (0xa, "BAD_INDEX"), (0xb, "BAD_NVMEM"),
        (0xc, "ICM_ERROR"), (0x10, "BAD_QP_STATE"), (0x20, "BAD_SEG_PARAM"), (0x21, "REG_BOUND"), (0x22, "LAM_NOT_PRE"),
        (0x30, "BAD_PKT"), (0x40, "BAD_SIZE"), (0x50, "MULTI_FUNC_REQ"),
    ];
    look_up(NAMES, code)
}

pub fn bnxt_re_command(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0x1, "CREATE_QP"), (0x2, "DESTROY_QP"), (0x3, "MODIFY_QP"), (0x4, "QUERY_QP"), (0x5, "CREATE_SRQ"), (0x6, "DESTROY_SRQ"),
        (0x8, "QUERY_SRQ"), (0x9, "CREATE_CQ"), (0xa, "DESTROY_CQ"), (0xc, "RESIZE_CQ"), (0xd, "ALLOCATE_MRW"),
        (0xe, "DEALLOCATE_KEY"), (0xf, "REGISTER_MR"), (0x10, "DEREGISTER_MR"), (0x11, "ADD_GID"), (0x12, "DELETE_GID"),
        (0x13, "CREATE_QP1"), (0x14, "DESTROY_QP1"), (0x15, "CREATE_AH"), (0x16, "DESTROY_AH"), (0x17, "MODIFY_GID"),
        (0x18, "QUERY_GID"),
    ];
    look_up(NAMES, code)
}

/// The reasons for an InfiniBand connection reject that people meet.
pub fn cm_reject(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (1, "no QP"), (3, "no resources"), (4, "timeout"), (8, "invalid service ID"), (10, "stale connection"),
        (12, "invalid GID"), (26, "invalid MTU"), (28, "consumer defined"),
    ];
    look_up(NAMES, code)
}
