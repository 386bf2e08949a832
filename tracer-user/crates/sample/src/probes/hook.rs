//! One hook through a run: attached, moved from one kind of probe to the other, and detached.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use qptrace_trace::{self as trace, BootTime, HookStatus};

use super::Attach;
use super::attach::{Attached, Attacher, Probe};
use super::hook_counters::HookCounterTable;
use super::pace::Pace;
use super::plan::{NotAttached, Plan};
use crate::rdma::hooks::{HookSpec, Role};

/// A call that began before a return probe was on goes unseen by that probe. Such calls get this long
/// to end, before a new probe is offered the turn.
const CALLS_IN_FLIGHT: Duration = Duration::from_millis(10);

pub struct Hook {
    pub spec: HookSpec,
    /// `None` until the hook's module is first seen.
    pub status: Option<HookStatus>,
    pub attached: Option<Attached>,
    reason: Option<String>,
    /// The kind of probe is still reported after the hook is detached, as its hits are.
    last_probe: Option<Probe>,
    /// `None` once the hook has had a probe whose misses the kernel does not count.
    missed_by_earlier_probes: Option<u64>,
    /// `None` if the hook may not change its kind of probe.
    movable: Option<Movable>,
    /// The thread that is attaching the other kind of probe.
    successor: Option<JoinHandle<Result<Attached>>>,
    /// The successor, once it is attached and has been offered the turn.
    standby: Option<Attached>,
}

struct Movable {
    plan: Plan,
    pace: Pace,
}

/// Takes a probe off in another thread. That waits for every CPU, and sampling must not wait.
fn retire(attached: Attached) {
    let _ = thread::Builder::new().spawn(move || drop(attached));
}

impl Hook {
    pub fn new(spec: HookSpec) -> Self {
        Self {
            spec,
            status: None,
            attached: None,
            reason: None,
            last_probe: None,
            missed_by_earlier_probes: Some(0),
            movable: None,
            successor: None,
            standby: None,
        }
    }

    /// Returns the probe whose turn it now is, or `None` if the hook could not be attached.
    pub fn attach(
        &mut self,
        attacher: &Attacher,
        plan: Result<Plan, NotAttached>,
        how: Attach,
    ) -> Option<Probe> {
        let attempt = plan.and_then(|plan| {
            let attached = self.attach_first_probe(attacher, plan, how);
            attached.map_err(|error| NotAttached::failed(format!("{error:#}")))
        });
        match attempt {
            Ok(attached) => {
                self.status = Some(HookStatus::Attached);
                self.reason = None;
                return Some(self.hand_over(attached));
            }
            Err(refusal) if refusal.status == HookStatus::Missing && self.spec.optional => {
                self.status = None;
                self.reason = None;
            }
            Err(refusal) => {
                self.status = Some(refusal.status);
                self.reason = Some(refusal.reason);
            }
        }
        None
    }

    fn attach_first_probe(
        &mut self,
        attacher: &Attacher,
        plan: Plan,
        how: Attach,
    ) -> Result<Attached> {
        let has_choice = !plan.fentries.is_empty();
        let probe = if matches!(self.spec.role, Role::TxTimeout) {
            Probe::Tracepoint
        } else if how == Attach::Fentry && has_choice {
            Probe::Fentry
        } else {
            Probe::Kprobe
        };
        let may_move = how == Attach::Auto && has_choice && plan.function_id.is_some();
        self.movable = None;
        match attacher.attach(&plan, probe) {
            Ok(attached) if may_move => {
                self.movable = Some(Movable {
                    plan,
                    pace: Pace::default(),
                });
                Ok(attached)
            }
            // Where there are no kprobes, the hook gets fentry for good.
            Err(error) if may_move => attacher.attach(&plan, Probe::Fentry).or(Err(error)),
            result => result,
        }
    }

    /// Makes `next` the hook's probe, and takes the previous probe off.
    fn hand_over(&mut self, next: Attached) -> Probe {
        let probe = next.probe;
        self.last_probe = Some(probe);
        if let Some(previous) = self.attached.replace(next) {
            self.missed_by_earlier_probes = self.missed_with(&previous);
            retire(previous);
        }
        probe
    }

    pub fn detach(&mut self) {
        self.movable = None;
        self.successor = None;
        self.standby = None;
        if let Some(attached) = self.attached.take() {
            self.missed_by_earlier_probes = self.missed_with(&attached);
            self.status = Some(HookStatus::Detached);
        }
    }

    /// Takes one step towards the kind of probe that suits the hook's traffic. A move has three: the
    /// successor is attached, it is offered the turn, and a pass later it takes over.
    pub fn keep_pace(
        &mut self,
        attacher: &Arc<Attacher>,
        now: BootTime,
        counters: &HookCounterTable,
        index: usize,
    ) {
        if let Some(standby) = self.standby.take() {
            let probe = self.hand_over(standby);
            counters.give_turn(index, probe);
        } else if let Some(successor) = self.successor.take_if(|thread| thread.is_finished()) {
            match successor.join() {
                Ok(Ok(standby)) => {
                    counters.offer_turn(index, standby.probe);
                    self.standby = Some(standby);
                }
                failed => {
                    let error = failed.map(Result::err);
                    log::debug!("{} keeps its probe: {error:?}", self.spec.function);
                    self.movable = None;
                }
            }
        } else if self.successor.is_none()
            && let Some(Movable { plan, pace }) = &mut self.movable
            && let Some(attached) = &self.attached
        {
            let advice = pace.advise(now, counters.hits(index), attached.probe);
            self.successor = advice.and_then(|probe| start_successor(attacher, *plan, probe));
        }
    }

    /// The calls that `attached` and all the hook's earlier probes have missed.
    fn missed_with(&self, attached: &Attached) -> Option<u64> {
        Some(self.missed_by_earlier_probes? + attached.missed()?)
    }

    /// The hook as a trace states it. `None` if there is nothing to say of it yet.
    pub fn coverage(&self, hits: u64) -> Option<trace::Hook> {
        Some(trace::Hook {
            name: self.spec.function.to_owned(),
            status: self.status?,
            probe: self.last_probe.map(|probe| probe.to_string()),
            hits: self.last_probe.is_some().then_some(hits),
            missed: self
                .attached
                .as_ref()
                .and_then(|attached| self.missed_with(attached)),
            reason: self.reason.clone(),
        })
    }
}

fn start_successor(
    attacher: &Arc<Attacher>,
    plan: Plan,
    probe: Probe,
) -> Option<JoinHandle<Result<Attached>>> {
    let attacher = attacher.clone();
    let attach = move || {
        let attached = attacher.attach(&plan, probe)?;
        thread::sleep(CALLS_IN_FLIGHT);
        Ok(attached)
    };
    thread::Builder::new().spawn(attach).ok()
}
