//! A loaded module's own table of symbols, read from memory. That takes a few reads, where listing
//! all of the kernel's symbols takes long enough to hold up sampling.

use bytes::Buf;

use super::btf::Btf;
use super::layout::offsets;
use super::{KernelAddress, KernelMemory, Symbols};

offsets! {
    struct TableFields in "vmlinux" {
        link: "module.list",
        name: "module.name",
        table: "module.kallsyms",
        symbols: "mod_kallsyms.symtab",
        count: "mod_kallsyms.num_symtab",
        strings: "mod_kallsyms.strtab",
    }
}

pub const MODULE_LIST: &str = "modules";
const MAX_MODULES: usize = 1 << 13;
const MAX_SYMBOLS: u64 = 1 << 16;
const MAX_STRINGS: u64 = 1 << 22;
const MAX_NAME: usize = 128;
const MAX_MODULE_NAME: usize = 56;
/// The size of an `Elf64_Sym`, and the offset of its value.
const SYMBOL_BYTES: usize = 24;
const VALUE_OFFSET: usize = 8;

struct Symbol {
    address: KernelAddress,
    /// The address of the symbol's name.
    name_at: KernelAddress,
}

#[derive(Clone, Copy)]
pub struct ModuleTables {
    fields: TableFields,
    list: KernelAddress,
}

impl ModuleTables {
    pub fn new(vmlinux: &Btf, symbols: &Symbols) -> Option<Self> {
        let layout = vmlinux.layout(TableFields::FIELDS.paths(), false);
        Some(Self {
            fields: TableFields::resolve(&layout).ok()?,
            list: symbols.address(None, MODULE_LIST)?,
        })
    }

    /// The `struct module` of the module that is called `name`.
    fn module(&self, memory: &dyn KernelMemory, name: &str) -> Option<KernelAddress> {
        let links = memory.list(self.list, MAX_MODULES).ok()?;
        let mut modules = links.into_iter().map(|link| link - self.fields.link);
        modules.find(|module| {
            let found = memory.string(*module + self.fields.name, MAX_MODULE_NAME);
            found.is_ok_and(|found| found == name)
        })
    }

    fn symbols(&self, memory: &dyn KernelMemory, module: &str) -> Option<Vec<Symbol>> {
        let fields = &self.fields;
        let table = memory.follow(self.module(memory, module)?, fields.table)?;
        let [first, count, strings] = memory
            .fields(table, [fields.symbols, fields.count, fields.strings])
            .ok()?;
        let len = count.min(MAX_SYMBOLS) as usize * SYMBOL_BYTES;
        let bytes = memory.bytes(KernelAddress(first), len).ok()?;
        let decode = |symbol: &[u8]| Symbol {
            address: KernelAddress((&symbol[VALUE_OFFSET..]).get_u64_le()),
            name_at: KernelAddress(strings) + u64::from((&symbol[..]).get_u32_le()),
        };
        Some(bytes.chunks_exact(SYMBOL_BYTES).map(decode).collect())
    }

    pub fn address(
        &self,
        memory: &dyn KernelMemory,
        module: &str,
        name: &str,
    ) -> Option<KernelAddress> {
        let symbols = self.symbols(memory, module)?;
        // The names lie in one table. One read of it costs less than a read for each of thousands.
        let first = symbols.iter().map(|symbol| symbol.name_at).min()?;
        let last = symbols.iter().map(|symbol| symbol.name_at).max()?;
        let mut names = memory
            .bytes(first, (last.0 - first.0).min(MAX_STRINGS) as usize)
            .ok()?;
        names.extend(memory.string(last, MAX_NAME).ok()?.bytes().chain([0]));
        let wanted = [name.as_bytes(), &[0]].concat();
        let found = symbols.iter().find(|symbol| {
            let rest = names.get((symbol.name_at.0 - first.0) as usize..);
            rest.is_some_and(|rest| rest.starts_with(&wanted))
        })?;
        Some(found.address)
    }

    /// The name of the symbol that begins exactly at `address`, without the suffix that a compiler
    /// gives to a copy of a function.
    pub fn name_at(
        &self,
        memory: &dyn KernelMemory,
        module: &str,
        address: KernelAddress,
    ) -> Option<String> {
        let address = address.non_null()?;
        let symbols = self.symbols(memory, module)?.into_iter();
        let symbols = symbols.filter(|symbol| symbol.address == address);
        let names = symbols.filter_map(|symbol| memory.string(symbol.name_at, MAX_NAME).ok());
        let mut names = names.map(|name| name.split('.').next().unwrap_or_default().to_owned());
        names.find(|name| !name.is_empty())
    }
}
