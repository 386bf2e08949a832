//! Loads and attaches one hook's programs.

use std::ffi::CString;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use qptrace_target::btf::Btf;
use qptrace_target::live::bpf::{self, Link, Object, Place, Program, ProgramKind};
use tracer_common::{ABSENT, Config};

use super::plan::{Part, Plan};

/// RHEL 8 refuses a kprobe's name with a colon in it, and logs each attempt. Every kernel that
/// has this struct takes such a name.
const SIGN_OF_MODULE_NAMES: &str = "bpf_perf_link";

/// A kind of probe. Its number is the [`Config::turn`] of its programs.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Probe {
    Kprobe = 0,
    Fentry = 1,
    Tracepoint = 2,
}

/// All the programs of one hook, attached as one kind of probe.
pub struct Attached {
    pub probe: Probe,
    parts: Vec<AttachedPart>,
}

struct AttachedPart {
    link: Link,
    program: Program,
}

impl Attached {
    /// The number of calls for which the kernel ran no program. `None` if it does not count them.
    pub fn missed(&self) -> Option<u64> {
        let missed =
            |part: &AttachedPart| Some(part.link.missed_hits()? + part.program.skipped_runs()?);
        self.parts.iter().map(missed).sum()
    }

    pub fn program_id(&self) -> Option<u32> {
        self.parts.first()?.program.id().ok()
    }
}

pub struct Attacher {
    object: Object,
    latency: bool,
    takes_module_names: bool,
}

impl Attacher {
    pub fn new(mut object: Object, vmlinux: &Btf, latency: bool) -> Self {
        object.learn(vmlinux);
        Self {
            takes_module_names: vmlinux.struct_id(SIGN_OF_MODULE_NAMES).is_some(),
            latency,
            object,
        }
    }

    /// The programs count nothing until the hook's turn is given to `probe`.
    pub fn attach(&self, plan: &Plan, probe: Probe) -> Result<Attached> {
        let config = Config {
            // A request is followed by its place in the ring.
            latency: (self.latency && plan.config.ring.head != ABSENT).into(),
            turn: probe as u32,
            ..plan.config
        };
        let parts = match probe {
            Probe::Kprobe => self.kprobes(plan, config),
            Probe::Fentry => self.fentries(plan, config),
            Probe::Tracepoint => self.tracepoint(plan, config),
        };
        parts.map(|parts| Attached { probe, parts })
    }

    fn load(&self, name: &str, kind: ProgramKind, config: Config) -> Result<Program> {
        if log::log_enabled!(log::Level::Debug) {
            let logging = Config {
                logs_losses: 1,
                ..config
            };
            // `-v` must not cost a probe, even on a kernel whose verifier refuses the logging.
            match self.object.load_direct(name, kind, &logging) {
                Ok(program) => return Ok(program),
                Err(error) => log::debug!("{name} cannot say why it loses calls: {error:#}"),
            }
        }
        self.object.load_direct(name, kind, &config)
    }

    fn tracepoint(&self, plan: &Plan, config: Config) -> Result<Vec<AttachedPart>> {
        let program = self.load("tx_timeout_tracepoint", ProgramKind::RawTracepoint, config)?;
        let link = program.attach(Some(plan.function));
        let link = link.context("cannot attach to the tracepoint")?;
        Ok(vec![AttachedPart { link, program }])
    }

    fn kprobes(&self, plan: &Plan, config: Config) -> Result<Vec<AttachedPart>> {
        bpf::check_kprobes()?;
        // Static functions share names across modules.
        let place = match plan.module {
            Some(module) if self.takes_module_names => {
                Place::Symbol(CString::new(format!("{module}:{}", plan.function))?)
            }
            Some(_) => Place::Address(plan.address.context("its address is not known")?),
            None => Place::Symbol(CString::new(plan.function)?),
        };
        let attach = |&Part { name, on_return }: &Part| {
            let program = self.load(name, ProgramKind::Kprobe, config)?;
            let link = program.attach_kprobe(&place, on_return);
            let link = link.context("cannot place a kprobe")?;
            Ok(AttachedPart { link, program })
        };
        plan.kprobes.iter().map(attach).collect()
    }

    fn fentries(&self, plan: &Plan, config: Config) -> Result<Vec<AttachedPart>> {
        let module = plan.module.unwrap_or_default();
        let function_id = plan.function_id.with_context(|| {
            format!("fentry needs BTF for it, which {module} lacks; use --attach kprobe")
        })?;
        let btf = bpf::module_btf(module).context("cannot get the module's BTF from the kernel")?;
        let attach = |&Part { name, on_return }: &Part| {
            let kind = ProgramKind::Tracing {
                on_return,
                btf: btf.as_fd(),
                function_id,
            };
            let program = self.load(name, kind, config)?;
            let link = program.attach(None).context("cannot attach fentry")?;
            Ok(AttachedPart { link, program })
        };
        plan.fentries.iter().map(attach).collect()
    }
}
