//! Finds the members of `ib_qp`, and the few that are read of its CQs and its PD.

use qptrace_target::Field;

use super::ib_device::{Listed, PlacesInQp, listed_qps, places_in_qp};
use super::object::{Object, Samples, demand, most, only, some, words};
use super::search::both_ends;
use super::{Found, Miss, Search, Step, beside, pinned};
use crate::rdma::ib_core::{MODULE, QpType, Table};

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["ib_qp.qp_num"], queue_pair),
    Step::new(MODULE, &["ib_cq.comp_handler"], completion_queue),
    Step::new(MODULE, &["ib_qp.port"], port),
    Step::new(MODULE, &["ib_qp.qp_context"], context),
    Step::new(MODULE, &["ib_pd.res.kern_name"], owner),
];

// An `ib_qp` begins the same way in every tree. The probes rely on these offsets too.
const PD: u32 = 8;
const SEND_CQ: u32 = 16;
const RECV_CQ: u32 = 24;
/// `qp_type` follows `qp_num` and the two limits on scatter entries.
const TO_TYPE: u32 = 12;
/// The low bits of a QP's index in its table. Above them is the port, for QP0 and QP1.
pub const NUMBER_MASK: u64 = 0xff_ffff;
/// This window holds a whole `rdma_restrack_entry`, and does not reach the next object's.
const ENTRY_WINDOW: u32 = 128;
const SMALL_OBJECT: u32 = 256;

/// Whether a QP of this number can have this type. Only QP0 and QP1 have the two management types.
pub fn is_type_of(qp_type: u32, number: u32) -> bool {
    match qp_type {
        0 | 1 => number == qp_type,
        2..=10 | 0xff | 0x1000..=0x1009 => true,
        _ => false,
    }
}

/// A sample of the entries in all devices' tables of QPs.
pub fn listed(search: &Search) -> Result<Vec<Listed>, Miss> {
    let tables = search.layout.require("ib_device.res")?;
    let stride = search.layout.require("rdma_restrack_root")?.size;
    let mut all = Vec::new();
    for device in both_ends(search.device_addresses()?) {
        let row = search.memory.pointer(device + tables)?;
        all.extend(listed_qps(search, device, row, stride)?);
    }
    some("QP", both_ends(all))
}

/// A sampled QP, from its start to past its table entry.
struct IndexedQp {
    /// The QP's index in its table.
    index: u64,
    object: Object,
}

/// Reads the listed QPs, which have their table entry at the offset `entry`.
fn read_qps(search: &Search, listed: &[Listed], entry: u32) -> Vec<IndexedQp> {
    let read = |qp: &Listed| {
        let start = qp.entry - Field::new(entry, 0);
        let object = search.object(start, entry + ENTRY_WINDOW);
        let index = qp.index;
        (object.word(0) == qp.device).then_some(IndexedQp { index, object })
    };
    listed.iter().filter_map(read).collect()
}

/// Reads a sample of the QPs, once the offset of their table entry is known.
fn known_qps(search: &Search) -> Result<Vec<Object>, Miss> {
    let listed = listed(search)?;
    let qps = read_qps(search, &listed, search.offset("ib_qp.res")?);
    Ok(qps.into_iter().map(|qp| qp.object).collect())
}

/// A QP's number is its index in its table, and its type follows.
fn find_number(qps: &[IndexedQp], places: &PlacesInQp) -> Result<u32, Miss> {
    let candidates = words(places.real_qp..places.entry.saturating_sub(TO_TYPE)).filter(|&at| {
        qps.iter().all(|IndexedQp { index, object: qp }| {
            u64::from(qp.u32(at)) == index & NUMBER_MASK
                && is_type_of(qp.u32(at + TO_TYPE), qp.u32(at))
        })
    });
    only("a QP's number and type", candidates)
}

/// Finds the member of a QP's table entry that names the table. An entry ends with its task, its
/// owner's name, its table, whether it is a user's, and its index.
fn find_table(qps: &[IndexedQp], places: &PlacesInQp) -> Result<u32, Miss> {
    let candidates = words(places.entry..places.entry + ENTRY_WINDOW - 8).filter(|&at| {
        qps.iter().all(|IndexedQp { index, object: qp }| {
            let is_user = !qp.word(places.real_qp + 8).is_null();
            qp.u32(at) == Table::Qps as u32
                && qp.u8(at + 4) == u8::from(is_user)
                && u64::from(qp.u32(at + 8)) == *index
                && qp.is_null_or_pointer(at - 16)
        })
    });
    only("a QP's table entry", candidates)
}

/// The SRQ follows the lists of two pools of memory regions. The first list need not be empty: a
/// storage target fills it, and on iWARP there may be no other QP.
fn find_srq(search: &Search, qps: &[IndexedQp], places: &PlacesInQp) -> Result<u32, Miss> {
    let pools = words(RECV_CQ..places.real_qp).filter(|&at| {
        let is_list =
            |qp: &Object| search.memory.pointer(qp.word(at) + 8) == Ok(qp.address + u64::from(at));
        let has_pools = |qp: &Object| qp.is_empty_list(at + 16) && qp.is_pointer(at) && is_list(qp);
        qps.iter().any(|qp| has_pools(&qp.object))
    });
    Ok(only("a QP's pools", pools)? + 32)
}

