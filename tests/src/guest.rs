//! A running machine, which takes one script at a time.
//!
//! Host and guest talk through a shared directory; `tests/rig/agent.sh` is the other side.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub(crate) const POLL: Duration = Duration::from_millis(20);

/// How a script ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    /// The guest panicked or rebooted, or QEMU could not start.
    Crashed,
    TimedOut,
}

/// A running machine. It is paused between scripts, and ends when dropped.
pub struct Guest {
    qemu: Child,
    dir: PathBuf,
    jobs: u32,
    _parent_thread: mpsc::Sender<()>,
}

impl Guest {
    pub(crate) fn start(mut qemu: Command, dir: &Path) -> Result<Self> {
        qemu.stdin(Stdio::piped()).stdout(Stdio::null());
        qemu.stderr(File::create(dir.join("qemu.log"))?);
        // QEMU dies with the thread that started it, and a guest may outlive its caller's thread.
        let (parent_thread, dropped) = mpsc::channel();
        let (started, child) = mpsc::channel();
        thread::spawn(move || {
            let _ = started.send(qemu.spawn());
            let _ = dropped.recv();
        });
        Ok(Self {
            qemu: child.recv()?.context("cannot start QEMU")?,
            dir: dir.to_owned(),
            jobs: 0,
            _parent_thread: parent_thread,
        })
    }

    /// Runs a bash script as root with the helpers loaded, copying its output to `output` as it
    /// comes. `timeout` is on the host's clock. Only a guest whose script `Exited` can run another.
    pub fn run(
        &mut self,
        script: &str,
        timeout: Duration,
        output: &mut dyn Write,
    ) -> Result<Ending> {
        let mut printed = self.begin(script)?;
        let deadline = Instant::now() + timeout;
        loop {
            let ending = self.ending(deadline)?;
            io::copy(&mut printed, output)?;
            output.flush()?;
            if let Some(ending) = ending {
                self.pause();
                return Ok(ending);
            }
            thread::sleep(POLL);
        }
    }

    /// Lets the guest go on with this script. Returns the file that the script's output grows.
    pub(crate) fn begin(&mut self, script: &str) -> Result<File> {
        self.jobs += 1;
        let staged = self.dir.join("jobs/next");
        fs::create_dir_all(staged.join("out"))?;
        fs::write(staged.join("script"), script)?;
        fs::write(staged.join("output"), "")?;
        let printed = File::open(staged.join("output"))?;
        fs::rename(staged, self.job_dir())?;
        self.tell_monitor("cont");
        Ok(printed)
    }

    pub(crate) fn pause(&mut self) {
        self.tell_monitor("stop");
    }

    /// How the last script ended; `None` while it runs.
    pub(crate) fn ending(&mut self, deadline: Instant) -> Result<Option<Ending>> {
        let status = fs::read_to_string(self.job_dir().join("status")).unwrap_or_default();
        Ok(if let Some(status) = status.strip_suffix('\n') {
            Some(Ending::Exited(status.parse()?))
        } else if self.qemu.try_wait()?.is_some() {
            Some(Ending::Crashed)
        } else {
            (Instant::now() > deadline).then_some(Ending::TimedOut)
        })
    }

    /// Has QEMU's `dump-guest-memory` write `name` beside the files of `$DISK`, which is done
    /// before the next script starts.
    pub fn dump_memory(&mut self, flags: &str, name: &str) {
        self.tell_monitor(&format!("dump-guest-memory {flags} disk/{name}"));
    }

    pub(crate) fn tell_monitor(&mut self, command: &str) {
        if let Some(monitor) = &mut self.qemu.stdin {
            // This fails only once QEMU has gone, which `ending` reports.
            let _ = writeln!(monitor, "{command}");
        }
    }

    fn job_dir(&self) -> PathBuf {
        self.dir.join("jobs").join(self.jobs.to_string())
    }

    /// What the last script left in `$OUT`, if it exited.
    pub fn out_dir(&self) -> PathBuf {
        self.job_dir().join("out")
    }

    /// What scripts wrote to `$DISK` and synced.
    pub fn disk_dir(&self) -> PathBuf {
        self.dir.join("disk")
    }

    /// What the kernel wrote to its console.
    pub fn console_log(&self) -> PathBuf {
        self.dir.join("console.log")
    }

    /// The last words of QEMU and of the kernel, to explain a crash or a timeout.
    pub fn last_words(&self) -> String {
        let logs = [self.dir.join("qemu.log"), self.console_log()];
        let logs = logs.map(|log| fs::read(log).unwrap_or_default());
        let text = String::from_utf8_lossy(&logs.concat()).into_owned();
        let lines: Vec<_> = text.lines().collect();
        lines[lines.len().saturating_sub(60)..].join("\n")
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
