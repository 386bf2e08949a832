//! Finds struct offsets in the live objects, from what must be true of them.
//!
//! The search goes in steps. Each pins a few members at once, and yields them only if exactly one
//! candidate fits as a whole. A step that fails leaves its members unknown.

pub mod ib_device;
mod ib_qp;
pub mod object;
mod port;
mod rdma_cm;
mod search;
pub mod validate;

use std::collections::BTreeMap;

use qptrace_target::{Field, Layout, MissingField, ReadError};

pub use self::search::{FIELDS, Host, Link, Search};

/// Objects change while they are read, so one misfit proves little.
const ATTEMPTS: usize = 3;

/// Why a step found nothing.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Miss {
    #[error("there is no {0} to learn from")]
    NoObjects(&'static str),
    #[error("nothing fits {0}")]
    NoFit(&'static str),
    #[error("{1} places fit {0}")]
    Ambiguous(&'static str, usize),
    #[error(transparent)]
    Needs(#[from] MissingField),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
}

/// How firmly the objects pin a member.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proof {
    /// The member's value shows its place, or the members on both sides of it do.
    Pinned,
    /// The member lies beside a pinned member, as it does in every known tree.
    Beside,
    /// The member is placed as for `Beside`, and its value will tell once the object is used. Until
    /// then it must be searched for again before every use.
    Provisional,
}

/// A struct member whose place a step has found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Member {
    pub path: &'static str,
    pub field: Field,
    pub proof: Proof,
}
pub type Found = Result<Vec<Member>, Miss>;

/// Tests a layout against the live objects.
pub type Check = fn(&Search) -> Result<(), Miss>;

pub fn pinned(path: &'static str, offset: u32, size: u32) -> Member {
    Member {
        path,
        field: Field::new(offset, size),
        proof: Proof::Pinned,
    }
}

pub fn beside(path: &'static str, offset: u32, size: u32) -> Member {
    Member {
        proof: Proof::Beside,
        ..pinned(path, offset, size)
    }
}

impl Member {
    /// Counts a member that lies beside a pinned one as pinned too, if the member that should be on
    /// its other side is there.
    pub fn pinned_if(mut self, is_enclosed: bool) -> Self {
        if is_enclosed {
            self.proof = Proof::Pinned;
        }
        self
    }
}

/// Tries `find` on each object, and returns the first success or else the last failure. With no
/// object, the failure is `none`.
pub fn from_first_that_fits<T>(
    objects: impl IntoIterator<Item = T>,
    none: Miss,
    find: impl Fn(T) -> Found,
) -> Found {
    let mut last_miss = none;
    for object in objects {
        match find(object) {
            Ok(members) => return Ok(members),
            Err(miss) => last_miss = miss,
        }
    }
    Err(last_miss)
}

/// One step of the search, which finds a few members of one module's structs.
pub struct Step {
    /// The module that must be loaded for there to be any objects.
    module: &'static str,
    /// The step is due while any of these paths is wanted.
    goals: &'static [&'static str],
    run: fn(&Search) -> Found,
}

impl Step {
    pub const fn new(
        module: &'static str,
        goals: &'static [&'static str],
        run: fn(&Search) -> Found,
    ) -> Self {
        Self { module, goals, run }
    }
}

/// The steps for the RDMA core's structs. Each step builds on the steps before it.
const CORE_STEPS: &[&[Step]] = &[ib_device::STEPS, ib_qp::STEPS, port::STEPS, rdma_cm::STEPS];

/// What has been found so far.
#[derive(Clone, Debug, Default)]
pub struct Discovery {
    members: BTreeMap<&'static str, Member>,
    /// Why each step that failed did so, by the step's first goal.
    misses: BTreeMap<&'static str, Miss>,
}

impl Discovery {
    /// Runs the steps for the paths that are `wanted` and not yet found for good. The steps use the
    /// `given` layout only for members that no step has found. Returns whether any step was due.
    pub fn advance(&mut self, host: Host, given: &Layout, wanted: impl Fn(&str) -> bool) -> bool {
        let mut search = Search::new(host, given.clone());
        search.learn(self.members.values());
        let mut any_due = false;
        let of_drivers = host.drivers.iter().flat_map(|driver| driver.discovery);
        for step in CORE_STEPS.iter().chain(of_drivers).copied().flatten() {
            let is_open = |goal: &&str| {
                let known = self.members.get(goal);
                wanted(goal) && known.is_none_or(|member| member.proof == Proof::Provisional)
            };
            if !step.goals.iter().any(is_open) || !host.symbols.has_module(step.module) {
                continue;
            }
            any_due = true;
            match search.attempt(step.run) {
                Ok(members) => {
                    search.learn(&members);
                    let by_path = members.into_iter().map(|member| (member.path, member));
                    self.members.extend(by_path);
                    self.misses.remove(step.goals[0]);
                }
                Err(miss) => self.note_miss(step, miss),
            }
        }
        any_due
    }

    /// A step that had objects and failed has disproved its provisional members.
    fn note_miss(&mut self, step: &Step, miss: Miss) {
        if !matches!(miss, Miss::NoObjects(_)) {
            self.members.retain(|path, member| {
                member.proof != Proof::Provisional || !step.goals.contains(path)
            });
        }
        self.misses.insert(step.goals[0], miss);
    }

    pub fn get(&self, path: &str) -> Option<Member> {
        self.members.get(path).copied()
    }

    pub fn is_provisional(&self) -> bool {
        let mut members = self.members.values();
        members.any(|member| member.proof == Proof::Provisional)
    }

    /// Why the step whose first goal is `path` failed, if it did.
    pub fn miss(&self, path: &str) -> Option<Miss> {
        self.misses.get(path).copied()
    }
}
