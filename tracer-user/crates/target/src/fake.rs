//! A machine made of test bytes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use qptrace_trace::Settings;

use super::btf::Btf;
use super::*;

/// Made-up kernel memory. All clones of it show the same bytes.
#[derive(Clone)]
pub struct FakeMemory {
    page: PageSize,
    bytes: Rc<RefCell<Vec<u8>>>,
    pub reads: Cell<usize>,
}

impl Default for FakeMemory {
    fn default() -> Self {
        Self::with_page_size(PageSize::KIB_4)
    }
}

impl FakeMemory {
    pub const BASE: u64 = 0xffff_8880_0000_0000;

    /// Empty memory of a kernel that is like x86-64's in all but the size of its pages.
    pub fn with_page_size(page: PageSize) -> Self {
        Self {
            page,
            bytes: Rc::default(),
            reads: Cell::new(0),
        }
    }

    /// New memory that is zeroed, and aligned as the kernel's allocator would align it.
    pub fn allocate(&self, size: usize) -> KernelAddress {
        let mut bytes = self.bytes.borrow_mut();
        let alignment = [self.page.bytes() as usize, 4096]
            .into_iter()
            .find(|alignment| size.is_multiple_of(*alignment))
            .unwrap_or(64);
        let start = bytes.len().next_multiple_of(alignment);
        bytes.resize(start + size, 0);
        KernelAddress(Self::BASE + start as u64)
    }

    pub fn write(&self, address: KernelAddress, data: &[u8]) {
        let start = (address.0 - Self::BASE) as usize;
        self.bytes.borrow_mut()[start..start + data.len()].copy_from_slice(data);
    }

    pub fn set(&self, base: KernelAddress, field: Field, value: u64) {
        self.write(base + field, &value.to_le_bytes()[..field.width()]);
    }

    pub fn set_pointer(&self, address: KernelAddress, to: KernelAddress) {
        self.write(address, &to.0.to_le_bytes());
    }
}

impl KernelMemory for FakeMemory {
    fn platform(&self) -> Platform {
        Platform {
            arch: &arch::X86_64,
            page: self.page,
        }
    }

    fn read(&self, address: KernelAddress, into: &mut [u8]) -> ReadResult<()> {
        self.reads.set(self.reads.get() + 1);
        let bytes = self.bytes.borrow();
        let start = address.0.wrapping_sub(Self::BASE) as usize;
        let found = bytes.get(start..).and_then(|rest| rest.get(..into.len()));
        into.copy_from_slice(found.ok_or(ReadError::Unmapped)?);
        Ok(())
    }

    /// Takes one load for each word, as on a live node, so that the words' cache misses overlap.
    fn gather(&self, addresses: &[u64], words: &mut [u64]) -> Vec<usize> {
        self.reads.set(self.reads.get() + addresses.len());
        let bytes = self.bytes.borrow();
        let mut failed = Vec::new();
        let (all, _) = bytes.as_chunks();
        for (index, (address, word)) in addresses.iter().zip(words).enumerate() {
            match all.get(address.wrapping_sub(Self::BASE) as usize / 8) {
                Some(stored) => *word = u64::from_le_bytes(*stored),
                None => failed.push(index),
            }
        }
        failed
    }
}

/// A made-up machine, on which each pass begins one default interval after the last.
#[derive(Default)]
pub struct FakeTarget {
    pub memory: FakeMemory,
    /// The structs that the machine's BTF describes.
    pub layout: Layout,
    pub symbols: Symbols,
    pub modules: Vec<&'static str>,
    pub device_names: Vec<String>,
    pub now: Cell<BootTime>,
    pub wall_offset_ns: Rc<Cell<i64>>,
}

impl Target for FakeTarget {
    fn memory(&self) -> &dyn KernelMemory {
        &self.memory
    }

    fn begin_pass(&self) {
        self.now.set(self.now() + Settings::default().interval());
    }

    fn symbols(&self) -> anyhow::Result<Symbols> {
        Ok(self.symbols.clone())
    }

    fn loaded_modules(&self) -> LoadedModules {
        self.modules.iter().map(|name| (*name, 0)).collect()
    }

    fn module(&self, name: &str) -> Module {
        Module {
            name: name.to_owned(),
            ..Module::default()
        }
    }

    fn btf(&self, _: &str, base: Option<Arc<Btf>>) -> io::Result<Btf> {
        let mut types = BtfWriter {
            strings: vec![0],
            ..BtfWriter::default()
        };
        if base.is_none() {
            types.add_members(&self.layout.iter().collect::<Vec<_>>(), None);
        }
        Btf::parse(&types.bytes(), base).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn device_names(&self) -> Vec<String> {
        self.device_names.clone()
    }

    fn bus_address(&self, _: &str) -> Option<String> {
        None
    }

    fn pci_functions(&self) -> Vec<PciFunction> {
        Vec::new()
    }

    fn host(&self) -> HostFacts {
        HostFacts::default()
    }

    fn now(&self) -> BootTime {
        self.now.get()
    }

    fn wall_offset_ns(&self) -> i64 {
        self.wall_offset_ns.get()
    }

    fn jiffies(&self) -> Jiffies {
        Jiffies::default()
    }

    fn read_log(&self, _: &mut Vec<Record>, _: usize) -> io::Result<()> {
        Ok(())
    }
}

/// Writes each step of a layout's paths as a struct.
#[derive(Default)]
struct BtfWriter {
    types: Vec<u32>,
    strings: Vec<u8>,
    last_id: u32,
}

impl BtfWriter {
    /// Adds a struct for the first step of each path, and returns those structs as BTF members.
    /// `parent` is the offset of the struct that holds them. Without it, they are the named structs.
    fn add_members(&mut self, paths: &[(&str, Field)], parent: Option<u32>) -> Vec<[u32; 3]> {
        let mut steps = BTreeMap::<_, (Option<Field>, Vec<_>)>::new();
        for &(path, field) in paths {
            match path.split_once('.') {
                Some((step, rest)) => steps.entry(step).or_default().1.push((rest, field)),
                None => steps.entry(path).or_default().0 = Some(field),
            }
        }
        let start = parent.unwrap_or(0);
        let mut members = Vec::new();
        for (step, (field, below)) in steps {
            let field = field.unwrap_or(Field::new(start, 0));
            let inner = self.add_members(&below, Some(field.offset));
            let name = self.strings.len() as u32;
            self.strings.extend(step.bytes().chain([0]));
            let struct_name = if parent.is_none() { name } else { 0 };
            let struct_of = 4 << 24 | inner.len() as u32;
            self.types.extend([struct_name, struct_of, field.size]);
            self.types.extend(inner.as_flattened());
            self.last_id += 1;
            members.push([name, self.last_id, (field.offset - start) * 8]);
        }
        members
    }

    fn bytes(&self) -> Vec<u8> {
        let len = self.types.len() as u32 * 4;
        let header = [0x1_eb9f, 24, 0, len, len, self.strings.len() as u32];
        let words = header
            .iter()
            .chain(&self.types)
            .flat_map(|word| word.to_le_bytes());
        words.chain(self.strings.iter().copied()).collect()
    }
}
