//! A PCI driver's probe of a device. The function is built in, so it can be hooked before any
//! RDMA module is loaded.

use aya_ebpf::helpers::generated::bpf_probe_read_kernel_str;
use aya_ebpf::macros::{kprobe, kretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};

use crate::call::{kprobe_arguments, recall, remember};
use crate::events::{event, now_ns, send};
use crate::memory::{copy, field};
use crate::{config, hook_counters};

#[kprobe]
fn pci_probe_kprobe(context: ProbeContext) -> u32 {
    hook_counters::hit();
    let [driver, device] = copy::<[u64; 2]>(kprobe_arguments(context.regs)[0]);
    remember(context.regs, &[driver, device, now_ns()]);
    0
}

#[kretprobe]
fn pci_probe_kretprobe(context: RetProbeContext) -> u32 {
    if let Some(([driver, device, began_ns], result)) = recall(context.regs)
        && result < 0
    {
        let mut event = event(device, [result.unsigned_abs().into(), began_ns, 0]);
        let [driver_name, device_name] = &mut event.names;
        copy_name(driver_name, field(driver, config!(pci.driver_name)));
        copy_name(device_name, field(device, config!(pci.device_name)));
        send(&event);
    }
    0
}

#[inline(always)]
fn copy_name(name: &mut [u8; 32], address: u64) {
    unsafe { bpf_probe_read_kernel_str(name.as_mut_ptr().cast(), name.len() as u32, address as _) };
}