fn queue_pair(search: &Search) -> Found {
    let listed = listed(search)?;
    let places = listed.iter().filter_map(|qp| places_in_qp(search, qp));
    let places = only("a QP's pointer to itself", places)?;
    let qps = read_qps(search, &listed, places.entry);
    let number = find_number(&qps, &places)?;
    let table = find_table(&qps, &places)?;
    let srq = find_srq(search, &qps, &places)?;

    let of_device = |qp: &Object, at| qp.word(at).is_null() || search.leads_to(qp, at, qp.word(0));
    let begins_as_known = most(qps.iter().map(|qp| &qp.object), |qp| {
        qp.is_pointer(PD)
            && qp.is_pointer(SEND_CQ)
            && [SEND_CQ, RECV_CQ, srq].iter().all(|at| of_device(qp, *at))
    });
    demand(begins_as_known, "a QP's CQs")?;
    let PlacesInQp { entry, real_qp } = places;
    Ok(vec![
        pinned("ib_qp.device", 0, 8),
        pinned("ib_qp.pd", PD, 8),
        pinned("ib_qp.send_cq", SEND_CQ, 8),
        pinned("ib_qp.recv_cq", RECV_CQ, 8),
        beside("ib_qp.srq", srq, 8),
        pinned("ib_qp.real_qp", real_qp, 8),
        beside("ib_qp.uobject", real_qp + 8, 8),
        pinned("ib_qp.qp_num", number, 4),
        pinned("ib_qp.qp_type", number + TO_TYPE, 4),
        pinned("ib_qp.res", entry, table + 16 - entry),
        pinned("ib_qp.res.task", table - 16, 8),
        pinned("rdma_restrack_entry.task", table - 16 - entry, 8),
        pinned("ib_cq.device", 0, 8),
    ])
}

/// Some CQ has one of the core's completion handlers. The event handler and the context follow
/// that.
fn completion_queue(search: &Search) -> Found {
    let names = ["workqueue", "softirq", "direct"].map(|kind| format!("ib_cq_completion_{kind}"));
    let handlers = search.functions(MODULE, &names.each_ref().map(String::as_str));
    let qps = known_qps(search)?;
    let cqs = qps.iter().filter_map(|qp| qp.pointer(SEND_CQ));
    let samples = Samples::new(search.memory, "CQ", SMALL_OBJECT, cqs)?;
    let (handler, _) = samples.search("a CQ's handler", |cqs, _| {
        let fits = |cq: &Object, at| {
            handlers.contains(&cq.word(at)) && !cq.is_pointer(at + 8) && cq.u32(at + 24) != 0
        };
        let in_any = |at: &u32| cqs.iter().any(|cq| fits(cq, *at));
        words(0..SMALL_OBJECT).filter(in_any).collect()
    })?;
    Ok(vec![
        pinned("ib_cq.comp_handler", handler, 8),
        beside("ib_cq.cq_context", handler + 16, 8),
    ])
}

/// The port is the one small number between the type and the table entry. A flag may share its
/// word.
fn port(search: &Search) -> Found {
    const PORT_AND_FLAG: u64 = 0x1_0000_01ff;
    let qps = known_qps(search)?;
    let between = search.offset("ib_qp.qp_type")? + 4..search.offset("ib_qp.res")?;
    let fits = |at: &u32| {
        let mut values = qps.iter().map(|qp| qp.word(*at).0);
        values.clone().all(|word| word & !PORT_AND_FLAG == 0) && values.any(|word| word as u8 != 0)
    };
    match only("a QP's port", words(between).filter(fits)) {
        Err(Miss::NoFit(_)) => Err(Miss::NoObjects("QP that has been given a port")),
        port => Ok(vec![pinned("ib_qp.port", port?, 1)]),
    }
}

/// The context comes before two GID attributes, which come before the number. QP1 always has a
/// context.
fn context(search: &Search) -> Found {
    let qps = known_qps(search)?;
    let qp_type = search.offset("ib_qp.qp_type")?;
    let context = search.offset("ib_qp.qp_num")?.saturating_sub(24);
    let fits = qps.iter().all(|qp| {
        let is_gsi = QpType(qp.u32(qp_type)) == QpType::GSI;
        !is_gsi || (qp.is_pointer(context) && qp.is_in_image(context - 8))
    });
    demand(fits, "a QP's context")?;
    Ok(vec![beside("ib_qp.qp_context", context, 8)])
}

/// A PD's table entry is the first listed entry after the PD's start. It is laid out as a QP's is.
fn owner(search: &Search) -> Found {
    let core = search.core()?;
    let mut entries = Vec::new();
    for device in search.devices()? {
        let listed = core.resources(search.memory, &device, Table::ProtectionDomains)?;
        entries.extend(listed.into_iter().map(|(_, entry)| entry.0));
    }
    let qps = known_qps(search)?;
    let places = qps.iter().filter_map(|qp| {
        let pd = qp.pointer(PD)?;
        let distances = entries.iter().filter_map(|entry| entry.checked_sub(pd.0));
        let place = distances.min().filter(|at| *at < SMALL_OBJECT.into())? as u32;
        // A PD that is not listed would be matched with its neighbour's entry.
        let devices = search.object(pd, place).places_of(qp.word(0)).count();
        (devices == 1).then_some(place)
    });
    let entry = only("a PD's table entry", places)?;
    let task = search.offset("ib_qp.res.task")? - search.offset("ib_qp.res")?;
    Ok(vec![pinned("ib_pd.res.kern_name", entry + task + 8, 8)])
}
