//! Memory may be freed and reused while it is read.

use std::cell::RefCell;

use proptest::prelude::*;
use qptrace_target::ReadError;

use super::*;
use crate::rdma::ring_buffer::MAX_SCAN;

/// Overwrites some of the bytes that each read returns.
struct Scribbled<'a> {
    memory: &'a FakeMemory,
    scribbles: RefCell<std::iter::Cycle<std::slice::Iter<'a, Option<Scribble>>>>,
}

/// Where it starts, its length, and its byte.
type Scribble = (usize, usize, u8);

impl KernelMemory for Scribbled<'_> {
    fn platform(&self) -> qptrace_target::Platform {
        self.memory.platform()
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        let scribble = self.scribbles.borrow_mut().next().copied().flatten();
        match (self.memory.read(address, into), scribble) {
            (Err(_), None) => return Err(ReadError::Unmapped),
            (Err(_), Some((.., byte))) => into.fill(byte),
            (Ok(()), Some((start, len, byte))) => {
                let start = start % into.len().max(1);
                into.iter_mut()
                    .skip(start)
                    .take(len)
                    .for_each(|place| *place = byte);
            }
            (Ok(()), None) => {}
        }
        Ok(())
    }
}

/// Each driver's adapter, with requests outstanding.
fn busy_node(driver: usize) -> (Node, Qp) {
    match driver {
        0 => {
            let card = mlx5::Card::new(64);
            card.post(3, 3, &[(mlx5::SEND, 2, true); 9]);
            (card.node, card.qp)
        }
        1 => {
            let card = mlx4::Card::new(64, false);
            card.post(3, &[true; 9]);
            (card.node, card.qp)
        }
        2 => {
            let card = mthca::Card::with_a_full_ring();
            (card.node, card.qp)
        }
        3 => {
            let card = cxgb4::Card::new();
            card.post(3, &[true; 9]);
            (card.node, card.qp)
        }
        4 => {
            let mut job = mlx5_user::Job::new();
            job.post(&[(mlx5::SEND, 2, true); 9]);
            job.complete(2);
            (job.node, job.qp)
        }
        5 => {
            let job = mlx4_user::Job::new();
            job.post(true);
            (job.node, job.qp)
        }
        _ => {
            let card = rxe::Card::new();
            card.post(3, &[true; 9]);
            card.complete(0, 0);
            (card.node, card.qp)
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..qptrace_testing::seeded() })]

    #[test]
    fn garbage_never_panics_loops_or_overfills_a_ring(
        driver in 0..7usize,
        scribbles in prop::collection::vec(
            prop::option::weighted(0.3, (0..384usize, 1..12usize, prop_oneof![0..2u8, Just(0xff), any::<u8>()])),
            1..20,
        ),
    ) {
        let (node, qp) = busy_node(driver);
        let memory = Scribbled { memory: &node.memory, scribbles: RefCell::new(scribbles.iter().cycle()) };
        let (mut ring, cq) = (node.ring(&qp), node.cq(&qp));
        for _ in 0..2 {
            node.memory.reads.set(0);
            if let Ok(reading) = ring.read(&memory) {
                prop_assert!(reading.ring.outstanding <= reading.ring.capacity);
                if let Ok(Some(found)) = ring.inspect(&memory) {
                    prop_assert!(found.signaled <= MAX_SCAN);
                }
            }
            if let Ok(index) = cq.consumer_index(&memory) {
                let _ = (cq.waiting(&memory, index), cq.taken(&memory, index, u32::MAX));
            }
            let _ = (cq.notification(&memory), node.driver.health(&memory, node.device));
            prop_assert!(node.memory.reads.get() < 10 * MAX_SCAN as usize);
        }
    }
}
