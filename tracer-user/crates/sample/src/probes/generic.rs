//! Hooks the drivers that have no reader. Their functions are known only from the table of
//! operations in each of their devices.

use qptrace_target::{Function, KernelAddress, Target};
use rustc_hash::FxHashMap;
use tracer_common::MAX_HOOKS;

use super::hook::Hook;
use super::hook_counters::HookCounterTable;
use super::{Attach, Probes, plan};
use crate::drivers::Readers;
use crate::drivers::generic::{self, Losses};
use crate::rdma::hooks::Role;
use crate::rdma::ib_core::{Device, Operations};

pub type HookedDevices = FxHashMap<KernelAddress, Hooked>;

pub struct Hooked {
    /// The operations tell the device from another driver's device that has taken its memory.
    operations: Operations,
    /// The indexes of the device's hooks for posts and for polls, if both are attached.
    hooks: Option<[usize; 2]>,
    /// The number of calls that may have gone uncounted, as of the last pass.
    missed: Option<u64>,
    /// True if the device was hooked in this pass, so that its QPs are older than the counts.
    pub is_new: bool,
    pub losses: Losses,
}

/// A device that is yet to be hooked.
struct NewDevice {
    address: KernelAddress,
    operations: Operations,
}

impl Probes {
    /// Hooks the devices that are new, and unhooks those that have gone.
    pub fn follow_devices<'a>(
        &mut self,
        target: &dyn Target,
        readers: &Readers,
        devices: impl Iterator<Item = &'a Device>,
    ) {
        let new = self.keep_known_devices(target, readers, devices);
        self.detach_unused_hooks();
        self.note_losses();
        if !new.is_empty() {
            self.hook_devices(target, readers, new);
        }
    }

    /// Forgets the devices that have gone or were replaced, and returns those that are new.
    fn keep_known_devices<'a>(
        &mut self,
        target: &dyn Target,
        readers: &Readers,
        devices: impl Iterator<Item = &'a Device>,
    ) -> Vec<NewDevice> {
        let mut before = std::mem::take(&mut self.devices);
        let mut new = Vec::new();
        for device in devices.filter(|device| generic::serves(device)) {
            let address = device.address;
            let core = readers.core.as_ref();
            let operations = core.and_then(|core| core.operations(target.memory(), device).ok());
            let known = before.remove(&address);
            if let Some(known) = known
                && operations.is_none_or(|operations| operations == known.operations)
            {
                self.devices.insert(address, known);
            } else if let Some(operations) = operations {
                new.push(NewDevice {
                    address,
                    operations,
                });
            }
        }
        new
    }

    /// A probe dies with its module, so no probe is kept for a device that may come later.
    fn detach_unused_hooks(&mut self) {
        for (index, hook) in self.hooks.iter_mut().enumerate() {
            let mut in_use = self
                .devices
                .values()
                .filter_map(|device| device.hooks)
                .flatten();
            if hook.spec.address.is_some() && in_use.all(|used| used != index) {
                hook.detach();
            }
        }
    }

    /// Notes for each device whether any call has gone uncounted since the last pass.
    fn note_losses(&mut self) {
        for device in self.devices.values_mut() {
            let missed = missed_calls(&self.hooks, &self.hook_counters, device.hooks);
            device.losses = if missed.is_none() {
                Losses::Unknown
            } else if missed == device.missed {
                Losses::None
            } else {
                Losses::Some
            };
            device.missed = missed;
            device.is_new = false;
        }
    }

    fn hook_devices(&mut self, target: &dyn Target, readers: &Readers, new: Vec<NewDevice>) {
        let pointers: Vec<_> = new.iter().flat_map(|device| device.operations).collect();
        let functions = target.functions_at(&pointers);
        for NewDevice {
            address,
            operations,
        } in new
        {
            let hooks = generic::data_path(&operations, &functions).and_then(|[post, poll]| {
                let (post, post_role) = post;
                let (poll, poll_role) = poll;
                // Polls are hooked first, so that no request is counted whose end cannot be seen.
                let poll = self.hook_function(readers, poll, poll_role)?;
                Some([self.hook_function(readers, post, post_role)?, poll])
            });
            let hooked = Hooked {
                operations,
                hooks,
                missed: missed_calls(&self.hooks, &self.hook_counters, hooks),
                is_new: true,
                losses: Losses::None,
            };
            self.devices.insert(address, hooked);
        }
    }

    /// A device whose posts and polls are both counted at the generic level.
    pub fn hooked(&self, device: KernelAddress) -> Option<&Hooked> {
        self.devices
            .get(&device)
            .filter(|hooked| hooked.hooks.is_some())
    }

    /// Returns the index of the function's hook, if the hook is attached. The devices of one driver
    /// share their hooks, and two drivers may share a function too.
    fn hook_function(
        &mut self,
        readers: &Readers,
        function: &Function,
        role: Role,
    ) -> Option<usize> {
        let is_on_function = |hook: &Hook| {
            hook.spec.function == function.name && hook.spec.module == function.module.as_deref()
        };
        let index = match self.hooks.iter().position(is_on_function) {
            Some(index) => index,
            None if self.hooks.len() < MAX_HOOKS => {
                self.hooks.push(Hook::new(generic::hook(function, role)));
                self.hooks.len() - 1
            }
            None => return None,
        };
        let hook = &mut self.hooks[index];
        if hook.attached.is_none() {
            hook.spec.address = Some(function.address);
            let plan = plan::plan(readers, index, &hook.spec, self.exact_errors);
            let probe = hook.attach(&self.attacher, plan, Attach::Kprobe)?;
            self.hook_counters.give_turn(index, probe);
        }
        Some(index)
    }
}

/// The calls that the kernel has missed on a device's hooks, and all that any probe has dropped.
fn missed_calls(
    all: &[Hook],
    counters: &HookCounterTable,
    of_device: Option<[usize; 2]>,
) -> Option<u64> {
    let of_hook = |index: usize| all[index].attached.as_ref()?.missed();
    let missed: Option<u64> = of_device?.into_iter().map(of_hook).sum();
    Some(missed? + counters.lost())
}
