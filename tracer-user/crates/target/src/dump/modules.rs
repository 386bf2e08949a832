//! The modules that a dumped kernel had loaded: their symbols, their BTF and their build ids.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use anyhow::{Result, bail, ensure};
use object::elf::Sym64;
use object::{LittleEndian as LE, pod};
use qptrace_trace::Module;

use super::DAMAGED;
use crate::btf::Btf;
use crate::layout::offsets;
use crate::{KernelAddress, KernelMemory};

offsets! {
    pub struct ModuleFields in "vmlinux" {
        link: "module.list",
        name: "module.name",
        state: "module.state",
        version: "module.version",
        taints: "module.taints",
        table: "module.kallsyms",
        symbols: "mod_kallsyms.symtab",
        count: "mod_kallsyms.num_symtab",
        strings: "mod_kallsyms.strtab",
    }
}

offsets! {
    struct NoteFields in "vmlinux" {
        notes: "module.notes_attrs",
        first: "module_notes_attrs.attrs",
        note: "bin_attribute",
        name: "bin_attribute.attr.name",
        len: "bin_attribute.size",
        bytes: "bin_attribute.private",
    }
}

offsets! {
    struct TypeFields in "vmlinux" {
        link: "btf_module.list",
        module: "btf_module.module",
        btf: "btf_module.btf",
        bytes: "btf.data",
        len: "btf.data_size",
    }
}

const MAX_MODULES: usize = 1 << 13;
const MAX_SYMBOLS: u64 = 1 << 18;
const MAX_NAME: usize = 512;
const MAX_NOTES: u64 = 8;
pub const MAX_BTF_BYTES: u64 = 64 << 20;
// The offsets of the two pointers in a `list_head`.
const NEXT: u64 = 0;
const PREVIOUS: u64 = 8;
/// The state of a module whose init has finished.
const LIVE: u64 = 0;
/// The bit of a module's taints that says that it was built outside the kernel's tree.
const OUT_OF_TREE: u64 = 1 << 12;

pub struct Modules {
    fields: ModuleFields,
    notes: Option<NoteFields>,
    types: Option<TypeFields>,
    /// The `struct module` of each wanted module whose init had finished.
    pub loaded: BTreeMap<&'static str, KernelAddress>,
    /// The symbols of those modules, in the form of `/proc/kallsyms`.
    pub kallsyms: String,
    /// A sentence for each thing that could not be read.
    pub lacks: BTreeSet<String>,
}

