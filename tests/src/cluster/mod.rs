//! Several guests on one wire. `docs/cluster.md` describes them and their helpers.
//!
//! ```ignore
//! let mut cluster = Plan::new(Kernel::V6_12, Software::Systemd { deb }).boot(&dir)?;
//! cluster.check("start_fabric soft-roce; start_slurm; start_ring")?;
//! cluster.set_cable(2, false)?;
//! cluster.check("scan_job")?;
//! let traces = cluster.guests()[0].out_dir().join("hang");
//! ```

mod requests;
mod switch;
mod system;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use self::requests::Request;
pub use self::switch::Link;
use self::switch::{Sockets, Switch};
pub use self::system::fetch as fetch_system;
use crate::guest::POLL;
use crate::machine::{Extras, quoted};
use crate::sharing::Sharing;
use crate::{Clock, Ending, Guest, Kernel, Machine, host, jobs};

/// Holds the path of the `.deb` that the cluster's scenarios install.
pub const DEB_VARIABLE: &str = "QPTRACE_CLUSTER_DEB";
pub const MOST_NODES: usize = 8;

/// On the host's clock, so it must allow for a busy host.
const TIMEOUT: Duration = Duration::from_mins(15);
/// The segment that carries RDMA, and has the faults.
const WIRE: &str = "wire0";
/// The segment that carries Slurm and the start of MPI jobs.
const LAN: &str = "lan0";

/// What the nodes run.
#[derive(Clone, Debug)]
pub enum Software {
    /// Only the rig's agent, as in a lone guest, with this `qptrace` on the `PATH`.
    Bare { qptrace: PathBuf },
    /// Debian's systemd, with Slurm at hand and this package of qptrace installed.
    Systemd { deb: PathBuf },
}

/// A cluster to boot.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What each node is.
    pub machine: Machine,
    pub nodes: usize,
    pub software: Software,
}

impl Plan {
    /// Three nodes of one CPU each.
    pub fn new(kernel: Kernel, software: Software) -> Self {
        let mut machine = Machine::new(kernel);
        machine.clock = Clock::Paced;
        machine.cpus = 1;
        machine.kernel_args = "oops=panic".into();
        Self {
            machine,
            nodes: 3,
            software,
        }
    }

    /// Starts the nodes, fetching and building what they lack. `dir` is emptied, and then holds a
    /// directory for each node, and the sockets between them.
    pub fn boot(&self, dir: &Path) -> Result<Cluster> {
        ensure!(
            (1..=MOST_NODES).contains(&self.nodes),
            "a cluster has from 1 to {MOST_NODES} nodes"
        );
        ensure!(
            Sharing::of(&self.machine.kernel.fetch()?)? == Some(Sharing::NineP),
            "the cluster needs a kernel that has 9p"
        );
        host::empty_dir(dir)?;
        let dir = fs::canonicalize(dir)?;
        for name in ["shared", "meetings", "requests"] {
            fs::create_dir_all(dir.join("common").join(name))?;
        }
        let mut machine = self.machine.clone();
        machine.programs.push(jobs::collective()?);
        machine.variables.push(("NODES", self.nodes.to_string()));
        let first_script = match &self.software {
            Software::Bare { qptrace } => {
                machine.programs.push(qptrace.clone());
                fs::create_dir(dir.join("system"))?;
                String::new()
            }
            Software::Systemd { deb } => {
                machine.variables.push(("WITH_SYSTEMD", "1".into()));
                symlink(system::fetch()?, dir.join("system"))?;
                let deb = fs::canonicalize(deb)?;
                format!("install_deb {}", quoted(&deb.to_string_lossy()))
            }
        };

        let wire = Sockets::listen(&dir, WIRE, self.nodes)?;
        let lan = Sockets::listen(&dir, LAN, self.nodes)?;
        let mut cluster = Cluster {
            guests: Vec::new(),
            wire: None,
            dir,
        };
        for node in 1..=self.nodes {
            let home = cluster.dir.join(node_name(node));
            let mut machine = machine.clone();
            machine.variables.push(("NODE", node.to_string()));
            let guest = machine.boot_with(&Self::extras(node), &home)?;
            cluster.guests.push(guest);
        }
        cluster
            .check(&first_script)
            .context("the cluster did not start")?;
        cluster.wire = Some(wire.into_switch()?);
        lan.into_switch()?;
        Ok(cluster)
    }

