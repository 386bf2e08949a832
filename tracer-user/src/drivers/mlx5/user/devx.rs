//! QPs that a process has made by sending the firmware its own commands. The kernel keeps only what
//! it needs to destroy them, so they can be listed but not read.

use rustc_hash::FxHashSet;

use crate::rdma::UntrackedQp;
use crate::target::layout::offsets;
use crate::target::{KernelAddress, KernelMemory};
use crate::trace::Qpn;

offsets! {
    pub struct DevxFields in "mlx5_ib" {
        entry: "ib_pd.res",
        uobject: "ib_pd.uobject",
        context: "ib_uobject.context",
        object: "ib_uobject.object",
        next: "ib_uobject.list",
    }
}

const CREATE_QP: u64 = 0x500;
const CREATE_DCT: u64 = 0x710;
/// For all of a device's processes together.
const MAX_OBJECTS: usize = 1 << 15;
const REASON: &str = "it was made through DEVX, so the kernel does not know where its rings are";

impl DevxFields {
    /// `domains` are the device's entries for protection domains. Each of a process's leads to the
    /// list of all its objects.
    pub fn qps(
        &self,
        memory: &dyn KernelMemory,
        device: KernelAddress,
        domains: &[KernelAddress],
    ) -> Vec<UntrackedQp> {
        let (mut qps, mut seen) = (Vec::new(), FxHashSet::default());
        for &owner in domains {
            let first = memory.pointer(owner - self.entry + self.uobject);
            let mut uobject = first.unwrap_or_default();
            let mut own_context = None;
            while !uobject.is_null() && seen.len() < MAX_OBJECTS && seen.insert(uobject) {
                let members = [self.context, self.object, self.next];
                let Ok([context, object, next]) = memory.fields(uobject, members) else {
                    break;
                };
                // The list's head is among its nodes, and is no object.
                if context == *own_context.get_or_insert(context) {
                    let address = KernelAddress(object);
                    let number = number(memory, device, address);
                    qps.extend(number.map(|number| UntrackedQp {
                        address,
                        number,
                        owner,
                        reason: REASON,
                    }));
                }
                uobject = KernelAddress(next) - self.next;
            }
        }
        qps
    }
}

/// A DEVX object begins with its device, and then its number under the command that made it.
fn number(memory: &dyn KernelMemory, device: KernelAddress, object: KernelAddress) -> Option<Qpn> {
    let words = memory.pointers(object.non_null()?, 2).ok()?;
    let is_qp = words[0] == device && matches!(words[1].0 >> 32, CREATE_QP | CREATE_DCT);
    is_qp.then_some(Qpn(words[1].0 as u32))
}
