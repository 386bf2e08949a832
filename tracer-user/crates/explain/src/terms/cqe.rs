//! mlx5's dump of an error completion: 64 bytes in four rows, of which the last says it all.

use std::sync::LazyLock;

use regex::bytes::Regex;
use serde::Serialize;

use super::codes;

const REQUESTER_ERROR: u8 = 0xd;
const RESPONDER_ERROR: u8 = 0xe;
const LAST_ROW_OFFSET: u128 = 0x30;

/// Bytes 48 to 63 of `struct mlx5_err_cqe`.
#[derive(Clone, Copy)]
pub struct ErrorCqe([u8; 16]);

#[derive(Serialize)]
pub struct Decoded {
    pub side: &'static str,
    /// Only the vendor knows what the hardware and vendor syndromes mean.
    pub hw_syndrome: String,
    pub vendor_syndrome: String,
    pub syndrome: String,
    pub wc_status: Option<i64>,
    pub wc_status_text: Option<&'static str>,
    pub qpn: String,
    pub wqe_counter: String,
    /// A receive has no opcode.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wqe_opcode: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wqe_opcode_name: Option<&'static str>,
}

/// A row of a dump.
pub enum Row {
    Last(ErrorCqe),
    Other,
}

/// Reads a row in either layout: four words, or an offset and sixteen bytes. Anything may precede it.
pub fn row(text: &str) -> Option<Row> {
    static ROW: LazyLock<Regex> = LazyLock::new(|| {
        let row = r"(?:\b(0[0-9a-f]{3,7}): )?\b((?:[0-9a-f]{8} ){3}[0-9a-f]{8}|(?:[0-9a-f]{2} ){15}[0-9a-f]{2})(?: \S{16})?\W*$";
        Regex::new(&format!("(?-u){row}")).expect("the pattern is valid")
    });
    let found = ROW.captures(text.as_bytes())?;
    let number = |group| {
        let digits = str::from_utf8(found.get(group)?.as_bytes()).ok()?;
        u128::from_str_radix(&digits.replace(' ', ""), 16).ok()
    };
    let cqe = ErrorCqe(number(2)?.to_be_bytes());
    let is_last = match number(1) {
        Some(offset) => offset == LAST_ROW_OFFSET,
        // Counting rows would fail where people trim the zeros or CPUs interleave.
        None => codes::mlx5_wc_status(cqe.syndrome().into()).is_some(),
    };
    let is_error = matches!(cqe.cqe_opcode(), REQUESTER_ERROR | RESPONDER_ERROR);
    if is_last && is_error {
        Some(Row::Last(cqe))
    } else {
        Some(Row::Other)
    }
}

impl ErrorCqe {
    fn syndrome(self) -> u8 {
        self.0[7]
    }

    fn cqe_opcode(self) -> u8 {
        self.0[15] >> 4
    }

    pub fn to_hex(self) -> String {
        format!("{:032x}", u128::from_be_bytes(self.0))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16)
            .ok()
            .map(|value| Self(value.to_be_bytes()))
    }

    pub fn decode(self) -> Decoded {
        let bytes = self.0;
        let hw_syndrome = bytes[4];
        let vendor_syndrome = bytes[6];
        let syndrome = self.syndrome();
        let opcode = (self.cqe_opcode() == REQUESTER_ERROR).then_some(bytes[8]);
        let qpn = u32::from_be_bytes([0, bytes[9], bytes[10], bytes[11]]);
        let wqe_counter = u16::from_be_bytes([bytes[12], bytes[13]]);
        let wc_status = codes::mlx5_wc_status(syndrome.into());
        Decoded {
            side: if opcode.is_some() {
                "requester"
            } else {
                "responder"
            },
            hw_syndrome: format!("{hw_syndrome:#x}"),
            vendor_syndrome: format!("{vendor_syndrome:#x}"),
            syndrome: format!("{syndrome:#x}"),
            wc_status,
            wc_status_text: wc_status.and_then(codes::wc_status),
            qpn: format!("{qpn:#x}"),
            wqe_counter: format!("{wqe_counter:#x}"),
            wqe_opcode: opcode.map(|opcode| format!("{opcode:#x}")),
            wqe_opcode_name: opcode.and_then(|opcode| codes::mlx5_wqe_opcode(opcode.into())),
        }
    }
}
