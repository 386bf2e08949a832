//! Finds the members of `mlx5_ib_cq`, of the `mlx5_core_cq` within every kind of CQ, and of the EQ
//! that a CQ reports to.

use std::ops::Range;

use qptrace_target::KernelAddress;

use super::buffer::{self, is_with_pages};
use super::qp::real_qps;
use crate::drivers::mellanox::ADAPTER_PAGE;
use crate::drivers::mlx5::MODULE;
use crate::rdma::discovery::object::{Object, Samples, most, only, words};
use crate::rdma::discovery::{Found, Member, Miss, Search, Step, pinned};

pub const CORE_MODULE: &str = "mlx5_core";

pub const STEPS: &[Step] = &[
    Step::new(MODULE, &["mlx5_ib_cq.mcq", "mlx5_core_cq.cqn"], verbs_cq),
    Step::new(MODULE, &["mlx5_core_cq.eq"], verbs_event_queue),
];

const LEAST_SIZE: u32 = 1024;
/// This window holds a whole `mlx5_core_cq`, and does not reach the next object's.
const CORE_WINDOW: u32 = 320;
/// The offset of the number of entries in an `mlx5_ib_cq_buf`.
const TO_ENTRIES: u32 = 60;
const EQ_WINDOW: u32 = 512;
/// Where a completion EQ's doorbell lies in the adapter's page of registers.
const EQ_DOORBELL: u64 = 0x40;

/// Where an `mlx5_core_cq` points at the record that tells the adapter the consumer index.
pub const INDEX_RECORD: u32 = 8;
const ARM_RECORD: u32 = 16;

/// An `mlx5_core_cq`, by offsets in the struct that holds it.
pub struct CoreCq {
    pub start: u32,
    consumer_index: u32,
}

impl CoreCq {
    /// The struct starts with the CQ's number, its entries' size and two neighbouring doorbell
    /// records. The indexes lie between the driver's event handler and a list that is rarely in
    /// use.
    pub fn find(
        cqs: &[Object],
        window: Range<u32>,
        handlers: &[KernelAddress],
    ) -> Result<Self, Miss> {
        let starts = |cq: &Object, at| {
            cq.u32(at) < 1 << 24
                && matches!(cq.u32(at + 4), 64 | 128)
                && cq.is_pointer(at + INDEX_RECORD)
                && cq.word(at + ARM_RECORD) == cq.word(at + INDEX_RECORD) + 4
        };
        let starts = words(window).filter(|at| cqs.iter().any(|cq| starts(cq, *at)));
        let start = only("a CQ's hardware part", starts)?;
        let handles =
            |cq: &Object, at| handlers.contains(&cq.word(at)) && cq.is_empty_list(at + 32);
        let offsets = words(start..start + CORE_WINDOW);
        let candidates = offsets.filter(|at| cqs.iter().any(|cq| handles(cq, *at)));
        Ok(Self {
            start,
            consumer_index: only("a CQ's consumer index", candidates)? + 8,
        })
    }

    pub fn members(&self) -> [Member; 3] {
        let sequence = self.consumer_index + 4 - self.start;
        [
            pinned("mlx5_core_cq.cqn", 0, 4),
            pinned("mlx5_core_cq.arm_db", ARM_RECORD, 8),
            pinned("mlx5_core_cq.arm_sn", sequence, 4),
        ]
    }
}

fn verbs_cqs(search: &Search) -> Result<Vec<KernelAddress>, Miss> {
    let qps = real_qps(search)?.into_iter();
    let cqs = qps.flat_map(|qp| [qp.send_cq, qp.recv_cq]);
    Ok(cqs.filter(|cq| !cq.is_null()).collect())
}

