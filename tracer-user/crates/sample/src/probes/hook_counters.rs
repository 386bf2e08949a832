//! User space's side of the probes' per-CPU counters of each hook.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use qptrace_target::live::bpf::Mapped;
use tracer_common::{CpuCounters, HookCounters, MAX_HOOKS};

use super::attach::Probe;

pub struct HookCounterTable {
    rows: Mapped<CpuCounters>,
}

/// The offset in a CPU's row of one of a hook's counters. `member` is its offset in [`HookCounters`].
fn place(hook: usize, member: usize) -> usize {
    offset_of!(CpuCounters, hooks) + hook * size_of::<HookCounters>() + member
}

impl HookCounterTable {
    pub fn new(rows: Mapped<CpuCounters>) -> Self {
        Self { rows }
    }

    fn sum(&self, offset: usize) -> u64 {
        (0..self.rows.len())
            .map(|cpu| self.rows.u64(cpu, offset).load(Relaxed))
            .sum()
    }

    pub fn hits(&self, hook: usize) -> u64 {
        self.sum(place(hook, offset_of!(HookCounters, hits)))
    }

    /// The number of calls and events that the probes themselves have had to drop.
    pub fn lost(&self) -> u64 {
        let lost = |hook| self.sum(place(hook, offset_of!(HookCounters, lost)));
        (0..MAX_HOOKS).map(lost).sum()
    }

    fn set(&self, offset: usize, probe: Probe) {
        for cpu in 0..self.rows.len() {
            self.rows.u64(cpu, offset).store(probe as u64, Relaxed);
        }
    }

    /// Each CPU takes up the offer at its next call, at a point where no count can be lost.
    pub fn offer_turn(&self, hook: usize, probe: Probe) {
        self.set(place(hook, offset_of!(HookCounters, next_turn)), probe);
    }

    /// Changes the turn at once, even on the CPUs that have seen no call since the offer.
    pub fn give_turn(&self, hook: usize, probe: Probe) {
        self.offer_turn(hook, probe);
        self.set(place(hook, offset_of!(HookCounters, turn)), probe);
    }
}
