//! Real crash dumps: a guest panics, kexec starts a second kernel, and that runs makedumpfile.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{Clock, Ending, Guest, Kernel, Machine, Sysroot};

/// On the host's clock, so it must allow for a busy host.
const TIMEOUT: Duration = Duration::from_mins(15);

/// Debian 13's, as Debian 12's makedumpfile knows neither zstd nor the pages of Linux 6.12.
pub fn fetch_tools() -> Result<Sysroot> {
    Sysroot::fetch(&["makedumpfile", "kexec-tools"])
}

/// makedumpfile on the host, where it turns one compressed dump into another.
pub fn makedumpfile() -> Result<Command> {
    Ok(fetch_tools()?.command("usr/bin/makedumpfile"))
}

/// A guest that has memory set aside for the second kernel.
pub struct Doomed {
    pub guest: Guest,
    /// What its scripts have printed.
    pub printed: String,
}

impl Doomed {
    /// The second kernel will save `vmcore` in `$DISK` as most distributions do, and run `more`.
    pub fn boot(mut machine: Machine, more: &str, dir: &Path) -> Result<Self> {
        let tools = fetch_tools()?;
        machine.clock = Clock::Instructions;
        machine.kernel_args = "crashkernel=256M".into();
        // 5.10 is built for four levels of page tables, and 6.12 uses five. Most nodes are like
        // this one: built for five, on a CPU that has four.
        if machine.kernel == Kernel::V6_1 {
            machine.kernel_args += " no5lvl";
        }
        let mut doomed = Self {
            guest: machine.boot(dir)?,
            printed: String::new(),
        };
        let root = tools.root.display();
        let capture = format!("makedumpfile -l -d 31 /proc/vmcore vmcore\n{more}");
        doomed.run(&format!("KDUMP_TOOLS='{root}' arm_kdump '{capture}'"))?;
        Ok(doomed)
    }

    /// Runs a script under `set -e`. What it leaves in `$OUT` goes to `$DISK`.
    pub fn run(&mut self, script: &str) -> Result<()> {
        self.expect(script, Ending::Exited(0))?;
        for file in fs::read_dir(self.guest.out_dir())? {
            let file = file?;
            fs::rename(file.path(), self.guest.disk_dir().join(file.file_name()))?;
        }
        Ok(())
    }

    /// Runs a last script, panics the kernel, and waits for the capture.
    pub fn crash(&mut self, script: &str) -> Result<()> {
        self.expect(&format!("{script}\npanic"), Ending::Crashed)?;
        let disk = self.guest.disk_dir();
        let log = fs::read_to_string(disk.join("capture.log")).unwrap_or_default();
        ensure!(
            disk.join("captured").exists(),
            "the capture failed:\n{log}{}",
            self.guest.last_words()
        );
        Ok(())
    }

    fn expect(&mut self, script: &str, expected: Ending) -> Result<()> {
        let mut output = Vec::new();
        let ending = (self.guest).run(&format!("set -e\n{script}"), TIMEOUT, &mut output)?;
        self.printed += &String::from_utf8_lossy(&output);
        ensure!(
            ending == expected,
            "{script:?} ended as {ending:?}:\n{}{}",
            self.printed,
            self.guest.last_words()
        );
        Ok(())
    }
}
