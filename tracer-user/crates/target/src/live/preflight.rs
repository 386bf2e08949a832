//! What must hold before anything is loaded into the kernel.

use anyhow::{Context, Result, bail, ensure};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::unistd::{SysconfVar, sysconf};

use super::sysfs::{self, read_text};
use crate::Platform;
use crate::arch::Arch;

pub const NO_DEVICE: &str = "this node has no RDMA device; if it has a card, load its driver (as in \"modprobe mlx5_ib\") and run \"dmesg | qptrace explain\"";

pub fn check() -> Result<()> {
    platform()?;
    ensure!(
        nix::unistd::geteuid().is_root(),
        "reading the kernel's queues needs root; run it again with sudo"
    );
    ensure!(
        !is_locked_down_for("confidentiality"),
        "the kernel's lockdown is in confidentiality mode, which forbids reading its memory; boot with \
         lockdown=integrity, or use \"dmesg | qptrace explain\""
    );
    Ok(())
}

fn is_locked_down_for(mode: &str) -> bool {
    read_text("/sys/kernel/security/lockdown")
        .is_some_and(|modes| modes.contains(&format!("[{mode}]")))
}

/// Why `/proc/kallsyms` shows every address as zero, and the way out.
pub fn why_addresses_are_hidden() -> &'static str {
    let restriction = read_text("/proc/sys/kernel/kptr_restrict");
    // Below 2, the kernel shows the addresses to every process that has the capability.
    if matches!(restriction.as_deref(), Some("0" | "1")) {
        "/proc/kallsyms hides the kernel's addresses, because this process lacks CAP_SYSLOG; give it \
         that capability (in a container, with \"--cap-add SYSLOG\")"
    } else {
        "/proc/kallsyms hides the kernel's addresses; allow root to see them with \
         \"sysctl kernel.kptr_restrict=1\", and run qptrace with CAP_SYSLOG"
    }
}

/// Fails if the node has no device at all, or lacks a device that the user asked for.
pub fn check_devices(asked_for: &[String], present: &[String]) -> Result<()> {
    ensure!(!present.is_empty(), NO_DEVICE);
    let is_present = |name: &str| {
        let device = name.rsplit_once(['/', ':']).map(|(device, _)| device);
        present
            .iter()
            .any(|known| known == name || Some(known.as_str()) == device)
    };
    match asked_for
        .iter()
        .find(|name| !is_present(name) && !sysfs::is_rdma_interface(name))
    {
        Some(name) => bail!(
            "this node has no RDMA device {name} (it has {})",
            present.join(", ")
        ),
        None => Ok(()),
    }
}

/// Fails if a kprobe would attach and then never fire.
pub fn check_kprobes() -> Result<()> {
    const SWITCH: &str = "/sys/kernel/debug/kprobes/enabled";
    // Lockdown refuses to open this file and logs each attempt. It also keeps root from writing it.
    if is_locked_down_for("integrity") {
        return Ok(());
    }
    ensure!(
        read_text(SWITCH).is_none_or(|enabled| enabled != "0"),
        "kprobes are switched off; switch them on with \"echo 1 >{SWITCH}\""
    );
    Ok(())
}

/// The architecture and the page size of the running kernel, if qptrace can read such a kernel.
pub(super) fn platform() -> Result<Platform> {
    let arch = architecture(std::env::consts::ARCH)?;
    let page_bytes = sysconf(SysconfVar::PAGE_SIZE)?.unwrap_or(0);
    arch.with_page_bytes(page_bytes as u64).with_context(|| {
        format!("qptrace cannot read a kernel whose pages have {page_bytes} bytes")
    })
}

fn architecture(machine: &str) -> Result<&'static Arch> {
    Arch::named(machine).with_context(|| {
        format!(
            "the probes and the memory reader are for {} only, and this is {machine}; \
             \"qptrace explain\" and \"qptrace report\" work here",
            Arch::titles()
        )
    })
}

/// Keeps the sampler from faulting on one of its pages, which may lie on the very file system or
/// swap device that has stalled. Without the right to lock memory, this does nothing.
pub fn lock_memory() {
    // Once future memory is locked, an allocation beyond the limit fails, and that aborts.
    if !may_lock_any_amount() {
        log::debug!("memory is not locked: that needs CAP_IPC_LOCK, or \"ulimit -l unlimited\"");
        return;
    }
    let _ = mlockall(MlockAllFlags::MCL_CURRENT);
    let _ =
        mlockall(MlockAllFlags::MCL_FUTURE | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT));
}

fn may_lock_any_amount() -> bool {
    let lifted = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    if lifted.is_ok() {
        return true;
    }
    // CAP_IPC_LOCK lifts the limit, but not when it is only a user namespace's. So the kernel is
    // asked: under a limit of zero, it lets a process lock memory only if the limit does not bind it.
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_MEMLOCK) else {
        return false;
    };
    let lowered = setrlimit(Resource::RLIMIT_MEMLOCK, 0, hard);
    let locked = lowered.and_then(|()| mlockall(MlockAllFlags::MCL_CURRENT));
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard);
    locked.is_ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn another_architecture_is_refused_with_what_still_works() {
        let error = super::architecture("s390x").err().unwrap().to_string();
        assert!(error.contains("s390x") && error.contains("qptrace report"));
        assert!(super::architecture("x86_64").is_ok());
    }
}
