//! The embedded object: its shared maps, and copies of its programs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result, bail};
use aya::maps::MapData;
use aya_obj::generated::bpf_insn;
use bytemuck::Pod;
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use tracer_common::{Config, FIRST_SLOTS, HookCounters, INDEX_ENTRIES};

use super::functions::Functions;
use super::syscall::ProgramKind;
use super::{Mapped, Program, placeholders, syscall};
use crate::btf::Btf;
use crate::live::preflight;

/// Addresses are cast to this struct. Any struct of the kernel's that begins with plain words serves.
const CAST_STRUCT: &str = "pt_regs";
const READ_ONLY_DATA: &str = ".rodata";
const PEEK: &str = "PEEK";
// Each of these three arrays is made a single element, which the programs index themselves.
const HOOK_COUNTERS: &str = "HOOK_COUNTERS";
const INDEX: &str = "INDEX";
const SLOTS: &str = "SLOTS";
/// The object only names this array of maps. The caller makes it.
const CHUNKS: &str = "CHUNKS";
/// Old kernels take no larger element than this many rows make. Any further CPUs share rows.
const MAX_COUNTER_ROWS: usize = 2048;

/// How many rows the table of per-CPU counters has.
pub fn counter_rows() -> Result<usize> {
    let cpus = aya::util::nr_cpus().map_err(|(_, error)| error);
    Ok(cpus.context("cannot count the CPUs")?.min(MAX_COUNTER_ROWS))
}

/// The programs that an [`Object`] is to have the maps for.
#[derive(Clone, Copy)]
pub enum Maps<'a> {
    ForPeek,
    ForProbes {
        /// The array of maps that leads to the later slots.
        chunks: BorrowedFd<'a>,
    },
}

pub struct Object {
    /// The object is linked already, so a copy of a program lacks only its constants.
    parsed: aya_obj::Object,
    maps: BTreeMap<String, MapData>,
    cpu_mask: u32,
    /// `None` if the kernel lets no program load its memory directly.
    cast: Option<Cast>,
}

/// The BTF ids of `bpf_rdonly_cast`, and of a struct to cast to.
#[derive(Clone, Copy)]
struct Cast {
    function: u32,
    to_struct: u32,
}

fn create(name: &str, definition: &aya_obj::Map) -> Result<MapData> {
    let create = || {
        let map = MapData::create(definition.clone(), name, None)?;
        if name.starts_with(READ_ONLY_DATA) {
            syscall::fill_and_freeze(map.fd(), definition.data())?;
        }
        anyhow::Ok(map)
    };
    create().with_context(|| format!("cannot create the eBPF map {name}"))
}

/// Makes an array whose single element has room for `entries` of the declared elements.
fn create_flat(name: &str, definition: &aya_obj::Map, entries: u32) -> Result<MapData> {
    let mut flat = definition.clone();
    let aya_obj::Map::Legacy(map) = &mut flat else {
        bail!("the eBPF map {name} cannot be resized");
    };
    map.def.value_size *= entries;
    create(name, &flat)
}

fn descriptor(map: &MapData) -> i32 {
    map.fd().as_fd().as_raw_fd()
}

impl Object {
    pub fn new(wanted: Maps) -> Result<Self> {
        // Before 5.11 maps count against this limit. If it stays low, making a map will say so.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let bytes = preflight::platform()?
            .arch
            .bpf_object
            .context("this build has no eBPF object")?;
        let mut parsed = aya_obj::Object::parse(bytes).context("cannot parse the eBPF object")?;
        let log_level = [log::max_level() as u8];
        parsed.patch_map_data(HashMap::from([("AYA_LOG_LEVEL", (&log_level[..], false))]))?;

        let definitions = std::mem::take(&mut parsed.maps);
        let mut maps = BTreeMap::new();
        let mut cpu_mask = 0;
        for (name, definition) in &definitions {
            let map = match (wanted, name.as_str()) {
                (Maps::ForPeek, PEEK) => create(name, definition)?,
                (Maps::ForPeek, _) | (Maps::ForProbes { .. }, PEEK | CHUNKS) => continue,
                (_, HOOK_COUNTERS) => {
                    let rows = counter_rows()?.next_power_of_two() as u32;
                    cpu_mask = rows - 1;
                    create_flat(name, definition, rows)?
                }
                (_, INDEX) => create_flat(name, definition, INDEX_ENTRIES as u32)?,
                (_, SLOTS) => create_flat(name, definition, FIRST_SLOTS)?,
                _ => create(name, definition)?,
            };
            maps.insert(name.clone(), map);
        }

        let descriptors = definitions.iter().map(|(name, definition)| {
            let fd = match wanted {
                Maps::ForProbes { chunks } if name == CHUNKS => chunks.as_raw_fd(),
                // A map that was not made is used only by programs that are not loaded.
                _ => maps.get(name).map_or(-1, descriptor),
            };
            (name.as_str(), fd, definition)
        });
        let text_sections: HashSet<_> = parsed
            .functions
            .keys()
            .map(|(section, _)| *section)
            .collect();
        parsed.relocate_maps(descriptors, &text_sections)?;
        parsed.relocate_calls(&text_sections)?;
        Ok(Self {
            parsed,
            maps,
            cpu_mask,
            cast: None,
        })
    }