    /// QEMU runs in the node's directory, which lies in the cluster's.
    fn extras(node: usize) -> Extras {
        let mut extras = Extras::default();
        // `join_cluster` finds each interface by its PCI slot.
        for (slot, segment) in [(0x1c, WIRE), (0x1d, LAN)] {
            let socket = switch::socket_name(segment, node);
            let id = format!("to-{segment}");
            extras.devices.extend([
                "-device".into(),
                format!("virtio-net-pci,id={segment},netdev={id},addr={slot:x},romfile="),
            ]);
            extras.backends.extend([
                "-netdev".into(),
                format!("stream,id={id},server=off,addr.type=unix,addr.path=../{socket}"),
            ]);
            extras
                .idle_backends
                .extend(["-netdev".into(), format!("hubport,id={id},hubid={slot}")]);
        }
        for (tag, options) in [("common", ""), ("system", ",readonly=on")] {
            let share = format!("local,security_model=none,id={tag}{options}");
            extras.devices.extend([
                "-device".into(),
                format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"),
            ]);
            extras
                .backends
                .extend(["-fsdev".into(), format!("{share},path=../{tag}/.")]);
            extras
                .idle_backends
                .extend(["-fsdev".into(), format!("{share},path=disk")]);
        }
        extras
    }
}

/// The host name of a node, which are numbered from 1.
pub fn node_name(node: usize) -> String {
    format!("node{node}")
}

/// Running nodes. They are paused between scripts, and end when this is dropped.
pub struct Cluster {
    guests: Vec<Guest>,
    /// `None` only during the boot.
    wire: Option<Switch>,
    dir: PathBuf,
}

impl Cluster {
    /// Runs a bash script on every node at once, as [`Guest::run`] does on one. Each line of
    /// `output` begins with its node's name. The ending is the first that is not status 0; the other
    /// nodes then give up at their next `meet`.
    pub fn run(
        &mut self,
        script: &str,
        timeout: Duration,
        output: &mut dyn Write,
    ) -> Result<Ending> {
        let meetings = self.dir.join("common/meetings");
        for file in host::entries(&meetings)? {
            fs::remove_file(file)?;
        }
        let mut running = Vec::new();
        for (node, guest) in (1..).zip(&mut self.guests) {
            running.push(Script {
                node,
                printed: guest.begin(&format!("align_clock; {script}"))?,
                unfinished_line: Vec::new(),
            });
        }
        let deadline = Instant::now() + timeout;
        let mut first_failure = None;
        while !running.is_empty() {
            thread::sleep(POLL);
            self.serve_requests()?;
            for mut script in std::mem::take(&mut running) {
                let guest = &mut self.guests[script.node - 1];
                let ending = guest.ending(deadline)?;
                script.copy_lines(ending.is_some(), output)?;
                let Some(ending) = ending else {
                    running.push(script);
                    continue;
                };
                if !matches!(ending, Ending::Exited(_)) {
                    let name = node_name(script.node);
                    writeln!(output, "{}\n{name}: {ending:?}", guest.last_words())?;
                }
                if ending != Ending::Exited(0) {
                    first_failure.get_or_insert(ending);
                }
                fs::write(meetings.join(format!("left-{}", script.node)), "")?;
            }
        }
        for guest in &mut self.guests {
            guest.pause();
        }
        Ok(first_failure.unwrap_or(Ending::Exited(0)))
    }