impl Modules {
    pub fn list(
        memory: &dyn KernelMemory,
        btf: &Btf,
        head: KernelAddress,
        wanted: &[&'static str],
    ) -> Result<Self> {
        let sets = [ModuleFields::FIELDS, NoteFields::FIELDS, TypeFields::FIELDS];
        let layout = btf.layout(sets.iter().flat_map(|set| set.paths()), false);
        let mut modules = Self {
            fields: ModuleFields::resolve(&layout)?,
            notes: NoteFields::resolve(&layout).ok(),
            types: TypeFields::resolve(&layout).ok(),
            loaded: BTreeMap::new(),
            kallsyms: String::new(),
            lacks: BTreeSet::new(),
        };
        // A list that breaks off is read again from its other end.
        for direction in [NEXT, PREVIOUS] {
            let Err(error) = modules.walk(memory, head, direction, wanted) else {
                break;
            };
            modules
                .lacks
                .insert(format!("cannot list all modules: {error}"));
        }
        Ok(modules)
    }

    fn walk(
        &mut self,
        memory: &dyn KernelMemory,
        head: KernelAddress,
        direction: u64,
        wanted: &[&'static str],
    ) -> Result<()> {
        let fields = self.fields;
        let mut link = head;
        let mut seen = BTreeSet::new();
        for _ in 0..MAX_MODULES {
            link = memory.pointer(link + direction)?;
            if link == head {
                return Ok(());
            }
            let module = link - fields.link;
            let name = memory.string(module + fields.name, MAX_NAME)?;
            let Some(&name) = wanted.iter().find(|wanted| **wanted == name) else {
                continue;
            };
            // A damaged list may come round to the same module again and again.
            if self.loaded.contains_key(name) || seen.contains(name) {
                continue;
            }
            seen.insert(name);
            if memory.field(module, fields.state)? != LIVE {
                continue;
            }
            if let Err(error) = self.read_symbols(memory, name, module) {
                self.lacks
                    .insert(format!("cannot read {name}'s symbols: {error}"));
            }
        }
        bail!(DAMAGED)
    }

    /// Adds the module's symbols to `kallsyms`, and then the module to `loaded`.
    fn read_symbols(
        &mut self,
        memory: &dyn KernelMemory,
        name: &'static str,
        module: KernelAddress,
    ) -> Result<()> {
        let fields = &self.fields;
        let table = memory.pointer(module + fields.table)?;
        let [symbols, count, strings] =
            memory.fields(table, [fields.symbols, fields.count, fields.strings])?;
        ensure!(count <= MAX_SYMBOLS, DAMAGED);
        let len = count as usize * size_of::<Sym64<LE>>();
        let bytes = memory.bytes(KernelAddress(symbols), len)?;
        for symbol in pod::slice_from_all_bytes::<Sym64<LE>>(&bytes).map_err(|()| DAMAGED)? {
            let place = KernelAddress(strings) + u64::from(symbol.st_name.get(LE));
            let address = symbol.st_value.get(LE);
            let symbol = memory.string(place, MAX_NAME)?;
            writeln!(self.kallsyms, "{address:016x} d {symbol}\t[{name}]")?;
        }
        self.loaded.insert(name, module);
        Ok(())
    }

    pub fn describe(&self, memory: &dyn KernelMemory, name: &str) -> Module {
        let fields = &self.fields;
        let module = self.loaded.get(name).copied();
        let version = || {
            let text = memory.pointer(module? + fields.version).ok()?.non_null()?;
            memory.string(text, MAX_NAME).ok()
        };
        let taints = module.and_then(|module| memory.field(module, fields.taints).ok());
        Module {
            name: name.to_owned(),
            version: version(),
            build_id: module.and_then(|module| self.build_id(memory, module)),
            out_of_tree: taints.is_some_and(|taints| taints & OUT_OF_TREE != 0),
            ..Module::default()
        }
    }

    /// Reads the build id from the module's notes, which sysfs showed too.
    fn build_id(&self, memory: &dyn KernelMemory, module: KernelAddress) -> Option<String> {
        let fields = self.notes?;
        let first = memory.pointer(module + fields.notes).ok()? + fields.first;
        let [len, bytes] = (0..MAX_NOTES).find_map(|index| {
            let note = first + index * u64::from(fields.note.size);
            let [name, len, bytes] = memory
                .fields(note, [fields.name, fields.len, fields.bytes])
                .ok()?;
            let name = memory.string(KernelAddress(name), MAX_NAME).ok()?;
            (name == ".note.gnu.build-id").then_some([len, bytes])
        })?;
        let note = memory.bytes(KernelAddress(bytes), MAX_NAME.min(len as usize));
        crate::build_id(&note.ok()?)
    }

    /// The bytes of a module's BTF. `head` is the kernel's list of its modules' BTF.
    pub fn btf(
        &self,
        memory: &dyn KernelMemory,
        head: KernelAddress,
        name: &str,
    ) -> Option<Vec<u8>> {
        let fields = self.types?;
        let module = *self.loaded.get(name)?;
        let links = memory.list(head, MAX_MODULES).ok()?;
        let mut entries = links.into_iter().map(|link| link - fields.link);
        let entry = entries.find(|entry| memory.pointer(*entry + fields.module) == Ok(module))?;
        let btf = memory.pointer(entry + fields.btf).ok()?;
        let [bytes, len] = memory.fields(btf, [fields.bytes, fields.len]).ok()?;
        if len > MAX_BTF_BYTES {
            return None;
        }
        memory.bytes(KernelAddress(bytes), len as usize).ok()
    }
}