    fn data(&self, name: &str) -> Result<&MapData> {
        let map = self.maps.get(name);
        map.with_context(|| format!("the eBPF object has no map {name}"))
    }

    /// Another handle on a map.
    pub fn map(&self, name: &str) -> Result<MapData> {
        let fd = self.data(name)?.fd().as_fd().try_clone_to_owned()?;
        Ok(MapData::from_fd(fd)?)
    }

    pub fn mapped<T: Pod>(&self, name: &str, len: usize) -> Result<Mapped<T>> {
        Mapped::new(self.data(name)?.fd(), len)
            .with_context(|| format!("cannot map the eBPF array {name}"))
    }

    /// Finds out from the kernel's types whether programs can load memory directly.
    pub fn learn(&mut self, vmlinux: &Btf) {
        let function = vmlinux.function("bpf_rdonly_cast");
        let to_struct = vmlinux.struct_id(CAST_STRUCT);
        self.cast = function
            .zip(to_struct)
            .map(|((function, _), to_struct)| Cast {
                function,
                to_struct,
            });
    }

    /// Like [`Self::load`], but with direct loads of kernel memory if this kernel takes them in a
    /// program of this kind.
    pub fn load_direct(&self, name: &str, kind: ProgramKind, config: &Config) -> Result<Program> {
        let load = |cast_type| {
            self.load(
                name,
                kind,
                &Config {
                    cast_type,
                    ..*config
                },
            )
        };
        match self.cast {
            Some(cast) => load(cast.to_struct).or_else(|_| load(0)),
            None => load(0),
        }
    }

    /// Loads a new copy of the program `name`, with these constants.
    pub fn load(&self, name: &str, kind: ProgramKind, config: &Config) -> Result<Program> {
        let program = self.parsed.programs.get(name);
        let program = program.with_context(|| format!("the eBPF object has no program {name}"))?;
        let function = self.parsed.functions.get(&program.function_key());
        let function = function.context("an eBPF program has no code")?;
        let mut code = function.instructions.clone();
        self.fill_placeholders(&mut code, config);

        let load = |functions: Option<&Functions>| {
            Program::load(name, kind, &program.license, &code, functions)
        };
        // The description only saves the verifier time, so a kernel that refuses it gets none.
        let described = Functions::describe(&code).and_then(|known| load(Some(&known)).ok());
        described
            .map_or_else(|| load(None), Ok)
            .with_context(|| format!("the kernel refused the eBPF program {name}"))
    }

    fn fill_placeholders(&self, code: &mut [bpf_insn], config: &Config) {
        let cast_type_if = |has_shape: bool| if has_shape { config.cast_type } else { 0 };
        let config = Config {
            cpu_mask: self.cpu_mask,
            ring_is_one_word: config.ring.is_one_word().into(),
            word_cast_type: cast_type_if(config.ring.is_one_word()),
            halves_cast_type: cast_type_if(config.ring.is_two_halves()),
            ..*config
        };
        placeholders::fill_constants(code, &config);
        if let Some(cast) = self.cast
            && config.cast_type != 0
        {
            placeholders::fill_casts(code, cast.function);
        }
        let column_of_hook = config.hook * size_of::<HookCounters>() as u32;
        for (name, offset) in [(HOOK_COUNTERS, column_of_hook), (INDEX, 0), (SLOTS, 0)] {
            if let Some(map) = self.maps.get(name) {
                placeholders::point_into(code, descriptor(map), offset);
            }
        }
    }
}