    /// Runs a script on every node under `set -e`, and returns what it printed. It is an error if
    /// the script fails on any.
    pub fn check(&mut self, script: &str) -> Result<String> {
        let mut output = Vec::new();
        let ending = self.run(&format!("stop_at_errors; {script}"), TIMEOUT, &mut output)?;
        let printed = String::from_utf8_lossy(&output).into_owned();
        ensure!(
            ending == Ending::Exited(0),
            "the script ended as {ending:?}:\n{printed}"
        );
        Ok(printed)
    }

    /// Sets what the wire does to the frames that go from one node to another.
    pub fn set_link(&mut self, from: usize, to: usize, link: Link) -> Result<()> {
        self.wire()?.set(from, to, link)
    }

    /// Pulls a node's cable out of the wire, or plugs it in. The node sees its carrier change.
    pub fn set_cable(&mut self, node: usize, is_plugged: bool) -> Result<()> {
        let state = if is_plugged { "on" } else { "off" };
        let index = self.index_of(node)?;
        self.guests[index].tell_monitor(&format!("set_link {WIRE} {state}"));
        Ok(())
    }

    /// Undoes the faults of every link and cable.
    pub fn mend_wire(&mut self) -> Result<()> {
        self.wire()?.mend();
        for node in 1..=self.guests.len() {
            self.set_cable(node, true)?;
        }
        Ok(())
    }

    /// The nodes' guests, from node 1 on, for the files that they left.
    pub fn guests(&self) -> &[Guest] {
        &self.guests
    }

    /// The directory that every node has as `$SHARED`.
    pub fn shared_dir(&self) -> PathBuf {
        self.dir.join("common/shared")
    }

    fn wire(&self) -> Result<&Switch> {
        self.wire.as_ref().context("the wire is not connected yet")
    }

    fn index_of(&self, node: usize) -> Result<usize> {
        let nodes = 1..=self.guests.len();
        ensure!(nodes.contains(&node), "there is no node {node}");
        Ok(node - 1)
    }

    /// A request is a file of one line. Its node waits for the answer, in a file beside it: an
    /// empty line, or why the request was refused.
    fn serve_requests(&mut self) -> Result<()> {
        for file in host::entries(&self.dir.join("common/requests"))? {
            if file.extension().is_some_and(|kind| kind == "answer") {
                continue;
            }
            let text = fs::read_to_string(&file)?;
            let Some(line) = text.strip_suffix('\n') else {
                continue;
            };
            let answer = match self.serve(line) {
                Ok(()) => "\n".to_owned(),
                Err(error) => format!("cannot do \"{line}\": {error:#}\n"),
            };
            fs::remove_file(&file)?;
            fs::write(file.with_extension("answer"), answer)?;
        }
        Ok(())
    }

    fn serve(&mut self, line: &str) -> Result<()> {
        match line.parse()? {
            Request::Link { from, to, link } => self.set_link(from, to, link),
            Request::Cable { node, is_plugged } => self.set_cable(node, is_plugged),
            Request::Mend => self.mend_wire(),
        }
    }
}

/// A script that runs on one node.
struct Script {
    node: usize,
    printed: File,
    unfinished_line: Vec<u8>,
}

impl Script {
    /// Copies whole lines only, so that those of several nodes do not mix.
    fn copy_lines(&mut self, has_ended: bool, output: &mut dyn Write) -> Result<()> {
        let mut text = std::mem::take(&mut self.unfinished_line);
        self.printed.read_to_end(&mut text)?;
        for line in text.split_inclusive(|&byte| byte == b'\n') {
            if line.ends_with(b"\n") || has_ended {
                let line = String::from_utf8_lossy(line);
                writeln!(output, "{}: {}", node_name(self.node), line.trim_end())?;
            } else {
                self.unfinished_line = line.to_vec();
            }
        }
        Ok(output.flush()?)
    }
}
