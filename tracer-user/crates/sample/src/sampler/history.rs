//! Freezes a queue's flight recorder when the queue stops. The probes keep a queue's last posts and
//! polls in its slot, and later calls would overwrite those that led to the stall.

use qptrace_target::Jiffies;
use qptrace_trace::{BootTime, Call, Settings, Step};
use tracer_common::{HISTORY_STEPS, History, Slot};

use super::Pass;

/// How a queue is doing in one pass.
#[derive(Clone, Copy)]
pub enum Condition {
    Well,
    /// The queue awaits progress, and has made none since the last pass.
    Standing,
    /// This pass has found why the queue failed.
    JustFailed,
}

#[derive(Default)]
pub enum Recorder {
    #[default]
    Running,
    /// The steps are copied at the first sign of a stall, but recorded only if the stall lasts.
    Frozen(Box<Frozen>),
    Recorded,
}

pub struct Frozen {
    since: BootTime,
    steps: Vec<Step>,
}

impl Recorder {
    /// Returns the steps to record now, if any. `slot` reads the queue's slot.
    pub fn follow(
        &mut self,
        pass: &Pass,
        settings: &Settings,
        condition: Condition,
        slot: impl Fn() -> Option<Slot>,
    ) -> Option<Vec<Step>> {
        let copy_steps = || slot().map(|slot| steps(&slot, &pass.jiffies));
        let steps = match (condition, &mut *self) {
            (Condition::Well, _) => {
                *self = Self::Running;
                return None;
            }
            (Condition::Standing, Self::Running) => {
                let steps = copy_steps()?;
                *self = Self::Frozen(Box::new(Frozen {
                    since: pass.t,
                    steps,
                }));
                return None;
            }
            (Condition::Standing, Self::Frozen(frozen)) => {
                // The steps are recorded shortly before the verdict is due, so that it has them.
                if pass.t.since(frozen.since) + settings.interval() * 2 < settings.stall_after() {
                    return None;
                }
                std::mem::take(&mut frozen.steps)
            }
            (Condition::Standing, Self::Recorded) => return None,
            (Condition::JustFailed, _) => copy_steps().unwrap_or_default(),
        };
        *self = Self::Recorded;
        (!steps.is_empty()).then_some(steps)
    }
}

/// Returns a slot's posts and polls together, the oldest first.
pub fn steps(slot: &Slot, jiffies: &Jiffies) -> Vec<Step> {
    let posts = steps_of(&slot.posts.history, Call::Post, jiffies);
    let polls = steps_of(&slot.polls.history, Call::Poll, jiffies);
    let mut steps: Vec<_> = posts.chain(polls).collect();
    // Within one jiffy, the ring's positions give the order.
    steps.sort_by_key(|step| (step.t, step.head, step.tail, step.call == Call::Post));
    steps
}

fn steps_of(history: &History, call: Call, jiffies: &Jiffies) -> impl Iterator<Item = Step> {
    let kept = history.recorded.saturating_sub(HISTORY_STEPS as u64)..history.recorded;
    kept.map(move |index| {
        let raw = history.steps[(index + 1) as usize % HISTORY_STEPS];
        Step {
            t: jiffies.boot_time(raw.jiffies),
            call,
            head: raw.position as u32,
            tail: (raw.position >> 32) as u32,
            count: raw.count,
        }
    })
}
