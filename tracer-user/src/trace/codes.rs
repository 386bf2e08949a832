//! Names for the numbers that drivers print. Vendor syndromes have no public names, and get none.

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

pub const WC_FLUSHED: i64 = 5;
pub const ENOMEM: i64 = -12;

fn look_up(table: &[(i64, &'static str)], code: i64) -> Option<&'static str> {
    table
        .iter()
        .find(|entry| entry.0 == code)
        .map(|entry| entry.1)
}

/// `EAGAIN` for -11.
pub fn errno(code: i64) -> Option<String> {
    match Errno::from_raw(i32::try_from(code.unsigned_abs()).ok()?) {
        Errno::UnknownErrno => look_up(
            &[
                (-512, "ERESTARTSYS"),
                (-517, "EPROBE_DEFER"),
                (-524, "ENOTSUPP"),
            ],
            code,
        )
        .map(str::to_owned),
        errno => Some(format!("{errno:?}")),
    }
}

/// `enum ib_wc_status`.
pub fn wc_status(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: [&str; 22] = [
        "success", "local length error", "local QP operation error", "local EE context operation error",
        "local protection error", "WR flushed", "memory bind operation error", "bad response error", "local access error",
        "remote invalid request error", "remote access error", "remote operation error", "transport retry counter exceeded",
        "RNR retry counter exceeded", "local RDD violation error", "remote invalid RD request", "operation aborted",
        "invalid EE context number", "invalid EE context state", "fatal error", "response timeout error", "general error",
    ];
    NAMES.get(usize::try_from(code).ok()?).copied()
}

/// The completion status for the syndrome of an mlx4 or mlx5 error CQE.
pub fn mlx5_wc_status(syndrome: i64) -> Option<i64> {
    match syndrome {
        0x01 | 0x02 | 0x04..=0x06 => Some(syndrome),
        0x10..=0x16 => Some(syndrome - 9),
        0x22 => Some(16),
        _ => None,
    }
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

/// The hardware's event types, which mlx4 and mlx5 share.
pub fn mlx_event(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0x04, "CQ error"), (0x05, "work queue catastrophic error"), (0x07, "path migration failed"),
        (0x10, "invalid request error"), (0x11, "access error"), (0x12, "SRQ catastrophic error"),
    ];
    look_up(NAMES, code)
}

/// The errors among `enum ib_event_type`.
pub fn ib_event(code: i64) -> Option<&'static str> {
    #[rustfmt::skip]
    const NAMES: &[(i64, &str)] = &[
        (0, "CQ error"), (1, "QP fatal error"), (2, "QP request error"), (3, "QP access error"), (7, "path migration error"),
        (8, "device fatal error"), (10, "port error"), (14, "SRQ error"),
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

/// An `ib_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WcStatus(pub u32);

impl WcStatus {
    pub const FLUSHED: Self = Self(5);
    pub const RETRIES_EXCEEDED: Self = Self(12);
    pub const GENERAL_ERROR: Self = Self(21);

    const NAMES: [(&str, &str); 22] = [
        ("SUCCESS", "success"),
        ("LOC_LEN_ERR", "a message did not fit its local buffer"),
        (
            "LOC_QP_OP_ERR",
            "the adapter rejected a request as malformed",
        ),
        ("LOC_EEC_OP_ERR", "a local end-to-end context failed"),
        ("LOC_PROT_ERR", "a local buffer was not validly registered"),
        ("WR_FLUSH_ERR", "the request was flushed"),
        ("MW_BIND_ERR", "a memory registration or bind failed"),
        ("BAD_RESP_ERR", "the peer sent an unexpected response"),
        ("LOC_ACCESS_ERR", "an incoming write hit protected memory"),
        ("REM_INV_REQ_ERR", "the peer rejected a request as invalid"),
        ("REM_ACCESS_ERR", "the peer refused access to its memory"),
        ("REM_OP_ERR", "the peer could not carry out a request"),
        ("RETRY_EXC_ERR", "transport retries ran out with no answer"),
        (
            "RNR_RETRY_EXC_ERR",
            "retries ran out with the peer not ready",
        ),
        (
            "LOC_RDD_VIOL_ERR",
            "a reliable datagram domain did not match",
        ),
        (
            "REM_INV_RD_REQ_ERR",
            "the peer rejected a reliable datagram",
        ),
        ("REM_ABORT_ERR", "the peer aborted the operation"),
        ("INV_EECN_ERR", "an end-to-end context number was invalid"),
        (
            "INV_EEC_STATE_ERR",
            "an end-to-end context's state was invalid",
        ),
        ("FATAL_ERR", "the adapter reported a fatal error"),
        ("RESP_TIMEOUT_ERR", "a response timed out"),
        (
            "GENERAL_ERR",
            "the adapter reported an error of no known kind",
        ),
    ];

    /// The kernel's name for it, less `IB_WC_`.
    pub fn name(self) -> String {
        match Self::NAMES.get(self.0 as usize) {
            Some((name, _)) => (*name).to_owned(),
            None => format!("STATUS_{}", self.0),
        }
    }

    pub fn meaning(self) -> &'static str {
        Self::NAMES
            .get(self.0 as usize)
            .map_or("a status that qptrace does not know", |(_, words)| words)
    }

    /// Whether the request was wrong before it left this node.
    pub fn is_local(self) -> bool {
        matches!(self.0, 2 | 4 | 6)
    }

    /// Whether the peer itself said that it would not or could not.
    pub fn is_peers_answer(self) -> bool {
        matches!(self.0, 7 | 9..=11 | 13 | 15 | 16)
    }
}

/// `ENOMEM` for 12.
pub fn errno_name(errno: i32) -> String {
    match nix::errno::Errno::from_raw(errno) {
        nix::errno::Errno::UnknownErrno => format!("errno {errno}"),
        known => format!("{known:?}"),
    }
}