fn verbs_cq(search: &Search) -> Found {
    let samples = Samples::new(search.memory, "kernel CQ", LEAST_SIZE, verbs_cqs(search)?)?;
    let (buffer, cqs) = samples.locate("a CQ's ring", is_with_pages)?;
    let handlers = search.functions(MODULE, &["mlx5_ib_cq_event"]);
    let core = CoreCq::find(&cqs, 0..buffer, &handlers)?;
    // The core's count is one less than the entries, which the buffer repeats after its pages.
    let masks = words(0..core.start).filter(|&at| {
        most(&cqs, |cq| {
            let entries = cq.u32(at).wrapping_add(1);
            entries > 1 && entries.is_power_of_two() && entries == cq.u32(buffer + TO_ENTRIES)
        })
    });
    let mut members = core.members().to_vec();
    members.extend([
        pinned("mlx5_ib_cq.ibcq.cqe", only("a CQ's size", masks)?, 4),
        pinned("mlx5_ib_cq.mcq", core.start, 0),
        pinned("mlx5_ib_cq.mcq.cons_index", core.consumer_index, 4),
        pinned("mlx5_ib_cq.buf.fbc", buffer, buffer::SIZE),
    ]);
    Ok(members)
}

fn verbs_event_queue(search: &Search) -> Found {
    let core = search.layout.require("mlx5_ib_cq.mcq")?;
    event_queue(search, verbs_cqs(search)?.into_iter().map(|cq| cq + core))
}

/// The members of an EQ, if it has its doorbell at this offset. The consumer index follows the
/// doorbell. Old trees then describe the ring's pages. The vector, the interrupt and the EQ's
/// number come last.
fn eq_at(eq: &Object, doorbell: u32) -> Option<Vec<Member>> {
    if eq.pointer(doorbell)?.0 % ADAPTER_PAGE != EQ_DOORBELL {
        return None;
    }
    let mut members = vec![pinned("mlx5_eq_comp.core.cons_index", doorbell + 8, 4)];
    let vector = if eq.is_pointer(doorbell + 16) {
        let pages = doorbell + 16;
        let vector = doorbell + 40;
        let entries = eq.u32(vector + 12);
        let bytes = eq.u32(pages + 12);
        if !entries.is_power_of_two() || entries.checked_mul(64) != Some(bytes) {
            return None;
        }
        members.push(pinned("mlx5_eq_comp.core.buf.frags", pages, 8));
        members.push(pinned("mlx5_eq_comp.core.nent", vector + 12, 4));
        vector
    } else {
        let rings = words(0..doorbell).filter(|at| is_with_pages(eq, *at));
        let ring = only("an EQ's ring", rings).ok()?;
        members.push(pinned("mlx5_eq_comp.core.fbc", ring, buffer::SIZE));
        doorbell + 12
    };
    let [index, irq, number] = [0, 4, 8].map(|member| eq.u32(vector + member));
    members.push(pinned("mlx5_eq_comp.core.irqn", vector + 4, 4));
    members.push(pinned("mlx5_eq_comp.core.eqn", vector + 8, 1));
    (index < 1 << 12 && (1..1 << 20).contains(&irq) && number < 1 << 8).then_some(members)
}

/// One pointer of an `mlx5_core_cq` leads to an EQ: to a ring with a doorbell, and after it the
/// driver's interrupt handler.
pub fn event_queue(search: &Search, cores: impl Iterator<Item = KernelAddress>) -> Found {
    let handlers = search.functions(CORE_MODULE, &["mlx5_eq_comp_int"]);
    let indexes = search.offset("mlx5_core_cq.arm_sn")?;
    let mut candidates = Vec::new();
    for core in cores.take(2).map(|core| search.object(core, CORE_WINDOW)) {
        let end = words(indexes..CORE_WINDOW).find(|at| is_with_pages(&core, *at));
        for at in words(indexes..end.unwrap_or(CORE_WINDOW)) {
            let Some(eq) = core.pointer(at).map(|eq| search.object(eq, EQ_WINDOW)) else {
                continue;
            };
            if !starts_an_eq(&eq) {
                continue;
            }
            let handler = words(0..EQ_WINDOW).find(|at| handlers.contains(&eq.word(*at)));
            for mut members in words(0..handler.unwrap_or(0)).filter_map(|at| eq_at(&eq, at)) {
                members.push(pinned("mlx5_core_cq.eq", at, 8));
                candidates.push(members);
            }
        }
    }
    only("a CQ's event queue", candidates)
}

/// Tells an EQ from a smaller object that was allocated just before one: an EQ begins with its
/// ring or, in old trees, with its device and then a lock.
fn starts_an_eq(eq: &Object) -> bool {
    is_with_pages(eq, 0) || (eq.is_pointer(0) && !eq.is_pointer(8))
}
